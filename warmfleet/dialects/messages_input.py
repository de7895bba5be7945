"""Reads the `messages` and `system` of Anthropic's Messages API into a conversation."""

import json
import re
from itertools import groupby

from warmfleet.api import checks
from warmfleet.api.conversation import ContentPart, Media, Message
from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.body_reader import BodyReader
from warmfleet.dialects.json_body import (
    Json,
    expect,
    objects,
    one_of,
    optional_string,
    present,
    refuse_unimplemented,
    string,
    unimplemented,
)
from warmfleet.dialects.transcript import Block, Transcript, texts, typed_parts, unpack_text

# Coding agents put this line first, and change it on every request.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header[^\n]*\n*")

_NO_CITATIONS = "citations: the model sees the sources, but its answer has no citations."


def system_text(field: str, content: object) -> str:
    """Returns the text of a system prompt, without the line that would defeat the cache."""
    kept = (_BILLING_LINE.sub("", text) for text in texts(field, content, ["text"]))
    return "\n".join(filter(None, kept))


class MessagesInput:
    """Reads a body's `messages`, and what they say about the rest of the body."""

    def __init__(self, reader: BodyReader) -> None:
        self.used_tools: set[str] = set()  # the names that the messages refer to or call
        self._reader = reader
        self._transcript = Transcript()
        listed = list(objects("messages", reader.take("messages")))
        # Messages in a row from one role are one turn.
        for role, run in groupby(_without_cleared(listed), lambda each: each[1]["role"]):
            turn = list(run)
            if role == "system":
                self._add_system_turn(turn)
            elif role == "assistant":
                self._add_assistant_turn(turn)
            else:
                self._add_user_turn(turn)
        self.messages = self._transcript.messages()

    def _add_system_turn(self, turn: list[tuple[str, Json]]) -> None:
        parts = []
        for where, message in turn:
            config = present(f"{where}.output_config", message.get("output_config", {}))
            if config.get("effort"):
                self._reader.set_effort(config["effort"], f"{where}.output_config.effort")
            text = system_text(f"{where}.content", message.get("content", ""))
            if text:
                parts.append(text)
        if parts:
            self._transcript.add(Message.of("system", parts, _first_place(turn)))

    def _add_assistant_turn(self, turn: list[tuple[str, Json]]) -> None:
        for where, block in _blocks(turn):
            match block.get("type"):
                case "thinking":
                    # With `display: "omitted"`, the thinking travels in the signature.
                    text = string(where, block, "thinking") or unpack_text(block.get("signature"))
                    self._transcript.say(where, Block("reasoning", [text or ""]))
                case "redacted_thinking":  # Only the service that wrote it can read it.
                    self._transcript.say(where, Block("reasoning"))
                case "tool_use":
                    self._transcript.say(where, self._read_call(where, block))
                case _:
                    self._transcript.say_content(where, self._read_content(where, block))

    def _read_call(self, where: str, block: Json) -> Block:
        refuse_unimplemented(where, block, {"toolset_name": ()})
        arguments = expect(f"{where}.input", block.get("input", {}), dict)
        checks.json_size(f"{where}.input", arguments, MAX_MESSAGE_BYTES)  # It bounds the depth.
        name = string(where, block, "name")
        self.used_tools.add(name)
        text = json.dumps(arguments, ensure_ascii=False)
        return Block("call", [text], name=name, id=string(where, block, "id"))

    def _add_user_turn(self, turn: list[tuple[str, Json]]) -> None:
        """Adds the turn's results first, since templates want them right after their calls."""
        blocks = _blocks(turn)
        said: list[ContentPart] = []
        for where, block in blocks:
            if block.get("type") == "tool_result":
                self._transcript.add(self._read_result(where, block))
            else:
                said += self._read_content(where, block)
        if said or not blocks:
            self._transcript.add(Message.of("user", said, _first_place(turn)))

    def _read_result(self, where: str, block: Json) -> Message:
        refuse_unimplemented(where, block, {"toolset_name": ()})
        status = block.get("status", "completed")
        if status not in ("completed", "failed"):
            raise unimplemented(f"{where}.status", status, "completed and failed are")
        parts: list[ContentPart] = []
        for place, inner in typed_parts(f"{where}.content", block.get("content", ""), "text"):
            parts += self._read_content(place, inner)
        if status == "failed" or block.get("is_error"):
            parts = _as_error(parts)
        return Message.of("tool", parts, where, tool_call_id=string(where, block, "tool_use_id"))

    def _read_content(self, where: str, block: Json) -> list[ContentPart]:
        """Reads a block that may stand in a message or in a tool's result."""
        kind = string(where, block, "type")
        match kind:
            case "text" | "image":
                return [_read_text_or_image(where, block)]
            case "tool_reference":
                name = string(where, block, "tool_name")
                self.used_tools.add(name)
                return [f"The tool {name} can now be called."]
            case "document":
                labels = self._read_labels(where, block, "title", "context")
                return [*labels, *_read_document(f"{where}.source", block.get("source"))]
            case "search_result":
                labels = self._read_labels(where, block, "title", "source")
                return [*labels, *texts(f"{where}.content", block.get("content"), ["text"])]
        raise unimplemented(f"{where}.type", kind, "no block of that type can stand here")

    def _read_labels(self, where: str, source: Json, *names: str) -> list[str]:
        """Returns the lines that introduce a document or a search result."""
        if present(f"{where}.citations", source.get("citations", {})).get("enabled"):
            self._reader.note(_NO_CITATIONS)
        values = {name: optional_string(where, source, name) for name in names}
        return [f"{name.capitalize()}: {value}" for name, value in values.items() if value]


def _without_cleared(messages: list[tuple[str, Json]]) -> list[tuple[str, Json]]:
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
        if has_later_user and clear_at == "next_user_message":
            shown.append((where, message | {"content": ""}))
        else:
            shown.append((where, message))
        if role == "user":
            has_later_user = True
    return shown[::-1]


def _first_place(turn: list[tuple[str, Json]]) -> str:
    where, _ = turn[0]
    return where


def _blocks(turn: list[tuple[str, Json]]) -> list[tuple[str, Json]]:
    """Returns the content blocks of a turn's messages, each with its place."""
    blocks = []
    for where, message in turn:
        blocks += typed_parts(f"{where}.content", message.get("content"), "text")
    return blocks


def _as_error(parts: list[ContentPart]) -> list[ContentPart]:
    """Says in its text that a tool's result is an error, since templates have no key for that."""
    if parts and isinstance(parts[0], str):
        return [f"Error: {parts[0]}", *parts[1:]]
    return ["Error:", *parts]


def _read_text_or_image(where: str, block: Json) -> ContentPart:
    if one_of(f"{where}.type", block.get("type"), ("text", "image")) == "image":
        return Media("image", where, _image_url(f"{where}.source", block.get("source", {})))
    return string(where, block, "text")


def _image_url(where: str, value: object) -> str | None:
    """Returns an image's source as a URL, or None for one that names an uploaded file."""
    source = present(where, value)
    match source.get("type"):
        case "base64":
            return f"data:image/*;base64,{string(where, source, 'data')}"
        case "url":
            return string(where, source, "url")
    return None


def _read_document(where: str, value: object) -> list[ContentPart]:
    source = present(where, value)
    match source.get("type"):
        case "text":
            return [string(where, source, "data")]
        case "content":
            blocks = typed_parts(f"{where}.content", source.get("content"), "text")
            return [_read_text_or_image(place, block) for place, block in blocks]
    return [Media("file", where)]
