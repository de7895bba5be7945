"""Gaps between a stream's tokens beside arriving long prompts, with and without a prefill worker.

Both fleets have as many workers and the default chunk size, and get the same prompts at the same
times. Short chats keep streaming throughout. The gaps are those of all streams, the long prompts'
own included. With `--prefill-workers 0` it runs only the fleet that has no split.
"""

import argparse
import asyncio
import itertools
import os
import random
import time

import numpy as np
import reporting
from fleets import Served, random_tokens

from warmfleet import AsyncClient, SamplingParams
from warmfleet.core.options import DEFAULT_MODEL

CHAT_PROMPT_TOKENS, CHAT_TOKENS, ANSWER_TOKENS = 16, 128, 32


async def time_tokens(client, prompt, max_tokens):
    """When the request was sent, and then when each of its tokens came."""
    params = SamplingParams(temperature=1, seed=0, max_tokens=max_tokens, ignore_eos=True)
    times = [time.perf_counter()]
    async for chunk in client.stream({"prompt_token_ids": prompt}, params):
        times += [time.perf_counter()] * len(chunk.token_ids)
    return np.array(times)


async def measure(address, arguments):
    async with AsyncClient(address, timeout=600) as client:
        warm_ups = [
            time_tokens(client, random_tokens(arguments.prompt_tokens, ("warm", n)), 4)
            for n in range(2)
        ]
        alone_s = min(times[1] - times[0] for times in await asyncio.gather(*warm_ups))
        arguments.interval = arguments.interval or alone_s / arguments.load
        chats, is_over = [], False

        async def chat(user):
            for turn in itertools.takewhile(lambda _: not is_over, itertools.count()):
                length = CHAT_TOKENS if turn else CHAT_TOKENS * (user + 1) // arguments.streams
                prompt = random_tokens(CHAT_PROMPT_TOKENS, (user, turn))
                chats.append(await time_tokens(client, prompt, length))

        async def ask(number, share):
            await asyncio.sleep(2 + share * arguments.prompts * arguments.interval)
            prompt = random_tokens(arguments.prompt_tokens, number)
            return await time_tokens(client, prompt, ANSWER_TOKENS)

        chatting = asyncio.gather(*map(chat, range(arguments.streams)))
        rng = random.Random(0)
        long = await asyncio.gather(*(ask(n, rng.random()) for n in range(arguments.prompts)))
        is_over, end = True, time.perf_counter()
        await chatting
    start = min(times[0] for times in long)
    gaps = [np.diff(t[1:])[(t[2:] > start) & (t[1:-1] < end)] for t in (*chats, *long)]
    return {
        "gap between tokens": np.concatenate(gaps),
        "a long prompt's first token": [times[1] - times[0] for times in long],
        "from there to its second": [times[2] - times[1] for times in long],
        "a chat's first token": [t[1] - t[0] for t in chats if start < t[0] < end],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--source", help="a checkout of another release, to serve from")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--prefill-workers", type=int, default=1)
    parser.add_argument("--streams", type=int, default=8, help="of short chats")
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--prompt-tokens", type=int, default=1500)
    parser.add_argument("--load", type=float, default=0.7, help="of the prompts, in workers")
    parser.add_argument("--interval", type=float, help="mean seconds between them, instead")
    arguments = parser.parse_args()
    tails = []
    source = arguments.source
    where = {"cwd": source, "env": os.environ | {"PYTHONPATH": source}} if source else {}
    for count in sorted({0, arguments.prefill_workers}):
        flags = ["--workers", arguments.workers, "--prefill-workers", count, "--num-blocks", 2048]
        with Served("serve", arguments.model, *flags, **where) as served:
            results = asyncio.run(measure(served.address, arguments))
        reporting.heading(
            f"--prefill-workers {count}, a long prompt every {arguments.interval:.1f} s"
        )
        table = reporting.Table("seconds", "count", "median", "mean", "p99", "longest")
        for name, seconds in results.items():
            figures = np.median(seconds), np.mean(seconds), np.quantile(seconds, 0.99), max(seconds)
            table.row(name, len(seconds), *figures)
        tails.append(np.quantile(results["gap between tokens"], 0.99))
    if arguments.prefill_workers:
        reporting.figure(f"The split divides the 99th-percentile gap by {tails[0] / tails[1]:.1f}.")


if __name__ == "__main__":
    main()
