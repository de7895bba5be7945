"""Hands a step's output to the sinks of its requests, for a local engine and a fleet alike."""

from collections.abc import Callable
from typing import Any

from warmfleet.core.errors import GenerationError, InvalidRequestError, WarmfleetError
from warmfleet.wire.backend import Sink
from warmfleet.wire.generation import End, Failure, StepOutput, Submission


class Delivery:
    """What one request's sink has heard so far. Also the request's `Ticket`."""

    def __init__(
        self, submission: Submission, sink: Sink, on_cancel: Callable[[Any, int | None], None]
    ) -> None:
        """`on_cancel` gets this delivery, and the choice: None when no other is left."""
        self.sink = sink
        self.key = submission.key
        # Of the choices that have not ended.
        self.generated = {choice.index: list(choice.generated) for choice in submission.choices}
        self.worker: int | None = None
        self.started = False
        self.strikes = 0  # workers lost since its last token
        self._on_cancel = on_cancel

    def cancel(self, choice: int | None = None) -> None:
        if choice is None and self.generated:
            self.generated.clear()
        elif choice is None or self.generated.pop(choice, None) is None:
            return
        self._on_cancel(self, choice if self.generated else None)

    def is_final(self, end: End) -> bool:
        """False if the choice has ended only on this worker."""
        return True

    def fail(self, error: WarmfleetError) -> None:
        if self.generated:
            self.generated.clear()
            self.sink.on_error(error)


def deliver(
    output: StepOutput, find: Callable[[int], Delivery | None], forget: Callable[[int], object]
) -> None:
    """All but the failures, which a fleet may retry. `forget` gets each key that has ended."""
    for start in output.starts:
        if (delivery := find(start.key)) and not delivery.started:
            delivery.started = True
            delivery.sink.on_start(start)
    columns = output.keys.tolist(), output.choices.tolist(), output.token_ids.tolist()
    for row, (key, choice, token_id) in enumerate(zip(*columns, strict=True)):
        if (delivery := find(key)) and choice in delivery.generated:
            delivery.generated[choice].append(token_id)
            delivery.strikes = 0
            delivery.sink.on_token(choice, token_id, output.logprobs.get(row))
    for end in output.ends:
        if (
            (delivery := find(end.key))
            and end.choice in delivery.generated
            and delivery.is_final(end)
        ):
            del delivery.generated[end.choice]
            if not delivery.generated:
                forget(end.key)
            delivery.sink.on_end(end.choice, end.reason)


def error_of(failure: Failure) -> WarmfleetError:
    if failure.invalid_field is None:
        return GenerationError(failure.message)
    return InvalidRequestError(failure.invalid_field, failure.message)
