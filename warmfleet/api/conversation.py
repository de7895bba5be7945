"""Checks a conversation in OpenAI's shape, and gives all of its messages one plain form."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from warmfleet.api import checks
from warmfleet.api.checks import JsonReader
from warmfleet.api.limits import MAX_CHAT_ITEMS
from warmfleet.api.request import Chat
from warmfleet.core.errors import InvalidRequestError

Message: TypeAlias = Mapping[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_RESERVED = ("messages", "tools", "add_generation_prompt")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_ARGUMENTS_DEPTH = 4  # within a message, its calls, a call and its function
_TEXT_PARTS = ("text", "refusal", "input_text", "output_text")

# The kind of media that each type of content part holds, under OpenAI's and vLLM's names.
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_embeds", "image_pil"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file"), "file"),
}


def chat_size(chat: Chat, limit: int) -> int:
    """Estimates the characters that a prompt will have of `chat`, and stops once past `limit`."""
    size = (
        checks.json_size("tools", chat.tools, limit)
        + checks.json_size("documents", chat.documents, limit)
        + checks.json_size("chat_template_kwargs", chat.template_kwargs, limit)
    )
    if not isinstance(chat.messages, list | tuple):
        return size + checks.json_size("messages", chat.messages, limit)
    for message in chat.messages:
        if size > limit:
            break
        size += _message_size(message, limit - size)
    return size


def _message_size(message: object, limit: int) -> int:
    """Leaves out the bytes of an image, which never reach the prompt."""
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)):
        return checks.json_size("messages", message, limit)
    size = checks.json_size("messages", {**message, "content": None}, limit)
    for part in message["content"]:
        if size > limit:
            break
        kind = _media_kind(part)
        size += checks.json_size("messages", _media_note(kind) if kind else part, limit - size)
    return size


def normalize(chat: Chat) -> Chat:
    """Checks a chat, and gives each message a string of content and each call parsed arguments.

    A message that holds media keeps a list of parts, without their payloads, for `replace_media`.
    Normalising twice changes nothing, so a client may do it before a gateway does.
    """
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
        template_kwargs=check_template_kwargs(chat.template_kwargs),
    )


def _message(message: object, reader: JsonReader) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InvalidRequestError("messages", "each message must be an object.")
    # Templates ask whether a key is there, and clients send null for one that is not.
    plain = {key: value for key, value in message.items() if value is not None}
    role = checks.text("messages.role", plain.get("role"), 64, empty=False)
    plain["role"] = _ROLE_ALIASES.get(role, role)

    parts = _parts(plain.get("content") or plain.get("refusal") or plain.get("content", ""))
    has_media = any(part["type"] != "text" for part in parts)
    plain["content"] = parts if has_media else _joined(parts)

    calls = list(checks.items("messages.tool_calls", plain.pop("tool_calls", ())))
    if "function_call" in plain:  # OpenAI's older form of a single call
        calls.append({"function": plain.pop("function_call")})
    if calls and plain["role"] != "assistant":
        raise InvalidRequestError("messages.tool_calls", "only an assistant's message has calls.")
    if calls:
        plain["tool_calls"] = [_tool_call(call, reader) for call in calls]
    return plain


def content_text(content: object) -> str:
    """Joins a message's content into the text that the model reads, with a note for any media."""
    return _joined(_parts(content))


def _parts(content: object) -> list[dict[str, str]]:
    field = "messages.content"
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(field, "must be a string or a list of parts.")
    parts = []
    for part in content:
        if kind := _media_kind(part):
            parts.append({"type": kind})
            continue
        if isinstance(part, Mapping):
            if part.get("type") not in _TEXT_PARTS:
                raise InvalidRequestError(field, "a part must be text, an image, audio or a file.")
            part = part.get("refusal" if part["type"] == "refusal" else "text")
        parts.append({"type": "text", "text": checks.text(field, part)})
    return parts


def _joined(parts: Sequence[Mapping[str, str]]) -> str:
    return "\n".join(
        part["text"] if part["type"] == "text" else _media_note(part["type"]) for part in parts
    )


def _media_kind(part: object) -> str | None:
    part_type = part.get("type") if isinstance(part, Mapping) else None
    return _MEDIA_PARTS.get(part_type) if isinstance(part_type, str) else None


def _media_note(kind: str) -> str:
    return f"[{kind} left out: this model reads only text]"


def replace_media(chat: Chat) -> tuple[list[Message], tuple[str, ...]]:
    """Puts a note in the place of each image, audio or file of a normalised chat.

    An agent sends its whole history at every step, so refusing a screenshot that a tool once
    returned would end the session. Only media that the model is being asked about now is refused.

    Returns the messages, and what the response should tell the caller.
    """
    question = _open_question(chat)
    replaced: Counter[str] = Counter()
    messages: list[Message] = []
    for message in chat.messages:
        if isinstance(message["content"], str):
            messages.append(message)
            continue
        kinds = [part["type"] for part in message["content"] if part["type"] != "text"]
        if message is question:
            problem = f"the newest user turn has {kinds[0]} content; this model reads only text."
            raise InvalidRequestError("messages", problem)
        replaced.update(kinds)
        messages.append({**message, "content": _joined(message["content"])})
    notes = tuple(
        f"This model reads only text, so it saw a note in place of {count} {kind} "
        f"{'part' if count == 1 else 'parts'} of the conversation."
        for kind, count in replaced.items()
    )
    return messages, notes


def _open_question(chat: Chat) -> Message | None:
    """Finds the last user message, unless the assistant has answered it already."""
    finished = chat.messages[:-1] if chat.continue_final_message else chat.messages
    for message in reversed(finished):
        if message["role"] in ("user", "assistant"):
            return message if message["role"] == "user" else None
    return None


def _tool_call(call: object, reader: JsonReader) -> dict[str, Any]:
    """Parses the arguments, which OpenAI's clients send as a string of JSON.

    What a model wrote earlier may have been cut short, or be no JSON object at all. That must not
    end the conversation, so such arguments stay text.
    """
    field = "messages.tool_calls"
    if not (isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)):
        raise InvalidRequestError(field, "each call must have a function.")
    name = checks.text(f"{field}.function.name", call["function"].get("name") or "")
    arguments = call["function"].get("arguments")
    if arguments is None or arguments == "":
        arguments = {}
    elif isinstance(arguments, str):
        with contextlib.suppress(InvalidRequestError):
            parsed = reader.read(field, arguments)
            # JSON that parses may still be too deep, or hold NaN or half of a surrogate pair.
            checks.json_size(field, parsed, len(arguments), _ARGUMENTS_DEPTH)
            checks.dump_json(field, parsed)
            if isinstance(parsed, Mapping):
                arguments = parsed
    elif not isinstance(arguments, Mapping):
        arguments = checks.dump_json(field, arguments)
    plain = {key: value for key, value in call.items() if value is not None}
    plain.setdefault("type", "function")
    return plain | {"function": {**call["function"], "name": name, "arguments": arguments}}


def _objects(field: str, value: object) -> list[Mapping[str, Any]] | None:
    listed = [] if value is None else list(checks.items(field, value, MAX_CHAT_ITEMS))
    if not all(isinstance(item, Mapping) for item in listed):
        raise InvalidRequestError(field, f"each {field[:-1]} must be an object.")
    return listed or None


def check_template_kwargs(values: object) -> Mapping[str, Any]:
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
    """Returns what `Chat.echo` puts before an answer."""
    last = _message(chat.messages[-1], JsonReader())
    is_new_turn = chat.add_generation_prompt and not chat.continue_final_message
    return "" if is_new_turn and last["role"] != "assistant" else content_text(last["content"])
