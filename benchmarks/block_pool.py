"""Times the block pool beside vLLM's, and shows that its work does not grow with its size.

    python benchmarks/block_pool.py [VLLM_PYTHON]

Both pools are full, with their blocks in shuffled order, and take turns at the same calls. Ours
records events, learns its eviction, and is charged for `register` and `mark_written` together.
vLLM's has events off, and its lookup is the bare loop over `get_cached_block`.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from time import perf_counter_ns
from types import SimpleNamespace

import numpy as np
import reporting

NUM_BLOCKS = 100_000
CHAIN_BLOCKS = 1000
SIZES = (1, 16, 256, 1000)
OPERATIONS = ("allocate", "register", "look up", "free", "touch")
ROUNDS = 15
CALLS_A_ROUND = 15
_ANSWER = "samples: "


class Ours:
    def __init__(self, num_blocks):
        from warmfleet.cache.pool import BlockPool
        from warmfleet.wire.reports import EVICTION_AGE_BOUNDS_S

        self.pool = pool = BlockPool(num_blocks, age_bounds_s=EVICTION_AGE_BOUNDS_S)
        self.allocate, self.lookup = pool.allocate, pool.lookup
        self.touch, self.free = pool.touch, pool.free
        self._random = np.random.default_rng(0)
        self._now_s = 0.0

    def between_calls(self):
        self._now_s += 0.1
        self.pool.set_time(self._now_s)
        self.pool.drain_events()

    def new_hashes(self, count):
        return self._random.integers(0, 2**64, (count, 2), np.uint64)

    def join(self, first, second):
        return np.concatenate((first, second))

    def shuffled(self, blocks):
        return self._random.permutation(blocks)

    def as_request(self, hashes):
        return hashes

    def register(self, blocks, hashes):
        self.pool.register(blocks, hashes)
        self.pool.mark_written(blocks)

    def life(self, hashes):
        pool = self.pool
        found = pool.lookup(hashes)
        pool.touch(found)
        new = pool.allocate(len(hashes) - len(found))
        pool.register(new, hashes[len(found) :])
        pool.mark_written(new)
        pool.free(np.concatenate((found, new)))
        return found


class Vllm:
    def __init__(self, num_blocks):
        from vllm.v1.core.block_pool import BlockPool

        self.pool = BlockPool(num_blocks + 1, True, 16)  # One is its null block.
        self.allocate, self.touch = self.pool.get_new_blocks, self.pool.touch
        self.between_calls = self.pool.take_events
        self._random = random.Random(0)

    def new_hashes(self, count):
        return [self._random.randbytes(32) for _ in range(count)]

    def join(self, first, second):
        return first + second

    def shuffled(self, blocks):
        return self._random.sample(blocks, len(blocks))

    def as_request(self, hashes):
        return SimpleNamespace(block_hashes=hashes)

    def register(self, blocks, request):
        self.pool.cache_full_blocks(request, blocks, 0, len(blocks), 16, 0)

    def lookup(self, hashes):
        found, groups = [], [0]
        for block_hash in hashes:
            if not (blocks := self.pool.get_cached_block(block_hash, groups)):
                break
            found.append(blocks[0])
        return found

    def free(self, blocks):
        self.pool.free_blocks(reversed(blocks))

    def life(self, request):
        pool, count = self.pool, len(request.block_hashes)
        found = self.lookup(request.block_hashes)
        pool.touch(found)
        blocks = found + pool.get_new_blocks(count - len(found))
        pool.cache_full_blocks(request, blocks, len(found), count, 16, 0)
        pool.free_blocks(reversed(blocks))
        return found


class Driver:
    """Makes the same calls on either pool."""

    def __init__(self, side, num_blocks):
        self.side, self.chains = side, []
        self._random = random.Random(0)
        blocks = side.shuffled(side.allocate(num_blocks))
        for start in range(0, num_blocks, CHAIN_BLOCKS):
            self.chains.append(side.new_hashes(CHAIN_BLOCKS))
            side.register(blocks[start : start + CHAIN_BLOCKS], side.as_request(self.chains[-1]))
            side.free(blocks[start : start + CHAIN_BLOCKS])

    def round(self):
        """Nanoseconds of each call, by its name."""
        samples = defaultdict(list)
        for size in SIZES:
            for _ in range(CALLS_A_ROUND):
                self._store(samples, size)
                self._reuse(samples, size)
                self.side.between_calls()
        for _ in range(CALLS_A_ROUND):
            self._timed(samples["a lookup that misses at once"], self.side.lookup, self._prompt(0))
            request, times = self.side.as_request(self._prompt(8, 8)), []
            if len(self._timed(times, self.side.life, request)) == 8:
                samples["a 16-block request, half cached, whole life"] += times
        return samples

    def _store(self, samples, size):
        side = self.side
        hashes = side.new_hashes(size)
        blocks = self._timed(samples[f"allocate {size}"], side.allocate, size)
        self._timed(samples[f"register {size}"], side.register, blocks, side.as_request(hashes))
        self._timed(samples[f"free {size}"], side.free, blocks)
        if size == CHAIN_BLOCKS:
            self.chains = [*self.chains[1:], hashes]

    def _reuse(self, samples, size):
        times = []
        blocks = self._timed(times, self.side.lookup, self._prompt(size))
        if len(blocks) == size:  # else it was evicted
            samples[f"look up {size}"] += times
            self._timed(samples[f"touch {size}"], self.side.touch, blocks)
            self.side.free(blocks)

    def _prompt(self, num_cached, num_new=1):
        chain = self._random.choice(self.chains[len(self.chains) // 2 :])
        return self.side.join(chain[:num_cached], self.side.new_hashes(num_new))

    @staticmethod
    def _timed(times, call, *arguments):
        start = perf_counter_ns()
        result = call(*arguments)
        times.append(perf_counter_ns() - start)
        return result


class Peer:
    """A `Driver` of vLLM's pool, in vLLM's own environment."""

    def __init__(self, python):
        self.process = subprocess.Popen(
            [python, __file__, "--serve-vllm"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"VLLM_NO_USAGE_STATS": "1"},
        )

    def round(self):
        print(file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(_ANSWER):
                return json.loads(line.removeprefix(_ANSWER))
        sys.exit("vLLM's pool did not run; its error is above.")


def serve_vllm():
    driver = Driver(Vllm(NUM_BLOCKS), NUM_BLOCKS)
    for _ in sys.stdin:
        print(_ANSWER + json.dumps(driver.round()), flush=True)


def medians_us(drivers):
    """Runs the drivers in turn. The first round only warms up."""
    samples = [defaultdict(list) for _ in drivers]
    for number in range(ROUNDS + 1):
        for driver, kept in zip(drivers, samples, strict=True):
            for name, times in driver.round().items():
                kept[name] += times if number else []
    return [{name: statistics.median(t) / 1000 for name, t in kept.items()} for kept in samples]


def compare(python):
    peers = [Peer(python)] if python else []
    ours, *theirs = medians_us([Driver(Ours(NUM_BLOCKS), NUM_BLOCKS), *peers])
    for peer in peers:
        peer.process.communicate()

    def cell(name):
        if not theirs:
            return f"{ours[name]:.2f}"
        return f"{ours[name]:.2f} / {theirs[0][name]:.2f} ({theirs[0][name] / ours[name]:.1f}x)"

    reporting.heading("Microseconds a call" + (": ours / vLLM's (ratio)" if theirs else ""))
    table = reporting.Table("blocks", *OPERATIONS)
    for size in SIZES:
        table.row(size, *(cell(f"{operation} {size}") for operation in OPERATIONS))
    for name in ours:
        if name.startswith("a "):
            reporting.figure(f"{name}: {cell(name)}")


def scale():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.pools import mean_probes, records_changed

    drivers = [Driver(Ours(size), size) for size in (10_000, 1_000_000)]
    reporting.heading("For each block, in calls of 1,000")
    table = reporting.Table(
        "pool",
        "probes, hit",
        "probes, miss",
        "records changed",
        *(f"{operation}, ns" for operation in OPERATIONS),
        "bytes",
        "history bytes",
    )
    for driver, times in zip(drivers, medians_us(drivers), strict=True):
        side, pool = driver.side, driver.side.pool
        before = pool.state.copy()
        side.life(side.new_hashes(1000))
        table.row(
            f"{pool.num_blocks:,}",
            *(f"{probes:.2f}" for probes in mean_probes(pool.state)),
            f"{records_changed(before, pool.state) / 1000:.2f}",
            *(f"{times[f'{operation} 1000']:.0f}" for operation in OPERATIONS),
            f"{pool.bookkeeping_bytes / pool.num_blocks:.1f}",
            f"{pool.history_bytes / pool.num_blocks:.0f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vllm_python", nargs="?", help="the Python of an environment with vLLM")
    parser.add_argument("--serve-vllm", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve_vllm:
        serve_vllm()
    else:
        compare(arguments.vllm_python)
        scale()


if __name__ == "__main__":
    main()
