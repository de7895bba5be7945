"""Constrains a choice's tokens to a grammar, which compiles while its submission is held back."""

import dataclasses
import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from warmfleet.core.arrays import Ints
from warmfleet.core.errors import InvalidRequestError
from warmfleet.models.tokenizer import load_tokenizer
from warmfleet.wire.generation import Failure, RequestKey, Submission
from warmfleet.workers.engine.token_rules import RuledChoice, TokenRules
from warmfleet.workers.scheduler.requests import TokenConstraint

FIELD = "structured_outputs"
# Everyone waits while masks are worked out, so their CPU time is limited. A mask may take about two
# plain passes over the vocabulary, and its share of what its submission gets for each step.
_TOKEN_S = 25e-9
_STEP_S = 0.03
_MAX_SAVED_S = 0.3  # of what earlier masks did not use

_MAX_COMPILED = 8
_SPECIAL = b"\xff"  # starts a token that llguidance never takes for text

_log = logging.getLogger(__name__)


class _Allowed(NamedTuple):
    """What a grammar allows after some text."""

    mask: Ints
    may_end: bool


@dataclass(slots=True)
class _Shared:
    """What the choices of one submission share: its stop tokens, and its budget of time."""

    stop_token_ids: tuple[int, ...]  # the gateway's, which may be more than the checkpoint's
    vocab_size: int
    mask_s: float  # the limit for each
    saved_s: float = _MAX_SAVED_S

    def with_ends(self, allowed: _Allowed) -> Ints:
        """Returns the mask, with the stop tokens added if the text may end here."""
        if not allowed.may_end:
            return allowed.mask
        mask = allowed.mask.copy()
        ends = np.array(self.stop_token_ids, np.int32)
        np.bitwise_or.at(mask, ends // 32, 1 << (ends % 32))
        return mask


class GrammarState:
    """Constrains one choice to a grammar.

    Each mask is worked out with the token before it, so that planning a step cannot fail.
    """

    def __init__(self, matcher: LLMatcher, mask: Ints, shared: _Shared) -> None:
        self.mask = mask
        self.cost_s = 0.0
        self._matcher = matcher
        self._shared = shared
        self._owns_matcher = False

    def advance(self, token_id: int) -> bool:
        shared = self._shared
        if token_id in shared.stop_token_ids:
            return True
        if shared.saved_s < 0:
            limit = f"{shared.mask_s * 1000:.1f} ms a token, the limit"
            raise InvalidRequestError(FIELD, f"takes more than {limit}; simplify it, or lower n.")
        began_s = time.thread_time()
        if not self._owns_matcher:  # Until its first token, it shares one with other choices.
            self._matcher = self._matcher.deep_copy()
            self._owns_matcher = True
        self._matcher.consume_token(token_id)
        self.mask = shared.with_ends(_mask_of(self._matcher, shared.vocab_size))
        self.cost_s = time.thread_time() - began_s
        shared.saved_s = min(shared.saved_s + shared.mask_s - self.cost_s, _MAX_SAVED_S)
        return self._matcher.is_stopped()

    def copy(self) -> "GrammarState":
        """Returns a copy for a draft. The time that it spends is not held against the request."""
        return GrammarState(self._matcher, self.mask, dataclasses.replace(self._shared))


def _mask_of(matcher: LLMatcher, vocab_size: int) -> _Allowed:
    """Returns what a matcher allows next, or raises `InvalidRequestError` if it is stuck."""
    num_words = -(-vocab_size // 32)  # llguidance's masks can be a word longer
    mask = np.frombuffer(matcher.compute_bitmask(), np.int32, num_words)
    if matcher.is_error():
        # The lines after the first quote the text so far.
        reason = matcher.get_error().partition("\n")[0]
        raise InvalidRequestError(FIELD, f"cannot be followed: {reason[:300]}")
    return _Allowed(mask, matcher.is_accepting())


class _Vocabulary:
    """A tokenizer for `TokenizerWrapper`, by which any text can be spelled.

    llguidance itself takes every added token in angle brackets for a special one, and would force
    such a token where a grammar asks for its text, only to refuse it.
    """

    bos_token_id = None

    def __init__(self, source: str, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        inner = LLTokenizer(source, slices=[])
        self._inner = inner
        self.eos_token_id = eos_token_ids[0] if eos_token_ids else inner.eos_token
        added = json.loads(source).get("added_tokens", ())
        plain = {token["id"] for token in added if not token["special"]} - {*eos_token_ids}
        self.tokens = [inner.decode_bytes([token_id]) for token_id in range(vocab_size)]
        for token_id, data in enumerate(self.tokens):
            is_unknown = data == b"<[%d]>" % token_id
            if is_unknown or (inner.is_special_token(token_id) and token_id not in plain):
                self.tokens[token_id] = _SPECIAL + data

    def __call__(self, data: bytes) -> list[int]:
        token_ids = self._inner.tokenize_bytes(data)
        if b"".join(self.tokens[i] for i in token_ids if i < len(self.tokens)) == data:
            return token_ids
        return self._inner.greedy_tokenize(data.decode())


class Grammars:
    """Compiles grammars for one model's tokenizer, which it loads for the first of them."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._loading = threading.Lock()
        self._compiled = functools.lru_cache(_MAX_COMPILED)(self._compile)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        source = load_tokenizer(self._folder).backend.to_str()
        vocabulary = TokenizerWrapper(_Vocabulary(source, self._vocab_size, self._eos_token_ids))
        return LLTokenizer(vocabulary, eos_token=self._eos_token_ids or None)

    def compile(self, submission: Submission) -> Mapping[int, TokenConstraint]:
        """Returns each choice's constraint, after what it has generated. It can take seconds."""
        sampling = submission.sampling
        states = {} if sampling.grammar is None else self._states(submission)
        if not sampling.has_token_rules:
            return states
        with self._loading:
            decode = self._tokenizer.decode_bytes
        rules = TokenRules(sampling, self._vocab_size, lambda token_id: decode([token_id]))
        return {
            choice.index: RuledChoice(rules, choice.generated, states.get(choice.index))
            for choice in submission.choices
        }

    def clear(self) -> None:
        """Drops every compiled grammar."""
        self._compiled.cache_clear()

    def _states(self, submission: Submission) -> dict[int, GrammarState]:
        start, at_start = self._compiled(submission.sampling.grammar)
        mask_s = _TOKEN_S * self._vocab_size + _STEP_S / len(submission.choices)
        shared = _Shared(submission.sampling.stop_token_ids, self._vocab_size, mask_s)
        states = {}
        for choice in submission.choices:
            matcher = start
            allowed = at_start
            if choice.generated:
                matcher = start.deep_copy()
                matcher.consume_tokens(list(choice.generated))
                allowed = _mask_of(matcher, self._vocab_size)
            states[choice.index] = GrammarState(matcher, shared.with_ends(allowed), shared)
        return states

    def _compile(self, grammar: str) -> tuple[LLMatcher, _Allowed]:
        with self._loading:
            tokenizer = self._tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        return matcher, _mask_of(matcher, self._vocab_size)


@dataclass(slots=True)
class PendingGrammar:
    """A submission that waits for its grammar to be compiled."""

    submission: Submission
    arrived_s: float
    constraints: Future[Mapping[int, TokenConstraint]]
    thread: ThreadPoolExecutor  # which ends with the last submission that holds it

    def failure(self) -> Failure | None:
        """Returns why the finished compilation failed, or None if it did not."""
        error = self.constraints.exception()
        key = self.submission.key
        if error is None:
            return None
        if isinstance(error, InvalidRequestError):
            return Failure(key, error.problem, error.field)
        _log.error("No grammar", exc_info=error, extra={"request_id": self.submission.request_id})
        return Failure(key, f"The grammar could not be compiled: {error}")


class GrammarQueue:
    """Holds submissions back while their grammars compile.

    Each grammar has a thread, so it is compiled once, and a slow one holds up no other.
    """

    def __init__(self, grammars: Grammars | None, wake: Callable[[], None]) -> None:
        self._grammars = grammars
        self._wake = wake
        self._threads: WeakValueDictionary[str | None, ThreadPoolExecutor] = WeakValueDictionary()
        self._pending: dict[RequestKey, PendingGrammar] = {}

    def submissions(self) -> list[Submission]:
        """Returns the submissions whose grammars are being compiled."""
        return [each.submission for each in self._pending.values()]

    def begin(self, submission: Submission, now_s: float) -> None:
        """Starts to compile a submission's grammar and rules."""
        if self._grammars is None:
            raise InvalidRequestError(FIELD, "needs a tokenizer, and this engine has none")
        future: Future[Mapping[int, TokenConstraint]]
        idle = ThreadPoolExecutor(1, "warmfleet-grammar")
        thread = self._threads.setdefault(submission.sampling.grammar, idle)
        future = thread.submit(self._grammars.compile, submission)
        self._pending[submission.key] = PendingGrammar(submission, now_s, future, thread)
        future.add_done_callback(lambda _: self._wake())

    def cancel(self, key: RequestKey, choice: int | None) -> bool:
        """Drops one choice or all, and returns whether that ended a pending submission."""
        pending = self._pending.get(key)
        if pending is None:
            return False
        choices = tuple(c for c in pending.submission.choices if choice not in (None, c.index))
        if choices:
            pending.submission = dataclasses.replace(pending.submission, choices=choices)
        else:
            self._pending.pop(key).constraints.cancel()
        return not choices

    def take_finished(self) -> Iterator[PendingGrammar]:
        """Removes and yields the submissions whose compilations are over."""
        for key in [key for key, each in self._pending.items() if each.constraints.done()]:
            yield self._pending.pop(key)

    def drop_compiled(self) -> None:
        """Drops the compiled grammars, which hold callers' schemas but do not say whose."""
        if self._grammars is not None:
            self._grammars.clear()

    def close(self) -> None:
        """Cancels the compilations that have not begun."""
        for thread in list(self._threads.values()):
            thread.shutdown(wait=False, cancel_futures=True)
