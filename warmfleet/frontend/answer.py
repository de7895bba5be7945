"""One choice of a request: what it has gained that its reader has not yet taken."""

from array import array

from warmfleet.frontend.deltas import ParsedText, joined
from warmfleet.frontend.request import Prepared
from warmfleet.frontend.results import Chunk, FinishReason
from warmfleet.frontend.text import Detokenizer, StopScanner
from warmfleet.frontend.tokenizer import Tokenizer
from warmfleet.messages.generation import Logprobs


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
        self._reader = prepared.new_reader() if prepared.new_reader else None
        self._min_tokens = prepared.sampling.min_tokens
        self._detokenizer = (
            Detokenizer(tokenizer, options.skip_special_tokens) if options.detokenize else None
        )
        self._scanner = StopScanner(options.stop, options.include_stop) if options.stop else None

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
        if scanner is None:
            self._parts.append(text)
            return False
        self._parts.append(scanner.add(text, len(self.token_ids) > self._min_tokens))
        if scanner.match is None:
            return False
        self.stop_reason = scanner.match
        return True

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if self._scanner is not None:
            self._parts.append(self._scanner.held)

    def take(self) -> tuple[Chunk, list[Logprobs]]:
        """The news, with its log-probabilities still as arrays: wording them can take long."""
        chunk = Chunk(self.index, "".join(self._parts), self.token_ids[self._num_taken :].tolist())
        if self.finish_reason is not None:
            chunk.finish_reason, chunk.stop_reason = self.finish_reason, self.stop_reason
        if (reader := self._reader) is not None:
            reader.feed(chunk.text)
            if self.finish_reason is not None:
                reader.finish()
            chunk.parsed = ParsedText(joined(reader.parts), 0, reader.num_calls)
            reader.parts = []
        logprobs = self.logprobs
        self._parts, self.logprobs, self._num_taken = [], [], len(self.token_ids)
        self.is_listed = False
        return chunk, logprobs
