"""Learns what a chat template can show, by rendering a few small chats through it once."""

import functools
import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import jinja2.nodes

from warmfleet.api.conversation import EFFORTS, MessageDict
from warmfleet.chat.fitting import PLAIN_TURNS, Fitter
from warmfleet.chat.formats import CHANNELS, Formats, Syntax
from warmfleet.chat.images import images_as_parts, stand_in
from warmfleet.chat.jinja import compile_template, run_template
from warmfleet.chat.python_strings import QUOTES
from warmfleet.chat.repairs import History
from warmfleet.core.errors import InvalidRequestError

# A probe is a history, spelled with one word for each message, and the repairs that may help a
# template which does not show all of it. The fewest that do help are kept, and hold for the probes
# after it. `call` has no text and `say+call` has; `calls` makes two; `cut` has arguments that do
# not parse; `bare` has no id; `stray` answers no call; `empty` is an assistant with nothing to say.
_PROBES = (
    ("user assistant user", ("content_as_parts",)),
    ("system user", ("system_as_user",)),
    ("system", ("lone_system_as_user",)),
    ("user user assistant user user", ("join_users",)),
    ("user assistant assistant user", ("join_assistants",)),
    ("system assistant user", ("start_with_user",)),
    ("user empty user", ("drop_empty_answers",)),
    ("system system user system assistant system user system", ("join_late_system",)),
    (
        "user call result assistant user call result",
        ("arguments_as_text", "name_results", "no_text_as_none"),
    ),
    ("user call result assistant user call result", ("calls_as_text", "results_as_user")),
    ("user bare result", ("give_ids",)),
    ("user cut result", ("arguments_as_objects",)),
    ("user calls result result", ("one_call_a_message",)),
    ("user call result user", ("answer_after_results",)),
    ("user call user", ("answer_every_call",)),
    ("user call result assistant user stray", ("stray_results_as_user",)),
    ("user assistant stray assistant user", ("stray_results_as_user",)),
    ("call result assistant user", ("start_with_user",)),
    ("user say+call result say+call result", ("text_before_calls", "user_between_assistants")),
    (
        "user say+call result assistant user",
        ("text_before_earlier_calls", "user_between_assistants"),
    ),
    ("user call result system", ("join_late_system",)),
    ("system user call result", ("system_in_last_user",)),
)
# For each role, a history in which one message has it.
_IMAGE_PROBES = {
    "system": "system user",
    "user": "user",
    "assistant": "user assistant user",
    "tool": "user call result",
}
_TOOL_DESCRIPTION = "Looks a word up."
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": _TOOL_DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}
_PROBE_TEXT = re.compile(r"Probe\d+x")
_MAX_PROBE_CHARS = 2**20


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What one template can show, and what a history needs before it is given to it."""

    formats: Formats
    variables: frozenset[str]  # that it reads
    efforts: tuple[str, ...]  # that it accepts, if it reads one
    fitter: Fitter  # for a chat with no tools
    tools_fitter: Fitter  # Llama 3, for one, is stricter when it has tools to show.
    plain_fitter: Fitter  # for a history that it fails on in a way that no probe has shown
    shows_any_role: bool  # as ChatML does, which prints the role
    between_turns: str  # what it writes from the end of an answer to the user's next text
    keeps_plain_answers: bool  # It writes an answer's text back just where it was generated.
    no_tools: list[Any] | None  # its value of `tools` for a chat with none


@functools.lru_cache(maxsize=8)
def learn_traits(source: str) -> TemplateTraits:
    """Probes the template with this Jinja source. The result is cached."""
    try:
        tree = compile_template(source).environment.parse(source)
        variables = frozenset(node.name for node in tree.find_all(jinja2.nodes.Name))
    except jinja2.TemplateSyntaxError:  # Every chat will report it.
        variables = frozenset()
    formats = Formats.of(source)
    if formats.calls.syntax is Syntax.PYTHON:
        formats = replace(formats, calls=replace(formats.calls, raw_quote=_raw_quote(source)))

    # transformers passes None for no tools, which fails a template that takes their number.
    prober = _Prober(source, tools=None)
    if not prober.render(_history("user")) and prober.render(_history("user"), tools=[]):
        prober = _Prober(source, tools=[])
    fitter = _learn_fitter(prober, formats)
    tools_fitter = _learn_fitter(_Prober(source, tools=[_PROBE_TOOL]), formats)

    greeting = fitter.fit(_history("user"))
    efforts = EFFORTS if "reasoning_effort" in variables else ()
    exchange = prober.render(fitter.fit(_history("user assistant user")))
    after_answer = exchange.partition(_text(1))[2]
    return TemplateTraits(
        formats=formats,
        variables=variables,
        efforts=tuple(each for each in efforts if prober.render(greeting, reasoning_effort=each)),
        fitter=fitter,
        tools_fitter=tools_fitter,
        plain_fitter=Fitter(formats.calls, PLAIN_TURNS | (fitter.needed & {"content_as_parts"})),
        shows_any_role=prober.shows(_history("user narrator user"), fitter),
        between_turns=after_answer.partition(_text(2))[0],
        keeps_plain_answers=exchange.startswith(prober.render(greeting) + _text(1)),
        no_tools=prober.tools,
    )


@functools.lru_cache(maxsize=8)
def learn_image_roles(source: str, marker: str) -> frozenset[str]:
    """Returns the roles for whose images a template writes `marker`. The result is cached."""
    traits = learn_traits(source)
    prober = _Prober(source, traits.no_tools)
    roles = set()
    for role, spelling in _IMAGE_PROBES.items():
        history = _history(spelling)
        with_image = [
            {**each, "content": each["content"] + stand_in(0)} if each["role"] == role else each
            for each in history
        ]
        prompt = prober.render(images_as_parts(traits.fitter.fit(with_image)))
        has_texts = all(text in prompt for text in _PROBE_TEXT.findall(str(history)))
        if has_texts and prompt.count(marker) == 1:
            roles.add(role)
    return frozenset(roles)


def _raw_quote(source: str) -> str:
    """Returns the quote that a template puts around an argument without escaping it, if any."""
    text = "a'b\"c\\d"
    history = _history("user call result")
    history[1]["tool_calls"][0]["function"]["arguments"] = {"word": text}
    prompt = _Prober(source, tools=[_PROBE_TOOL]).render(history)
    return next((quote for quote in QUOTES if f"word={quote}{text}{quote}" in prompt), "")


def _repairs_of_format(formats: Formats) -> set[str]:
    """Lists the repairs that follow from how the model writes, whatever its template accepts."""
    needed = {"copy_reasoning"}
    if formats.calls.gap is None:
        needed.add("one_call_a_message")
    if formats.calls.has_ids:
        needed |= {"give_ids", "shorten_ids"}
    if formats.calls.has_numbered_ids:
        needed.add("number_ids")
    if formats.calls.raw_quote:
        needed.add("escape_strings")
    if formats.calls is CHANNELS:
        needed.add("text_into_reasoning")
    return needed


@dataclass(frozen=True, slots=True)
class _Prober:
    """Renders probes through one template, with one value of `tools`."""

    source: str
    tools: list[Any] | None

    def render(self, messages: History, **values: object) -> str:
        """Returns the prompt, or nothing if the template fails."""
        variables = {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "messages": messages,
            "tools": self.tools,
            "documents": None,
            "add_generation_prompt": True,
        }
        try:
            return run_template(self.source, variables | values, _MAX_PROBE_CHARS)
        except InvalidRequestError:
            return ""

    def shows(self, history: History, fitter: Fitter) -> bool:
        """Tells whether the model would see all of `history`, and the tools with it."""
        fitted = fitter.fit(history)
        prompt = self.render(fitted)
        return _is_whole(prompt, history, fitted) and not self._loses_tools(prompt)

    def _loses_tools(self, prompt: str) -> bool:
        """Tells whether `prompt` lacks tools that the template shows beside a user's message."""
        if not self.tools or _TOOL_DESCRIPTION in prompt:
            return False
        return _TOOL_DESCRIPTION in self.render(_history("user"))


