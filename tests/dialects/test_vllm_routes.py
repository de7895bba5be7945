"""The routes that vLLM has beside OpenAI's."""

from importlib.metadata import version

import pytest

from support.dialects import NEXT_CHAT


def test_a_text_goes_to_tokens_and_back(http):
    text = "Tromsø is far<|im_end|>"
    body = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (body["count"], body["max_model_len"]) == (len(body["tokens"]), 1024)
    assert body["token_strs"][-2:] == ["Ġfar", "<|im_end|>"]
    assert http.post("/detokenize", json={"tokens": body["tokens"]}).json() == {"prompt": text}
    assert http.post("/tokenize", json={"prompt": " a" * 2000}).json()["count"] == 2000


def test_a_chat_has_the_tokens_that_the_model_would_get(http, model):
    http.post("/v1/chat/completions", json=NEXT_CHAT).raise_for_status()
    tokens = http.post("/tokenize", json=NEXT_CHAT).json()["tokens"]
    assert tokens == model.calls[-1].submission.prompt.tolist()


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": ["a", "b"]}, "prompt"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"token": [1]}, "token"),
    ],
)
def test_a_wrong_body_is_refused_by_name(http, path, body, param):
    response = http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_only_the_admin_resets_the_cache_and_anyone_reads_the_version(http, gateway):
    assert (http.post("/reset_prefix_cache").status_code, gateway.resets) == (401, 0)
    response = http.post("/reset_prefix_cache", headers={"authorization": "Bearer admin"})
    assert (response.status_code, gateway.resets) == (200, 1)
    keyless = http.get("/version", headers={"authorization": ""})
    assert keyless.json() == {"version": version("warmfleet")}


def test_each_served_name_is_listed_and_answers_give_the_first(http, model):
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["tiny", "alias"]
    assert http.get("/v1/models/alias").json()["id"] == "alias"
    answer = http.post("/v1/completions", json={"model": "alias", "prompt": "Hi"})
    assert answer.json()["model"] == "tiny"
