"""Holds submissions back while their grammars compile on another thread."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from warmfleet.core.errors import InvalidRequestError
from warmfleet.messages.generation import Failure, RequestKey, Submission
from warmfleet.workers.grammar import FIELD, Grammars
from warmfleet.workers.scheduler.sequence import Constraint

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Pending:
    submission: Submission
    arrived_s: float
    constraints: Future[Mapping[int, Constraint]]

    def failure(self) -> Failure | None:
        error, key = self.constraints.exception(), self.submission.key
        if error is None:
            return None
        if isinstance(error, InvalidRequestError):
            return Failure(key, error.problem, error.field)
        _log.error("No grammar", exc_info=error, extra={"request_id": self.submission.request_id})
        return Failure(key, f"The grammar could not be compiled: {error}")


class Preparation:
    def __init__(self, grammars: Grammars | None, wake: Callable[[], None]) -> None:
        self._grammars = grammars
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "warmfleet-grammar")
        self.pending: dict[RequestKey, Pending] = {}

    def begin(self, submission: Submission, now_s: float) -> None:
        if self._grammars is None:
            raise InvalidRequestError(FIELD, "needs a tokenizer, and this engine has none")
        future: Future[Mapping[int, Constraint]]
        future = self._thread.submit(self._grammars.compile, submission)
        self.pending[submission.key] = Pending(submission, now_s, future)
        future.add_done_callback(lambda _: self._wake())

    def cancel(self, key: RequestKey, choice: int | None) -> bool:
        """Returns whether that was the end of a pending submission."""
        if (pending := self.pending.get(key)) is None:
            return False
        choices = tuple(c for c in pending.submission.choices if choice not in (None, c.index))
        if choices:
            pending.submission = dataclasses.replace(pending.submission, choices=choices)
        else:
            self.pending.pop(key).constraints.cancel()
        return not choices

    def take_finished(self) -> Iterator[Pending]:
        while self.pending and (oldest := next(iter(self.pending.values()))).constraints.done():
            yield self.pending.pop(oldest.submission.key)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
