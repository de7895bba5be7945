"""What the controller and a gateway can carry over real gRPC, with workers that have no model.

Each part has a process of its own. On a small machine they compete for cores, so each rate is also
given for a second of that process's own CPU time.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import statistics
import time

import psutil
import reporting
import uvloop
from fleets import random_tokens, start_grpc, submission_of, submit_to
from null_runner import NullRunner

from warmfleet import AsyncClient, SamplingParams
from warmfleet.controller.service import ControllerService
from warmfleet.controller.state import ControllerState
from warmfleet.core.options import DEFAULT_MODEL, FleetOptions, GatewayOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import wait_until
from warmfleet.fleet.router import ControllerLink, Router
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.metrics.exporter import Metrics
from warmfleet.models import open_checkpoint
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import Sampling
from warmfleet.wire.placement import PlaceRequest
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.serving.server import WorkerServer

SPEC = FleetSpec("none", "none", "none", 16, 1, 8192)
OPTIONS = FleetOptions(max_num_seqs=2560, hang_timeout=60)
NUM_WORKERS, NUM_STREAMS, STREAM_TOKENS, STEP_S = 2, 5000, 500, 0.05
NUM_PLACEMENTS, PLACED_TOKENS = 20_000, 2048


class PacedRunner(NullRunner):
    """A busy GPU's pace for large steps; no time at all for a lone request."""

    def launch(self, plan):
        if len(plan.context_lens) > 1:
            time.sleep(STEP_S)
        return super().launch(plan)


async def controller(credentials):
    state = ControllerState("cache-aware", SPEC.block_size, OPTIONS.hang_timeout)
    service = ControllerService(state, credentials, "127.0.0.1")
    await service.start()
    return service, service.address


async def worker(credentials, controller_address, slot):
    runner = PacedRunner(RunnerInfo(SPEC, 49152, 100_000, 16, 8192, "no model"))
    server = WorkerServer(runner, OPTIONS, credentials, "127.0.0.1")
    await server.start(slot, slot + 1)
    server.follow(controller_address)
    return server, server.address


async def gateway(credentials, controller_address):
    router = Router(SPEC, OPTIONS, credentials)
    router.follow(controller_address)
    await wait_until(lambda: router.num_usable_workers == NUM_WORKERS)
    options = GatewayOptions(grpc_port=0, max_queued_requests=NUM_STREAMS)
    frontend = Frontend(router, open_checkpoint(DEFAULT_MODEL), options, [Metrics("none", None)])
    server = await start_grpc(frontend, None, options)
    return server, f"127.0.0.1:{server.port}"


def run_part(pipe, start, *arguments):
    async def main():
        _kept_alive, address = await start(*arguments)
        pipe.send(address)
        await asyncio.Future()

    uvloop.run(main())


def spawn(stack, start, *arguments):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_part, args=(theirs, start, *arguments))
    process.start()
    stack.callback(process.kill)
    theirs.close()
    return psutil.Process(process.pid), ours.recv()


@contextlib.contextmanager
def rate_of(what, count, process):
    began, cpu_s = time.perf_counter(), sum(process.cpu_times()[:2])
    yield
    wall_s, cpu_s = time.perf_counter() - began, sum(process.cpu_times()[:2]) - cpu_s
    reporting.figure(
        f"{what}: {count / wall_s:,.0f} a second; {count / cpu_s:,.0f} a second of its CPU"
    )


async def time_first_tokens(credentials, controller_address, address):
    """Through the gateway and the controller, and in turn straight to a worker."""
    router = Router(SPEC, OPTIONS, credentials)
    router.follow(controller_address)
    await wait_until(lambda: router.num_usable_workers == NUM_WORKERS)
    params = SamplingParams(temperature=0, max_tokens=1)
    async with AsyncClient(address) as client:
        for length, pause_s in itertools.product((16, 1024), (0.002, 0.02)):
            through_s, direct_s = [], []
            for seed in range(100):
                chunks = client.stream(
                    {"prompt_token_ids": random_tokens(length, (seed, pause_s))}, params
                )
                await asyncio.sleep(pause_s)
                began = time.perf_counter()
                await anext(chunks)
                through_s.append(time.perf_counter() - began)
                await anext(chunks, None)
                submission = submission_of(
                    SPEC, random_tokens(length, (pause_s, seed)), Sampling(1)
                )
                await asyncio.sleep(pause_s)
                began = time.perf_counter()
                await submit_to(router, 0, submission).done
                direct_s.append(time.perf_counter() - began)
            through, direct = (statistics.median(each) * 1e3 for each in (through_s, direct_s))
            what = f"first token, {length} tokens in, after {pause_s * 1e3:.0f} ms of rest"
            reporting.figure(f"{what}: {through:.2f} ms; {direct:.2f} ms directly")
    await router.close()


async def count_placements(credentials, process, address, in_flight):
    prompts = [random_tokens(PLACED_TOKENS, seed) for seed in range(200)]
    hashes = [submission_of(SPEC, prompt, Sampling(1)).hashes for prompt in prompts]
    keys, answered, done = iter(range(NUM_PLACEMENTS)), [], asyncio.Event()

    def ask():
        if (key := next(keys, None)) is not None:
            link.ask(PlaceRequest(key, hashes[key % len(hashes)], PLACED_TOKENS, 100))

    def on_answer(key, placement):
        assert placement is not None
        answered.append(key)
        link.release(key)
        done.set() if len(answered) == NUM_PLACEMENTS else ask()

    link = ControllerLink(lambda members: None, on_answer)
    running = asyncio.create_task(link.run(credentials, address, 60))
    await wait_until(lambda: link.up)
    with rate_of(f"placements, {in_flight} in flight", NUM_PLACEMENTS, process):
        for _ in range(in_flight):
            ask()
        await done.wait()
    running.cancel()


async def count_tokens(process, address):
    params = SamplingParams(temperature=0, max_tokens=STREAM_TOKENS, ignore_eos=True)

    async def read(client, seed):
        prompt = {"prompt_token_ids": random_tokens(16, seed)}
        return [len(chunk.token_ids) async for chunk in client.stream(prompt, params)]

    async with AsyncClient(address) as client:
        with rate_of(f"tokens, {NUM_STREAMS} streams", NUM_STREAMS * STREAM_TOKENS, process):
            sizes = await asyncio.gather(*(read(client, seed) for seed in range(NUM_STREAMS)))
    assert all(sum(stream) == STREAM_TOKENS for stream in sizes)
    reporting.figure(
        f"tokens in a message: {NUM_STREAMS * STREAM_TOKENS / sum(map(len, sizes)):.1f}"
    )


def main():
    credentials = Credentials.create()
    with contextlib.ExitStack() as stack:
        controller_process, controller_address = spawn(stack, controller, credentials)
        for slot in range(NUM_WORKERS):
            spawn(stack, worker, credentials, controller_address, slot)
        gateway_process, address = spawn(stack, gateway, credentials, controller_address)
        uvloop.run(time_first_tokens(credentials, controller_address, address))
        for in_flight in (1, 64):
            uvloop.run(
                count_placements(credentials, controller_process, controller_address, in_flight)
            )
        uvloop.run(count_tokens(gateway_process, address))


if __name__ == "__main__":
    main()
