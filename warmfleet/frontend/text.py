"""Turns one choice's tokens into text as they come: whole characters only, cut at stop strings."""

import bisect
import codecs
from collections.abc import Sequence

from warmfleet.frontend.tokenizer import Tokenizer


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
