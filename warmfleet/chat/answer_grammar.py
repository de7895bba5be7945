"""Writes the grammar of a chat's whole answer, in Lark: reasoning, then calls or text."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from warmfleet.api.constraints import check_schema
from warmfleet.api.params import StructuredOutputsParams
from warmfleet.chat import formats
from warmfleet.chat.argument_grammar import ArgumentRules
from warmfleet.chat.formats import PYTHON_NAME, TOOL_NAME, AnswerShape, CallFormat, Syntax
from warmfleet.chat.grammar_rules import GrammarRules, either, literal
from warmfleet.chat.loose_schemas import LOOSENINGS
from warmfleet.chat.schemas import closed, embedded
from warmfleet.chat.tools import Schema, ToolUse

ANSWER = "answer"  # the name of the caller's own grammar
# Unbounded whitespace lets a weak model pad an answer until its tokens run out.
JSON_WHITESPACE = r"[ \n\t]{1,40}"

_BARE_CALL_START = r'/(\[\s*)?\{\s*"(name|type|id)"/'  # of a call in JSON with no opener
_BARE_PYTHON_START = r"/\[\s*[^\s(\[\]]+\(/"


@dataclass(frozen=True, slots=True)
class AnswerFrame:
    """Describes the reasoning and calls that a grammar allows around the caller's constraint.

    A strict tool is enforced exactly, or the request is refused. Any other tool's schema is only
    advice to the model, which clients fill with whatever their schema library writes. It is
    enforced as far as it can be, and never stands in the way of a call.
    """

    shape: AnswerShape
    tools: ToolUse | None  # whose calls are enforced
    answer: StructuredOutputsParams | None  # the caller's own constraint on the text
    may_think: bool
    special: Mapping[str, int]  # the id of each special token, by its text

    def strict_schemas(self) -> str | None:
        """Returns the strict tools' schemas as one, for llguidance to judge.

        It names any keyword that cannot be enforced, also where a call is not JSON and so it would
        not see the schema otherwise.
        """
        if self.tools is None or not self.tools.strict:
            return None
        schemas = self.tools.schemas
        return _checked([schemas[name] for name in schemas if name in self.tools.strict])

    def ever_looser_tools(self) -> Iterator[ToolUse | None]:
        """Yields the tools as they are, then with less and less of those that are not strict."""
        tools = self.tools
        yield tools
        if tools is None:
            return
        previous = tools.schemas
        for loosen in LOOSENINGS:
            schemas = {
                name: schema if name in tools.strict else loosen(schema)
                for name, schema in tools.schemas.items()
            }
            if schemas != previous:
                yield replace(tools, schemas=schemas)
            previous = schemas

    def write(self, tools: ToolUse | None) -> str:
        """Returns the grammar, in Lark, for one of `ever_looser_tools`.

        Raises `InvalidRequestError` for schemas past a limit, and `ValueError` for other faults.
        """
        if tools is not None:
            _checked(list(tools.schemas.values()))
        return _write_grammar(self, tools)


def _checked(schemas: list[Schema]) -> str:
    """Returns the union of the schemas as JSON, if it is within the limits on a schema's size."""
    options = [embedded(schema, f"tool{index}") for index, schema in enumerate(schemas)]
    return check_schema("tools", {"anyOf": options})


def _write_grammar(frame: AnswerFrame, tools: ToolUse | None) -> str:
    """Returns the grammar. Raises `ValueError` with the reason if none can be written.

    A call must fit its schema in `tools`. If the frame has an `answer`, text must fit the grammar
    `ANSWER`.
    """
    rules = GrammarRules(frame.special)
    shape = frame.shape
    body = _body(rules, shape, tools, frame.answer)

    # Free text may begin with line breaks anyway. Before anything else they need a rule.
    must_call = tools is not None and tools.required
    is_text_free = frame.answer is None and not must_call
    breaks = "" if is_text_free else rules.add('"\\n"{1,3}', "T") + "?"
    start = breaks if shape.formats.calls.lead and shape.stage != "inside" else ""
    if frame.may_think:
        start = f"{start} {_reasoning(rules, shape, breaks, is_text_free)}"
    return "\n".join([f"start: {start} ({body})", *rules.lines])


def _reasoning(rules: GrammarRules, shape: AnswerShape, breaks: str, is_text_free: bool) -> str:
    """Returns the symbols for the reasoning, which is optional unless the prompt has opened it."""
    thinking = shape.formats.thinking
    text = rules.free([formats.first_marker(thinking.closer)])
    padding = breaks if thinking.pad else ""
    thought = f"{rules.through(text, thinking.closer)} {padding}"
    if shape.stage != "before":
        return thought
    openers = [rules.spell(thinking.opener)]
    lead = shape.formats.calls.lead
    if is_text_free and lead:  # as one literal, or the free text would take the lead
        openers.append(rules.spell(lead + thinking.opener))
    return f"({either(openers)} {thought})?"


def _body(
    rules: GrammarRules,
    shape: AnswerShape,
    tools: ToolUse | None,
    answer: StructuredOutputsParams | None,
) -> str:
    """Returns the symbols for what follows the reasoning: calls, an answer, or a choice of them."""
    form = shape.formats.calls
    text_opener = ""
    if shape.stage != "after":
        text_opener = rules.spell(shape.formats.thinking.answer_opener)
    if tools is None:
        return f"{text_opener} @{ANSWER}"
    if tools.required and form.block_end:
        return _bare_calls(rules, form, tools)
    if tools.required:
        return _calls(rules, form, tools)
    if answer is None:
        return _text_or_calls(rules, shape, tools, text_opener)
    if form.is_bare and form.syntax is Syntax.OBJECT:
        unmarked = rules.add(f"%json {_call_or_answer(tools, answer)}")
        if not form.block_end:
            return unmarked
        return f"{unmarked} | {_bare_calls(rules, form, tools, needs_opener=True)}"
    return f"{_calls(rules, form, tools)} | {text_opener} @{ANSWER}"


