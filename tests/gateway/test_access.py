import asyncio
import logging
import re

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.grpc_gateway import grpc_gateway
from support.scripted import ScriptedBackend
from warmfleet import AsyncClient, AuthenticationError, Client, ConfigError, UnavailableError
from warmfleet.core.options import GatewayOptions
from warmfleet.gateway.access import Keyring, read_certificate
from warmfleet.gateway.server import check_gateway


def keyring(**keys):
    return Keyring(GatewayOptions.parse(keys))


def test_gateways_agree_on_a_tenant_whose_name_is_not_its_key():
    name = keyring(api_key=["first-key", "second"]).tenant("Bearer first-key")
    assert name == keyring(api_key=["first-key"]).tenant("bearer  first-key ")
    assert "first-key" not in name


@pytest.mark.parametrize(
    "header", [None, "", "key", "Bearer", "Bearer ke", "Bearer keys", "Basic key", "Bearer \ud800"]
)
def test_only_the_whole_key_is_accepted(header):
    with pytest.raises(AuthenticationError):
        keyring(api_key=["key"]).tenant(header)


@pytest.mark.parametrize(
    "keys",
    [
        {"api_key": [""]},
        {"api_key": ["hush\n"]},
        {"admin_key": ""},
        {"api_key": ["hush"], "shared_api_key": ["hush"]},
        {"shared_api_key": ["hush"], "admin_key": "hush"},
    ],
)
def test_keys_that_could_not_work_as_meant_are_refused_without_being_shown(keys):
    with pytest.raises(ConfigError) as caught:
        keyring(**keys)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("keys", "may_generate", "may_operate"),
    [
        ({}, {None, "user", "boss"}, {None, "user", "boss"}),
        ({"api_key": ["user"]}, {"user"}, set()),
        ({"admin_key": "boss"}, {None, "user", "boss"}, {"boss"}),
        ({"shared_api_key": ["user"], "admin_key": "boss"}, {"user"}, {"boss"}),
    ],
)
async def test_each_method_needs_its_own_kind_of_key(tiny_model, keys, may_generate, may_operate):
    async def passes(*calls):
        results = await asyncio.gather(*calls, return_exceptions=True)
        errors = [type(result) for result in results if isinstance(result, Exception)]
        assert errors in ([], [AuthenticationError] * len(calls))
        return not errors

    async with grpc_gateway(ScriptedBackend(lambda _: []), tiny_model, **keys) as gateway:
        for key in (None, "user", "boss"):
            async with AsyncClient(gateway.address, api_key=key) as c:
                uses = c.generate("Hi"), anext(c.stream("Hi")), c.tokenize("Hi"), c.model_info()
                assert await passes(*uses) == (key in may_generate)
                assert await passes(c.status(), c.scale(1), c.reset_cache()) == (key in may_operate)
        await health_pb2_grpc.HealthStub(gateway.channel).Check(health_pb2.HealthCheckRequest())
    assert gateway.fleet.resets == len(may_operate)
    assert gateway.heard.refusals == ["unauthenticated"] * 4 * (3 - len(may_generate))


async def test_weights_are_loaded_only_with_an_admin_key(tiny_model):
    async with grpc_gateway(
        ScriptedBackend(), tiny_model, allowed_model_dirs=[tiny_model]
    ) as open_:
        with pytest.raises(AuthenticationError, match="--admin-key"):
            await open_.client.update_weights(tiny_model)


def test_start_up_says_what_is_open_and_warns_if_that_is_to_other_machines(caplog, monkeypatch):
    assert re.match("API keys are off.*Admin service is open", keyring().describe())
    assert re.match("API keys are off.*needs the admin key", keyring(admin_key="a").describe())
    keys = keyring(api_key=["hush"], shared_api_key=["a", "b"])
    tenants = f"{keys.tenant('Bearer hush')[:8]}, shared"
    assert keys.describe() == f"API keys are on (tenants: {tenants}). The Admin service is off."
    logger = logging.getLogger("warmfleet.gateway.server")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    for values in (
        {},
        {"host": "0.0.0.0", "api_key": ["a"]},
        {"host": "0.0.0.0", "admin_key": "a"},
    ):
        assert not caplog.records
        check_gateway(GatewayOptions.parse({"grpc_port": 0, "http_port": 0, **values}))
    assert "no --api-key" in caplog.text


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca")
    issued.cert_chain_pems[0].write_to_path(folder / "cert")
    issued.private_key_pem.write_to_path(folder / "key")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = key.private_bytes(*form, serialization.BestAvailableEncryption(b"word"))
    (folder / "locked").write_bytes(locked)
    return folder


async def test_tls_serves_only_clients_that_trust_its_authority(tiny_model, pems):
    files = {"tls_cert": pems / "cert", "tls_key": pems / "key"}
    async with grpc_gateway(ScriptedBackend(), tiny_model, **files) as gateway:
        with Client(gateway.address, tls=pems / "ca") as client:
            assert (await asyncio.to_thread(client.model_info)).block_size == 16
        async with AsyncClient(gateway.address, tls=str(pems / "ca")) as client:
            assert (await client.model_info()).block_size == 16
        for tls in (False, pems / "other-ca"):
            async with AsyncClient(gateway.address, tls=tls) as client:
                with pytest.raises(UnavailableError):
                    await client.model_info()


@pytest.mark.parametrize(
    ("cert", "key", "problem"),
    [
        ("cert", None, "both"),
        ("cert", "missing", "not a file"),
        ("ca", "key", "certificate and its key"),
        ("cert", "locked", "encrypted"),
    ],
)
def test_wrong_tls_files_are_named(pems, cert, key, problem):
    with pytest.raises(ConfigError, match=problem):
        read_certificate(GatewayOptions(tls_cert=pems / cert, tls_key=key and pems / key))
