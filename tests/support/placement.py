"""A controller's state with made-up workers, and prompts whose hashes follow their names."""

import itertools
import zlib
from dataclasses import replace

import numpy as np

from warmfleet.cache.events import DEVICE_STORED, NO_EVENTS, CacheEvents
from warmfleet.controller.state import ControllerState
from warmfleet.core.spec import FULL_ONLY
from warmfleet.simulator.trace import chain
from warmfleet.wire.placement import Member, PlaceRequest
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats


def prompt(**parts):
    """Hashes of so many blocks of each named text: `prompt(system=4, alice=2)`."""
    ids = [zlib.crc32(name.encode()) for name, count in parts.items() for _ in range(count)]
    return chain(np.array(ids, np.uint64))


def entries(events):
    """A snapshot as a set of (hash, kind)."""
    return set(zip(map(tuple, events.hashes.tolist()), events.kinds.tolist(), strict=True))


class ScriptedFleet:
    """Workers that report only what a test tells them to. A worker's address is its id."""

    def __init__(
        self,
        num_workers=2,
        routing="cache-aware",
        block_size=16,
        groups=FULL_ONLY,
        prefill_workers=0,
        **stats,
    ):
        self.state = ControllerState(routing, block_size, 10, groups, prefill_workers)
        self.block_size = block_size
        self.now = 0.0
        self.key = 0  # of the last request
        self.members, self._sequences = {}, {}
        self._stats = replace(WorkerStats(free_blocks=10_000), **stats)
        for worker_id in range(num_workers):
            self.start(worker_id)

    def start(self, worker_id, epoch=1, is_snapshot=True):
        self.members[worker_id] = Member(worker_id, epoch, str(worker_id))
        self._sequences[worker_id] = itertools.count()
        return self.report(worker_id, is_snapshot=is_snapshot)

    def write_report(self, worker_id, events=NO_EVENTS, stats=(), draining=False, **news):
        news = EngineNews(replace(self._stats, **dict(stats)), events, **news)
        return WorkerReport(
            self.members[worker_id], next(self._sequences[worker_id]), news, draining
        )

    def report(self, worker_id, *arguments, **keywords):
        return self.state.apply(self.write_report(worker_id, *arguments, **keywords), self.now)

    def store(self, worker_id, hashes, kind=DEVICE_STORED, **keywords):
        return self.report(worker_id, CacheEvents.of(hashes, kind), **keywords)

    def place(self, hashes, tail=5, max_tokens=16, **fields):
        self.key += 1
        num_tokens = len(hashes) * self.block_size + tail
        request = PlaceRequest(self.key, hashes, num_tokens, max_tokens, **fields)
        return self.state.place(request, self.now)

    def serve(self, hashes, **keywords):
        """Places a request, and has its worker finish it."""
        placement = self.place(hashes, **keywords)
        self.store(placement.member.worker_id, hashes, accepted=(self.key,), settled=(self.key,))
        return placement
