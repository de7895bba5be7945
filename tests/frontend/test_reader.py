import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmfleet.frontend.reader import ToolCallReader

WEATHER = '{"name": "weather", "arguments": {"city": "Zürich"}}'
ZURICH = ("weather", {"city": "Zürich"})
CLOCK = '{"name": "clock", "parameters": {}}'


def read(*pieces):
    reader = ToolCallReader({"weather", "clock"})
    early = "".join(map(reader.feed, pieces))
    rest, calls = reader.finish()
    return early + rest, [(call.name, json.loads(call.arguments)) for call in calls]


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (tagged(WEATHER), "", [ZURICH]),
        (f"I will look.\n\n{tagged(WEATHER)}\n", "I will look.", [ZURICH]),
        (f"{tagged(WEATHER)}\n{tagged(CLOCK)}", "", [ZURICH, ("clock", {})]),
        (f"<tool_call>\n{WEATHER}\n", "", [ZURICH]),
        (
            tagged('{"name": "weather", "arguments": {"city": "</tool_call> <tool_call>"}}'),
            "",
            [("weather", {"city": "</tool_call> <tool_call>"})],
        ),
        (tagged('{"name": "clock", "arguments": "{\\"a\\": 1}"}'), "", [("clock", {"a": 1})]),
        (WEATHER.replace("arguments", "parameters"), "", [ZURICH]),
        (f"<|python_tag|>{WEATHER}; {CLOCK}", "", [ZURICH, ("clock", {})]),
        ('\n{"type": "function", "name": "clock", "parameters": {}}', "", [("clock", {})]),
        (f"[ {WEATHER}, {CLOCK} ]", "", [ZURICH, ("clock", {})]),
    ],
)
def test_calls_are_read_whole_and_a_character_at_a_time(text, content, calls):
    assert read(text) == read(*text) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        "1 < 2, and <tool is no tag \n",
        '{"name": "Ada", "age": 36}',
        f"{WEATHER} is how I would call it",
        f"Like this: {WEATHER}",
        '<tool_call>\n{"name": "weather", "arguments": {"ci',
        tagged('{"name": "weather", "arguments": {"t": NaN}}'),
        tagged('{"name": "weather", "arguments": {"t": "\\ud800"}}'),
        tagged('{"name": "weather", "arguments": [1]}'),
        tagged("[" * 5000),
        "<tool_call>" * 64 + tagged(WEATHER),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_content_to_the_character(text):
    assert read(text) == read(*text) == (text, [])


def test_content_is_not_held_back_until_the_end():
    reader = ToolCallReader({"weather"})
    assert [reader.feed(piece) for piece in ["Let", " me <", "b", "> <tool", "_call>{"]] == [
        "Let",
        " me",
        " <b",
        ">",
        "",
    ]
    assert ToolCallReader({"weather"}).feed('{"answer": 4') == '{"answer": 4'


PIECES = ["<tool_call>", "</tool_call>", "<tool", "<", "\n", " ", "hi", ";", "[", "]", "{"]


@given(st.lists(st.sampled_from([*PIECES, "<|python_tag|>", WEATHER, CLOCK]), max_size=8))
def test_how_an_answer_is_split_changes_nothing(pieces):
    text = "".join(pieces)
    content, calls = read(text)
    assert read(*pieces) == read(*text) == (content, calls)
    assert calls or content == text
