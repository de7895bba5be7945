"""Sends the prefixes that an engine has served to disk, a batch at a time, beside the steps."""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import longest_prefix
from warmfleet.core.arrays import Bools, Hashes
from warmfleet.core.errors import UnavailableError
from warmfleet.workers.kv.disk import Disk, Written
from warmfleet.workers.kv.disk_runs import BlockRun
from warmfleet.workers.kv.leases import Lease, Leases
from warmfleet.workers.scheduler.requests import Limits
from warmfleet.workers.scheduler.transfers import Prefix, TransferPlanner

# Remembers the prefixes that a worker served last. A pool knows only single blocks.

MAX_PREFIXES = 4096
MAX_BLOCKS = 2**19  # 8 MiB of hashes


class ServedPrefixes:
    """Past either bound, the oldest is forgotten."""

    def __init__(self) -> None:
        self._prefixes: OrderedDict[bytes, Prefix] = OrderedDict()  # by last hash, oldest first
        self.num_blocks = 0

    def add(self, prefix: Prefix) -> None:
        key = prefix.hashes[-1].tobytes()
        if (same := self._prefixes.pop(key, None)) is None:
            self.num_blocks += len(prefix.hashes)
        else:
            is_proven = prefix.is_proven or same.is_proven
            prefix = Prefix(prefix.hashes, prefix.ends | same.ends, is_proven)
        self._prefixes[key] = prefix
        while len(self._prefixes) > MAX_PREFIXES or self.num_blocks > MAX_BLOCKS:
            self.take_oldest(1)

    def take_oldest(self, num_blocks: int) -> list[Prefix]:
        """As many as it takes to have so many blocks."""
        taken, num_left = [], self.num_blocks - num_blocks
        while self._prefixes and self.num_blocks > num_left:
            taken.append(self._prefixes.popitem(last=False)[1])
            self.num_blocks -= len(taken[-1].hashes)
        return taken

    def rank(self, limits: Limits, pools: Sequence[BlockPool]) -> list[Hashes]:
        """What the pools still have of each: the proven ones first, then the newest."""

        def is_held(names: Hashes) -> Bools:
            return np.array([pool.find_written(names) >= 0 for pool in pools]).any(0).reshape(-1)

        ranked: dict[bytes, Hashes] = {}
        num_blocks = 0
        for prefix in sorted(self._prefixes.values(), key=lambda p: p.is_proven)[::-1]:
            ends = prefix.ends if limits.groups.num_lanes else {len(prefix.hashes)}
            for end in sorted(ends, reverse=True):
                hashes = prefix.hashes[:end]
                count, _ = longest_prefix(limits.groups, limits.block_size, hashes, is_held)
                if count and (key := hashes[count - 1].tobytes()) not in ranked:
                    if (num_blocks := num_blocks + count) > MAX_BLOCKS:
                        return list(ranked.values())
                    ranked[key] = hashes[:count]
        return list(ranked.values())

    def clear(self) -> None:
        self._prefixes.clear()
        self.num_blocks = 0


# Sends the prefixes that an engine has served to disk, a batch at a time, beside the steps.

BATCH_BYTES = 64 * 2**20  # or one run
MAX_BATCH_RUNS = 256
SURVEYED_BLOCKS = 2**14  # at once, and the rest of the last prefix

_log = logging.getLogger(__name__)


