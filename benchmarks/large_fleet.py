"""What one controller spends on a large fleet's reports and placements, each alone and together.

The controller is the real one, in a process of its own, with a connection from each worker and
gateway. The workers have no model: each stores what is placed on it, evicts as much, and reports
that. They cost more than the controller, so the fleet's time runs slower than the clock. The result
is the controller's CPU time for one second of the fleet's, and under 1 it keeps up. Traffic
comes in rounds, as it would to a busy controller: a message from each gateway, and the reports that
are due. The fleet's status is read every 5 s.

A prompt has 2,048 tokens. A quarter is a system prompt that every worker holds, and every second
prompt goes on for another half from one that came 2 s before. An answer has 256 tokens.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import resource
import sys
import time

import numpy as np
import reporting
import uvloop
from ceilings import spawn

from warmfleet.cache.events import DEVICE_REMOVED, DEVICE_STORED, CacheEvents, digest_of
from warmfleet.controller.service import ControllerService
from warmfleet.controller.state import ControllerState
from warmfleet.core.heap import settle_heap
from warmfleet.core.tasks import wait_until
from warmfleet.fleet.router import ControllerLink
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub
from warmfleet.wire.channels import Credentials
from warmfleet.wire.codec import encode
from warmfleet.wire.message_streams import StreamKind, open_stream
from warmfleet.wire.placement import Member, PlaceRequest
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats, report_interval_s

BLOCK_SIZE, PLACEMENTS_PER_S, STATUS_INTERVAL_S = 16, 10_000, 5
TURN_GAP_S = 2
SYSTEM_BLOCKS, HISTORY_BLOCKS, NEW_BLOCKS, ANSWER_BLOCKS = 32, 64, 32, 16
ROWS = {"both": (True, True), "reports": (False, True), "placements": (True, False)}
RANDOM = np.random.default_rng(0)


def new_hashes(count):
    return RANDOM.integers(0, 2**64, (count, 2), dtype=np.uint64)


SYSTEM_PROMPTS = [new_hashes(SYSTEM_BLOCKS) for _ in range(8)]


class BusyWorker:
    """Its pool is always full, and evicts the oldest blocks."""

    def __init__(self, slot, num_blocks):
        self.member, self._num_blocks = Member(slot, 1, f"worker-{slot}:1"), num_blocks
        self._held = new_hashes(num_blocks)  # a ring
        self._oldest, self._sequence, self._digest = 0, 0, 0
        self._keys, self._new = [], []

    def serve(self, key, hashes):
        self._keys.append(key)
        self._new += [hashes, new_hashes(ANSWER_BLOCKS)]

    def report(self):
        if is_snapshot := not self._sequence:
            events = CacheEvents.of(np.concatenate([*SYSTEM_PROMPTS, self._held]), DEVICE_STORED)
            self._digest = digest_of(events)
        else:
            new = np.concatenate([self._held[:0], *self._new])[: self._num_blocks]
            places = (self._oldest + np.arange(len(new))) % self._num_blocks
            old, self._held[places] = self._held[places], new
            self._oldest += len(new)
            self._digest += int(new[:, 0].sum()) - int(old[:, 0].sum())
            events = CacheEvents.join(
                CacheEvents.of(old, DEVICE_REMOVED), CacheEvents.of(new, DEVICE_STORED)
            )
        stats = WorkerStats(
            num_running=int(RANDOM.integers(30, 50)),
            queued_tokens=int(RANDOM.integers(2048)),
            cached_blocks=self._num_blocks,
            prefill_tokens_per_s=2e4,
            decode_tokens_per_s=2500.0,
            pull_tokens_per_s=2e5,
            blocks_by_worth=tuple(RANDOM.integers(self._num_blocks // 8, size=16).tolist()),
        )
        keys, self._keys, self._new = tuple(self._keys), [], []
        self._sequence += 1
        news = EngineNews(stats, events, is_snapshot, self._digest % 2**64, keys, keys)
        return WorkerReport(self.member, self._sequence, news)


class Traffic:
    def __init__(self, workers):
        self._workers, self._keys = workers, itertools.count()
        self._histories = collections.deque()  # each with its holder
        self._open = {}

    def begin(self):
        """A request, and a worker that suits it."""
        key = next(self._keys)
        goes_on = len(self._histories) > TURN_GAP_S * PLACEMENTS_PER_S / 2
        history, holder = (
            self._histories.popleft() if goes_on else (new_hashes(HISTORY_BLOCKS), None)
        )
        system = SYSTEM_PROMPTS[int(history[0, 0]) % len(SYSTEM_PROMPTS)]
        hashes = np.concatenate([system, history, new_hashes(NEW_BLOCKS)])
        self._open[key] = hashes[SYSTEM_BLOCKS:], holder
        request = PlaceRequest(key, hashes, len(hashes) * BLOCK_SIZE, ANSWER_BLOCKS * BLOCK_SIZE)
        return request, key % len(self._workers) if holder is None else holder

    def end(self, key, slot):
        hashes, holder = self._open.pop(key)
        self._workers[slot].serve(key, hashes[HISTORY_BLOCKS:] if slot == holder else hashes)
        if holder is None:
            self._histories.append((hashes[:HISTORY_BLOCKS], slot))


class Load:
    """All the workers and gateways, in one process."""

    def __init__(self, credentials, address, arguments):
        self._credentials, self._address, self._arguments = credentials, address, arguments
        self._workers = [BusyWorker(slot, arguments.blocks) for slot in range(arguments.workers)]
        self._traffic = Traffic(self._workers)
        self._turns = itertools.cycle(range(arguments.workers))
        self.reports_per_s = arguments.workers / report_interval_s(arguments.workers)
        self._answers, self._num_events = {}, 0

    async def connect(self, stack):
        credentials, self._calls, self._links = self._credentials, [], []
        channel = await stack.enter_async_context(credentials.connect(self._address))
        self._stub = ControllerServiceStub(channel)
        for worker in self._workers:
            opening = open_stream(credentials, self._address, StreamKind.REPORT)
            self._calls.append(await stack.enter_async_context(opening))
            await self._calls[-1].write(self._report(worker.member.worker_id))
        for _ in range(self._arguments.gateways):
            link = ControllerLink(lambda *_: None, self._on_answer)
            stack.callback(asyncio.create_task(link.run(credentials, self._address, 600)).cancel)
            self._links.append(link)
        await wait_until(lambda: all(link.up for link in self._links))
        await self.catch_up()

    async def catch_up(self):
        """Until the controller has applied every report."""
        async with asyncio.timeout(120):
            while (index := await self._read_status()).events < self._num_events:
                await asyncio.sleep(0.5)
        assert not index.gap_repairs + index.drift_repairs
        return index

    async def run(self, seconds, places, reports):
        """Returns the counts of placements, reports and events."""
        askers, before = self._links * self._arguments.batch, self._num_events
        round_s = len(askers) / PLACEMENTS_PER_S
        num_rounds, num_reports, status_due_s = round(seconds / round_s), 0, STATUS_INTERVAL_S
        for number in range(1, num_rounds + 1):
            num_due = int(number * round_s * self.reports_per_s) * reports - num_reports
            num_reports += num_due
            due = [(slot, self._report(slot)) for slot in itertools.islice(self._turns, num_due)]
            requests = [self._traffic.begin() for _ in askers]
            answers = [
                self._ask(link, r) for link, (r, _) in zip(askers, requests, strict=True) if places
            ]
            await asyncio.gather(*answers, *(self._calls[slot].write(each) for slot, each in due))
            for place, (request, slot) in enumerate(requests):
                self._traffic.end(
                    request.key, answers[place].result().member.worker_id if places else slot
                )
                if not reports:
                    askers[place].release(request.key)
            if number * round_s > status_due_s:
                status_due_s += STATUS_INTERVAL_S
                await self._read_status()
        await self.catch_up()
        return num_rounds * len(askers) * places, num_reports, self._num_events - before

    def _report(self, slot):
        report = self._workers[slot].report()
        self._num_events += len(report.news.events)
        return encode(pb.ReportRequest, report)

    def _ask(self, link, request):
        link.ask(request)
        return self._answers.setdefault(request.key, asyncio.Future())

    def _on_answer(self, key, placement):
        self._answers.pop(key).set_result(placement)

    async def _read_status(self):
        metadata = self._credentials.metadata
        return (await self._stub.GetIndex(pb.GetIndexRequest(), metadata=metadata)).index


async def controller(credentials):
    state = ControllerState("cache-aware", BLOCK_SIZE, 600)
    service = ControllerService(state, credentials, "127.0.0.1")
    settle_heap()
    await service.start()
    return service, service.address


async def measure(credentials, process, address, arguments):
    def cpu_s():
        return sum(process.cpu_times()[:2])

    load, seconds = Load(credentials, address, arguments), arguments.seconds
    most_s = 0.0
    async with contextlib.AsyncExitStack() as stack:
        began_s = cpu_s()
        await load.connect(stack)
        entries = (await load.catch_up()).entries
        reporting.figure(
            f"{arguments.workers:,} workers join with {entries:,} blocks: {cpu_s() - began_s:.1f} s"
        )
        await load.run(TURN_GAP_S, True, True)
        table = reporting.Table(
            "a second of", "placements", "reports", "events", "controller's CPU", "by the clock"
        )
        for name, parts in ROWS.items():
            began_s, clock_s = cpu_s(), time.perf_counter()
            counts = await load.run(seconds, *parts)
            spent_s, clock_s = (cpu_s() - began_s) / seconds, time.perf_counter() - clock_s
            most_s = max(most_s, spent_s)
            rates = [round(count / seconds) for count in counts]
            table.row(name, *rates, f"{spent_s:.2f} s", f"{clock_s / seconds:.1f} s")
    return most_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--blocks", type=int, default=10_000, help="of each worker")
    parser.add_argument("--gateways", type=int, default=16)
    parser.add_argument("--batch", type=int, default=16, help="questions in a gateway's message")
    parser.add_argument("--seconds", type=int, default=5, help="of the fleet's time, for each row")
    arguments = parser.parse_args()
    if arguments.gateways * arguments.batch > PLACEMENTS_PER_S * report_interval_s(
        arguments.workers
    ):
        parser.error("a round of questions must not last longer than the time between reports")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    credentials = Credentials.create()
    with contextlib.ExitStack() as stack:
        process, address = spawn(stack, controller, credentials)
        sys.exit(uvloop.run(measure(credentials, process, address, arguments)) > 1)


if __name__ == "__main__":
    main()
