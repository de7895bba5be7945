"""Builds a conversation from the blocks of Messages and the items of Responses."""

import base64
import itertools
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from warmfleet.api import checks
from warmfleet.api.conversation import ContentPart, Media, Message, PastCall
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.json_body import Json, objects, string, unimplemented

PARAGRAPH = "\n\n"

_PACKED_PREFIX = "warmfleet.1."  # The number is the format's version.

BlockKind: TypeAlias = Literal["text", "reasoning", "call"]


@dataclass(slots=True)
class Block:
    """One thing that the assistant says: a text, a stretch of reasoning, or a call."""

    kind: BlockKind
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Transcript:
    """Collects messages. All that the assistant says in a row becomes one message."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        # The assistant's turn that is still open, and the field that it began in.
        self._blocks: list[Block] = []
        self._media: list[Media] = []
        self._turn_field = ""

    def add(self, message: Message) -> None:
        """Adds a whole message, which ends the assistant's turn."""
        self._end_turn()
        self._messages.append(message)

    def say(self, where: str, block: Block) -> None:
        """Adds a block to the assistant's turn."""
        if not self._blocks:
            self._turn_field = where
        self._blocks.append(block)

    def say_content(self, where: str, parts: Sequence[ContentPart]) -> None:
        """Adds the texts and media of one message to the assistant's turn."""
        self.say(where, Block("text", [text_of(parts)]))
        self._media += [part for part in parts if isinstance(part, Media)]

    def messages(self) -> list[Message]:
        """Ends the assistant's turn, and returns all the messages."""
        self._end_turn()
        return self._messages

    def _end_turn(self) -> None:
        blocks = self._blocks
        if not blocks:
            return
        text = paragraphs(block.text for block in blocks if block.kind == "text")
        reasoning = paragraphs(block.text for block in blocks if block.kind == "reasoning")
        calls = [PastCall.of(b.id, b.name, b.text) for b in blocks if b.kind == "call"]
        parts: list[ContentPart] = [text, *self._media]
        message = Message.of("assistant", parts, self._turn_field, calls, reasoning=reasoning)
        self._messages.append(message)
        self._blocks = []
        self._media = []


def paragraphs(texts: Iterable[str]) -> str:
    """Joins texts that were said apart, so that the end of one does not run into the next."""
    return PARAGRAPH.join(filter(None, texts))


def text_of(parts: Sequence[ContentPart]) -> str:
    """Joins the texts among `parts`, and leaves no trace of any media."""
    return "\n".join(part for part in parts if isinstance(part, str))


def with_system(where: str, text: str, messages: list[Message]) -> list[Message]:
    """Puts `text` and the leading system messages into one, since many templates take only one."""
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    others = messages[len(leading) :]
    parts: list[ContentPart] = [text]
    for message in leading:
        parts += message.parts
    parts = [part for part in parts if part]
    if not parts:
        return others
    return [Message.of("system", parts, where), *others]


def without_old_reasoning(messages: list[Message], num_kept_turns: int) -> list[Message]:
    """Drops the reasoning from before the last `num_kept_turns` messages of the user."""
    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    if len(starts) < num_kept_turns:
        return messages
    cut = starts[-num_kept_turns]
    return [message.without_reasoning() for message in messages[:cut]] + messages[cut:]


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
        kind = string(where, part, "type")
        if kind not in kinds:
            raise unimplemented(f"{where}.type", kind, "only text is")
        found.append(string(where, part, "text"))
    return found


def pack_text(text: str) -> str:
    """Packs text for a field that a client sends back unread: a signature or a compaction item.

    The text is encoded and not encrypted. It holds only what its caller sent or generated, and any
    gateway of any fleet can read it with no shared secret. What comes back is checked as any input.
    """
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def unpack_text(packed: object) -> str | None:
    """Returns the text that `pack_text` was given, or None if `packed` is not its work."""
    if not (isinstance(packed, str) and packed.startswith(_PACKED_PREFIX)):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_PACKED_PREFIX), validate=True).decode()
    except ValueError:
        return None
