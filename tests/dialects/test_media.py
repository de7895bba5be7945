"""Media that the model cannot see does not stop a conversation, and the reply mentions it."""

import json

import pytest

from support.batches import Job

CHAT, RESPONSES, MESSAGES = PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
PAYLOAD = "iVBORw0KGgo" * 10_000  # more than the text that the context may hold
URL = f"data:image/png;base64,{PAYLOAD}"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": URL}},
    RESPONSES: {"type": "input_image", "image_url": URL},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": PAYLOAD}},
}
FILES = {
    CHAT: {"type": "file", "file": {"file_data": PAYLOAD}},
    RESPONSES: {"type": "input_file", "file_data": PAYLOAD},
    MESSAGES: {"type": "document", "source": {"type": "base64", "data": PAYLOAD}},
}
QUESTION = {"role": "user", "content": "And now?"}


def content(path, media):
    return [{"type": "input_text" if path == RESPONSES else "text", "text": "A chart."}, media]


def body_for(path, *turns):
    return {"input": turns} if path == RESPONSES else {"messages": turns, "max_tokens": 99}


def in_earlier_turn(path, media):
    shown = {"role": "user", "content": content(path, media)}
    return body_for(path, shown, {"role": "assistant", "content": "Hm."}, QUESTION)


def in_result(path, media):
    parts, function = content(path, media), {"name": "look", "arguments": "{}"}
    if path == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
        result = {"role": "tool", "tool_call_id": "a", "content": parts}
    elif path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", **function}
        result = {"type": "function_call_output", "call_id": "a", "output": parts}
    else:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
        block = {"type": "tool_result", "tool_use_id": "a", "content": parts}
        result = {"role": "user", "content": [block]}
    return body_for(path, QUESTION, call, result)


@pytest.mark.parametrize("place", [in_earlier_turn, in_result])
@pytest.mark.parametrize(("media", "word"), [(IMAGES, "image"), (FILES, "file")], ids=range(2))
def test_media_in_the_history_is_replaced_and_mentioned(http, model, place, media, word):
    prompts = set()
    for path in PATHS:
        body = place(path, media[path])
        [note] = http.post(path, json=body).json()["notes"]
        assert word in note and word in model.prompt and "A chart." in model.prompt
        prompts.add(model.prompt)
        lines = http.post(path, json=body | {"stream": True}).text.splitlines()
        seen = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        last = seen[-2] if path == MESSAGES else seen[-1]
        assert last.get("response", last)["notes"] == [note]
    assert len(prompts) == 1


@pytest.mark.parametrize("path", PATHS)
def test_an_image_in_the_newest_turn_is_refused_and_plain_text_has_no_notes(http, model, path):
    shown = {"role": "user", "content": content(path, IMAGES[path])}
    refusal = http.post(path, json=body_for(path, shown))
    assert refusal.status_code == 400 and "image" in refusal.json()["error"]["message"]
    for stream in (False, True):
        assert (
            "notes" not in http.post(path, json=body_for(path, QUESTION) | {"stream": stream}).text
        )


def test_a_stored_conversation_goes_on_after_an_image(http, model):
    first = http.post(RESPONSES, json=in_result(RESPONSES, IMAGES[RESPONSES])).json()
    second = http.post(RESPONSES, json={"input": "More?", "previous_response_id": first["id"]})
    assert second.json()["notes"] == first["notes"]


def test_a_batchs_output_mentions_it_too(gateway, model, tmp_path):
    entries = [{"url": path, "body": in_result(path, IMAGES[path])} for path in PATHS]
    records = Job(tmp_path, address=gateway.address, api_key="key").write(entries).run()
    assert [len(record["response"]["body"]["notes"]) for record in records] == [1, 1, 1]
