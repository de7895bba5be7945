"""`/v1/responses`, through the `openai` client and against its types."""

import json
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.dialects import NEXT_CHAT, TURN, WEATHER, call_text
from warmfleet.controller.store import link
from warmfleet.core.errors import GenerationError

PATH = "/v1/responses"
TOOL = {"type": "function", **WEATHER}
ASKED = {"model": "tiny", "instructions": "Be brief.", "tools": [TOOL]}


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.client("key") as client:
        yield client


def outputs_for(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["rain", "snow"], strict=True)
    ]


def gist(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_reasoning_text_and_calls_are_items_of_their_own(http, model):
    model.text = TURN
    response = Response.model_validate(http.post(PATH, json=ASKED | {"input": "Hi"}).json())
    reasoning, _, *calls = response.output
    assert (response.status, response.output_text) == ("completed", "Let me look.")
    assert reasoning.content[0].text == "Two cities."
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Tromsø"]
    assert len({call.call_id for call in calls}) == 2
    usage = response.usage
    assert usage.input_tokens == len(model.calls[-1].submission.prompt)
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    assert (response.instructions, response.tools[0].name) == ("Be brief.", "weather")


def test_a_stream_has_the_typed_events_in_order_and_adds_up_to_the_whole(client, events, model):
    model.text = TURN
    seen = events(PATH, **ASKED, input="Hi")
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(seen)
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))

    def item(name):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = inner if "call" in name else ["content_part.added", *inner, "content_part.done"]
        return ["output_item.added", *inner, "output_item.done"]

    kinds = [kind.removeprefix("response.") for kind, _ in groupby(e["type"] for e in seen)]
    middle = item("reasoning_text") + item("output_text") + 2 * item("function_call_arguments")
    assert kinds == ["created", "in_progress", *middle, "completed"]
    final = Response.model_validate(seen[-1]["response"])
    assert gist(final) == gist(client.responses.create(**ASKED, input="Hi"))
    pieces = [e["delta"] for e in seen if "delta" in e and e["item_id"] == final.output[2].id]
    assert len(pieces) > 1 and "".join(pieces) == final.output[2].arguments
    with client.responses.stream(**ASKED, input="Hi") as stream:
        assert stream.get_final_response().output_text == "Let me look."


def test_the_next_turn_is_the_prompt_of_chat_with_the_store_or_without(client, http, model):
    http.post("/v1/chat/completions", json=NEXT_CHAT).raise_for_status()
    expected, model.text = model.prompt, TURN
    question = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
    first = client.responses.create(**ASKED, input=[question])
    assert expected.startswith(model.prompt + TURN)
    client.responses.create(**ASKED, input=[question, *first.output, *outputs_for(first)])
    assert model.prompt == expected
    client.responses.create(**ASKED, input=outputs_for(first), previous_response_id=first.id)
    assert model.prompt == expected


def test_any_gateway_continues_a_response_without_its_instructions(client, site, settings, model):
    with client.responses.stream(**ASKED, input="One") as stream:
        first = stream.get_final_response()
    with site.gateway(**settings) as other, other.client("key") as elsewhere:
        second = elsewhere.responses.create(input="Two", previous_response_id=first.id)
    client.responses.delete(first.id)
    client.responses.create(input="Three", previous_response_id=second.id)
    said = [
        turn.split("\n")[1].removesuffix("<|im_end|>")
        for turn in model.prompt.split("<|im_start|>")[1:-1]
    ]
    assert said == ["One", "Hello there.", "Two", "Hello there.", "Three"]
    assert client.responses.retrieve(second.id) == second


def test_a_response_that_is_anothers_or_unstored_or_deleted_is_not_found(client, model):
    kept, unstored, deleted = (
        client.responses.create(input="Hi", store=store) for store in (True, False, True)
    )
    client.responses.delete(deleted.id)
    stranger = client.with_options(api_key="other")
    for who, key in [(stranger, kept.id), (client, unstored.id), (client, deleted.id)]:
        with pytest.raises(openai.BadRequestError, match=f"{key}.* is not found") as caught:
            who.responses.create(input="Hi", previous_response_id=key)
        assert caught.value.code == "previous_response_not_found"
        for ask in (who.responses.retrieve, who.responses.delete):
            with pytest.raises(openai.NotFoundError):
                ask(key)
    assert (client.responses.retrieve(kept.id).store, unstored.store) == (True, False)


