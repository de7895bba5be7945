"""`/v1/responses/compact` and `/v1/responses/input_tokens`, through the `openai` client."""

import openai
import pytest
from openai.types.responses import CompactedResponse

from support.dialects import WEATHER

HISTORY = [
    {"role": "developer", "content": "Answer in Norwegian."},
    {"role": "user", "content": "Plan the launch."},
    {"role": "assistant", "content": "A very long plan. " * 50},
]


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.client("key") as client:
        yield client


def test_a_compaction_stands_for_the_conversation_with_the_models_summary(client, http, model):
    client.responses.create(model="tiny", input=HISTORY)
    whole = model.prompt.removesuffix("<|im_start|>assistant\n")
    model.text = "The launch is on Tuesday."
    reply = http.post("/v1/responses/compact", json={"model": "tiny", "input": HISTORY})
    compacted = CompactedResponse.model_validate(reply.json())
    assert model.prompt.startswith(whole) and compacted.usage.output_tokens > 0
    for summary in ("The launch is on Tuesday.", "It has moved."):
        client.responses.create(input=[*compacted.output, {"role": "user", "content": "When?"}])
        for kept in ("Answer in Norwegian.", "Plan the launch.", "summary", summary, "When?"):
            assert model.prompt.count(kept) == 1
        assert "long plan" not in model.prompt
        model.text = "It has moved."
        compacted = client.responses.compact(model="tiny", input=compacted.output)


def test_a_stored_response_can_be_compacted(client, model):
    first = client.responses.create(input="Plan the launch.")
    client.responses.compact(model="tiny", previous_response_id=first.id)
    assert "Plan the launch." in model.prompt and "Hello there." in model.prompt


def test_a_compaction_that_would_lose_the_conversation_fails(client, model):
    model.text = ""
    with pytest.raises(openai.InternalServerError, match="no summary"):
        client.responses.compact(model="tiny", input=HISTORY)
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].encrypted_content"):
        client.responses.create(input=[{"type": "compaction", "encrypted_content": "gAAAA"}])


def test_a_compaction_needs_a_model(http):
    reply = http.post("/v1/responses/compact", json={"input": "Hi"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model")


def test_the_count_of_input_tokens_is_that_of_the_response(client, model):
    first = client.responses.create(input="Hi")
    asked = {"input": "More?", "tools": [{"type": "function", **WEATHER}]}
    asked |= {"previous_response_id": first.id, "instructions": "Be brief."}
    num_calls = len(model.calls)
    count = client.responses.input_tokens.count(**asked)
    assert (count.object, len(model.calls)) == ("response.input_tokens", num_calls)
    assert count.input_tokens == client.responses.create(**asked).usage.input_tokens
