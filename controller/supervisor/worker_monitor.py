"""Keeps one worker alive: a group of ranks that start, fail and restart together."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, cast

from ray.exceptions import RayError

from warmfleet.controller.supervisor.monitor import (
    LOADING_SILENCE_S,
    Monitor,
    UnhealthyError,
    cause_of,
    watch,
)
from warmfleet.controller.supervisor.shared import RankActors, Shared
from warmfleet.controller.supervisor.updates import Staged
from warmfleet.core.errors import ModelError, StartupError, UnavailableError, WarmfleetError
from warmfleet.core.options import FAREWELL_S, EngineOptions
from warmfleet.core.ownership import ForgottenCounts, PastForget
from warmfleet.core.tasks import first_of, wait_until
from warmfleet.wire.actor import ActorLocation, call
from warmfleet.wire.generation import Submission
from warmfleet.wire.placement import WorkerId
from warmfleet.wire.status import WorkerState, WorkerStatus
from warmfleet.workers.serving.actor import LoadedRank, LoadOrder

NEIGHBOUR_WAIT_S = 10.0


@dataclass(slots=True)
class _WorkerRun:
    """Holds what belongs to one run of a worker, and is forgotten when that fails."""

    ranks: RankActors = field(default_factory=RankActors)
    locations: list[ActorLocation] = field(default_factory=list)  # once every rank has a process
    address: str = ""  # of rank 0's gRPC server, once the ranks have loaded
    num_updates: int | None = None  # of the weights that it has, or is loading
    is_serving: bool = False  # Its engine runs, though it may not know the controller yet.
    has_staged: bool = False  # It may hold an update's weights beside its own.
    is_outdated: asyncio.Event = field(default_factory=asyncio.Event)  # Setting it ends the run.

    @property
    def leader(self) -> Any:
        """The actor of rank 0, which commands the others."""
        return self.ranks.handles[0]


@dataclass(slots=True)
class _WeightsTrial:
    """Asks for a run on the weights of an update that is not decided yet."""

    options: EngineOptions
    num_updates: int  # which the fleet will have if the update stands
    loaded: asyncio.Future[list[Staged]] = field(default_factory=asyncio.Future)
    decided: asyncio.Event = field(default_factory=asyncio.Event)


class WorkerMonitor(Monitor):
    """Keeps one worker running on the fleet's weights, and carries the supervisor's calls to it.

    The other parts know it as a `PinHolder`, an `AdapterHolder`, a `ForgettingWorker` and an
    `Updatable`.
    """

    def __init__(self, worker_id: WorkerId, shared: Shared) -> None:
        super().__init__(f"Worker {worker_id}")
        self.worker_id = worker_id
        self.draining = False
        self.cannot_start = False  # Its last run failed before it was ready.
        self._shared = shared
        self._options = shared.plan.options
        self._epoch = 0
        self._run = _WorkerRun()
        self._trial: _WeightsTrial | None = None  # from when it is asked for, until it is decided
        shared.nodes[worker_id] = []

    def title(self) -> str:
        nodes = dict.fromkeys(location.node for location in self._run.locations)
        if not nodes or self._shared.plan.is_embedded:
            return self.name
        return f"{self.name} on {', '.join(nodes)}"

    def status(self) -> WorkerStatus:
        """Returns the worker's state, without the load that it reports to the controller."""
        state = self._state()
        locations = self._run.locations
        return WorkerStatus(
            id=self.worker_id,
            state=state,
            epoch=self._epoch,
            pid=locations[0].pid if locations else None,
            rank_pids=tuple(location.pid for location in locations),
            node=locations[0].host if locations else "",
            address=self._run.address,
            detail=self._describe_wait() if state == "pending" else self.last_failure,
            restarts=self.restarts,
        )

    async def run(self, on_failure: Callable[[str], None]) -> None:
        try:
            await super().run(on_failure)
        finally:
            if self._trial is not None:
                self._fail_trial(self._trial, UnhealthyError("it was removed from the fleet"))

    async def live(self) -> None:
        self._epoch = self._shared.new_epoch()
        self._shared.nodes[self.worker_id] = []
        trial = self._trial
        try:
            await first_of(self._start(trial), self._keep_meeting(), self._end_if_outdated())
        except Exception as error:
            if not self._run.is_outdated.is_set():
                self.cannot_start = True
            if trial is not None:
                self._fail_trial(trial, error)
            raise
        self.ready_since = time.monotonic()
        self._shared.note_worker_up(self.worker_id)
        checks = [watch(rank.check, self._options.hang_timeout) for rank in self._run.ranks.handles]
        await first_of(
            self._keep_informed(), self._keep_meeting(), self._end_if_outdated(), *checks
        )

    def kill_actors(self) -> None:
        if self._shared.adapters is not None:
            self._shared.adapters.leave(self)
        self._shared.runtime.kill_ranks(self._run.ranks)
        self._run = _WorkerRun()
        self._shared.note_worker_lost(self.worker_id)

    async def drain(self) -> None:
        """Waits until the worker has finished its requests and handed its cache over."""
        if self.is_up:
            with contextlib.suppress(RayError):
                await call(self._run.leader.drain)

    async def flush(self) -> None:
        """Gives the worker a bounded time to write what is due to its disk."""
        if self.is_up:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(call(self._run.leader.flush), FAREWELL_S)

    # Calls that rank 0 answers. See `WorkerActor` for what each does.

    async def pin(self, submission: Submission) -> str | None:
        return cast(str | None, await self._ask("pin", submission))

    async def keep_pins(self, wanted: set[str]) -> set[str]:
        return cast(set[str], await self._ask("keep_pins", wanted))

    async def add_adapter(self, packed: bytes) -> None:
        await self._ask("add_adapter", packed)

    async def keep_adapters(self, digests: set[str]) -> set[str]:
        return cast(set[str], await self._ask("keep_adapters", digests))

    async def read_model_files(self) -> dict[str, bytes]:
        return cast(dict[str, bytes], await self._ask("read_model_files"))

    async def forget(self, past: PastForget) -> ForgottenCounts | None:
        if self._run.is_serving:
            with contextlib.suppress(UnavailableError):
                return cast(ForgottenCounts, await self._ask("forget", past.order, past.at_unix_s))
        return None

    async def _ask(self, method: str, *arguments: object) -> object:
        """Calls rank 0, or raises an `UnavailableError` if it has not loaded or has gone."""
        if self._run.address:
            with contextlib.suppress(RayError):
                return await call(getattr(self._run.leader, method), *arguments)
        raise UnavailableError(f"{self.name} has stopped.")

    # Updates of the weights. See `Updatable` for what each step does.

    async def stage_weights(self, model: str, revision: str | None) -> list[Staged]:
        if not self.is_up:
            return []
        run = self._run
        files = self._shared.desired.model_files
        try:
            return cast(list[Staged], await call(run.leader.stage_update, model, revision, files))
        except (RayError, UnavailableError) as error:
            raise self._staging_failure(error) from None
        finally:
            run.has_staged = True  # Some ranks may have them, even after a refusal.

    async def start_on_weights(self, model: str, revision: str | None) -> list[Staged]:
        assert self._shared.spec is not None
        options = self._shared.options_for(self._shared.spec, model, revision)
        trial = _WeightsTrial(options, self._shared.num_updates + 1)
        self._trial = trial
        if not self.backing_off:  # It is in another attempt to start, which is no use any more.
            self._run.is_outdated.set()
        self.hurry()
        return await trial.loaded

    async def settle_weights(self) -> None:
        if self._trial is not None:
            self._trial.decided.set()
            self._trial = None
            return
        if self.backing_off:
            self.hurry()
        run = self._run
        wanted = self._shared.num_updates
        if run.has_staged:
            await self._apply_or_discard(run, wanted)
        # A run that could not swap, or that began to load before the update, has to start again.
        if run is self._run and run.num_updates not in (None, wanted):
            run.is_outdated.set()
            self.hurry()
            await wait_until(lambda: run is not self._run)

    async def _apply_or_discard(self, run: _WorkerRun, wanted: int) -> None:
        """Swaps the staged weights in if the update stands, and frees them if it was called off."""
        run.has_staged = False
        with contextlib.suppress(RayError, WarmfleetError, TimeoutError):
            async with asyncio.timeout(self._options.step_timeout):
                if run.num_updates == wanted:
                    await call(run.leader.discard_update)
                else:
                    await call(run.leader.apply_update, wanted)
                    run.num_updates = wanted

    async def _end_if_outdated(self) -> None:
        await self._run.is_outdated.wait()
        raise UnhealthyError("it does not have the fleet's new weights")

    def _fail_trial(self, trial: _WeightsTrial, error: Exception) -> None:
        """Tells the update that waits for a trial why it failed."""
        if self._trial is trial:
            self._trial = None
        if not trial.loaded.done():
            is_refusal = isinstance(error, ModelError)
            trial.loaded.set_exception(error if is_refusal else self._staging_failure(error))

    def _staging_failure(self, error: BaseException) -> UnavailableError:
        problem = f"{self.name} failed while it loaded the weights: {cause_of(error).rstrip('.')}"
        return UnavailableError(f"{problem}. The fleet's are unchanged.")

    # Starting.

    async def _start(self, trial: _WeightsTrial | None) -> None:
        # An update's caller is waiting for a trial. Any other run can wait for room for ever.
        timeout_s = self._options.placement_timeout if trial else None
        try:
            await asyncio.wait_for(self._start_ranks(), timeout_s)
        except TimeoutError:
            raise UnhealthyError("the cluster has no room for it") from None
        checks = [watch(rank.heartbeat, LOADING_SILENCE_S) for rank in self._run.ranks.handles]
        await first_of(self._load_and_serve(trial), *checks)

    async def _start_ranks(self) -> None:
        """Returns once every rank has a process, which runs this release of warmfleet."""
        run = self._run
        self._shared.runtime.start_ranks(self.worker_id, run.ranks)
        run.locations = await asyncio.gather(*(call(rank.locate) for rank in run.ranks.handles))
        self._shared.nodes[self.worker_id] = [location.node_id for location in run.locations]
        self._shared.announce()
        ours = version("warmfleet")
        for location in run.locations:
            if location.version != ours:
                raise StartupError(f"{location.node} has warmfleet {location.version}, not {ours}")

    async def _load_and_serve(self, trial: _WeightsTrial | None) -> None:
        run = self._run
        # A rank's share of its machine's memory depends on who else lands there.
        await wait_until(lambda: all(self._shared.nodes.values()), NEIGHBOUR_WAIT_S)
        meeting = (run.locations[0].host, await call(run.leader.free_port))
        if trial is None:
            num_updates = self._shared.num_updates
            run.num_updates = num_updates
            loaded = await self._load_ranks(self._shared.engine_options, meeting, num_updates)
        else:
            num_updates = trial.num_updates
            loaded = await self._load_trial(trial, meeting)
            run.num_updates = num_updates
        for rank in loaded:
            await self._shared.admit(replace(rank.info.spec, num_updates=num_updates))
            self._shared.runner_description = rank.info.description
        self.cannot_start = False
        run.address = loaded[0].address
        if self.worker_id == 0 and self._options.spreads_experts:
            self._shared.experts_address = meeting
        await call(run.leader.start_serving, self.worker_id, self._epoch, num_updates)
        # Nothing is awaited between these two lines, so it gets each order in one way or the other.
        run.is_serving = True
        self._shared.announce()  # `_keep_meeting` waits for this.
        if past_forgets := self._shared.desired.record.forgets:
            await call(run.leader.forget_on_disk, past_forgets)
        # It gets no request before it knows the controller, so it will have every adapter by then.
        room = loaded[0].info.adapters
        if self._shared.adapters is not None and room is not None:
            await self._shared.adapters.join(self, room)

    async def _load_trial(self, trial: _WeightsTrial, meeting: tuple[str, int]) -> list[LoadedRank]:
        """Loads an update's weights, and returns only if the update then stands."""
        loaded = await self._load_ranks(trial.options, meeting, trial.num_updates, is_trial=True)
        trial.loaded.set_result([(rank.info.spec, rank.commit) for rank in loaded])
        await trial.decided.wait()
        if self._shared.num_updates != trial.num_updates:
            raise UnhealthyError("the update whose weights it loaded was called off")
        return loaded

    async def _load_ranks(
        self,
        options: EngineOptions,
        meeting: tuple[str, int],
        num_updates: int,
        is_trial: bool = False,
    ) -> list[LoadedRank]:
        # Until the first update, the weights are in the same folder as these files.
        files = self._shared.desired.model_files if num_updates else {}
        num_neighbours = self._count_neighbours()
        order = LoadOrder(options, self.worker_id, meeting, files, is_trial)
        loading = (
            call(actor.load, order, rank, num_neighbours[rank])
            for rank, actor in enumerate(self._run.ranks.handles)
        )
        return list(await asyncio.gather(*loading))

    async def _keep_informed(self) -> None:
        """Tells the worker, at each change, where the controller is and who shares its machines."""
        told = None
        while True:
            changed = self._shared.changed  # Taken first, so that a change during the call counts.
            news = (self._shared.controller_address, self._count_neighbours())
            if news != told:
                told = news
                await call(self._run.leader.inform_worker, *news)
            await changed.wait()

    async def _keep_meeting(self) -> None:
        """Tells the worker, at each change, of the others that share its experts.

        This begins before the worker is up. The rest of its start may wait for a call to another
        worker, such as one that loads an adapter, whose step in turn waits for this one's experts.
        """
        told = None
        while True:
            changed = self._shared.changed
            meeting = self._shared.experts_meeting
            if self._run.is_serving and meeting != told:
                told = meeting
                await call(self._run.leader.meet_at, meeting)
            await changed.wait()

    def _count_neighbours(self) -> list[int]:
        """Returns, for each rank, how many ranks its machine has in all."""
        return [self._shared.count_ranks_on(location.node_id) for location in self._run.locations]

    def _state(self) -> WorkerState:
        if self.draining:
            return "draining"
        if self.is_up:
            return "ready"
        if self.backing_off:
            return "restarting"
        return "starting" if self._run.locations else "pending"

    def _describe_wait(self) -> str:
        """Says which resources a pending worker is waiting for."""
        num_ranks = self._options.tensor_parallel_size
        free = self._shared.runtime.free_resources()
        needs = [
            f"{amount * num_ranks:g} {kind} (the cluster has {free.get(kind, 0):g} free)"
            for kind, amount in self._shared.plan.rank_resources.items()
        ]
        waiting = f"waiting for {' and '.join(needs) or 'its process'}"
        return f"{waiting}; it stopped because {self.last_failure}" if self.restarts else waiting
