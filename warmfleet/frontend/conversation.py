"""Checks a conversation in OpenAI's shape, and puts it in the shape that templates expect."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend import checks
from warmfleet.frontend.formats import ID_CHARS
from warmfleet.frontend.json_reader import JsonReader
from warmfleet.frontend.limits import MAX_CHAT_ITEMS
from warmfleet.frontend.request import Chat

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_RESERVED = ("messages", "tools", "add_generation_prompt")


def chat_size(chat: Chat, limit: int) -> int:
    """Roughly the characters in `chat`, counted only until they pass `limit`."""
    return (
        checks.json_size("messages", chat.messages, limit)
        + checks.json_size("tools", chat.tools, limit)
        + checks.json_size("documents", chat.documents, limit)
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
    if chat.reasoning_effort is not None and chat.reasoning_effort not in EFFORTS:
        raise InvalidRequestError("reasoning_effort", f"must be one of {', '.join(EFFORTS)}.")
    return replace(
        chat,
        messages=[_message(message, reader) for message in messages],
        tools=_objects("tools", chat.tools),
        documents=_objects("documents", chat.documents),
        echo=checks.flag("echo", chat.echo),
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
    plain["content"] = content_text(plain.get("content", plain.get("refusal", "")))
    if calls := checks.items("messages.tool_calls", plain.pop("tool_calls", ())):
        plain["tool_calls"] = [_tool_call(call, reader) for call in calls]
    return plain


def content_text(content: object) -> str:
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


def _objects(field: str, value: object) -> list[Mapping[str, Any]] | None:
    listed = [] if value is None else list(checks.items(field, value, MAX_CHAT_ITEMS))
    if not all(isinstance(item, Mapping) for item in listed):
        raise InvalidRequestError(field, f"each {field[:-1]} must be an object.")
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


def echo_of(chat: Chat) -> str:
    """What `Chat.echo` puts before an answer."""
    last = _message(chat.messages[-1], JsonReader())
    is_new_turn = chat.add_generation_prompt and not chat.continue_final_message
    return "" if is_new_turn and last["role"] != "assistant" else str(last["content"])


def with_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Earlier reasoning, under each name that some template reads."""
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if not isinstance(reasoning, str) or message["role"] != "assistant":
        return message
    return dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning) | dict(message)


def with_one_thought(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """gpt-oss's template takes the text before a call for reasoning, and refuses to have both."""
    if not all(message.get(key) for key in ("tool_calls", "thinking", "content")):
        return message
    return {**message, "thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}


def with_short_ids(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Mistral's templates take no other ids than their model writes."""

    def short(call_id: object) -> str:
        if re.fullmatch(f"[0-9A-Za-z]{{{ID_CHARS}}}", text := str(call_id)):
            return text
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:ID_CHARS]

    changed = dict(message)
    if "tool_calls" in message:
        changed["tool_calls"] = [{**c, "id": short(c.get("id"))} for c in message["tool_calls"]]
    if message["role"] == "tool":
        changed["tool_call_id"] = short(message.get("tool_call_id"))
    return changed


def with_single_calls(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Each call in a message of its own, with its result after it."""
    result: list[Mapping[str, Any]] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        calls = result[-1].get("tool_calls", ()) if is_result and result else ()
        if len(calls) < 2:
            result += run
            continue
        asking = result.pop()
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        answers = sorted(run, key=lambda each: places.get(str(each.get("tool_call_id")), 0))
        for call, answer in itertools.zip_longest(calls, answers):
            result += [{**asking, "tool_calls": [call]}] if call else []
            result += [answer] if answer else []
            asking = {"role": asking["role"], "content": ""}
    return result


def without_late_system(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Each system message but a first joins a neighbour, or becomes a user's.

    It keeps its place, and so the prompt keeps its prefix. Roles that alternated still do.
    """
    turns: list[tuple[Mapping[str, Any], list[str]]] = []
    was_system = False
    for message in messages:
        role, last_role = message["role"], turns[-1][0]["role"] if turns else None
        if role == "system" and last_role == "assistant":
            turns.append(({"role": "user"}, [message["content"]]))
        elif (role == "system" and turns) or (was_system and role == last_role == "user"):
            turns[-1][1].append(message["content"])
        else:
            turns.append((message, [message["content"]]))
        was_system = role == "system"
    return [{**message, "content": "\n\n".join(texts)} for message, texts in turns]
