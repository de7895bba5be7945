"""Rewrites the rarer forms of a chat's messages as the ones that the shared model knows.

Whatever is malformed is left as it is, since the shared model checks every message.
"""

from typing import Any

from warmfleet.openai_api.codec import Json
from warmfleet.openai_api.custom_tools import arguments_of_input

# The kind of media in each type of content part, with the types that vLLM adds.
_MEDIA = {
    "image_url": "image",
    "image_embeds": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "file": "file",
    "video_url": "video",
}


def plain_message(message: Any) -> Any:
    """Returns `message` with only function calls, and with media parts that have no payload."""
    if not isinstance(message, dict):
        return message
    plain = dict(message)
    if isinstance(content := plain.get("content"), list):
        plain["content"] = [_plain_part(part) for part in content]
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    if plain.pop("audio", None):
        plain["content"] = [*_parts(plain.get("content")), {"type": "audio"}]
    if (refusal := plain.get("refusal")) and plain.get("content") is not None:
        plain["content"] = [*_parts(plain["content"]), {"type": "text", "text": refusal}]
    # Before there were tools, a message had one `function_call`, and a result had its own role.
    if (function := plain.pop("function_call", None)) and not calls:
        plain["tool_calls"] = [{"type": "function", "function": function}]
    if plain.get("role") == "function":
        plain["role"] = "tool"
    return plain


def _parts(content: object) -> list[object]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _plain_part(part: object) -> object:
    match part:
        case {"type": str(kind)} if kind in _MEDIA:
            return {"type": _MEDIA[kind]}
    return part


def _plain_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": str(text)}}:
            function: Json = {"name": name, "arguments": arguments_of_input(text)}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call
