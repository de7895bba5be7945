"""`/v1/chat/completions`, through the official client and a real socket."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from support.reference import assert_greedy
from support.scripted import ScriptedBackend

HELLO = [{"role": "user", "content": "Hello there"}]
TEMPLATE = """\
{% for tool in tools or [] %}Tool: {{ tool.function.name }}
{% endfor %}
{% for message in messages %}{{ message.role }}:{{ message.content }}\
{% for call in message.tool_calls or [] %}<tool_call>
{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}assistant:{{ ' no thought' if enable_thinking is false }}"""


@pytest.fixture(scope="module")
def gateway(engine_gateway):
    return engine_gateway


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Weather(pydantic.BaseModel):
    place: Place  # so that the schema has a reference
    metric: bool


TOOLS = [
    openai.pydantic_function_tool(Weather),
    {"type": "function", "function": {"name": "clock"}},
]


@pytest.fixture(scope="module")
def agent(engine, tmp_path_factory):
    """A client of a gateway whose template shows tools."""
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TEMPLATE)
    with engine.gateway(chat_template=template) as gateway, gateway.client() as client:
        yield client


def chat(client, messages=HELLO, stream=False, **body):
    body = {"temperature": 0, "max_tokens": 8, "return_token_ids": True, **body}
    create = client.chat.completions.create
    return create(model="tiny", messages=messages, stream=stream, extra_body=body)


def chat_both_ways(client, **body):
    """The choice, whole and as the client puts it together from a stream."""
    whole = chat(client, **body).choices[0]
    body = {"temperature": 0, "max_tokens": 8, **body}
    with client.chat.completions.stream(model="tiny", messages=HELLO, extra_body=body) as stream:
        return whole, stream.get_final_completion().choices[0]


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or []]
    return [(function.name, json.loads(function.arguments)) for function in functions]


def test_an_answer_follows_the_model_s_template(client, gateway, tiny_model):
    answer = chat(client, max_completion_tokens=5)
    [choice] = answer.choices
    prompt = gateway.frontend.preparer.tokenizer.decode(answer.prompt_token_ids)
    assert prompt.endswith("user\nHello there<|im_end|>\n<|im_start|>assistant\n")
    assert_greedy(tiny_model, answer.prompt_token_ids, choice.token_ids)
    assert (answer.object, choice.message.role) == ("chat.completion", "assistant")
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("length", 5)


def test_text_parts_are_the_same_as_a_string(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]
    assert chat(client, parts).prompt_token_ids == chat(client).prompt_token_ids


def test_a_refusal_is_rendered_as_what_the_assistant_said(client):
    forms = (
        {"content": "No"},
        {"content": [{"type": "refusal", "refusal": "No"}]},
        {"refusal": "No"},
    )
    plain, *others = (chat(client, [{"role": "assistant", **form}, *HELLO]) for form in forms)
    assert [other.prompt_token_ids for other in others] == [plain.prompt_token_ids] * 2


def test_reasoning_effort_reaches_the_template(agent, gateway):
    decode = gateway.frontend.preparer.tokenizer.decode
    for effort, end in [("none", "assistant: no thought"), ("low", "assistant:")]:
        assert decode(chat(agent, reasoning_effort=effort).prompt_token_ids).endswith(end)


def test_vllm_s_fields_are_null_unless_asked_for(client):
    plain, asked = chat(client, return_token_ids=False), chat(client, n=2, prompt_logprobs=0)
    assert plain.prompt_logprobs is plain.prompt_token_ids is plain.choices[0].token_ids is None
    assert len(asked.prompt_logprobs) == len(asked.prompt_token_ids) == asked.usage.prompt_tokens


def test_a_stream_names_the_role_once_and_joins_to_the_whole_answer(client):
    chunks = list(chat(client, stream=True, max_tokens=30))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    whole = chat(client, max_tokens=30).choices[0].message.content
    assert "".join(delta.content for delta in deltas) == whole


def test_logprobs_have_bytes_and_exactly_the_alternatives_asked_for(client):
    body = {"logprobs": True, "top_logprobs": 3, "guided_choice": ["ok 🍕"], "max_tokens": 20}
    for choice in chat_both_ways(client, **body):
        entries = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).startswith("ok 🍕".encode())
        for entry in entries:
            top = [alternative.logprob for alternative in entry.top_logprobs]
            assert len(top) == 3
            assert top == sorted(top, reverse=True)
            assert entry.logprob <= top[0]
    assert chat(client, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_a_response_format_is_enforced(client):
    answer = client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Weather, seed=1, max_tokens=400
    )
    assert isinstance(answer.choices[0].message.parsed, Weather)
    for free in [{"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "n"}}]:
        assert chat(client, response_format=free).choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (
            'Let me see.\n<tool_call>\n{"name": "clock", "arguments": {"a": 1}}\n</tool_call>',
            "Let me see.",
        ),
        ('{"name": "clock", "parameters": {"a": 1}}', None),
    ],
    ids=["qwen", "llama3"],
)
def test_a_model_s_own_tool_calls_are_parsed(agent, text, content):
    body = {"tools": TOOLS, "guided_choice": [text], "max_tokens": 120}
    for choice in chat_both_ways(agent, **body):
        assert calls_of(choice) == [("clock", {"a": 1})]
        assert (choice.message.content or None, choice.finish_reason) == (content, "tool_calls")
    for choice in chat_both_ways(agent, **body, tool_choice="none"):
        assert (choice.message.content, calls_of(choice), choice.finish_reason) == (
            text,
            [],
            "stop",
        )


def test_a_call_s_arguments_stream_after_one_chunk_with_its_id_and_name(engine, gateway):
    text = '<tool_call>{"name": "clock", "arguments": {"zone": "a long way off"}}</tool_call>'
    backend = ScriptedBackend(lambda _: gateway.frontend.preparer.tokenizer.encode(text, False))
    with engine.gateway(backend) as scripted, scripted.client() as client:
        chunks = list(chat(client, tools=TOOLS[1:], stream=True))
    first, *rest = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or [])
    assert first.id and first.function.name == "clock"
    assert rest and {(call.index, call.id, call.function.name) for call in rest} == {
        (0, None, None)
    }
    assert "".join(c.function.arguments for c in (first, *rest)) == '{"zone": "a long way off"}'


def test_reasoning_is_apart_only_when_the_request_or_the_server_asks(client, gateway, monkeypatch):
    text = "<think>\nSo it is.\n</think>\n\nYes"
    body = {"guided_choice": [text], "max_tokens": 60}
    plain = chat(client, **body).choices[0].message
    assert plain.content == text and not plain.model_extra
    for choice in chat_both_ways(client, **body, reasoning_effort="high"):
        message = choice.message
        assert message.reasoning == message.reasoning_content == "So it is."
        assert message.content == "Yes"
    assert not chat(client, **body, include_reasoning=False).choices[0].message.model_extra
    monkeypatch.setattr(gateway.frontend.preparer, "always_splits_reasoning", True)
    answer = chat(client, **body)
    assert answer.choices[0].message.content == "Yes"
    usage = answer.usage
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens


def test_a_budget_ends_the_reasoning_and_the_format_binds_after_it(client):
    messages = [*HELLO, {"role": "assistant", "content": "<think>"}]
    body = {"continue_final_message": True, "guided_choice": ["Yes"], "max_tokens": 40}
    answer = chat(client, messages, thinking_token_budget=5, **body)
    message = answer.choices[0].message
    assert message.reasoning and message.content == "Yes"
    assert 5 < answer.usage.completion_tokens_details.reasoning_tokens < 14


def test_echo_repeats_a_last_message_of_the_answer_s_role(client):
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    for messages, echo, body in [
        (begun, "It is", {"continue_final_message": True}),
        (HELLO, "", {}),
    ]:
        plain, echoed = (chat(client, messages, echo=each, **body) for each in (False, True))
        assert echoed.choices[0].message.content == echo + plain.choices[0].message.content


def test_a_named_tool_is_enforced_by_its_schema(agent):
    named = {"type": "function", "function": {"name": "Weather"}}
    for choice in chat_both_ways(agent, tools=TOOLS, tool_choice=named, max_tokens=600):
        [(name, arguments)] = calls_of(choice)
        assert name == "Weather"
        Weather.model_validate(arguments)


def test_a_required_call_is_to_one_of_the_tools(agent):
    body = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 600}
    answer = chat(agent, tools=TOOLS, temperature=5, seed=0, n=12, **body)
    calls = [call for choice in answer.choices for call in calls_of(choice)]
    assert len(calls) == 12
    assert {name for name, _ in calls} == {"Weather", "clock"}
    for name, arguments in calls:
        assert Weather.model_validate(arguments) if name == "Weather" else arguments == {}


def test_only_allowed_tools_are_called_though_all_are_shown(agent):
    def allowing(mode, **body):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
        return chat(agent, tools=TOOLS, tool_choice=choice, max_tokens=400, **body)

    forced = allowing("required", parallel_tool_calls=False, temperature=5, seed=0, n=6)
    assert [calls_of(choice) for choice in forced.choices] == [[("clock", {})]] * 6
    assert forced.prompt_token_ids == chat(agent, tools=TOOLS).prompt_token_ids
    barred, allowed = (f'<tool_call>{{"name": "{n}"}}</tool_call>' for n in ("Weather", "clock"))
    [free] = allowing("auto", guided_choice=[barred + allowed]).choices
    assert (free.message.content, calls_of(free)) == (barred, [("clock", {})])


def test_with_tools_and_a_response_format_an_answer_is_a_call_or_in_the_format(agent):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [7]}}}
    body = {"tools": TOOLS[1:], "parallel_tool_calls": False, "response_format": shape}
    answer = chat(agent, temperature=5, seed=0, n=24, max_tokens=400, **body)
    seen = {(choice.message.content, len(calls_of(choice))) for choice in answer.choices}
    assert seen == {("7", 0), (None, 1)}


def test_an_agent_s_next_turn_reuses_the_blocks_of_its_call(agent, gateway):
    text = '<tool_call>\n{"name": "clock", "arguments": {"zone": "Europe/Oslo"}}\n</tool_call>'
    first = chat(agent, tools=TOOLS, guided_choice=[text], max_tokens=120, cache_salt="agent")
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
    second = chat(agent, [*HELLO, message, result], tools=TOOLS, cache_salt="agent")
    prompt = gateway.frontend.preparer.tokenizer.decode(second.prompt_token_ids)
    assert prompt.startswith("Tool: Weather\nTool: clock\n")
    assert f"assistant:{text}<|im_end|>\ntool:noon" in prompt
    assert (
        second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 16 * 16 > 0
    )


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
        ({"tools": TOOLS * 2}, "tools[2].function.name"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "custom"}]}, "tools[0].custom"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
        ),
    ],
)
def test_a_wrong_or_unimplemented_parameter_is_refused_by_name(client, body, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, **body)
    assert refusal.value.param == param
