"""A rank's actor, in this process and without Ray."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from warmfleet.core.options import FleetOptions
from warmfleet.wire.channels import Credentials
from warmfleet.workers.parallel.links import Links, RankGroup, RankLostError
from warmfleet.workers.serving.actor import LoadOrder, WorkerActor

HOST = "127.0.0.1"


async def test_rank_0_admits_only_a_rank_with_the_fleets_secret(tiny_model, monkeypatch, tmp_path):
    session = SimpleNamespace(get_temp_dir=lambda: tmp_path, get_session_name=lambda: "ray")
    monkeypatch.setattr("ray.get_runtime_context", lambda: session)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: HOST)
    monkeypatch.setattr("warmfleet.wire.actor.configure_logs", lambda *_, **__: None)
    options = FleetOptions(model=tiny_model, device="cpu", tensor_parallel_size=2)
    actor = WorkerActor(options, Credentials.create(), {})
    port = await actor.free_port()

    def vote(secret):
        with contextlib.closing(Links(RankGroup(1, 2, HOST, port, secret=secret))) as links:
            return links.share("mine")

    order = LoadOrder(options, 0, (HOST, port), {}, is_trial=False)
    loading = asyncio.create_task(actor.load(order, 0, 2))
    with pytest.raises(RankLostError):
        await asyncio.to_thread(vote, "")
    assert (await asyncio.to_thread(vote, actor.credentials.secret))[1] == "mine"
    with pytest.raises(RankLostError):  # since that rank has left
        await loading
