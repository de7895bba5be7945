"""Constrains a choice's tokens to a grammar, which compiles while its submission is held back."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from warmfleet.checkpoint.tokenizer import load_tokenizer
from warmfleet.core.arrays import Ints
from warmfleet.core.errors import InvalidRequestError
from warmfleet.messages.generation import Failure, RequestKey, Submission
from warmfleet.workers.scheduler.requests import TokenConstraint

FIELD = "structured_outputs"


class GrammarState:
    """Each mask is worked out with the token before it, so that planning a step cannot fail."""

    def __init__(self, matcher: LLMatcher, generated: Sequence[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._num_words = -(-vocab_size // 32)  # llguidance's masks can be a word longer
        matcher.consume_tokens(list(generated))
        self.mask = self._next_mask()

    def advance(self, token_id: int) -> bool:
        self._matcher.consume_token(token_id)
        self.mask = self._next_mask()
        return self._matcher.is_stopped()

    def _next_mask(self) -> Ints:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._num_words)
        if self._matcher.is_error():
            # The lines after the first quote the text so far.
            reason = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequestError(FIELD, f"cannot be followed: {reason[:300]}")
        return mask


class Grammars:
    """Compiles grammars for one model's tokenizer, which it loads for the first of them."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        backend = load_tokenizer(self._folder).backend
        size = max(self._vocab_size, backend.get_vocab_size())  # It may add tokens of its own.
        return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._eos_token_ids or None)

    def compile(self, submission: Submission) -> dict[int, GrammarState]:
        """Each choice's state, after what it has generated. It can take a second."""
        assert submission.sampling.grammar is not None
        matcher = LLMatcher(self._tokenizer, submission.sampling.grammar, log_level=0)
        return {
            choice.index: GrammarState(matcher.deep_copy(), choice.generated, self._vocab_size)
            for choice in submission.choices
        }


_log = logging.getLogger(__name__)


@dataclass(slots=True)
class PendingGrammar:
    submission: Submission
    arrived_s: float
    constraints: Future[Mapping[int, TokenConstraint]]

    def failure(self) -> Failure | None:
        error, key = self.constraints.exception(), self.submission.key
        if error is None:
            return None
        if isinstance(error, InvalidRequestError):
            return Failure(key, error.problem, error.field)
        _log.error("No grammar", exc_info=error, extra={"request_id": self.submission.request_id})
        return Failure(key, f"The grammar could not be compiled: {error}")


class GrammarQueue:
    def __init__(self, grammars: Grammars | None, wake: Callable[[], None]) -> None:
        self._grammars = grammars
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "warmfleet-grammar")
        self.pending: dict[RequestKey, PendingGrammar] = {}

    def begin(self, submission: Submission, now_s: float) -> None:
        if self._grammars is None:
            raise InvalidRequestError(FIELD, "needs a tokenizer, and this engine has none")
        future: Future[Mapping[int, TokenConstraint]]
        future = self._thread.submit(self._grammars.compile, submission)
        self.pending[submission.key] = PendingGrammar(submission, now_s, future)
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

    def take_finished(self) -> Iterator[PendingGrammar]:
        while self.pending and (oldest := next(iter(self.pending.values()))).constraints.done():
            yield self.pending.pop(oldest.submission.key)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
