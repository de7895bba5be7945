"""Remembers digests of recent prompts, and explains a new one's miss from the most alike."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.advice.parts import Difference, Ranking, advice_for, first_difference, meanings
from warmfleet.advice.runs import Overlap, Runs, cut, num_shared, overlap
from warmfleet.core.arrays import Tokens
from warmfleet.wire.advice import AdviceNote, AnswerNote, CacheAdvice, Note, PromptNote

MAX_TABLE_BYTES = 64 * 2**20
MIN_LOST_TOKENS = 32

_ENTRY_BYTES = 768  # what Python spends beside the digests
_NUM_ALIKE = 3  # prompts that are compared, beside those with the longest shared prefixes
_MIN_UNBROKEN = 24  # Boilerplate, such as JSON's, is alike only in shorter stretches.
_NEW_FOR_A_LOST = 3  # More new tokens than this ahead of each known one make a new prompt.
_ENOUGH = 0.8  # of the largest loss, to count as about as much
_NEAR = 32  # tokens between two places that count as the same
_LAST_RUN_TOKENS = 64  # enough to hold a prompt's last run, which its answer goes on with
_BYTES_A_TOKEN = 4  # a little more than JSON has


@dataclass(slots=True)
class _Remembered:
    key: int
    root: bytes
    runs: Runs  # with the answer's, once that is known
    parts: bytes
    num_prompt_tokens: int

    @property
    def num_bytes(self) -> int:
        return _ENTRY_BYTES + self.runs.digests.nbytes + self.runs.ends.nbytes + len(self.parts)


@dataclass(frozen=True, slots=True)
class _Match:
    old: _Remembered
    shared: int  # leading runs
    overlap: Overlap
    lost_tokens: int


_Suspects: TypeAlias = list[tuple[_Remembered, int]]  # each with its shared runs, the most first
_Finding: TypeAlias = tuple[Difference, int, int]  # with the shared runs and the lost tokens


def may_have_lost(note: PromptNote) -> bool:
    return len(note.tokens) - note.num_known >= MIN_LOST_TOKENS


def answer_note(key: int, prompt: Tokens, answer: Sequence[int]) -> AnswerNote | None:
    """None for an answer that is too short to be missed."""
    if len(answer) < MIN_LOST_TOKENS:
        return None
    start = max(len(prompt) - _LAST_RUN_TOKENS, 0)
    return AnswerNote(key, start, np.concatenate([prompt[start:], answer], dtype=np.int32))


class PromptTable:
    """It keeps no token and no text, and compares only prompts of one root. The oldest go first."""

    def __init__(self, max_bytes: int = MAX_TABLE_BYTES) -> None:
        self.ranking = Ranking()
        # By a digest of a run, a prefix or a part, the last prompt that had it. Only a hint:
        # digests collide, and prompts leave.
        self._latest = np.zeros(max_bytes // 16, np.uint32)
        self._max_bytes = max_bytes
        self._entries: OrderedDict[int, _Remembered] = OrderedDict()  # by their numbers
        self._numbers: dict[int, int] = {}  # by their keys
        self._last_number = 0
        self.num_bytes = self._latest.nbytes

    def add(self, note: Note) -> CacheAdvice | None:
        if isinstance(note, AnswerNote):
            self._add_answer(note)
            return None
        if isinstance(note, AdviceNote):
            self._rank(note)
            return None
        if note.key in self._numbers:  # It was sent again.
            return None
        runs = cut(note.tokens, note.root)
        entry = _Remembered(note.key, note.root, runs, note.outline(), len(note.tokens))
        advice = self._explain(entry, note.num_known) if may_have_lost(note) else None
        self._last_number = self._last_number % (2**32 - 1) + 1
        self._keep(self._last_number, entry)
        return advice

    def forget(self) -> None:
        """For when the cache is emptied. The ranking stays."""
        for number in list(self._entries):
            self._remove(number)

    def _rank(self, note: AdviceNote) -> None:
        if note.is_suspected:
            self.ranking.add("suspected", note.advice)
        else:
            self.ranking.complete(note.advice)

    def _add_answer(self, note: AnswerNote) -> None:
        if (number := self._numbers.get(note.key)) is not None:
            entry = self._remove(number)
            entry.runs = entry.runs.continued(cut(note.tokens, entry.root), note.start)
            self._keep(number, entry)

    def _keep(self, number: int, entry: _Remembered) -> None:
        self._entries[number], self._numbers[entry.key] = entry, number
        self.num_bytes += entry.num_bytes
        self._latest[entry.runs.digests % len(self._latest)] = number
        self._latest[_prefixes(entry.runs) % len(self._latest)] = number
        self._latest[self._part_slots(entry)] = number
        while self.num_bytes > self._max_bytes:
            self._remove(next(iter(self._entries)))

    def _part_slots(self, entry: _Remembered) -> list[int]:
        return [meaning % len(self._latest) for meaning in meanings(entry.parts)]

    def _remove(self, number: int) -> _Remembered:
        entry = self._entries.pop(number)
        del self._numbers[entry.key]
        self.num_bytes -= entry.num_bytes
        return entry

    def _explain(self, new: _Remembered, num_known: int) -> CacheAdvice | None:
        alike = [(old, num_shared(new.runs, old.runs)) for old in self._alike(new, num_known)]
        # The cache's count is in whole blocks, and it forgets.
        miss = max([num_known, *(new.runs.start_of(shared) for _, shared in alike)])
        continued = 0  # the runs of a prompt that this one only adds to, which is no mistake
        for old, shared in alike:
            if shared >= int(old.runs.ends.searchsorted(old.num_prompt_tokens)):
                continued = max(continued, shared)
            if shared >= len(old.runs.ends) - 1 and old.runs.ends[-1] > old.num_prompt_tokens:
                self._remove(self._numbers[old.key])  # The new prompt tells all that it did.
        suspects = sorted((each for each in alike if each[1] >= continued), key=lambda e: -e[1])
        found = _displaced(new, suspects, miss) or _respelled(new, suspects, miss)
        if found is None:
            return None
        difference, shared, lost = found
        start = new.runs.start_of(shared)
        token = num_known if start <= num_known < new.runs.ends[shared] else start
        advice = advice_for(difference, token, lost)
        self.ranking.add(difference.cause, advice)
        return advice

    def _alike(self, new: _Remembered, num_known: int) -> list[_Remembered]:
        """The prompts that share the longest prefixes, most of what follows, and a late part."""
        digests, size = new.runs.digests, len(self._latest)
        missed = int(new.runs.ends.searchsorted(num_known, "right"))
        by_prefix = self._latest[_prefixes(new.runs)[max(missed - 2, 0) :] % size].tolist()
        votes = Counter(self._latest[digests[missed:] % size].tolist())

        def own(numbers: list[int]) -> list[int]:
            entries = self._entries
            return [n for n in numbers if n in entries and entries[n].root == new.root]

        # The first are at the cache's miss. Later ones are prompts that it forgot, or collisions.
        sharing = own(list(dict.fromkeys(by_prefix)))[:_NUM_ALIKE]
        voted = own([number for number, count in votes.most_common(4 * _NUM_ALIKE) if count > 1])
        by_part = own(list(dict.fromkeys(self._latest[self._part_slots(new)[::-1]].tolist())))
        numbers = dict.fromkeys([*sharing, *voted[:_NUM_ALIKE], *by_part[:1]])
        return [self._entries[number] for number in numbers]


def _displaced(new: _Remembered, suspects: _Suspects, miss: int) -> _Finding | None:
    """Known runs that come after a difference."""
    matches: list[_Match] = []
    for old, shared in suspects:
        if match := _match(new, old, shared, miss):
            matches.append(match)
            if match.lost_tokens >= _ENOUGH * (new.num_prompt_tokens - miss):
                break
    if not matches:
        return None
    # Of those that cost about as much, the one that parts nearest to where the cache did.
    enough = _ENOUGH * max(match.lost_tokens for match in matches)
    best = max(matches, key=lambda m: (m.lost_tokens >= enough, m.shared, m.lost_tokens))
    difference, lost, end = _blame(new, best), best.lost_tokens, new.num_prompt_tokens
    if difference.lone_bytes is not None:  # What is known past the part is only the template's.
        end = new.runs.start_of(best.shared) + difference.lone_bytes // _BYTES_A_TOKEN
    if difference.cause == "key_order":
        lost = max(lost, _respelled_tokens(new, difference, miss))
    elif not _stands_out(best.overlap, miss, end):
        return None
    return (difference, best.shared, lost) if lost >= MIN_LOST_TOKENS else None


def _respelled(new: _Remembered, suspects: _Suspects, miss: int) -> _Finding | None:
    """JSON with its keys in another order, which can break every run."""
    for old, shared in suspects:
        if shared == len(new.runs.ends) or new.runs.ends[shared] + _NEAR < miss:
            continue
        difference = first_difference(new.parts, old.parts)
        if difference and difference.cause == "key_order":
            lost = _respelled_tokens(new, difference, miss)
            return (difference, shared, lost) if lost >= MIN_LOST_TOKENS else None
    return None


def _respelled_tokens(new: _Remembered, difference: Difference, miss: int) -> int:
    return min(difference.same_bytes // _BYTES_A_TOKEN, new.num_prompt_tokens - miss)


def _prefixes(runs: Runs) -> NDArray[np.uint32]:
    return runs.digests.cumsum(dtype=np.uint32)


def _match(new: _Remembered, old: _Remembered, shared: int, miss: int) -> _Match | None:
    if (found := overlap(new.runs, old.runs, shared)) is None:
        return None
    start = new.runs.start_of(shared)
    # If it went on with another prompt past this difference, that text must be in both.
    if found.num_between(start, miss) < (miss - start) / 2 - _NEAR:
        return None
    lost = found.num_between(miss, new.num_prompt_tokens)
    return _Match(old, shared, found, lost)


def _stands_out(found: Overlap, miss: int, end: int) -> bool:
    """Whether the known text is more than a phrase that a new prompt happens to have too."""
    ends = np.maximum(np.minimum(found.ends, end), miss)
    sizes = ends - np.maximum(np.minimum(found.starts, end), miss)
    known = sizes.cumsum()
    is_worth = (known >= MIN_LOST_TOKENS) & (known * (1 + _NEW_FOR_A_LOST) >= ends - miss)
    return bool(sizes.max() >= _MIN_UNBROKEN and is_worth.any())


def _blame(new: _Remembered, match: _Match) -> Difference:
    """The parts say where, and the runs say what happened inside a part."""
    kind = match.overlap.kind
    difference = first_difference(new.parts, match.old.parts) or Difference(kind)
    if difference.cause == "answer" and match.overlap.shift < 0 and kind != "reordered":
        return replace(difference, cause="reasoning")
    if difference.cause == "changed" and difference.field == "messages" and kind == "reordered":
        return replace(difference, cause=kind)
    return difference
