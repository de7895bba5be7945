"""Calls in Python's syntax, with Python's own parser as the reference."""

import random

import pytest

from support.speakers import calls_of, tool
from warmfleet.chat.formats import Formats
from warmfleet.chat.python_arguments import write_calls

TOOLS = [tool("f", type="object"), tool("g", type="object")]
LLAMA_4_JSON = "{# <|python_start|> <|header_start|> ipython #}{{ tools | length }}{{ messages }}"


def read(speaker, text, template="llama 4", **settings):
    return speaker.read(speaker.prepare(template, tools=TOOLS), text, **settings)


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices("ab '\"\\\n\t\x01)]é\u200b😀\U000e0001", k=rng.randrange(6)))

    kinds = [text, text, lambda: rng.choice([None, True, False, -3, 2.5e-8, 10**20])]
    if depth < 3:
        size = range(rng.randrange(3))
        kinds.append(lambda: [random_value(rng, depth + 1) for _ in size])
        kinds.append(lambda: {text(): random_value(rng, depth + 1) for _ in size})
    return rng.choice(kinds)()


def test_what_python_prints_and_what_we_write_are_read_back(speaker):
    rng = random.Random(0)
    prepared = speaker.prepare("llama 4", tools=TOOLS)
    form = Formats.of("<|header_start|>").calls
    for _ in range(60):
        arguments = {key: random_value(rng) for key in "abc"[: rng.randrange(4)]}
        printed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        written = write_calls([{"function": {"name": "f", "arguments": arguments}}], form)
        for text in (f"[f({printed})]", written):
            assert calls_of(speaker.read(prepared, text)) == [("f", arguments)], text


@pytest.mark.parametrize(
    ("said", "arguments"),
    [
        ("[ f( a = (1, 2,), b={'c': [],}, ), ]", {"a": [1, 2], "b": {"c": []}}),
        ('[f(a="""x "y"\nz""")]', {"a": 'x "y"\nz'}),
        (r"[f(a='\d+')]", {"a": r"\d+"}),
        ("<|python_start|>[f(a=true)]", {"a": True}),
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
