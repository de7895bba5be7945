"""Guesses how sequences go on, from where their last tokens came before."""

import random
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Tokens, Words
from warmfleet.core.jit import compiled

GUESSED_TOKENS = 16
NO_SCOPE = 0

_TABLE_BITS = 22
_MEMORY_TOKENS = 1 << 20
_LONGEST_KEY = 8  # Runs of 2, 4 and 8 tokens are looked up.
_LONGEST_MATCH = 32  # A longer one is no likelier to go on.
_NUM_RECORDS = 4  # classes of sequences, by how often their guesses have been right
_PRIOR_TRIALS, _MAX_TRIALS = 4, 256
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_MATCH = np.dtype(
    [
        ("scope", np.uint64),
        ("salt", np.uint64),  # of its own entries; secret, so that a collision tells nothing
        ("num_seen", np.int32),  # of the sequence's tokens
        ("length", np.int32),  # 0 for no match
        ("source", np.int32),  # where the token that followed it is
        ("is_earlier", np.bool_),  # in an earlier answer, and not in the sequence itself
        ("record", np.float32),  # the share of its recent guesses that were right
    ],
    align=True,
)


class Guesses(NamedTuple):
    """Both [sequences, GUESSED_TOKENS]."""

    token_ids: Tokens
    chances: Floats  # that this token and all before it are right; so they never rise


class Drafter(Protocol):
    """Whatever it guesses, answers stay the same. A *scope* stands for a tenant and salt."""

    def begin(self, slot: int, scope: int) -> None:
        """A new sequence has the slot. With `NO_SCOPE`, no other may inform its guesses."""

    def guess(self, tokens: Tokens, slots: Ints, lengths: Ints) -> Guesses:
        """What follows `tokens[slot, :length]`, for each slot."""

    def end(self, slot: int, tokens: Tokens, num_prompt_tokens: int) -> None: ...

    def forget(self) -> None:
        """Everything that has run or is running."""


