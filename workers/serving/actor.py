"""The Ray actor of one rank. Ray starts, checks and stops it; all its traffic is gRPC."""

import asyncio
import copy
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from warmfleet.core.heap import settle_heap
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import in_daemon_thread
from warmfleet.models import Checkpoint, open_checkpoint
from warmfleet.models.loading import reading_update
from warmfleet.wire.actor import FleetActor
from warmfleet.wire.generation import Submission
from warmfleet.wire.placement import WorkerSlot
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.serving.first_model import open_first_model, read_model_files

if TYPE_CHECKING:
    from warmfleet.workers.serving.server import RankServer, WorkerServer


@dataclass(frozen=True, slots=True)
class LoadedRank:
    info: RunnerInfo
    address: str
    commit: str | None  # of the weights, if they are from the hub


class WorkerActor(FleetActor):
    """The supervisor imports this class, so the model's code is imported only by `load`."""

    _server: "RankServer"
    _leader: "WorkerServer | None" = None
    _following: asyncio.Future[None]

    async def free_port(self) -> int:
        """For the ranks to meet at."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        with socket.create_server((self.host, 0), family=family) as probe:
            return int(probe.getsockname()[1])

    async def load(
        self,
        options: EngineOptions,
        rank: int,
        meeting: tuple[str, int],
        num_neighbours: int,
        model_files: dict[str, bytes],
        is_trial: bool,
    ) -> LoadedRank:
        """Loads the weights of `options`, as one of `num_neighbours` ranks on its machine.

        The tokenizer is always that of the model which the fleet started with, whose `model_files`
        stand in for its folder. A trial's weights are new to the fleet, and checked as an update.
        """
        self._share = MachineShare(num_neighbours, self.options.cpus_per_worker)
        self._served = await asyncio.to_thread(self._open_first_model, model_files)
        build = self._build_checked_runner if is_trial else self._build_runner
        self._commit = options.revision
        self._runner = runner = await asyncio.to_thread(build, options, rank, meeting)
        from warmfleet.workers.serving.server import RankServer, WorkerServer, open_store

        store = await asyncio.to_thread(open_store, runner, self.options)
        arguments = (runner, self.options, self.credentials, self.host, rank, store)
        if rank == 0:
            self._server = self._leader = WorkerServer(*arguments)
        else:
            self._server = RankServer(*arguments)
            await self._server.listen()
            self._following = asyncio.wrap_future(in_daemon_thread(runner.follow))
        return LoadedRank(runner.info, self._server.address, self._commit)

    async def serve(
        self, slot: WorkerSlot, epoch: int, other_ranks: list[str], num_updates: int
    ) -> None:
        assert self._leader is not None
        settle_heap()
        await self._leader.start(slot, epoch, other_ranks, self._served, num_updates)

    async def read_model_files(self) -> dict[str, bytes]:
        """Returns nothing for a model from the hub, which can be fetched again."""
        if self._served.revision is not None:
            return {}
        return await asyncio.to_thread(read_model_files, self._served.folder)

    async def stage_weights(
        self, model: str, revision: str | None, model_files: dict[str, bytes]
    ) -> tuple[FleetSpec, str | None]:
        served = await asyncio.to_thread(self._open_first_model, model_files)
        return await asyncio.to_thread(self._server.weights.stage, served, model, revision)

    async def discard_weights(self) -> None:
        self._server.weights.discard()

    async def swap_weights(self, num_updates: int) -> None:
        """Rank 0 first, so that no other swaps under a request."""
        if self._leader is not None:
            await asyncio.wrap_future(self._leader.engine.expect_weights(num_updates))
        await asyncio.to_thread(self._server.weights.swap)

    async def inform(self, controller_address: str | None, num_neighbours: int) -> None:
        if num_neighbours != self._share.num_processes:
            self._share = MachineShare(num_neighbours, self.options.cpus_per_worker)
            self._runner.set_num_threads(self._share.threads())
        if self._leader is not None:
            self._leader.follow(controller_address)

    async def check(self, hold_s: float) -> str | None:
        """A loaded rank's `heartbeat`. It ends early with a reason to replace the worker."""
        if self._leader is not None:
            return await self._leader.await_problem(hold_s)
        ended, _ = await asyncio.wait([self._following], timeout=hold_s)
        return f"a rank stopped following: {self._following.exception()!r}" if ended else None

    async def pin(self, submission: Submission) -> str | None:
        assert self._leader is not None
        # Ray hands arrays over read-only, which numba would compile for anew.
        return await self._leader.pin(copy.deepcopy(submission))

    async def keep_pins(self, wanted: set[str]) -> set[str]:
        assert self._leader is not None
        return await self._leader.keep_pins(wanted)

    async def add_adapter(self, packed: bytes) -> None:
        assert self._leader is not None
        await self._leader.engine.add_adapter(packed)

    async def keep_adapters(self, digests: set[str]) -> set[str]:
        assert self._leader is not None
        return await self._leader.engine.keep_adapters(digests)

    async def drain(self) -> None:
        assert self._leader is not None
        await self._leader.drain()

    async def flush(self) -> None:
        assert self._leader is not None
        await self._leader.flush()

    def _open_first_model(self, model_files: dict[str, bytes]) -> Checkpoint:
        context = ray.get_runtime_context()
        session_folder = Path(context.get_temp_dir(), context.get_session_name())
        return open_first_model(self.options, model_files, session_folder)

    def _build_checked_runner(
        self, options: EngineOptions, rank: int, meeting: tuple[str, int]
    ) -> Any:
        new = open_checkpoint(options.model, options.revision, options.model_impl)
        self._commit = new.revision
        pinned = options.model_copy(update={"revision": new.revision})  # A branch may move on.
        with reading_update(self._served, new):
            return self._build_runner(pinned, rank, meeting)

    def _build_runner(self, options: EngineOptions, rank: int, meeting: tuple[str, int]) -> Any:
        import warmfleet.workers.serving.server  # noqa: F401  (slow, so not on the event loop)
        from warmfleet.workers.runner.build import RankGroup, build_runner

        size = self.options.tensor_parallel_size
        leader_host, port = meeting
        secret = self.credentials.secret
        ranks = RankGroup(rank, size, self.host, port, leader_host, secret) if size > 1 else None
        return build_runner(options, self._share, ranks)
