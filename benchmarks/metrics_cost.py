"""What metrics cost, as a share of the CPU time of a fleet that serves as fast as it can.

Metrics cannot be turned off, and 1% is below the noise between two runs. So each part is timed by
itself, and multiplied by how often a real run needed it.
"""

import asyncio
import contextlib
import time

import httpx
import psutil
import reporting
from fleets import Served, random_tokens

from warmfleet import Client, SamplingParams
from warmfleet.cache.hashing import hash_blocks
from warmfleet.controller.state import FleetCurve
from warmfleet.controller.store.link import StoreLink
from warmfleet.controller.store.service import StoreService
from warmfleet.controller.store.table import RecordTable
from warmfleet.frontend.observer import RequestRecord
from warmfleet.gateway.metrics.exporter import Metrics, render_metrics
from warmfleet.gateway.metrics.timelines import TimelineObserver
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import Priority, Start
from warmfleet.wire.placement import Attempt, PlacementReason, PlaceRequest, Questions
from warmfleet.wire.reports import WorkerStats
from warmfleet.wire.status import ControllerStatus, FleetStatus, WorkerStatus
from warmfleet.wire.timeline import Marks, RequestQuery

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 64, 64, 64
BLOCK_SIZE, NUM_BLOCKS = 16, 1024
SCRAPE_INTERVAL_S = 5
GPU_TOKENS_PER_S = 25_000


def cpu_s_each(action, count):
    action(0)
    started = time.process_time()
    for number in range(1, count + 1):
        action(number)
    return (time.process_time() - started) / count


def token_cost_s():
    observers = [Metrics("default", None)]

    def count(_):
        for observer in observers:
            observer.on_token(0.02)

    return cpu_s_each(count, 300_000)


def request_cost_s():
    metrics, start = Metrics("default", None), Start(1, CacheReport(hit_local=64), 0.01, 0.1)
    record = ended_record()

    def count(_):
        metrics.on_placed(0.0004)
        metrics.on_started(start, None, 64)
        metrics.on_first_token(0.1)
        metrics.on_finished(record)

    return cpu_s_each(count, 30_000)


def ended_record():
    """A request with a prompt of 4,096 tokens, which one worker answered."""
    attempt = Attempt(0, PlacementReason.PREFIX, asked_s=0.002, sent_s=0.003)
    marks = Marks(0.0, 0.001, 0.002, 0.1, 0.1, 1.0, queued_s=0.01, attempts=[attempt])
    hashes = hash_blocks(bytes(16), random_tokens(4096, 0), BLOCK_SIZE)
    report = CacheReport(hit_local=4080, miss_tail=16)
    return RequestRecord(
        "r", "completed", Priority.ONLINE, 0, 1, hashes, None, 4096, 64, 1, report, marks=marks
    )


def timeline_cost_s(count=5000):
    """In the gateway and in the store together: both ends of a real link run in this process."""

    async def run():
        credentials = Credentials.create()
        store = StoreService(RecordTable(), credentials, "127.0.0.1")
        await store.start()
        link = StoreLink(credentials, lambda: asyncio.sleep(0, store.address))
        observer = TimelineObserver(link.timelines, "m")
        record = ended_record()
        await link.timelines.find(RequestQuery())
        started = time.process_time()
        for _ in range(count):
            observer.on_finished(record)
            record.marks.log_fields()
        await link.timelines.find(RequestQuery(limit=1))
        each_s = (time.process_time() - started) / count
        await link.close()
        await store.stop()
        return each_s

    return asyncio.run(run())


def curve_cost_s():
    """Of one call. A request makes one for its prompt, and at most one for each block stored."""
    curve = FleetCurve(BLOCK_SIZE)
    curve.add_worker(0, WorkerStats(free_blocks=2 * NUM_BLOCKS))
    prompts = (random_tokens(PROMPT_TOKENS, seed) for seed in range(5001))
    hashes = [hash_blocks(bytes(16), prompt, BLOCK_SIZE) for prompt in prompts]
    requests = [PlaceRequest(0, each, PROMPT_TOKENS, OUTPUT_TOKENS) for each in hashes]
    batches = [Questions.of([request]) for request in requests]
    return cpu_s_each(lambda number: curve.note_prompts(batches[number]), 5000)


def render_cost_s(num_workers):
    workers = tuple(WorkerStatus(slot, "ready", stats=WorkerStats()) for slot in range(num_workers))

    async def read_status():
        return FleetStatus("default", "m", 16, num_workers, ControllerStatus("ready"), workers)

    metrics = Metrics("default", read_status)
    with asyncio.Runner() as runner:
        return cpu_s_each(lambda _: runner.run(render_metrics([metrics])), 10)


def fleet_cpu_s(served):
    total = 0.0
    for process in (psutil.Process(served.process.pid), *served.descendants()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def live_run():
    """Seconds and CPU seconds of the requests, then CPU seconds of a scrape in all processes."""
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    prompts = [random_tokens(PROMPT_TOKENS, seed) for seed in range(REQUESTS)]
    with (
        Served("serve", "--workers", 2, "--num-blocks", NUM_BLOCKS) as served,
        Client(served.address) as client,
        httpx.Client(base_url=served.url, trust_env=False) as http,
    ):
        started_s, before = time.monotonic(), fleet_cpu_s(served)
        client.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        wall_s, served_cpu_s = time.monotonic() - started_s, fleet_cpu_s(served)
        for _ in range(100):
            http.get("/metrics").raise_for_status()
        return wall_s, served_cpu_s - before, (fleet_cpu_s(served) - served_cpu_s) / 100


def main():
    wall_s, cpu_s, scrape_s = live_run()
    num_tokens, token_s = REQUESTS * OUTPUT_TOKENS, token_cost_s()
    num_blocks = (PROMPT_TOKENS + OUTPUT_TOKENS) // BLOCK_SIZE
    parts = {
        "counting a token": (token_s, num_tokens),
        "counting a request": (request_cost_s(), REQUESTS),
        "a timeline, with its fields in the log": (timeline_cost_s(), REQUESTS),
        "a call of the capacity curve": (curve_cost_s(), REQUESTS * (1 + num_blocks)),
        "a scrape, in all processes": (scrape_s, wall_s / SCRAPE_INTERVAL_S),
    }
    reporting.figure(
        f"{num_tokens / wall_s:,.0f} generated tokens/s; {cpu_s:.1f} CPU s in {wall_s:.1f} s"
    )
    table = reporting.Table("what", "each", "share of the CPU time")
    for name, (each_s, count) in parts.items():
        table.row(name, f"{each_s * 1e6:,.2f} µs", f"{each_s * count / cpu_s:.3%}")
    total_s = sum(each_s * count for each_s, count in parts.values())
    table.row("all", "", f"{total_s / cpu_s:.3%}")
    reporting.figure(
        f"Counting {GPU_TOKENS_PER_S:,} tokens/s takes {token_s * GPU_TOKENS_PER_S:.2%} of a core."
    )
    for num_workers in (8, 64):
        reporting.figure(
            f"Rendering {num_workers} workers takes {render_cost_s(num_workers) * 1e3:.1f} ms."
        )


if __name__ == "__main__":
    main()