class SuffixDrafter:
    """Finds the longest suffix of a sequence in itself, or in an earlier answer of its scope.

    One table maps a run of tokens to where it last ended. An entry is only a hint: what it points
    to is compared with the sequence, and must be of its scope. How often a match of some length
    goes on is learned from every token, drafted or not.
    """

    def __init__(self, num_slots: int, secret: int, memory_tokens: int = _MEMORY_TOKENS) -> None:
        self._salts = random.Random(secret)
        self._matches = np.zeros(num_slots, _MATCH)
        self._table = np.zeros(1 << _TABLE_BITS, np.int32)
        # A ring of answers. The place after each has no scope.
        self._memory = np.zeros(memory_tokens, np.int32)
        self._scopes = np.zeros(memory_tokens, np.uint64)
        self._head = 0
        # By source, record and length: the chance to go on, and the trials behind it.
        self._odds = np.empty((2, _NUM_RECORDS, _LONGEST_MATCH + 1, 2), np.float32)
        self._odds[..., 0] = 1 - 1.4 / np.arange(_LONGEST_MATCH + 1).clip(2)
        self._odds[..., 1] = _PRIOR_TRIALS

    def begin(self, slot: int, scope: int) -> None:
        self._matches[slot] = scope, self._salts.getrandbits(64), 0, 0, 0, False, 0.5

    def guess(self, tokens: Tokens, slots: Ints, lengths: Ints) -> Guesses:
        known = self._table, self._memory, self._scopes, self._odds
        return Guesses(*_guess(self._matches, *known, tokens, slots, lengths))

    def end(self, slot: int, tokens: Tokens, num_prompt_tokens: int) -> None:
        scope = self._matches["scope"][slot]
        if scope == NO_SCOPE or len(tokens) - num_prompt_tokens < 2:
            return
        # With the prompt's end, by which the answer's start is found.
        answer = tokens[max(0, num_prompt_tokens - _LONGEST_MATCH) :][-len(self._memory) // 8 :]
        start = self._head if self._head + len(answer) < len(self._memory) else 0
        end = start + len(answer)
        self._memory[start:end], self._scopes[start:end] = answer, scope
        self._scopes[end], self._head = NO_SCOPE, end + 1
        _index(self._table, self._memory, start, end, scope)

    def forget(self) -> None:
        self._memory = np.zeros(len(self._memory), np.int32)
        self._scopes = np.zeros(len(self._scopes), np.uint64)
        self._matches["scope"] = self._matches["length"] = 0


@compiled()
def _entry(key: np.uint64) -> np.uint64:
    return key >> np.uint64(64 - _TABLE_BITS)


@compiled()
def _index(table: Ints, text: Tokens, start: int, stop: int, salt: np.uint64) -> None:
    for end in range(start, stop):
        key = salt * _MULTIPLIER
        for count in range(1, min(end, _LONGEST_KEY) + 1):
            key = (key ^ np.uint64(text[end - count])) * _MULTIPLIER
            if count > 1 and not count & (count - 1):
                table[_entry(key)] = end


@compiled()
def _search(
    match: Any, table: Ints, own: Tokens, text: Tokens, scopes: Words, salt: np.uint64
) -> None:
    """Moves on to a longer match in `text`, if there is one. `own` itself has no `scopes`."""
    key = salt * _MULTIPLIER
    for count in range(1, min(len(own), _LONGEST_KEY) + 1):
        key = (key ^ np.uint64(own[len(own) - count])) * _MULTIPLIER
        if count == 1 or count & (count - 1):
            continue
        end, length = table[_entry(key)], 0
        if end >= len(text) or (len(scopes) and scopes[end] != salt):
            continue
        while (
            length < min(end, len(own), _LONGEST_MATCH)
            and text[end - 1 - length] == own[len(own) - 1 - length]
            and (not len(scopes) or scopes[end - 1 - length] == salt)
        ):
            length += 1
        if length >= count and length > match.length:
            match.length, match.source, match.is_earlier = length, end, len(scopes) > 0


@compiled()
def _odds_of(match: Any, odds: Floats) -> Floats:
    found: Floats = odds[
        np.int64(match.is_earlier), min(int(match.record * _NUM_RECORDS), _NUM_RECORDS - 1)
    ]
    return found


@compiled()
def _follow(match: Any, own: Tokens, memory: Tokens, scopes: Words, odds: Floats) -> None:
    """Learns from the tokens that have come since the last guess."""
    for token_id in own[match.num_seen :]:
        if not match.length:
            return
        is_right = token_id == (memory if match.is_earlier else own)[match.source]
        cell = _odds_of(match, odds)[match.length]
        cell[1] = min(cell[1] + 1, _MAX_TRIALS)
        cell[0] += (is_right - cell[0]) / cell[1]
        match.record += (is_right - match.record) / 8
        match.source += 1
        is_over = match.is_earlier and scopes[match.source] != match.scope
        match.length = min(match.length + 1, _LONGEST_MATCH) if is_right and not is_over else 0


@compiled()
def _guess(
    matches: NDArray[Any],
    table: Ints,
    memory: Tokens,
    scopes: Words,
    odds: Floats,
    tokens: Tokens,
    slots: Ints,
    lengths: Ints,
) -> tuple[Tokens, Floats]:
    token_ids = np.zeros((len(slots), GUESSED_TOKENS), np.int32)
    chances = np.zeros((len(slots), GUESSED_TOKENS), np.float32)
    for i, slot in enumerate(slots):
        match, own = matches[slot], tokens[slot, : lengths[i]]
        if match.is_earlier and scopes[match.source] != match.scope:  # The ring has moved on.
            match.length = 0
        _follow(match, own, memory, scopes, odds)
        _index(table, own, int(match.num_seen), len(own), match.salt)
        match.num_seen = len(own)
        _search(match, table, own, own, scopes[:0], match.salt)
        if match.scope != NO_SCOPE:
            _search(match, table, own, memory, scopes, match.scope)
        chance, by_length = np.float32(1), _odds_of(match, odds)
        for ahead in range(GUESSED_TOKENS if match.length else 0):
            at = match.source + ahead
            if match.is_earlier:
                if scopes[at] != match.scope:
                    break
                token_ids[i, ahead] = memory[at]
            else:  # A match that runs into the sequence's end repeats itself.
                token_ids[i, ahead] = own[at] if at < len(own) else token_ids[i, at - len(own)]
            chance *= by_length[min(match.length + ahead, _LONGEST_MATCH), 0]
            chances[i, ahead] = chance
    return token_ids, chances