def _learn_fitter(prober: _Prober, formats: Formats) -> Fitter:
    """Finds the repairs with which the template shows every probe that any can help with."""
    needed = _repairs_of_format(formats)
    for spelling, candidates in _PROBES:
        history = _history(spelling)
        # Try no further repair first, then each alone, then each pair, and so on.
        sizes = range(len(candidates) + 1)
        choices = (each for size in sizes for each in itertools.combinations(candidates, size))
        for chosen in choices:
            if prober.shows(history, Fitter(formats.calls, needed.union(chosen))):
                needed.update(chosen)
                break
    return Fitter(formats.calls, needed)


def _is_whole(prompt: str, history: History, fitted: History) -> bool:
    """Tells whether a prompt has every text of a probe, apart from the others and in order."""
    if not all(text in prompt for text in _PROBE_TEXT.findall(str(history))):
        return False
    is_glued = "xProbe" in prompt
    has_python_arguments = "{'word':" in prompt
    if is_glued or has_python_arguments:
        return False
    # A template may choose where the system prompt goes, and put a turn's text after its calls.
    turns = fitted[1:] if fitted[0]["role"] == "system" else fitted
    contents = [each["content"] for each in turns if "tool_calls" not in each]
    positions = [prompt.rfind(text) for text in _PROBE_TEXT.findall(str(contents))]
    return positions == sorted(positions)


def _text(number: int) -> str:
    return f"Probe{number}x"


def _history(spelling: str) -> list[MessageDict]:
    """Builds a probe's messages. Each text in them is unlike every other."""
    texts = map(_text, itertools.count())
    ids = (f"call{number:05}" for number in itertools.count())
    unanswered: list[dict[str, Any]] = []

    def call(word: str) -> dict[str, Any]:
        arguments = '{"word": "' + next(texts) if word == "cut" else {"word": next(texts)}
        made = {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
        if word != "bare":
            made["id"] = next(ids)
        unanswered.append(made)
        return made

    def message(word: str) -> MessageDict:
        match word:
            case "call" | "cut" | "bare":
                return {"role": "assistant", "content": "", "tool_calls": [call(word)]}
            case "calls":
                return {"role": "assistant", "content": "", "tool_calls": [call(word), call(word)]}
            case "say+call":
                return {"role": "assistant", "content": next(texts), "tool_calls": [call(word)]}
            case "result":
                call_id = unanswered.pop(0).get("id")
                reference = {"tool_call_id": call_id} if call_id else {}
                return {"role": "tool", "content": next(texts), **reference}
            case "stray":
                return {"role": "tool", "content": next(texts)}
            case "empty":
                return {"role": "assistant", "content": ""}
        return {"role": word, "content": next(texts)}

    return [message(word) for word in spelling.split()]
