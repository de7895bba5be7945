"""One choice of a request: what it has gained that its reader has not yet taken."""

from array import array

from warmfleet.frontend.cursor import Ending
from warmfleet.frontend.reader import AnswerReader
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
