"""Sorts the engine's output by the stream on which each request came."""

import dataclasses
from typing import NamedTuple

import numpy as np

from warmfleet.core.tasks import Outbox
from warmfleet.wire.generation import (
    End,
    Failure,
    ImageWanted,
    RequestKey,
    Start,
    StepOutput,
    Submission,
)

Stream = Outbox[StepOutput]


class _OpenRequest(NamedTuple):
    """Remembers where a request's output goes."""

    stream: Stream
    choices: set[int]  # those that have not ended


class Streams:
    """Gives each stream the part of a step's output that belongs to its own requests.

    A stream's unsent output is bounded by the `max_tokens` of what it submitted.
    """

    def __init__(self) -> None:
        self._requests: dict[int, _OpenRequest] = {}

    def __len__(self) -> int:
        """Returns the number of requests that have not ended."""
        return len(self._requests)

    def add(self, submission: Submission, stream: Stream) -> None:
        """Sends the request's output to `stream` from now on."""
        choices = {choice.index for choice in submission.choices}
        self._requests[submission.key] = _OpenRequest(stream, choices)

    def end(self, key: int, choice: int | None = None) -> None:
        """Forgets one choice of a request, or all. A request is forgotten with its last choice."""
        request = self._requests.get(key)
        if request is None:
            return
        if choice is not None:
            request.choices.discard(choice)
        if choice is None or not request.choices:
            del self._requests[key]

    def close(self, stream: Stream) -> list[RequestKey]:
        """Forgets the stream's requests, and returns their keys."""
        keys = [RequestKey(key) for key, each in self._requests.items() if each.stream is stream]
        for key in keys:
            self.end(key)
        return keys

    def deliver(self, output: StepOutput) -> None:
        """Puts a step's output into its requests' streams, and forgets the requests that ended."""
        events: tuple[Start | End | Failure | ImageWanted, ...]
        events = (*output.starts, *output.ends, *output.failures, *output.wanted_images)
        keys = {*output.keys.tolist(), *(event.key for event in events)}
        keys_by_stream: dict[Stream, set[int]] = {}
        for key in keys & self._requests.keys():
            keys_by_stream.setdefault(self._requests[key].stream, set()).add(key)
        for stream, own_keys in keys_by_stream.items():
            stream.put(output if own_keys == keys else _select(output, own_keys))
        for end in output.ends:
            self.end(end.key, end.choice)
        for failure in output.failures:
            self.end(failure.key)


def _select(output: StepOutput, keys: set[int]) -> StepOutput:
    """Returns the part of the output that belongs to these requests."""
    rows = np.flatnonzero(np.isin(output.keys, np.fromiter(keys, np.int64)))
    logprobs = output.logprobs  # by row, so they are numbered anew
    return dataclasses.replace(
        output,
        starts=tuple(start for start in output.starts if start.key in keys),
        keys=output.keys[rows],
        choices=output.choices[rows],
        token_ids=output.token_ids[rows],
        logprobs={new: logprobs[old] for new, old in enumerate(rows.tolist()) if old in logprobs},
        ends=tuple(end for end in output.ends if end.key in keys),
        failures=tuple(failure for failure in output.failures if failure.key in keys),
        wanted_images=tuple(wanted for wanted in output.wanted_images if wanted.key in keys),
    )
