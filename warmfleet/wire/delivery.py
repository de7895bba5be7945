"""Hands a step's output to the sinks of its requests, for a local engine and a fleet alike."""

from collections.abc import Callable
from typing import Any

from warmfleet.core.errors import GenerationError, InvalidRequestError, WarmfleetError
from warmfleet.wire.backend import Sink
from warmfleet.wire.generation import End, Failure, StepOutput, Submission
from warmfleet.wire.placement import Attempt


class Delivery:
    """Remembers what one request's sink has heard so far. It is also the request's `Ticket`.

    `on_cancel` gets this delivery and the cancelled choice, or None if no other is left.
    """

    def __init__(
        self, submission: Submission, sink: Sink, on_cancel: Callable[[Any, int | None], None]
    ) -> None:
        self.sink = sink
        self.key = submission.key
        # The tokens so far of each choice that has not ended, with which a failover goes on.
        self.generated = {choice.index: list(choice.generated) for choice in submission.choices}
        self.worker: int | None = None
        self.attempts: list[Attempt] = []  # one for each time that a fleet sent it to a worker
        self.num_preemptions = 0
        self.started = False
        self.strikes = 0  # workers lost since its last token
        self._on_cancel = on_cancel

    def cancel(self, choice: int | None = None) -> None:
        """Stops one choice, or all. Does nothing to one that has ended."""
        if choice is None:
            if not self.generated:
                return
            self.generated.clear()
        elif self.generated.pop(choice, None) is None:
            return
        self._on_cancel(self, choice if self.generated else None)

    def is_final(self, end: End) -> bool:
        """Says whether the choice has really ended, and not only on this worker."""
        return True

    def fail(self, error: WarmfleetError) -> None:
        """Ends the request with an error, unless it has ended already."""
        if self.generated:
            self.generated.clear()
            self.sink.on_error(error)


def deliver(
    output: StepOutput, find: Callable[[int], Delivery | None], forget: Callable[[int], object]
) -> None:
    """Passes a step's starts, tokens and ends to their sinks.

    Failures are left to the caller, since a fleet may retry them. `find` gives the delivery of a
    key, and `forget` is told each key that has ended.
    """
    # A sink may cancel from inside any call, so each event looks its request up again.
    for start in output.starts:
        delivery = find(start.key)
        if delivery is not None and not delivery.started:
            delivery.started = True
            delivery.sink.on_start(start)

    logprobs = output.logprobs
    keys = output.keys.tolist()
    tokens = zip(keys, output.choices.tolist(), output.token_ids.tolist(), strict=True)
    for index, (key, choice, token_id) in enumerate(tokens):
        delivery = find(key)
        if delivery is not None and choice in delivery.generated:
            delivery.generated[choice].append(token_id)
            delivery.strikes = 0
            delivery.sink.on_token(choice, token_id, logprobs.get(index) if logprobs else None)

    for end in output.ends:
        delivery = find(end.key)
        if delivery is None or end.choice not in delivery.generated:
            continue
        delivery.num_preemptions += end.num_preemptions
        if delivery.is_final(end):
            del delivery.generated[end.choice]
            if not delivery.generated:
                forget(end.key)
            delivery.sink.on_end(end.choice, end.reason)


def error_of(failure: Failure) -> WarmfleetError:
    """Returns the error that a request's caller gets for a worker's failure."""
    if failure.invalid_field is None:
        return GenerationError(failure.message)
    return InvalidRequestError(failure.invalid_field, failure.message)
