"""What the disk tier gains on a 1,024-token prefix, and what writing costs the running steps.

Give a directory on the disk to measure; the default is the one for temporary files.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from fleets import random_tokens, submission_of

from support.wired import Heard
from warmfleet.core.options import DEFAULT_MODEL, EngineOptions
from warmfleet.messages.generation import Sampling
from warmfleet.workers.engine.assembly import assemble_engine
from warmfleet.workers.engine.local import LocalBackend
from warmfleet.workers.kv.disk import RankDisk
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.kv.transfers import LocalMover
from warmfleet.workers.runner.build import build_runner

PREFIX_TOKENS, NUM_STREAMS, ANSWER_TOKENS = 1024, 4, 32


class Timed(Heard):
    def __init__(self):
        super().__init__()
        self.times = []

    def on_token(self, *token):
        super().on_token(*token)
        self.times.append(time.perf_counter())


@contextlib.contextmanager
def new_engine(store, options, has_disk):
    """With an empty pool, as after a restart."""
    disk = RankDisk.open(store, options) if has_disk else None
    backend = LocalBackend(assemble_engine(store, LocalMover(store), options, None, disk))
    with contextlib.closing(backend):
        yield backend


def submit(backend, prompt, max_tokens):
    backend.submit(submission_of(backend.spec, prompt, Sampling(max_tokens)), heard := Timed())
    return heard


def leave_page_cache(directory):
    for path in (paths := list(directory.glob("*/*.kv"))):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return paths


def bytes_from_device():
    return psutil.Process().io_counters().read_bytes


async def first_token(store, options, prompt, has_disk):
    with new_engine(store, options, has_disk) as backend:
        began = time.perf_counter()
        heard = await submit(backend, prompt, 1)
    return heard.times[0] - began, heard


async def read_once(store, options, seed):
    """Seconds to the first token when computed and when read; the files' bytes and plain read."""
    prompt = random_tokens(PREFIX_TOKENS + 1, seed)
    computed_s, computed = await first_token(store, options, prompt, has_disk=False)
    with new_engine(store, options, has_disk=True) as backend:
        await backend.reset_cache()
        await submit(backend, prompt, 1)
    paths, began = leave_page_cache(options.disk_cache_dir), time.perf_counter()
    num_bytes = sum(len(path.read_bytes()) for path in paths)
    plain_s = time.perf_counter() - began
    leave_page_cache(options.disk_cache_dir)
    before = bytes_from_device()
    read_s, read = await first_token(store, options, prompt, has_disk=True)
    assert read.report.hit_disk == PREFIX_TOKENS and read.tokens == computed.tokens
    assert bytes_from_device() - before >= num_bytes, "The page cache served it; name a real disk."
    return computed_s, read_s, num_bytes, plain_s


async def write_once(store, options, seed, has_disk):
    """Streams run while a new prompt is computed, stored and answered. Returns the seconds and
    CPU seconds of all that, and the seconds of the steps that only decode.
    """
    with new_engine(store, options, has_disk) as backend:
        streams = [
            submit(backend, random_tokens(8, (seed, each)), ANSWER_TOKENS + 4)
            for each in range(NUM_STREAMS)
        ]
        while not streams[-1].times:
            await asyncio.sleep(0.001)
        began, cpu_began = time.perf_counter(), time.process_time()
        heard = await submit(backend, random_tokens(PREFIX_TOKENS + 1, seed), ANSWER_TOKENS)
        await asyncio.wrap_future(backend.loop.flush())
        spent = time.perf_counter() - began, time.process_time() - cpu_began
        await asyncio.gather(*streams)
    assert backend.stats().disk_written_blocks * backend.spec.block_size >= PREFIX_TOKENS * has_disk
    return *spent, heard.times[-1] - heard.times[0]


async def main(arguments, directory):
    options = EngineOptions(model=arguments.model, num_blocks=256, disk_cache_dir=directory)
    store = BlockStore(build_runner(options))
    print(store.runner.info.description)
    reads = [await read_once(store, options, seed) for seed in range(arguments.reads)]
    computed_s, read_s, num_bytes, plain_s = map(statistics.median, zip(*reads, strict=True))
    print(
        f"first token: computed {computed_s:.3f} s, from disk {read_s:.3f} s: "
        f"{computed_s / read_s:.1f} times\n"
        f"the disk itself, cold: {num_bytes / 1e6:.0f} MB at {num_bytes / plain_s / 1e6:.0f} MB/s"
    )
    ratios = []
    for pair in range(arguments.writes):
        order = (False, True) if pair % 2 else (True, False)
        runs = {each: await write_once(store, options, f"write {pair}", each) for each in order}
        ratios.append([a / b - 1 for a, b in zip(runs[True], runs[False], strict=True)])
    names = "all steps", "CPU time", f"the {ANSWER_TOKENS} steps that follow the prompt"
    for name, column in zip(names, zip(*ratios, strict=True), strict=True):
        low, median, high = statistics.quantiles(column, n=4)
        print(f"writing adds to {name}: {median:+.1%} (quartiles {low:+.1%}, {high:+.1%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--reads", type=int, default=3)
    parser.add_argument("--writes", type=int, default=8, help="pairs of runs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.directory) as temporary:
        asyncio.run(main(given, Path(temporary)))
