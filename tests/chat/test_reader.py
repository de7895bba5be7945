"""What models write when nothing binds them."""

import json
import sys

import pytest

from warmfleet.api.results import CompletionOutput
from warmfleet.chat.cursor import Ending
from warmfleet.chat.formats import AnswerShape, Formats
from warmfleet.chat.reader import AnswerReader
from warmfleet.chat.tools import ToolUse

WEATHER = '{"name": "weather", "arguments": {"city": "Zürich"}}'
ZURICH = ("weather", {"city": "Zürich"})
CLOCK = '{"name": "clock", "parameters": {}}'
KINDS = {"s": {"type": "string"}, "n": {"type": "number"}, "o": {"type": ["string", "null"]}}
TOOLS = ToolUse({"weather": {"properties": KINDS}, "clock": {}})


def new_reader(clue=""):
    return AnswerReader(AnswerShape(Formats.of(clue), "before", True, TOOLS))


def read(pieces, clue="", ending=Ending.NATURAL):
    reader = new_reader(clue)
    for piece in pieces:
        reader.feed(piece)
    reader.finish(ending)
    return CompletionOutput(0, "", [], parsed=reader.take())


def count_steps(pieces, clue=""):
    """The calls of functions that reading takes."""
    read(pieces[:3], clue)  # so that no pattern is compiled while counting
    steps = []
    sys.setprofile(lambda *event: steps.append(None))
    try:
        read(pieces, clue)
    finally:
        sys.setprofile(None)
    return len(steps)


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def xml(**values):
    listed = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return tagged(f"<function=weather>\n{listed}</function>")


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (tagged(WEATHER), "", [ZURICH]),
        (f"I will look.\n\n{tagged(WEATHER)}\n", "I will look.", [ZURICH]),
        (f"{tagged(WEATHER)}\nDone.", "\nDone.", [ZURICH]),
        (f"{tagged(WEATHER)}\n{tagged(CLOCK)}", "", [ZURICH, ("clock", {})]),
        (f"<tool_call>\n{WEATHER}\n", "", [ZURICH]),
        (tagged(WEATHER[:-1]), "", [ZURICH]),
        (
            tagged('{"name": "weather", "arguments": {"city": "</tool_call>\n<tool_call>"}}'),
            "",
            [("weather", {"city": "</tool_call>\n<tool_call>"})],
        ),
        (tagged('{"name": "clock", "arguments": "{\\"a\\": 1}"}'), "", [("clock", {"a": 1})]),
        (tagged('{"arguments": {"a": 1}, "name": "clock"}'), "", [("clock", {"a": 1})]),
        ("<tool_call>" * 99 + tagged(WEATHER), "<tool_call>" * 99, [ZURICH]),
        (WEATHER.replace("arguments", "parameters"), "", [ZURICH]),
        (f"<|python_tag|>{WEATHER}; {CLOCK}", "", [ZURICH, ("clock", {})]),
        ('\n{"type": "function", "name": "clock", "parameters": {}}', "", [("clock", {})]),
        (f"[ {WEATHER}, {CLOCK} ]", "", [ZURICH, ("clock", {})]),
        (f"<think>Maybe {tagged(CLOCK)}</think>No.", "No.", []),
        (xml(s=7, n=7, o=7), "", [("weather", {"s": "7", "n": 7, "o": "7"})]),
        (xml(s="\na\n", n="x", o=None), "", [("weather", {"s": "\na\n", "n": "x", "o": None})]),
        (xml(a=True, b=[1], c='"q"'), "", [("weather", {"a": True, "b": [1], "c": '"q"'})]),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_calls_are_read_whole_and_a_character_at_a_time(text, content, calls):
    clue = "<parameter=" if "<function=" in text else ""
    for output in (read([text], clue), read(text, clue)):
        assert output.content == content
        assert [(call.name, json.loads(call.arguments)) for call in output.tool_calls] == calls


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        "1 < 2, and <tool is no tag \n",
        '{"name": "Ada", "age": 36}',
        '{"name": "clock", "age": 36}',
        "[1, 2]",
        f"Like this: {WEATHER}",
        '<tool_call>\n{"name": "weat',
        tagged('{"name": "\\ud800", "arguments": {}}'),
        tagged('{"name": "weather", "arguments": [1]}'),
        tagged('{"a": ' + "[" * 2000),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_content_to_the_character(text):
    for output in (read([text]), read(text)):
        assert (output.content, output.tool_calls) == (text, [])


def test_a_call_that_is_cut_short_keeps_the_arguments_that_it_has():
    text = '<tool_call>\n{"name": "weather", "arguments": {"ci'
    [call] = read(text, ending=Ending.OUT_OF_TOKENS).tool_calls
    assert (call.name, call.arguments) == ("weather", '{"ci')


def test_content_is_not_held_back_until_the_end():
    def sent(*pieces):
        reader = new_reader()
        for piece in pieces:
            reader.feed(piece)
            yield "".join(part.text for part in reader.take().parts)

    assert [*sent("Let", " me <", "b", "> <tool", "_call>{")] == ["Let", " me", " <b", ">", ""]
    assert [*sent('{"answer": 4')] == ['{"answer": 4']


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>", '<tool_call>{"name": "'])
@pytest.mark.parametrize("piece", [" \n", "<tool_call>", '{"a":', "<tool_call>{"])
def test_the_work_for_a_piece_does_not_grow_with_the_answer(start, piece):
    assert count_steps([start, *[piece] * 200]) <= 4 * count_steps([start, *[piece] * 50])
    reader = new_reader()
    for each in [start, *[piece] * 200]:
        reader.feed(each)
    assert len(reader._cursor._text) < 2 * len("<|python_tag|>")  # so no step rereads much


@pytest.mark.parametrize("piece", ["\n</function>", "\n<parameter=s>", "a</parameter>b", "\n"])
def test_the_work_for_tags_inside_a_value_does_not_grow_with_the_value(piece):
    start = "<tool_call>\n<function=weather>\n<parameter=s>\n"
    short, long = (count_steps([start, *[piece] * count], "<parameter=") for count in (50, 200))
    assert long <= 4.2 * short