class Saver:
    """Surveys what the disk lacks, then stages and writes it. Only staging pins blocks, with the
    leases that peers get. A prefix that is evicted before its turn is not written.
    """

    def __init__(
        self,
        disk: Disk,
        planner: TransferPlanner,
        leases: Leases,
        max_batch_blocks: int,
        wake: Callable[[], None],
    ) -> None:
        self._disk = disk
        self._planner = planner
        self._leases = leases
        self._max_batch_blocks = max_batch_blocks
        self._wake = wake
        self.queue = ServedPrefixes()
        self._num_due = 0  # blocks in the survey under way, or in its runs that are left
        self._runs: deque[BlockRun] = deque()
        self._call: tuple[Future[Any], Callable[[Any], None]] | None = None
        self._staged: list[tuple[BlockRun, Lease]] = []
        self._resets: list[Future[None]] = []  # that wait for a clearing to begin
        self._flushes: list[Future[None]] = []
        self.num_written_blocks = self.num_failed_writes = self.used_bytes = 0

    def tend(self, now_s: float) -> None:
        """Goes on by one call at most, so that a step passes between a prefix's end and its
        staging: its last state may be published by that step.
        """
        if self._call is not None and self._call[0].done():
            (future, then), self._call = self._call, None
            if (error := future.exception()) is not None:
                self.num_failed_writes += 1
                _log.warning("The disk cache failed.", exc_info=error)
            then(None if error else future.result())
        if self._call is None:
            self._begin_next(now_s)
        self._planner.note_unsaved(self.queue.num_blocks + self._num_due)

    def flush(self, done: Future[None]) -> None:
        """Resolves it once nothing is left to write."""
        self._flushes.append(done)

    def clear(self, done: Future[None]) -> None:
        """Resolves it once the write under way has ended and the files are gone. Call it after the
        pools were reset, so that nothing that is queued can be staged any more.
        """
        self.queue.clear()
        self._runs.clear()
        self._num_due = 0
        self._resets.append(done)
        self._planner.has_disk = False

    def close(self) -> None:
        for waiting in (*self._resets, *self._flushes):
            waiting.set_exception(UnavailableError("The engine has stopped."))

    def _begin_next(self, now_s: float) -> None:
        if self._resets:
            count = len(self._resets)
            self._begin(self._disk.clear(), lambda used: self._cleared(used, count))
            return
        self._lease_batch(now_s)
        if self._staged:
            tiers = np.concatenate([lease.tiers for _, lease in self._staged])
            places = np.concatenate([lease.places for _, lease in self._staged])
            self._planner.num_offloading += 1
            staging = self._disk.stage(tiers, places)
            self._begin(staging, lambda _: self._write(staging.exception() is None))
        elif self._runs:  # A whole batch had been evicted. The steps do not wait for the next.
            self._wake()
        elif prefixes := self.queue.take_oldest(SURVEYED_BLOCKS):
            self._num_due = sum(len(prefix.hashes) for prefix in prefixes)
            self._begin(self._disk.survey(prefixes), self._surveyed)
        else:
            while self._flushes:
                self._flushes.pop().set_result(None)

    def _begin(self, call: Future[Any], then: Callable[[Any], None]) -> None:
        self._call = call, then
        call.add_done_callback(lambda _: self._wake())

    def _surveyed(self, runs: list[BlockRun] | None) -> None:
        self._runs.extend(runs if runs and not self._resets else ())
        self._num_due = sum(len(run.hashes) for run in self._runs)

    def _lease_batch(self, now_s: float) -> None:
        """Of a run whose tail has been evicted, the rest is still worth writing."""
        room = self._max_batch_blocks
        for _ in range(min(len(self._runs), MAX_BATCH_RUNS)):
            if self._staged and len(self._runs[0].hashes) > room:
                break
            run, answer = self._runs.popleft(), Future[Lease]()
            self._num_due -= len(run.hashes)
            self._leases.lend(run.hashes, 0.0, now_s, answer)
            if count := len((lease := answer.result()).places):
                self._staged.append((run._replace(hashes=run.hashes[:count]), lease))
                room -= count

    def _write(self, is_copied: bool) -> None:
        staged, self._staged = self._staged, []
        self._planner.num_offloading -= 1
        were_pinned = [self._leases.give_back(lease.id) for _, lease in staged]
        runs = [run for run, _ in staged] if is_copied and all(were_pinned) else []
        self._begin(self._disk.write(runs), self._written)

    def _written(self, written: Written | None) -> None:
        if written is not None:
            self.num_written_blocks += written.num_blocks
            self.num_failed_writes += written.num_failures
            self.used_bytes = written.used_bytes

    def _cleared(self, used_bytes: int | None, num_resets: int) -> None:
        for done in self._resets[:num_resets]:
            if used_bytes is None:
                done.set_exception(UnavailableError("The disk cache could not be emptied."))
            else:
                self.used_bytes = used_bytes
                done.set_result(None)
        del self._resets[:num_resets]
        self._planner.has_disk = not self._resets
