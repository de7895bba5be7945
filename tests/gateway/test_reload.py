"""SIGHUP changes the keys and the certificate of a gateway that goes on serving."""

import asyncio
import contextlib
import logging
import os
import pty
import signal
import ssl
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
import trustme

from support.grpc_gateway import ScriptedFleet
from support.scripted import ScriptedBackend
from warmfleet import AsyncClient, AuthenticationError, UnavailableError
from warmfleet.cli.serve import Hangups
from warmfleet.core.config_file import OptionSources
from warmfleet.core.options import ServeOptions
from warmfleet.core.tasks import Tasks, wait_until
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.catalog import Catalog, ServedFleet
from warmfleet.gateway.grpc_server import serve_grpc
from warmfleet.gateway.http_app import Probes, build_app
from warmfleet.gateway.http_exchange import RouteContext
from warmfleet.gateway.http_server import serve_http
from warmfleet.gateway.reload import Reloader
from warmfleet.models import open_checkpoint

ENDINGS = ("Reloaded.", "Nothing was reloaded.")


@pytest.fixture
def serve(tiny_model, tmp_path, caplog, monkeypatch):
    """Starts both ports from a config file's text, with what `serve` does on SIGHUP."""
    logger = logging.getLogger("warmfleet.gateway.reload")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    config = tmp_path / "fleet.yaml"

    async def reload(text):
        """Returns the records that it logged."""
        config.write_text(text)
        caplog.clear()
        signal.raise_signal(signal.SIGHUP)
        async with asyncio.timeout(60):
            await wait_until(lambda: any(message in ENDINGS for message in caplog.messages))
        return [record for record in caplog.records if record.name == logger.name]

    @contextlib.asynccontextmanager
    async def start(text, **flags):
        config.write_text(text)
        sources = OptionSources(ServeOptions, config, {"grpc_port": 0, "http_port": 0, **flags})
        options = sources.read()
        access, fleet, tasks = GatewayAccess(options), ScriptedFleet(), Tasks()
        frontend = Frontend(ScriptedBackend(), open_checkpoint(tiny_model), options)
        catalog = Catalog([ServedFleet.of(frontend, fleet, options)])
        catalog.reload = Reloader(options, sources, access).reload
        context = RouteContext(catalog, access.keyring)
        app = build_app(context, Probes(lambda: True, render_metrics=None), options)
        async with contextlib.AsyncExitStack() as stack:
            grpc = await serve_grpc(catalog, options, access)
            stack.push_async_callback(grpc.stop)
            http = await serve_http(app, options, access)
            stack.push_async_callback(http.stop)
            tasks.start(Hangups(None).run(catalog.reload))
            stack.push_async_callback(tasks.close)
            stack.callback(asyncio.get_running_loop().remove_signal_handler, signal.SIGHUP)
            yield SimpleNamespace(
                grpc=f"127.0.0.1:{grpc.port}",
                http=f"127.0.0.1:{http.port}",
                reload=reload,
                config=config,
            )

    return start


async def succeeds(call, refusal):
    try:
        await call
    except refusal:
        return False
    return True


async def opened_by(gateway, key):
    """Returns what the key opens, on which both ports must agree."""
    headers = {"authorization": f"Bearer {key}"}
    async with (
        AsyncClient(gateway.grpc, api_key=key) as grpc,
        httpx.AsyncClient(base_url=f"http://{gateway.http}", headers=headers, timeout=60) as http,
    ):
        has_api = (await http.get("/v1/models")).is_success
        has_admin = (await http.post("/reset_prefix_cache")).is_success
        assert await succeeds(grpc.model_info(), AuthenticationError) == has_api
        assert await succeeds(grpc.reset_cache(), AuthenticationError) == has_admin
    return {name for name, is_open in [("api", has_api), ("admin", has_admin)] if is_open}


async def test_new_keys_work_and_removed_ones_stop_even_on_an_open_connection(serve):
    async with (
        serve("api-key: [old, kept]\nadmin-key: old-boss") as gateway,
        AsyncClient(gateway.grpc, api_key="old") as connected,
    ):
        await connected.model_info()
        (record,) = await gateway.reload("api-key: [kept]\nshared-api-key: new\nadmin-key: boss")
        assert record.message == "Reloaded."
        with pytest.raises(AuthenticationError):
            await connected.model_info()
        expected = {"old": set(), "old-boss": set(), "kept": {"api"}, "new": {"api"}}
        for key, opened in (expected | {"boss": {"admin"}}).items():
            assert await opened_by(gateway, key) == opened


