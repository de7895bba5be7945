"""What cache advice adds to a gateway's CPU time for a request, and what it costs the store.

One gateway process serves two gRPC ports, with advice and without, and they take turns. The
controller, the store and two workers that have no model run in processes of their own. Tokens that
take no time share messages, so a real gateway works more for each request, and the share is less.

How many tokens share a message varies with scheduling, so `added` comes with its quartiles. `alone`
is steadier: the same notes sent to the same store with nothing else running, as a share of the time
without. It leaves out the message that ends a stream whose last token came before its advice.
"""

import asyncio
import contextlib
import ctypes
import itertools
import random
import statistics
import time
from pydoc_data.topics import topics

import reporting
import uvloop
from ceilings import NUM_WORKERS, OPTIONS, SPEC, controller, spawn
from fleets import random_tokens, start_grpc
from null_runner import NullRunner

from warmfleet import AsyncClient, CacheReport, SamplingParams
from warmfleet.api.arguments import chat_requests, prompt_requests
from warmfleet.api.request import Chat
from warmfleet.controller.store.link import StoreLink
from warmfleet.controller.store.service import StoreService
from warmfleet.controller.store.table import RecordTable
from warmfleet.core.options import DEFAULT_MODEL, GatewayOptions
from warmfleet.core.tasks import wait_until
from warmfleet.fleet.router import Router
from warmfleet.frontend import frontend as module
from warmfleet.frontend.advising import Advising, prompt_note
from warmfleet.frontend.prepare import Preparer
from warmfleet.gateway.metrics.exporter import Metrics
from warmfleet.models import open_checkpoint
from warmfleet.wire.channels import Credentials
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.serving.server import WorkerServer

ROUND_S, ROUNDS = 0.4, 9
WORDS = " ".join(topics.values()).split()
RNG, NUMBERS = random.Random(0), itertools.count()


def text(num_words):
    start = RNG.randrange(len(WORDS) - num_words)
    return " ".join(WORDS[start : start + num_words])


RULES = text(500)
TURNS = [{"role": role, "content": text(100)} for role in ["user", "assistant"] * 5]


def long_chat():
    system = {"role": "system", "content": f"Request {next(NUMBERS)}. {RULES}"}
    return [system, *TURNS, {"role": "user", "content": text(20)}]


WORKLOADS = {  # a prompt, and the length of its answer
    "long chat with an id at its head": (long_chat, 64),
    "short chat": (lambda: [{"role": "user", "content": text(40)}], 64),
    "1,024 new token ids": (lambda: {"prompt_token_ids": random_tokens(1024, next(NUMBERS))}, 16),
    "the same, with one token out": (
        lambda: {"prompt_token_ids": random_tokens(1024, next(NUMBERS))},
        1,
    ),
}


class NoAdvising:
    is_pending = False

    def on_start(self, report):
        pass

    def on_end(self, answer):
        pass

    async def advice(self):
        return None


async def store(credentials):
    service = StoreService(RecordTable(), credentials, "127.0.0.1")
    await service.start()
    return service, service.address


async def worker(credentials, controller_address, slot):
    runner = NullRunner(RunnerInfo(SPEC, 49152, 100_000, 16, 8192, "no model"))
    server = WorkerServer(runner, OPTIONS, credentials, "127.0.0.1")
    await server.start(slot, slot + 1)
    server.follow(controller_address)
    return server, server.address


async def gateway(credentials, controller_address, store_address):
    router = Router(SPEC, OPTIONS, credentials)
    router.follow(controller_address)
    await wait_until(lambda: router.num_usable_workers == NUM_WORKERS)
    link = StoreLink(credentials, lambda: asyncio.sleep(0, store_address))

    def advising(to, *arguments, **named):
        return Advising(to, *arguments, **named) if to is link.adviser else NoAdvising()

    module.Advising = advising
    checkpoint, options = open_checkpoint(DEFAULT_MODEL), GatewayOptions(grpc_port=0)
    servers = []
    for adviser in (None, link.adviser):
        frontend = module.Frontend(router, checkpoint, options, [Metrics("none", None)], adviser)
        servers.append(await start_grpc(frontend, None, options))
    return servers, [f"127.0.0.1:{server.port}" for server in servers]


