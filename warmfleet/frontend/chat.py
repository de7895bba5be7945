"""Renders a conversation with the model's Jinja template, in a sandbox."""

import contextlib
import functools
import json
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend import checks
from warmfleet.frontend.request import Chat

_RESERVED = ("messages", "tools", "add_generation_prompt")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    """Raises `jinja2.TemplateSyntaxError`."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(source)


def chat_size(chat: Chat, limit: int) -> int:
    """Roughly the characters in `chat`, counted only until they pass `limit`."""
    return (
        checks.json_size("messages", chat.messages, limit)
        + checks.json_size("tools", chat.tools, limit)
        + checks.json_size("chat_template_kwargs", chat.template_kwargs, limit)
    )


class ChatTemplate:
    def __init__(
        self, source: str | None, special_tokens: Mapping[str, str], tool_source: str | None = None
    ) -> None:
        self.source = source
        self.special_tokens = special_tokens
        self._tool_source = tool_source  # Some models keep a second template for chats with tools.
        for known in filter(None, (source, tool_source)):
            # So that no request waits for it. One that is broken fails only the chats.
            with contextlib.suppress(jinja2.TemplateSyntaxError):
                compile_template(known)

    def render(self, chat: Chat, max_chars: int) -> str:
        source = chat.template or (self._tool_source if chat.tools else None) or self.source
        if source is None:
            problem = "this model has no chat template; give one with --chat-template."
            raise InvalidRequestError("messages", problem)
        if chat_size(chat, max_chars) > max_chars:
            raise _too_long(max_chars)
        messages = [_message(message) for message in checks.items("messages", chat.messages)]
        if not messages:
            raise InvalidRequestError("messages", "must not be empty.")
        is_open = checks.flag("continue_final_message", chat.continue_final_message)
        wants_prompt = checks.flag("add_generation_prompt", chat.add_generation_prompt)
        variables = {
            **self.special_tokens,
            **_template_kwargs(chat.template_kwargs),
            "messages": messages,
            "tools": _tools(chat.tools),
            "add_generation_prompt": wants_prompt and not is_open,
        }
        if not is_open:
            return _render(source, variables, max_chars)
        mark = secrets.token_hex(16)
        messages[-1]["content"] += mark
        text, found, _ = _render(source, variables, max_chars).partition(mark)
        if not found:
            problem = "the template does not show the last message."
            raise InvalidRequestError("continue_final_message", problem)
        return text


def _render(source: str, variables: dict[str, Any], max_chars: int) -> str:
    parts, size = [], 0
    try:
        for part in compile_template(source).generate({"documents": None, **variables}):
            parts.append(part)
            size += len(part)
            if size > max_chars:
                break
    except Exception as error:  # A template is a program, and odd messages can fail it in any way.
        reason = str(error)[:300].rstrip(".").encode(errors="replace").decode()
        raise InvalidRequestError("messages", f"the chat template failed: {reason}.") from None
    if size > max_chars:
        raise _too_long(max_chars)
    return checks.text("messages", "".join(parts), empty=False)


def _too_long(max_chars: int) -> InvalidRequestError:
    return InvalidRequestError("messages", f"have more than {max_chars} characters, the limit.")


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InvalidRequestError("messages", "each message must be an object.")
    # Templates ask whether a key is there, and clients send null for one that is not.
    plain = {key: value for key, value in message.items() if value is not None}
    role = checks.text("messages.role", plain.get("role"), 64, empty=False)
    plain["role"] = "system" if role == "developer" else role
    plain["content"] = _content(plain.get("content", ""))
    if calls := checks.items("messages.tool_calls", plain.pop("tool_calls", ())):
        plain["tool_calls"] = [_tool_call(call) for call in calls]
    return plain


def _content(content: object) -> str:
    field = "messages.content"
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(field, "must be a string or a list of text parts.")
    texts = []
    for part in content:
        if isinstance(part, Mapping):
            if part.get("type") != "text":
                raise InvalidRequestError(field, "only parts of type 'text' are implemented.")
            part = part.get("text")
        texts.append(checks.text(field, part))
    return "\n".join(texts)


def _tool_call(call: object) -> dict[str, Any]:
    """OpenAI's clients send arguments as a string of JSON; templates expect the object."""
    if not (isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)):
        raise InvalidRequestError("messages.tool_calls", "each call must have a function.")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # What a model wrote earlier may not be JSON, and must not end the conversation.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _tools(tools: object) -> list[Mapping[str, Any]] | None:
    listed = [] if tools is None else list(checks.items("tools", tools))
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
