"""One tenant floods a fleet with long, unshared prompts. What is left of another's service?

The quiet tenant sends short questions after a few long prefixes, which fill a quarter of the cache.
It is measured alone, and then beside a flood of ten times what the fleet can compute. For
comparison, the same flood is then sent with the quiet tenant's own key. No tenant has a rate.

Exits non-zero unless, beside the other tenant's flood, the quiet one keeps 90% of its hit rate and
its median first token takes at most twice as long.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import sys
import time
from dataclasses import dataclass, field

import numpy as np
import reporting
from fleets import Served, random_tokens

from warmfleet import AsyncClient, OverloadedError, SamplingParams
from warmfleet.core.options import DEFAULT_MODEL

ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)
NUM_WORKERS = 2
BLOCK_SIZE = 16
NUM_PREFIXES = 4
QUESTION_TOKENS = 32
MAX_QUEUED = 32  # so that the flood fills the gateway's queue within seconds
OVERLOAD = 10
KEPT_HIT_RATE = 0.9
MAX_SLOWDOWN = 2


@dataclass
class Tally:
    first_tokens_s: list = field(default_factory=list)
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_refused: int = 0

    async def send(self, client, prompt):
        began_s = time.perf_counter()
        try:
            (result,) = await client.generate({"prompt_token_ids": prompt}, ONE_TOKEN)
        except OverloadedError:
            self.num_refused += 1
            return
        self.first_tokens_s.append(time.perf_counter() - began_s)
        self.num_prompt_tokens += len(prompt)
        self.num_cached_tokens += result.num_cached_tokens

    @property
    def hit_rate(self):
        return self.num_cached_tokens / max(1, self.num_prompt_tokens)

    def first_token_s(self, percentile):
        return float(np.percentile(self.first_tokens_s or [np.nan], percentile))


class Traffic:
    def __init__(self, arguments):
        self._long_tokens = arguments.prompt_tokens
        self._seeds = itertools.count()
        self.prefixes = [self.fresh(self._long_tokens // 2) for _ in range(NUM_PREFIXES)]

    def fresh(self, count):
        return random_tokens(count, next(self._seeds))

    async def capacity(self, client):
        """Returns the long prompts that the fleet computes in a second, when it has no other."""
        prompts = [self.fresh(self._long_tokens) for _ in range(2 * NUM_WORKERS)]
        began_s = time.perf_counter()
        await asyncio.gather(*(Tally().send(client, prompt) for prompt in prompts))
        return len(prompts) / (time.perf_counter() - began_s)

    async def flood(self, client, rate, tally):
        async with asyncio.TaskGroup() as requests:
            began_s = time.perf_counter()
            for number in itertools.count():
                await asyncio.sleep(began_s + number / rate - time.perf_counter())
                requests.create_task(tally.send(client, self.fresh(self._long_tokens)))

    async def ask(self, client, rate, duration_s):
        """Sends the quiet tenant's questions, at the same random times in every phase."""
        rng = random.Random(0)
        tally = Tally()
        end_s = time.perf_counter() + duration_s
        async with asyncio.TaskGroup() as requests:
            while time.perf_counter() < end_s:
                prompt = rng.choice(self.prefixes) + self.fresh(QUESTION_TOKENS)
                requests.create_task(tally.send(client, prompt))
                await asyncio.sleep(rng.expovariate(rate))
        return tally


async def measure(address, arguments):
    traffic = Traffic(arguments)
    async with (
        AsyncClient(address, api_key="quiet", timeout=120) as quiet,
        AsyncClient(address, api_key="loud", timeout=600) as loud,
    ):
        await asyncio.gather(*(Tally().send(quiet, prefix) for prefix in traffic.prefixes))
        capacity = await traffic.capacity(loud)
        tokens_per_s = capacity * arguments.prompt_tokens
        # The quiet tenant's new tokens are a tenth of what the fleet can compute.
        rate = 0.1 * tokens_per_s / QUESTION_TOKENS
        reporting.figure(
            f"capacity: {tokens_per_s:,.0f} prompt tokens a second; the flood offers "
            f"{OVERLOAD * capacity:.1f} prompts a second, and the quiet tenant {rate:.1f}"
        )
        table = reporting.Table(
            "the quiet tenant",
            "answered",
            "refused",
            "hit rate",
            "first token, median (s)",
            "95th percentile (s)",
            "the flood's tokens a second",
        )
        tallies = []
        phases = {"alone": None, "beside a flood": loud, "with the flood under its own key": quiet}
        for name, flooder in phases.items():
            await asyncio.gather(*(Tally().send(quiet, prefix) for prefix in traffic.prefixes))
            flooded = Tally()
            began_s = time.perf_counter()
            if flooder is not None:
                flood = asyncio.create_task(traffic.flood(flooder, OVERLOAD * capacity, flooded))
                await asyncio.sleep(arguments.seconds / 5)  # until the queue is full
            tally = await traffic.ask(quiet, rate, arguments.seconds)
            flood_rate = flooded.num_prompt_tokens / (time.perf_counter() - began_s)
            if flooder is not None:
                flood.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await flood
            times_s = [tally.first_token_s(percentile) for percentile in (50, 95)]
            counts = [len(tally.first_tokens_s), tally.num_refused]
            table.row(name, *counts, tally.hit_rate, *times_s, round(flood_rate))
            tallies.append(tally)
    return tallies[:2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompt-tokens", type=int, default=1024, help="of the flood's prompts")
    parser.add_argument("--seconds", type=float, default=25, help="for each of three phases")
    arguments = parser.parse_args()
    tenants = {name: {"api-keys": [name]} for name in ("quiet", "loud")}
    num_blocks = 4 * arguments.prompt_tokens // BLOCK_SIZE
    flags = ["--workers", NUM_WORKERS, "--num-blocks", num_blocks, "--log-level", "warning"]
    flags += ["--max-queued-requests", MAX_QUEUED, "--tenants", json.dumps(tenants)]
    with Served("serve", arguments.model, *flags) as served:
        alone, beside = asyncio.run(measure(served.address, arguments))
    kept = beside.hit_rate / alone.hit_rate
    slowdown = beside.first_token_s(50) / alone.first_token_s(50)
    print()
    reporting.figure(
        f"beside the flood: {kept:.0%} of the hit rate, and {slowdown:.2f} times the median first "
        f"token ({beside.first_token_s(95) / alone.first_token_s(95):.2f} at the 95th percentile)"
    )
    is_met = kept >= KEPT_HIT_RATE and slowdown <= MAX_SLOWDOWN and not beside.num_refused
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
