"""What eight LoRA adapters of rank 16 in one batch cost, beside none.

The adapters have random values in every linear layer. One runner takes each step with and without
them in turn. A figure is the median of those pairs' ratios, in the process's CPU time.
"""

import argparse
import statistics
import time
from dataclasses import replace

import numpy as np
import reporting

from warmfleet.core.options import DEFAULT_MODEL, EngineOptions
from warmfleet.models.lora import Adapter, Factors
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.probes import probe_step
from warmfleet.workers.start.build import build_runner

NUM_ADAPTERS, RANK, TARGET = 8, 16, 0.25
PROMPT_TOKENS, OUTPUT_TOKENS = 256, 128
BATCHES = (8, 32, 64)


def random_adapter(targets, seed):
    rng = np.random.default_rng(seed)

    def values(*shape):
        return (rng.random(shape, np.float32) - np.float32(0.5)) / 50

    modules = {
        name: Factors(values(RANK, inputs), values(outputs, RANK), 2.0)
        for name, (outputs, inputs) in targets.items()
    }
    return Adapter(str(seed), modules)


def step_of(info, count, num_new, num_tokens):
    """No sequence shares a block, and none asks for log-probabilities."""
    width = -(-num_tokens // info.spec.block_size)
    tables = np.arange(count * width, dtype=np.int32).reshape(count, width)
    plan = probe_step(info, [num_new] * count, [num_tokens] * count, tables)
    return replace(plan, sampling=replace(plan.sampling, logprob_rows=None))


def compare(runner, plan, rounds, clock):
    """Seconds without adapters, and the share that they add."""
    slots = np.arange(len(plan.context_lens), dtype=np.int32) % NUM_ADAPTERS

    def seconds(each):
        started = clock()
        run_step(runner, each)
        return clock() - started

    pairs = [(seconds(plan), seconds(replace(plan, adapters=slots))) for _ in range(1 + rounds)][1:]
    return statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    context = PROMPT_TOKENS + OUTPUT_TOKENS // 2
    options = EngineOptions(
        model=arguments.model,
        dtype=arguments.dtype,
        num_blocks=max(BATCHES) * context // 16,
        enable_lora=True,
        max_loras=NUM_ADAPTERS,
        max_lora_rank=RANK,
    )
    runner = build_runner(options)
    info, loads = runner.info, []
    clock = time.perf_counter if info.finishes_late else time.process_time
    for slot in range(NUM_ADAPTERS):
        adapter, started = random_adapter(info.adapters.targets, slot), clock()
        runner.load_adapter(slot, adapter)
        loads.append(clock() - started)
    reporting.figure(
        f"{info.description}; filling a slot takes {statistics.median(loads) * 1e3:.0f} ms"
    )
    # Pages that nothing has written are all one page, which would flatter attention.
    if runner.blocks.in_host is not None:
        runner.blocks.in_host[:] = 0

    chunk = PROMPT_TOKENS // 4
    plan = step_of(info, NUM_ADAPTERS, chunk, PROMPT_TOKENS // 2 + chunk // 2)
    chunk_s, prefill = compare(runner, plan, max(1, arguments.rounds // 3), clock)
    reporting.figure(
        f"prefill of {len(plan.token_ids)} tokens: {chunk_s * 1e3:.0f} ms, {prefill:+.0%}"
    )
    request = f"requests of {PROMPT_TOKENS} + {OUTPUT_TOKENS}"
    table = reporting.Table("batch", "decoding step", "with adapters", request, "target")
    for count in BATCHES:
        step_s, decode = compare(runner, step_of(info, count, 1, context), arguments.rounds, clock)
        times = chunk_s * count * PROMPT_TOKENS / len(plan.token_ids), step_s * OUTPUT_TOKENS
        whole = np.average([prefill, decode], weights=times)
        verdict = "met" if whole < TARGET else "MISSED"
        table.row(count, f"{step_s * 1e3:.1f} ms", f"{decode:+.0%}", f"{whole:+.0%}", verdict)


if __name__ == "__main__":
    main()
