"""Renders a conversation with the model's Jinja template, in a sandbox."""

import functools
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import jinja2.nodes

from warmfleet.checkpoint.tokenizer import LoadedTokenizer
from warmfleet.core.errors import ConfigError, InvalidRequestError, past_context
from warmfleet.core.textfile import read_text
from warmfleet.frontend import checks, conversation
from warmfleet.frontend.formats import CHANNELS, Formats
from warmfleet.frontend.request import Chat

_log = logging.getLogger(__name__)


def compile_template(source: str) -> jinja2.Template:
    """In transformers' sandbox, which keeps the result. Raises `jinja2.TemplateSyntaxError`."""
    # Its public functions render in one piece, which leaves no way to bound the output.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template: jinja2.Template = _compile_jinja_template(source)
    return template


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    formats: Formats
    variables: frozenset[str]  # that it reads
    efforts: tuple[str, ...]  # that it accepts, if it reads one
    shows_late_system: bool


@functools.lru_cache(maxsize=8)
def _traits(source: str) -> TemplateTraits:
    """From its source, and from what it makes of a few small chats."""

    def shown(*roles: str, **values: object) -> str:
        messages = [{"role": role, "content": f"<{i}>"} for i, role in enumerate(roles)]
        values |= {"messages": messages, "add_generation_prompt": True, "tools": None}
        try:
            return _render(source, {"bos_token": "", "eos_token": "", **values}, 2**20)
        except InvalidRequestError:
            return ""

    try:
        tree = compile_template(source).environment.parse(source)
    except jinja2.TemplateSyntaxError:  # which rendering reports
        return TemplateTraits(Formats(), frozenset(), (), True)
    variables = frozenset(node.name for node in tree.find_all(jinja2.nodes.Name))
    efforts = conversation.EFFORTS if "reasoning_effort" in variables else ()
    return TemplateTraits(
        Formats.of(source),
        variables,
        tuple(effort for effort in efforts if shown("user", reasoning_effort=effort)),
        "<2>" in shown("user", "assistant", "system", "user").partition("<1>")[2],
    )


class ChatTemplate:
    def __init__(
        self, source: str | None, special_tokens: Mapping[str, str], tool_source: str | None = None
    ) -> None:
        self.source = source
        self.special_tokens = special_tokens
        self._tool_source = tool_source  # Some models keep a second template for chats with tools.
        self._unread: set[str] = set()  # fields that a warning has been given for
        for known in filter(None, (source, tool_source)):
            _traits(known)  # So that no request waits for it to compile.

    def traits(self, chat: Chat) -> TemplateTraits:
        return _traits(self._source_for(chat))

    def render(self, chat: Chat, max_chars: int, thinking_budget: int | None = None) -> str:
        source = self._source_for(chat)
        if conversation.chat_size(chat, max_chars) > max_chars:
            raise _too_long(max_chars)
        chat, traits = conversation.normalize(chat), _traits(source)
        variables = {
            **self.special_tokens,
            **_reasoning_variables(chat.reasoning_effort, thinking_budget, traits),
            **({"documents": chat.documents} if chat.documents else {}),
            **(chat.template_kwargs or {}),
            "messages": _adapted(chat.messages, traits),
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        show = _render_unfinished if chat.continue_final_message else _render
        text = show(source, variables, max_chars)
        for field in ("tools", "documents"):
            if getattr(chat, field) and field not in traits.variables | self._unread:
                self._unread.add(field)
                _log.warning(
                    f"The chat template has no place for {field}, so the model does not see them; "
                    "give one that has with --chat-template."
                )
        return text

    def _source_for(self, chat: Chat) -> str:
        source = chat.template or (self._tool_source if chat.tools else None) or self.source
        if source is None:
            problem = "this model has no chat template; give one with --chat-template."
            raise InvalidRequestError("messages", problem)
        return source


def _reasoning_variables(
    effort: str | None, budget: int | None, traits: TemplateTraits
) -> dict[str, object]:
    variables: dict[str, object] = {}
    if effort is not None or budget is not None:
        variables["enable_thinking"] = effort != "none" and budget != 0
    if budget is not None:
        variables["thinking_budget"] = budget
    if effort is not None:
        # The least that the template accepts and that is no less, or else its most.
        enough = conversation.EFFORTS[conversation.EFFORTS.index(effort) :]
        accepted = traits.efforts or (effort,)
        variables["reasoning_effort"] = next((e for e in enough if e in accepted), accepted[-1])
    return variables


def _adapted(
    messages: Sequence[Mapping[str, Any]], traits: TemplateTraits
) -> list[Mapping[str, Any]]:
    if not traits.shows_late_system:
        messages = conversation.without_late_system(messages)
    if traits.formats.calls.gap is None:
        messages = conversation.with_single_calls(messages)
    adapted = map(conversation.with_reasoning, messages)
    if traits.formats.calls is CHANNELS:
        adapted = map(conversation.with_one_thought, adapted)
    if traits.formats.calls.has_ids:
        adapted = map(conversation.with_short_ids, adapted)
    return list(adapted)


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
