"""Remembers digests of recent prompts, and explains a new one's miss from the most alike."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from warmfleet.advice.causes import Ranking, advice_for
from warmfleet.advice.parts import Difference, first_difference
from warmfleet.advice.runs import Overlap, Runs, cut, num_shared, overlap
from warmfleet.core.arrays import Tokens
from warmfleet.messages.advice import AnswerNote, CacheAdvice, Note, PromptNote

MAX_TABLE_BYTES = 64 * 2**20
MIN_LOST_TOKENS = 32

_ENTRY_BYTES = 768  # what Python spends beside the digests
_NUM_ALIKE = 3  # prompts that are compared, beside those with the longest shared prefixes
_MIN_UNBROKEN = 24  # Boilerplate, such as JSON's, is alike only in shorter stretches.
_NEW_FOR_A_LOST = 3  # More new tokens than this ahead of each known one make a new prompt.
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
    start: int  # of the first run that differs
    end: int
    overlap: Overlap
    lost_tokens: int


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
        # By a digest of a run or of a prefix, the last prompt that had it. Only a hint: digests
        # collide, and prompts leave.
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
        while self.num_bytes > self._max_bytes:
            self._remove(next(iter(self._entries)))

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
        found = (_match(new, old, shared, miss) for old, shared in alike if shared >= continued)
        if not (matches := [match for match in found if match is not None]):
            return None
        # Of those that cost about as much, the one that parts nearest to where the cache did.
        enough = 0.8 * max(match.lost_tokens for match in matches)
        best = max(matches, key=lambda m: (m.lost_tokens >= enough, m.start, m.lost_tokens))
        return self._advise(new, best, miss, num_known)

    def _alike(self, new: _Remembered, num_known: int) -> list[_Remembered]:
        """The prompts that share the longest prefixes, and those with most of what follows."""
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
        return [self._entries[n] for n in dict.fromkeys([*sharing, *voted[:_NUM_ALIKE]])]

    def _advise(
        self, new: _Remembered, match: _Match, miss: int, num_known: int
    ) -> CacheAdvice | None:
        difference = _blame(new, match)
        lost, size = match.lost_tokens, new.num_prompt_tokens
        if difference.cause == "key_order":
            # Keys in another order break most runs, though all the text was seen.
            lost = max(lost, min(difference.same_bytes // _BYTES_A_TOKEN, size - miss))
        elif not _stands_out(match, miss):
            return None
        if lost < MIN_LOST_TOKENS:
            return None
        token = num_known if match.start <= num_known < match.end else match.start
        advice = advice_for(difference, token, lost)
        self.ranking.add(difference.cause, advice)
        return advice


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
    return _Match(old, start, int(new.runs.ends[shared]), found, lost)


def _stands_out(match: _Match, miss: int) -> bool:
    """Whether the known text is more than a phrase that a new prompt happens to have too."""
    ends = match.overlap.ends.clip(miss)
    sizes = ends - match.overlap.starts.clip(miss)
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
