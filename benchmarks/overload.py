"""Offers a fleet ten times the load that it can carry, and watches goodput, refusals and memory."""

import argparse
import asyncio
import itertools
import random
import statistics
import time

import psutil
import uvloop
from fleets import Served, random_tokens

from warmfleet import AsyncClient, OverloadedError, SamplingParams
from warmfleet.core.heap import settle_heap

PARAMS = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
MAX_SEQS = MAX_QUEUED = 32
PREFIXES = [random_tokens(256, seed) for seed in range(4)]
WARM_UP_S, PEAK_S, WINDOWS = 10, 30, 10


class Load:
    def __init__(self, client):
        self.client = client
        self.numbers, self.rng = itertools.count(), random.Random(0)
        self.done_at, self.refusals_s = [], []

    async def send(self):
        number = next(self.numbers)
        prompt = PREFIXES[number % 4] + self.rng.choices(range(100, 30000), k=32)
        began = time.perf_counter()
        try:
            async for _ in self.client.stream({"prompt_token_ids": prompt}, PARAMS):
                pass
            self.done_at.append(time.perf_counter())
        except OverloadedError:
            self.refusals_s.append(time.perf_counter() - began)
            return False
        return True

    def rate(self, since, until):
        """Requests end in clumps, so it is measured from the end of one to the end of another."""
        first, last = (max(t for t in self.done_at if t <= edge) for edge in (since, until))
        ended = sum(first < t <= last for t in self.done_at)
        return ended / (last - first) if ended else 0.0

    async def watch(self, duration_s):
        """Waits that long, and on a slow machine until one more request has ended."""
        ended = len(self.done_at)
        await asyncio.sleep(duration_s)
        while len(self.done_at) == ended:
            await asyncio.sleep(0.1)
        return time.perf_counter()

    async def find_peak(self):
        until = None

        async def keep_busy():
            while until is None:
                if not await self.send():
                    await asyncio.sleep(0.5)

        async with asyncio.TaskGroup() as senders:
            for _ in range(MAX_SEQS + MAX_QUEUED // 2):
                senders.create_task(keep_busy())
            since = await self.watch(WARM_UP_S)
            until = await self.watch(PEAK_S)
        self.refusals_s.clear()
        return self.rate(since, until)

    async def offer(self, rate, duration_s):
        began = time.perf_counter()
        async with asyncio.TaskGroup() as requests:
            for number in range(int(rate * duration_s)):
                await asyncio.sleep(began + number / rate - time.perf_counter())
                requests.create_task(self.send())


class Cores:
    """Who used the machine. The load comes from this process, so it competes with the fleet."""

    def __init__(self, gateway):
        workers = [p for p in gateway.children(recursive=True) if "Worker" in p.name()]
        self._parts = {"workers": workers, "gateway": [gateway], "load": [psutil.Process()]}
        self._began, self._before = time.perf_counter(), self._seconds()

    def __str__(self):
        span_s = time.perf_counter() - self._began
        used = {part: (s - self._before[part]) / span_s for part, s in self._seconds().items()}
        return "cores: " + ", ".join(f"{part} {cores:.2f}" for part, cores in used.items())

    def _seconds(self):
        return {k: sum(sum(p.cpu_times()[:2]) for p in v) for k, v in self._parts.items()}


async def run(served, duration_s):
    processes = [psutil.Process(served.process.pid), *served.descendants()]
    async with AsyncClient(served.address) as client:
        load, cores = Load(client), Cores(processes[0])
        peak = await load.find_peak()
        print(f"peak {peak:.2f} requests/s, {cores}")
        print(f"offering {10 * peak:.0f}/s for {duration_s:.0f} s")
        offering = asyncio.create_task(load.offer(10 * peak, WARM_UP_S + duration_s))
        await asyncio.sleep(WARM_UP_S)
        began, cores = time.perf_counter(), Cores(processes[0])
        for _ in range(WINDOWS):
            since = time.perf_counter()
            await asyncio.sleep(duration_s / WINDOWS)
            share = load.rate(since, time.perf_counter()) / peak
            memory_mib = sum(process.memory_info().rss for process in processes) / 2**20
            print(f"goodput {share:.0%} of the peak, memory {memory_mib:.0f} MiB", flush=True)
        print(f"goodput in all: {load.rate(began, time.perf_counter()) / peak:.0%} of the peak")
        print(cores)
        await offering
    cuts = statistics.quantiles(load.refusals_s, n=1000)
    print(
        f"{len(load.refusals_s)} refusals: median {cuts[499] * 1e3:.1f} ms, "
        f"99.9th percentile {cuts[998] * 1e3:.1f} ms, longest {max(load.refusals_s) * 1e3:.1f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    duration_s = parser.parse_args().seconds
    flags = ["--workers", 2, "--num-blocks", 256, "--max-num-seqs", MAX_SEQS // 2]
    flags += ["--speculation", "off"]
    with Served("serve", *flags, "--max-queued-requests", MAX_QUEUED) as served:
        settle_heap()
        uvloop.run(run(served, duration_s))


if __name__ == "__main__":
    main()
