"""Turns a chat into a prompt with the model's Jinja template."""

import contextlib
import functools
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from warmfleet.api.conversation import (
    EFFORTS,
    Chat,
    Conversation,
    Media,
    chat_size,
    check_template_kwargs,
    normalize,
)
from warmfleet.chat import tool_text
from warmfleet.chat.control_tokens import MAX_GROWTH, ControlTokens, unmark
from warmfleet.chat.fitting import Fitter
from warmfleet.chat.images import image_order, images_as_parts, images_as_user, stand_in
from warmfleet.chat.jinja import TemplateFailedError, compile_template, run_template, too_long
from warmfleet.chat.repairs import History
from warmfleet.chat.template_traits import TemplateTraits, learn_image_roles, learn_traits
from warmfleet.core.errors import ConfigError, InvalidRequestError
from warmfleet.core.options import PromptOptions
from warmfleet.core.textfile import read_text
from warmfleet.models.tokenizer import LoadedTokenizer

_COMMON_ROLES = frozenset({"system", "user", "assistant", "tool"})


@dataclass(frozen=True, slots=True)
class RenderedChat:
    """A chat as the text of a prompt."""

    text: str
    marked: str  # the same, with marks in the caller's text, for `ControlTokens`
    notes: tuple[str, ...]  # what the caller should know of how the chat was changed
    images: tuple[Media, ...] = ()  # as the chat has them; the text has one marker for each
    image_order: tuple[int, ...] = ()  # for each marker, its image's position in `images`


@dataclass(frozen=True, slots=True)
class _Attempt:
    """One way to give a chat to its template."""

    chat: Chat
    fitter: Fitter
    image_roles: frozenset[str] | None = None  # whose images the template shows, if there are any

    def fit(self, messages: History) -> History:
        """Repairs the history. Its images are still stand-ins afterwards."""
        if self.image_roles is not None:
            messages = list(images_as_user(messages, self.image_roles))
        return self.fitter.fit(messages)


class ChatTemplate:
    """A model's chat template, with the variables that every chat gives it."""

    def __init__(
        self,
        source: str | None,
        special_tokens: Mapping[str, str],
        tool_source: str | None = None,
        default_variables: Mapping[str, Any] | None = None,
        image_marker: str | None = None,
    ) -> None:
        self.source = source
        self.special_tokens = special_tokens
        self._tool_source = tool_source  # Some models keep a second template for chats with tools.
        self._default_variables = default_variables or {}  # the operator's; a request's win
        self._image_marker = image_marker  # its token for an image; None if the model reads none

    @property
    def sources(self) -> list[str]:
        """The Jinja source of each template that the model has."""
        return [source for source in (self.source, self._tool_source) if source]

    def source_for(self, chat: Chat) -> str:
        """Returns the Jinja source that renders `chat`, and refuses the chat if there is none."""
        if chat.template:
            return chat.template
        source = self._tool_source if chat.tools and self._tool_source else self.source
        if source is None:
            problem = "this model has no chat template; give one with --chat-template."
            raise InvalidRequestError("messages", problem)
        return source

    def traits(self, chat: Chat) -> TemplateTraits:
        """Returns what is known of the template that renders `chat`."""
        return learn_traits(self.source_for(chat))

    def render(
        self,
        chat: Chat,
        controls: ControlTokens,
        max_chars: int,
        thinking_budget: int | None = None,
    ) -> RenderedChat:
        """Checks a chat, fits it to the template, and renders it."""
        source = self.source_for(chat)
        traits = learn_traits(source)
        if chat_size(chat, max_chars) > max_chars:
            raise too_long(max_chars)
        chat = normalize(chat)
        conversation = Conversation.read(chat.messages)
        reads_images = self._image_marker is not None
        conversation.check_media(chat.continue_final_message, reads_images)
        _check_roles(conversation, source, traits)
        stand_ins = map(stand_in, itertools.count()) if reads_images else None
        chat = replace(chat, messages=conversation.for_template(stand_ins))
        images = tuple(conversation.images) if reads_images else ()
        image_roles = self._image_roles(source, images[0]) if images else None

        settings = {
            **self.special_tokens,
            **self._default_variables,
            **_reasoning_variables(chat.reasoning_effort, thinking_budget, traits),
        }
        run = functools.partial(_run, source, traits, settings)
        failures = []
        for attempt in _attempts(chat, traits):
            if images:
                attempt = replace(attempt, image_roles=image_roles)
            try:
                text, marked = _render_twice(run, attempt, controls, max_chars)
                order = self._image_order(attempt, marked, len(images)) if images else ()
            except TemplateFailedError as failure:
                failures.append(failure)
            else:
                notes = conversation.media_notes(reads_images)
                return RenderedChat(text, marked, notes, images, order)
        # The first names the cause in the chat as it was sent.
        raise InvalidRequestError(conversation.field, unmark(failures[0].problem))

    def _image_roles(self, source: str, first_image: Media) -> frozenset[str]:
        """Returns the roles whose images the template shows, of which the user must be one."""
        assert self._image_marker is not None
        roles = learn_image_roles(source, self._image_marker)
        if "user" not in roles:
            problem = f"the chat template does not write {self._image_marker} for an image."
            raise InvalidRequestError(first_image.field, problem)
        return roles

    def _image_order(self, attempt: _Attempt, marked: str, num_images: int) -> tuple[int, ...]:
        """Returns the image of each marker in a prompt. An attempt that has lost one fails."""
        assert self._image_marker is not None
        order = image_order(attempt.fit(attempt.chat.messages))
        num_markers = marked.count(self._image_marker)
        if num_markers != num_images or sorted(order) != list(range(num_images)):
            problem = f"the chat template shows {num_markers} of the {num_images} images."
            raise TemplateFailedError("messages", problem)
        return order


