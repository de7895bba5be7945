"""`/v1/messages`, through the `anthropic` client and against its types."""

from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from support.dialects import NEXT_CHAT, SCHEMA, TURN, call_text
from warmfleet.core.errors import GenerationError

PATH = "/v1/messages"
TOOL = {"name": "weather", "description": "Today's weather.", "input_schema": SCHEMA}
QUESTION = {"role": "user", "content": "Weather?"}
PLAIN = {"model": "tiny", "max_tokens": 200, "messages": [QUESTION]}
ASKED = PLAIN | {"system": "Be brief.", "tools": [TOOL]}


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.anthropic("key") as client:
        yield client


def gist(message):
    fields = {"type", "text", "thinking", "signature", "name", "input"}
    return [block.model_dump(include=fields) for block in message.content]


def test_thinking_text_and_calls_are_blocks_of_their_own(http, model):
    model.text = TURN
    message = Message.model_validate(http.post(PATH, json=ASKED).json())
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == ("Two cities.", "Let me look.")
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Tromsø"}]
    assert message.stop_reason == "tool_use" and len({call.id for call in calls}) == 2
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


def test_a_stream_has_the_typed_events_in_order_and_adds_up_to_the_whole(client, events, model):
    model.text = TURN
    seen = events(PATH, **ASKED)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(seen)
    steps = [step for step, _ in groupby((e["type"], e.get("index")) for e in seen)]
    blocks = [(f"content_block_{k}", i) for i in range(4) for k in ("start", "delta", "stop")]
    ends = [("message_delta", None), ("message_stop", None)]
    assert steps == [("message_start", None), *blocks, *ends]
    assert sum(event.get("index") == 2 for event in seen) > 3
    with client.messages.stream(**ASKED) as stream:
        streamed = stream.get_final_message()
    whole = client.messages.create(**ASKED)
    assert (gist(streamed), streamed.usage) == (gist(whole), whole.usage)
    assert seen[0]["message"]["usage"]["input_tokens"] == whole.usage.input_tokens


def test_the_next_turn_is_the_prompt_of_chat_and_is_counted_as_that(client, http, model):
    usage = http.post("/v1/chat/completions", json=NEXT_CHAT).json()["usage"]
    expected, model.text = model.prompt, TURN
    first = client.messages.create(**ASKED)
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": text}]}
        for call, text in zip(first.content[2:], ["rain", "snow"], strict=True)
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    body = ASKED | {"messages": [QUESTION, *turns]}
    client.messages.create(**body)
    assert model.prompt == expected
    del body["max_tokens"]
    assert client.messages.count_tokens(**body).input_tokens == usage["prompt_tokens"]


def test_the_billing_line_never_reaches_the_prompt(client, model):
    client.messages.create(**ASKED)
    expected, line = model.prompt, "x-anthropic-billing-header: cc_version=2.1; cch=7f3a1;"
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    for system in ([{"type": "text", "text": line}, cached], f"{line}\nBe brief."):
        client.messages.create(**ASKED | {"system": system})
        assert model.prompt == expected


def test_a_system_message_in_mid_conversation_stays_where_it_is(client, model):
    client.messages.create(**ASKED)
    before = model.prompt
    turns = [
        QUESTION,
        {"role": "assistant", "content": "Hm."},
        {"role": "system", "content": "Hurry."},
    ]
    client.messages.create(**ASKED | {"messages": [*turns, QUESTION]})
    assert model.prompt.startswith(f"{before}Hm.<|im_end|>\n<|im_start|>system\nHurry.")


def test_a_last_message_of_the_assistant_is_continued(client, model):
    begun = {"role": "assistant", "content": "It is"}
    client.messages.create(**PLAIN | {"messages": [QUESTION, begun]})
    assert model.prompt.endswith("assistant\nIt is")


@pytest.mark.parametrize(
    ("text", "change", "reason"),
    [
        ("Hello there.", {}, "end_turn"),
        ("", {}, "end_turn"),
        ("Hello there.", {"max_tokens": 1}, "max_tokens"),
        ("Hello there.", {"stop_sequences": ["there"]}, "stop_sequence"),
        (call_text("a b " * 20), {"max_tokens": 30, "tools": [TOOL]}, "max_tokens"),
        (" a" * 30, {"max_tokens": 32000, "system": " a" * 1000}, "model_context_window_exceeded"),
    ],
    ids=range(6),
)
def test_a_message_says_why_it_stopped(http, model, text, change, reason):
    model.text = text
    message = Message.model_validate(http.post(PATH, json=PLAIN | change).json())
    assert (message.stop_reason, len(message.content)) == (reason, 1)
    assert message.stop_sequence == ("there" if reason == "stop_sequence" else None)


def test_thinking_a_format_and_a_choice_reach_the_model(client, model):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "high"}
    client.messages.create(**PLAIN, thinking={"type": "disabled"}, output_config=config)
    assert model.prompt.endswith("<think></think>") and "city" in model.sampling.grammar
    client.messages.create(**PLAIN, thinking={"type": "enabled", "budget_tokens": 77})
    assert "77" in repr(model.sampling)
    tools, model.text = [TOOL, TOOL | {"name": "tide"}], TURN
    client.messages.create(**PLAIN, tools=tools, tool_choice={"type": "tool", "name": "weather"})
    assert "weather" in model.sampling.grammar and "tide" not in model.sampling.grammar
    choice = {"type": "any", "disable_parallel_tool_use": True}
    message = client.messages.create(**PLAIN, tools=tools, tool_choice=choice)
    assert "tide" in model.sampling.grammar
    assert [block.type for block in message.content].count("tool_use") == 1


def test_either_header_may_hold_the_key(client, http, model):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client.with_options(api_key="wrong").messages.create(**PLAIN)
    assert caught.value.body["error"]["type"] == "authentication_error" and caught.value.request_id
    assert http.post(PATH, json=PLAIN, headers={"x-api-key": "for another service"}).is_success


def test_a_stream_that_fails_raises_in_the_client(client, model):
    model.then = lambda call: call.sink.on_error(GenerationError("It broke."))
    with pytest.raises(anthropic.APIStatusError, match="It broke") as caught:
        list(client.messages.create(**PLAIN, stream=True))
    assert caught.value.body["error"]["type"] == "api_error"


IMAGE = {"role": "user", "content": [{"type": "image", "source": {}}]}


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0].type: 'web_search_20250305'"),
        ({"tools": [TOOL, TOOL]}, "tools[1].name"),
        ({"messages": [IMAGE]}, "messages[0].content[0]"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": []}, "messages: must not be empty"),
        ({"max_tokens": None}, "max_tokens: is missing"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"mcp_servers": [{}]}, "mcp_servers: is not implemented"),
        ({"system": "word " * 2000}, "prompt is too long"),
    ],
)
def test_a_refusal_names_the_field_as_the_body_has_it(http, change, start):
    response = http.post(PATH, json=PLAIN | change)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(start)


def test_a_wrong_model_path_or_method_has_the_same_shape(http):
    responses = [
        http.post(PATH, json=PLAIN | {"model": "x"}),
        http.get(f"{PATH}/x"),
        http.get(PATH),
    ]
    kinds = [ErrorResponse.model_validate(each.json()).error.type for each in responses]
    assert kinds == ["not_found_error", "not_found_error", "invalid_request_error"]
