"""Remembers the prefixes that an engine has served, and writes them to the disk."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import longest_prefix
from warmfleet.core.arrays import Bools, Hashes
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder
from warmfleet.workers.kv.disk import Disk, StagedRun, Written
from warmfleet.workers.kv.disk_format import Deletion
from warmfleet.workers.kv.disk_runs import BlockRun, DeletedFiles
from warmfleet.workers.kv.leases import Lease, Leases
from warmfleet.workers.scheduler.requests import Limits
from warmfleet.workers.scheduler.scheduler import Scheduler
from warmfleet.workers.scheduler.transfers import Prefix

MAX_PREFIXES = 4096
MAX_BLOCKS = 2**19  # 8 MiB of hashes
BATCH_BYTES = 64 * 2**20  # or one run
MAX_BATCH_RUNS = 256
SURVEYED_BLOCKS = 2**14  # at once, and the rest of the last prefix

_log = logging.getLogger(__name__)


class ServedPrefixes:
    """Lists the prefixes that a worker served last, since a pool knows only single blocks.

    Past `MAX_PREFIXES` or `MAX_BLOCKS`, the oldest is forgotten.
    """

    def __init__(self) -> None:
        self._prefixes: OrderedDict[bytes, Prefix] = OrderedDict()  # by last hash, oldest first
        self.num_blocks = 0

    def add(self, prefix: Prefix) -> None:
        """Makes a prefix the newest, and merges it with an earlier one of the same blocks."""
        key = prefix.hashes[-1].tobytes()
        same = self._prefixes.pop(key, None)
        if same is None:
            self.num_blocks += len(prefix.hashes)
        else:
            is_proven = prefix.is_proven or same.is_proven
            prefix = prefix._replace(ends=prefix.ends | same.ends, is_proven=is_proven)
        self._prefixes[key] = prefix
        while len(self._prefixes) > MAX_PREFIXES or self.num_blocks > MAX_BLOCKS:
            self.take_oldest(1)

    def take_oldest(self, num_blocks: int) -> list[Prefix]:
        """Removes and returns the oldest prefixes, as many as it takes to have `num_blocks`."""
        taken = []
        num_left = self.num_blocks - num_blocks
        while self._prefixes and self.num_blocks > num_left:
            _, oldest = self._prefixes.popitem(last=False)
            self.num_blocks -= len(oldest.hashes)
            taken.append(oldest)
        return taken

    def rank(self, limits: Limits, pools: Sequence[BlockPool]) -> list[Prefix]:
        """Returns what the pools still have of each prefix: proven ones first, then the newest."""

        def is_held(names: Hashes) -> Bools:
            return np.array([pool.find_written(names) >= 0 for pool in pools]).any(0).reshape(-1)

        ranked: dict[bytes, Prefix] = {}
        num_blocks = 0
        for prefix in sorted(self._prefixes.values(), key=lambda p: p.is_proven)[::-1]:
            # A window or a state serves only its own end, so each end is a prefix of its own.
            ends = prefix.ends if limits.groups.tails else {len(prefix.hashes)}
            for end in sorted(ends, reverse=True):
                hashes = prefix.hashes[:end]
                count = longest_prefix(limits.groups, limits.block_size, hashes, is_held).num_usable
                if not count or hashes[count - 1].tobytes() in ranked:
                    continue
                num_blocks += count
                if num_blocks > MAX_BLOCKS:
                    return list(ranked.values())
                ranked[hashes[count - 1].tobytes()] = Prefix(hashes[:count], owner=prefix.owner)
        return list(ranked.values())

    def forget(self, order: ForgetOrder) -> None:
        """Drops the prefixes of an order's owners."""
        for key, prefix in list(self._prefixes.items()):
            if order.covers(prefix.owner):
                del self._prefixes[key]
                self.num_blocks -= len(prefix.hashes)


class _Forgetting(NamedTuple):
    """Files that are to be deleted, once the call under way has ended."""

    deletions: Sequence[Deletion]
    done: Future[DeletedFiles]


class _Call(NamedTuple):
    """A call to the disk that is under way."""

    future: Future[Any]
    then: Callable[[Any], None]  # gets its result, or None if it failed


