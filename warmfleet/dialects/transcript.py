"""Builds messages in chat's shape from the blocks and items of Messages and Responses."""

import base64
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from warmfleet.api import checks
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.json_body import Json, objects, string, unimplemented

# Packs text into the fields that a client sends back unread: signatures and compaction items.
#
# The text is encoded and not encrypted. It holds only what its caller sent or generated, and any
# gateway of any fleet can read it with no shared secret. What comes back is checked like all input.

_PREFIX = "warmfleet.1."  # The number is the format's version.


def pack_text(text: str) -> str:
    """Returns the opaque form of `text`."""
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_text(packed: object) -> str | None:
    """Returns the text that `pack_text` was given, or None if `packed` is not its work."""
    if not (isinstance(packed, str) and packed.startswith(_PREFIX)):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None


# Builds messages in chat's shape from the blocks and items of Messages and Responses.

Kind: TypeAlias = Literal["text", "reasoning", "call"]

# A text, or a chat content part that stands for media, such as `{"type": "image"}`.
ContentPiece: TypeAlias = str | Json

PARAGRAPH = "\n\n"


@dataclass(slots=True)
class Block:
    """One thing that the assistant says: a text, a stretch of reasoning, or a call."""

    kind: Kind
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Transcript:
    """Collects a conversation. What the assistant says in a row becomes one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._turn: list[Block] = []
        self._turn_media: list[Json] = []

    def add(self, role: str, pieces: list[ContentPiece], **fields: Any) -> None:
        """Adds a whole message, with those of `fields` that are not empty."""
        self._end_turn()
        given = {name: value for name, value in fields.items() if value}
        self._messages.append({"role": role, "content": chat_content(pieces), **given})

    def say(self, block: Block) -> None:
        """Adds a block to the assistant's turn."""
        self._turn.append(block)

    def say_content(self, pieces: list[ContentPiece]) -> None:
        """Adds the texts and media of one message to the assistant's turn."""
        self.say(Block("text", ["\n".join(each for each in pieces if isinstance(each, str))]))
        self._turn_media += [each for each in pieces if not isinstance(each, str)]

    def messages(self) -> list[Json]:
        self._end_turn()
        return self._messages

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, []
        media, self._turn_media = self._turn_media, []
        if not turn:
            return
        text = _paragraphs(block.text for block in turn if block.kind == "text")
        reasoning = _paragraphs(block.text for block in turn if block.kind == "reasoning")
        calls = [_chat_call(block) for block in turn if block.kind == "call"]
        self.add("assistant", [text, *media], reasoning=reasoning, tool_calls=calls)


def _paragraphs(texts: Iterable[str]) -> str:
    """Joins texts that were said apart, so that the end of one does not run into the next."""
    return PARAGRAPH.join(filter(None, texts))


def _chat_call(block: Block) -> Json:
    function = {"name": block.name, "arguments": block.text}
    return {"id": block.id, "type": "function", "function": function}


def chat_content(pieces: list[ContentPiece]) -> str | list[Json]:
    """Returns one string if all the pieces are text, and a list of chat's parts otherwise."""
    only_texts = [each for each in pieces if isinstance(each, str)]
    if len(only_texts) == len(pieces):
        return "\n".join(only_texts)
    return [{"type": "text", "text": p} if isinstance(p, str) else p for p in pieces if p]


def pieces_of(message: Json) -> list[ContentPiece]:
    """Returns the pieces that `chat_content` made a message's content from."""
    if isinstance(content := message["content"], str):
        return [content]
    return [part.get("text", part) for part in content]


def with_system(text: str, messages: list[Json]) -> list[Json]:
    """Puts `text` and the leading system messages into one, since many templates take only one."""
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    pieces = [text, *(piece for each in messages[:count] for piece in pieces_of(each))]
    head = chat_content([piece for piece in pieces if piece])
    if not head:
        return messages[count:]
    return [{"role": "system", "content": head}, *messages[count:]]


def without_old_reasoning(messages: list[Json], num_kept_turns: int) -> list[Json]:
    """Drops the reasoning from before the last `num_kept_turns` messages of the user."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < num_kept_turns:
        return messages
    cut = starts[-num_kept_turns]
    old = [{k: v for k, v in message.items() if k != "reasoning"} for message in messages[:cut]]
    return old + messages[cut:]


def typed_parts(field: str, content: object, text_kind: str) -> list[tuple[str, Json]]:
    """Returns each part of a content with its place. A string is one part of type `text_kind`."""
    if isinstance(content, str):
        return [(field, {"type": text_kind, "text": checks.text(field, content)})]
    if not isinstance(content, list):
        raise InvalidRequestError(field, "must be a string or a list of parts.")
    return list(objects(field, content))


def texts(field: str, content: object, kinds: Collection[str]) -> list[str]:
    """Returns the texts of a string, or of a list whose parts must all be of these kinds."""
    found = []
    for where, part in typed_parts(field, content, "text"):
        if (kind := string(where, part, "type")) not in kinds:
            raise unimplemented(f"{where}.type", kind, "only text is")
        found.append(string(where, part, "text"))
    return found


def chat_tool(name: str, description: str | None, schema: object, is_strict: object) -> Json:
    """Writes a function in the order that chat's clients do, so that dialects share prefixes."""
    function = {"name": name, "description": description, "parameters": schema}
    function["strict"] = is_strict or None
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def tool_description(where: str, tool: Json, *additions: str) -> str | None:
    """Returns a tool's description, followed by what chat's tools have no field for."""
    if "description" not in tool and not any(additions):
        return None
    own = string(where, tool, "description") if "description" in tool else ""
    return _paragraphs([own, *additions])


def check_direct_calls(where: str, tool: Json) -> None:
    """Refuses a tool that may be called only from code, which a server would have to run."""
    field = f"{where}.allowed_callers"
    callers = checks.items(field, tool.get("allowed_callers", []))
    if callers and "direct" not in callers:
        raise InvalidRequestError(
            field, "must include direct; calls from code are not implemented."
        )
