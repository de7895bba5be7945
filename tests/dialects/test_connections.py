"""Clients that are silent, slow or never done, over real sockets."""

import contextlib
import json
import socket

import httpx
import pytest

from support.http_gateway import FaultyBackend
from support.served import eventually
from warmfleet.api import limits
from warmfleet.core.options import GatewayOptions
from warmfleet.gateway.access import Keyring

LIVE = b"GET /live HTTP/1.1\r\n\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
UNFINISHED = [b"", POST + b"Host: ", POST + b"Content-Length: 9\r\n\r\n{", LIVE + b"GET"]


@pytest.fixture(scope="module")
def gateway(engine_gateway):
    return engine_gateway


def post(body):
    data = json.dumps(body).encode()
    return POST + b"Content-Length: %d\r\n\r\n%b" % (len(data), data)


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(gateway, data):
            address = ("127.0.0.1", gateway.http.port)
            connection = stack.enter_context(socket.create_connection(address, timeout=30))
            with contextlib.suppress(ConnectionError):
                connection.sendall(data)
            return connection

        yield connect


def until_closed(connection):
    data = b""
    with contextlib.suppress(ConnectionError):
        while piece := connection.recv(2**20):
            data += piece
    return data


def test_a_client_is_waited_for_only_so_long_and_may_itself_wait(engine, connect, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.5)
    with engine.gateway(FaultyBackend(engine.backend)) as gateway:
        connect(gateway, post({"prompt": "Hi"}))
        eventually(lambda: gateway.frontend.num_active)
        silent = [connect(gateway, data) for data in UNFINISHED]
        assert [until_closed(each)[:12] for each in silent] == [b"", b"", b"", b"HTTP/1.1 200"]
        assert gateway.frontend.num_active == 1


def test_a_client_that_does_not_read_is_dropped(gateway, connect, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.5)
    monkeypatch.setattr(limits, "MAX_TENANT_CALLS", 1)
    body = {"prompt": "\n" * 3000, "n": 128, "echo": True, "max_tokens": 0}
    num_records = len(gateway.records)
    deaf = connect(gateway, post(body | {"prompt": [body["prompt"]] * 16}))  # 12 MB back
    eventually(lambda: len(gateway.records) == num_records + 16)
    small = {"prompt": "Hi", "max_tokens": 0}
    eventually(
        lambda: httpx.post(f"{gateway.url}/v1/completions", json=small, timeout=60).is_success
    )
    received = until_closed(deaf)
    assert received.startswith(b"HTTP/1.1 200") and not received.endswith(b"}}")


def test_silent_connections_make_room_for_new_ones_and_busy_ones_stay(engine, connect, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    with engine.gateway(FaultyBackend(engine.backend)) as gateway:
        connect(gateway, post({"prompt": "Hi"}))
        eventually(lambda: gateway.frontend.num_active)
        silent = [connect(gateway, data) for data in UNFINISHED[:3] * 3]
        assert {until_closed(each) for each in silent[:-2]} == {b""}
        assert httpx.get(f"{gateway.url}/health").is_success
        assert gateway.frontend.num_active == 1


@pytest.mark.parametrize(
    "data",
    [
        POST + b"Endless: " + b"a" * 2**20,
        CHUNKED + b"0\r\n" + b"Trailer: a\r\n" * 2**16,
        CHUNKED + b"1\r\n \r\n" * (2**17 + 1),
        post({"prompt": "Hi"}) + LIVE * 1000,
        post({"prompt": "Hi"}) + post({"prompt": "a" * 2**20}),
    ],
    ids=["header", "trailers", "chunks", "pipelined", "pipelined body"],
)
def test_what_would_pile_up_closes_the_connection(gateway, connect, data):
    assert until_closed(connect(gateway, data + b"Endless: ")).count(b"HTTP/1.1 200") <= 1
    eventually(lambda: not gateway.frontend.num_active)


def test_pipelined_requests_are_answered_and_stop_when_their_client_leaves(engine, connect):
    with engine.gateway(FaultyBackend(engine.backend)) as gateway:
        last = LIVE[:-2] + b"Connection: close\r\n\r\n"
        assert until_closed(connect(gateway, LIVE * 3 + last)).count(b"200 OK") == 4
        leaving = connect(gateway, post({"prompt": "Hi"}))
        eventually(lambda: gateway.frontend.num_active)
        leaving.sendall(LIVE)
        leaving.close()
        eventually(lambda: not gateway.frontend.num_active)


def test_half_sent_bodies_count_against_their_tenant_alone(engine, connect, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENANT_BYTES", 2**20)
    with engine.gateway(api_key=["one", "two"]) as gateway:

        def status(key, size):
            body = {"prompt": "Hi", "max_tokens": 0, "user": "u" * size}
            headers = {"authorization": f"Bearer {key}"}
            return httpx.post(
                f"{gateway.url}/v1/completions", json=body, headers=headers, timeout=60
            ).status_code

        tenant = Keyring(GatewayOptions(api_key=["one"])).tenant("Bearer one")
        held = gateway.frontend.budget.open(tenant)._held
        head = POST + b"Authorization: Bearer one\r\nContent-Length: 9999999\r\n\r\n"
        half = connect(gateway, head + b" " * 2**20)
        eventually(lambda: held.num_bytes == 2**20 - limits.SMALL_BYTES)
        assert status("one", 2**19) == 429
        assert (status("one", 1), status("two", 2**19)) == (200, 200)
        half.close()
        eventually(lambda: status("one", 2**19) == 200)