def cpu_s(process):
    """psutil counts in hundredths of a second."""
    clock = ctypes.c_int()
    assert not ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


async def run_round(client, processes, make, max_tokens, in_flight):
    """Each process's µs for a request, and the share of the requests that got advice."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, cache_salt="a")
    advised, ends_s, before = [], time.monotonic() + ROUND_S, list(map(cpu_s, processes))

    async def send():
        while time.monotonic() < ends_s:
            chunks = [chunk async for chunk in client.stream(make(), params)]
            advised.append(chunks[-1].cache_advice is not None)

    await asyncio.gather(*(send() for _ in range(in_flight)))
    await asyncio.sleep(0.07)  # The last notes are still to be sent.
    spent = [cpu_s(process) - was for process, was in zip(processes, before, strict=True)]
    return *(each / len(advised) * 1e6 for each in spent), statistics.mean(advised)


async def alone_us(adviser, preparer, make, max_tokens, in_flight):
    costs, params, answer = [], SamplingParams(), random_tokens(max_tokens, 0)
    for _ in range(ROUNDS):
        prompts = [make() for _ in range(in_flight)]
        is_chat = isinstance(prompts[0], list)
        requests = (
            chat_requests(prompts, params, Chat([]))
            if is_chat
            else prompt_requests(prompts, params, None)
        )
        wave, began_s, advisings = list(map(preparer.prepare, requests)), time.process_time(), []
        for prepared in wave:
            note = prompt_note(next(NUMBERS), bytes(16), prepared, 0)
            advisings.append(Advising(adviser, note, prepared, preparer.tokenizer, 16, True))
            advisings[-1].on_start(CacheReport(miss_new=len(prepared.tokens)))
        for advising in advisings:
            await advising.advice()
            advising.on_end(answer)
        await asyncio.sleep(0.07)
        costs.append((time.process_time() - began_s) / in_flight * 1e6)
    return statistics.median(costs)


async def measure(processes, addresses, link):
    preparer, works = Preparer(open_checkpoint(DEFAULT_MODEL)), WORKLOADS.items()
    table = reporting.Table(
        "request", "in flight", "µs without", "added (quartiles)", "alone", "store's µs", "advised"
    )
    async with AsyncClient(addresses[0]) as plain, AsyncClient(addresses[1]) as advised:
        for (name, work), in_flight in itertools.product(works, (16, 1)):
            rounds = [
                [await run_round(each, processes, *work, in_flight) for each in (plain, advised)]
                for _ in range(1 + ROUNDS)
            ][1:]
            rows = ((off[0], *on[1:]) for off, on in rounds)
            without, in_store, share = map(statistics.median, zip(*rows, strict=True))
            low, added, high = statistics.quantiles(on[0] / off[0] - 1 for off, on in rounds)
            alone = await alone_us(link.adviser, preparer, *work, in_flight) / without
            table.row(
                name,
                in_flight,
                round(without),
                f"{added:.1%} ({low:.0%}, {high:.0%})",
                f"{alone:.1%}",
                round(in_store),
                f"{share:.0%}",
            )
    await link.close()


def main():
    credentials = Credentials.create()
    with contextlib.ExitStack() as stack:
        _, controller_address = spawn(stack, controller, credentials)
        store_process, store_address = spawn(stack, store, credentials)
        for slot in range(NUM_WORKERS):
            spawn(stack, worker, credentials, controller_address, slot)
        process, addresses = spawn(stack, gateway, credentials, controller_address, store_address)
        link = StoreLink(credentials, lambda: asyncio.sleep(0, store_address))
        uvloop.run(measure([process, store_process], addresses, link))


if __name__ == "__main__":
    main()
