"""Who may forget what."""

import pytest

from support.grpc_gateway import grpc_gateway
from support.scripted import ScriptedBackend
from warmfleet import AsyncClient, AuthenticationError, InvalidRequestError, UnavailableError
from warmfleet.core.options import GatewayOptions
from warmfleet.core.ownership import ForgetOrder
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.admin import LOCAL_CALLER
from warmfleet.gateway.admin_across import forget as forget_across
from warmfleet.gateway.catalog import Catalog, ServedFleet

KEYS = {"api_key": ["own"], "shared_api_key": ["common"], "admin_key": "root"}
OWN = Keyring(GatewayOptions(**KEYS)).tenant("Bearer own")


@pytest.mark.parametrize(
    ("keys", "key", "asked", "outcome"),
    [
        (KEYS, "own", {}, (OWN, None)),
        (KEYS, "own", {"cache_salt": "s"}, (OWN, "s")),
        (KEYS, "own", {"tenant": "shared"}, AuthenticationError),
        (KEYS, "wrong", {}, AuthenticationError),
        (KEYS, "common", {}, InvalidRequestError),
        (KEYS, "common", {"cache_salt": "s"}, ("shared", "s")),
        (KEYS, "root", {}, InvalidRequestError),
        (KEYS, "root", {"cache_salt": ""}, InvalidRequestError),
        (KEYS, "root", {"cache_salt": "s"}, (None, "s")),
        (KEYS, "root", {"tenant": OWN[:8]}, (OWN, None)),
        (KEYS, "root", {"tenant": "left"}, ("left", None)),
        ({"admin_key": "root"}, None, {}, InvalidRequestError),
        ({"admin_key": "root"}, None, {"cache_salt": "s"}, ("", "s")),
        ({}, None, {}, ("", None)),
    ],
)
async def test_a_caller_forgets_only_what_it_may(tiny_model, keys, key, asked, outcome):
    orders = []

    async def forget(order):
        orders.append(order)
        return {"device_blocks": 3}

    async with (
        grpc_gateway(ScriptedBackend(), tiny_model, **keys) as gateway,
        AsyncClient(gateway.address, api_key=key) as client,
    ):
        gateway.fleet.forget = forget
        if isinstance(outcome, tuple):
            assert (await client.forget(**asked))["device_blocks"] == 3
            assert orders == [ForgetOrder.of(*outcome)]
        else:
            with pytest.raises(outcome):
                await client.forget(**asked)
            assert not orders


async def test_a_model_that_is_down_fails_the_call_once_the_others_have_forgotten(tiny_model):
    orders = []

    async def forget(order):
        orders.append(order)
        return {}

    async with grpc_gateway(ScriptedBackend(), tiny_model) as gateway:
        gateway.fleet.forget = forget
        catalog = Catalog()
        served = ServedFleet.of(gateway.frontend, gateway.fleet, GatewayOptions())
        catalog.update({"up": served, "down": "The model 'down' has lost its fleet."})
        with pytest.raises(UnavailableError, match="not up: 'down'"):
            await forget_across(catalog, LOCAL_CALLER, "alice", None)
    assert orders == [ForgetOrder.of("alice")]
