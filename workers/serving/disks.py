"""The disk tier of a worker with several ranks. Each has its own files, maybe on its own node."""

import asyncio
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from warmfleet.cache.events import CacheEvents
from warmfleet.core.arrays import BlockIds, Bytes, Hashes, Ints
from warmfleet.workers.kv.disk import StagedRun, Written
from warmfleet.workers.kv.disk_format import Deletion
from warmfleet.workers.kv.disk_runs import BlockRun, DeletedFiles
from warmfleet.workers.scheduler.tiers import DiskSource
from warmfleet.workers.scheduler.transfers import Prefix
from warmfleet.workers.serving.rank import Rank

_T = TypeVar("_T")


class WorkerDisk:
    """Makes the files of all ranks look like one `Disk` to the engine. Make it on the event loop.

    A block counts as read once every rank has read its part, and all ranks write what any lacks.
    """

    def __init__(self, rank: Rank) -> None:
        assert rank.disk is not None
        self._own = rank.disk
        self._rank = rank
        self._commands = rank.commands
        self._loop = asyncio.get_running_loop()

    @property
    def id(self) -> int:
        """The id of rank 0's directory."""
        return self._own.id

    def take_events(self) -> CacheEvents:
        """Returns rank 0's events, which stand for those of all ranks."""
        return self._own.take_events()

    def announce(self) -> Future[None]:
        """Adds events for what rank 0's directory holds already."""
        return self._own.announce()

    def look_up(self, questions: Sequence[tuple[Hashes, int]]) -> Future[list[int]]:
        """Counts stored blocks on rank 0 alone. What another rank lacks shows in `load`."""
        return self._own.look_up(questions)

    def load(self, source: DiskSource, hashes: Hashes, block_ids: BlockIds) -> Future[int]:
        """Starts to read blocks. The result is how many leading ones arrived on every rank."""

        async def load() -> int:
            command = self._rank.load_from_disk
            return min(await self._commands.run_on_all(command, source, hashes, block_ids))

        return self._start(load())

    def survey(self, prefixes: Sequence[Prefix]) -> Future[list[BlockRun]]:
        """Starts to list the runs of these prefixes that any rank lacks, each once."""

        async def survey() -> list[BlockRun]:
            runs_by_rank = await self._commands.run_on_all(self._rank.survey_disk, list(prefixes))
            distinct = {run.hashes.tobytes(): run for runs in runs_by_rank for run in runs}
            return list(distinct.values())

        return self._start(survey())

    def stage(self, tiers: Bytes, places: Ints) -> Future[None]:
        """Starts to copy blocks to the memory from which each rank writes them."""

        async def stage() -> None:
            await self._commands.run_on_all(self._rank.stage_for_disk, tiers, places)

        return self._start(stage())

    def write(self, runs: Sequence[StagedRun], unix_offset_s: float) -> Future[Written]:
        """Starts to write the staged blocks. Only those that every rank wrote are counted."""

        async def write() -> Written:
            command = self._rank.write_to_disk
            by_rank = await self._commands.run_on_all(command, list(runs), unix_offset_s)
            return Written(
                num_blocks=min(each.num_blocks for each in by_rank),
                num_failures=sum(each.num_failures for each in by_rank),
                used_bytes=by_rank[0].used_bytes,
            )

        return self._start(write())

    def delete_owned(self, deletions: Sequence[Deletion]) -> Future[DeletedFiles]:
        """Starts to delete files. Of ranks that share a directory, only one counts each."""

        async def delete() -> DeletedFiles:
            by_rank = await self._commands.run_on_all(self._rank.delete_from_disk, list(deletions))
            return DeletedFiles(
                num_owned=sum(each.num_owned for each in by_rank),
                num_ownerless=sum(each.num_ownerless for each in by_rank),
                used_bytes=by_rank[0].used_bytes,
            )

        return self._start(delete())

    def clear(self) -> Future[int]:
        """Starts to delete this model's files. The result is the bytes left on rank 0's disk."""

        async def clear() -> int:
            bytes_left = await self._commands.run_on_all(self._rank.clear_disk)
            return bytes_left[0]

        return self._start(clear())

    def _start(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)
