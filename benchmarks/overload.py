"""Offers a fleet ten times the load that it can carry, and watches goodput, refusals and memory."""

import argparse
import asyncio
import functools
import itertools
import random
import statistics
import time
from collections import Counter

import psutil
import reporting
import uvloop
from fleets import Served, random_tokens

from warmfleet import AsyncClient, OverloadedError, SamplingParams
from warmfleet.core.heap import settle_heap

PARAMS = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
MAX_SEQS = MAX_QUEUED = 32
PREFIXES = [random_tokens(256, seed) for seed in range(4)]
WARM_UP_S, PEAK_S, ROUNDS = 5, 20, 2


class Load:
    def __init__(self, client, gateway):
        self.client = client
        self.numbers, self.rng = itertools.count(), random.Random(0)
        self.num_done, self.refusals_s, self._one_done = 0, [], asyncio.Event()
        workers = [p for p in gateway.children(recursive=True) if "Worker" in p.name()]
        self._parts = {"workers": workers, "gateway": [gateway], "load": [psutil.Process()]}

    async def send(self):
        """Returns the time that a refusal took."""
        number = next(self.numbers)
        prompt = PREFIXES[number % 4] + self.rng.choices(range(100, 30000), k=32)
        began = time.perf_counter()
        try:
            async for _ in self.client.stream({"prompt_token_ids": prompt}, PARAMS):
                pass
        except OverloadedError:
            return time.perf_counter() - began
        self.num_done += 1
        self._one_done.set()
        return None

    async def keep_busy(self, stop):
        async def one_after_another():
            while not stop.is_set():
                if await self.send():
                    await asyncio.sleep(0.5)

        await asyncio.gather(*(one_after_another() for _ in range(MAX_SEQS + MAX_QUEUED // 2)))

    async def offer(self, rate, stop):
        async def send():
            if refusal_s := await self.send():
                self.refusals_s.append(refusal_s)

        began, numbers = time.perf_counter(), itertools.count()
        async with asyncio.TaskGroup() as requests:
            while not stop.is_set():
                await asyncio.sleep(began + next(numbers) / rate - time.perf_counter())
                requests.create_task(send())

    async def measure(self, traffic, duration_s):
        """Requests, seconds and each part's CPU seconds, once `traffic` has warmed up."""
        async with asyncio.TaskGroup() as running:
            running.create_task(traffic(stop := asyncio.Event()))
            before = await self._totals_after(WARM_UP_S)
            after = await self._totals_after(duration_s)
            stop.set()
        return after - before

    async def _totals_after(self, duration_s):
        """Requests end in clumps, so they are counted at the end of one."""
        await asyncio.sleep(duration_s)
        self._one_done.clear()
        await self._one_done.wait()
        cpu_s = {k: sum(sum(p.cpu_times()[:2]) for p in v) for k, v in self._parts.items()}
        return Counter(
            done=self.num_done, refused=len(self.refusals_s), s=time.perf_counter(), **cpu_s
        )


def show(name, spent):
    """The load comes from this process, so it competes with the fleet for the cores."""
    cores = ", ".join(f"{k} {spent[k] / spent['s']:.2f}" for k in ("workers", "gateway", "load"))
    reporting.figure(
        f"{name}: {spent['done'] / spent['s']:.2f} requests a second, "
        f"{spent['done'] / spent['workers']:.2f} a second of the workers' CPU time; "
        f"{spent['refused'] / spent['s']:.0f} refusals a second; cores: {cores}"
    )


async def run(served, duration_s):
    processes = [psutil.Process(served.process.pid), *served.descendants()]
    peak, overload = Counter(), Counter()
    async with AsyncClient(served.address) as client:
        load = Load(client, processes[0])
        for _ in range(ROUNDS):  # in turns, since a machine's speed drifts
            show("peak", spent := await load.measure(load.keep_busy, PEAK_S))
            peak += spent
            tenfold = functools.partial(load.offer, 10 * peak["done"] / peak["s"])
            show("ten times that", spent := await load.measure(tenfold, duration_s / ROUNDS))
            overload += spent
            reporting.figure(
                f"memory: {sum(p.memory_info().rss for p in processes) / 2**20:.0f} MiB"
            )
    for clock, name in ("s", "by the clock"), ("workers", "for a second of the workers' CPU time"):
        share = overload["done"] / overload[clock] / (peak["done"] / peak[clock])
        reporting.figure(f"goodput {name}: {share:.0%} of the peak")
    cuts = statistics.quantiles(load.refusals_s, n=1000)
    reporting.figure(
        f"{len(load.refusals_s)} refusals: median {cuts[499] * 1e3:.1f} ms, "
        f"99.9th percentile {cuts[998] * 1e3:.1f} ms, longest {max(load.refusals_s) * 1e3:.1f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of overload, in all")
    duration_s = parser.parse_args().seconds
    flags = ["--workers", 2, "--num-blocks", 256, "--max-num-seqs", MAX_SEQS // 2]
    flags += ["--speculation", "off"]
    with Served("serve", *flags, "--max-queued-requests", MAX_QUEUED) as served:
        settle_heap()
        uvloop.run(run(served, duration_s))


if __name__ == "__main__":
    main()
