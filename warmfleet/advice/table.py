"""Remembers digests of recent prompts, and explains a new one's miss from the most alike."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, TypeVarTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.advice.causes import Difference, Ranking, advice_for
from warmfleet.advice.parts import first_difference, meanings
from warmfleet.advice.runs import Overlap, Runs, cut, cut_each, num_shared, overlap
from warmfleet.core.arrays import Tokens
from warmfleet.core.ownership import ForgetOrder, Owner
from warmfleet.wire.advice import AdviceNote, AnswerNote, CacheAdvice, Note, PromptNote

MAX_TABLE_BYTES = 64 * 2**20
MIN_LOST_TOKENS = 32

_ENTRY_BYTES = 768  # what Python spends beside the digests
_MIN_CUT_TOGETHER = 3  # prompts
_NUM_ALIKE = 3  # prompts that are compared, beside those with the longest shared prefixes
_MIN_UNBROKEN = 24  # Boilerplate, such as JSON's, is alike only in shorter stretches.
_NEW_FOR_A_LOST = 3  # More new tokens than this ahead of each known one make a new prompt.
_ENOUGH = 0.8  # of the largest loss, to count as about as much
_MAX_SHORT_TOKENS = 4096
_NEAR = 32  # tokens between two places that count as the same
_LAST_RUN_TOKENS = 64  # enough to hold a prompt's last run, which its answer goes on with
_BYTES_A_TOKEN = 4  # a little more than JSON has

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Remembered:
    """Holds the digests of one prompt."""

    key: int
    root: bytes
    owner: Owner
    runs: Runs  # with the answer's, once that is known
    parts: bytes
    num_prompt_tokens: int

    @property
    def num_bytes(self) -> int:
        """Returns the memory that it takes in the table."""
        return _ENTRY_BYTES + self.runs.digests.nbytes + self.runs.ends.nbytes + len(self.parts)


@dataclass(frozen=True, slots=True)
class _Match:
    """Holds what a new prompt has in common with one old prompt, past their difference."""

    old: _Remembered
    shared: int  # leading runs
    overlap: Overlap
    lost_tokens: int


class _Candidate(NamedTuple):
    """Names an old prompt that a new one may have been meant to reuse."""

    old: _Remembered
    shared: int  # leading runs


@dataclass(frozen=True, slots=True)
class _Finding:
    """Holds the explanation of a miss."""

    difference: Difference
    shared: int  # leading runs, ahead of the difference
    lost_tokens: int


def guarded(work: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T | None:
    """Returns `work(*arguments)`, or logs its error and returns None.

    A fault in explaining a request must not fail it, or any other.
    """
    try:
        return work(*arguments)
    except Exception:
        _log.exception("A prompt could not be examined for cache advice.")
        return None


def may_have_lost(note: PromptNote) -> bool:
    """Tells whether a prompt missed enough tokens to be worth explaining."""
    return note.num_tokens - note.num_known >= MIN_LOST_TOKENS


def answer_note(key: int, prompt: Tokens, answer: Sequence[int]) -> AnswerNote | None:
    """Returns the note that adds an answer to its prompt, or None if it is too short to matter."""
    if len(answer) < MIN_LOST_TOKENS:
        return None
    start = max(len(prompt) - _LAST_RUN_TOKENS, 0)
    return AnswerNote(key, start, np.concatenate([prompt[start:], answer], dtype=np.int32))


class PromptTable:
    """Finds the earlier prompt that a new one nearly repeats, and says what the difference cost.

    It keeps no token and no text, and compares only prompts of one root: one tenant, salt and
    adapter. Past `max_bytes`, the oldest prompts go first.
    """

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

    def add_each(self, notes: Sequence[Note]) -> list[CacheAdvice | None]:
        """Takes in notes one after another, and returns what `add` would for each."""
        short = {
            index: note
            for index, note in enumerate(notes)
            if isinstance(note, PromptNote) and not note.head and len(note.tokens)
        }
        runs: dict[int, Runs] = {}
        if len(short) >= _MIN_CUT_TOGETHER:
            prompts = [note.tokens for note in short.values()]
            roots = [note.root for note in short.values()]
            runs = dict(zip(short, cut_each(prompts, roots), strict=True))
        return [guarded(self.add, note, runs.get(index)) for index, note in enumerate(notes)]

    def add(self, note: Note, runs: Runs | None = None) -> CacheAdvice | None:
        """Takes in a note. Returns advice if it is of a prompt whose miss was avoidable."""
        if isinstance(note, AnswerNote):
            self._add_answer(note)
            return None
        if isinstance(note, AdviceNote):
            self._rank(note)
            return None
        if note.key in self._numbers:  # It was sent again.
            return None
        runs = runs or cut(note.tokens, note.root, note.head)
        entry = _Remembered(
            note.key,
            note.root,
            note.owner,
            runs,
            note.outline(),
            num_prompt_tokens=note.num_tokens,
        )
        advice = None
        if may_have_lost(note) and not self._is_plainly_new(entry, note.num_known):
            advice = self._explain(entry, note)
        # A number must fit `_latest`, where 0 means no prompt.
        self._last_number = self._last_number % (2**32 - 1) + 1
        self._keep(self._last_number, entry)
        return advice

    def forget(self) -> None:
        """Forgets every prompt, for when the cache is emptied. The ranking stays."""
        for number in list(self._entries):
            self._remove(number)

    def forget_owners(self, order: ForgetOrder) -> int:
        """Forgets the prompts of the owners that `order` covers, and returns how many they were."""
        numbers = [number for number, entry in self._entries.items() if order.covers(entry.owner)]
        for number in numbers:
            self._remove(number)
        # The buckets that a prompt is listed in are bits of its digests.
        self._latest[~np.isin(self._latest, list(self._entries))] = 0
        self.ranking.forget(order)
        return len(numbers)

    def _rank(self, note: AdviceNote) -> None:
        """Adds advice that a gateway made, or completed, to the ranking."""
        if note.is_suspected:
            self.ranking.add("suspected", note.advice, note.owner, note.tenant)
        else:
            self.ranking.complete(note.advice)

    def _add_answer(self, note: AnswerNote) -> None:
        """Extends a remembered prompt with its answer, which the next turn should repeat."""
        number = self._numbers.get(note.key)
        if number is not None:
            entry = self._remove(number)
            entry.runs = entry.runs.continued(cut(note.tokens, entry.root), note.start)
            self._keep(number, entry)

    def _keep(self, number: int, entry: _Remembered) -> None:
        """Stores a prompt as the newest, indexes it, and drops the oldest if the table is full."""
        self._entries[number] = entry
        self._numbers[entry.key] = number
        self.num_bytes += entry.num_bytes
        self._latest[entry.runs.digests % len(self._latest)] = number
        self._latest[_prefixes(entry.runs) % len(self._latest)] = number
        if entry.parts:
            self._latest[self._part_buckets(entry)] = number
        while self.num_bytes > self._max_bytes:
            self._remove(next(iter(self._entries)))

    def _part_buckets(self, entry: _Remembered) -> NDArray[np.uint64]:
        """Returns the bucket of `_latest` for each of a chat's parts."""
        return meanings(entry.parts) % np.uint64(len(self._latest))

    def _remove(self, number: int) -> _Remembered:
        entry = self._entries.pop(number)
        del self._numbers[entry.key]
        self.num_bytes -= entry.num_bytes
        return entry

    def _is_plainly_new(self, new: _Remembered, num_known: int) -> bool:
        """Tells at little cost that too few of a plain prompt's missed tokens were seen before.

        A chat is always examined, since JSON in another order has lost reuse with no run in common.
        So is a long prompt, since the older one that it goes on from should then leave the table.
        """
        if new.parts or new.num_prompt_tokens > _MAX_SHORT_TOKENS:
            return False
        first_missed = int(new.runs.ends.searchsorted(num_known, "right"))
        numbers = self._latest[new.runs.digests[first_missed:] % len(self._latest)].tolist()
        ends = new.runs.ends[first_missed:].tolist()
        num_seen = 0
        start = num_known
        for number, end in zip(numbers, ends, strict=True):
            if number:
                num_seen += end - start
            start = end
        return num_seen < MIN_LOST_TOKENS

    def _explain(self, new: _Remembered, note: PromptNote) -> CacheAdvice | None:
        """Returns the advice for the tokens of a prompt that the cache did not know, if any."""
        num_known = note.num_known
        alike = [
            _Candidate(old, num_shared(new.runs, old.runs)) for old in self._alike(new, num_known)
        ]
        # The cache's count is in whole blocks, and it forgets, so the true miss may begin later.
        miss = max([num_known, *(new.runs.start_of(each.shared) for each in alike)])
        num_continued = 0  # the runs of a prompt that this one only adds to, which is no mistake
        for old, shared in alike:
            if shared >= int(old.runs.ends.searchsorted(old.num_prompt_tokens)):
                num_continued = max(num_continued, shared)
            has_answer = old.runs.ends[-1] > old.num_prompt_tokens
            if has_answer and shared >= len(old.runs.ends) - 1:
                self._remove(self._numbers[old.key])  # The new prompt tells all that it did.
        candidates = [each for each in alike if each.shared >= num_continued]
        candidates.sort(key=lambda each: -each.shared)

        found = _displaced(new, candidates, miss) or _respelled(new, candidates, miss)
        if found is None:
            return None
        # Where the cache's miss falls inside the first run that differs, it is the closer guess.
        start = new.runs.start_of(found.shared)
        token = num_known if start <= num_known < new.runs.ends[found.shared] else start
        advice = advice_for(found.difference, token, found.lost_tokens)
        self.ranking.add(found.difference.cause, advice, note.owner, note.tenant)
        return advice

    def _alike(self, new: _Remembered, num_known: int) -> list[_Remembered]:
        """Returns the few remembered prompts that are worth comparing with a new one."""
        size = len(self._latest)
        first_missed = int(new.runs.ends.searchsorted(num_known, "right"))

        # Those that share a long prefix. The first are at the cache's miss. Later ones are prompts
        # that the cache forgot, or collisions.
        prefixes = _prefixes(new.runs)[max(first_missed - 2, 0) :]
        by_prefix = self._of_root(self._latest[prefixes % size].tolist(), new.root)
        # Those that have the most of the runs that were missed.
        votes = Counter(self._latest[new.runs.digests[first_missed:] % size].tolist())
        voted = [number for number, count in votes.most_common(4 * _NUM_ALIKE) if count > 1]
        by_runs = self._of_root(voted, new.root)
        # The one that has the latest of its parts, which finds JSON that was respelled.
        by_part = self._of_root(self._latest[self._part_buckets(new)[::-1]].tolist(), new.root)

        numbers = dict.fromkeys([*by_prefix[:_NUM_ALIKE], *by_runs[:_NUM_ALIKE], *by_part[:1]])
        return [self._entries[number] for number in numbers]

    def _of_root(self, numbers: list[int], root: bytes) -> list[int]:
        """Returns, once each, the numbers whose prompts are still here and have this root."""
        entries = self._entries
        return [n for n in dict.fromkeys(numbers) if n in entries and entries[n].root == root]


