"""Writes the grammar of one tool's arguments, in the syntax of a model's calls.

llguidance enforces a schema on JSON by itself. Raw strings, and Python's and Gemma's
values are not JSON, so their rules are written here.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from warmfleet.chat import formats, python_strings
from warmfleet.chat.call_arguments import write_json
from warmfleet.chat.formats import CallFormat, Syntax
from warmfleet.chat.grammar_rules import ANY_TEXT, GrammarRules, either, literal, regex
from warmfleet.chat.joined_schemas import INEXACT, constants
from warmfleet.chat.loose_schemas import FORMAT_PATTERNS, is_plain_pattern
from warmfleet.chat.schemas import alternatives, closed, types_of
from warmfleet.chat.tools import Schema

# As templates print JSON.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# llguidance can enforce these on a JSON object, and the rules here cannot.
_ONLY_FOR_JSON = ("patternProperties", "minProperties", "maxProperties")


@dataclass(frozen=True, slots=True)
class _Rest:
    """Says what may follow a value in an XML call."""

    after_opener: str  # the rule for further arguments, from their first key on; empty if none may
    may_end: bool


@dataclass(frozen=True, slots=True)
class _MemberStyle:
    """Says how the members of an object are written."""

    key_pattern: str | None  # of a key that the schema states; None if keys are Python's strings
    assign: str  # between a key and its value
    separator: str
    is_sorted: bool  # The keys are in the alphabet's order, and else in the schema's.


_GEMMA_MEMBERS = _MemberStyle(r'[^,:{}\[\]<"]+', assign=":", separator=",", is_sorted=True)
_KEYWORDS = _MemberStyle(formats.PYTHON_NAME.pattern, assign="=", separator=", ", is_sorted=False)
_DICT_MEMBERS = _MemberStyle(None, assign=": ", separator=", ", is_sorted=False)


class ArgumentRules:
    """Writes the rules for one schema. Raises `ValueError` for what it cannot enforce."""

    def __init__(self, rules: GrammarRules, form: CallFormat, schema: Schema) -> None:
        self._rules = rules
        self._form = form
        self._root = closed(schema)
        # Each value's rule, by the id of its schema. Holding the schema keeps that id its own.
        self._values: dict[int, tuple[str, object]] = {}
        self._strings: dict[tuple[str, str], str] = {}  # by the arguments of `_escaped_string`
        self._pending: list[tuple[str, object]] = []  # rules that are named, but not written

    def write(self) -> str:
        """Returns the symbols for the arguments, and for the text that ends their call."""
        form = self._form
        call_end = self._rules.spell(form.after_arguments)
        if form.syntax in (Syntax.OBJECT, Syntax.JSON):
            return f"{self._json(self._root)} {call_end}"
        wholes = self._exact_alternatives(self._root)
        if form.syntax is Syntax.XML:
            symbols = either([self._tagged(each) for each in wholes])
        else:
            arguments = self._keywords if form.syntax is Syntax.PYTHON else self._quoted
            symbols = f"{either([arguments(each) for each in wholes])} {call_end}"
        write_value = self._quoted_value if form.syntax is Syntax.QUOTED else self._literal
        while self._pending:
            name, schema = self._pending.pop()
            self._rules.define(name, write_value(schema))
        return symbols

    def _exact_alternatives(self, schema: object) -> list[Schema]:
        """Returns a schema's `alternatives`, unless one allows more than the schema does."""
        options = list(alternatives(schema, self._root))
        if keyword := next((each[INEXACT] for each in options if INEXACT in each), None):
            raise ValueError(f"this model's format cannot enforce {keyword} in two joined schemas")
        return options

    def _json(self, schema: Schema) -> str:
        """Returns a rule that leaves a JSON value to llguidance."""
        own = {key: value for key, value in schema.items() if key != "$schema"}
        source = json.dumps(own | {"x-guidance": _JSON_STYLE})
        # A part of the schema is compiled by itself, so its references need the whole beside it.
        if schema is not self._root and '"$ref": "#' in source:
            source = json.dumps(own | {"x-guidance": _JSON_STYLE, "$defs": {"root": self._root}})
            source = source.replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._rules.add(f"%json {source}")

    def _tagged(self, schema: Schema) -> str:
        """Returns the rule for an XML call's arguments, in the schema's order, and for its end.

        Each argument's rule goes on to all that may follow it, so they are written last to first.
        """
        rules = self._rules
        stated = _stated(schema)
        rest = _Rest(after_opener="", may_end=True)
        more = schema.get("additionalProperties", True)
        if more is not False:
            # Keys that the schema does not state come last, any number of them.
            rest = _Rest(after_opener=rules.new_name(), may_end=True)
            other_key = rules.add(_other_key(schema, r'/[^\s<>"]+/'), "T")
            rules.define(rest.after_opener, f"{other_key} {self._argument('', more, rest)}")
        required = set(schema.get("required", ()))
        for key in reversed(list(stated)):
            _check_key(key, formats.KEY.pattern)
            if stated[key] is False and key not in required:
                continue
            own = self._argument(key, stated[key], rest)
            if key in required:
                rest = _Rest(rules.add(own), may_end=False)
            else:
                options = [own, rest.after_opener] if rest.after_opener else [own]
                rest = _Rest(rules.add(either(options)), rest.may_end)
        return self._following(rest)

    def _following(self, rest: _Rest) -> str:
        """Returns the rule for `rest`, at a place where a tag is due."""
        rules = self._rules
        tags = self._form.tags
        assert tags
        options = [rules.spell(self._form.after_arguments)] if rest.may_end else []
        if rest.after_opener:
            options.append(f"{rules.spell(tags.opener)} {rest.after_opener}")
        return rules.add(either(options))

    def _argument(self, key: str, schema: object, rest: _Rest) -> str:
        """Returns the symbols for an argument from its key on, and for the `rest` of the call."""
        rules = self._rules
        tags = self._form.tags
        assert tags
        closer = self._form.value_endings().closed
        following = f"{rules.spell(tags.gap)} {self._following(rest)}"
        # The reader takes a value for a literal only where it cannot be a raw string.
        types = types_of(key, self._root) if tags.prints_python else set()
        if types and "string" not in types:
            head = rules.spell(formats.NAME + tags.key_closer + tags.value_opener + tags.pad, key)
            return f"{head} {self._value(schema)} {rules.spell(closer)} {following}"

        # Each option is a value with all that follows it. Some formats open strings differently.
        texts: list[str] = []
        others: list[str] = []
        for each in self._exact_alternatives(schema):
            kind = _type_of(each)
            values = constants(each) or _ALL_VALUES.get(str(kind))
            if values is not None:
                for value in values:
                    spelled = [rules.spell(formats.NAME + closer, s) for s in _spellings(value)]
                    options = texts if isinstance(value, str) else others
                    options.append(f"{either(spelled)} {following}")
                continue
            if kind in ("string", None):
                texts.append(self._raw_string(each, rest, following))
                # A raw string covers a value of any type, unless the format marks the others.
                if kind == "string" or not tags.json_opener:
                    continue
                each = {**each, "type": [name for name in _TYPES if name != "string"]}
            others.append(f"{self._json({'type': kind, **each})} {rules.spell(closer)} {following}")

        by_opener = {tags.value_opener: texts + others}
        if tags.json_opener:
            by_opener = {tags.value_opener: texts, tags.json_opener: others}
        arguments = []
        for opener, options in by_opener.items():
            if options:
                head = rules.spell(formats.NAME + tags.key_closer + opener + tags.pad, key)
                arguments.append(f"{head} {either(options)}")
        return either(arguments)

    def _raw_string(self, schema: Schema, rest: _Rest, following: str) -> str:
        """Returns the symbols for a string in an XML call, whose closing tag may be left out."""
        rules = self._rules
        endings = self._form.value_endings()
        barred = [endings.closed.strip(), endings.next_argument, endings.call_end]
        text = rules.free(barred, pattern=_string_pattern(schema))
        options = [f"{rules.through(text, endings.closed)} {following}"]
        if rest.after_opener:
            options.append(f"{rules.through(text, endings.next_argument)} {rest.after_opener}")
        if rest.may_end:
            options.append(rules.through(text, endings.call_end))
        return either(options)

    def _keywords(self, schema: Schema) -> str:
        """Returns the symbols for the arguments of a Python call."""

        def value(schema: object) -> str:
            return self._rules.add(self._literal(schema, self._form.raw_quote))

        return self._members(schema, _KEYWORDS, value)

    def _literal(self, schema: object, raw_quote: str = "") -> str:
        """Returns the symbols for a value in Python's spelling, or in JSON's."""
        options = list(alternatives(schema, self._root))
        if any(INEXACT in each for each in options):  # Only llguidance can join such parts.
            assert isinstance(schema, Mapping)
            return self._json(schema)
        return either([self._typed_literal(each, raw_quote) for each in options])

    def _typed_literal(self, schema: Schema, raw_quote: str) -> str:
        """Does as `_literal`, for one of the `alternatives`."""
        kind = _type_of(schema)
        values = constants(schema) or _ALL_VALUES.get(str(kind))
        if values is not None:
            return either([_python_constant(value, raw_quote) for value in values])
        match kind:
            case "string":
                return self._python_string(schema, raw_quote)
            case "integer" | "number":
                return self._number(kind, schema)
            case "array":
                return self._array(schema, separator=", ")
            case "object" if schema.keys() & _ONLY_FOR_JSON:
                return self._json({"type": kind, **schema})
            case "object":
                return f'"{{" {self._members(schema, _DICT_MEMBERS, self._value)} "}}"'
            case None:
                typed = [self._typed_literal({**schema, "type": t}, raw_quote) for t in _TYPES]
                return self._rules.add(either(typed))
        raise ValueError("a schema has an unknown type")

    def _python_string(self, schema: Schema, raw_quote: str = "") -> str:
        """Returns the symbols for a string in either kind of Python's quotes."""
        if "pattern" not in schema and "format" not in schema:
            return self._escaped_string(_lengths(schema), raw_quote)
        # A pattern knows nothing of escapes. Only in JSON can llguidance see through them.
        options = [self._json({"type": "string", **schema})]
        for quote in python_strings.QUOTES:
            is_raw = quote == raw_quote
            text = f"{python_strings.plain_text(quote, is_raw)} & {_string_pattern(schema)}"
            options.append(self._rules.add(python_strings.in_quotes(text, quote, is_raw), "T"))
        return either(options)

    def _escaped_string(self, lengths: str, raw_quote: str) -> str:
        """Returns the terminal for a string that may have escapes. It is long, so it is reused."""
        if (lengths, raw_quote) not in self._strings:
            options = []
            for quote in python_strings.QUOTES:
                is_raw = quote == raw_quote
                text = python_strings.escaped_text(quote, is_raw, lengths)
                options.append(python_strings.in_quotes(text, quote, is_raw))
            self._strings[lengths, raw_quote] = self._rules.add(either(options), "T")
        return self._strings[lengths, raw_quote]

    def _number(self, kind: object, schema: Schema) -> str:
        """Returns the rule for a number, which every syntax spells as JSON does."""
        return self._json({"type": kind, **{key: schema[key] for key in _BOUNDS if key in schema}})

    def _value(self, schema: object) -> str:
        """Names a rule that is written later, so that a schema may refer to itself."""
        if id(schema) not in self._values:
            name = self._rules.new_name()
            self._values[id(schema)] = name, schema
            self._pending.append((name, schema))
        return self._values[id(schema)][0]

    def _quoted_value(self, schema: object) -> str:
        """Returns the symbols for a value in Gemma's style."""
        return either([self._quoted(each) for each in self._exact_alternatives(schema)])

    def _quoted(self, schema: Schema) -> str:
        """Does as `_quoted_value`, for one of the `alternatives`."""
        rules = self._rules
        quote = self._form.quote
        values = constants(schema)
        if values is not None:
            return rules.add(either([self._constant(value) for value in values]))
        match _type_of(schema):
            case "string":
                text = rules.free([quote], pattern=_string_pattern(schema))
                return rules.through(text, quote, quote)
            case "integer" | "number" as kind:
                return self._number(kind, schema)
            case "boolean":
                return '("true" | "false")'
            case "null":
                return self._constant(None)
            case "array":
                return self._array(schema, separator=",")
            case "object":
                return f'"{{" {self._members(schema, _GEMMA_MEMBERS, self._value)} "}}"'
            case None:
                return rules.add(either([self._quoted({**schema, "type": t}) for t in _TYPES]))
        raise ValueError("a schema has an unknown type")

    def _constant(self, value: Any) -> str:
        """Returns the symbols for one fixed value in Gemma's style."""
        if isinstance(value, str):
            quote = self._rules.spell(self._form.quote)
            return f"{quote} {literal(value) if value else ''} {quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            keys = sorted(value, key=str.lower)
            members = (f"{_stated_key(k, _GEMMA_MEMBERS)} {self._constant(value[k])}" for k in keys)
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return '("null" | "None")' if value is None else literal(json.dumps(value))

    def _array(self, schema: Schema, separator: str) -> str:
        """Returns the symbols for a list: its `prefixItems`, then its `items`."""
        fixed = schema.get("prefixItems", [])
        more = schema.get("items", True)
        if isinstance(more, list):  # a tuple, as drafts before 2020 write it
            fixed = more
            more = schema.get("additionalItems", True)
        low = schema.get("minItems", 0)
        high = schema.get("maxItems")
        if not (isinstance(fixed, list) and type(low) is int and type(high) in (int, type(None))):
            raise ValueError("prefixItems must be a list, and minItems and maxItems integers")
        if more is False:
            high = len(fixed) if high is None else min(high, len(fixed))
        if high == 0:
            return '"[" "]"'
        first = [self._value(each) for each in fixed[:high] or [more]]
        comma = literal(separator)
        items = ""
        if high is None or high > len(first):
            fewest = max(low - len(first), 0)
            most = "" if high is None else high - len(first)
            items = f"({comma} {self._value(more)}){{{fewest},{most}}}"
        # From the last of `first` back: the list may end before any item that it need not have.
        for index in reversed(range(len(first))):
            rule = self._rules.add(f"{comma if index else ''} {first[index]} {items}")
            items = rule if index < low else f"{rule}?"
        return f'"[" {items} "]"'

    def _members(self, schema: Schema, style: _MemberStyle, value: Callable[[object], str]) -> str:
        """Returns the symbols for an object's members: stated keys, then any others."""
        members = self._stated_members(schema, style, value)
        may_be_empty = "" if schema.get("required") else "?"
        more = schema.get("additionalProperties", True)
        if more is not False:
            other = self._rules.add(f"{self._unstated_key(schema, style)} {value(more)}")
            first = [members] if members else []
            if may_be_empty:  # With no key required, one that is not stated may come first.
                first.append(other)
            members = f"{either(first)} ({literal(style.separator)} {other})*"
        return f"({members}){may_be_empty}" if members else '""'

    def _unstated_key(self, schema: Schema, style: _MemberStyle) -> str:
        """Returns the symbols for a key that the schema does not state, up to its value."""
        assign = literal(style.assign)
        if style.key_pattern is not None:
            return self._rules.add(f"{_other_key(schema, '/[A-Za-z0-9_.-]+/')} {assign}", "T")
        if not _stated(schema):
            return f"{self._python_string({})} {assign}"
        keys = []
        for quote in python_strings.QUOTES:  # With an escape it could be a stated key after all.
            text = _other_key(schema, python_strings.plain_text(quote, is_raw=False))
            keys.append(self._rules.add(python_strings.in_quotes(text, quote, is_raw=False), "T"))
        return f"{either(keys)} {assign}"

    def _stated_members(
        self, schema: Schema, style: _MemberStyle, value: Callable[[object], str]
    ) -> str:
        """Returns the rule for one stated key or more, in the style's order."""
        stated = _stated(schema)
        required = set(schema.get("required", ()))
        keys = sorted(stated, key=str.lower) if style.is_sorted else list(stated)
        separator = literal(style.separator)
        # The rules for the members from one key on: as the first of the object, and after a comma.
        # Each builds on those of the next key, so they are written last to first.
        first = ""
        later = ""
        for key in reversed(keys):
            spelled_key = _stated_key(key, style)
            if stated[key] is False and key not in required:
                continue
            own = self._rules.add(f"{spelled_key} {value(stated[key])}")
            if key in required:
                first = f"{own} {later}"
                later = f"{separator} {own} {later}"
            else:
                first = f"{own} {later} | {first}" if first else own
                later = f"({separator} {own})? {later}"
            first = self._rules.add(first)
            later = self._rules.add(later)
        return first


