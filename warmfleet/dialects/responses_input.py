"""Reads the `input` items of OpenAI's Responses API into a conversation."""

import json

from warmfleet.api import checks
from warmfleet.api.checks import JsonReader
from warmfleet.api.conversation import ContentPart, Media, Message, read_image
from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.custom_tools import arguments_of_input
from warmfleet.dialects.json_body import (
    Json,
    objects,
    one_of,
    optional_string,
    string,
    unimplemented,
)
from warmfleet.dialects.responses_tools import SEARCH_TOOL, ResponsesTools, full_name
from warmfleet.dialects.transcript import (
    PARAGRAPH,
    Block,
    Transcript,
    texts,
    typed_parts,
    unpack_text,
)

_ROLES = ("user", "assistant", "system", "developer")
_MEDIA = {
    "input_audio": "audio",
    "input_file": "file",
    "input_video": "video",
    "input_video_reference": "video",
}


class ResponsesInput:
    """Reads `items`, and puts them after the messages of the response that is continued.

    The tools that the items bring are added to `tools`.
    """

    def __init__(self, items: object, earlier: list[Message] | None, tools: ResponsesTools) -> None:
        self._tools = tools
        self._transcript = Transcript()
        self._reader = JsonReader()
        self._is_continued = earlier is not None
        self._call_ids: set[str] = set()
        self._unanswered: dict[str, str] = {}  # the name of each open call, by its id
        for message in earlier or ():
            for call in message.calls:
                self._note_call(call.id, call.name)
            self._unanswered.pop(message.answered_call_id, None)
        if isinstance(items, str):
            self._transcript.add(Message.of("user", [checks.text("input", items)], "input"))
        elif isinstance(items, list):
            for where, item in objects("input", items):
                self._add_item(where, item)
        else:
            raise InvalidRequestError("input", "must be a string or a list of items.")
        self.messages = (earlier or []) + self._transcript.messages()

    def _add_item(self, where: str, item: Json) -> None:
        is_reference = "id" in item and "role" not in item
        kind = item.get("type", "item_reference" if is_reference else "message")
        match kind:
            case "message":
                self._add_message(where, item)
            case "reasoning":
                self._add_reasoning(where, item)
            case "function_call":
                arguments = string(where, item, "arguments")
                self._add_call(where, item, full_name(where, item), arguments)
            case "custom_tool_call":
                arguments = arguments_of_input(string(where, item, "input"))
                self._add_call(where, item, full_name(where, item), arguments)
            case "tool_search_call":
                checks.json_size(f"{where}.arguments", item.get("arguments"), MAX_MESSAGE_BYTES)
                arguments = json.dumps(item.get("arguments", {}), ensure_ascii=False)
                self._add_call(where, item, SEARCH_TOOL, arguments)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(where, item, _read_parts(f"{where}.output", item.get("output")))
            case "tool_search_output":
                names = self._tools.load(f"{where}.tools", item.get("tools"))
                text = f"These tools can now be called: {', '.join(names) or 'none'}."
                self._add_result(where, item, [text])
            case "additional_tools":
                self._tools.load(f"{where}.tools", item.get("tools"))
            case "compaction":
                self._add_compacted(f"{where}.encrypted_content", item.get("encrypted_content"))
            case "item_reference":
                hint = "send the item itself, as clients do with store set to false"
                raise unimplemented(f"{where}.type", kind, hint)
            case _:
                hint = "messages, reasoning, compaction, and the items of a client's own tools are"
                raise unimplemented(f"{where}.type", kind, hint)

    def _add_message(self, where: str, item: Json) -> None:
        role = one_of(f"{where}.role", item.get("role"), _ROLES)
        parts = _read_parts(f"{where}.content", item.get("content"))
        if role == "assistant":
            self._transcript.say_content(where, parts)
        else:
            self._transcript.add(Message.of("user" if role == "user" else "system", parts, where))

    def _add_reasoning(self, where: str, item: Json) -> None:
        """Adds the reasoning itself, or its summary if the item has no more than that."""
        name = "content" if item.get("content") else "summary"
        kinds = ("reasoning_text", "summary_text", "text")
        thoughts = texts(f"{where}.{name}", item.get(name, ""), kinds)
        self._transcript.say(where, Block("reasoning", [PARAGRAPH.join(thoughts)]))

    def _add_call(self, where: str, item: Json, name: str, arguments: str) -> None:
        # A call with no id is given one, by which its result is paired with it.
        call_id = optional_string(where, item, "call_id") or f"call_{len(self._call_ids)}_unnamed"
        self._note_call(call_id, name)
        self._transcript.say(where, Block("call", [arguments], name=name, id=call_id))

    def _note_call(self, call_id: str, name: str) -> None:
        self._call_ids.add(call_id)
        self._unanswered[call_id] = name

    def _add_result(self, where: str, item: Json, parts: list[ContentPart]) -> None:
        """Adds a tool's result. With neither an id nor a name, it is later paired by position."""
        call_id = optional_string(where, item, "call_id")
        name = full_name(where, item) if item.get("name") else ""
        # A client that sends its own history may have cut the call off, but a stored one is whole.
        if call_id and self._is_continued and call_id not in self._call_ids:
            problem = "is not the id of any call in the response that is continued, or in input."
            raise InvalidRequestError(f"{where}.call_id", problem)
        if name and not call_id:
            call_id = next((key for key, tool in self._unanswered.items() if tool == name), "")
        self._unanswered.pop(call_id, None)
        keys = {"tool_call_id": call_id} if call_id else {"name": name}
        self._transcript.add(Message.of("tool", parts, where, calls=(), **keys))

    def _add_compacted(self, field: str, packed: object) -> None:
        """Adds the messages that a compaction item stands for."""
        text = unpack_text(packed)
        if text is None:
            problem = "was not made by warmfleet's /v1/responses/compact, so it cannot be read."
            raise InvalidRequestError(field, problem)
        for where, message in objects(field, self._reader.read(field, text)):
            self._add_message(where, message)


def _read_parts(field: str, content: object) -> list[ContentPart]:
    parts: list[ContentPart] = []
    for where, part in typed_parts(field, content, "input_text"):
        kind = string(where, part, "type")
        if kind in ("input_text", "output_text", "text"):
            parts.append(string(where, part, "text"))
        elif kind == "refusal":
            parts.append(string(where, part, "refusal"))
        elif kind == "input_image":
            parts.append(read_image(where, part))
        elif kind in _MEDIA:
            parts.append(Media(_MEDIA[kind], where))
        else:
            raise unimplemented(f"{where}.type", kind, "text and media are")
    return parts