def test_without_its_store_a_gateway_answers_and_says_so_until_it_is_back(
    client, site, model, monkeypatch
):
    async def starting():
        return None

    lost = client.responses.create(input="Hi")
    with monkeypatch.context() as patch:
        # First, or else the link for advice could have a new store started in between.
        patch.setattr(site, "locate_store", starting)
        site.call(site.stop_store())
        patch.setattr(link, "STORE_TIMEOUT_S", 0.05)
        response = client.responses.create(input="Hi")
        assert (response.output_text, response.store) == ("Hello there.", False)
        with pytest.raises(openai.InternalServerError, match="store of responses") as caught:
            client.responses.create(input="Hi", previous_response_id=lost.id)
        assert caught.value.status_code == 503
    assert client.responses.create(input="Hi").store


def test_an_answer_that_is_cut_short_is_incomplete(client, model):
    *_, last = client.responses.create(input="Hi", max_output_tokens=1, stream=True)
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_a_format_a_choice_and_an_effort_reach_the_model(client, model):
    class Place(pydantic.BaseModel):
        town: str

    model.text = '{"town": "Oslo"}'
    response = client.responses.parse(input="Hi", text_format=Place, reasoning={"effort": "none"})
    assert response.output_parsed == Place(town="Oslo") and "town" in model.sampling.grammar
    assert model.prompt.endswith("<think></think>")
    named = {"type": "function", "name": "weather"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        client.responses.create(
            input="Hi", tools=[TOOL, TOOL | {"name": "tide"}], tool_choice=choice
        )
        assert "weather" in model.sampling.grammar and "tide" not in model.sampling.grammar


def test_a_tool_in_a_namespace_is_called_under_its_own_name(client, model):
    model.text = call_text("Oslo", "sky__weather")
    tools = [{"type": "namespace", "name": "sky", "description": "Up.", "tools": [TOOL]}]
    [call] = client.responses.create(input="Hi", tools=tools).output
    assert (call.namespace, call.name) == ("sky", "weather")
    client.responses.create(input=[call], tools=tools)
    assert model.text in model.prompt


def test_a_stream_that_fails_says_so_and_is_not_stored(client, events, model):
    model.then = lambda call: call.sink.on_error(GenerationError("It broke."))
    seen = events(PATH, input="Hi")
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(seen[-2:])
    assert [event["type"] for event in seen[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(seen[-1]["response"]["id"])
    with pytest.raises(openai.APIError, match="It broke"):
        list(client.responses.create(input="Hi", stream=True))


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1].type", "'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "'file_search'"),
        ({"tools": [TOOL, TOOL]}, "tools[1].name", "repeats"),
        ({"input": [IMAGE]}, "input[0].content[0]", "image"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type", "'item_reference'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].arguments", "string"),
        ({"input": None}, "input", "missing"),
        ({"input": "word " * 2000}, "input", "maximum context length"),
        ({"max_output_tokens": -1}, "max_output_tokens", "from 0"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort", "one of"),
        (
            {"text": {"format": {"type": "json_schema", "schema": 1}}},
            "text.format.schema",
            "object",
        ),
        ({"metadata": {"a": "b" * 2**15}}, "metadata", "limit"),
        ({"background": True}, "background", "not implemented"),
        ({"include": ["message.output_text.logprobs"]}, "include", "log-probabilities"),
        ({"n": 2}, "n", "not here"),
        ({"temprature": 1}, "temprature", "did you mean"),
    ],
)
def test_a_refusal_names_the_field_as_the_body_has_it(http, change, param, words):
    response = http.post(PATH, json={"input": "Hi"} | change)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]
