"""Tools whose input is free text, and tools that are loaded in the middle of a conversation."""

import json
import re

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from support.dialects import SCHEMA, WEATHER, call_text
from warmfleet.dialects.custom_tools import CustomInputReader
from warmfleet.dialects.lark_regex import regex_of_lark

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"

EDITS = r"""
// One or more files, each with its new lines.
start: "=== Edits" LF file+ "=== Done" LF?
file: "@ " name LF (line | removal)+
name: /(.+)/
line: "+" /(.*)/ LF -> added
removal: "-" INT LF
    | "-all"i LF
%import common.LF
%import common.INT
"""
EDIT = '=== Edits\n@ a.py\n+print("\\\\ø 🙂")\n-12\n=== Done\n'
GRAMMAR = {"syntax": "lark", "definition": EDITS}
TOOL = {"type": "custom", "name": "edit", "format": {"type": "grammar", **GRAMMAR}}
QUESTION = {"role": "user", "content": "Fix it."}


def edit_call(text):
    arguments = json.dumps({"input": text}, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "edit", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("tool", [TOOL, {"type": "custom", "name": "edit"}])
def test_responses_gives_a_custom_call_and_takes_it_back(http, events, model, tool):
    model.text, asked = edit_call(EDIT), {"tools": [tool], "input": [QUESTION]}
    body = http.post(RESPONSES, json=asked).json()
    [call] = Response.model_validate(body).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "edit", EDIT)
    assert "notes" not in body

    seen = events(RESPONSES, **asked, tool_choice={"type": "custom", "name": "edit"})
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(seen)
    pieces = [e["delta"] for e in seen if e["type"] == "response.custom_tool_call_input.delta"]
    assert len(pieces) > 1 and "".join(pieces) == EDIT

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied."}
    http.post(RESPONSES, json=asked | {"input": [QUESTION, *body["output"], result]})
    sent_back = model.prompt
    assert model.text in sent_back and "Applied." in sent_back
    http.post(RESPONSES, json=asked | {"input": [result], "previous_response_id": body["id"]})
    assert model.prompt == sent_back


def test_chat_gives_a_custom_call_and_takes_it_back(http, model):
    custom = {"name": "edit", "format": {"type": "grammar", "grammar": GRAMMAR}}
    tools = [{"type": "custom", "custom": custom}, {"type": "function", "function": WEATHER}]
    model.text, asked = (
        edit_call(EDIT) + call_text("Oslo"),
        {"tools": tools, "messages": [QUESTION]},
    )
    body = http.post(CHAT, json=asked).json()
    edit, weather = ChatCompletion.model_validate(body).choices[0].message.tool_calls
    assert (edit.custom.input, weather.function.arguments) == (EDIT, '{"city": "Oslo"}')

    choice = {"type": "custom", "custom": {"name": "edit"}}
    stream = http.post(CHAT, json=asked | {"stream": True, "tool_choice": choice}).text
    assert "weather" not in model.sampling.grammar
    deltas = [json.loads(e[6:])["choices"][0]["delta"] for e in stream.split("\n\n")[:-2]]
    assert "".join(c["custom"]["input"] for d in deltas for c in d.get("tool_calls", [])) == EDIT

    result = {"role": "tool", "tool_call_id": edit.id, "content": "Applied."}
    http.post(CHAT, json=asked | {"messages": [QUESTION, body["choices"][0]["message"], result]})
    assert edit_call(EDIT) in model.prompt


