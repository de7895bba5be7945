"""Fields of Messages and Responses do what the `anthropic` and `openai` packages say of them."""

import json

import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from support.dialects import SCHEMA, TURN, WEATHER, call_text

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
QUESTION = {"role": "user", "content": "Weather?"}
TOOL = {"name": "weather", "input_schema": SCHEMA}
CALL = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}


@pytest.fixture
def prompt_of(http, model):
    def ask(*messages, **more):
        body = {"max_tokens": 99, "messages": list(messages), **more}
        http.post(MESSAGES, json=body).raise_for_status()
        return model.prompt

    return ask


def test_a_result_that_failed_reads_as_one_with_is_error(prompt_of):
    def with_result(**fields):
        result = {"type": "tool_result", "tool_use_id": "a", "content": "No such city.", **fields}
        turns = [{"role": "assistant", "content": [CALL]}, {"role": "user", "content": [result]}]
        return prompt_of(QUESTION, *turns)

    assert with_result(status="failed") == with_result(is_error=True)
    assert "Error: No such city." in with_result(status="failed")
    assert "Error" not in with_result(status="completed")


def test_a_system_message_is_cleared_by_the_next_message_of_the_user(prompt_of):
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "Rain."}, QUESTION]
    assert "Hurry." in prompt_of(QUESTION, passing)
    assert prompt_of(QUESTION, passing, *later) == prompt_of(QUESTION, *later)
    assert "Hurry." in prompt_of(QUESTION, passing | {"clear_at": "never"}, *later)


def test_the_model_sees_a_tools_examples(prompt_of):
    assert "Tromsø" in prompt_of(QUESTION, tools=[TOOL | {"input_examples": [{"city": "Tromsø"}]}])


def test_omitted_thinking_is_not_shown_and_still_reaches_the_next_turn(
    http, events, model, prompt_of
):
    model.text = "<think>Two cities.</think>Rain."
    thinking = {"type": "adaptive", "display": "omitted"}
    asked = {"max_tokens": 99, "messages": [QUESTION], "thinking": thinking}
    reply = http.post(MESSAGES, json=asked)
    block = Message.model_validate(reply.json()).content[0]
    assert (block.type, block.thinking) == ("thinking", "") and "cities" not in reply.text
    seen = events(MESSAGES, **asked)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(seen)
    deltas = [event["delta"] for event in seen if event.get("index") == 0 and "delta" in event]
    assert deltas == [{"type": "signature_delta", "signature": block.signature}]
    said = {"role": "assistant", "content": reply.json()["content"]}
    assert model.text in prompt_of(QUESTION, said, QUESTION)


@pytest.mark.parametrize(("keep", "kept"), [("all", "12"), ({"value": 1}, "2")])
def test_an_edit_clears_the_thinking_of_older_turns(prompt_of, keep, kept):
    def turn(number):
        blocks = [{"type": "thinking", "thinking": f"Idea {number}"}, {"type": "text", "text": "."}]
        return [{"role": "assistant", "content": blocks}, QUESTION]

    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    prompt = prompt_of(QUESTION, *turn(1), *turn(2), context_management=edits)
    assert "".join(number for number in "12" if f"Idea {number}" in prompt) == kept


def test_a_call_that_is_cut_short_is_never_given_as_one_to_run(http, model):
    model.text = call_text("a b " * 20)
    reply = http.post(MESSAGES, json={"max_tokens": 30, "messages": [QUESTION], "tools": [TOOL]})
    [block] = Message.model_validate(reply.json()).content
    assert block.type == "text" and block.text.startswith('weather({"city": "a b')


def test_what_the_assistant_said_apart_is_not_glued_together(http, model, prompt_of):
    said = [{"role": "assistant", "content": text} for text in ("It is 4", "2 more are left.")]
    expected = prompt_of(QUESTION, *said, QUESTION)
    assert "It is 4\n\n2 more are left." in expected
    http.post(RESPONSES, json={"input": [QUESTION, *said, QUESTION]})
    assert model.prompt == expected
    summary = [{"type": "summary_text", "text": text} for text in ("One", "Two")]
    thoughts = [{"type": "reasoning", "summary": summary}] * 2
    http.post(RESPONSES, json={"input": [QUESTION, *thoughts, said[0], QUESTION]})
    assert "One\n\nTwo\n\nOne\n\nTwo" in model.prompt


def test_a_prewarm_computes_the_prompt_and_gives_no_output(http, model):
    asked = {"input": "Hi", "prompt_cache_options": {"prewarm": True, "ttl": "12h"}}
    response = Response.model_validate(http.post(RESPONSES, json=asked).json())
    assert (response.status, response.output, model.sampling.max_tokens) == ("completed", [], 0)
    assert response.prompt_cache_options.ttl == "12h"


