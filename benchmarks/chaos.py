"""Kills and stops workers and the controller under streaming traffic, and checks every answer.

The fleet has speculation, host and disk tiers, two adapters, a prefill worker and autoscaling, and
the results count how much each was used. It runs in bfloat16. Exits non-zero if a request fails, an
answer's tokens or log-probabilities differ in any bit from those of one plain undisturbed worker, a
block stays in use, or the index does not equal the pools at the end.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import reporting
from fleets import Served

from warmfleet import AsyncClient, SamplingParams, StructuredOutputsParams, WarmfleetError
from warmfleet.core.options import DEFAULT_MODEL

HANG_TIMEOUT_S = 3
CONCURRENCY = 12
MIN_WORKERS, MAX_WORKERS = 2, 3
FAULTS = [
    ("worker", signal.SIGKILL),
    ("controller", signal.SIGKILL),
    ("worker", signal.SIGSTOP),
    ("prefill worker", signal.SIGKILL),
    ("size", None),
    ("controller", signal.SIGSTOP),
    ("prefill worker", signal.SIGSTOP),
]
PREFIX = (
    "A guide to the rivers, mountains and old towns of the world, for curious travellers. " * 10
)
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
ADAPTERS = ["first", "second"]
CASES = list(zip(itertools.product(TOPICS, SETTINGS), itertools.cycle([None, *ADAPTERS])))
USES = {
    "drafted_tokens": lambda worker: worker.stats.drafted_tokens,
    "host_tokens": lambda worker: worker.stats.prompt_tokens.hit_host,
    "disk_blocks_read": lambda worker: worker.stats.disk_read_blocks,
    "pulled_blocks": lambda worker: worker.stats.pulled_blocks,
    "adapter_loads": lambda worker: worker.stats.adapter_loads,
    "preemptions": lambda worker: worker.stats.preemptions,
}
last_seen = {}  # each worker's status, by slot and epoch


async def stream(client, case, salt=None, on_chunk=lambda: None):
    """Each choice's tokens, log-probabilities, text and finish reason."""
    (topic, settings), adapter = CASES[case]
    params = SamplingParams(max_tokens=24, logprobs=2, **settings)
    prompt = {"prompt": f"{PREFIX}\n{topic}", "cache_salt": salt}
    choices = [{"tokens": [], "logprobs": [], "text": ""} for _ in range(params.n)]
    async for chunk in client.stream(prompt, params, model=adapter):
        choice = choices[chunk.index]
        choice["tokens"] += chunk.token_ids
        choice["logprobs"] += chunk.logprobs
        choice["text"] += chunk.text
        choice["finish_reason"] = chunk.finish_reason
        on_chunk()
    return choices


async def wait_for(client, condition):
    async with asyncio.timeout(600):
        while True:
            status = await client.status()
            last_seen.update({(each.id, each.epoch): each for each in status.workers if each.stats})
            if condition(status):
                return status
            await asyncio.sleep(0.1)


def is_clean(status):
    return status.is_whole and all(
        (stats := worker.stats)
        and not stats.running_blocks
        and worker.indexed_blocks == stats.cached_blocks + stats.host_cached_blocks
        for worker in status.workers
    )


async def disturb(client, status, rng, part, number):
    """Returns how long the fleet took to be whole again."""
    began, victim = time.monotonic(), None
    if part == "size":
        await client.scale(MIN_WORKERS + MAX_WORKERS - status.wanted_workers)
    else:
        prefill, *others = status.workers
        busy = [worker for worker in others if worker.stats and worker.stats.num_running] or others
        parts = {"controller": status.controller, "prefill worker": prefill}
        victim = parts.get(part, rng.choice(busy)).pid
        with contextlib.suppress(ProcessLookupError):  # The fleet has just shrunk.
            os.kill(victim, number)
    await wait_for(
        client, lambda s: s.is_whole and victim not in [p.pid for p in (s.controller, *s.workers)]
    )
    return time.monotonic() - began


async def answer_all(served):
    async with AsyncClient(served.address, timeout=600) as client:
        return await asyncio.gather(*(stream(client, case) for case in range(len(CASES))))


