"""Reads the `input` items of OpenAI's Responses API as chat's messages."""

import json

from warmfleet.api import checks
from warmfleet.api.checks import JsonReader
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
    ContentPiece,
    Transcript,
    texts,
    typed_parts,
    unpack_text,
)

_ROLES = ("user", "assistant", "system", "developer")
_MEDIA = {
    "input_image": "image",
    "input_audio": "audio",
    "input_file": "file",
    "input_video": "video",
    "input_video_reference": "video",
}


class ResponsesInput:
    """Holds a whole conversation: the messages of the response that is continued, then `items`.

    The tools that the items bring are added to `tools`.
    """

    def __init__(self, items: object, earlier: list[Json] | None, tools: ResponsesTools) -> None:
        self._tools = tools
        self._transcript = Transcript()
        self._reader = JsonReader()
        self._is_continued = earlier is not None
        self._call_ids: set[str] = set()
        self._unanswered: dict[str, str] = {}  # the name of each open call, by its id
        for message in earlier or ():
            for call in message.get("tool_calls", ()):
                self._note_call(call["id"], call["function"]["name"])
            self._unanswered.pop(message.get("tool_call_id", ""), None)
        if isinstance(items, str):
            self._transcript.add("user", [items])
        elif isinstance(items, list):
            for where, item in objects("input", items):
                self._add_item(where, item)
        else:
            raise InvalidRequestError("input", "must be a string or a list of items.")
        self.messages = (earlier or []) + self._transcript.messages()

    def _add_item(self, where: str, item: Json) -> None:
        is_reference = "id" in item and "role" not in item
        match kind := item.get("type", "item_reference" if is_reference else "message"):
            case "message":
                self._add_message(where, item)
            case "reasoning":
                name = "content" if item.get("content") else "summary"
                kinds = ("reasoning_text", "summary_text", "text")
                thoughts = texts(f"{where}.{name}", item.get(name, ""), kinds)
                self._transcript.say(Block("reasoning", [PARAGRAPH.join(thoughts)]))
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
                self._add_result(where, item, _pieces(f"{where}.output", item.get("output")))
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
        pieces = _pieces(f"{where}.content", item.get("content"))
        if role == "assistant":
            self._transcript.say_content(pieces)
        else:
            self._transcript.add("user" if role == "user" else "system", pieces)

    def _add_call(self, where: str, item: Json, name: str, arguments: str) -> None:
        # A call with no id is given one, by which its result is paired with it.
        call_id = optional_string(where, item, "call_id") or f"call_{len(self._call_ids)}_unnamed"
        self._note_call(call_id, name)
        self._transcript.say(Block("call", [arguments], name, call_id))

    def _note_call(self, call_id: str, name: str) -> None:
        self._call_ids.add(call_id)
        self._unanswered[call_id] = name

    def _add_result(self, where: str, item: Json, pieces: list[ContentPiece]) -> None:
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
        self._transcript.add("tool", pieces, tool_call_id=call_id, name="" if call_id else name)

    def _add_compacted(self, field: str, packed: object) -> None:
        if (text := unpack_text(packed)) is None:
            problem = "was not made by warmfleet's /v1/responses/compact, so it cannot be read."
            raise InvalidRequestError(field, problem)
        for where, message in objects(field, self._reader.read(field, text)):
            self._add_message(where, message)


def _pieces(field: str, content: object) -> list[ContentPiece]:
    pieces: list[ContentPiece] = []
    for where, part in typed_parts(field, content, "input_text"):
        match kind := string(where, part, "type"):
            case "input_text" | "output_text" | "text":
                pieces.append(string(where, part, "text"))
            case "refusal":
                pieces.append(string(where, part, "refusal"))
            case _ if kind in _MEDIA:
                pieces.append({"type": _MEDIA[kind]})
            case _:
                raise unimplemented(f"{where}.type", kind, "text and media are")
    return pieces
