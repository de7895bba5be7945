"""Checks a conversation in OpenAI's shape, and puts it in the shape that templates expect."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend import checks
from warmfleet.frontend.json_reader import JsonReader
from warmfleet.frontend.limits import MAX_CHAT_ITEMS
from warmfleet.frontend.request import Chat

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_RESERVED = ("messages", "tools", "add_generation_prompt")


def chat_size(chat: Chat, limit: int) -> int:
    """Roughly the characters in `chat`, counted only until they pass `limit`."""
    return (
        checks.json_size("messages", chat.messages, limit)
        + checks.json_size("tools", chat.tools, limit)
        + checks.json_size("chat_template_kwargs", chat.template_kwargs, limit)
    )


def normalize(chat: Chat) -> Chat:
    """Gives each message a string for its content, and each tool call an object of arguments."""
    messages = checks.items("messages", chat.messages, MAX_CHAT_ITEMS)
    if not messages:
        raise InvalidRequestError("messages", "must not be empty.")
    is_open = checks.flag("continue_final_message", chat.continue_final_message)
    wants_prompt = checks.flag("add_generation_prompt", chat.add_generation_prompt)
    reader = JsonReader()
    if chat.reasoning_effort is not None and chat.reasoning_effort not in _EFFORTS:
        raise InvalidRequestError("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}.")
    return replace(
        chat,
        messages=[_message(message, reader) for message in messages],
        tools=_tools(chat.tools),
        add_generation_prompt=wants_prompt and not is_open,
        continue_final_message=is_open,
        template_kwargs=_template_kwargs(chat.template_kwargs),
    )


def _message(message: object, reader: JsonReader) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InvalidRequestError("messages", "each message must be an object.")
    # Templates ask whether a key is there, and clients send null for one that is not.
    plain = {key: value for key, value in message.items() if value is not None}
    role = checks.text("messages.role", plain.get("role"), 64, empty=False)
    plain["role"] = "system" if role == "developer" else role
    plain["content"] = _content(plain.get("content", plain.get("refusal", "")))
    if calls := checks.items("messages.tool_calls", plain.pop("tool_calls", ())):
        plain["tool_calls"] = [_tool_call(call, reader) for call in calls]
    return plain


def _content(content: object) -> str:
    field = "messages.content"
    if isinstance(content, str):
        return checks.text(field, content)
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(field, "must be a string or a list of text parts.")
    texts = []
    for part in content:
        if isinstance(part, Mapping):
            if part.get("type") not in ("text", "refusal"):
                raise InvalidRequestError(field, "only parts of type 'text' are implemented.")
            part = part.get(part["type"])
        texts.append(checks.text(field, part))
    return "\n".join(texts)


def _tool_call(call: object, reader: JsonReader) -> dict[str, Any]:
    """OpenAI's clients send arguments as a string of JSON; templates expect the object."""
    if not (isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)):
        raise InvalidRequestError("messages.tool_calls", "each call must have a function.")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # What a model wrote earlier may not be JSON, and must not end the conversation.
        with contextlib.suppress(InvalidRequestError):
            arguments = reader.read("arguments", arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _tools(tools: object) -> list[Mapping[str, Any]] | None:
    listed = [] if tools is None else list(checks.items("tools", tools, MAX_CHAT_ITEMS))
    if not all(isinstance(tool, Mapping) for tool in listed):
        raise InvalidRequestError("tools", "each tool must be an object.")
    return listed or None


def _template_kwargs(values: object) -> Mapping[str, Any]:
    field = "chat_template_kwargs"
    if values is None:
        return {}
    if not (isinstance(values, Mapping) and all(isinstance(key, str) for key in values)):
        raise InvalidRequestError(field, "must be an object.")
    for name in _RESERVED:
        if name in values:
            raise InvalidRequestError(field, f"must not set {name}.")
    return values
