"""Writes the grammar of a chat's whole answer, in llguidance's Lark: reasoning, then calls or text.

llguidance's lexer takes the longest match and never goes back. So fixed text stays in one literal
for as long as it can, and free text says which markers it does not hold.
"""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmfleet.frontend import formats
from warmfleet.frontend.formats import AnswerShape, CallFormat, Syntax
from warmfleet.frontend.limits import MAX_CALL_GRAMMAR_CHARS
from warmfleet.frontend.reader import TOOL_NAME
from warmfleet.frontend.schemas import alternatives, closed, constants
from warmfleet.frontend.tools import Schema, ToolUse

ANSWER = "answer"  # the name of the caller's own grammar

# As templates print JSON.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(?s:.*)/"
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ID = f"/[0-9A-Za-z]{{{formats.ID_CHARS}}}/"
_ANY_ARGUMENTS = {"type": "object"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark wants it escaped.


def _either(options: Sequence[str]) -> str:
    if not options:
        raise ValueError("a schema allows no value")
    return f"({' | '.join(options)})"


def _regex(pattern: str) -> str:
    escaped = re.sub(r"\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), pattern)
    return f"/{escaped}/"


class _Rules:
    """A grammar in the making. `special` has the id of each special token, by its text."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._special = special
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()
        self._num_chars = 0

    def new_name(self, prefix: str = "r") -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self.count(body)
        self.lines.append(f"{name}: {body}")

    def count(self, text: str) -> str:
        """References let a small schema ask for much work."""
        self._num_chars += len(text)
        if self._num_chars > MAX_CALL_GRAMMAR_CHARS:
            raise ValueError(f"their grammar has more than {MAX_CALL_GRAMMAR_CHARS} characters")
        return text

    def add(self, body: str, prefix: str = "r", options: str = "") -> str:
        """Returns the rule's name. A capital `prefix` makes it a terminal."""
        if (key := (prefix + options, body)) in self._names:
            self.count(body)
        else:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]

    def spell(self, text: str, name: str = "") -> str:
        """Fixed text, with its markers as the special tokens that they are in this model."""
        symbols = []
        for is_plain, pieces in itertools.groupby(
            formats.split_markers(text), lambda p: p != formats.ID and p not in self._special
        ):
            if is_plain:
                symbols.append(literal("".join(pieces).replace(formats.NAME, name)))
            else:
                symbols += [_ID if p == formats.ID else f"<[{self._special[p]}]>" for p in pieces]
        return " ".join(symbols)

    def free(self, marker: str, not_first: Sequence[str] = (), pattern: str = _ANY) -> str:
        """A terminal for text without `marker`, that begins with none of `not_first`."""
        parts = [pattern, f"~({_ANY} {literal(formats.split_markers(marker)[0])} {_ANY})"]
        parts += [f"~(/\\s*/ {start} {_ANY})" for start in not_first]
        return self.add(" & ".join(parts), "T")

    def through(self, text: str, marker: str, opener: str = "") -> str:
        """`opener`, then the terminal `text` that `free` made for `marker`, then that marker."""
        first, *rest = formats.split_markers(marker)
        if first in self._special:
            return f"{self.spell(opener)} {text} {self.spell(marker)}"
        body = self.add(f"{text} {literal(first)}", options="[lazy]")
        return f"{self.spell(opener)} {body} {self.spell(''.join(rest))}"


class _ArgumentRules:
    """The grammar of one tool's arguments."""

    def __init__(self, rules: _Rules, form: CallFormat, schema: Schema, is_lenient: bool) -> None:
        self._rules = rules
        self._form = form
        self._root = closed(schema)
        self._style = _JSON_STYLE | {"lenient": is_lenient}
        self._values: dict[int, str] = {}  # by the id of a part of `_root`
        self._pending: list[tuple[str, object]] = []

    def write(self) -> str:
        if self._form.syntax in (Syntax.OBJECT, Syntax.JSON):
            return self._json(self._root)
        write = self._parameters if self._form.syntax is Syntax.XML else self._quoted
        result = _either([write(each) for each in alternatives(self._root, self._root)])
        while self._pending:
            name, schema = self._pending.pop()
            options = [self._quoted(each) for each in alternatives(schema, self._root)]
            self._rules.define(name, _either(options))
        return result

    def _json(self, schema: Schema) -> str:
        own = {key: value for key, value in schema.items() if key != "$schema"}
        source = json.dumps(own | {"x-guidance": self._style})
        if schema is not self._root and '"$ref": "#' in source:
            source = json.dumps(own | {"x-guidance": self._style, "$defs": {"root": self._root}})
            source = source.replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._rules.add(f"%json {source}")

    def _string(self, schema: Schema, closer: str, opener: str = "", pad: str = "") -> str:
        """Raw text, up to a marker."""
        low, high = schema.get("minLength", 0), schema.get("maxLength", "")
        if not (type(low) is int and (high == "" or type(high) is int)):
            raise ValueError("minLength and maxLength must be integers")
        pattern = f"/(?s:.{{{low},{high}}})/"
        if isinstance(wanted := schema.get("pattern"), str):
            start = "" if wanted.startswith("^") else "(?s:.*)"
            end = "" if wanted.endswith("$") and not wanted.endswith("\\$") else "(?s:.*)"
            core = wanted[0 if start else 1 : None if end else -1]
            pattern += " & " + _regex(f"{start}(?:{core}){end}")
        text = self._rules.free(closer, pattern=f"({pattern}) {literal(pad)}" if pad else pattern)
        return self._rules.through(text, closer, opener)

    def _members(
        self, schema: Schema, member: Callable[[str, object], str], order: Sequence[str], gap: str
    ) -> str:
        """One stated key or more, in `order`, and the required ones always."""
        stated, required = _stated(schema), set(schema.get("required", ()))
        first = later = ""  # the members from one key on, without and with one before them
        for key in reversed(order):
            own = member(key, stated[key])
            if key in required:
                first, later = f"{own} {later}", f"{gap} {own} {later}"
            else:
                first = f"{own} {later} | {first}" if first else own
                later = f"({gap} {own})? {later}"
            first, later = self._rules.add(first), self._rules.add(later)
        return first

    def _parameters(self, schema: Schema) -> str:
        rules, (opener, after_key, closer) = self._rules, formats.PARAMETER

        def value(schema: object) -> str:
            options = [self._parameter(each, closer) for each in alternatives(schema, self._root)]
            return f'{_either(options)} "\\n"'

        def member(key: str, schema: object) -> str:
            _check_key(key, "[^>\n]+")
            return rules.add(f"{literal(opener + key + after_key)} {value(schema)}")

        stated = self._members(schema, member, list(_stated(schema)), "")
        stated += "?" if stated and not schema.get("required") else ""
        if (more := schema.get("additionalProperties", True)) is False:
            return stated or '""'
        key = _other_key(schema, r"/[^\s>]+/")
        head = rules.add(f"{literal(opener)} {key} {literal(after_key)}", "T")
        return f"{stated} ({head} {value(more)})*"

    def _parameter(self, schema: Schema, closer: str) -> str:
        """A value with its closing tag."""
        rules, kind, values = self._rules, schema.get("type"), constants(schema)
        values = {"boolean": values or [True, False], "null": [None]}.get(str(kind), values)
        if values is not None:
            texts = [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
            texts += [str(v) for v in values if v is None or isinstance(v, bool)]
            return rules.add(_either([literal(f"{text}\n{closer}") for text in texts]))
        if kind in ("string", None):
            return self._string(schema, closer, pad="\n")
        return f"{self._json(schema)} {literal(chr(10) + closer)}"

    def _value(self, schema: object) -> str:
        """A rule that is written later, so that a schema may refer to itself."""
        if id(schema) not in self._values:
            name = self._values[id(schema)] = self._rules.new_name()
            self._pending.append((name, schema))
        return self._values[id(schema)]

    def _quoted(self, schema: Schema) -> str:
        rules, quote = self._rules, self._form.quote
        if (values := constants(schema)) is not None:
            return rules.add(_either([self._constant(value) for value in values]))
        match schema.get("type", "object" if "properties" in schema else None):
            case "string":
                return self._string(schema, quote, quote)
            case "integer" | "number" as kind:
                return self._json({"type": kind, **{k: schema[k] for k in _BOUNDS if k in schema}})
            case "boolean":
                return '("true" | "false")'
            case "null":
                return self._constant(None)
            case "array":
                return self._quoted_array(schema)
            case "object":
                return self._quoted_object(schema)
            case None:
                return rules.add(_either([self._quoted({**schema, "type": t}) for t in _TYPES]))
        raise ValueError("a schema has an unknown type")

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._rules.spell(self._form.quote)
            return f"{quote} {literal(value) if value else ''} {quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            keys = sorted(value, key=str.lower)
            members = (f"{literal(key + ':')} {self._constant(value[key])}" for key in keys)
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return '("null" | "None")' if value is None else literal(json.dumps(value))

    def _quoted_array(self, schema: Schema) -> str:
        fixed = schema.get("prefixItems", [])
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        if not (isinstance(fixed, list) and type(low) is int and type(high) in (int, type(None))):
            raise ValueError("prefixItems must be a list, and minItems and maxItems integers")
        if (more := schema.get("items", True)) is False:
            high = len(fixed) if high is None else min(high, len(fixed))
        if high == 0:
            return '"[" "]"'
        first = [self._value(each) for each in fixed[:high] or [more]]
        items = ' "," '.join(first)
        if high is None or high > len(first):
            most = "" if high is None else high - len(first)
            items += f' ("," {self._value(more)}){{{max(low - len(first), 0)},{most}}}'
        return f'"[" ({items}){"" if low else "?"} "]"'

    def _quoted_object(self, schema: Schema) -> str:
        def member(key: str, schema: object) -> str:
            _check_key(key, r'[^,:{}\[\]<"]+')
            return self._rules.add(f"{literal(key + ':')} {self._value(schema)}")

        stated = self._members(schema, member, sorted(_stated(schema), key=str.lower), '","')
        may_be_empty = "" if schema.get("required") else "?"
        if (more := schema.get("additionalProperties", True)) is not False:
            key = self._rules.add(_other_key(schema, r"/[A-Za-z0-9_.-]+/") + ' ":"', "T")
            other = self._rules.add(f"{key} {self._value(more)}")
            first = [stated] * bool(stated) + [other] * bool(may_be_empty)
            stated = f'{_either(first)} ("," {other})*'
        return f'"{{" ({stated}){may_be_empty} "}}"' if stated else '"{" "}"'


def _stated(schema: Schema) -> Schema:
    """The schema of each key that an object's schema names."""
    stated = schema.get("properties", {})
    required, more = schema.get("required", []), schema.get("additionalProperties", True)
    if not isinstance(stated, Mapping):
        raise ValueError("properties must be an object")
    if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise ValueError("required must be a list of strings")
    return {**stated, **{key: more for key in required if key not in stated}}


def _other_key(schema: Schema, pattern: str) -> str:
    stated = [literal(key) for key in _stated(schema)]
    return f"({pattern} & ~{_either(stated)})" if stated else pattern


def _check_key(key: str, pattern: str) -> None:
    if key != key.strip() or not re.fullmatch(pattern, key):
        raise ValueError(f"this model's format cannot spell the key {key[:100]!r}")


def write_answer(
    shape: AnswerShape,
    tools: ToolUse | None,
    has_answer: bool,
    may_think: bool,
    special: Mapping[str, int],
) -> str:
    """With `has_answer`, text must fit the grammar `ANSWER`. Raises `ValueError` with a reason."""
    rules, thinking = _Rules(special), shape.formats.thinking
    lead = rules.spell(thinking.answer_opener) if shape.stage != "after" else ""
    if tools is None:
        body = f"{lead} @{ANSWER}"
    elif tools.required:
        body = _calls(rules, shape.formats.calls, tools)
    elif has_answer:
        body = f"{_calls(rules, shape.formats.calls, tools)} | {lead} @{ANSWER}"
    else:
        body = _text_or_calls(rules, shape, tools, lead)
    thought = ""
    if may_think:
        opener = thinking.opener if shape.stage == "before" else ""
        thought = rules.through(rules.free(thinking.closer), thinking.closer, opener)
        if thinking.pad and (has_answer or (tools and tools.required)):
            thought += f" {rules.add(literal(thinking.pad) + '{1,2}', 'T')}?"
        thought = f"({thought})?" if opener else thought
    return "\n".join([f"start: {thought} ({body})", *rules.lines])


def _text_or_calls(rules: _Rules, shape: AnswerShape, tools: ToolUse, lead: str) -> str:
    form, thinking = shape.formats.calls, shape.formats.thinking
    if form is formats.CHANNELS:
        text, calls = rules.free(formats.END), _calls(rules, form, tools)
        aside = rules.through(
            text, thinking.closer, f"{formats.CHANNEL}commentary{formats.MESSAGE}"
        )
        return f"({aside})? ({calls} | {lead} {text})" if lead else text
    not_first = [literal(thinking.opener)] if shape.stage == "before" else []
    if form.is_bare:
        text = rules.free(form.opener, [*not_first, r'/(\[\s*)?\{\s*"(name|type|id)"/'])
        tag = rules.spell(form.opener)
        return f"{text} | ({tag})? {_calls(rules, form, tools)}"
    text = rules.free(form.opener, not_first)
    return f"{text} | {_calls(rules, form, tools, rules.through(text, form.opener))}"


def _calls(rules: _Rules, form: CallFormat, tools: ToolUse, opener: str | None = None) -> str:
    """One call or more. `opener` replaces the first one's."""
    options = []
    for name, schema in tools.schemas.items():
        if form.syntax is Syntax.OBJECT:
            name_text = json.dumps(name, ensure_ascii=False)[1:-1]
        elif not TOOL_NAME.fullmatch(name_text := name):
            raise ValueError(f"this model's format cannot spell the name {name[:100]!r}")
        bound = schema if name in tools.strict else _ANY_ARGUMENTS
        arguments = _ArgumentRules(rules, form, bound, is_lenient=not tools.required).write()
        heads = (form.head, *(() if tools.required else form.other_heads))
        options.append(f"{_either([rules.spell(head, name_text) for head in heads])} {arguments}")
    call = rules.add(f"{_either(options)} {rules.spell(form.tail + form.closer)}")
    if opener is None:
        opener = "" if form.is_bare else rules.spell(form.opener)
    if form.bracket:
        more = f'(", " {call})*' if tools.parallel else ""
        return f'{opener} {literal(form.bracket)} {call} {more} "]"'
    if form.gap is None or not tools.parallel:
        return f"{opener} {call}"
    # Some models write the gap after their last call too, and must not be held to another.
    last_gap = f"{literal(form.gap)}?" if form.gap else ""
    return f"{opener} {call} ({rules.spell(form.gap + form.opener)} {call})* {last_gap}"