def _displaced(new: _Remembered, candidates: list[_Candidate], miss: int) -> _Finding | None:
    """Looks for known runs that come after a difference, and so could not be reused."""
    matches: list[_Match] = []
    for old, shared in candidates:
        if match := _match(new, old, shared, miss):
            matches.append(match)
            if match.lost_tokens >= _ENOUGH * (new.num_prompt_tokens - miss):
                break
    if not matches:
        return None
    # Of those that cost about as much, take the one that parts nearest to where the cache did.
    enough = _ENOUGH * max(match.lost_tokens for match in matches)
    best = max(matches, key=lambda m: (m.lost_tokens >= enough, m.shared, m.lost_tokens))
    difference = _blame(new, best)
    lost = best.lost_tokens
    end = new.num_prompt_tokens
    if difference.lone_bytes is not None:  # What is known past the part is only the template's.
        end = new.runs.start_of(best.shared) + difference.lone_bytes // _BYTES_A_TOKEN
    if difference.cause == "key_order":
        lost = max(lost, _respelled_tokens(new, difference, miss))
    # However long a changed image is, it does not make a new prompt of the text after it.
    elif difference.cause != "image" and not _stands_out(best.overlap, miss, end):
        return None
    return _Finding(difference, best.shared, lost) if lost >= MIN_LOST_TOKENS else None


