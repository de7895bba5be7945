"""One rank's disk tier: copies between its pool and its files, away from the engine's thread."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from warmfleet.cache.events import NO_EVENTS, CacheEvents
from warmfleet.core.arrays import BlockIds, Bytes, Hashes, Ints
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import in_daemon_thread
from warmfleet.workers.kv.disk_format import Deletion
from warmfleet.workers.kv.disk_runs import BlockRun, DeletedFiles, RunFiles
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.scheduler.tiers import DiskSource
from warmfleet.workers.scheduler.transfers import Prefix

READ_TIMEOUT_S = 5.0  # for one file
READS_AHEAD = 4
MAX_EVENTS_PER_REPORT = 2**16  # and the rest of the last file

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class StagedRun(NamedTuple):
    """A run whose blocks have been copied to memory."""

    run: BlockRun
    start: int  # the index of its first block among the staged ones


class Written(NamedTuple):
    """What came of writing a batch."""

    num_blocks: int
    num_failures: int  # of files
    used_bytes: int


class Disk(Protocol):
    """The disk tier of all ranks of a worker. Each call returns at once.

    Of `survey`, `stage`, `write`, `clear` and `delete_owned`, one is under way at a time.
    """

    @property
    def id(self) -> int:
        """A number that is the same for all workers that see the same directory."""

    def take_events(self) -> CacheEvents:
        """Returns which blocks it has stored and removed since the last call, or the first few."""

    def announce(self) -> Future[None]:
        """Adds events for what the directory holds already."""

    def look_up(self, questions: Sequence[tuple[Hashes, int]]) -> Future[list[int]]:
        """Finds how many leading blocks it has of each prompt, as `RunFiles.count_stored` does."""

    def load(self, source: DiskSource, hashes: Hashes, block_ids: BlockIds) -> Future[int]:
        """Reads blocks into the pool, and resolves to how many leading ones arrived whole.

        It ends even if the disk hangs.
        """

    def survey(self, prefixes: Sequence[Prefix]) -> Future[list[BlockRun]]:
        """Lists the runs of these prefixes that it lacks, as `RunFiles.list_missing` does."""

    def stage(self, tiers: Bytes, places: Ints) -> Future[None]:
        """Copies blocks to memory, so that no block is pinned while the disk is waited for."""

    def write(self, runs: Sequence[StagedRun], unix_offset_s: float) -> Future[Written]:
        """Writes a file for each run, from what was staged. `RunFiles.write` has the offset."""

    def delete_owned(self, deletions: Sequence[Deletion]) -> Future[DeletedFiles]:
        """Deletes some owners' files of every model, as `RunFiles.delete_owned` does."""

    def clear(self) -> Future[int]:
        """Deletes this model's files, and resolves to the bytes that other models still take."""


