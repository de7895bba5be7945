"""One choice of a request: what it has gained that its reader has not yet taken."""

import asyncio
import bisect
import codecs
from array import array
from collections.abc import Sequence

from warmfleet.api.results import Chunk, FinishReason, Logprob, TokenLogprobs
from warmfleet.chat.cursor import Ending
from warmfleet.chat.reader import AnswerReader
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.arrays import Tokens
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.generation import Logprobs

# Turns one choice's tokens into text as they come: whole characters only, cut at stop strings.


class Detokenizer:
    """Holds back the bytes of an unfinished character, and drops them if the answer ends there."""

    __slots__ = ("_pending", "_skipped", "_tokenizer", "_whole")

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._whole = tokenizer.whole
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._pending = b""

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        if not self._pending:
            text = self._whole.get(token_id)
            if text is None:
                text = self._tokenizer.token_text(token_id)
                if "\ufffd" in text:
                    return self._add_bytes(token_id)
            return text
        return self._add_bytes(token_id)

    def _add_bytes(self, token_id: int) -> str:
        data = self._pending + self._tokenizer.token_bytes(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text


class StopScanner:
    """Lets text through once no stop string can begin in it."""

    __slots__ = ("_first_chars", "_include_stop", "_stops", "held", "match")

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = sorted(stops)
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._include_stop = include_stop
        self.held = ""  # the longest end of the text that starts a stop string
        self.match: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        """The text that is now safe to send. Sets `match` when a stop string ends in `text`."""
        if not self.held and self._first_chars.isdisjoint(text):
            return text
        window = self.held + text
        if may_stop:
            for stop in self._stops:
                if stop in window and (found := self._find(window)):
                    start, self.match = found
                    self.held = ""
                    return window[: start + len(self.match) if self._include_stop else start]
        start = self._open_end(window)
        self.held = window[start:]
        return window[:start]

    def _find(self, window: str) -> tuple[int, str] | None:
        """Of the stop strings that end in the new text, the first to end; then the longest."""
        old = len(self.held)
        starts = ((window.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        found = [(start, stop) for start, stop in starts if start >= 0]
        return min(found, key=lambda match: (match[0] + len(match[1]), match[0]), default=None)

    def _open_end(self, window: str) -> int:
        stops = self._stops
        for start, char in enumerate(window):
            if char in self._first_chars:
                end = window[start:]
                after = bisect.bisect_right(stops, end)
                if after < len(stops) and stops[after].startswith(end):
                    return start
        return len(window)


# Gives the workers' arrays of log-probabilities the shape that callers read.

_ENTRIES_AT_ONCE = 512  # about a millisecond; other streams get their turn in between


async def describe_output(
    tokenizer: Tokenizer, token_ids: list[int], runs: Sequence[Logprobs]
) -> list[TokenLogprobs]:
    """One entry for each of `token_ids`, which are the tokens at the positions of `runs`."""

    def entry(token_id: int, logprob: float, rank: int | None) -> Logprob:
        text, data = tokenizer.token_text(token_id), tokenizer.token_bytes(token_id)
        return Logprob(logprob, rank, text, data)

    positions: list[TokenLogprobs] = []
    num_entries = 0
    for run in runs:
        for chosen, top_ids, top in zip(run.chosen.tolist(), run.top_ids, run.top, strict=True):
            token_id = token_ids[len(positions)]
            position = {token_id: entry(token_id, chosen, None)}
            best = zip(top_ids.tolist(), top.tolist(), strict=True)
            for rank, (other, logprob) in enumerate(best, start=1):
                position[other] = entry(other, logprob, rank)
            positions.append(position)
            num_entries += len(position)
            if num_entries > _ENTRIES_AT_ONCE:
                num_entries = 0
                await asyncio.sleep(0)
    if len(positions) > 1:  # A reply may have thousands of short choices.
        await asyncio.sleep(0)
    return positions


async def describe_prompt(
    tokenizer: Tokenizer, prompt: Tokens, values: Logprobs | None
) -> list[TokenLogprobs | None]:
    """The first token has no value, since nothing comes before it."""
    runs = [] if values is None else [values]
    return [None, *await describe_output(tokenizer, prompt[1:].tolist(), runs)]


# One choice of a request: what it has gained that its reader has not yet taken.


class Answer:
    __slots__ = (
        "_detokenizer",
        "_min_tokens",
        "_num_taken",
        "_options",
        "_parts",
        "_reader",
        "_scanner",
        "_stop_ids",
        "_tokenizer",
        "finish_reason",
        "index",
        "is_listed",
        "last_token_s",
        "logprobs",
        "stop_reason",
        "token_ids",
        "unread_bytes",
    )

    def __init__(
        self, index: int, prepared: Prepared, tokenizer: Tokenizer, stop_ids: frozenset[int]
    ) -> None:
        options = self._options = prepared.text
        self.index = index
        self.token_ids = array("i")
        self.unread_bytes = 0  # what its news counts as in a reply's size
        self.last_token_s: float | None = None
        self.is_listed = False  # among the answers that have news for the reader
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.logprobs: list[Logprobs] = []
        self._num_taken = 0
        self._parts = [options.echo]
        self._stop_ids = stop_ids
        self._reader = prepared.new_reader(options.echo) if prepared.new_reader else None
        self._tokenizer = tokenizer
        self._min_tokens = prepared.sampling.min_tokens
        self._detokenizer = (
            Detokenizer(tokenizer, options.skip_special_tokens) if options.detokenize else None
        )
        self._scanner = StopScanner(options.stop, options.include_stop) if options.stop else None

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens if self._reader else 0

    @property
    def has_called(self) -> bool:
        return self.finish_reason == "stop" and bool(self._reader and self._reader.num_calls)

    def add(self, token_id: int) -> bool:
        """Whether the token completes a stop string."""
        self.token_ids.append(token_id)
        if token_id in self._stop_ids:
            if token_id in self._options.stop_token_ids:
                self.stop_reason = token_id
            if not self._options.include_stop:
                return False
        if self._detokenizer is None:
            return False
        text = self._detokenizer.add(token_id)
        scanner = self._scanner
        if scanner is not None:
            text = scanner.add(text, len(self.token_ids) > self._min_tokens)
        self._parts.append(text)
        if self._reader is not None:
            self._read(self._reader, token_id, text)
        if scanner is None or scanner.match is None:
            return False
        self.stop_reason = scanner.match
        return True

    def _read(self, reader: AnswerReader, token_id: int, text: str) -> None:
        if token_id in self._options.marker_ids:
            text = self._release() + self._tokenizer.token_text(token_id)
        reader.feed(text, len(self.token_ids))

    def _release(self) -> str:
        """The text that was held as the possible start of a stop string."""
        if self._scanner is None:
            return ""
        held, self._scanner.held = self._scanner.held, ""
        self._parts.append(held)
        return held

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        held = self._release()
        if self._reader is not None:
            self._reader.feed(held, len(self.token_ids))
            self._reader.finish(self._ending())

    def _ending(self) -> Ending:
        if self.finish_reason == "length":
            return Ending.OUT_OF_TOKENS
        return Ending.NATURAL if self.stop_reason is None else Ending.STOPPED

    def take(self) -> tuple[Chunk, list[Logprobs]]:
        """The news, with its log-probabilities still as arrays: wording them can take long."""
        chunk = Chunk(self.index, "".join(self._parts), self.token_ids[self._num_taken :].tolist())
        if self.finish_reason is not None:
            chunk.finish_reason, chunk.stop_reason = self.finish_reason, self.stop_reason
        if self._reader is not None:
            chunk.parsed = self._reader.take()
        logprobs = self.logprobs
        self._parts, self.logprobs, self._num_taken = [], [], len(self.token_ids)
        self.is_listed = False
        return chunk, logprobs
