"""How many returning sessions find their blocks on the device, with and without prefetching.

    python benchmarks/prefetch.py agents.jsonl [--tier disk] [--blocks 2000 4000]

It replays a trace through one real engine, whose runner, copies and clock are made up. A block
stands for 512 tokens of the trace, and holds 8. The made-up device prefills 20,000 tokens a second,
decodes 60 for each sequence, and has 128 KiB of KV a token. It copies from host memory at 25 GB/s,
and from the disk at 5 GB/s. A request *returns* if an earlier one had at least half of its prompt.
"""

import argparse
import heapq
import itertools
import math
import tempfile
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np
import reporting

from warmfleet.cache.reuse_hints import END_TURN, TOOL_USE
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.simulator.trace import read_trace
from warmfleet.wire.generation import Sampling, Submission
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.kv.disk import RankDisk
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.runner.base import FinishedLaunch, RunnerInfo
from warmfleet.workers.runner.plan import StepResult

BLOCK_SIZE = 8
BLOCK_BYTES = 16
PREFILL_TOKENS_PER_S = 20_000
DECODE_TOKENS_PER_S = 60
OUTPUT_SCALE = 16  # An answer is cut by less than a prompt, so that a step stays short.
BYTES_PER_TOKEN = 2**17
BYTES_PER_S = {"host": 25e9, "disk": 5e9}
HOST_BLOCKS = 64_000
PLAIN_TOKEN = 0
LAST_TOKENS = {END_TURN: 1, TOOL_USE: 2}
FULL_LOAD = 8  # times the trace's own rate


class Machine:
    """Stands in for the runner, its blocks and the mover, and keeps the clock."""

    in_host = None

    def __init__(self, trace, num_blocks):
        self.scale = trace.block_size // BLOCK_SIZE  # the trace's tokens for each of ours
        self.now_s = 0.0
        self.copies = []  # a heap, by when each ends
        self._serials = itertools.count()
        self._block_bytes = trace.block_size * BYTES_PER_TOKEN
        self.blocks = self
        spec = FleetSpec("made up", "float32", "none", BLOCK_SIZE, 1, 2**12)
        self.info = RunnerInfo(spec, 4, num_blocks, BLOCK_BYTES, 128, "none", finishes_late=True)
        # By a request's seed: where its answer ends, and with which token.
        self.last_positions = np.zeros(len(trace.requests), np.int64)
        self.last_tokens = np.array([LAST_TOKENS.get(each.ending, 3) for each in trace.requests])

    def launch(self, plan):
        counts = np.diff(plan.query_starts)
        self.now_s += self.scale * int(counts[counts > 1].sum()) / PREFILL_TOKENS_PER_S
        if (counts == 1).any():
            self.now_s += OUTPUT_SCALE / DECODE_TOKENS_PER_S
        seeds = plan.sampling.seeds
        is_last = plan.sampling.positions >= self.last_positions[seeds]
        token_ids = np.where(is_last, self.last_tokens[seeds], PLAIN_TOKEN).astype(np.int32)
        return FinishedLaunch(lambda rules: StepResult(token_ids))

    def offload(self, block_ids, host_blocks):
        return self.copy(len(block_ids), "host")

    restore = offload

    def read(self, *arguments):
        pass

    write = read

    def copy(self, num_blocks, tier, result=None):
        ends_s = self.now_s + num_blocks * self._block_bytes / BYTES_PER_S[tier]
        heapq.heappush(self.copies, (ends_s, next(self._serials), done := Future(), result))
        return done

    def end_copies(self):
        while self.copies and self.copies[0][0] <= self.now_s:
            *_, done, result = heapq.heappop(self.copies)
            done.set_result(result)


class TimedDisk:
    """Makes each call to real files at once, and answers it by the made-up clock."""

    def __init__(self, disk, machine):
        self._disk, self._machine = disk, machine
        self.id, self.take_events = disk.id, disk.take_events

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._disk, name)(*arguments).result()
            return self._machine.copy(result if name == "load" else 0, "disk", result)

        return call


@dataclass
class Outcome:
    on_device: float  # the share of returning requests that waited for no copy and missed nothing
    local_tokens: float  # the share of their reusable tokens that were on the device
    waited_s: float  # for copies, by the mean returning request
    prefetched: int
    prefetch_hits: int
    duration_s: float
    cpu_s: float


