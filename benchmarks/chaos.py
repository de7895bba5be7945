"""Kills and stops workers and the controller under streaming traffic, and checks every answer.

Exits non-zero if a request fails, an answer differs from that of an undisturbed run, a block stays
in use, or the index does not equal the pools at the end.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import signal
import statistics
import sys
import time

from fleets import Served

from warmfleet import AsyncClient, SamplingParams, StructuredOutputsParams, WarmfleetError
from warmfleet.core.options import DEFAULT_MODEL

HANG_TIMEOUT_S = 3
CONCURRENCY = 12
FAULTS = [
    ("worker", signal.SIGKILL),
    ("controller", signal.SIGKILL),
    ("worker", signal.SIGSTOP),
    ("worker", signal.SIGKILL),
    ("controller", signal.SIGSTOP),
]
PREFIX = "A guide to the rivers, mountains and old towns of the world, for curious travellers. " * 2
TOPICS = ["The Nile", "The Alps", "Kyoto", "Lake Baikal"]
PLACE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "height_m": {"type": "integer"}},
    "required": ["name", "height_m"],
}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9, "seed": 1, "stop": [" which is", "\n\n"]},
    {"temperature": 0.7, "seed": 2, "frequency_penalty": 0.8, "repetition_penalty": 1.2},
    {"temperature": 1.0, "top_k": 20, "seed": 3, "n": 2},
    {"temperature": 0.5, "seed": 4, "structured_outputs": StructuredOutputsParams(json=PLACE)},
]
CASES = list(itertools.product(TOPICS, SETTINGS))


async def stream(client, case, on_chunk=lambda: None):
    """Each choice's tokens, text and finish reason."""
    topic, settings = CASES[case]
    params = SamplingParams(max_tokens=24, **settings)
    choices = [[[], "", None] for _ in range(params.n)]
    async for chunk in client.stream(f"{PREFIX}\n{topic}", params):
        choice = choices[chunk.index]
        choice[:] = choice[0] + chunk.token_ids, choice[1] + chunk.text, chunk.finish_reason
        on_chunk()
    return choices


async def wait_for(client, condition):
    async with asyncio.timeout(240):
        while not condition(status := await client.status()):
            await asyncio.sleep(0.1)
    return status


def is_clean(status):
    return status.is_whole and all(
        not worker.stats.running_blocks and worker.indexed_blocks == worker.stats.cached_blocks
        for worker in status.workers
    )


async def disturb(client, rng, part, number):
    """Returns how long the fleet took to be whole again."""
    status = await wait_for(client, lambda status: status.is_whole)
    busy = [worker for worker in status.workers if worker.stats.num_running] or status.workers
    pid = (status.controller if part == "controller" else rng.choice(busy)).pid
    os.kill(pid, number)
    began = time.monotonic()
    await wait_for(
        client, lambda s: s.is_whole and pid not in [p.pid for p in (s.controller, *s.workers)]
    )
    return time.monotonic() - began


async def run(served, num_streams, num_faults):
    rng, slots = random.Random(0), asyncio.Semaphore(CONCURRENCY)
    results = {"streams": 0, "failed": 0, "different": 0}
    recoveries = {}
    async with AsyncClient(served.address, timeout=600) as client:
        references = await asyncio.gather(*(stream(client, case) for case in range(len(CASES))))

        async def check(case, flowing):
            async with slots:
                try:
                    results["different"] += (
                        await stream(client, case, flowing.set) != references[case]
                    )
                except WarmfleetError as error:
                    print(f"failed: {error}", file=sys.stderr)
                    results["failed"] += 1
                results["streams"] += 1

        for fault in range(num_faults):
            flowing = asyncio.Event()
            numbers = range(
                num_streams * fault // num_faults, num_streams * (fault + 1) // num_faults
            )
            streams = asyncio.gather(*(check(n % len(CASES), flowing) for n in numbers))
            await asyncio.wait_for(flowing.wait(), 240)
            part, number = FAULTS[fault % len(FAULTS)]
            recovery_s = await disturb(client, rng, part, number)
            recoveries.setdefault(f"{part} {number.name}", []).append(recovery_s)
            await streams
        index = (await wait_for(client, is_clean)).controller.index

    moves = [r for r in served.records() if r["message"].startswith("Moving a request")]
    return results | {
        "faults": num_faults,
        "failovers": len(moves),
        "index_repairs": index.gap_repairs + index.drift_repairs,
        "whole_again_s": {
            kind: {"median": round(statistics.median(times), 1), "most": round(max(times), 1)}
            for kind, times in recoveries.items()
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--hang-timeout", type=float, default=HANG_TIMEOUT_S)
    arguments = parser.parse_args()
    flags = ["--workers", 2, "--dtype", "float32", "--num-blocks", 96]
    with Served(
        "serve", arguments.model, *flags, "--hang-timeout", arguments.hang_timeout
    ) as served:
        results = asyncio.run(run(served, arguments.streams, arguments.faults))
    print(json.dumps(results, indent=2))
    sys.exit(bool(results["failed"] or results["different"]))


if __name__ == "__main__":
    main()
