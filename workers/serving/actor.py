"""The Ray actor of one rank.

Through Ray, the supervisor starts, checks and kills every rank. Whatever else it wants of a worker
it asks of rank 0, which commands the others. Requests and blocks never pass through Ray.
"""

import asyncio
import copy
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from warmfleet.core.heap import settle_heap
from warmfleet.core.options import EngineOptions
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, PastForget
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import in_daemon_thread
from warmfleet.models import open_checkpoint
from warmfleet.models.loading import reading_update
from warmfleet.wire.actor import FleetActor
from warmfleet.wire.generation import Submission
from warmfleet.wire.placement import WorkerId
from warmfleet.workers.parallel.links import ExpertsMeeting, RankGroup
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.runner.ranks import Follower
from warmfleet.workers.runner.startup import Started
from warmfleet.workers.serving.first_model import open_first_model, read_model_files

if TYPE_CHECKING:
    from warmfleet.workers.parallel.experts import ExpertExchange
    from warmfleet.workers.serving.server import WorkerServer


@dataclass(frozen=True, slots=True)
class LoadOrder:
    """Tells a worker's ranks what to load."""

    options: EngineOptions
    worker_id: WorkerId
    meeting: tuple[str, int]  # rank 0's host and port
    # The tokenizer is always that of the model which the fleet started with. These files stand in
    # for its folder.
    model_files: dict[str, bytes]
    is_trial: bool  # The weights are new to the fleet, and are checked as an update's are.


@dataclass(frozen=True, slots=True)
class LoadedRank:
    """Tells the supervisor what a rank has loaded."""

    info: RunnerInfo
    address: str  # of the worker's gRPC server, which only rank 0 has; empty on the others
    commit: str | None  # of the weights, if they are from the hub


