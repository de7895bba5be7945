"""Both ports find a request's frontend by asking the catalog for its `model`."""

import contextlib
from types import SimpleNamespace

import httpx
import pytest

from support.scripted import ScriptedBackend
from warmfleet import AsyncClient, InvalidRequestError, SamplingParams
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.catalog import Catalog, ServedFleet
from warmfleet.gateway.grpc_server import serve_grpc
from warmfleet.gateway.http_app import Probes, build_app
from warmfleet.gateway.http_exchange import RouteContext
from warmfleet.models import open_checkpoint
from warmfleet.wire.lora import AdapterInfo

ONE_TOKEN = SamplingParams(max_tokens=1)


def served_fleet(model, names, token_id, max_model_len, adapters=()):
    """Returns a fleet that answers every prompt with `token_id`."""
    backend = ScriptedBackend(lambda submission: [token_id], max_model_len)
    listed = {name: AdapterInfo(name, "ab" * 16) for name in adapters}
    backend.adapters = SimpleNamespace(max_rank=8, listed=listed)
    options = GatewayOptions(served_model_name=names)
    return ServedFleet.of(Frontend(backend, open_checkpoint(model), options), backend, options)


@pytest.fixture
async def ports(tiny_model):
    first = served_fleet(tiny_model, ["small", "tiny"], token_id=65, max_model_len=64)
    second = served_fleet(tiny_model, ["large"], token_id=66, max_model_len=128, adapters=["sql"])
    catalog = Catalog([first, second])
    options = GatewayOptions(grpc_port=0)
    access = GatewayAccess(options)
    context = RouteContext(catalog, access.keyring)
    transport = httpx.ASGITransport(build_app(context, Probes(None, None), options))
    server = await serve_grpc(catalog, options, access)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(server.stop)
        grpc = await stack.enter_async_context(AsyncClient(f"127.0.0.1:{server.port}"))
        http = httpx.AsyncClient(transport=transport, base_url="http://gateway")
        yield SimpleNamespace(grpc=grpc, http=await stack.enter_async_context(http))


async def test_a_request_runs_on_the_fleet_that_has_its_model(ports):
    expected = {None: (65, "small"), "tiny": (65, "small"), "large": (66, "large")}
    for model, (token_id, answered_as) in (expected | {"sql": (66, "sql")}).items():
        (result,) = await ports.grpc.generate("Hi", ONE_TOKEN, model=model)
        assert list(result.outputs[0].token_ids) == [token_id]
        body = {"model": model, "prompt": "Hi", "max_tokens": 1}
        reply = (await ports.http.post("/v1/completions", json=body)).json()
        assert (reply["model"], reply["choices"][0]["text"]) == (
            answered_as,
            result.outputs[0].text,
        )


async def test_models_are_listed_and_tokenized_with_their_own_fleets_limits(ports):
    cards = (await ports.http.get("/v1/models")).json()["data"]
    assert [(card["id"], card["max_model_len"], card.get("parent")) for card in cards] == [
        ("small", 64, None),
        ("tiny", 64, None),
        ("large", 128, None),
        ("sql", 128, "large"),
    ]
    counted = await ports.http.post("/tokenize", json={"model": "large", "prompt": "Hi"})
    assert counted.json()["max_model_len"] == 128


async def test_a_name_that_no_fleet_has_is_refused(ports):
    with pytest.raises(InvalidRequestError, match="'huge' is not served"):
        await ports.grpc.generate("Hi", ONE_TOKEN, model="huge")
    posted = await ports.http.post("/v1/completions", json={"model": "huge", "prompt": "Hi"})
    assert posted.status_code == 404
    assert (await ports.http.get("/v1/models/huge")).status_code == 404