def _respelled(new: _Remembered, candidates: list[_Candidate], miss: int) -> _Finding | None:
    """Looks for JSON with its keys in another order, which can break every run."""
    for old, shared in candidates:
        if shared == len(new.runs.ends) or new.runs.ends[shared] + _NEAR < miss:
            continue
        if new.parts.startswith(old.parts):  # It only adds to that chat, as most turns do.
            return None
        difference = first_difference(new.parts, old.parts)
        if difference and difference.cause == "key_order":
            lost = _respelled_tokens(new, difference, miss)
            return _Finding(difference, shared, lost) if lost >= MIN_LOST_TOKENS else None
    return None


def _respelled_tokens(new: _Remembered, difference: Difference, miss: int) -> int:
    """Estimates the tokens lost to respelled JSON, from the bytes that mean what they did."""
    return min(difference.same_bytes // _BYTES_A_TOKEN, new.num_prompt_tokens - miss)


def _prefixes(runs: Runs) -> NDArray[np.uint32]:
    """Returns a digest of each prefix of the runs."""
    return np.add.accumulate(runs.digests, dtype=np.uint32)


def _match(new: _Remembered, old: _Remembered, shared: int, miss: int) -> _Match | None:
    """Compares a new prompt with one old one. Returns None if that does not explain the miss."""
    found = overlap(new.runs, old.runs, shared)
    if found is None:
        return None
    start = new.runs.start_of(shared)
    # If it went on with another prompt past this difference, that text must be in both.
    if found.num_between(start, miss) < (miss - start) / 2 - _NEAR:
        return None
    lost = found.num_between(miss, new.num_prompt_tokens)
    return _Match(old, shared, found, lost)


def _stands_out(found: Overlap, miss: int, end: int) -> bool:
    """Tells whether the known text is more than a phrase that a new prompt happens to have too."""
    # Clip each stretch to the tokens from `miss` to `end`. These arrays are [stretches].
    ends = np.maximum(np.minimum(found.ends, end), miss)
    sizes = ends - np.maximum(np.minimum(found.starts, end), miss)
    known = sizes.cumsum()
    is_worth = (known >= MIN_LOST_TOKENS) & (known * (1 + _NEW_FOR_A_LOST) >= ends - miss)
    return bool(sizes.max() >= _MIN_UNBROKEN and is_worth.any())


def _blame(new: _Remembered, match: _Match) -> Difference:
    """Names the difference. The parts say where, and the runs say what happened inside a part."""
    kind = match.overlap.kind
    difference = first_difference(new.parts, match.old.parts) or Difference(kind)
    # An answer that came back shorter has most likely lost its reasoning.
    if difference.cause == "answer" and match.overlap.shift < 0 and kind != "reordered":
        return replace(difference, cause="reasoning")
    if difference.cause == "changed" and difference.field == "messages" and kind == "reordered":
        return replace(difference, cause=kind)
    return difference
