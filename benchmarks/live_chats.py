"""Multi-turn chats that fit two workers' pools together but not one, on the real model.

Two fleets, cache-aware and round robin, take each round of turns one after the other. Their
recorded traces then go through the simulator.
"""

import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import reporting
from fleets import Served, random_tokens, warmfleet

from warmfleet import AsyncClient, SamplingParams

ROUTINGS = ["cache-aware", "round-robin"]
NUM_CHATS, NUM_TURNS, CONCURRENCY = 8, 8, 2
OPENING_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 256, 16, 8
NUM_BLOCKS = 144  # The chats grow to 224 blocks, and are past 144 from their second turn on.


class Chats:
    def __init__(self, client):
        self.client = client
        self.histories = [random_tokens(OPENING_TOKENS, chat) for chat in range(NUM_CHATS)]
        self.ttfts_s, self.cached_tokens, self.prompt_tokens = [], 0, 0

    async def take_round(self, turn):
        order = iter(random.Random(turn).sample(range(NUM_CHATS), NUM_CHATS))

        async def user():
            for chat in order:
                await self.take_turn(chat, turn)

        await asyncio.gather(*(user() for _ in range(CONCURRENCY)))

    async def take_turn(self, chat, turn):
        history = self.histories[chat]
        history += random_tokens(QUESTION_TOKENS, (chat, turn))
        params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
        sent_at, ttft_s = time.perf_counter(), None
        async for chunk in self.client.stream({"prompt_token_ids": list(history)}, params):
            ttft_s = ttft_s or time.perf_counter() - sent_at
            history += chunk.token_ids
        self.ttfts_s.append(ttft_s)
        self.cached_tokens += chunk.usage.cached_tokens
        self.prompt_tokens += chunk.usage.prompt_tokens


async def chat(fleets):
    async with contextlib.AsyncExitStack() as stack:
        runs = [Chats(await stack.enter_async_context(AsyncClient(f.address))) for f in fleets]
        for turn in range(NUM_TURNS):
            for run in runs:
                await run.take_round(turn)
        return runs, (await runs[0].client.status()).workers[0].stats


def main():
    with tempfile.TemporaryDirectory() as folder:
        traces = [Path(folder) / f"{routing}.jsonl" for routing in ROUTINGS]
        size = ["--workers", 2, "--num-blocks", NUM_BLOCKS]
        serve = ["serve", *size, "--speculation", "off"]
        with contextlib.ExitStack() as stack:
            fleets = [
                stack.enter_context(Served(*serve, "--routing", r, "--record-trace", trace))
                for r, trace in zip(ROUTINGS, traces, strict=True)
            ]
            runs, stats = asyncio.run(chat(fleets))
        rates = ["--prefill-tokens-per-s", stats.prefill_tokens_per_s]
        rates += ["--decode-tokens-per-s", stats.decode_tokens_per_s]
        table = reporting.Table("routing", "mean time to first token", "hit rate", "simulated")
        for routing, trace, run in zip(ROUTINGS, traces, runs, strict=True):
            simulated = warmfleet("simulate", trace, *size, *rates, "--routing", routing, "--json")
            table.row(
                routing,
                f"{statistics.mean(run.ttfts_s):.3f} s",
                run.cached_tokens / run.prompt_tokens,
                json.loads(simulated.stdout)["hit_rate"],
            )


if __name__ == "__main__":
    main()
