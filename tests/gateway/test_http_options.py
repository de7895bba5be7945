"""vLLM's small routes, and its options for a server behind a proxy or before a browser."""

import httpx
import jsonschema
import pytest
from transformers import AutoTokenizer

from support.http_gateway import Engine, FaultyBackend
from warmfleet.proto import internal_pb2
from warmfleet.wire.codec import decode, encode
from warmfleet.wire.generation import Submission

PAGE = "https://app.example"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


@pytest.fixture(scope="module")
def engine(tiny_model):
    engine = Engine(tiny_model, num_blocks=64)
    yield engine
    engine.close()


@pytest.fixture(scope="module")
def plain(engine):
    with engine.gateway() as gateway, httpx.Client(base_url=gateway.url, timeout=60) as http:
        http.gateway = gateway
        yield http


@pytest.fixture(scope="module")
def tuned(engine, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    options = {
        "root_path": "llm/",
        "allowed_origins": [f'["{PAGE}/"]'],
        "enable_request_id_headers": True,
        "api_key": ["key"],
        "chat_template": template,
    }
    with (
        engine.gateway(**options) as gateway,
        httpx.Client(base_url=gateway.url, timeout=60) as http,
    ):
        http.headers["authorization"] = "Bearer key"
        http.gateway, http.template = gateway, template.read_text()
        yield http


def test_ping_follows_health(plain, monkeypatch):
    assert [plain.request(method, "/ping").status_code for method in ("GET", "POST")] == [200, 200]
    monkeypatch.setattr(plain.gateway, "ready", False)
    assert plain.get("/ping").status_code == 503


def test_tokenizer_info_agrees_with_transformers(plain, tiny_model):
    info, theirs = plain.get("/tokenizer_info").json(), AutoTokenizer.from_pretrained(tiny_model)
    for name in ("bos_token", "eos_token", "pad_token", "chat_template"):
        assert info[name] == getattr(theirs, name)
    # This is how lm-eval finds the token's id.
    asked = {"prompt": info["eos_token"], "add_special_tokens": False}
    assert plain.post("/tokenize", json=asked).json()["tokens"] == [theirs.eos_token_id]


def test_tokenizer_info_has_the_template_that_is_served(tuned):
    assert tuned.get("/tokenizer_info").json()["chat_template"] == tuned.template


def test_the_openapi_document_tells_the_truth_about_keys_and_bodies(tuned):
    document = httpx.get(f"{tuned.gateway.url}/openapi.json").json()
    assert document["servers"] == [{"url": "/llm"}]
    assert {"/v1/messages", "/v1/models/{name}", "/reset_prefix_cache"} < document["paths"].keys()
    with httpx.Client(base_url=tuned.gateway.url, timeout=60) as keyless:
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                status = keyless.request(method, path).status_code
                assert status == (401 if "security" in operation else 200), path

    for path, body in [("/v1/chat/completions", CHAT), ("/v1/completions", {"prompt": [1, 2]})]:
        described = document["paths"][path]["post"]["requestBody"]["content"]
        validator = jsonschema.Draft202012Validator(described["application/json"]["schema"])
        for sent in (body, body | {"top_k": 3}, body | {"top_k": "three"}, {}):
            assert validator.is_valid(sent) == tuned.post(path, json=sent).is_success


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_routes_answer_whether_or_not_the_proxy_strips_the_root_path(tuned, prefix):
    assert tuned.post(f"{prefix}/v1/chat/completions", json=CHAT).status_code == 200
    assert tuned.get(f"{prefix}/v1/models/tiny").json()["id"] == "tiny"
    assert tuned.get(f"{prefix}/v1/messages").json()["type"] == "error"  # in Anthropic's shape


def test_only_a_listed_origin_may_read_answers(plain, tuned):
    def allowed(http, origin):
        asks = {"access-control-request-method": "POST"}
        asks["access-control-request-headers"] = "authorization, content-type"
        url, headers = http.base_url.join("/v1/chat/completions"), {"origin": origin}
        responses = [
            httpx.options(url, headers=headers | asks),  # A browser sends no key with this.
            http.post(url, headers=headers, json=CHAT | {"stream": True}),
            httpx.post(url, headers=headers, json={}),
        ]
        return [response.headers.get("access-control-allow-origin") for response in responses]

    assert allowed(tuned, PAGE) == [PAGE] * 3
    assert allowed(tuned, "https://other.example") == [None] * 3
    assert allowed(plain, PAGE) == [None] * 3


def test_a_requests_priority_reaches_the_worker_as_a_number(engine):
    received = []

    class OverTheWire(FaultyBackend):
        def submit(self, submission, sink):
            sent = encode(internal_pb2.Submission, submission)
            received.append(decode(Submission, sent).priority_value)
            return super().submit(submission, sink)

    with engine.gateway(OverTheWire(engine.backend, lambda _: None)) as gateway:
        for priority in (-3, 7, 10**30, None):
            url, body = f"{gateway.url}/v1/chat/completions", CHAT | {"priority": priority}
            httpx.post(url, json=body, timeout=60).raise_for_status()
    assert received == [-3, 7, 2**63 - 1, 0]


def test_every_response_can_carry_the_request_id(plain, tuned):
    assert "x-request-id" not in plain.get("/v1/models").headers
    for path in ("/v1/models", "/health", "/nowhere"):
        assert tuned.get(path, headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"
    response = tuned.post("/v1/chat/completions", json=CHAT)
    assert response.headers.get_list("x-request-id") == [tuned.gateway.records[-1].request_id]
