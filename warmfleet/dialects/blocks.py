"""What Responses and Messages share: each is read as a chat, and answers in typed blocks."""

import abc
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

from warmfleet.api.request import Chat
from warmfleet.api.results import (
    Chunk,
    EndDelta,
    ReasoningDelta,
    RequestOutput,
    TextDelta,
    ToolArgumentsDelta,
    ToolNameDelta,
    is_small,
)
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.chat_body import CHAT, parse_call
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.transcript import Block, Kind
from warmfleet.dialects.translation import Origin, Translation

# What these ask for has no place in a list of blocks. Each has the value that asks for nothing.
_CHAT_ONLY = {
    "detokenize": True,
    "echo": False,
    "include_reasoning": True,
    "logprobs": False,
    "n": 1,
    "prompt_logprobs": None,
    "return_token_ids": False,
    "top_logprobs": 0,
}


class BlockTranslation(Translation):
    """Cuts the deltas into blocks. A subclass says what a block's start, growth and end are."""

    # How a field of chat is written here, by a pattern for its name.
    field_names: ClassVar[Mapping[str, str]]

    generates = True  # False if the request only warms the cache, so that its answer has no block

    def read_as_chat(self, body: Json, origin: Origin, notes: list[str]) -> None:
        """Reads a body that was rewritten as chat's, so vLLM's parameters work here too."""
        for name, neutral in _CHAT_ONLY.items():
            if body.pop(name, neutral) != neutral:
                raise InvalidRequestError(name, f"is implemented for {CHAT}, and not here.")
        with self._renaming():
            self.call = parse_call(CHAT, body, origin.request_id, origin.tenant, origin.priority)
        self.add_notes(notes)
        [request] = self.call.requests
        assert isinstance(request.prompt, Chat)
        chat = replace(request.prompt, split_reasoning=True)
        # Agents ask for the longest answer that any model may give, however long the prompt is.
        self.call.requests = [replace(request, prompt=chat, fit_max_tokens=True)]
        self.blocks: list[Block] = []
        self.end: EndDelta | None = None

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        with self._renaming(), self.call.naming_fields():
            yield

    @contextmanager
    def _renaming(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            name = error.field
            for pattern, ours in self.field_names.items():
                name = re.sub(pattern, ours, name)
            raise type(error)(name, error.problem) from None

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        self.add_notes(results[0].notes)
        [chunk] = results[0].chunks()
        self._hear(chunk)
        return self.answer()

    def is_quick(self, number: int, chunk: Chunk) -> bool:
        return is_small(chunk)

    def events(self, number: int, chunk: Chunk, is_large: bool) -> bytes:
        return self.frame(self._hear(chunk), is_large)

    def frame(self, events: list[Json], is_large: bool = False) -> bytes:
        return b"".join(
            [b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e, is_large)) for e in events]
        )

    def _hear(self, chunk: Chunk) -> list[Json]:
        events: list[Json] = []
        for delta in chunk.deltas():
            match delta:
                case TextDelta(text) | ReasoningDelta(text):
                    kind: Kind = "text" if isinstance(delta, TextDelta) else "reasoning"
                    if not self.blocks or self.blocks[-1].kind != kind:
                        events += self._next(Block(kind))
                case ToolArgumentsDelta(_, text):
                    pass
                case ToolNameDelta(_, name):
                    events += self._next(Block("call", name=name))
                    continue
                case EndDelta():
                    # Clients look in the first block without asking.
                    if not self.blocks and self.generates:
                        events += self._next(Block("text"))
                    self.end = delta
                    return events + self.stopped(self.blocks[-1]) if self.blocks else []
            self.blocks[-1].pieces.append(text)
            events += self.grown(self.blocks[-1], text)
        return events

    def _next(self, block: Block) -> list[Json]:
        events = self.stopped(self.blocks[-1]) if self.blocks else []
        self.blocks.append(block)
        return events + self.started(block)

    @abc.abstractmethod
    def started(self, block: Block) -> list[Json]:
        """In this and the next two, `block` is the last of `blocks`."""

    @abc.abstractmethod
    def grown(self, block: Block, text: str) -> list[Json]: ...

    @abc.abstractmethod
    def stopped(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def answer(self) -> Json:
        """The whole body, once `end` is set."""