def test_the_explicit_mode_uses_the_cache_only_with_a_breakpoint(http, model):
    def root(options, **mark):
        content = [{"type": "input_text", "text": "Hi", **mark}]
        body = {"input": [{"role": "user", "content": content}], "prompt_cache_options": options}
        http.post(RESPONSES, json=body).raise_for_status()
        return model.calls[-1].submission.root

    explicit = {"mode": "explicit"}
    assert root(explicit, prompt_cache_breakpoint=explicit) == root(None) != root(explicit)


HUGE = "x" * 2**20
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
FUNCTION = {"type": "function", **WEATHER}
SEARCH = {"type": "tool_search", "execution": "client"}


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ({"text": {"verbosity": HUGE}}, "text.verbosity"),
        ({"text": {"format": FORMAT | {"name": HUGE}}}, "text.format.name"),
        ({"generate": False, "max_output_tokens": HUGE}, "max_output_tokens"),
        ({"prompt_cache_key": HUGE}, "prompt_cache_key"),
        ({"metadata": {"a": [10**4000] * 100}}, "metadata"),
        ({"text": {"other": HUGE, "format": {"type": "text", "schema": HUGE}}}, None),
        ({"text": {"format": FORMAT | {"description": HUGE}}}, None),
        ({"reasoning": {"summary": HUGE}, "user": HUGE, "service_tier": HUGE}, None),
        ({"prompt_cache_options": {"ttl": HUGE, "comparison_response_id": HUGE}}, None),
        ({"tools": [FUNCTION | {"other": HUGE}], "tool_choice": FUNCTION | {"a": HUGE}}, None),
        ({"tools": [SEARCH, FUNCTION | {"description": HUGE, "defer_loading": True}]}, None),
        ({"input": [QUESTION | {"id": HUGE}]}, None),
    ],
    ids=range(12),
)
def test_a_huge_field_is_refused_or_is_not_stored(http, site, model, change, refused):
    reply = http.post(RESPONSES, json={"input": "Hi"} | change)
    if refused:
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, refused)
        return
    before = site.store._table.num_bytes
    assert http.delete(f"{RESPONSES}/{reply.json()['id']}").is_success
    assert 0 < before - site.store._table.num_bytes < 2**13


def test_a_response_has_the_fields_that_open_responses_requires(events, model):
    model.text = TURN
    seen = events(RESPONSES, input="Hi", tools=[{"type": "function", "name": "weather"}])
    numbers = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs")
    nullable = {"completed_at", "max_tool_calls", "safety_identifier", "prompt_cache_key"}
    for response in (seen[0]["response"], seen[-1]["response"]):
        assert all(isinstance(response[name], int | float) for name in numbers)
        assert response.keys() >= nullable | {"background", "service_tier"}
        assert response["reasoning"].keys() == {"effort", "summary"}
        assert response["tools"][0].keys() >= {"description", "parameters", "strict"}


def test_the_settings_that_a_response_repeats_have_the_packages_types(http, events, model):
    custom = {"type": "custom", "name": "note"}
    space = {"type": "namespace", "name": "sky", "description": "Up.", "tools": [FUNCTION, custom]}
    asked = {
        "input": "Hi",
        "tools": [space, FUNCTION, custom, SEARCH],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION, custom]},
        "text": {"format": FORMAT},
        "reasoning": {"effort": "low", "summary": "auto", "context": "current_turn"},
        "prompt_cache_options": {"comparison_response_id": "resp_1"},
        "metadata": {"a": "b"},
    }
    seen = events(RESPONSES, **asked)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(seen, strict=True)
    stored = http.get(f"{RESPONSES}/{seen[-1]['response']['id']}").json()
    assert stored == seen[-1]["response"] and len(stored["tools"]) == 4


def test_chats_reply_and_chunks_have_the_packages_types(http, model):
    model.text = TURN
    asked = {"messages": [QUESTION], "tools": [{"type": "function", "function": WEATHER}]}
    ChatCompletion.model_validate(http.post(CHAT, json=asked).json(), strict=True)
    stream = http.post(
        CHAT, json=asked | {"stream": True, "stream_options": {"include_usage": True}}
    )
    chunks = [json.loads(event[6:]) for event in stream.text.split("\n\n")[:-2]]
    assert pydantic.TypeAdapter(list[ChatCompletionChunk]).validate_python(chunks, strict=True)


def test_a_hint_that_is_not_applied_is_named_in_the_notes(http, model):
    hints = {"text": {"verbosity": "low"}, "truncation": "auto"}
    notes = http.post(RESPONSES, json={"input": "Hi"} | hints).json()["notes"]
    assert sorted(note.partition(":")[0] for note in notes) == ["text.verbosity", "truncation"]


def test_chats_oldest_form_of_a_call_reaches_the_model(http, model):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    turns = [
        {"role": "assistant", "content": None, "function_call": function},
        {"role": "function", "name": "weather", "content": "rain"},
    ]
    http.post(CHAT, json={"messages": [QUESTION, *turns]}).raise_for_status()
    assert call_text("Oslo") in model.prompt and "tool\nrain" in model.prompt
