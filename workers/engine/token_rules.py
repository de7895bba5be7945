"""Rules on a choice's next token that need no grammar: allowed ids, bad words, thinking budgets.

A choice's state depends on its tokens alone, so one that is resumed elsewhere gets the same masks.
"""

import codecs
import copy
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from warmfleet.core.arrays import Ints
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.generation import Sampling, ThinkingBudget
from warmfleet.workers.scheduler.requests import TokenConstraint, allows

Spell: TypeAlias = Callable[[int], bytes]  # returns the bytes of a token


def _bits(token_ids: Iterable[int], vocab_size: int) -> Ints:
    """Returns a mask in which only these tokens are set."""
    flags = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    flags[:vocab_size][np.fromiter(token_ids, np.int64)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


class _Prefix:
    """A node of a trie: some tokens that begin a bad word."""

    def __init__(self) -> None:
        self.longer: dict[int, _Prefix] = {}
        self.barred: list[int] = []  # would complete one


def _prefix_tree(words: Iterable[Sequence[int]]) -> _Prefix:
    """Returns the empty prefix, from which those of all `words` are reached."""
    root = _Prefix()
    for *start, last in words:
        prefix = root
        for token_id in start:
            prefix = prefix.longer.setdefault(token_id, _Prefix())
        prefix.barred.append(last)
    return root


class TokenRules:
    """Holds the rules of one submission, which its choices share."""

    def __init__(self, sampling: Sampling, vocab_size: int, spell: Spell) -> None:
        self.budget = sampling.thinking_budget
        self.vocab_size = vocab_size
        self.spell = spell
        self.field = "allowed_token_ids" if sampling.allowed_token_ids else "bad_words"
        self.words = _prefix_tree(sampling.bad_words)
        self.openings = _prefix_tree(sampling.bad_openings)
        allowed = _bits(sampling.allowed_token_ids or range(vocab_size), vocab_size)
        self.mask = allowed & ~_bits(self.words.barred, vocab_size)


class _Thinking:
    """Follows an answer's bytes through its reasoning, and closes that once the budget is spent."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._opener = budget.opener.encode()
        self._closer = budget.closer.encode()
        self._is_open = not self._opener
        self._is_over = False
        self._tail = b""  # the last bytes, in which a marker may have begun
        self._num_tokens = 0  # of reasoning
        self._num_forced = 0  # of the closing tokens

    @property
    def forced(self) -> int | None:
        """The token that has to come next to close the reasoning, if the budget is spent."""
        if self._is_over or not self._is_open or self._num_tokens < self._budget.num_tokens:
            return None
        # A character that is half written is finished first.
        _, num_whole = codecs.utf_8_decode(self._tail, "replace", False)
        return self._budget.closing[self._num_forced] if num_whole == len(self._tail) else None

    def advance(self, token_id: int, spell: Spell) -> None:
        """Takes in a generated token."""
        if self._is_over:
            return
        if token_id == self.forced:
            self._num_forced += 1
            self._is_over = self._num_forced == len(self._budget.closing)
            return
        self._num_forced = 0
        text = self._tail + spell(token_id)
        if self._is_open:
            self._num_tokens += 1
            self._is_over = self._closer in text
            self._tail = text[-len(self._closer) :]
        else:
            self._tail = text.lstrip()
            self._is_open = self._tail.startswith(self._opener)
            self._is_over = not (self._is_open or self._opener.startswith(self._tail))


class RuledChoice:
    """Constrains one choice to the rules, and to its grammar if it has one."""

    def __init__(
        self, rules: TokenRules, generated: Sequence[int], grammar: TokenConstraint | None
    ) -> None:
        self.cost_s = 0.0
        self._rules = rules
        self._grammar = grammar
        # A bad word may begin at any token, but a bad opening only here, before the first.
        self._prefixes = [rules.openings]
        self._thinking = None if rules.budget is None else _Thinking(rules.budget)
        for token_id in generated:
            self._note(token_id)
        self.mask = self._next_mask()

    def advance(self, token_id: int) -> bool:
        if not allows(self.mask, token_id):  # `min_tokens` has barred the rest.
            raise self._no_token_left()
        began_s = time.thread_time()
        is_complete = self._grammar is not None and self._grammar.advance(token_id)
        if not is_complete:
            self._note(token_id)
            self.mask = self._next_mask()
        self.cost_s = time.thread_time() - began_s
        return is_complete

    def copy(self) -> "RuledChoice":
        twin = copy.copy(self)
        twin._thinking = copy.copy(self._thinking)
        twin._grammar = None if self._grammar is None else self._grammar.copy()
        return twin

    def _note(self, token_id: int) -> None:
        """Follows a token through the bad words that have begun, and through the reasoning."""
        begun = (prefix.longer.get(token_id) for prefix in (self._rules.words, *self._prefixes))
        self._prefixes = list(filter(None, begun))
        if self._thinking:
            self._thinking.advance(token_id, self._rules.spell)

    def _next_mask(self) -> Ints:
        rules = self._rules
        grammar = self._grammar
        forced = self._thinking.forced if self._thinking else None
        if forced is not None and (grammar is None or allows(grammar.mask, forced)):
            return _bits([forced], rules.vocab_size)
        mask = rules.mask if grammar is None else rules.mask & grammar.mask
        barred = [token_id for prefix in self._prefixes for token_id in prefix.barred]
        if barred:
            mask = mask & ~_bits(barred, rules.vocab_size)
        if not mask.any():
            raise self._no_token_left()
        return mask

    def _no_token_left(self) -> InvalidRequestError:
        problem = "leaves no token that the request's other settings allow."
        return InvalidRequestError(self._rules.field, problem)