class WorkerActor(FleetActor):
    """Runs one rank of a worker in a process of its own.

    The supervisor imports this class, so the engine and the model's code are imported by `load`.
    """

    _server: "WorkerServer | None" = None  # on rank 0
    _following: asyncio.Future[None]  # on the other ranks: it ends when they leave the group
    _experts: "ExpertExchange | None" = None  # with `--enable-expert-parallel`
    _serving_experts: asyncio.Future[None] | None = None  # It ends only by a failure.

    # Calls to every rank.

    async def load(self, order: LoadOrder, rank: int, num_neighbours: int) -> LoadedRank:
        """Loads the order's weights, as one of `num_neighbours` ranks on its machine."""
        self._share = MachineShare(num_neighbours, self.options.cpus_per_worker)
        self._first_model = await asyncio.to_thread(
            open_first_model, self.options, order.model_files, _session_folder()
        )
        self._commit = order.options.revision
        if self.options.spreads_experts:
            self._experts = await asyncio.to_thread(self._open_exchange, order.worker_id)
        start = self._start_trial_runner if order.is_trial else self._start_runner
        group = self._rank_group(rank, order.meeting)
        started = await asyncio.to_thread(start, order.options, group)
        await self._set_up_rank(started)
        address = self._server.address if self._server else ""
        return LoadedRank(started.runner.info, address, self._commit)

    async def check(self, hold_s: float) -> str | None:
        """Waits as `heartbeat` does, but ends early with a reason to replace the worker."""
        if self._serving_experts is not None and self._serving_experts.done():
            return f"it stopped serving its experts: {self._serving_experts.exception()!r}"
        if self._experts is not None and (problem := self._experts.check()):
            return problem
        if self._server is not None:
            return await self._server.await_problem(hold_s)
        await asyncio.wait([self._following], timeout=hold_s)
        if self._following.done():
            return f"a rank stopped following: {self._following.exception()!r}"
        return None

    # Calls to rank 0 alone.

    async def free_port(self) -> int:
        """Returns a port of this machine at which the ranks can meet."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        with socket.create_server((self.host, 0), family=family) as probe:
            return int(probe.getsockname()[1])

    async def start_serving(self, worker_id: WorkerId, epoch: int, num_updates: int) -> None:
        """Starts the engine, once every rank has loaded."""
        settle_heap()
        await self._worker.start(
            worker_id,
            epoch,
            checkpoint=self._first_model,
            num_updates=num_updates,
            step_clock=self._experts.step_clock if self._experts else None,
        )
        if self._experts is not None:
            serving = in_daemon_thread(self._experts.serve_while_idle)
            self._serving_experts = asyncio.wrap_future(serving)

    async def meet_at(self, meeting: ExpertsMeeting) -> None:
        """Takes note of where the workers that share the experts meet, and whether all are up."""
        assert self._experts is not None
        self._experts.meet_at(meeting)

    async def inform_worker(
        self, controller_address: str | None, num_neighbours: list[int]
    ) -> None:
        """Takes note of where the controller is, and of how many ranks each rank's machine has."""
        self._worker.follow(controller_address)
        await self._worker.share_machines(num_neighbours)

    async def read_model_files(self) -> dict[str, bytes]:
        """Returns the first model's config and tokenizer, or nothing if the hub has them."""
        if self._first_model.revision is not None:
            return {}
        return await asyncio.to_thread(read_model_files, self._first_model.folder)

    async def stage_update(
        self, model: str, revision: str | None, model_files: dict[str, bytes]
    ) -> list[tuple[FleetSpec, str | None]]:
        """Loads new weights beside the old on every rank. Returns each rank's spec and commit."""
        return await self._worker.stage_update(model, revision, model_files)

    async def apply_update(self, num_updates: int) -> None:
        """Swaps the staged weights in on every rank."""
        await self._worker.apply_update(num_updates)

    async def discard_update(self) -> None:
        """Frees the staged weights on every rank."""
        await self._worker.discard_update()

    async def pin(self, submission: Submission) -> str | None:
        """Computes a prompt and keeps its blocks. Returns None, or else why they are not kept."""
        # Ray hands arrays over read-only, which numba would compile for anew.
        return await self._worker.pin(copy.deepcopy(submission))

    async def keep_pins(self, wanted: set[str]) -> set[str]:
        """Drops all other pins. Returns those that the worker holds."""
        return await self._worker.keep_pins(wanted)

    async def forget(self, order: ForgetOrder, before_unix_s: float) -> ForgottenCounts:
        """Ends an order's requests, deletes all that is held of its owners, and counts by place."""
        return await self._worker.forget(order, before_unix_s)

    async def forget_on_disk(self, past: Sequence[PastForget]) -> None:
        """Deletes the files that earlier orders would have, had this worker's disk been in use."""
        await self._worker.forget_on_disk(past)

    async def add_adapter(self, packed: bytes) -> None:
        """Keeps a LoRA adapter in host memory, from where a step loads it onto every rank."""
        await self._worker.engine.add_adapter(packed)

    async def keep_adapters(self, digests: set[str]) -> set[str]:
        """Drops the other adapters that no request uses. Returns those that are in use."""
        return await self._worker.engine.keep_adapters(digests)

    async def drain(self) -> None:
        """Lets the running requests end, and hands the cache over."""
        await self._worker.drain()

    async def flush(self) -> None:
        """Writes what is due to the disk."""
        await self._worker.flush()

    @property
    def _worker(self) -> "WorkerServer":
        assert self._server is not None, "Only rank 0 takes this call."
        return self._server

    def _rank_group(self, rank: int, meeting: tuple[str, int]) -> RankGroup | None:
        if self.options.tensor_parallel_size == 1:
            return None
        leader_host, port = meeting
        return RankGroup(
            rank=rank,
            size=self.options.tensor_parallel_size,
            host=self.host,
            port=port,
            leader_host=leader_host,
            secret=self.credentials.secret,
        )

    def _open_exchange(self, worker_id: WorkerId) -> "ExpertExchange":
        from warmfleet.workers.parallel.experts import ExpertExchange

        options = self.options
        group = RankGroup(worker_id, options.workers, self.host, 0, secret=self.credentials.secret)
        return ExpertExchange(group, options)

    def _start_trial_runner(self, options: EngineOptions, group: RankGroup | None) -> Started:
        """Starts a runner, and refuses weights that could not update the fleet's first model."""
        new = open_checkpoint(
            options.model, options.revision, options.model_impl, runner=options.runner
        )
        self._commit = new.revision
        at_commit = options.model_copy(update={"revision": new.revision})  # A branch may move on.
        with reading_update(self._first_model, new):
            return self._start_runner(at_commit, group)

    def _start_runner(self, options: EngineOptions, group: RankGroup | None) -> Started:
        from warmfleet.workers.start.build import start_runner

        return start_runner(options, self._share, group, self._experts)

    async def _set_up_rank(self, started: Started) -> None:
        """Makes the worker's server on rank 0. Any other rank starts to follow rank 0."""
        from warmfleet.workers.serving.rank import Rank, open_store
        from warmfleet.workers.serving.server import WorkerServer

        options = self.options
        runner = started.runner
        store = await asyncio.to_thread(open_store, runner, options)
        rank = Rank(
            store,
            options,
            self.credentials,
            self.host,
            share=self._share,
            scratch=_session_folder(),
            tower=started.tower,
        )
        if isinstance(runner, Follower):
            self._rank = rank  # to keep its tasks alive
            await rank.start()
            self._following = asyncio.wrap_future(in_daemon_thread(runner.follow))
        else:
            self._server = WorkerServer(runner, options, self.credentials, self.host, rank)


def _session_folder() -> Path:
    """Returns the folder of this Ray session on this machine."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())