def _call_or_answer(tools: ToolUse, answer: StructuredOutputsParams) -> str:
    """Returns one schema for a bare call and an answer, since no marker tells the two apart."""
    assert isinstance(answer.json, str)
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                "parameters": embedded(closed(schema), f"tool{index}"),
            },
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(tools.schemas.items())
    ]
    options = [*calls, embedded(json.loads(answer.json), "answer")]
    return json.dumps({"anyOf": options, "x-guidance": {"whitespace_pattern": JSON_WHITESPACE}})


def _text_or_calls(
    rules: GrammarRules, shape: AnswerShape, tools: ToolUse, text_opener: str
) -> str:
    """Returns the symbols for free text, calls or both. Whatever begins as a call must be one."""
    form = shape.formats.calls
    thinking = shape.formats.thinking
    if form is formats.CHANNELS:
        text = rules.free([formats.END])
        calls = _calls(rules, form, tools)
        # gpt-oss may tell the user what it is about to do, in a message of its own.
        commentary = f"{formats.CHANNEL}commentary{formats.MESSAGE}"
        preamble = rules.through(text, thinking.closer, commentary)
        return f"({preamble})? ({calls} | {text_opener} {text})" if text_opener else text
    not_first = [literal(thinking.opener)] if shape.stage == "before" else []
    if form.is_bare:
        call_start = _BARE_PYTHON_START if form.syntax is Syntax.PYTHON else _BARE_CALL_START
        text = rules.free([form.opener], [*not_first, call_start])
        return f"{text} | {_bare_calls(rules, form, tools)}"
    starts = [form.opener, form.name_tag] if form.may_skip_opener else [form.opener]
    text = rules.free(starts, not_first)
    return f"{text} | {_calls(rules, form, tools, text)}"


def _bare_calls(
    rules: GrammarRules, form: CallFormat, tools: ToolUse, needs_opener: bool = False
) -> str:
    """Returns the symbols for the calls of a bare format, with the markers that they may have."""
    openers = [rules.spell(form.opener)]
    end = ""
    if form.block_end:
        openers.append(rules.spell(form.opener + form.block_end))
        end = f"({rules.spell(form.block_end)})?"
    opener = either(openers) if needs_opener else f"{either(openers)}?"
    return f"{opener} {_calls(rules, form, tools)} {end}"


def _calls(rules: GrammarRules, form: CallFormat, tools: ToolUse, text: str = "") -> str:
    """Returns the symbols for one call or more, after the terminal `text` if there is one."""
    # Where the opener may be skipped, the tag before the name counts as part of a call's start.
    before_name = form.head.partition(formats.NAME)[0] if form.may_skip_opener else ""
    call = _one_call(rules, form, tools, before_name)
    opener = _first_opener(rules, form, before_name, text)
    if form.bracket:
        more = f'(", " {call})*' if tools.parallel else ""
        if form.is_bare:
            # Free text may begin with a bracket too, and would outlast a lexeme of that alone.
            call = _one_call(rules, replace(form, head=form.bracket + form.head), tools, "")
        else:
            call = f"{literal(form.bracket)} {call}"
        return f"{opener} {call} {more} {rules.spell(']' + form.closer)}"
    if form.is_grouped:
        more = f"({rules.spell(form.gap or '')} {call})*" if tools.parallel else ""
        return f"{opener} {call} {more} {rules.spell(form.closer)}"
    if form.gap is None or not tools.parallel:
        return f"{opener} {call}"
    # Some models write the gap after their last call too, and must not be held to another.
    last_gap = f"{literal(form.gap)}?" if form.gap else ""
    next_opener = rules.spell(form.gap + form.opener + before_name)
    return f"{opener} {call} ({next_opener} {call})* {last_gap}"


def _one_call(rules: GrammarRules, form: CallFormat, tools: ToolUse, before_name: str) -> str:
    """Returns the rule for a call to any of the tools, from just after `before_name`."""
    heads = [form.head.removeprefix(before_name)]
    if not tools.required:
        heads += form.other_heads
    options = []
    for name, schema in tools.schemas.items():
        spelled_name = _spell_name(form, name)
        arguments = ArgumentRules(rules, form, schema).write()
        options.append(f"{either([rules.spell(head, spelled_name) for head in heads])} {arguments}")
    return rules.add(either(options))


def _spell_name(form: CallFormat, name: str) -> str:
    """Returns a tool's name as a call writes it. Only a JSON string can hold any name."""
    if form.syntax is Syntax.OBJECT:
        return json.dumps(name, ensure_ascii=False)[1:-1]
    if not (PYTHON_NAME if form.syntax is Syntax.PYTHON else TOOL_NAME).fullmatch(name):
        raise ValueError(f"this model's format cannot spell the name {name[:100]!r}")
    return name


def _first_opener(rules: GrammarRules, form: CallFormat, before_name: str, text: str) -> str:
    """Returns the symbols ahead of the first call: the terminal `text`, if any, and the opener."""
    if not text:
        return "" if form.is_bare else rules.spell(form.opener + before_name)
    opener = f"{rules.through(text, form.opener)} {rules.spell(before_name)}"
    if form.may_skip_opener:
        return either([opener, rules.through(text, form.name_tag)])
    return opener
