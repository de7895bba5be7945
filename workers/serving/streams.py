"""Which gateway's stream each request came in on, and so where its tokens go."""

import dataclasses

import numpy as np

from warmfleet.core.tasks import Outbox
from warmfleet.messages.generation import End, Failure, RequestKey, Start, StepOutput, Submission

Stream = Outbox[StepOutput]


class Streams:
    """A stream's unsent output is bounded by the `max_tokens` of what it submitted."""

    def __init__(self) -> None:
        self._requests: dict[int, tuple[Stream, set[int]]] = {}  # with its unfinished choices

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, submission: Submission, stream: Stream) -> None:
        self._requests[submission.key] = (stream, {choice.index for choice in submission.choices})

    def end(self, key: int, choice: int | None = None) -> None:
        if key in self._requests:
            choices = self._requests[key][1]
            choices -= {choice}
            if choice is None or not choices:
                del self._requests[key]

    def close(self, stream: Stream) -> list[RequestKey]:
        """Forgets the stream's requests, and returns their keys."""
        keys = [RequestKey(key) for key, (owner, _) in self._requests.items() if owner is stream]
        for key in keys:
            self.end(key)
        return keys

    def deliver(self, output: StepOutput) -> None:
        others: tuple[Start | End | Failure, ...] = (*output.starts, *output.ends, *output.failures)
        keys_by_stream: dict[Stream, set[int]] = {}
        keys = {*output.keys.tolist(), *(item.key for item in others)}
        for key in keys & self._requests.keys():
            keys_by_stream.setdefault(self._requests[key][0], set()).add(key)
        for stream, own in keys_by_stream.items():
            stream.put(output if own == keys else _only(output, own))
        for end in output.ends:
            self.end(end.key, end.choice)
        for failure in output.failures:
            self.end(failure.key)


def _only(output: StepOutput, keys: set[int]) -> StepOutput:
    rows = np.flatnonzero(np.isin(output.keys, np.fromiter(keys, np.int64)))
    logprobs = output.logprobs
    return dataclasses.replace(
        output,
        starts=tuple(start for start in output.starts if start.key in keys),
        keys=output.keys[rows],
        choices=output.choices[rows],
        token_ids=output.token_ids[rows],
        logprobs={new: logprobs[old] for new, old in enumerate(rows.tolist()) if old in logprobs},
        ends=tuple(end for end in output.ends if end.key in keys),
        failures=tuple(failure for failure in output.failures if failure.key in keys),
    )
