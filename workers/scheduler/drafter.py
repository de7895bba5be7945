"""Guesses how sequences go on, from where their last tokens came before."""

import random
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Tokens, Words
from warmfleet.core.jit import compiled
from warmfleet.core.ownership import NO_KEY_OWNER, ForgetOrder, Owner
from warmfleet.workers.runner.plan import MAX_DRAFT_TOKENS

GUESSED_TOKENS = MAX_DRAFT_TOKENS + 1  # The first may stand for a token that is not known yet.
NO_SCOPE = 0

_TABLE_BITS = 22
_MEMORY_TOKENS = 1 << 20
_LONGEST_KEY = 8  # Runs of 2, 4 and 8 tokens are looked up.
_LONGEST_MATCH = 32  # A longer one is no likelier to go on.
_NUM_ACCURACIES = 4  # classes of sequences, by how often their guesses have been right
_PRIOR_TRIALS = 4
_MAX_TRIALS = 256
_SCOPES_PER_SWEEP = 4096
_EVERYTHING = ForgetOrder()
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# What the drafter knows of each row.
_MATCH = np.dtype(
    [
        ("scope", np.uint64),
        ("salt", np.uint64),  # of its own entries; secret, so that a collision tells nothing
        ("num_seen", np.int32),  # of the sequence's tokens
        ("length", np.int32),  # 0 for no match
        ("source", np.int32),  # where the token that followed it is
        ("is_earlier", np.bool_),  # in an earlier answer, and not in the sequence itself
        ("accuracy", np.float32),  # the share of its recent guesses that were right
    ],
    align=True,
)


class Guesses(NamedTuple):
    """The tokens that may come next. Both arrays are [sequences, GUESSED_TOKENS]."""

    token_ids: Tokens
    chances: Floats  # that this token and all before it are right; so they never rise


class Drafter(Protocol):
    """Guesses the next tokens of sequences. Whatever it guesses, answers stay the same.

    A *scope* stands for a tenant and salt. No text informs the guesses of another scope.
    """

    def begin(self, row: int, scope: int, owner: Owner = NO_KEY_OWNER) -> None:
        """Notes that a new sequence has the row. With `NO_SCOPE`, only its own text is used."""

    def guess(self, tokens: Tokens, rows: Ints, lengths: Ints) -> Guesses:
        """Guesses what follows `tokens[row, :length]`, for each row."""

    def end(self, row: int, tokens: Tokens, num_prompt_tokens: int) -> None:
        """Notes that a row's sequence has left, with these tokens."""

    def forget(self, order: ForgetOrder = _EVERYTHING) -> int:
        """Forgets these owners' texts, past or running. Returns how many tokens it had kept."""