def _type_of(schema: Schema) -> object:
    """Returns a schema's type, also where only its keywords show that it is no scalar."""
    if "type" in schema:
        return schema["type"]
    if "properties" in schema:
        return "object"
    return "array" if "items" in schema else None


def _spellings(value: object) -> list[str]:
    """Returns the ways to write a constant in an XML call. Some templates print as Python does."""
    if isinstance(value, str):
        return [value]
    as_json = json.dumps(value, ensure_ascii=False)
    return [as_json, str(value)] if value is None or isinstance(value, bool) else [as_json]


def _python_constant(value: Any, raw_quote: str = "") -> str:
    """Returns the symbols for one fixed value of a Python call."""
    if isinstance(value, list):
        return '"[" ' + ' ", " '.join(map(_python_constant, value)) + ' "]"'
    if isinstance(value, dict):
        members = (f'{_python_constant(key)} ": " {_python_constant(value[key])}' for key in value)
        return '"{" ' + ' ", " '.join(members) + ' "}"'
    spellings = {repr(value), write_json(value)}
    if raw_quote and isinstance(value, str):
        text = python_strings.escape_for_raw_quotes(value, raw_quote)
        spellings.add(raw_quote + text + raw_quote)
    return either([literal(each) for each in sorted(spellings)])


def _lengths(schema: Schema) -> str:
    """Returns a string's least and greatest length as a regex counts them, if it has either."""
    low = schema.get("minLength", 0)
    high = schema.get("maxLength", "")
    if not (type(low) is int and (high == "" or type(high) is int)):
        raise ValueError("minLength and maxLength must be integers")
    return f"{{{low},{high}}}" if low or high != "" else ""


