"""A call that changes the fleet is read strictly, and leaves one line in the log."""

import json
import logging
from pathlib import Path

import grpc
import httpx
import pytest

from support.adapters import adapter_folder
from support.grpc_gateway import grpc_gateway
from support.http_gateway import Engine
from support.scripted import ScriptedBackend
from warmfleet import LLM, AsyncClient, Client, InvalidRequestError, UnavailableError
from warmfleet.core.logs import JsonFormatter
from warmfleet.core.options import GatewayOptions
from warmfleet.gateway.access import Keyring
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.proto.warmfleet_pb2_grpc import PinsStub
from warmfleet.wire.status import Pin

ADMIN_KEY, API_KEY = "operators-secret", "tenants-secret"
FIELD_99 = b"\x9a\x06\x01a"  # the string "a", under a number that no message has


@pytest.fixture(scope="module")
def engine(tiny_model):
    engine = Engine(tiny_model, num_blocks=64, enable_lora=True, max_loras=2, max_lora_rank=8)
    yield engine
    engine.close()


@pytest.fixture(scope="module")
def folder(tiny_model):
    return adapter_folder(tiny_model, 0)


@pytest.fixture(scope="module")
def gateway(engine, folder):
    with engine.gateway(admin_key=ADMIN_KEY, allowed_model_dirs=[Path(folder).parent]) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def http(gateway):
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    with httpx.Client(base_url=gateway.url, headers=headers, timeout=60) as http:
        yield http


@pytest.fixture
def logged(caplog, monkeypatch):
    """Returns the lines about changes so far, as a reader of the log would get them."""
    logger = logging.getLogger("warmfleet.gateway.admin")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)

    def read():
        records = [record for record in caplog.records if record.name == logger.name]
        return [json.loads(JsonFormatter().format(record)) for record in records]

    return read


@pytest.mark.parametrize(
    ("sent", "name"),
    [
        ({"params": {"cache_salt": "a"}}, "cache_salt"),
        ({"params": "cache_salt"}, "cache_salt"),
        ({"params": {"reset_external": "true", "tenant": "a"}}, "tenant"),
        ({"params": {"reset_running_requests": "true"}}, "reset_running_requests"),
        ({"params": "reset_external=false&reset_external=true"}, "reset_external"),
        ({"json": {"cache_salt": "a"}}, "cache_salt"),
        ({"json": {"cache_salt": ""}}, "cache_salt"),
        ({"json": {"cache_salt": None}}, "cache_salt"),
        ({"data": {"cache_salt": "a"}}, "cache_salt"),
        ({"json": ["a"]}, "body"),
        ({"content": b"\xff{"}, "body"),
    ],
)
def test_a_reset_with_an_unknown_parameter_empties_nothing(gateway, http, sent, name):
    before = gateway.resets
    response = http.post("/reset_prefix_cache", **sent)
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert gateway.resets == before


@pytest.mark.parametrize(
    "sent", [{}, {"json": {}}, {"params": "reset_running_requests=False&reset_external=1"}]
)
def test_a_reset_takes_what_asks_for_just_what_it_does(gateway, http, sent):
    before = gateway.resets
    assert http.post("/reset_prefix_cache", **sent).json() == {"success": True}
    assert gateway.resets == before + 1


def test_an_unknown_parameter_loads_and_unloads_no_adapter(gateway, http, folder):
    def refusals(route, body):
        tries = [{"json": body, "params": {"worker": 0}}, {"json": body | {"worker": 0}}]
        return [http.post(route, **sent).json()["error"]["param"] for sent in tries]

    load, unload = {"lora_name": "sql", "lora_path": folder}, {"lora_name": "sql"}
    assert refusals("/v1/load_lora_adapter", load) == ["worker", "worker"]
    assert "sql" not in gateway.frontend.models
    http.post("/v1/load_lora_adapter", json=load).raise_for_status()
    assert refusals("/v1/unload_lora_adapter", unload) == ["worker", "worker"]
    assert "sql" in gateway.frontend.models
    http.post("/v1/unload_lora_adapter", json=unload | {"lora_int_id": None}).raise_for_status()


async def refusal(gateway, path, data):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await gateway.channel.unary_unary(path)(data)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


async def test_every_admin_and_pin_call_refuses_an_unknown_field(tiny_model):
    services = [pb.DESCRIPTOR.services_by_name[name] for name in ("Admin", "Pins")]
    async with grpc_gateway(ScriptedBackend(), tiny_model) as gateway:
        for service in services:
            for method in service.methods:
                details = await refusal(gateway, f"/{service.full_name}/{method.name}", FIELD_99)
                assert details.startswith(f"field 99: {method.input_type.name} has no such field")

        scale = pb.ScaleRequest(workers=3).SerializeToString()
        await refusal(gateway, "/warmfleet.v1.Admin/Scale", scale + FIELD_99)
        pin = pb.CreatePinRequest()
        pin.prompts.add().sampling_params.logit_bias[1] = 2.0
        pin.prompts.add().sampling_params.MergeFromString(FIELD_99)
        details = await refusal(gateway, "/warmfleet.v1.Pins/CreatePin", pin.SerializeToString())
        assert details.startswith("prompts[1].sampling_params.field 99: ")
    assert (gateway.fleet.resets, gateway.fleet.wanted) == (0, 1)