def submission_of(index, request, machine):
    num_tokens = max(1, request.num_prompt_tokens // machine.scale)
    num_new = max(1, round(request.num_output_tokens / OUTPUT_SCALE))
    machine.last_positions[index] = num_tokens + num_new - 1
    sampling = Sampling(num_new, seed=index, stop_token_ids=tuple(LAST_TOKENS.values()))
    hashes = request.hashes[: num_tokens // BLOCK_SIZE]
    prompt = np.zeros(num_tokens, np.int32)
    submission = Submission(index, "", prompt, bytes(16), hashes, sampling)
    return replace(submission, call_token_ids=(LAST_TOKENS[TOOL_USE],))


def count_reusable(trace):
    """Returns how many leading blocks of each returning request an earlier one had, by index."""
    seen, counts = set(), {}
    for index, request in enumerate(trace.requests):
        names = request.hashes[: (request.num_prompt_tokens - 1) // trace.block_size, 0].tolist()
        count = sum(1 for _ in itertools.takewhile(seen.__contains__, names))
        if count and 2 * count >= len(names):
            counts[index] = count
        seen.update(request.hashes[:, 0].tolist())
    return counts


def run(engine, machine, trace):
    """Replays the trace, and returns each request's `Start`."""
    arrivals = list(enumerate(trace.requests))[::-1]
    starts, num_ended = {}, 0
    while num_ended < len(trace.requests):
        machine.end_copies()
        while arrivals and arrivals[-1][1].arrival_s <= machine.now_s:
            engine.submit(submission_of(*arrivals.pop(), machine))
        output = engine.step()
        engine.take_news()
        assert not output.failures, output.failures
        starts.update({start.key: start for start in output.starts})
        num_ended += len(output.ends)
        if not engine.is_busy and num_ended < len(trace.requests):
            timeout_s = engine.idle_timeout_s
            next_s = math.inf if timeout_s is None else machine.now_s + timeout_s + 1e-9
            next_s = min(next_s, arrivals[-1][1].arrival_s if arrivals else math.inf)
            next_s = min(next_s, machine.copies[0][0] if machine.copies else math.inf)
            assert next_s < math.inf, "the engine is stuck"
            machine.now_s = max(machine.now_s, next_s)
    return starts


def replay(trace, num_blocks, tier, prefetches):
    machine = Machine(trace, num_blocks)
    with tempfile.TemporaryDirectory() as directory:
        path = directory if tier == "disk" else None
        options = EngineOptions(speculation="off", max_num_seqs=64, disk_cache_dir=path)
        disk = RankDisk.open(BlockStore(machine), options)
        engine = Engine(
            machine,
            options,
            machine,
            HOST_BLOCKS if tier == "host" else 0,
            disk=disk and TimedDisk(disk, machine),
            clock=lambda: machine.now_s,
            prefetches=prefetches,
        )
        began_s = time.process_time()
        starts = run(engine, machine, trace)
        cpu_s = time.process_time() - began_s
    reusable = count_reusable(trace)
    wanted = np.array(list(reusable.values())) * BLOCK_SIZE
    local = np.array([starts[index].report.hit_local for index in reusable])
    stats = engine.stats()
    return Outcome(
        on_device=float(np.mean(local >= wanted - 1)),
        local_tokens=float(np.minimum(local, wanted).sum() / wanted.sum()),
        waited_s=float(np.mean([sum(starts[index].fetch_s.values()) for index in reusable])),
        prefetched=stats.prefetched_blocks,
        prefetch_hits=stats.prefetch_hit_blocks,
        duration_s=machine.now_s,
        cpu_s=cpu_s,
    )


def compare(trace, sizes, tier):
    reporting.heading(f"Returning requests, with the rest of the cache in the {tier} tier")
    table = reporting.Table(
        "device blocks", "prefetching", "wholly on the device", "tokens on the device",
        "wait for copies, ms", "blocks prefetched", "then reused",
    )  # fmt: skip
    for size, prefetches in itertools.product(sizes, (False, True)):
        seen = replay(trace, size, tier, prefetches)
        table.row(
            size, "on" if prefetches else "off", seen.on_device, seen.local_tokens,
            round(1000 * seen.waited_s), seen.prefetched, seen.prefetch_hits,
        )  # fmt: skip


def measure_cost(trace, size, tier):
    reporting.heading(f"At full load: {FULL_LOAD} times the trace's rate, {size:,} device blocks")
    table = reporting.Table("prefetching", "requests a second", "blocks prefetched", "host CPU, s")
    for prefetches in (False, True):
        seen = replay(trace.sped_up(FULL_LOAD), size, tier, prefetches)
        rate = len(trace.requests) / seen.duration_s
        table.row("on" if prefetches else "off", rate, seen.prefetched, seen.cpu_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace")
    parser.add_argument("--tier", choices=BYTES_PER_S, default="host")
    parser.add_argument("--blocks", type=int, nargs="+", default=[2000, 4000])
    parser.add_argument("--requests", type=int, help="replay only the first so many")
    given = parser.parse_args()
    whole = read_trace(given.trace)
    chosen = replace(whole, requests=whole.requests[: given.requests])
    compare(chosen, given.blocks, given.tier)
    measure_cost(chosen, given.blocks[0], given.tier)
