"""The HTTP server: routes, access, limits, clients that leave, and stopping."""

import contextlib
import json
import logging
import socket
import ssl

import httpx
import openai
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from support.bodies import bodies
from support.http_gateway import FaultyBackend
from support.served import eventually
from warmfleet.api.limits import MAX_MESSAGE_BYTES, MAX_REPLY_BYTES
from warmfleet.core.errors import GenerationError, StartupError

# OpenAI has retired its own completions endpoint, and its client says so at each call.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

LONG = {"prompt": "Hi", "max_tokens": 7000, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def gateway(engine_gateway):
    return engine_gateway


@pytest.fixture(scope="module")
def http(gateway):
    with httpx.Client(base_url=gateway.url, timeout=60) as http:
        yield http


@contextlib.contextmanager
def posted(gateway, body, size=None):
    """A raw connection that has sent a request."""
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {size or len(data)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", gateway.http.port), timeout=30) as connection:
        connection.sendall(head.encode() + data)
        yield connection


def test_models_lists_the_one_model_and_others_are_not_found(client, http):
    [model] = client.models.list().data
    assert (model.id, model.max_model_len) == ("tiny", 8192)
    assert client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("some/other")
    with pytest.raises(openai.NotFoundError, match="tiny") as refusal:
        client.completions.create(model="gpt-4o", prompt="Hi")
    assert refusal.value.code == "model_not_found"
    assert http.post("/v1/completions", json={"prompt": "Hi"}).json()["model"] == "tiny"


def test_health_follows_readiness_and_draining_while_live_does_not(engine):
    with engine.gateway() as gateway:

        def statuses():
            return [httpx.get(gateway.url + path).status_code for path in ["/health", "/live"]]

        assert statuses() == [200, 200]
        gateway.ready = False
        assert statuses() == [503, 200]
        gateway.ready = True
        engine.call(gateway.frontend.drain(0))
        assert statuses() == [503, 200]
        assert httpx.post(f"{gateway.url}/v1/completions", json=LONG, timeout=60).status_code == 503
        metrics = httpx.get(f"{gateway.url}/metrics")
        assert (metrics.text, metrics.headers["content-type"][:10]) == ("up 1\n", "text/plain")


@pytest.mark.parametrize(
    ("path", "status"), [("/docs", 404), ("/redoc", 404), ("/v1/completions", 405)]
)
def test_other_routes_have_openai_s_error_shape(http, path, status):
    response = http.get(path)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("data", "param"),
    [
        (b"", "body"),
        (b"[1]", "body"),
        (b'{"prompt": "\xff"}', "body"),
        (b"[" * 100_000, "body"),
        (b'{"prompt": [' + b"[]," * 2**19 + b"[]]}", "body"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature"),
        (b'{"prompt": "\\ud800"}', "prompt"),
        (b'{"prompt": "a", "\\ud800": 1}', "\ud800"),
    ],
    ids=range(8),
)
def test_a_body_that_no_client_library_would_send_is_refused_by_name(http, data, param):
    response = http.post("/v1/completions", content=data)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@settings(max_examples=400)
@given(bodies(), st.booleans())
def test_no_body_gives_an_internal_error(http, body, stream):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    response = http.post(path, content=json.dumps({"stream": stream, **body}))
    assert response.status_code in (200, 400, 404), response.text
    assert '"server_error"' not in response.text


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [5] * 8193},
        {"prompt": [5] * 8192},
        {"prompt": "a" * 2**19},
        {"messages": [{"role": "user", "content": "a" * 2**19}]},
        {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 8192},
    ],
)
def test_passing_the_context_is_worded_as_clients_expect(http, body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    error = http.post(path, json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is" in error["message"]


def test_a_request_id_is_kept_if_it_is_plain(http):
    def returned(given):
        body, headers = {"prompt": "Hi", "max_tokens": 1}, {"x-request-id": given}
        return http.post("/v1/completions", json=body, headers=headers).headers["x-request-id"]

    assert returned("Root=1-67891233-abcdef") == "Root=1-67891233-abcdef"
    assert returned('a "b"').isalnum()


def test_a_refusal_is_logged_once_under_the_id_that_its_response_has(engine, caplog, monkeypatch):
    logger = logging.getLogger("warmfleet.frontend.frontend")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    with engine.gateway(shared_api_key=["key"]) as gateway, httpx.Client(timeout=60) as http:
        url, key = f"{gateway.url}/v1/completions", {"authorization": "Bearer key"}
        responses = [http.post(url, content=data, headers=key) for data in ("{", '{"prompt": ""}')]
        responses.append(http.post(url))
    assert [r.request_id for r in caplog.records] == [r.headers["x-request-id"] for r in responses]
    assert [record.tenant for record in caplog.records] == ["shared", "shared", None]


def test_only_the_routes_that_tell_of_no_model_or_tenant_need_no_key(engine):
    with (
        engine.gateway(api_key=["key"]) as gateway,
        httpx.Client(base_url=gateway.url, timeout=60) as http,
    ):
        routes = gateway.app.routes
        routes = [route for route in routes if hasattr(route, "methods")]  # not the WebSocket
        statuses = {r.path: http.request(min(r.methods), r.path).status_code for r in routes}
    free = {path for path in statuses if statuses[path] != 401}
    free.remove("/console/{name}")  # the console's scripts, which hold no data
    assert free == {"/health", "/live", "/metrics", "/openapi.json", "/ping", "/version"}


def test_more_prompts_than_the_queue_holds_are_served(engine):
    with engine.gateway(max_queued_requests=1) as gateway:
        body = {"prompt": ["Hi"] * 5, "max_tokens": 1}
        for stream in (False, True):
            response = httpx.post(
                f"{gateway.url}/v1/completions", json=body | {"stream": stream}, timeout=60
            )
            assert response.text.count('"finish_reason":"length"') == 5


def test_a_reply_is_refused_past_its_limit_and_whole_below_it(http):
    body = {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "prompt_logprobs": 20}
    refused = http.post("/v1/completions", json=body | {"n": 128, "max_tokens": 0})
    assert refused.status_code == 400 and str(MAX_REPLY_BYTES) in refused.text
    text = "é🦩" * 300
    body = {"prompt": text, "n": 128, "echo": True, "max_tokens": 0, "return_token_ids": True}
    choices = http.post("/v1/completions", json=body).json()["choices"]
    assert [choice["text"] for choice in choices] == [text] * 128


def test_keys_are_demanded_and_each_has_a_cache_of_its_own(engine):
    with engine.gateway(api_key=["one", "two"]) as gateway:
        with pytest.raises(openai.AuthenticationError):
            gateway.client("three").models.list()
        assert httpx.post(f"{gateway.url}/v1/completions", json=LONG, timeout=60).status_code == 401
        assert gateway.refusals == ("unauthenticated",) * 2
        assert httpx.get(f"{gateway.url}/health").status_code == 200
        answers = [
            gateway.client(key).completions.create(model="tiny", prompt=list(range(200, 220)))
            for key in ["one", "two", "one"]
        ]
        assert [answer.cache_report["hit_local"] for answer in answers] == [0, 0, 16]


def test_a_huge_body_is_refused_before_it_is_sent(gateway, http):
    with posted(gateway, {}, size=MAX_MESSAGE_BYTES + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    of_unknown_length = (b" " * 2**20 for _ in range(17))
    response = http.post("/v1/completions", content=of_unknown_length)
    assert (response.status_code, gateway.refusals[-1]) == (413, "too_large")
    assert str(MAX_MESSAGE_BYTES) in response.json()["error"]["message"]
    ten_mib = json.dumps({"prompt": "Hi", "max_tokens": 1, "user": "u" * 10 * 2**20})
    assert http.post("/v1/completions", content=ten_mib).status_code == 200


def test_a_full_queue_gets_429_with_a_retry_hint_until_a_client_leaves(engine):
    with engine.gateway(FaultyBackend(engine.backend), max_queued_requests=1) as gateway:
        with posted(gateway, LONG | {"stream": True}):
            eventually(lambda: gateway.frontend.num_queued)
            with pytest.raises(openai.RateLimitError) as refusal:
                gateway.client().completions.create(model="tiny", prompt="Hi")
            assert int(refusal.value.response.headers["retry-after"]) >= 1
        eventually(lambda: not gateway.frontend.num_queued)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [["Hi"], ["Hi", "Ho"]])
def test_a_client_that_leaves_stops_its_work(engine, stream, prompts):
    with engine.gateway() as gateway:
        with posted(gateway, LONG | {"stream": stream, "prompt": prompts}):
            eventually(lambda: gateway.frontend.num_active and not gateway.frontend.num_queued)
        eventually(lambda: len(gateway.records) == len(prompts))
        assert {record.outcome for record in gateway.records} == {"cancelled"}
        eventually(lambda: engine.backend.stats().num_running == 0)


def test_a_failure_in_mid_stream_reaches_the_client_as_an_error(engine):
    async def fail():
        backend.last_sink.on_error(GenerationError("It broke."))

    backend = FaultyBackend(engine.backend, lambda request_id: None)
    with engine.gateway(backend) as gateway:
        create = gateway.client().completions.create
        stream = create(model="tiny", prompt="Hi", stream=True, extra_body=LONG)
        next(stream)
        engine.call(fail())
        with pytest.raises(openai.APIError, match="It broke"):
            list(stream)


def test_stopping_lets_a_stream_finish_within_the_grace_and_cuts_it_after(engine):
    body = LONG | {"stream": True, "max_tokens": 200}
    with engine.gateway() as gateway:
        with httpx.stream(
            "POST", f"{gateway.url}/v1/completions", json=body, timeout=60
        ) as response:
            engine.call(gateway.http.stop(30))
            assert response.read().endswith(b"data: [DONE]\n\n")
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{gateway.url}/live")
    with engine.gateway(FaultyBackend(engine.backend)) as gateway, posted(gateway, body):
        eventually(lambda: gateway.frontend.num_active)
        engine.call(gateway.http.stop(0.1))
        assert [record.outcome for record in gateway.records] == ["cancelled"]


def test_a_port_in_use_is_an_error(engine, gateway):
    port = gateway.http.port
    with pytest.raises(StartupError, match=f"{port}.*in use"), engine.gateway(http_port=port):
        pass


def test_tls_serves_clients_that_trust_its_authority(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("warmfleet.api.limits.MAX_CONNECTIONS", 1)
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    with engine.gateway(tls_cert=tmp_path / "cert.pem", tls_key=tmp_path / "key.pem") as gateway:
        with socket.create_connection(("127.0.0.1", gateway.http.port), timeout=30) as silent:
            url = gateway.url.replace("http", "https")
            assert httpx.get(f"{url}/live", verify=trust).is_success
            assert silent.recv(1) == b""  # It made room, in the middle of its handshake.
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{gateway.url}/live")
