"""Keeps one worker alive: a group of ranks that start, fail and restart together."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmfleet.controller.supervisor.monitor import (
    LOADING_SILENCE_S,
    Monitor,
    UnhealthyError,
    cause_of,
    watch,
)
from warmfleet.controller.supervisor.plan import Shared
from warmfleet.controller.supervisor.updates import Staged
from warmfleet.core.errors import ModelError, StartupError, UnavailableError, WarmfleetError
from warmfleet.core.options import FAREWELL_S, EngineOptions
from warmfleet.core.tasks import first_of, wait_until
from warmfleet.wire.actor import ActorLocation, call, start_actor
from warmfleet.wire.generation import Submission
from warmfleet.wire.placement import WorkerSlot
from warmfleet.wire.status import WorkerState, WorkerStatus
from warmfleet.workers.serving.actor import LoadedRank, WorkerActor

NEIGHBOUR_WAIT_S = 10.0


@dataclass(slots=True)
class _WeightsTrial:
    """A life on the weights of an update that is not decided yet."""

    options: EngineOptions
    num_updates: int  # which the fleet will have if the update stands
    loaded: asyncio.Future[list[Staged]] = field(default_factory=asyncio.Future)
    decided: asyncio.Event = field(default_factory=asyncio.Event)


class WorkerMonitor(Monitor):
    def __init__(self, slot: WorkerSlot, shared: Shared) -> None:
        super().__init__(f"Worker {slot}")
        self.slot = slot
        self.draining = False
        self.cannot_start = False  # Its last life failed before it was ready.
        self._shared = shared
        self._options = shared.plan.options
        self._epoch = 0
        self._address = ""
        self._group: Any = None
        self._ranks: list[Any] = []
        self._locations: list[ActorLocation] = []
        self._num_updates: int | None = None  # of the weights that this life has, or is loading
        self._has_staged = False
        self._outdated = asyncio.Event()
        self._trial: _WeightsTrial | None = None  # from when it is asked for, until it is decided
        shared.nodes[slot] = []

    @property
    def is_up(self) -> bool:
        return self.ready_since is not None

    def title(self) -> str:
        nodes = dict.fromkeys(location.node for location in self._locations)
        on_cluster = nodes and not self._shared.plan.is_embedded
        return f"{self.name} on {', '.join(nodes)}" if on_cluster else self.name

    def status(self) -> WorkerStatus:
        state = self._state()
        pids = tuple(location.pid for location in self._locations)
        return WorkerStatus(
            id=self.slot,
            state=state,
            epoch=self._epoch,
            pid=pids[0] if pids else None,
            rank_pids=pids,
            node=self._locations[0].host if pids else "",
            address=self._address,
            detail=self._awaited() if state == "pending" else self.last_failure,
            restarts=self.restarts,
        )

    async def run(self, on_failure: Callable[[str], None]) -> None:
        try:
            await super().run(on_failure)
        finally:
            if self._trial is not None:
                self._fail_trial(self._trial, UnhealthyError("it was removed from the fleet"))

    async def live(self) -> None:
        self._shared.last_epoch += 1
        self._epoch = self._shared.last_epoch
        self._shared.nodes[self.slot] = []
        trial, outdated = self._trial, self._outdated
        try:
            await first_of(self._start(trial), self._end_if_outdated())
        except Exception as error:
            self.cannot_start |= not outdated.is_set()
            if trial is not None:
                self._fail_trial(trial, error)
            raise
        self.ready_since = time.monotonic()
        serving = (watch(rank.check, self._options.hang_timeout) for rank in self._ranks)
        await first_of(self._inform(), self._end_if_outdated(), *serving)

    def bury(self) -> None:
        if self._shared.adapters is not None:
            self._shared.adapters.leave(self)
        for rank in self._ranks:
            ray.kill(rank)
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        self._group, self._ranks, self._locations, self._address = None, [], [], ""
        self._num_updates, self._has_staged, self._outdated = None, False, asyncio.Event()
        self._shared.nodes.pop(self.slot, None)
        self._shared.announce()

    async def drain(self) -> None:
        if self.ready_since:
            with contextlib.suppress(RayError):
                await call(self._ranks[0].drain)

    async def flush(self) -> None:
        if self.ready_since:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(call(self._ranks[0].flush), FAREWELL_S)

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

    async def stage_weights(self, model: str, revision: str | None) -> list[Staged]:
        if not self.ready_since:
            return []
        ranks, files = self._ranks, self._shared.model_files
        try:
            return cast(list[Staged], await call(ranks[0].stage_update, model, revision, files))
        except (RayError, UnavailableError) as error:
            raise self._staging_failure(error) from None
        finally:
            self._has_staged = ranks is self._ranks

    async def start_on_weights(self, model: str, revision: str | None) -> list[Staged]:
        assert self._shared.spec is not None
        options = self._shared.options_for(self._shared.spec, model, revision)
        self._trial = trial = _WeightsTrial(options, self._shared.num_updates + 1)
        if not self.backing_off:  # It is in another attempt to start, which is no use any more.
            self._outdated.set()
        self.hurry()
        return await trial.loaded

    async def settle_weights(self) -> None:
        if self._trial is not None:
            self._trial.decided.set()
            self._trial = None
            return
        if self.backing_off:
            self.hurry()
        ranks, outdated, wanted = self._ranks, self._outdated, self._shared.num_updates
        has_staged, self._has_staged = self._has_staged, False
        with contextlib.suppress(RayError, WarmfleetError, TimeoutError):
            async with asyncio.timeout(self._options.step_timeout):
                if has_staged and self._num_updates == wanted:
                    await call(ranks[0].discard_update)
                elif has_staged:
                    await call(ranks[0].apply_update, wanted)
                    if ranks is self._ranks:
                        self._num_updates = wanted
        if ranks is self._ranks and self._num_updates not in (None, wanted):
            outdated.set()
            self.hurry()
            await wait_until(lambda: ranks is not self._ranks)

    async def _end_if_outdated(self) -> None:
        await self._outdated.wait()
        raise UnhealthyError("it does not have the fleet's new weights")

    def _fail_trial(self, trial: _WeightsTrial, error: Exception) -> None:
        if self._trial is trial:
            self._trial = None
        if not trial.loaded.done():
            is_refusal = isinstance(error, ModelError)
            trial.loaded.set_exception(error if is_refusal else self._staging_failure(error))

    def _staging_failure(self, error: BaseException) -> UnavailableError:
        problem = f"{self.name} failed while it loaded the weights: {cause_of(error).rstrip('.')}"
        return UnavailableError(f"{problem}. The fleet's are unchanged.")

    async def _ask(self, method: str, *arguments: object) -> object:
        if self._address:
            with contextlib.suppress(RayError):
                return await call(getattr(self._ranks[0], method), *arguments)
        raise UnavailableError(f"{self.name} has stopped.")

    def _state(self) -> WorkerState:
        if self.draining:
            return "draining"
        if self.ready_since:
            return "ready"
        if self.backing_off:
            return "restarting"
        return "starting" if self._locations else "pending"

    def _bundle(self) -> dict[str, float]:
        plan = self._shared.plan
        bundle = {"CPU": plan.cpus_per_rank, "GPU": plan.gpus_per_rank}
        return {kind: amount for kind, amount in bundle.items() if amount}

    def _awaited(self) -> str:
        size, free = self._options.tensor_parallel_size, ray.available_resources()
        needs = [
            f"{amount * size:g} {kind} (the cluster has {free.get(kind, 0):g} free)"
            for kind, amount in self._bundle().items()
        ]
        waiting = f"waiting for {' and '.join(needs) or 'its process'}"
        return f"{waiting}; it stopped because {self.last_failure}" if self.restarts else waiting

    async def _start(self, trial: _WeightsTrial | None) -> None:
        # An update's caller is waiting for a trial. Any other life can wait for room for ever.
        timeout_s = self._options.placement_timeout if trial else None
        try:
            await asyncio.wait_for(self._place(), timeout_s)
        except TimeoutError:
            raise UnhealthyError("the cluster has no room for it") from None
        loading = (watch(rank.heartbeat, LOADING_SILENCE_S) for rank in self._ranks)
        await first_of(self._load(trial), *loading)

    async def _place(self) -> None:
        plan, size, bundle = self._shared.plan, self._options.tensor_parallel_size, self._bundle()
        if size > 1 and bundle:
            self._group = ray.util.placement_group([bundle] * size, strategy="PACK")
        for rank in range(size):
            grouped = self._group and PlacementGroupSchedulingStrategy(self._group, rank)
            actor = start_actor(
                WorkerActor,
                self._options,
                self._shared.credentials,
                {"part": "worker", "worker": self.slot, "rank": rank},
                num_cpus=plan.cpus_per_rank,
                num_gpus=plan.gpus_per_rank,
                scheduling_strategy=grouped or "SPREAD",
            )
            self._ranks.append(actor)
        self._locations = await asyncio.gather(*(call(rank.locate) for rank in self._ranks))
        self._shared.nodes[self.slot] = [location.node_id for location in self._locations]
        self._shared.announce()
        for location in self._locations:
            if location.version != (ours := version("warmfleet")):
                raise StartupError(f"{location.node} has warmfleet {location.version}, not {ours}")

    async def _load(self, trial: _WeightsTrial | None) -> None:
        # A rank's share of its machine's memory depends on who else lands there.
        await wait_until(lambda: all(self._shared.nodes.values()), NEIGHBOUR_WAIT_S)
        meeting = (self._locations[0].host, await call(self._ranks[0].free_port))
        if trial is None:
            self._num_updates = num_updates = self._shared.num_updates
            loaded = await self._load_ranks(self._shared.engine_options, meeting, num_updates)
        else:
            num_updates = trial.num_updates
            loaded = await self._load_ranks(trial.options, meeting, num_updates, is_trial=True)
            trial.loaded.set_result([(each.info.spec, each.commit) for each in loaded])
            await trial.decided.wait()
            if self._shared.num_updates != num_updates:
                raise UnhealthyError("the update whose weights it loaded was called off")
            self._num_updates = num_updates
        for each in loaded:
            self._shared.admit(replace(each.info.spec, num_updates=num_updates))
            self._shared.runner_description = each.info.description
        self.cannot_start = False
        self._address = loaded[0].address
        await call(self._ranks[0].start_serving, self.slot, self._epoch, num_updates)
        room = loaded[0].info.adapters
        if self._shared.adapters is not None and room is not None:
            await self._shared.adapters.join(self, room)  # before the controller hears of it

    async def _load_ranks(
        self,
        options: EngineOptions,
        meeting: tuple[str, int],
        num_updates: int,
        is_trial: bool = False,
    ) -> list[LoadedRank]:
        # Until the first update, the weights are in the same folder as these files.
        files = self._shared.model_files if num_updates else {}
        loading = (
            call(actor.load, options, rank, meeting, self._count_neighbours(rank), files, is_trial)
            for rank, actor in enumerate(self._ranks)
        )
        return list(await asyncio.gather(*loading))

    def _count_neighbours(self, rank: int) -> int:
        return self._shared.count_ranks_on(self._locations[rank].node_id)

    async def _inform(self) -> None:
        """Never returns. Tells each rank where the controller is, and who shares its machine."""
        told = None
        while True:
            changed = self._shared.changed
            num_neighbours = [self._count_neighbours(rank) for rank in range(len(self._ranks))]
            news = self._shared.controller_address, num_neighbours
            if news != told:
                told = news
                await call(self._ranks[0].inform_worker, *news)
            await changed.wait()
