"""What every rank of a worker holds, and the commands that rank 0 can give it."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from warmfleet.core.arrays import BlockIds, Bytes, Hashes, Ints
from warmfleet.core.options import FleetOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.wire.channels import Credentials
from warmfleet.workers.engine.updates import WeightSwap
from warmfleet.workers.kv.disk import RankDisk, StagedRun, Written
from warmfleet.workers.kv.disk_format import Deletion
from warmfleet.workers.kv.disk_runs import BlockRun, DeletedFiles
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.parallel.commands import RankCommands
from warmfleet.workers.parallel.links import Links
from warmfleet.workers.runner.base import Runner
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.runner.ranks import ParallelRunner
from warmfleet.workers.runner.tower import Tower
from warmfleet.workers.scheduler.tiers import DiskSource
from warmfleet.workers.scheduler.transfers import Prefix
from warmfleet.workers.serving.first_model import open_first_model
from warmfleet.workers.serving.transport import BlockTransport


class LentBlocks(NamedTuple):
    """Says where the blocks that a peer has lent can be read."""

    addresses: list[str]  # of the transport of each of the peer's ranks
    tiers: Bytes  # [blocks]
    places: Ints  # [blocks]: each block's index in its tier


def open_store(runner: Runner, options: FleetOptions) -> BlockStore:
    """Allocates a rank's host memory for blocks. Pinning a large tier can take seconds."""
    return BlockStore(runner, options.host_cache_gb, options.tensor_parallel_size)


class Rank:
    """Holds one rank's part of the worker: its share of each block, its files and its weights.

    Apart from `start` and `stop`, each method is a command, which rank 0 runs on all ranks through
    `commands.run_on_all`. A worker of one rank takes the same path.
    """

    def __init__(
        self,
        store: BlockStore,
        options: FleetOptions,
        credentials: Credentials,
        host: str,
        *,
        share: MachineShare | None = None,
        scratch: Path | None = None,
        tower: Tower | None = None,
    ) -> None:
        """`share` is what the runner was built with, and `scratch` a folder on this machine."""
        runner = store.runner
        if isinstance(runner, ParallelRunner):
            self.commands = runner.commands
        else:
            self.commands = RankCommands(Links())
        self.store = store
        self.tower = tower  # Only rank 0 of a model that reads images has one.
        self.disk = RankDisk.open(store, options, self.commands.rank)
        self._options = options
        self._share = share or MachineShare()
        self._scratch = scratch or Path(tempfile.gettempdir())
        self._weights = WeightSwap(runner, options, self.disk, tower)
        self._transport = BlockTransport(store, credentials, host)
        self._pull_stops: dict[int, asyncio.Event] = {}  # by the ids of the pulls under way

    async def start(self) -> None:
        """Starts to answer the pulls of peers and the commands of rank 0."""
        self._transport.start()
        await self.commands.serve(self)

    async def stop(self) -> None:
        """Undoes `start`, and waits for the reads from the disk that are under way."""
        await self.commands.close()
        await self._transport.close()
        if self.disk is not None:
            await asyncio.to_thread(self.disk.close)

    # Host memory.

    async def offload(self, block_ids: BlockIds, host_blocks: Ints) -> None:
        """Copies blocks from the device to host memory."""
        await asyncio.to_thread(self.store.offload, block_ids, host_blocks)

    async def restore(self, host_blocks: Ints, block_ids: BlockIds) -> None:
        """Copies blocks from host memory to the device."""
        await asyncio.to_thread(self.store.restore, host_blocks, block_ids)

    # Peers.

    async def locate_transport(self) -> str:
        """Returns the address at which a peer reads this rank's part of lent blocks."""
        return self._transport.address

    async def pull(self, pull_id: int, lent: LentBlocks, block_ids: BlockIds) -> int:
        """Reads blocks from the same rank of a peer. Returns how many leading ones arrived."""
        address = lent.addresses[self.commands.rank]
        stop = asyncio.Event()
        self._pull_stops[pull_id] = stop
        try:
            return await self._transport.fetch(address, lent.tiers, lent.places, block_ids, stop)
        finally:
            del self._pull_stops[pull_id]

    async def abort_pull(self, pull_id: int) -> None:
        """Makes that `pull` return soon, unless it has returned already."""
        if pull_id in self._pull_stops:
            self._pull_stops[pull_id].set()

    # The disk.

    async def load_from_disk(self, source: DiskSource, hashes: Hashes, block_ids: BlockIds) -> int:
        """Reads blocks from this rank's files. Returns how many leading ones arrived."""
        assert self.disk is not None
        return await asyncio.wrap_future(self.disk.load(source, hashes, block_ids))

    async def survey_disk(self, prefixes: Sequence[Prefix]) -> list[BlockRun]:
        """Returns the runs of these prefixes for which this rank has no file."""
        assert self.disk is not None
        return await asyncio.wrap_future(self.disk.survey(prefixes))

    async def stage_for_disk(self, tiers: Bytes, places: Ints) -> None:
        """Copies blocks to the memory from which `write_to_disk` takes them."""
        assert self.disk is not None
        await asyncio.wrap_future(self.disk.stage(tiers, places))

    async def write_to_disk(self, runs: Sequence[StagedRun], unix_offset_s: float) -> Written:
        """Writes the staged blocks, a file for each run."""
        assert self.disk is not None
        return await asyncio.wrap_future(self.disk.write(runs, unix_offset_s))

    async def delete_from_disk(self, deletions: Sequence[Deletion]) -> DeletedFiles:
        """Deletes some owners' files, of every model and rank that this rank's directory has."""
        assert self.disk is not None
        return await asyncio.wrap_future(self.disk.delete_owned(deletions))

    async def clear_disk(self) -> int:
        """Deletes this model's files. Returns the bytes that other models still take."""
        assert self.disk is not None
        return await asyncio.wrap_future(self.disk.clear())

    # Weights and threads.

    async def stage_weights(
        self, model: str, revision: str | None, model_files: dict[str, bytes]
    ) -> tuple[FleetSpec, str | None]:
        """Loads new weights into host memory while steps go on. Returns their spec and commit."""
        first = await asyncio.to_thread(open_first_model, self._options, model_files, self._scratch)
        return await asyncio.to_thread(self._weights.stage, first, model, revision)

    async def swap_weights(self) -> None:
        """Makes the staged weights those of later steps."""
        await asyncio.to_thread(self._weights.swap)

    async def discard_weights(self) -> None:
        """Frees the staged weights."""
        self._weights.discard()

    async def share_machine(self, num_neighbours: Sequence[int]) -> None:
        """Takes a fair share of the cores, given how many ranks each rank's machine has."""
        num_processes = num_neighbours[self.commands.rank]
        if num_processes != self._share.num_processes:
            self._share = MachineShare(num_processes, self._options.cpus_per_worker)
            self.store.runner.set_num_threads(self._share.threads())
            if self.tower is not None:
                self.tower.set_num_threads(self._share.threads())
