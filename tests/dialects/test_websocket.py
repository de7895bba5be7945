"""Responses over a WebSocket has the events, the keys and the bounds of HTTP."""

import json

import pydantic
import pytest
from openai.types.responses import ResponsesServerEvent
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from support.dialects import TURN, WEATHER
from support.served import eventually
from warmfleet.api import limits
from warmfleet.core.errors import GenerationError
from warmfleet.gateway import http_websocket

EVENT = pydantic.TypeAdapter(ResponsesServerEvent)
ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


def open_socket(gateway, key="key", **options):
    url = f"ws://127.0.0.1:{gateway.http.port}/v1/responses"
    headers = {"authorization": f"Bearer {key}"}
    return connect(url, additional_headers=headers, proxy=None, max_size=None, **options)


@pytest.fixture
def socket(gateway, model):
    with open_socket(gateway) as socket:
        yield socket


def send(socket, **body):
    socket.send(json.dumps({"type": "response.create", "store": False, **body}))


def read_turn(socket):
    seen = []
    while not seen or seen[-1]["type"] not in ENDS:
        seen.append(json.loads(socket.recv(60)))
        EVENT.validate_python(seen[-1])
    return seen


def last_event(socket, **body):
    send(socket, **body)
    return read_turn(socket)[-1]


def test_turns_have_the_events_of_http_and_run_in_order(socket, events, model):
    model.text, asked = TURN, {"input": "Hi", "tools": [{"type": "function", **WEATHER}]}
    expected = [e["type"] for e in events("/v1/responses", **asked) if "delta" not in e]
    for label in "ab":
        send(socket, **asked, stream_id=label)
    for label in "ab":
        seen = read_turn(socket)
        assert [event["type"] for event in seen if "delta" not in event] == expected
        assert {event["stream_id"] for event in seen} == {label}


def test_the_openai_client_can_use_it(gateway, model):
    with gateway.client("key") as client, client.responses.connect() as connection:
        connection.response.create(model="tiny", input="Hi")
        last = next(event for event in connection if event.type in ENDS)
        assert client.responses.retrieve(last.response.id).output_text == "Hello there."


def test_only_its_own_connection_continues_a_response_that_is_not_stored(socket, gateway, model):
    warmed = last_event(socket, input="One", generate=False)["response"]
    assert warmed["output"] == []
    key = last_event(socket, input="Two", previous_response_id=warmed["id"])["response"]["id"]
    with open_socket(gateway) as other:
        refusal = last_event(other, input="Three", previous_response_id=key)
    assert (refusal["status"], refusal["error"]["code"]) == (400, "previous_response_not_found")
    last_event(socket, input="Three", previous_response_id=key)
    assert all(text in model.prompt for text in ("One", "Two", "Hello there.", "Three"))


def test_a_failed_turn_forgets_the_response_that_it_continued(socket):
    key = last_event(socket, input="Hi")["response"]["id"]
    stray = {"type": "function_call_output", "call_id": "none", "output": ""}
    refusal = last_event(socket, input=[stray], previous_response_id=key)
    assert refusal["error"]["param"] == "input[0].call_id"
    refusal = last_event(socket, input="Hi", previous_response_id=key)
    assert refusal["error"]["code"] == "previous_response_not_found"


def test_an_error_is_one_event_and_the_connection_goes_on(socket, model):
    for message in ("{", "[]", '{"type": "response.steer"}', '{"model": "another"}'):
        socket.send(message)
        [error] = read_turn(socket)
        assert error["status"] == (404 if "model" in message else 400)
    model.then = lambda call: call.sink.on_error(GenerationError("It broke."))
    assert last_event(socket, input="Hi")["status"] == 500
    model.then = None
    assert last_event(socket, input="Hi")["type"] == "response.completed"


def test_a_wrong_key_or_a_foreign_page_is_refused_at_the_handshake(gateway):
    for options, status in [({"key": "wrong"}, 401), ({"origin": "https://example.com"}, 403)]:
        with pytest.raises(InvalidStatus) as caught:
            open_socket(gateway, **options)
        assert caught.value.response.status_code == status


def test_another_tenant_cannot_continue_a_stored_response(socket, gateway):
    key = last_event(socket, input="Hi", store=True)["response"]["id"]
    with open_socket(gateway, "other") as stranger:
        assert last_event(stranger, input="Hi", previous_response_id=key)["status"] == 400


def test_a_client_that_leaves_stops_its_work(socket, gateway, model):
    model.then, before = lambda call: None, len(gateway.records)
    send(socket, input="Hi")
    socket.recv(60)
    socket.close()
    [record] = eventually(lambda: gateway.records[before:])
    assert record.outcome == "cancelled"


def test_a_message_has_the_limit_of_a_body(socket):
    with pytest.raises(ConnectionClosed):
        socket.send(" " * (limits.MAX_MESSAGE_BYTES + 1))
        socket.recv(60)


def test_half_a_message_counts_against_the_tenant(socket, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENANT_BYTES", 2**16)
    socket.socket.sendall(b"\x81\xff" + (2**20).to_bytes(8) + bytes(4 + 2**17 + 2**10))
    with pytest.raises(ConnectionClosed):
        socket.recv(10)


def test_only_so_many_requests_may_wait(socket, model):
    model.then = lambda call: None
    for _ in range(http_websocket.MAX_WAITING_TURNS + 2):
        send(socket, input="Hi")
    assert read_turn(socket)[-1]["status"] == 429


def test_a_connection_ends_with_an_error_at_the_end_of_its_lifetime(gateway, monkeypatch):
    monkeypatch.setattr(http_websocket, "LIFETIME_S", 0.01)
    with open_socket(gateway) as socket:
        [error] = read_turn(socket)
    assert error["error"]["code"] == "websocket_connection_limit_reached"


def test_an_idle_connection_gives_its_place_to_a_newcomer(site, settings, model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    with site.gateway(**settings) as small, open_socket(small) as idle:
        with open_socket(small) as newcomer:
            assert last_event(newcomer, input="Hi")["type"] == "response.completed"
        with pytest.raises(ConnectionClosed):
            idle.recv(60)
