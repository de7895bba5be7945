"""What Responses and Messages share: each has one chat, and answers it in typed blocks."""

import abc
from collections.abc import Sequence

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
from warmfleet.dialects.body_reader import BodyReader
from warmfleet.dialects.call import CHAT, Call
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.transcript import Block, BlockKind
from warmfleet.dialects.translation import StreamableTranslation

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


def refuse_chat_only_fields(reader: BodyReader) -> None:
    """Takes the fields that only a chat completion can answer, and refuses one that is set."""
    for name, neutral in _CHAT_ONLY.items():
        if reader.take(name, neutral) != neutral:
            raise InvalidRequestError(name, f"is implemented for {CHAT}, and not here.")


class BlockTranslation(StreamableTranslation):
    """Cuts an answer's deltas into blocks. A subclass writes each block's events.

    The deltas of `<think>Hm.</think>Hello` lead to these calls:

        started(reasoning)  grown(reasoning, "Hm.")  stopped(reasoning)
        started(text)       grown(text, "Hello")     stopped(text)

    The block that is passed is always the last of `blocks`.
    """

    def __init__(self, call: Call, generates: bool = True) -> None:
        self.call = call
        self.generates = generates  # False if the request only warms the cache, and has no block
        self.blocks: list[Block] = []
        self.end: EndDelta | None = None

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        self.add_notes(results[0].notes)
        [chunk] = results[0].chunks()
        self._add_chunk(chunk)
        return self.answer()

    def is_quick(self, number: int, chunk: Chunk) -> bool:
        return is_small(chunk)

    def events(self, number: int, chunk: Chunk, is_large: bool) -> bytes:
        return self.frame(self._add_chunk(chunk), is_large)

    def frame(self, events: list[Json], is_large: bool = False) -> bytes:
        """Writes server-sent events, each named by its type."""
        frames = [
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event, is_large))
            for event in events
        ]
        return b"".join(frames)

    def _add_chunk(self, chunk: Chunk) -> list[Json]:
        """Adds a chunk's deltas to the blocks, and returns the events that tell of them."""
        events: list[Json] = []
        for delta in chunk.deltas():
            match delta:
                case TextDelta(text):
                    events += self._extend("text", text)
                case ReasoningDelta(text):
                    events += self._extend("reasoning", text)
                case ToolNameDelta(_, name):
                    events += self._start(Block("call", name=name))
                case ToolArgumentsDelta(_, text):
                    events += self._extend(self.blocks[-1].kind, text)
                case EndDelta():
                    events += self._finish(delta)
        return events

    def _extend(self, kind: BlockKind, text: str) -> list[Json]:
        """Adds text to the last block, or to a new one if the last is of another kind."""
        events = []
        if not self.blocks or self.blocks[-1].kind != kind:
            events = self._start(Block(kind))
        block = self.blocks[-1]
        block.pieces.append(text)
        return events + self.grown(block, text)

    def _start(self, block: Block) -> list[Json]:
        events = self._stop_last()
        self.blocks.append(block)
        return events + self.started(block)

    def _finish(self, end: EndDelta) -> list[Json]:
        events = []
        # Clients look in the first block without asking whether there is one.
        if not self.blocks and self.generates:
            events = self._start(Block("text"))
        self.end = end
        return events + self._stop_last()

    def _stop_last(self) -> list[Json]:
        return self.stopped(self.blocks[-1]) if self.blocks else []

    @abc.abstractmethod
    def started(self, block: Block) -> list[Json]:
        """Returns the events for a block that has just begun, and is still empty."""

    @abc.abstractmethod
    def grown(self, block: Block, text: str) -> list[Json]:
        """Returns the events for the text that was just added to a block."""

    @abc.abstractmethod
    def stopped(self, block: Block) -> list[Json]:
        """Returns the events for a block that is complete."""

    @abc.abstractmethod
    def answer(self) -> Json:
        """Returns the whole body of the reply. `end` must be set."""