def _check_roles(conversation: Conversation, source: str, traits: TemplateTraits) -> None:
    """Refuses a role that the template would pass over in silence."""
    if traits.shows_any_role:
        return
    shown_roles = set(_COMMON_ROLES)
    for message in conversation.messages:
        role = message.role
        if role in shown_roles:
            continue
        if f"'{role}'" not in source and f'"{role}"' not in source:
            problem = f"the chat template has no place for a message of the role {role!r}."
            raise InvalidRequestError(f"{message.field}.role", problem)
        shown_roles.add(role)


def _attempts(chat: Chat, traits: TemplateTraits) -> Iterator[_Attempt]:
    """Yields the chat as it is, and then in ever plainer forms, for a template that fails.

    No probe can tell which schemas a template trips over. Its failure on one depends on the tools
    alone, so every turn of a conversation ends up with the same form.
    """
    if chat.documents and "documents" not in traits.variables:
        messages = tool_text.with_documents_in_system(chat.messages, chat.documents)
        chat = replace(chat, messages=messages, documents=None)
    if chat.tools and "tools" in traits.variables:
        yield _Attempt(chat, traits.tools_fitter)
        for simplify in (tool_text.with_optional_keys, tool_text.with_flat_parameters):
            simpler = [simplify(tool) for tool in chat.tools]
            yield _Attempt(replace(chat, tools=simpler), traits.tools_fitter)
    if chat.tools:
        messages = tool_text.with_tools_in_system(chat.messages, chat.tools, traits.formats.calls)
        chat = replace(chat, messages=messages, tools=None)
    yield _Attempt(chat, traits.fitter)
    yield _Attempt(chat, traits.plain_fitter)


