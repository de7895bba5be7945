"""What a client over HTTP gets for a call that is malformed, cut short, or loosely specified."""

import json

import pytest

PARAMETERS = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
TOOLS = [{"type": "function", "function": {"name": "tag", "parameters": PARAMETERS}}]
BODY = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
CALL = '<tool_call>\n{"name": "tag", "arguments": {"tags": ["a", "b"]}}\n</tool_call>'


def choice_for(http, **settings):
    return http.post("/v1/chat/completions", json=BODY | settings).json()["choices"][0]


def test_a_required_call_to_a_tool_with_an_unenforceable_keyword_comes_back(http, model):
    model.text = CALL
    [call] = choice_for(http, tool_choice="required")["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"tags": ["a", "b"]}
    assert "tags" in model.sampling.grammar


def test_a_malformed_call_is_text_and_a_stream_does_not_finish_it(http, model):
    model.text = CALL.replace("]", "")
    whole = choice_for(http)
    assert (whole["message"]["content"], whole["finish_reason"]) == (model.text, "stop")
    assert not whole["message"].get("tool_calls")

    frames = http.post("/v1/chat/completions", json=BODY | {"stream": True}).text.split("\n\n")
    choices = [json.loads(frame.removeprefix("data: "))["choices"][0] for frame in frames[:-2]]
    assert "".join(each["delta"].get("content") or "" for each in choices) == model.text
    assert choices[-1]["finish_reason"] == "stop"


def test_of_parallel_calls_only_the_one_that_is_cut_short_is_not_json(http, model):
    model.text = f"{CALL}\n{CALL}"
    num_tokens = len(model.tokenizer.encode(model.text[: model.text.rindex(', "b')], False))
    choice = choice_for(http, tool_choice="required", max_tokens=num_tokens)
    first, second = (call["function"]["arguments"] for call in choice["message"]["tool_calls"])
    assert (json.loads(first), choice["finish_reason"]) == ({"tags": ["a", "b"]}, "length")
    with pytest.raises(json.JSONDecodeError):
        json.loads(second)
