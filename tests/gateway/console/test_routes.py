import asyncio
import re
import time
from types import SimpleNamespace

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse

from support.monitoring import fleet_status
from support.timelines import ended_request
from warmfleet.controller.store.timeline_table import TimelineTable
from warmfleet.core.errors import AuthenticationError, UnavailableError, WarmfleetError
from warmfleet.core.options import GatewayOptions
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.console import overview
from warmfleet.gateway.console.routes import console_routes

ADMIN = {"authorization": "Bearer root"}
OPTIONS = {
    "admin_key": "root",
    "tenants": {
        "search": {"api-keys": ["secret-1"]},
        "idle": {"api-keys": ["secret-2"], "weight": 3},
    },
}


class Fleet:
    """Stands for a `ServedFleet`, and for its admin and its store."""

    name = "chat"
    frontend = SimpleNamespace(info=SimpleNamespace(name="chat", block_size=16))

    def __init__(self):
        self.admin = self.store = self.timelines = self
        self.table = TimelineTable()
        self.table.add([ended_request(arrived_unix_s=time.time())])

    async def status(self):
        return fleet_status(1)

    async def pins(self, tenant):
        return []

    async def activity(self, window_s, block_size):
        return self.table.activity(window_s, block_size)


def connect(fleet, **options):
    def on_error(request, error):
        return JSONResponse(str(error), 401 if isinstance(error, AuthenticationError) else 400)

    catalog = SimpleNamespace(
        fleets=[fleet], listed=["broken", "chat"], problems={"broken": "It has no weights."}
    )
    routes = console_routes(catalog, Keyring(GatewayOptions(**options)))
    app = Starlette(routes=routes, exception_handlers={WarmfleetError: on_error})
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


@pytest.mark.parametrize("path", ["/console", "/console/api/overview", "/console/api/requests"])
@pytest.mark.parametrize("key", [None, "secret-1"])
async def test_without_the_admin_key_nothing_of_the_fleet_is_shown(path, key):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    for options in (OPTIONS, {"api_key": ["secret-1"]}):
        response = await connect(Fleet(), **options).get(path, headers=headers)
        assert response.status_code == 401 and "chat" not in response.text


async def test_with_no_keys_it_is_open_and_every_file_that_it_names_is_served():
    client = connect(Fleet())
    page = await client.get("/console")
    assert page.status_code == 200
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    assert "unsafe" not in page.headers["content-security-policy"]
    for path in [*re.findall(r'(?:src|href)="([^#"]+)"', page.text), "console/plotly.min.js"]:
        asset = (await client.get(f"/{path}")).raise_for_status()
        again = await client.get(f"/{path}", headers={"if-none-match": asset.headers["etag"]})
        assert asset.content and again.status_code == 304
    for name in ("missing.js", "routes.py", "..%2Froutes.py"):
        assert (await client.get(f"/console/{name}")).status_code == 404


async def test_the_overview_lists_busy_and_idle_tenants_without_their_keys():
    response = await connect(Fleet(), **OPTIONS).get("/console/api/overview", headers=ADMIN)
    search, idle = response.json()["tenants"]
    assert (search["traffic"]["requests"], search["cache_held"]) == (1, 0.3)
    assert (idle["tenant"], idle["limits"]["weight"]) == ("idle", 3)
    assert "secret" not in response.text


async def test_a_model_that_is_not_up_gives_its_reason_and_a_wrong_period_is_named():
    client = connect(Fleet())
    shown = (await client.get("/console/api/overview?model=broken")).json()
    assert shown["health"] == {"level": "down", "notes": ["It has no weights."]}
    assert [model["name"] for model in shown["models"]] == ["broken", "chat"]
    refused = await client.get("/console/api/overview?window=7")
    assert refused.status_code == 400 and "window" in refused.text


async def test_parts_that_do_not_answer_leave_the_rest(monkeypatch):
    async def refuse(*_):
        raise UnavailableError("No supervisor.")

    monkeypatch.setattr(overview, "READ_TIMEOUT_S", 0.01)
    fleet = Fleet()
    fleet.pins = refuse
    fleet.activity = lambda *_: asyncio.Event().wait()
    shown = (await connect(fleet).get("/console/api/overview")).json()
    assert set(shown["unavailable"]) == {"activity", "pins"}
    assert len(shown["workers"]) == 2 and shown["health"]["level"] == "degraded"