class RankDisk:
    """Implements `Disk` for one rank.

    A mount can hang, so files are touched only by daemon threads, which never write to the pool.
    """

    def __init__(self, store: BlockStore, files_of: Callable[[FleetSpec], RunFiles]) -> None:
        self._store = store
        self._files_of = files_of
        self._files = files_of(store.runner.info.spec)
        self._loaders = ThreadPoolExecutor(2, "warmfleet-load")
        self._staged: Bytes = np.empty(0, np.uint8)  # kept, since fresh pages cost more than a copy
        self._overdue: Future[Any] | None = None  # a read that hangs; none follows until it ends
        self._is_failing = False  # so that a run of failed writes is logged once

    @classmethod
    def open(cls, store: BlockStore, options: EngineOptions, rank: int = 0) -> Self | None:
        """Returns the disk that the options name, or None if they name none."""
        path = options.disk_cache_dir
        if path is None:
            return None
        size = options.disk_cache_bytes
        return cls(store, lambda spec: RunFiles(path, size, spec, store.block_bytes, rank))

    @property
    def id(self) -> int:
        return self._files.directory.id

    def take_events(self) -> CacheEvents:
        unsent = self._files.events
        if not unsent:
            return NO_EVENTS
        parts = []
        count = 0
        while unsent and count < MAX_EVENTS_PER_REPORT:
            parts.append(unsent.popleft())
            count += len(parts[-1])
        return CacheEvents.join(*parts)

    def announce(self) -> Future[None]:
        return in_daemon_thread(self._files.announce)

    def switch_to(self, spec: FleetSpec) -> None:
        """Moves on to the files of new weights.

        A write that is under way does no harm, since the new weights never get its hashes.
        """
        self._files = self._files_of(spec)

    def look_up(self, questions: Sequence[tuple[Hashes, int]]) -> Future[list[int]]:
        return in_daemon_thread(lambda: self._files.count_stored(questions))

    def load(self, source: DiskSource, hashes: Hashes, block_ids: BlockIds) -> Future[int]:
        return self._loaders.submit(self._load, source, hashes, block_ids)

    def survey(self, prefixes: Sequence[Prefix]) -> Future[list[BlockRun]]:
        return in_daemon_thread(lambda: self._files.list_missing(prefixes))

    def stage(self, tiers: Bytes, places: Ints) -> Future[None]:
        def copy() -> None:
            if len(self._staged) < len(places):
                self._staged = np.empty((len(places), self._store.block_bytes), np.uint8)
            self._store.read(tiers, places, self._staged[: len(places)])

        return in_daemon_thread(copy)

    def write(self, runs: Sequence[StagedRun], unix_offset_s: float) -> Future[Written]:
        return in_daemon_thread(lambda: self._write(runs, unix_offset_s))

    def delete_owned(self, deletions: Sequence[Deletion]) -> Future[DeletedFiles]:
        return in_daemon_thread(lambda: self._files.delete_owned(deletions))

    def clear(self) -> Future[int]:
        def clear() -> int:
            self._files.directory.clear()
            return self._files.directory.used_bytes

        return in_daemon_thread(clear)

    def close(self) -> None:
        """Waits for the loads that have begun, and cancels the others."""
        self._loaders.shutdown(cancel_futures=True)

    def _load(self, source: DiskSource, hashes: Hashes, block_ids: BlockIds) -> int:
        if self._overdue is not None and not self._overdue.done():
            return 0
        wanted = {name.tobytes(): index for index, name in enumerate(hashes)}
        arrived = np.zeros(len(hashes) + 1, np.bool_)  # The last stays False, for `argmin`.
        try:
            runs = self._await(in_daemon_thread(lambda: self._files.locate(*source)))
            runs = [run for run in runs if any(name.tobytes() in wanted for name in run)]
            for run, data in zip(runs, self._read_ahead(runs), strict=True):
                if data is None:
                    break
                indices = np.array([wanted.get(name.tobytes(), -1) for name in run])
                is_wanted = indices >= 0
                if not is_wanted.all():  # The device has some of the run.
                    data = data[is_wanted]
                    indices = indices[is_wanted]
                self._store.write(block_ids[indices], data)
                arrived[indices] = True
        except TimeoutError:
            _log.warning("The disk cache does not answer; computing instead.")
        return int(arrived.argmin())

    def _read_ahead(self, runs: Sequence[Hashes]) -> Iterator[Bytes | None]:
        """Yields each run's blocks, or None, with several reads under way at once."""
        reads: deque[Future[Bytes | None]] = deque()
        for run in runs:
            reads.append(in_daemon_thread(functools.partial(self._files.read, run)))
            if len(reads) == READS_AHEAD:
                yield self._await(reads.popleft())
        while reads:
            yield self._await(reads.popleft())

    def _await(self, call: Future[_T]) -> _T:
        try:
            return call.result(READ_TIMEOUT_S)
        except TimeoutError:
            self._overdue = call
            raise

    def _write(self, runs: Sequence[StagedRun], unix_offset_s: float) -> Written:
        num_blocks = num_failures = 0
        for run, start in runs:
            blocks = self._staged[start : start + len(run.hashes)]
            assert len(blocks) == len(run.hashes)
            try:
                self._files.write(run, blocks, unix_offset_s)
            except (OSError, ConfigError) as error:
                if not self._is_failing:
                    _log.warning("The disk cache cannot be written.", extra={"cause": str(error)})
                self._is_failing = True
                num_failures += 1
            else:
                self._is_failing = False
                num_blocks += len(blocks)
        return Written(num_blocks, num_failures, self._files.directory.used_bytes)
