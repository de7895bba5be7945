"""Bytes a second of a prefix of 8,192 tokens of an 8B model, which is 1 GiB, beside plain copies.

A pull is timed from a request to its first token, between two workers that have a process each, a
CPU's pool and no model. Where there is a GPU, copies to and from the host tier are timed too.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import socket
import time

import numpy as np
import psutil
import reporting
import uvloop
from fleets import random_tokens, submission_of, submit_to
from null_runner import NullRunner

from warmfleet.controller.service import ControllerService
from warmfleet.controller.state import ControllerState
from warmfleet.core.options import FleetOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import wait_until
from warmfleet.fleet.router import Router
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import Sampling
from warmfleet.wire.placement import PullSource
from warmfleet.workers.cpu.machine import aligned_zeros
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.runner.base import HostBlocks, RunnerInfo
from warmfleet.workers.serving.server import WorkerServer
from warmfleet.workers.start import build

BLOCK_SIZE = 16
BLOCK_BYTES = 32 * 2 * BLOCK_SIZE * 8 * 128 * 2  # layers, keys and values, heads of 128, 16 bits
SPEC = FleetSpec("none", "none", "none", BLOCK_SIZE, 1, 2**20)
OPTIONS = FleetOptions(hang_timeout=60)


def runner_of(num_blocks, blocks):
    runner = NullRunner(RunnerInfo(SPEC, 49152, num_blocks, BLOCK_BYTES, 8192, "no model"))
    runner.blocks = blocks
    return runner


async def start_worker(credentials, controller_address, slot, num_blocks):
    pool = aligned_zeros((num_blocks + 8, BLOCK_BYTES), np.uint8)
    pool[:] = slot
    runner = runner_of(len(pool), HostBlocks(pool))
    server = WorkerServer(runner, OPTIONS, credentials, "127.0.0.1")
    await server.start(slot, slot + 1)
    server.follow(controller_address)
    return server, pool


def run_source(pipe, credentials, controller_address, num_blocks):
    async def main():
        server, pool = await start_worker(credentials, controller_address, 1, num_blocks)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            pipe.send((server.address, listener.getsockname()))
            while True:
                with (await asyncio.to_thread(listener.accept))[0] as plain:
                    await asyncio.to_thread(plain.sendall, pool[:num_blocks].reshape(-1))

    uvloop.run(main())


def receive(address, memory):
    with socket.create_connection(address) as plain:
        rest = memoryview(memory).cast("B")
        while rest:
            rest = rest[plain.recv_into(rest) :]


class Timings:
    """Of ways to move the same bytes, which take turns."""

    def __init__(self, num_bytes, *processes):
        self._num_bytes, self._processes, self._seconds = num_bytes, processes, {}

    @contextlib.contextmanager
    def of(self, name):
        before = self._now()
        yield
        self._seconds.setdefault(name, []).append(self._now() - before)

    def show(self, name, plain_name):
        ours, plain = (np.array(self._seconds[each][1:]) for each in (name, plain_name))
        for clock, unit in enumerate(["a second", "a second of both ends' CPU time"]):
            if clock == 0 or self._processes:
                rates = [self._num_bytes / np.median(s[:, clock]) / 1e9 for s in (ours, plain)]
                share = rates[0] / rates[1]
                reporting.figure(
                    f"{name}: {rates[0]:.2f} GB {unit}; {plain_name} {rates[1]:.2f}: {share:.0%}"
                )

    def _now(self):
        cpu_s = sum(sum(process.cpu_times()[:2]) for process in self._processes)
        return np.array([time.perf_counter(), cpu_s])


async def time_pulls(num_blocks, rounds, tls):
    credentials = Credentials.create(tls)
    state = ControllerState("cache-aware", BLOCK_SIZE, OPTIONS.hang_timeout)
    async with contextlib.AsyncExitStack() as stack:
        await (controller := ControllerService(state, credentials, "127.0.0.1")).start()
        stack.push_async_callback(controller.stop)
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        arguments = theirs, credentials, controller.address, num_blocks
        (process := context.Process(target=run_source, args=arguments)).start()
        stack.callback(process.kill)
        theirs.close()
        puller, pool = await start_worker(credentials, controller.address, 0, num_blocks)
        stack.push_async_callback(puller.stop)
        address, plain_address = await asyncio.to_thread(ours.recv)
        (router := Router(SPEC, OPTIONS, credentials)).follow(controller.address)
        stack.push_async_callback(router.close)
        await wait_until(lambda: router.num_usable_workers == 2)

        prompt = random_tokens(num_blocks * BLOCK_SIZE + 1, 0)
        await submit_to(router, 1, submission_of(SPEC, prompt, Sampling(1)))
        timings = Timings(num_blocks * BLOCK_BYTES, psutil.Process(), psutil.Process(process.pid))
        name = "a pull with TLS" if tls else "a pull"
        for _ in range(rounds + 1):
            with timings.of("a plain socket"):
                await asyncio.to_thread(receive, plain_address, pool[:num_blocks])
            await asyncio.wrap_future(puller.engine.reset_cache())
            pool[:, -1], submission = 0, submission_of(SPEC, prompt, Sampling(1))
            with timings.of(name):
                heard = await submit_to(router, 0, submission, PullSource(address, num_blocks))
            assert heard.report.hit_peer == pool[:, -1].sum() * BLOCK_SIZE == len(prompt) - 1
        timings.show(name, "a plain socket")


def time_host_tier(num_blocks, rounds):
    """The blocks lie anywhere. A fresh tier's slots are consecutive, and at worst no two are."""
    import torch

    from warmfleet.workers.gpu.device import Gpu
    from warmfleet.workers.torch.blocks import DeviceBlocks

    gpu, num_bytes = Gpu(0), num_blocks * BLOCK_BYTES
    pool = torch.randint(256, (2 * num_blocks, BLOCK_BYTES), dtype=torch.uint8, device=gpu.where)
    store = BlockStore(runner_of(len(pool), DeviceBlocks(pool, gpu)), 2 * num_bytes / 2**30)
    sources, targets = np.random.default_rng(0).permutation(len(pool)).astype("i4").reshape(2, -1)
    pinned, plain = gpu.host_buffer(num_bytes), pool.new_zeros(num_bytes)
    timings, kinds = Timings(num_bytes), {"consecutive": 1, "scattered": 2}
    for _ in range(rounds + 1):
        for kind, stride in kinds.items():
            slots = stride * np.arange(num_blocks, dtype=np.int32)
            pool[targets] = 0
            gpu.mark()()
            with timings.of(f"to {kind} slots"):
                store.offload(sources, slots)
            with timings.of(f"from {kind} slots"):
                store.restore(slots, targets)
            assert torch.equal(pool[sources], pool[targets])
        for way, target, source in (("to", pinned, plain), ("from", plain, pinned)):
            with timings.of(f"{way} pinned memory"), gpu.copying(way == "to"):
                target.copy_(source, non_blocking=True)
    reporting.heading(f"The host tier of {gpu.name}")
    for kind in kinds:
        for way in ("to", "from"):
            timings.show(f"{way} {kind} slots", f"{way} pinned memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=25, help="after one to warm up")
    parser.add_argument("--tls", action="store_true", help="for the pull; the socket stays plain")
    arguments = parser.parse_args()
    sizes = arguments.tokens // BLOCK_SIZE, arguments.rounds
    uvloop.run(time_pulls(*sizes, arguments.tls))
    if build.count_gpus("auto"):
        time_host_tier(*sizes)
    else:
        reporting.figure("There is no GPU for the host tier.")


if __name__ == "__main__":
    main()
