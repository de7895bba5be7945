"""Turns the tokens of one choice into what its caller reads.

`Answer` takes the tokens as they come. Each passes through a `Detokenizer`, which gives whole
characters, a `StopScanner`, which cuts the text at a stop string, and for a chat a reader, which
finds reasoning and tool calls. Log-probabilities stay arrays until the caller takes a chunk.
"""

import asyncio
import bisect
import codecs
from array import array
from collections.abc import Sequence
from typing import TypeVar

from warmfleet.api.results import Chunk, CompletionOutput, FinishReason, Logprob, TokenLogprobs
from warmfleet.chat.cursor import Ending
from warmfleet.chat.reader import AnswerReader
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.arrays import Tokens
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.generation import Logprobs

_Taken = TypeVar("_Taken", Chunk, CompletionOutput)

# So many log-probabilities take about a millisecond to describe. Then other streams get a turn.
_ENTRIES_AT_ONCE = 512


class Detokenizer:
    """Turns tokens into text one at a time, and gives only whole characters.

    It holds back the bytes of an unfinished character, and drops them if the answer ends there.
    """

    __slots__ = ("_pending", "_skipped", "_tokenizer", "_whole")

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._whole = tokenizer.whole  # the text of tokens that are known to be whole characters
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._pending = b""  # the start of an unfinished character

    def add(self, token_id: int) -> str:
        """Returns the text that the token completes, which may be none."""
        if token_id in self._skipped:
            return ""
        if self._pending:
            return self._add_bytes(token_id)
        text = self._whole.get(token_id)
        if text is None:
            text = self._tokenizer.token_text(token_id)
            if "\ufffd" in text:  # The token may be only part of a character.
                return self._add_bytes(token_id)
        return text

    def _add_bytes(self, token_id: int) -> str:
        data = self._pending + self._tokenizer.token_bytes(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text


class StopScanner:
    """Finds stop strings in a text that comes in pieces, and holds back what may begin one.

    With the stop string "END", the piece "the E" lets "the " through and holds "E". A next piece
    "ND" is a match, while "gg" lets "Egg" through.
    """

    __slots__ = ("_first_chars", "_include_stop", "_stops", "held", "match")

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = sorted(stops)
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._include_stop = include_stop
        self.held = ""  # the longest end of the text that starts a stop string
        self.match: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is safe to send. Sets `match` if a stop string ends in `text`."""
        if not self.held and self._first_chars.isdisjoint(text):
            return text
        window = self.held + text
        if may_stop:
            for stop in self._stops:
                if stop in window:  # This cheap test nearly always fails.
                    found = self._find(window)
                    if found is not None:
                        return self._cut(window, *found)
        start = self._start_of_possible_stop(window)
        self.held = window[start:]
        return window[:start]

    def release(self) -> str:
        """Returns the text that was held back, and holds it no longer."""
        held = self.held
        self.held = ""
        return held

    def _find(self, window: str) -> tuple[int, str] | None:
        """Returns the start and the text of the first stop string that ends in the new text.

        Of two that end together, the longer one counts.
        """
        found = []
        for stop in self._stops:
            start = window.find(stop, max(0, len(self.held) - len(stop) + 1))
            if start >= 0:
                found.append((start, stop))
        return min(found, key=lambda match: (match[0] + len(match[1]), match[0]), default=None)

    def _cut(self, window: str, start: int, stop: str) -> str:
        self.match = stop
        self.held = ""
        end = start + len(stop) if self._include_stop else start
        return window[:end]

    def _start_of_possible_stop(self, window: str) -> int:
        """Returns the first position from which the rest of `window` begins a stop string."""
        stops = self._stops
        for start, char in enumerate(window):
            if char in self._first_chars:
                # The stop strings are sorted, so one that begins with `rest` comes right after it.
                rest = window[start:]
                after = bisect.bisect_right(stops, rest)
                if after < len(stops) and stops[after].startswith(rest):
                    return start
        return len(window)


async def describe_output(
    tokenizer: Tokenizer, token_ids: list[int], runs: Sequence[Logprobs]
) -> list[TokenLogprobs]:
    """Returns a worker's arrays of log-probabilities in the shape that callers read.

    `token_ids` are the tokens at the positions of `runs`, and each gets one entry.
    """

    def entry(token_id: int, logprob: float, rank: int | None) -> Logprob:
        text = tokenizer.token_text(token_id)
        return Logprob(logprob, rank, text, tokenizer.token_bytes(token_id))

    positions: list[TokenLogprobs] = []
    num_entries = 0
    for run in runs:
        for chosen, top_ids, top in zip(run.chosen.tolist(), run.top_ids, run.top, strict=True):
            token_id = token_ids[len(positions)]
            # The chosen token comes first. It gets a rank below, if it is among the best.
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
    """Does the same for a prompt. Its first token has no value, since nothing comes before it."""
    runs = [] if values is None else [values]
    return [None, *await describe_output(tokenizer, prompt[1:].tolist(), runs)]


class Answer:
    """Collects the tokens and the text of one choice, until its caller takes them as a chunk."""

    __slots__ = (
        "_detokenizer",
        "_marker_ids",
        "_min_tokens",
        "_num_taken",
        "_params",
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
        params = prepared.params
        self.index = index
        self.token_ids = array("i")
        self.unread_bytes = 0  # what the part that is not yet taken counts as in a reply's size
        self.last_token_s: float | None = None
        self.is_listed = False  # among the answers that have something for the caller to take
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.logprobs: list[Logprobs] = []  # of the tokens that are not yet taken
        self._params = params
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids  # the caller's, and the end-of-sequence tokens
        self._marker_ids = prepared.plan.marker_ids  # skipped tokens that the reader still sees
        self._min_tokens = prepared.sampling.min_tokens
        self._num_taken = 0
        self._parts = [prepared.echo]  # the text that is not yet taken

        self._detokenizer: Detokenizer | None = None
        if params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens)
        self._scanner: StopScanner | None = None
        if params.stop:
            self._scanner = StopScanner(params.stop, params.include_stop_str_in_output)
        new_reader = prepared.new_reader
        self._reader = None if new_reader is None else new_reader(prepared.echo)

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens if self._reader else 0

    @property
    def has_called(self) -> bool:
        """Says whether the choice called a tool, and then ended its turn."""
        return self.finish_reason == "stop" and bool(self._reader and self._reader.num_calls)

    def add(self, token_id: int) -> bool:
        """Adds a token, and says whether it completes a stop string."""
        self.token_ids.append(token_id)
        if token_id in self._stop_ids:
            if token_id in (self._params.stop_token_ids or ()):
                self.stop_reason = token_id
            if not self._params.include_stop_str_in_output:
                return False
        if self._detokenizer is None:
            return False
        text = self._detokenizer.add(token_id)
        scanner = self._scanner
        if scanner is not None:
            text = scanner.add(text, may_stop=len(self.token_ids) > self._min_tokens)
        self._parts.append(text)
        if self._reader is not None:
            self._read(self._reader, token_id, text)
        if scanner is None or scanner.match is None:
            return False
        self.stop_reason = scanner.match
        return True

    def _read(self, reader: AnswerReader, token_id: int, text: str) -> None:
        """Feeds a token's text to the reader, which needs even the markers that the text skips."""
        if token_id in self._marker_ids:
            text = self._release() + self._tokenizer.token_text(token_id)
        reader.feed(text, len(self.token_ids))

    def _release(self) -> str:
        """Adds the text that was held as the possible start of a stop string, and returns it."""
        if self._scanner is None:
            return ""
        held = self._scanner.release()
        self._parts.append(held)
        return held

    def finish(self, reason: FinishReason) -> None:
        """Ends the choice, and lets through all the text that was held back."""
        self.finish_reason = reason
        held = self._release()
        if self._reader is not None:
            self._reader.feed(held, len(self.token_ids))
            self._reader.finish(self._ending())

    def _ending(self) -> Ending:
        if self.finish_reason == "length":
            return Ending.OUT_OF_TOKENS
        return Ending.NATURAL if self.stop_reason is None else Ending.STOPPED

    def take(self, kind: type[_Taken]) -> _Taken:
        """Returns what is new since the last call, for a stream or as a whole answer.

        Its log-probabilities stay in `logprobs`, since describing them can take long.
        """
        taken = kind(self.index, "".join(self._parts), self.token_ids[self._num_taken :].tolist())
        if self.finish_reason is not None:
            taken.finish_reason = self.finish_reason
            taken.stop_reason = self.stop_reason
        if self._reader is not None:
            taken.parsed = self._reader.take()
        self._parts = []
        self._num_taken = len(self.token_ids)
        self.is_listed = False
        return taken
