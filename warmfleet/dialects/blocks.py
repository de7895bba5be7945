"""What Responses and Messages share: a conversation, and an answer, is a list of typed blocks."""

import abc
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeAlias

from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.translation import Origin, Translation
from warmfleet.frontend import checks
from warmfleet.frontend.deltas import (
    EndDelta,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    ToolNameDelta,
)
from warmfleet.frontend.limits import MAX_CHAT_ITEMS
from warmfleet.frontend.request import Chat
from warmfleet.frontend.results import Chunk, RequestOutput, is_small
from warmfleet.openai_api.calls import CHAT, parse_call
from warmfleet.openai_api.codec import Json, encode, expect

Kind: TypeAlias = Literal["text", "reasoning", "call"]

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


@dataclass(slots=True)
class Block:
    kind: Kind
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Transcript:
    """Builds messages in chat's shape. What the assistant says in a row is one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._turn: list[Block] = []

    def add(self, role: str, text: str, **fields: Any) -> None:
        self.end_turn()
        self._messages.append({"role": role, "content": text, **fields})

    def say(self, block: Block) -> None:
        self._turn.append(block)

    def end_turn(self) -> None:
        turn, self._turn = self._turn, []
        if not turn:
            return
        text, reasoning = (
            "".join(block.text for block in turn if block.kind == kind)
            for kind in ("text", "reasoning")
        )
        calls = [
            {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.text}}
            for b in turn
            if b.kind == "call"
        ]
        extras = {"reasoning": reasoning, "tool_calls": calls}
        self.add("assistant", text, **{name: value for name, value in extras.items() if value})

    def messages(self) -> list[Json]:
        self.end_turn()
        return self._messages


def with_system(text: str, messages: list[Json]) -> list[Json]:
    """Many templates have a place for one system message, at the head."""
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    head = "\n".join(filter(None, [text, *(each["content"] for each in messages[:count])]))
    return [{"role": "system", "content": head}] * bool(head) + messages[count:]


def objects(field: str, value: object) -> Iterator[tuple[str, Json]]:
    """Each object of a list, without its nulls, after its place in the body."""
    for index, item in enumerate(checks.items(field, value, MAX_CHAT_ITEMS)):
        yield (where := f"{field}[{index}]"), present(where, item)


def present(field: str, value: object) -> Json:
    return {key: item for key, item in expect(field, value, dict).items() if item is not None}


def string(where: str, item: Json, name: str) -> str:
    return checks.text(f"{where}.{name}", item.get(name))


def texts(field: str, content: object, kinds: Collection[str]) -> list[str]:
    """Of a string, or of a list of parts of these kinds."""
    if isinstance(content, str):
        return [checks.text(field, content)]
    if not isinstance(content, list):
        raise InvalidRequestError(field, "must be a string or a list of parts.")
    found = []
    for where, part in objects(field, content):
        if (kind := string(where, part, "type")) not in kinds:
            raise unimplemented(f"{where}.type", kind, "only text is")
        found.append(string(where, part, "refusal" if kind == "refusal" else "text"))
    return found


def unimplemented(field: str, value: object, hint: str) -> InvalidRequestError:
    return InvalidRequestError(field, f"{str(value)[:100]!r} is not implemented; {hint}.")


def chat_tool(name: str, tool: Json, schema: object) -> Json:
    """In the order that chat's clients write, so that the dialects share their prefixes."""
    function = {"name": name, "description": tool.get("description"), "parameters": schema}
    function["strict"] = tool.get("strict") or None
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


class BlockTranslation(Translation):
    """Cuts the deltas into blocks. A subclass says what a block's start, growth and end are."""

    # How a field of chat is written here, by a pattern for its name.
    field_names: ClassVar[Mapping[str, str]]

    def read_as_chat(self, body: Json, origin: Origin) -> None:
        """vLLM's parameters are left in `body`, and so work in every dialect."""
        for name, neutral in _CHAT_ONLY.items():
            if body.pop(name, neutral) != neutral:
                raise InvalidRequestError(name, f"is implemented for {CHAT}, and not here.")
        with self._renaming():
            self.call = parse_call(CHAT, body, origin.request_id, origin.tenant, origin.priority)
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
                    if not self.blocks:  # Clients look in the first block without asking.
                        events += self._next(Block("text"))
                    self.end = delta
                    return events + self.stopped(self.blocks[-1])
            self.blocks[-1].pieces.append(text)
            events.append(self.grown(self.blocks[-1], text))
        return events

    def _next(self, block: Block) -> list[Json]:
        events = self.stopped(self.blocks[-1]) if self.blocks else []
        self.blocks.append(block)
        return events + self.started(block)

    @abc.abstractmethod
    def started(self, block: Block) -> list[Json]:
        """In this and the next two, `block` is the last of `blocks`."""

    @abc.abstractmethod
    def grown(self, block: Block, text: str) -> Json: ...

    @abc.abstractmethod
    def stopped(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def answer(self) -> Json:
        """The whole body, once `end` is set."""
