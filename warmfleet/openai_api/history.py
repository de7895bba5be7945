"""Rewrites the rarer forms of a chat's messages as the ones that the shared model knows.

Whatever is malformed is left as it is, since the shared model checks every message.
"""

from typing import Any

from warmfleet.openai_api.codec import Json
from warmfleet.openai_api.custom_tools import arguments_of_input


def plain_message(message: Any) -> Any:
    """Returns `message` with only function calls, and with all that it says in its content."""
    if not isinstance(message, dict):
        return message
    plain = dict(message)
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    if plain.pop("audio", None):
        plain["content"] = [*_parts(plain.get("content")), {"type": "audio"}]
    if (refusal := plain.get("refusal")) and plain.get("content") is not None:
        plain["content"] = [*_parts(plain["content"]), {"type": "text", "text": refusal}]
    return plain


def _parts(content: object) -> list[object]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _plain_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": str(text)}}:
            function: Json = {"name": name, "arguments": arguments_of_input(text)}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call
