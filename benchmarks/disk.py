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

import numpy as np
import psutil
import reporting
from fleets import random_tokens, submission_of

from support.wired import Heard
from warmfleet.cache.events import DEVICE
from warmfleet.core.options import DEFAULT_MODEL, EngineOptions
from warmfleet.wire.generation import Sampling
from warmfleet.workers.engine.assembly import assemble_engine
from warmfleet.workers.engine.local import LocalBackend
from warmfleet.workers.kv.disk import RankDisk, StagedRun
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.kv.transfers import LocalMover
from warmfleet.workers.scheduler.transfers import Prefix
from warmfleet.workers.start.build import build_runner

PREFIX_TOKENS, BLOCK_SIZE, NUM_STREAMS, ANSWER_TOKENS = 1024, 16, 4, 32


class Timed(Heard):
    def __init__(self):
        super().__init__()
        self.times = []

    def on_token(self, *token):
        super().on_token(*token)
        self.times.append(time.perf_counter())


@contextlib.contextmanager
def new_engine(store, options, disk):
    """With an empty pool, as after a restart."""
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


async def first_token(store, options, prompt, disk):
    with new_engine(store, options, disk) as backend:
        began = time.perf_counter()
        heard = await submit(backend, prompt, 1)
    return heard.times[0] - began, heard


async def read_once(store, options, seed, disk):
    """Seconds to the first token when computed and when read; the files' bytes and plain read."""
    prompt = random_tokens(PREFIX_TOKENS + 1, seed)
    computed_s, computed = await first_token(store, options, prompt, None)
    with new_engine(store, options, disk) as backend:
        await backend.reset_cache()
        await submit(backend, prompt, 1)
    paths, began = leave_page_cache(options.disk_cache_dir), time.perf_counter()
    num_bytes = sum(len(path.read_bytes()) for path in paths)
    plain_s = time.perf_counter() - began
    leave_page_cache(options.disk_cache_dir)
    before = bytes_from_device()
    read_s, read = await first_token(store, options, prompt, disk)
    assert read.report.hit_disk == PREFIX_TOKENS and read.tokens == computed.tokens
    assert bytes_from_device() - before >= num_bytes, "The page cache served it; name a real disk."
    return computed_s, read_s, num_bytes, plain_s


async def write_once(store, options, seed, disk):
    """Streams run while a new prompt is computed, stored and answered. Returns the seconds and
    CPU seconds of all that, and the seconds of the steps that only decode.
    """
    with new_engine(store, options, disk) as backend:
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
    assert not disk or backend.stats().disk_written_blocks >= PREFIX_TOKENS // BLOCK_SIZE
    return *spent, heard.times[-1] - heard.times[0]


def save_once(store, disk, seed):
    """The CPU seconds that storing a prefix takes, with no step running."""
    tokens = random_tokens(PREFIX_TOKENS, f"save {seed}")
    hashes = submission_of(store.runner.info.spec, tokens, Sampling(1)).hashes
    tiers, places = np.full(len(hashes), DEVICE, np.uint8), np.arange(len(hashes), dtype=np.int32)
    began = time.process_time()
    runs = disk.survey([Prefix(hashes)]).result()
    disk.stage(tiers, places).result()
    starts = np.cumsum([0, *(len(run.hashes) for run in runs)]).tolist()
    staged = list(map(StagedRun, runs, starts))
    assert disk.write(staged, time.time()).result().num_blocks == len(hashes)
    return time.process_time() - began


async def main(arguments, directory):
    options = EngineOptions(model=arguments.model, num_blocks=256, disk_cache_dir=directory)
    store = BlockStore(build_runner(options))
    disk = RankDisk.open(store, options)
    reporting.figure(store.runner.info.description)
    reads = [await read_once(store, options, seed, disk) for seed in range(arguments.reads)]
    computed_s, read_s, num_bytes, plain_s = map(statistics.median, zip(*reads, strict=True))
    reporting.figure(
        f"first token: computed {computed_s:.3f} s, from disk {read_s:.3f} s: "
        f"{computed_s / read_s:.1f} times\n"
        f"the disk itself, cold: {num_bytes / 1e6:.0f} MB at {num_bytes / plain_s / 1e6:.0f} MB/s"
    )
    ratios, steps_cpu_s = [], []
    for pair in range(arguments.writes):
        order = (None, disk) if pair % 2 else (disk, None)
        runs = {each: await write_once(store, options, f"write {pair}", each) for each in order}
        ratios.append([a / b - 1 for a, b in zip(runs[disk], runs[None], strict=True)])
        steps_cpu_s.append(runs[None][1])
    names = "all steps", "CPU time", f"the {ANSWER_TOKENS} steps that follow the prompt"
    for name, column in zip(names, zip(*ratios, strict=True), strict=True):
        low, median, high = statistics.quantiles(column, n=4)
        reporting.figure(
            f"writing adds to {name}: {median:+.1%} (quartiles {low:+.1%}, {high:+.1%})"
        )
    save_s = statistics.median(save_once(store, disk, seed) for seed in range(5))
    share = save_s / statistics.median(steps_cpu_s)
    reporting.figure(
        f"by itself, writing takes {save_s * 1e3:.0f} ms of CPU time: {share:.1%} of the steps'"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--reads", type=int, default=3)
    parser.add_argument("--writes", type=int, default=8, help="pairs of runs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.directory) as temporary:
        asyncio.run(main(given, Path(temporary)))