@pytest.mark.parametrize(
    ("shape", "fitting", "wrong"),
    [
        (TOOL["format"], EDIT, EDIT.replace("-12", "-twelve")),
        ({"type": "grammar", "syntax": "regex", "definition": "a+|b"}, "aa", "ab"),
    ],
)
def test_a_grammar_binds_what_the_model_may_write(http, model, tiny_model, shape, fitting, wrong):
    http.post(RESPONSES, json={"tools": [TOOL | {"format": shape}], "input": "Hi"})
    tokenizer = LLTokenizer(f"{tiny_model}/tokenizer.json")

    def allows(text):
        matcher = LLMatcher(tokenizer, model.sampling.grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting()

    assert allows(edit_call(fitting)) and allows("No edit is needed.")
    assert not allows(edit_call(wrong))


def test_a_recursive_grammar_is_shown_and_the_reply_says_that_it_is_not_enforced(http, model):
    shape = TOOL["format"] | {"definition": 'start: "(" start ")" | "x"'}
    body = http.post(RESPONSES, json={"tools": [TOOL | {"format": shape}], "input": "Hi"}).json()
    assert "start: " in model.prompt and "not enforced" in body["notes"][0]


@pytest.mark.parametrize(
    ("grammar", "fitting", "wrong"),
    [
        ('start: "a" ["b" | "c"] "."', "ac.", "acx"),
        ('?start: A~2..3\nA.2: "ab"', "ababab", "ab"),
        ('start: ("a".."c"){2} /x\\/y/i', "bcX/Y", "bdx/y"),
        ('start: "#" x* # any number\nx: "//" | "\\t"', "#//\t", "#/"),
    ],
)
def test_a_grammar_without_recursion_becomes_an_expression(grammar, fitting, wrong):
    pattern = regex_of_lark(grammar)
    assert re.fullmatch(pattern, fitting) and not re.fullmatch(pattern, wrong)


DOUBLING = "\n".join(f"r{n}: r{n + 1} r{n + 1}" for n in range(40)) + '\nr40: "a"\nstart: r0'


@pytest.mark.parametrize(
    "grammar", ['start: "a"\n%ignore " "', 'start: ("a"', "start: " + "(" * 5000, DOUBLING, ""]
)
def test_any_other_grammar_becomes_none(grammar):
    assert regex_of_lark(grammar) is None


@given(st.text(), st.booleans(), st.integers(1, 7))
def test_the_input_is_the_same_however_the_arguments_are_cut(text, is_ascii, step):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=is_ascii), CustomInputReader()
    pieces = [reader.feed(arguments[at : at + step]) for at in range(0, len(arguments), step)]
    assert "".join(pieces) == text


def test_a_deferred_tool_of_messages_is_shown_once_a_result_refers_to_it(http, model):
    tools = [
        {"name": "find", "input_schema": {}},
        {"name": "tide", "description": "High water.", "input_schema": SCHEMA},
    ]
    tools[1]["defer_loading"] = True
    asked = {"max_tokens": 99, "tools": tools, "messages": [QUESTION]}
    http.post(MESSAGES, json=asked).raise_for_status()
    assert "High water." not in model.prompt
    call = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "tide"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    http.post(MESSAGES, json=asked | {"messages": [QUESTION, *turns]}).raise_for_status()
    assert "High water." in model.prompt and "The tool tide" in model.prompt


def test_a_tool_that_a_clients_search_loads_stays_for_the_stored_conversation(http, model):
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    weather = {"type": "function", **WEATHER, "defer_loading": True}
    model.text, asked = call_text("Oslo", "tool_search"), {"tools": [search, weather]}
    first = Response.model_validate(http.post(RESPONSES, json=asked | {"input": "Hi"}).json())
    [call] = first.output
    assert (call.type, call.arguments) == ("tool_search_call", {"city": "Oslo"})
    assert WEATHER["description"] not in model.prompt
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [weather]}
    second = http.post(RESPONSES, json=asked | {"input": [found], "previous_response_id": first.id})
    http.post(RESPONSES, json=asked | {"input": "On", "previous_response_id": second.json()["id"]})
    assert WEATHER["description"] in model.prompt


def test_a_result_with_no_call_id_is_paired_by_its_name_or_else_by_position(http, model):
    calls = [
        {"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "ab"
    ]

    def prompt_for(*results):
        outputs = [{"type": "function_call_output", **result} for result in results]
        http.post(RESPONSES, json={"input": [QUESTION, *calls, *outputs]}).raise_for_status()
        return model.prompt

    expected = prompt_for({"call_id": "a", "output": "A"}, {"call_id": "b", "output": "B"})
    assert prompt_for({"output": "A"}, {"output": "B", "call_id": None}) == expected
    assert prompt_for({"name": "b", "output": "B"}, {"name": "a", "output": "A"}) == expected
