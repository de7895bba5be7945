"""A tool that is not strict can always be called. A strict one is enforced, or refused by name."""

import datetime
import ipaddress
import re
import uuid

import pytest

from support.speakers import calls_of, tool, turn, written
from warmfleet import InvalidRequestError, StructuredOutputsParams
from warmfleet.chat.loose_schemas import FORMAT_PATTERNS, is_plain_pattern
from warmfleet.chat.tools import may_be_enforced

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
ONE_OF_EACH_SYNTAX = ["tagged", "xml", "gemma"]
NAMED = {"type": "function", "function": {"name": "f"}}
# By the word that a refusal must hold: a schema, and a value that fits it.
UNENFORCEABLE = {
    "uniqueItems": ({"type": "array", "items": COUNT, "uniqueItems": True}, [1, 2]),
    "format": (TEXT | {"format": "path"}, "/tmp"),
    "oneOf": ({"oneOf": [TEXT | {"pattern": "a"}, TEXT | {"pattern": "b"}]}, "a"),
    "not": (TEXT | {"not": {"const": "x"}}, "a"),
    "contains": ({"type": "array", "contains": COUNT}, [1]),
    "propertyNames": ({"type": "object", "propertyNames": {"maxLength": 3}}, {"k": 1}),
    "dependentRequired": ({"type": "object", "dependentRequired": {"k": ["l"]}}, {}),
    "then": ({"properties": {"k": COUNT}, "if": {}, "then": {"required": ["l"]}}, {"l": 1}),
    "pattern": (TEXT | {"pattern": "^(?!x)"}, "a"),
    "patternPropert": ({"type": "object", "patternProperties": {"k": {}, "kl": {}}}, {"k": 1}),
    "multipleOf": ({"type": "number", "multipleOf": 1e-12}, 1),
    "type": ({"type": "str"}, "a"),
    "does not exist": ({"$ref": "#/$defs/gone"}, "a"),
    "Unsatisfiable": (COUNT | {"minimum": 5, "maximum": 1}, 3),
}

each_syntax = pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)


def with_argument(schema, strict=False):
    return tool("f", strict, properties={"a": schema, "b": COUNT}, required=["a", "b"])


def accepts(speaker, name, prepared, arguments, called="f"):
    text = written(speaker, name, turn([(called, arguments)], reasoning="Hm."), [tool("f")])
    if not speaker.accepts(prepared, text):
        return False
    assert calls_of(speaker.read(prepared, text)) == [(called, arguments)]
    return True


@each_syntax
@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_what_cannot_be_enforced_is_left_loose_and_the_rest_still_binds(speaker, name, keyword):
    schema, value = UNENFORCEABLE[keyword]
    prepared = speaker.prepare(name, tools=[with_argument(schema)], tool_choice="required")
    assert accepts(speaker, name, prepared, {"a": value, "b": 1})
    assert not accepts(speaker, name, prepared, {"a": value, "b": "one"})
    assert not accepts(speaker, name, prepared, {"a": value})


@each_syntax
@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_a_strict_tool_is_refused_by_the_keyword(speaker, name, keyword):
    tools = [with_argument(UNENFORCEABLE[keyword][0], strict=True)]
    for choice in ("auto", "required"):
        with pytest.raises(InvalidRequestError, match=f"tools: cannot be enforced.*{keyword}"):
            speaker.prepare(name, tools=tools, tool_choice=choice)


@each_syntax
def test_loosening_one_keyword_keeps_the_others_and_the_strict_tools(speaker, name):
    code = TEXT | {"pattern": "^[0-9]+$"}
    loose = tool("f", properties={"a": code, "b": TEXT | {"pattern": "(?=x)", "format": "path"}})
    tools = [loose, tool("g", True, properties={"a": COUNT | {"maximum": 3}})]
    prepared = speaker.prepare(name, tools=tools, tool_choice="required")
    assert accepts(speaker, name, prepared, {"a": "12", "b": "x"})
    assert not accepts(speaker, name, prepared, {"a": "twelve"})
    assert not accepts(speaker, name, prepared, {"a": 4}, called="g")


@pytest.mark.parametrize("name", ["tagged", "xml", "gemma"])
@pytest.mark.parametrize(
    "schema",
    [
        TEXT | {"enum": [str(number) for number in range(2000)]},
        TEXT | {"description": "long " * 60_000},
        {"properties": {"a>,": TEXT}, "type": ["string", "object"], "required": True},
    ],
    ids=["wide", "long", "malformed"],
)
def test_no_schema_keeps_a_named_tool_from_being_called(speaker, name, schema):
    prepared = speaker.prepare(name, tools=[with_argument(schema)], tool_choice=NAMED)
    assert accepts(speaker, name, prepared, {"a": "7", "b": 1})
    assert not speaker.accepts(prepared, "Text")


@pytest.mark.parametrize("name", ["tagged", "llama"])
def test_a_loose_tool_may_stand_beside_a_response_format(speaker, name):
    schema, value = UNENFORCEABLE["uniqueItems"]
    params = {"structured_outputs": StructuredOutputsParams(json={"const": {"a": 7}})}
    prepared = speaker.prepare(
        name, params=params, tools=[with_argument(schema)], split_reasoning=True
    )
    assert accepts(speaker, name, prepared, {"a": value, "b": 1})
    assert speaker.accepts(prepared, '{"a":7}')


@pytest.mark.parametrize("name", ["xml", "gemma"])
def test_a_format_binds_a_string_that_is_not_json(speaker, name):
    formats = {key: TEXT | {"format": key} for key in FORMAT_PATTERNS}
    prepared = speaker.prepare(name, tools=[tool("f", True, properties=formats)])
    for key, value in {
        "date-time": "2024-02-29T12:00:00Z",
        "duration": "P1DT2H",
        "email": "ada@example.org",
        "ipv4": str(ipaddress.IPv4Address(2**31 + 255)),
        "ipv6": str(ipaddress.IPv6Address(2**127 + 1)),
        "uri": "https://example.org/a?b=%20#c",
        "uuid": str(uuid.UUID(int=7)),
    }.items():
        assert accepts(speaker, name, prepared, {key: value})
        assert not accepts(speaker, name, prepared, {key: value + " or so"})


def test_the_pattern_for_dates_agrees_with_the_calendar():
    def exists(*date):
        try:
            return bool(datetime.date(*date))
        except ValueError:
            return False

    for year in (1900, 2000, 2023, 2024):
        for month in range(14):
            for day in range(33):
                found = re.fullmatch(FORMAT_PATTERNS["date"], f"{year}-{month:02}-{day:02}")
                assert bool(found) == exists(year, month, day)


def test_look_around_is_told_from_text_that_only_resembles_it():
    assert not any(map(is_plain_pattern, ["(?=a)", "(?<!a)b", r"\bword", r"(a)\1"]))
    assert all(map(is_plain_pattern, [r"\(?=", r"[\b(?=]", r"\\b", "(?:a)(?<name>b)"]))


def test_a_strict_tool_is_enforced_without_a_tool_choice(speaker):
    prepared = speaker.prepare("tagged", tools=[with_argument(COUNT, True)], tool_choice=None)
    assert may_be_enforced(prepared.request.prompt)
    assert accepts(speaker, "tagged", prepared, {"a": 1, "b": 2})
    assert not accepts(speaker, "tagged", prepared, {"a": 1})