class Saver:
    """Writes served prefixes to the disk, with one call under way at a time.

    It *surveys* what the disk lacks, *stages* a batch of that by copying it to memory, and writes
    the batch. Only staging pins blocks, with the leases that peers get. A prefix that is evicted
    before its turn is not written.
    """

    def __init__(
        self,
        disk: Disk,
        scheduler: Scheduler,
        leases: Leases,
        max_batch_blocks: int,
        wake: Callable[[], None],
    ) -> None:
        self._disk = disk
        self._scheduler = scheduler
        self._leases = leases
        self._max_batch_blocks = max_batch_blocks
        self._wake = wake
        self._queue = ServedPrefixes()
        self._num_due = 0  # blocks in the survey under way, or in its runs that are left
        self._runs: deque[BlockRun] = deque()
        self._call: _Call | None = None
        self._staged: list[tuple[BlockRun, Lease]] = []
        self._resets: list[Future[None]] = []  # that wait for a clearing to begin
        self._forgettings: deque[_Forgetting] = deque()  # The first may be under way.
        self._unix_offset_s = 0.0
        self._flushes: list[Future[None]] = []
        self.num_written_blocks = 0
        self.num_failed_writes = 0
        self.used_bytes = 0

    @property
    def is_idle(self) -> bool:
        """Whether all that it was given is on the disk, or has been given up."""
        return self._call is None and not self._runs and not self._queue.num_blocks

    def add(self, prefix: Prefix) -> None:
        """Queues a prefix to be written."""
        self._queue.add(prefix)

    def tend(self, now_s: float) -> None:
        """Takes in the call that has ended, if one has, and begins the next.

        It goes on by one call at most, so that a step passes between a prefix's end and its
        staging. That step may register the prefix's last state.
        """
        self._unix_offset_s = time.time() - now_s
        call = self._call
        if call is not None and call.future.done():
            self._call = None
            error = call.future.exception()
            if error is not None:
                self.num_failed_writes += 1
                _log.warning("The disk cache failed.", exc_info=error)
            call.then(None if error else call.future.result())
        if self._call is None:
            self._begin_next(now_s)
        self._scheduler.note_unsaved(self._queue.num_blocks + self._num_due)

    def flush(self, done: Future[None]) -> None:
        """Resolves `done` once nothing is left to write."""
        self._flushes.append(done)

    def clear(self, done: Future[None]) -> None:
        """Deletes the files after the write under way, and then resolves `done`.

        Call it after the pools were reset, so that nothing that is queued can be staged any more.
        """
        self._queue.forget(ForgetOrder())
        self._runs.clear()
        self._num_due = 0
        self._resets.append(done)
        self._scheduler.set_disk_usable(False)

    def forget(self, order: ForgetOrder) -> None:
        """Drops what is queued of an order's owners.

        Call it after the pools have forgotten them. A survey that is under way then finds nothing
        of theirs to stage, and a batch that is being staged has lost their leases.
        """
        self._queue.forget(order)
        self._num_due -= sum(len(run.hashes) for run in self._runs if order.covers(run.owner))
        self._runs = deque(run for run in self._runs if not order.covers(run.owner))

    def delete(self, deletions: Sequence[Deletion], done: Future[DeletedFiles]) -> None:
        """Deletes some owners' files after the write under way, and then resolves `done`."""
        self._forgettings.append(_Forgetting(deletions, done))

    def close(self) -> None:
        """Fails the flushes, resets and deletions that still wait."""
        futures: list[Future[Any]] = [each.done for each in self._forgettings]
        for waiting in futures + self._resets + self._flushes:
            waiting.set_exception(UnavailableError("The engine has stopped."))

    def _begin_next(self, now_s: float) -> None:
        """Begins the most urgent of: deleting, clearing, staging, surveying."""
        if self._forgettings:
            self._begin(self._disk.delete_owned(self._forgettings[0].deletions), self._deleted)
            return
        if self._resets:
            count = len(self._resets)
            self._begin(self._disk.clear(), lambda used: self._cleared(used, count))
            return
        self._lease_batch(now_s)
        if self._staged:
            tiers = np.concatenate([lease.tiers for _, lease in self._staged])
            places = np.concatenate([lease.places for _, lease in self._staged])
            self._scheduler.begin_copy_out()
            staging = self._disk.stage(tiers, places)
            self._begin(staging, lambda _: self._write(staging.exception() is None))
        elif self._runs:  # A whole batch had been evicted. The steps do not wait for the next.
            self._wake()
        elif prefixes := self._queue.take_oldest(SURVEYED_BLOCKS):
            self._num_due = sum(len(prefix.hashes) for prefix in prefixes)
            self._begin(self._disk.survey(prefixes), self._surveyed)
        else:
            while self._flushes:
                self._flushes.pop().set_result(None)

    def _begin(self, call: Future[Any], then: Callable[[Any], None]) -> None:
        self._call = _Call(call, then)
        call.add_done_callback(lambda _: self._wake())

    def _surveyed(self, runs: list[BlockRun] | None) -> None:
        if runs and not self._resets:
            self._runs.extend(runs)
        self._num_due = sum(len(run.hashes) for run in self._runs)

    def _lease_batch(self, now_s: float) -> None:
        """Pins the next runs. One whose end has been evicted is still worth writing in part."""
        room = self._max_batch_blocks
        for _ in range(min(len(self._runs), MAX_BATCH_RUNS)):
            if self._staged and len(self._runs[0].hashes) > room:
                break
            run = self._runs.popleft()
            self._num_due -= len(run.hashes)
            answer = Future[Lease]()
            self._leases.lend(run.hashes, 0.0, now_s, answer)
            lease = answer.result()
            count = len(lease.places)
            if count:
                self._staged.append((run._replace(hashes=run.hashes[:count]), lease))
                room -= count

    def _write(self, is_copied: bool) -> None:
        """Unpins the staged blocks, and writes their copy."""
        staged = self._staged
        self._staged = []
        self._scheduler.end_copy_out()
        runs = []
        start = 0
        for run, lease in staged:
            # A block whose lease ended early may have been overwritten while it was being copied.
            if self._leases.give_back(lease.id) and is_copied:
                runs.append(StagedRun(run, start))
            start += len(run.hashes)
        self._begin(self._disk.write(runs, self._unix_offset_s), self._written)

    def _written(self, written: Written | None) -> None:
        if written is not None:
            self.num_written_blocks += written.num_blocks
            self.num_failed_writes += written.num_failures
            self.used_bytes = written.used_bytes

    def _deleted(self, deleted: DeletedFiles | None) -> None:
        done = self._forgettings.popleft().done
        if deleted is None:
            done.set_exception(UnavailableError("A file of the disk cache could not be deleted."))
        else:
            self.used_bytes = deleted.used_bytes
            done.set_result(deleted)

    def _cleared(self, used_bytes: int | None, num_resets: int) -> None:
        for done in self._resets[:num_resets]:
            if used_bytes is None:
                done.set_exception(UnavailableError("The disk cache could not be emptied."))
            else:
                self.used_bytes = used_bytes
                done.set_result(None)
        del self._resets[:num_resets]
        self._scheduler.set_disk_usable(not self._resets)
