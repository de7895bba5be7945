"""Calls in Python's syntax, with Python's own parser as the reference."""

import random

import jsonschema
import pytest

from support.arguments import random_text, random_value
from support.speakers import calls_of, tool, turn, written
from warmfleet.chat.formats import Formats
from warmfleet.chat.python_arguments import write_calls

TOOLS = [tool("f", type="object"), tool("g", type="object")]
LLAMA_4_JSON = "{# <|python_start|> <|header_start|> ipython #}{{ tools | length }}{{ messages }}"


def read(speaker, text, template="llama 4", **settings):
    return speaker.read(speaker.prepare(template, tools=TOOLS), text, **settings)


def test_what_python_prints_and_what_we_write_are_read_back(speaker):
    rng = random.Random(0)
    prepared = speaker.prepare("llama 4", tools=TOOLS)
    form = Formats.of("<|header_start|>").calls
    for _ in range(60):
        arguments = {key: random_value(rng) for key in "abc"[: rng.randrange(4)]}
        printed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        ours = write_calls([{"function": {"name": "f", "arguments": arguments}}], form)
        for text in (f"[f({printed})]", ours):
            assert calls_of(speaker.read(prepared, text)) == [("f", arguments)], text


@pytest.mark.parametrize(
    ("said", "arguments"),
    [
        ("[ f( a = (1, 2,), b={'c': [],}, ), ]", {"a": [1, 2], "b": {"c": []}}),
        ('[f(a="""x "y"\nz""")]', {"a": 'x "y"\nz'}),
        (r"[f(a='\d+')]", {"a": r"\d+"}),
        ("<|python_start|>[f(a=true)]", {"a": True}),
        ("<|python_start|>[f(a=1)]<|python_end|>", {"a": 1}),
        (r"""[f(a='\/', b="\/")]""", {"a": r"\/", "b": "/"}),
        ("[f(a=1)", {"a": 1}),
        ('{"name": "f", "parameters": {"a": 1}}', {"a": 1}),
    ],
)
@pytest.mark.parametrize("template", ["llama 4", LLAMA_4_JSON], ids=["python", "json"])
def test_llama_4_may_spell_a_call_in_other_ways(speaker, template, said, arguments):
    output = read(speaker, said, template)
    assert (output.content, calls_of(output)) == ("", [("f", arguments)])


@pytest.mark.parametrize(
    "said",
    [
        "[1, 2]",
        "[see f(a=1)]",
        "[other(a=1)]",
        "[f(1)]",
        "[f(a=b)]",
        "[f(a=1+1)]",
        "[f(a=open('x'))]",
        "[f(a={1: 2})]",
        "[f(a='it's')]",
        "[f(a='print('))')]",
        r"[f(a='\xZ')]",
        r"[f(a='\ud800')]",
        pytest.param("[f(a=" + "[" * 2000 + "]" * 2000 + ")]", id="deep"),
    ],
)
def test_what_is_no_call_with_literals_stays_text(speaker, said):
    output = read(speaker, said)
    assert (output.content, calls_of(output)) == (said, [])


def test_an_enforced_call_may_have_pythons_scalars_and_still_fits_its_schema(speaker):
    properties = {"a": {"type": "string", "maxLength": 2}, "b": {"type": "boolean"}}
    prepared = speaker.prepare("llama 4", tools=[tool("f", True, properties=properties)])
    assert speaker.accepts(prepared, "[f(a='xy', b=True)]")
    assert not speaker.accepts(prepared, "[f(a='xyz')]")
    assert not speaker.accepts(prepared, "[ f(a=1)]")
    assert speaker.accepts(prepared, "[1] is a list")


def enforce(speaker, template, **properties):
    tools = [tool("f", True, properties=properties, required=list(properties))]
    return speaker.prepare(template, tools=tools, tool_choice="required")


