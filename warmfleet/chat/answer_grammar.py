"""Writes the grammar of a chat's whole answer, in Lark: reasoning, then calls or text."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from warmfleet.api.constraints import check_schema
from warmfleet.api.params import StructuredOutputsParams
from warmfleet.chat import formats
from warmfleet.chat.argument_grammar import ArgumentRules
from warmfleet.chat.formats import TOOL_NAME, AnswerShape, CallFormat, Syntax
from warmfleet.chat.grammar_rules import GrammarRules, either, literal
from warmfleet.chat.loose_schemas import LOOSENINGS
from warmfleet.chat.schemas import closed, embedded
from warmfleet.chat.tools import Schema, ToolUse

ANSWER = "answer"  # the name of the caller's own grammar
# Unbounded whitespace lets a weak model pad an answer until its tokens run out.
JSON_WHITESPACE = r"[ \n\t]{1,40}"


def write_answer(
    shape: AnswerShape,
    tools: ToolUse | None,
    answer: StructuredOutputsParams | None,
    may_think: bool,
    special: Mapping[str, int],
) -> str:
    """Returns the grammar. Raises `ValueError` with the reason if none can be written.

    A call must fit its schema in `tools`. If there is an `answer`, text must fit the grammar
    `ANSWER`. `special` has the id of each special token, by its text.
    """
    rules = GrammarRules(special)
    form, thinking = shape.formats.calls, shape.formats.thinking
    lead = rules.spell(thinking.answer_opener) if shape.stage != "after" else ""
    if tools is None:
        body = f"{lead} @{ANSWER}"
    elif tools.required:
        body = _calls(rules, form, tools)
    elif answer and form.is_bare:
        body = rules.add(f"%json {_call_or_answer(tools, answer)}")
    elif answer:
        body = f"{_calls(rules, form, tools)} | {lead} @{ANSWER}"
    else:
        body = _text_or_calls(rules, shape, tools, lead)

    # Free text may begin with line breaks anyway. Before anything else they need a rule.
    is_text_free = not (answer or (tools and tools.required))
    breaks = "" if is_text_free else rules.add('"\\n"{1,2}', "T") + "?"
    start = breaks if form.lead and shape.stage != "inside" else ""
    if may_think:
        text = rules.free([formats.first_marker(thinking.closer)])
        thought = f"{rules.through(text, thinking.closer)} {breaks if thinking.pad else ''}"
        if shape.stage == "before":
            openers = [rules.spell(thinking.opener)]
            if is_text_free and form.lead:  # as one literal, or the free text would take the lead
                openers.append(rules.spell(form.lead + thinking.opener))
            thought = f"({either(openers)} {thought})?"
        start = f"{start} {thought}"
    return "\n".join([f"start: {start} ({body})", *rules.lines])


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


def _text_or_calls(rules: GrammarRules, shape: AnswerShape, tools: ToolUse, lead: str) -> str:
    form, thinking = shape.formats.calls, shape.formats.thinking
    if form is formats.CHANNELS:
        text, calls = rules.free([formats.END]), _calls(rules, form, tools)
        aside = rules.through(
            text, thinking.closer, f"{formats.CHANNEL}commentary{formats.MESSAGE}"
        )
        return f"({aside})? ({calls} | {lead} {text})" if lead else text
    not_first = [literal(thinking.opener)] if shape.stage == "before" else []
    if form.is_bare:
        text = rules.free([form.opener], [*not_first, r'/(\[\s*)?\{\s*"(name|type|id)"/'])
        tag = rules.spell(form.opener)
        return f"{text} | ({tag})? {_calls(rules, form, tools)}"
    starts = [form.opener, form.name_tag] if form.may_skip_opener else [form.opener]
    text = rules.free(starts, not_first)
    return f"{text} | {_calls(rules, form, tools, text)}"


def _calls(rules: GrammarRules, form: CallFormat, tools: ToolUse, text: str = "") -> str:
    """Returns the symbols for one call or more, after the terminal `text` if there is one."""
    # Where the opener may be skipped, the tag before the name counts as part of a call's start.
    before_name = form.head.partition(formats.NAME)[0] if form.may_skip_opener else ""
    options = []
    for name, schema in tools.schemas.items():
        if form.syntax is Syntax.OBJECT:
            name_text = json.dumps(name, ensure_ascii=False)[1:-1]
        elif not TOOL_NAME.fullmatch(name_text := name):
            raise ValueError(f"this model's format cannot spell the name {name[:100]!r}")
        arguments = ArgumentRules(rules, form, schema).write()
        heads = (form.head.removeprefix(before_name), *(() if tools.required else form.other_heads))
        options.append(f"{either([rules.spell(head, name_text) for head in heads])} {arguments}")
    call = rules.add(either(options))
    if not text:
        opener = "" if form.is_bare else rules.spell(form.opener + before_name)
    else:
        opener = f"{rules.through(text, form.opener)} {rules.spell(before_name)}"
        if form.may_skip_opener:
            opener = either([opener, rules.through(text, form.name_tag)])
    if form.bracket:
        more = f'(", " {call})*' if tools.parallel else ""
        return f'{opener} {literal(form.bracket)} {call} {more} "]"'
    if form.is_grouped:
        more = f"({rules.spell(form.gap or '')} {call})*" if tools.parallel else ""
        return f"{opener} {call} {more} {rules.spell(form.closer)}"
    if form.gap is None or not tools.parallel:
        return f"{opener} {call}"
    # Some models write the gap after their last call too, and must not be held to another.
    last_gap = f"{literal(form.gap)}?" if form.gap else ""
    next_opener = rules.spell(form.gap + form.opener + before_name)
    return f"{opener} {call} ({next_opener} {call})* {last_gap}"


# Says what a chat's answer must fit, and what may be given up if that cannot be enforced.


@dataclass(frozen=True, slots=True)
class AnswerFrame:
    """The reasoning and the calls that a grammar allows, around the caller's own constraint.

    A strict tool is enforced exactly, or the request is refused. Any other tool's schema is only
    advice to the model, which clients fill with whatever their schema library writes. It is
    enforced as far as it can be, and never stands in the way of a call.
    """

    shape: AnswerShape
    tools: ToolUse | None  # whose calls are enforced
    answer: StructuredOutputsParams | None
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
        return write_answer(self.shape, tools, self.answer, self.may_think, self.special)


def _checked(schemas: list[Schema]) -> str:
    """Returns the union of the schemas as JSON, if it is within the limits on a schema's size."""
    options = [embedded(schema, f"tool{index}") for index, schema in enumerate(schemas)]
    return check_schema("tools", {"anyOf": options})