def test_each_change_over_http_or_grpc_leaves_one_line(gateway, http, folder, logged):
    http.post("/reset_prefix_cache", headers={"x-request-id": "ticket-7"})
    http.post("/reset_prefix_cache?cache_salt=private")
    http.post("/v1/load_lora_adapter", json={"lora_name": "sql", "lora_path": folder})
    with Client(gateway.address, api_key=ADMIN_KEY) as client:
        client.load_lora_adapter("sql", folder, load_inplace=True)
        client.load_lora_adapter("other", folder)
        client.unload_lora_adapter("other")
    http.post("/v1/unload_lora_adapter", json={"lora_name": "sql"})

    lines = logged()
    assert [(x["action"], x["outcome"], x["interface"], x.get("adapter")) for x in lines] == [
        ("reset_cache", "done", "http", None),
        ("reset_cache", "refused", "http", None),
        ("load_adapter", "done", "http", "sql"),
        ("load_adapter", "done", "grpc", "sql"),
        ("load_adapter", "done", "grpc", "other"),
        ("unload_adapter", "done", "grpc", "other"),
        ("unload_adapter", "done", "http", "sql"),
    ]
    assert {(x["caller"], x["address"].rpartition(":")[0]) for x in lines} == {
        ("admin", "127.0.0.1")
    }
    assert lines[0]["request_id"] == "ticket-7"
    assert ADMIN_KEY not in str(lines) and "private" not in str(lines)


async def test_a_pin_is_logged_under_its_tenant_and_without_its_text(tiny_model, logged):
    async def pin(tenant, submissions, adapter_names):
        return Pin("pin-1", len(submissions), len(submissions[0].prompt), 1)

    async def unpin(tenant, pin_id):
        if pin_id != "pin-1":
            raise InvalidRequestError("id", f"there is no pin {pin_id}.")

    async def update_weights(model, revision):
        raise UnavailableError("No worker is up.")

    keys = {"api_key": [API_KEY], "admin_key": ADMIN_KEY}
    async with (
        grpc_gateway(ScriptedBackend(), tiny_model, **keys) as gateway,
        AsyncClient(gateway.address, api_key=ADMIN_KEY) as admin,
    ):
        vars(gateway.fleet).update(pin=pin, unpin=unpin, update_weights=update_weights)
        pins, key = PinsStub(gateway.channel), [("authorization", f"Bearer {API_KEY}")]
        prompts = [pb.GenerateRequest(prompt="confidential words")]
        await pins.CreatePin(pb.CreatePinRequest(prompts=prompts), metadata=key)
        await pins.DeletePin(pb.DeletePinRequest(id="pin-1"), metadata=key)
        with pytest.raises(grpc.aio.AioRpcError):
            await pins.DeletePin(pb.DeletePinRequest(id="confidential words"), metadata=key)
        await admin.status()
        await admin.scale(2)
        await admin.reset_cache()
        with pytest.raises(UnavailableError):
            await admin.update_weights("acme/tuned")

    lines = logged()
    label = Keyring(GatewayOptions.parse(keys)).tenant(f"Bearer {API_KEY}")[:8]
    assert [(x["action"], x["outcome"], x["caller"]) for x in lines] == [
        ("pin", "done", label),
        ("unpin", "done", label),
        ("unpin", "refused", label),
        ("scale", "done", "admin"),
        ("reset_cache", "done", "admin"),
        ("update_weights", "failed", "admin"),
    ]
    assert (lines[0]["pin"], lines[3]["workers"], lines[5]["source"]) == ("pin-1", 2, "acme/tuned")
    assert "secret" not in str(lines) and "confidential" not in str(lines)


async def test_a_change_that_needs_no_key_is_logged_with_its_address(tiny_model, logged):
    async with grpc_gateway(ScriptedBackend(), tiny_model) as gateway:
        await gateway.client.reset_cache()
    (line,) = logged()
    assert line["caller"] == "anyone" and line["address"].startswith("127.0.0.1:")


async def test_a_change_that_cannot_be_read_leaves_one_line_too(tiny_model, logged):
    async with grpc_gateway(ScriptedBackend(), tiny_model) as gateway:
        await refusal(gateway, "/warmfleet.v1.Admin/Scale", FIELD_99)
        await refusal(gateway, "/warmfleet.v1.Admin/Scale", b"")  # It is read, as 0 workers.
    assert [(x["action"], x["outcome"], x.get("workers")) for x in logged()] == [
        ("scale", "refused", None),
        ("scale", "refused", 0),
    ]


def test_an_llms_change_is_logged_as_a_gateways_is(tiny_model, logged):
    with LLM(tiny_model, dtype="float32", num_blocks=64) as llm:
        llm.reset_prefix_cache()
    (line,) = logged()
    assert (line["action"], line["outcome"], line["interface"]) == ("reset_cache", "done", "python")