def lfm2_call(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("said", "schema", "value"),
    [
        ("'one\ntwo'", {"type": "string"}, "one\ntwo"),
        ("'it's 'late' now'", {"type": "string"}, "it's 'late' now"),
        ("''a''", {"type": "string", "maxLength": 3}, "'a'"),
        (r"'\d\\\n\')'", {"type": "string"}, "\\d\\\n')"),
        (r"'\x41\u00e9\U0001f600\ud83d\ude00'", {"type": "string", "maxLength": 4}, "Aé😀😀"),
        ("'it's'", {"enum": ["it's", "it"]}, "it's"),
        ("'it's'", {"type": "string", "pattern": "^i.*s$"}, "it's"),
        (r'"a\\b"', {"type": "string", "pattern": r"^a\\b$"}, "a\\b"),
        ("""['a', "b'", {'c': None}, True]""", {}, ["a", "b'", {"c": None}, True]),
        ('{"c": [null, false]}', {"type": "object", "minProperties": 1}, {"c": [None, False]}),
        ("['a']", {"type": "array", "prefixItems": [{"type": "string"}, {}]}, ["a"]),
    ],
)
def test_lfm2_5_may_write_a_value_as_it_has_learned_to(speakers, said, schema, value):
    text = lfm2_call(f"a={said}")
    for speaker in speakers:
        prepared = enforce(speaker, "lfm2.5", a=schema)
        assert speaker.accepts(prepared, text)
        assert calls_of(speaker.read(prepared, text)) == [("f", {"a": value})]
        assert calls_of(read(speaker, text, "lfm2.5")) == [("f", {"a": value})]


def test_what_may_be_two_arguments_that_lack_a_quote_is_a_call_only_if_enforced(speaker):
    text = lfm2_call("a='x, b='y'")
    prepared = enforce(speaker, "lfm2.5", a={"type": "string"})
    assert speaker.accepts(prepared, text)
    assert calls_of(speaker.read(prepared, text)) == [("f", {"a": "x, b='y"})]
    assert calls_of(read(speaker, text, "lfm2.5")) == []


_STATED = {"properties": {"b": {"type": "integer"}}, "additionalProperties": True}


@pytest.mark.parametrize(
    ("said", "schema"),
    [
        ("'a'b'", {"type": "string", "maxLength": 2}),
        (r"'\n'", {"type": "string", "minLength": 2}),
        (r"'\d'", {"type": "string", "maxLength": 1}),
        (r"'\n'", {"type": "string", "pattern": "^..$"}),
        (r"'\ud800'", {"type": "string"}),
        (r"'\U00110000'", {"type": "string"}),
        ("'a', b='c'", {"type": "string"}),
        ("'" * 3, {"type": "string"}),
        ("['it's']", {"type": "array"}),
        ("['a', 1]", {"type": "array", "items": {"type": "string"}}),
        ("[True]", {"type": "array", "minItems": 2}),
        ("{'b': 'c'}", _STATED),
        (r"{'b': 1, '\x62': 'c'}", _STATED),
        ("{}", {"type": "object", "minProperties": 1}),
        ("[3]", {"items": {"allOf": [{"type": "integer", "minimum": 5}, {"minimum": 1}]}}),
    ],
)
def test_pythons_spelling_is_no_way_round_a_schema(speaker, said, schema):
    assert not speaker.accepts(enforce(speaker, "lfm2.5", a=schema), lfm2_call(f"a={said}"))


@pytest.mark.parametrize("template", ["lfm2", "lfm2.5", "lfm2.5 vl"])
def test_a_string_that_the_grammar_allows_is_read_as_one_that_fits(speaker, template):
    schema = {"type": "string", "minLength": 2, "maxLength": 4}
    prepared = enforce(speaker, template, a=schema)
    rng = random.Random(template)
    num_allowed = 0
    for _ in range(100):
        quote = rng.choice("'\"")
        text = lfm2_call(f"a={quote}{random_text(rng)}{quote}")
        if speaker.accepts(prepared, text):
            [(_, arguments)] = calls_of(speaker.read(prepared, text))
            jsonschema.validate(arguments["a"], schema)
            num_allowed += 1
    assert num_allowed > 10


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ('it\'s\n"late"', "'it's\n\"late\"'"),
        ("C:\\new", r"'C:\\new'"),
        ("g('a', 'b')", r"'g('a\', 'b\')'"),
        ("'", r"'\''"),
        (["it's\\"], r"""["it's\\"]"""),
    ],
)
def test_an_earlier_call_is_escaped_only_where_the_template_would_garble_it(speaker, value, shown):
    text = written(speaker, "lfm2.5", turn([("f", {"a": value})]), TOOLS)
    assert text == lfm2_call(f"a={shown}")