async def test_a_wrong_or_half_written_file_changes_nothing(serve):
    async with serve("api-key: old\nadmin-key: boss") as gateway:
        for text, cause in [
            ("", "No API key would be left"),
            ("admin-key: boss", "No API key would be left"),
            ("api-key: [new", "not valid YAML"),
            ("api-key: new\nadmin-key: new", "must differ"),
            ("api-key: new\ntls-cert: missing.pem\ntls-key: missing.pem", "not a file"),
        ]:
            (record,) = await gateway.reload(text)
            assert record.message == "Nothing was reloaded." and cause in record.cause
            assert await opened_by(gateway, "old") == {"api"}
            assert await opened_by(gateway, "new") == set()


async def test_a_reload_can_close_an_open_gateway_but_never_open_it(serve):
    async with serve("") as gateway:
        await gateway.reload("admin-key: boss")
        (record,) = await gateway.reload("")
        assert "No admin key would be left" in record.cause
        assert await opened_by(gateway, "anything") == {"api"}


async def test_what_a_reload_cannot_apply_is_named(serve):
    async with serve("api-key: old", admin_key="by-flag") as gateway:
        kept, stale, _ = await gateway.reload("api-key: new\nadmin-key: in-file\ndtype: half")
        assert "stay as they are: --admin-key" in kept.message
        assert stale.options == ["--dtype"]
        assert await opened_by(gateway, "by-flag") == {"admin"}
        assert await opened_by(gateway, "new") == {"api"}


async def test_new_connections_get_the_new_certificate_on_both_ports(serve, tmp_path):
    pem = tmp_path / "server.pem"

    def issue(name, key_type):
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", key_type=key_type)
        issued.private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(tmp_path / name)

    async def is_trusted_by(name):
        trust = ssl.create_default_context(cafile=tmp_path / name)
        async with (
            AsyncClient(gateway.grpc, tls=tmp_path / name) as grpc,
            httpx.AsyncClient(verify=trust, timeout=60) as http,
        ):
            over_http = await succeeds(http.get(f"https://{gateway.http}/live"), httpx.ConnectError)
            assert await succeeds(grpc.model_info(), UnavailableError) == over_http
        return over_http

    # OpenSSL keeps one certificate for each type of key, so the old one could linger.
    issue("old", trustme.KeyType.ECDSA)
    text = f"tls-cert: {pem}\ntls-key: {pem}"
    async with serve(text) as gateway:
        issue("new", trustme.KeyType.RSA)
        assert [await is_trusted_by(name) for name in ("old", "new")] == [True, False]
        await gateway.reload(text)
        assert [await is_trusted_by(name) for name in ("old", "new")] == [False, True]

        pem.write_text("half written")
        for changed, cause in [(text, "not a PEM certificate"), ("", "TLS on or off")]:
            (record,) = await gateway.reload(changed)
            assert cause in record.cause
        assert await is_trusted_by("new")


ON_A_TERMINAL = """
import os, signal, sys
from warmfleet.cli.serve import Hangups
from warmfleet.cli.runtime import run
from warmfleet.core.tasks import first_of

async def reload():
    print("reloaded", flush=True)
    os._exit(0)

async def main(interrupt):
    hangups = Hangups(interrupt)
    async def announce():
        print("ready", flush=True)
        await hangups.run(reload)
    await first_of(interrupt.wait(), announce())
    print("stopped")

os.open(sys.argv[1], os.O_RDWR)  # The first terminal that a session opens becomes its own.
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[2]))
run(main)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it takes a terminal in Linux's way")
@pytest.mark.parametrize(("handler", "outcome"), [("SIG_DFL", "stopped"), ("SIG_IGN", "reloaded")])
def test_a_terminal_that_closes_stops_the_command_unless_it_is_under_nohup(handler, outcome):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", ON_A_TERMINAL, os.ttyname(theirs), handler]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            os.close(theirs)
            os.close(ours)
            assert child.communicate(timeout=60)[0] == f"{outcome}\n"
        finally:
            child.kill()
