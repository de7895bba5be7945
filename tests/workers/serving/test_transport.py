"""The transport alone, between pools in host memory and pools that only copies reach."""

import asyncio
import contextlib
import socket
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from support.fake_runner import FakeRunner
from support.wired import until
from warmfleet.cache.events import DEVICE, HOST
from warmfleet.wire import bulk
from warmfleet.wire.channels import Credentials
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.runner.base import HostBlocks
from warmfleet.workers.serving import transport
from warmfleet.workers.serving.transport import BlockTransport

NUM_BLOCKS, BLOCK_BYTES = 32, 256
ALL = np.arange(NUM_BLOCKS, dtype=np.int32)
PLAIN, SECURE = Credentials.create(), Credentials.create(tls=True)


@pytest.fixture
async def new_rank(monkeypatch):
    """Its blocks are random, and four make a chunk."""
    monkeypatch.setattr(transport, "CHUNK_BYTES", 4 * BLOCK_BYTES)
    rng = np.random.default_rng(0)

    def make(credentials=PLAIN, in_host=True, host="127.0.0.1"):
        runner = FakeRunner(NUM_BLOCKS)
        if in_host:
            pool = np.empty((NUM_BLOCKS, BLOCK_BYTES), np.uint8)
            runner = SimpleNamespace(info=runner.info, blocks=HostBlocks(pool))
        store = BlockStore(runner, NUM_BLOCKS * BLOCK_BYTES / 2**30)
        for _ in "ab":
            store.offload(ALL, ALL)
            store.write(ALL, rng.integers(1, 256, (NUM_BLOCKS, BLOCK_BYTES), np.uint8))
        (carrier := BlockTransport(store, credentials, host)).start()
        stack.push_async_callback(carrier.close)
        return SimpleNamespace(store=store, transport=carrier, address=carrier.address)

    async with contextlib.AsyncExitStack() as stack:
        yield make


def on_device(rank, block_ids=ALL):
    return rank.store.read(np.full(len(block_ids), DEVICE, np.uint8), block_ids)


def pull(puller, address, places=ALL, stop=None):
    tiers, targets = np.full(len(places), DEVICE, np.uint8), ALL[: len(places)]
    return puller.transport.fetch(address, tiers, places, targets, stop or asyncio.Event())


@pytest.mark.parametrize("credentials", [PLAIN, SECURE], ids=["plain", "tls"])
@pytest.mark.parametrize(("from_host", "to_host"), [(True, True), (True, False), (False, True)])
async def test_blocks_of_any_tier_arrive_and_no_others_change(
    new_rank, credentials, from_host, to_host
):
    source, puller = new_rank(credentials, from_host), new_rank(credentials, to_host)
    rng, stop = np.random.default_rng(1), asyncio.Event()
    for count in (0, 1, 4, 13, 32):
        for order in (np.sort, np.array):
            tiers = rng.choice([DEVICE, HOST], count).astype(np.uint8)
            places, targets = (order(rng.permutation(ALL)[:count]) for _ in "ab")
            expected = on_device(puller)
            expected[targets] = source.store.read(tiers, places)
            arrived = await puller.transport.fetch(source.address, tiers, places, targets, stop)
            assert arrived == count
            np.testing.assert_array_equal(on_device(puller), expected)


async def test_an_address_may_be_ipv6(new_rank):
    try:
        source = new_rank(host="::1")
    except OSError:
        pytest.skip("This machine has no IPv6.")
    assert await pull(new_rank(), source.address) == NUM_BLOCKS


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (PLAIN, Credentials.create()),
        (SECURE, replace(SECURE, secret="another")),
        (SECURE, Credentials(SECURE.secret)),
        (SECURE, replace(Credentials.create(tls=True), secret=SECURE.secret)),
    ],
    ids=["secret", "secret under tls", "no tls", "certificate"],
)
async def test_only_a_rank_of_the_same_fleet_gets_blocks(new_rank, theirs, ours):
    source = new_rank(theirs)
    assert await pull(new_rank(ours), source.address) == 0
    assert await pull(new_rank(theirs), source.address) == NUM_BLOCKS


@pytest.mark.parametrize("place", [-1, NUM_BLOCKS])
async def test_places_that_do_not_exist_are_refused(new_rank, place):
    assert await pull(new_rank(), new_rank().address, np.array([0, place], np.int32)) == 0


@pytest.mark.parametrize("fault", ["damage", "death"])
async def test_a_bad_chunk_leaves_none_of_its_bytes_in_the_pool(new_rank, monkeypatch, fault):
    source, puller, send = new_rank(), new_rank(), bulk.BulkConnection.send
    before, third = on_device(puller), on_device(source)[8:12]

    def spoil(connection, data):
        if not np.array_equal(data, third):
            return send(connection, data)
        send(connection, ~data if fault == "damage" else data[:2])
        if fault == "death":
            raise ConnectionError
        return None

    monkeypatch.setattr(bulk.BulkConnection, "send", spoil)
    assert await pull(puller, source.address) == 8
    expected = np.concatenate([on_device(source)[:8], 0 * third, before[12:]])
    np.testing.assert_array_equal(on_device(puller), expected)


@pytest.mark.parametrize("credentials", [PLAIN, SECURE], ids=["plain", "tls"])
async def test_a_silent_peer_is_given_up(new_rank, monkeypatch, credentials):
    monkeypatch.setattr(bulk, "TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert await pull(new_rank(credentials), f"127.0.0.1:{silent.getsockname()[1]}") == 0


async def test_a_silent_caller_is_dropped_and_makes_room(new_rank, monkeypatch):
    monkeypatch.setattr(bulk, "MAX_CALLERS", 1)
    source = new_rank()
    with monkeypatch.context() as patch:
        patch.setattr(bulk, "TIMEOUT_S", 0.1)
        reader, writer = await asyncio.open_connection(*source.address.split(":"))
        assert await reader.read() == b""
        writer.close()
    assert await pull(new_rank(), source.address) == NUM_BLOCKS


async def test_a_stopped_pull_returns_only_when_it_writes_no_more(new_rank):
    puller, stop = new_rank(in_host=False), asyncio.Event()
    began, released = threading.Event(), threading.Event()
    puller.store.write = lambda *_: (began.set(), released.wait(60))
    pulling = asyncio.create_task(pull(puller, new_rank().address, stop=stop))
    await until(began.is_set)
    stop.set()
    done, _ = await asyncio.wait([pulling], timeout=0.1)
    released.set()
    assert not done and await pulling >= 4
