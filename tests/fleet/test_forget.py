"""A served fleet forgets one scope in every place, and keeps the others whole."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.served import Served, eventually, warmfleet
from warmfleet import Client

pytestmark = [pytest.mark.ray, pytest.mark.slow]

MARKER = "The customer's secret is a purple giraffe. " * 12
CONFIG = """
admin-key: admin-key
tenants:
  alice: {api-keys: [alice-key]}
  bob: {api-keys: [bob-key]}
"""
GONE = ("alice", "gone")
SPARED = [("alice", "stays"), ("bob", "gone")]


def post(served, tenant, path, /, **body):
    headers = {"authorization": f"Bearer {tenant}-key"}
    return httpx.post(served.url + path, json=body, headers=headers, timeout=120, trust_env=False)


def respond(served, tenant, salt, **body):
    body = {"input": MARKER, "max_output_tokens": 16, "cache_salt": salt} | body
    return post(served, tenant, "/v1/responses", **body)


def cached_tokens(served, tenant, salt):
    """Looks for a hit, and leaves nothing behind."""
    reply = respond(served, tenant, salt, cache_store=False)
    return reply.json()["usage"]["input_tokens_details"]["cached_tokens"]


def is_stored(served, tenant, response_id):
    url = f"{served.url}/v1/responses/{response_id}"
    headers = {"authorization": f"Bearer {tenant}-key"}
    return httpx.get(url, headers=headers, trust_env=False).status_code == 200


def test_a_scope_is_forgotten_while_requests_run_and_a_worker_is_down(tiny_model, tmp_path):
    (tmp_path / "fleet.yaml").write_text(CONFIG)
    disk = tmp_path / "disk"
    options = [tiny_model, "--config", tmp_path / "fleet.yaml", "--disk-cache-dir", disk]
    options += ["--num-blocks", 256, "--host-cache-gb", 0.01, "--dtype", "float32"]

    def files():
        return set(disk.rglob("*.kv"))

    with (
        Served("serve", *options, "--workers", 2, "--gateways", 2) as served,
        Client(served.address, api_key="admin-key") as admin,
        ThreadPoolExecutor() as threads,
    ):
        ids, files_of = {}, {}
        for scope in [GONE, *SPARED]:
            before = files()
            ids[scope] = respond(served, *scope).json()["id"]
            files_of[scope] = eventually(lambda before=before: files() - before)
            assert cached_tokens(served, *scope) > 100
        line = {"prompt": MARKER, "cache_salt": "gone"}
        (tmp_path / "pin.jsonl").write_text(json.dumps(line))
        warmfleet(
            "pin", tmp_path / "pin.jsonl", "--address", served.address, "--api-key", "alice-key"
        )
        assert [pin.tenant for pin in admin.pins(of_all_tenants=True)] == ["alice"]

        # A request is on its way from a dead worker to the other when the order comes.
        endless = {"prompt": MARKER, "cache_salt": "gone", "ignore_eos": True}
        endless |= {"max_tokens": 1500, "n": 16}
        running = threads.submit(post, served, "alice", "/v1/completions", **endless)

        def busy_workers():
            return [each for each in admin.status().workers if each.stats.num_running]

        os.kill(eventually(busy_workers)[0].pid, signal.SIGKILL)
        counts = admin.forget(tenant="alice", cache_salt="gone")
        assert running.result().status_code == 400 and "forg" in running.result().text
        assert counts["stored_responses"] == counts["pinned_prompts"] == 1
        assert counts["disk_files"] >= len(files_of[GONE])

        eventually(lambda: admin.status().is_whole, 120)
        assert cached_tokens(served, *GONE) == 0
        assert not is_stored(served, "alice", ids[GONE])
        assert not admin.pins(of_all_tenants=True)
        assert not files() & files_of[GONE]
        for scope in SPARED:
            assert is_stored(served, scope[0], ids[scope]) and files_of[scope] <= files()

        # A tenant may forget its own, and nobody else's.
        assert post(served, "alice", "/v1/cache/forget", tenant="bob").status_code == 401
        assert post(served, "alice", "/v1/cache/forget", cache_salt=None).status_code == 400
        assert post(served, "admin", "/v1/cache/forget").status_code == 400
        assert "giraffe" not in served.log

    with Served("serve", *options) as served:
        assert cached_tokens(served, *GONE) == 0
        assert all(cached_tokens(served, *scope) > 100 for scope in SPARED)
        assert post(served, "alice", "/v1/cache/forget").json()["forgotten"]["disk_files"]
        assert [cached_tokens(served, *scope) > 100 for scope in SPARED] == [False, True]
        address = ("--address", served.address, "--admin-key", "admin-key")
        assert "disk files" in warmfleet("forget", "--tenant", "bob", *address).stdout
        assert not files()
