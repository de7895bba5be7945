"""Renders a conversation with the model's Jinja template, in a sandbox."""

import contextlib
import functools
import logging
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta

from warmfleet.checkpoint.tokenizer import LoadedTokenizer
from warmfleet.core.errors import ConfigError, InvalidRequestError, past_context
from warmfleet.core.textfile import read_text
from warmfleet.frontend import checks
from warmfleet.frontend.conversation import chat_size, normalize
from warmfleet.frontend.request import Chat

_log = logging.getLogger(__name__)


def compile_template(source: str) -> jinja2.Template:
    """In transformers' sandbox, which keeps the result. Raises `jinja2.TemplateSyntaxError`."""
    # Its public functions render in one piece, which leaves no way to bound the output.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template: jinja2.Template = _compile_jinja_template(source)
    return template


@functools.lru_cache(maxsize=8)
def _reads_tools(source: str) -> bool:
    tree = compile_template(source).environment.parse(source)
    return "tools" in jinja2.meta.find_undeclared_variables(tree)


class ChatTemplate:
    def __init__(
        self, source: str | None, special_tokens: Mapping[str, str], tool_source: str | None = None
    ) -> None:
        self.source = source
        self.special_tokens = special_tokens
        self._tool_source = tool_source  # Some models keep a second template for chats with tools.
        self._has_warned = False
        for known in filter(None, (source, tool_source)):
            # So that no request waits for it to compile. One that is broken fails only the chats.
            with contextlib.suppress(jinja2.TemplateSyntaxError):
                _reads_tools(known)

    def render(self, chat: Chat, max_chars: int) -> str:
        source = chat.template or (self._tool_source if chat.tools else None) or self.source
        if source is None:
            problem = "this model has no chat template; give one with --chat-template."
            raise InvalidRequestError("messages", problem)
        if chat_size(chat, max_chars) > max_chars:
            raise _too_long(max_chars)
        chat = normalize(chat)
        effort = chat.reasoning_effort
        variables = {
            **self.special_tokens,
            **({"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}),
            **(chat.template_kwargs or {}),
            "messages": chat.messages,
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        show = _render_unfinished if chat.continue_final_message else _render
        text = show(source, variables, max_chars)
        if chat.tools and not self._has_warned and not _reads_tools(source):
            self._has_warned = True
            _log.warning(
                "The chat template has no place for tools, so the model does not see them; "
                "give one that has with --chat-template."
            )
        return text


def read_chat_template(model: LoadedTokenizer, override: Path | None) -> ChatTemplate:
    if override is None:
        sources = model.chat_templates
        return ChatTemplate(sources.get("default"), model.special_tokens, sources.get("tool_use"))
    source = read_text(override)
    if not source.strip():
        raise ConfigError(f"The chat template {override} is empty.")
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise ConfigError(f"Chat template {override}, line {error.lineno}: {problem}.") from None
    return ChatTemplate(source, model.special_tokens)


def _render_unfinished(source: str, variables: dict[str, Any], max_chars: int) -> str:
    """Up to the end of the last message's content."""
    *earlier, last = variables["messages"]
    mark = secrets.token_hex(16)
    marked = {"messages": [*earlier, {**last, "content": last["content"] + mark}]}
    text, found, _ = _render(source, variables | marked, max_chars).partition(mark)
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
    return past_context("messages", f"{max_chars} characters", "the messages have more")