def _render_twice(
    run: Callable[[_Attempt, int], str], attempt: _Attempt, controls: ControlTokens, max_chars: int
) -> tuple[str, str]:
    """Returns the plain prompt and the marked one. `control_tokens` explains the marks."""
    chat = attempt.chat
    marked_chat = replace(
        chat,
        messages=[controls.mark_message(message) for message in chat.messages],
        tools=controls.mark(chat.tools),
        documents=controls.mark(chat.documents),
        template_kwargs=controls.mark(chat.template_kwargs),
    )
    if marked_chat == chat:  # The caller's text has no bracket.
        text = run(attempt, max_chars)
        return text, text
    plain = None
    with contextlib.suppress(TemplateFailedError):  # gpt-oss refuses text that spells its tokens.
        plain = run(attempt, max_chars)
    marked = run(replace(attempt, chat=marked_chat), max_chars * MAX_GROWTH)
    return plain or unmark(marked), marked


def _run(
    source: str,
    traits: TemplateTraits,
    settings: Mapping[str, Any],
    attempt: _Attempt,
    max_chars: int,
) -> str:
    """Renders one attempt. A chat that continues its last message ends right after that text."""
    chat = attempt.chat
    messages = chat.messages
    end_of_text = ""
    if chat.continue_final_message:
        # A random word marks the end of the last message, and the prompt is cut there.
        end_of_text = secrets.token_hex(16)
        last = messages[-1]
        messages = [*messages[:-1], {**last, "content": last["content"] + end_of_text}]
    fitted = attempt.fit(messages)
    variables = {
        **settings,
        "documents": chat.documents,
        **(chat.template_kwargs or {}),
        "messages": fitted if attempt.image_roles is None else images_as_parts(fitted),
        "tools": chat.tools or traits.no_tools,
        "add_generation_prompt": chat.add_generation_prompt,
    }
    text = run_template(source, variables, max_chars)
    if not end_of_text:
        return text
    if end_of_text not in text:
        problem = "the template does not show the last message."
        raise InvalidRequestError("continue_final_message", problem)
    return text.partition(end_of_text)[0]


def _reasoning_variables(
    effort: str | None, budget: int | None, traits: TemplateTraits
) -> dict[str, object]:
    """Returns the variables by which templates turn reasoning on or off, or bound it."""
    variables: dict[str, object] = {}
    if effort is not None or budget is not None:
        is_on = effort != "none" and budget != 0
        variables["enable_thinking"] = is_on
        variables["thinking"] = is_on  # as DeepSeek, Kimi and Granite name it
    if budget is not None:
        variables["thinking_budget"] = budget
    if effort is not None:
        # Take the lowest effort that the template accepts and that is enough, or else its highest.
        enough = EFFORTS[EFFORTS.index(effort) :]
        accepted = traits.efforts or (effort,)
        variables["reasoning_effort"] = next((e for e in enough if e in accepted), accepted[-1])
    return variables


def read_chat_template(
    model: LoadedTokenizer, options: PromptOptions, image_marker: str | None = None
) -> ChatTemplate:
    """Takes the model's own templates, or the file that the operator has put in their place."""
    try:
        defaults = check_template_kwargs(options.default_chat_template_kwargs)
    except InvalidRequestError as error:
        raise ConfigError(f"Option default_chat_template_kwargs {error.problem}") from None
    sources = model.chat_templates
    if options.chat_template is not None:
        sources = {"default": _read_source(options.chat_template)}
    elif (
        image_marker
        and model.processor_template
        and "user" not in learn_image_roles(sources["default"], image_marker)
    ):
        # It then renders every chat, so that a conversation's first image keeps its prefix.
        sources = {"default": model.processor_template}
    tool_source = sources.get("tool_use")
    return ChatTemplate(
        sources.get("default"), model.special_tokens, tool_source, defaults, image_marker
    )


def _read_source(path: Path) -> str:
    """Reads the operator's template, and compiles it so that a mistake shows at start-up."""
    source = read_text(path)
    if not source.strip():
        raise ConfigError(f"The chat template {path} is empty.")
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise ConfigError(f"Chat template {path}, line {error.lineno}: {problem}.") from None
    return source
