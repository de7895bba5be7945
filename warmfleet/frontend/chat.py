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
from warmfleet.frontend.conversation import chat_size, normalize
from warmfleet.frontend.request import Chat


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
        chat = normalize(chat)
        messages = [*chat.messages]
        variables = {
            **self.special_tokens,
            **(chat.template_kwargs or {}),
            "messages": messages,
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        if not chat.continue_final_message:
            return _render(source, variables, max_chars)
        mark = secrets.token_hex(16)
        messages[-1] = {**messages[-1], "content": messages[-1]["content"] + mark}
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
