"""Blocks that cross between workers over real sockets."""

import asyncio
import threading
import time

import grpc
import pytest

from support.fake_runner import expected_tokens
from support.wired import Wired, prompt_of, submission_of, submit_to, until
from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.bulk import BulkConnection
from warmfleet.wire.generation import Sampling
from warmfleet.wire.placement import PullSource
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.serving import transport
from warmfleet.workers.serving.transport import BlockTransport

FOUR = Sampling(max_tokens=4)
PROMPT = prompt_of(16 * 12 + 1)
ONE_BLOCK_A_CHUNK = {"block_bytes": transport.CHUNK_BYTES, "num_blocks": 32}


def run_on(fleet, slot, prompt=PROMPT, source=None, wait_s=0.0):
    pull = source and PullSource(source, len(prompt) // 16, wait_s)
    return submit_to(fleet.router, slot, submission_of(fleet.spec, prompt, FOUR), pull)


async def pull_prompt(fleet):
    await run_on(fleet, 0)
    return await run_on(fleet, 1, source=fleet.workers[0].address)


async def test_blocks_of_a_70b_model_arrive_within_the_cap_on_bytes_in_flight(monkeypatch):
    block_bytes, in_flight, peaks = 16 * 320 * 1024, [], []
    receive_chunk = BlockTransport._receive_chunk

    def counted(self, connection, block_ids):
        in_flight.append(len(block_ids) * block_bytes)
        peaks.append(sum(in_flight))
        try:
            receive_chunk(self, connection, block_ids)
        finally:
            in_flight.pop()

    monkeypatch.setattr(BlockTransport, "_receive_chunk", counted)
    monkeypatch.setattr(transport, "MAX_BYTES_IN_FLIGHT", 2 * block_bytes)
    async with Wired(runner={"block_bytes": block_bytes, "num_blocks": 128}) as fleet:
        prompts = [prompt_of(len(PROMPT), seed) for seed in range(3)]
        await asyncio.gather(*[run_on(fleet, 0, prompt) for prompt in prompts])
        source = fleet.workers[0].address
        answers = await asyncio.gather(*[run_on(fleet, 1, p, source) for p in prompts])
        assert [a.tokens[0] for a in answers] == [expected_tokens(p, FOUR) for p in prompts]
        assert [answer.report.hit_peer for answer in answers] == [192] * 3
        assert block_bytes < max(peaks) <= transport.MAX_BYTES_IN_FLIGHT
        await fleet.settle()


async def test_a_pull_waits_for_a_prefix_that_the_peer_is_still_computing():
    slow = {"before_run": lambda plan: time.sleep(0.2), "max_num_batched_tokens": 64}
    async with Wired(runner=slow) as fleet:
        first = run_on(fleet, 0)
        second = run_on(fleet, 1, source=fleet.workers[0].address, wait_s=30)
        assert (await second).tokens == (await first).tokens
        assert second.report.hit_peer == 192


async def test_a_damaged_chunk_is_computed_and_those_before_it_are_kept(monkeypatch):
    send = BulkConnection.send

    def damage_the_sixth(self, data):
        is_sixth = bytes(data)[:8] == PROMPT[5 * 16].to_bytes(8, "little")
        send(self, ~data if is_sixth else data)

    monkeypatch.setattr(BulkConnection, "send", damage_the_sixth)
    async with Wired(runner=ONE_BLOCK_A_CHUNK) as fleet:
        answer = await pull_prompt(fleet)
        assert answer.tokens == [expected_tokens(PROMPT, FOUR)]
        assert answer.report.hit_peer == 5 * 16
        await fleet.settle()


async def test_a_pull_from_a_peer_that_is_gone_falls_back_to_computing():
    async with Wired() as fleet:
        source = fleet.workers[0].address
        await fleet.stop_worker(0)
        answer = await run_on(fleet, 1, source=source)
        assert answer.tokens == [expected_tokens(PROMPT, FOUR)]
        assert answer.report.num_cached_tokens == 0
        assert (await fleet.stats())[0].failed_pulls == 1


@pytest.fixture
def held_reads(monkeypatch):
    """Reads at the source begin, and end only once the test lets them."""
    begun, released, read = threading.Event(), threading.Event(), BlockStore.read

    def held(self, *arguments):
        begun.set()
        released.wait(30)
        return read(self, *arguments)

    monkeypatch.setattr(BlockStore, "read", held)
    yield begun, released
    released.set()


async def test_steps_go_on_during_a_pull_and_cancelling_it_frees_both_sides(held_reads):
    begun, released = held_reads
    async with Wired() as fleet:
        await run_on(fleet, 0)
        pulling = run_on(fleet, 1, source=fleet.workers[0].address)
        await until(begun.is_set)
        assert (await run_on(fleet, 1, [1, 2])).tokens == [expected_tokens([1, 2], FOUR)]
        assert not pulling.starts
        pulling.ticket.cancel()
        await fleet.settle()
        assert (await fleet.stats())[1].cached_blocks == 0
        released.set()


async def test_blocks_read_under_a_lease_that_ended_are_not_trusted(held_reads):
    begun, released = held_reads
    async with Wired() as fleet:
        await run_on(fleet, 0)
        pulling = run_on(fleet, 1, source=fleet.workers[0].address)
        await until(begun.is_set)
        await asyncio.wrap_future(fleet.workers[0].engine.reset_cache())
        released.set()
        assert (await pulling).report.hit_peer == 0
        assert pulling.tokens == [expected_tokens(PROMPT, FOUR)]


@pytest.mark.parametrize("metadata", [(), (("warmfleet-secret", "0" * 64),)])
async def test_every_internal_method_demands_the_fleets_secret(metadata):
    async with Wired(workers=1) as fleet:
        for service in pb.DESCRIPTOR.services_by_name.values():
            server = fleet.controller if service.name == "ControllerService" else fleet.workers[0]
            async with grpc.aio.insecure_channel(server.address) as channel:
                for method in service.methods:
                    call = channel.unary_stream(f"/{service.full_name}/{method.name}")
                    status = await call(b"", metadata=metadata).code()
                    assert status == grpc.StatusCode.UNAUTHENTICATED, method.name


async def test_with_internal_tls_a_plain_connection_fails():
    async with Wired(workers=1, internal_tls=True) as fleet:
        async with grpc.aio.insecure_channel(fleet.controller.address) as channel:
            call = channel.unary_unary("/warmfleet.internal.v1.ControllerService/GetIndex")
            status = await call(b"", metadata=fleet.credentials.metadata).code()
        assert status == grpc.StatusCode.UNAVAILABLE
