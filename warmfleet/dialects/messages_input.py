"""Reads the `messages` and `system` of Anthropic's Messages API as chat's messages."""

import json
import re
from itertools import groupby

from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.opaque import unpack_text
from warmfleet.dialects.transcript import Block, ContentPiece, Transcript, texts, typed_parts
from warmfleet.frontend import checks
from warmfleet.frontend.limits import MAX_MESSAGE_BYTES
from warmfleet.openai_api.codec import Json, expect
from warmfleet.openai_api.reading import (
    objects,
    one_of,
    optional_string,
    present,
    refuse_unimplemented,
    string,
    unimplemented,
)

# Coding agents put it first, and change it on every request.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header[^\n]*\n*")

_NO_CITATIONS = "citations: the model sees the sources, but its answer has no citations."


def system_text(field: str, content: object) -> str:
    """Returns the text of a system prompt, without the line that would defeat the cache."""
    kept = (_BILLING_LINE.sub("", text) for text in texts(field, content, ["text"]))
    return "\n".join(filter(None, kept))


class MessagesInput:
    """Holds a body's conversation, and what that conversation says about the rest of the body."""

    def __init__(self, messages: object) -> None:
        self.used_tools: set[str] = set()  # the names that it refers to or calls
        self.effort: object = None  # of the last system message that sets one
        self.notes: list[str] = []
        self._transcript = Transcript()
        listed = list(objects("messages", messages))
        # Messages in a row from one role are one turn.
        for role, run in groupby(_still_shown(listed), lambda each: each[1]["role"]):
            if role == "system":
                self._add_system_turn(list(run))
                continue
            blocks = [
                block
                for where, message in run
                for block in typed_parts(f"{where}.content", message.get("content"), "text")
            ]
            if role == "assistant":
                self._add_assistant_turn(blocks)
            else:
                self._add_user_turn(blocks)
        self.messages = self._transcript.messages()

    def _add_system_turn(self, messages: list[tuple[str, Json]]) -> None:
        pieces: list[ContentPiece] = []
        for where, message in messages:
            config = present(f"{where}.output_config", message.get("output_config", {}))
            self.effort = config.get("effort", self.effort)
            if text := system_text(f"{where}.content", message.get("content", "")):
                pieces.append(text)
        if pieces:
            self._transcript.add("system", pieces)

    def _add_assistant_turn(self, blocks: list[tuple[str, Json]]) -> None:
        for where, block in blocks:
            match block.get("type"):
                case "thinking":
                    # With `display: "omitted"`, the thinking travels in the signature.
                    text = string(where, block, "thinking") or unpack_text(block.get("signature"))
                    self._transcript.say(Block("reasoning", [text or ""]))
                case "redacted_thinking":  # Only the service that wrote it can read it.
                    self._transcript.say(Block("reasoning"))
                case "tool_use":
                    self._transcript.say(self._call(where, block))
                case _:
                    self._transcript.say_content(self._pieces(where, block))

    def _call(self, where: str, block: Json) -> Block:
        refuse_unimplemented(where, block, {"toolset_name": ()})
        arguments = expect(f"{where}.input", block.get("input", {}), dict)
        checks.json_size(f"{where}.input", arguments, MAX_MESSAGE_BYTES)
        name = string(where, block, "name")
        self.used_tools.add(name)
        text = json.dumps(arguments, ensure_ascii=False)
        return Block("call", [text], name, string(where, block, "id"))

    def _add_user_turn(self, blocks: list[tuple[str, Json]]) -> None:
        """Adds the results first, since templates want them right after their calls."""
        said: list[ContentPiece] = []
        for where, block in blocks:
            if block.get("type") == "tool_result":
                self._add_result(where, block)
            else:
                said += self._pieces(where, block)
        if said or not blocks:
            self._transcript.add("user", said)

    def _add_result(self, where: str, block: Json) -> None:
        refuse_unimplemented(where, block, {"toolset_name": ()})
        status = block.get("status", "completed")
        if status not in ("completed", "failed"):
            raise unimplemented(f"{where}.status", status, "completed and failed are")
        parts = typed_parts(f"{where}.content", block.get("content", ""), "text")
        pieces = [piece for at, part in parts for piece in self._pieces(at, part)]
        if status == "failed" or block.get("is_error"):
            has_text = pieces and isinstance(pieces[0], str)
            pieces = [f"Error: {pieces[0]}", *pieces[1:]] if has_text else ["Error:", *pieces]
        self._transcript.add("tool", pieces, tool_call_id=string(where, block, "tool_use_id"))

    def _pieces(self, where: str, block: Json) -> list[ContentPiece]:
        """Reads a block that may stand in a message or in a tool's result."""
        match kind := string(where, block, "type"):
            case "text" | "image":
                return [_text_or_image(where, block)]
            case "tool_reference":
                name = string(where, block, "tool_name")
                self.used_tools.add(name)
                return [f"The tool {name} can now be called."]
            case "document":
                labels = self._labels(where, block, "title", "context")
                return [*labels, *_document(f"{where}.source", block.get("source"))]
            case "search_result":
                labels = self._labels(where, block, "title", "source")
                return [*labels, *texts(f"{where}.content", block.get("content"), ["text"])]
        raise unimplemented(f"{where}.type", kind, "no block of that type can stand here")

    def _labels(self, where: str, source: Json, *names: str) -> list[str]:
        """Returns the lines that introduce a document or a search result."""
        if present(f"{where}.citations", source.get("citations", {})).get("enabled"):
            self.notes.append(_NO_CITATIONS)
        values = {name: optional_string(where, source, name) for name in names}
        return [f"{name.capitalize()}: {value}" for name, value in values.items() if value]


def _still_shown(messages: list[tuple[str, Json]]) -> list[tuple[str, Json]]:
    """Checks the roles, and empties each system message whose `clear_at` has come."""
    shown = []
    has_later_user = False
    for where, message in reversed(messages):
        role = one_of(f"{where}.role", message.get("role"), ("user", "assistant", "system"))
        for name in ("clear_at", "output_config"):
            if name in message and role != "system":
                raise InvalidRequestError(f"{where}.{name}", "is only for a system message.")
        clear_at = message.get("clear_at", "never")
        one_of(f"{where}.clear_at", clear_at, ("never", "next_user_message"))
        is_cleared = has_later_user and clear_at == "next_user_message"
        shown.append((where, message | {"content": ""} if is_cleared else message))
        has_later_user |= role == "user"
    return shown[::-1]


def _text_or_image(where: str, block: Json) -> ContentPiece:
    if one_of(f"{where}.type", block.get("type"), ("text", "image")) == "image":
        return {"type": "image"}
    return string(where, block, "text")


def _document(where: str, value: object) -> list[ContentPiece]:
    source = present(where, value)
    match source.get("type"):
        case "text":
            return [string(where, source, "data")]
        case "content":
            parts = typed_parts(f"{where}.content", source.get("content"), "text")
            return [_text_or_image(at, part) for at, part in parts]
    return [{"type": "file"}]