class SuffixDrafter:
    """Finds the longest suffix of a sequence in itself, or in an earlier answer of its scope.

    After `a b c d ... a b`, it guesses `c d`. One table maps a run of tokens to where it last
    ended. An entry is only a hint: what it points to is compared with the sequence, and must be of
    its scope. How often a match of some length goes on is learned from every token, drafted or not.
    """

    def __init__(self, num_rows: int, secret: int, memory_tokens: int = _MEMORY_TOKENS) -> None:
        self._salts = random.Random(secret)
        self._matches = np.zeros(num_rows, _MATCH)
        self._table = np.zeros(1 << _TABLE_BITS, np.int32)
        # A ring of answers. The place after each has no scope.
        self._memory = np.zeros(memory_tokens, np.int32)
        self._scopes = np.zeros(memory_tokens, np.uint64)
        self._head = 0
        self._owners: dict[int, Owner] = {}  # by scope
        self._sweep_at = _SCOPES_PER_SWEEP
        # By source, accuracy and length: the chance to go on, and the trials behind it.
        self._odds = np.empty((2, _NUM_ACCURACIES, _LONGEST_MATCH + 1, 2), np.float32)
        self._odds[..., 0] = 1 - 1.4 / np.arange(_LONGEST_MATCH + 1).clip(2)
        self._odds[..., 1] = _PRIOR_TRIALS

    def begin(self, row: int, scope: int, owner: Owner = NO_KEY_OWNER) -> None:
        if len(self._owners) >= self._sweep_at:
            self._sweep_owners()
        if scope != NO_SCOPE:
            self._owners[scope] = owner
        self._matches[row] = 0
        match = self._matches[row]
        match["scope"] = scope
        match["salt"] = self._salts.getrandbits(64)
        match["accuracy"] = 0.5

    def guess(self, tokens: Tokens, rows: Ints, lengths: Ints) -> Guesses:
        token_ids, chances = _guess(
            self._matches,
            self._table,
            self._memory,
            self._scopes,
            self._odds,
            tokens,
            rows,
            lengths,
        )
        return Guesses(token_ids, chances)

    def end(self, row: int, tokens: Tokens, num_prompt_tokens: int) -> None:
        scope = self._matches["scope"][row]
        if scope == NO_SCOPE or len(tokens) - num_prompt_tokens < 2:
            return
        # The prompt's end is kept too, since the answer's start is found by it.
        answer = tokens[max(0, num_prompt_tokens - _LONGEST_MATCH) :][-len(self._memory) // 8 :]
        start = self._head if self._head + len(answer) < len(self._memory) else 0
        end = start + len(answer)
        self._memory[start:end] = answer
        self._scopes[start:end] = scope
        self._memory[end] = 0
        self._scopes[end] = NO_SCOPE
        self._head = end + 1
        _add_to_table(self._table, self._memory, start, end, scope)

    def forget(self, order: ForgetOrder = _EVERYTHING) -> int:
        covered = [scope for scope, owner in self._owners.items() if order.covers(owner)]
        for scope in covered:
            del self._owners[scope]
        scopes = np.array(covered, np.uint64)
        is_running = np.isin(self._matches["scope"], scopes)
        self._matches["scope"][is_running] = NO_SCOPE
        self._matches["length"][is_running] = 0
        is_covered = np.isin(self._scopes, scopes)
        self._scopes[is_covered] = NO_SCOPE
        self._memory[is_covered] = 0
        return int(np.count_nonzero(is_covered))

    def _sweep_owners(self) -> None:
        """Drops the owners of the scopes that have no answer in the ring, and no row."""
        is_last = self._scopes[:-1] != self._scopes[1:]
        in_use = {*self._scopes[:-1][is_last].tolist(), *self._matches["scope"].tolist()}
        self._owners = {scope: owner for scope, owner in self._owners.items() if scope in in_use}
        self._sweep_at = 2 * len(self._owners) + _SCOPES_PER_SWEEP


@compiled()
def _bucket(key: np.uint64) -> np.uint64:
    return key >> np.uint64(64 - _TABLE_BITS)


@compiled()
def _add_to_table(table: Ints, text: Tokens, start: int, stop: int, salt: np.uint64) -> None:
    """Enters the runs of 2, 4 and 8 tokens that end at each position from `start` to `stop`."""
    for end in range(start, stop):
        key = salt * _MULTIPLIER
        for count in range(1, min(end, _LONGEST_KEY) + 1):
            key = (key ^ np.uint64(text[end - count])) * _MULTIPLIER
            if count > 1 and not count & (count - 1):  # a power of two
                table[_bucket(key)] = end


@compiled()
def _search(
    match: Any, table: Ints, own: Tokens, text: Tokens, scopes: Words, salt: np.uint64
) -> None:
    """Moves `match` to a longer match in `text`, if there is one.

    `text` is the ring of answers, or the sequence's `own` tokens, and then `scopes` is empty.
    """
    key = salt * _MULTIPLIER
    for count in range(1, min(len(own), _LONGEST_KEY) + 1):
        key = (key ^ np.uint64(own[len(own) - count])) * _MULTIPLIER
        if count == 1 or count & (count - 1):
            continue
        end = table[_bucket(key)]
        if end >= len(text) or (len(scopes) and scopes[end] != salt):
            continue
        length = 0
        while (
            length < min(end, len(own), _LONGEST_MATCH)
            and text[end - 1 - length] == own[len(own) - 1 - length]
            and (not len(scopes) or scopes[end - 1 - length] == salt)
        ):
            length += 1
        if length >= count and length > match.length:
            match.length = length
            match.source = end
            match.is_earlier = len(scopes) > 0


@compiled()
def _odds_of(match: Any, odds: Floats) -> Floats:
    """Returns the odds of matches like this one: [lengths, 2]."""
    accuracy = min(int(match.accuracy * _NUM_ACCURACIES), _NUM_ACCURACIES - 1)
    found: Floats = odds[np.int64(match.is_earlier), accuracy]
    return found


@compiled()
def _learn(match: Any, own: Tokens, memory: Tokens, scopes: Words, odds: Floats) -> None:
    """Learns from the tokens since the last guess, and follows the match along them."""
    for token_id in own[match.num_seen :]:
        if not match.length:
            return
        text = memory if match.is_earlier else own
        is_right = token_id == text[match.source]
        outcome = np.float32(is_right)
        cell = _odds_of(match, odds)[match.length]  # the chance, and the trials behind it
        cell[1] = min(cell[1] + 1, _MAX_TRIALS)
        cell[0] += (outcome - cell[0]) / cell[1]
        match.accuracy += (outcome - match.accuracy) / 8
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
    rows: Ints,
    lengths: Ints,
) -> tuple[Tokens, Floats]:
    """Brings each row's match up to date, and returns the arrays of `Guesses`."""
    token_ids = np.zeros((len(rows), GUESSED_TOKENS), np.int32)
    chances = np.zeros((len(rows), GUESSED_TOKENS), np.float32)
    for i, row in enumerate(rows):
        match = matches[row]
        own = tokens[row, : lengths[i]]
        if match.is_earlier and scopes[match.source] != match.scope:  # The ring has moved on.
            match.length = 0
        _learn(match, own, memory, scopes, odds)
        _add_to_table(table, own, int(match.num_seen), len(own), match.salt)
        match.num_seen = len(own)
        _search(match, table, own, own, scopes[:0], match.salt)
        if match.scope != NO_SCOPE:
            _search(match, table, own, memory, scopes, match.scope)
        if not match.length:
            continue
        chance = np.float32(1)
        by_length = _odds_of(match, odds)
        for ahead in range(GUESSED_TOKENS):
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