def _string_pattern(schema: Schema) -> str:
    """Returns the terminal for a raw string of a schema's length, pattern and format."""
    lengths = _lengths(schema)
    parts = [f"/(?s:.{lengths})/" if lengths else ANY_TEXT]
    pattern = schema.get("pattern")
    if isinstance(pattern, str):
        parts.append(regex(_as_full_match(pattern)))
    name = schema.get("format")
    if name is not None:
        if str(name) not in FORMAT_PATTERNS:
            raise ValueError(f"unknown format: {str(name)[:100]}")
        parts.append(regex(FORMAT_PATTERNS[name]))
    return " & ".join(parts)


def _as_full_match(pattern: str) -> str:
    """Rewrites a schema's pattern, which may match anywhere, as one that matches a whole string."""
    if not is_plain_pattern(pattern):
        raise ValueError(f"the pattern {pattern[:100]!r} looks around, or refers back")
    has_end_anchor = pattern.endswith("$") and not pattern.endswith("\\$")
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if has_end_anchor else "(?s:.*)"
    core = pattern.removeprefix("^")
    if has_end_anchor:
        core = core.removesuffix("$")
    return f"{before}(?:{core}){after}"


def _stated(schema: Schema) -> Schema:
    """Returns the schema of each key that an object's schema names."""
    for keyword in _ONLY_FOR_JSON:
        if keyword in schema:
            raise ValueError(f"this model's format has no way to enforce {keyword}")
    stated = schema.get("properties", {})
    required = schema.get("required", [])
    more = schema.get("additionalProperties", True)
    if not isinstance(stated, Mapping):
        raise ValueError("properties must be an object")
    if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise ValueError("required must be a list of strings")
    return {**stated, **{key: more for key in required if key not in stated}}


def _stated_key(key: str, style: _MemberStyle) -> str:
    """Returns the symbols for a key that the schema states, up to its value."""
    if style.key_pattern is None:
        return f"{_python_constant(key)} {literal(style.assign)}"
    _check_key(key, style.key_pattern)
    return literal(key + style.assign)


def _other_key(schema: Schema, pattern: str) -> str:
    """Returns the terminal for a key that matches `pattern` and that the schema does not state."""
    stated = [literal(key) for key in _stated(schema)]
    return f"({pattern} & ~{either(stated)})" if stated else pattern


def _check_key(key: str, pattern: str) -> None:
    """Raises `ValueError` unless a key matches `pattern` and has no whitespace around it."""
    if not key or key != key.strip() or not re.fullmatch(pattern, key):
        raise ValueError(f"this model's format cannot spell the key {key[:100]!r}")