async def run(served, references, num_streams, num_faults):
    rng, slots = random.Random(0), asyncio.Semaphore(CONCURRENCY)
    results = {"streams": 0, "failed": 0, "different": 0, "logprobs_compared": 0}
    recoveries = {}
    async with AsyncClient(served.address, timeout=600) as client:

        async def check(number, flowing):
            # Every third prompt is new to the cache, and so is worth a prefill worker.
            case, salt = number % len(CASES), None if number % 3 else str(number)
            async with slots:
                try:
                    answer = await stream(client, case, salt, flowing.set)
                    results["logprobs_compared"] += sum(len(each["logprobs"]) for each in answer)
                    if answer != references[case]:
                        print(f"{answer} differs from {references[case]}", file=sys.stderr)
                        results["different"] += 1
                except WarmfleetError as error:
                    print(f"failed: {error}", file=sys.stderr)
                    results["failed"] += 1
                results["streams"] += 1

        for fault in range(num_faults):
            flowing = asyncio.Event()
            numbers = range(
                num_streams * fault // num_faults, num_streams * (fault + 1) // num_faults
            )
            streams = asyncio.gather(*(check(n, flowing) for n in numbers))
            await asyncio.wait_for(flowing.wait(), 600)
            part, number = FAULTS[fault % len(FAULTS)]
            status = await wait_for(client, lambda status: status.is_whole)
            recovery_s = await disturb(client, status, rng, part, number)
            recoveries.setdefault(f"{part} {number.name}" if number else part, []).append(
                recovery_s
            )
            await streams
        index = (await wait_for(client, is_clean)).controller.index

    records = served.records()
    moves = [r for r in records if r["message"].startswith("Moving a request")]
    resizes = [r for r in records if r["message"] == "Scaling."]
    uses = {name: sum(map(count, last_seen.values())) for name, count in USES.items()}
    prefills = (each.stats.generated_tokens for each in last_seen.values() if each.id == 0)
    return results | {
        "faults": num_faults,
        "failovers": len(moves),
        "index_repairs": index.gap_repairs + index.drift_repairs,
        "resizes": len(resizes),
        "used_at_least": uses | {"prefill_worker_tokens": sum(prefills)},
        "whole_again_s": {
            kind: {"median": round(statistics.median(times), 1), "most": round(max(times), 1)}
            for kind, times in recoveries.items()
        },
    }


def write_recurrent(folder):
    """A small Qwen3.5 with random weights, and the default model's tokenizer."""
    from support.checkpoints import real_model
    from support.families import write_family

    real = Path(real_model())
    vocab_size = json.loads((real / "config.json").read_text())["vocab_size"]
    write_family(folder, "qwen3.5", vocab_size=vocab_size)
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        shutil.copyfile(real / name, folder / name)
    return str(folder)


def serve_and_run(arguments, folder):
    from support.adapters import write_adapter

    model = write_recurrent(folder / "model") if arguments.recurrent else arguments.model
    plain = ["serve", model, "--dtype", "bfloat16", "--enable-lora"]
    for seed, name in enumerate(ADAPTERS):
        adapter = write_adapter(model, seed, size=0.02, target_modules=["q_proj", "down_proj"])
        plain += ["--lora-modules", f"{name}={adapter}"]
    with Served(*plain, "--speculation", "off", "--num-blocks", 512) as served:
        references = asyncio.run(answer_all(served))
    # Pools so small that blocks go through every tier.
    host_gb, disk_gb = (0.001, 0.05) if arguments.recurrent else (0.025, 2)
    flags = ["--num-blocks", 128, "--host-cache-gb", host_gb]
    flags += ["--disk-cache-dir", folder / "kv", "--disk-cache-gb", disk_gb]
    flags += ["--min-workers", MIN_WORKERS, "--max-workers", MAX_WORKERS, "--scale-down-delay", 5]
    flags += ["--prefill-workers", 1, "--hang-timeout", arguments.hang_timeout]
    with Served(*plain, *flags) as served:
        return asyncio.run(run(served, references, arguments.streams, arguments.faults))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--recurrent", action="store_true", help="generate such a model instead")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--hang-timeout", type=float, default=HANG_TIMEOUT_S)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = serve_and_run(arguments, Path(folder))
    for name, value in results.items():
        reporting.figure(f"{name}: {json.dumps(value)}")
    sys.exit(bool(results["failed"] or results["different"]))


if __name__ == "__main__":
    main()
