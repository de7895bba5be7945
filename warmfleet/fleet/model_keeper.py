"""Starts and stops one fleet for each of several models, and keeps their list up to date."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field

from warmfleet.core.errors import StartupError, UnavailableError, WarmfleetError
from warmfleet.core.models_config import ModelOptions
from warmfleet.core.tasks import Tasks, first_of, wait_until
from warmfleet.fleet import cluster, model_list, registry
from warmfleet.fleet.handle import Fleet
from warmfleet.fleet.launch import Progress, attach_fleet, launch_fleet, name_is_taken, silently
from warmfleet.fleet.model_list import LOADING, REMOVAL_S, ListedModel, ModelWatch

# How long models that are up wait for one that still loads, at start and in a reload's answer.
PATIENCE_S = 90.0

_RETRY_S = 1.0

_log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class KeptModel:
    """Holds one model's fleet, or the reason why it has none."""

    options: ModelOptions
    problem: str | None = LOADING
    fleet: Fleet | None = None
    task: asyncio.Task[None] | None = None  # runs until the fleet has been let go
    released: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def has_failed(self) -> bool:
        """Tells whether the model is neither up nor on its way."""
        return self.problem not in (None, LOADING)


class ModelKeeper:
    """Runs each model's fleet in a task of its own, so that none waits for another."""

    def __init__(self, watch: ModelWatch, detach: bool, progress: Progress = silently) -> None:
        self.watch = watch
        self.models: dict[str, KeptModel] = {}  # in the order of the config file
        self.progress = progress
        self._detach = detach
        self._leaving: dict[str, asyncio.Task[None]] = {}  # the fleets being stopped, by model
        self._tasks = Tasks()
        self._writing = asyncio.Lock()

    @property
    def fleets(self) -> Mapping[str, Fleet]:
        """Returns the fleets that are up, by model."""
        return {name: kept.fleet for name, kept in self.models.items() if kept.fleet is not None}

    async def keep(self, wanted: Sequence[ModelOptions]) -> None:
        """Starts the models that are new or have failed, and stops those that are not wanted.

        A model that is up or loading goes on with the options that it was started with.
        """
        before = self.models
        self.models = {}
        for options in wanted:
            kept = before.get(options.name)
            if kept is None or kept.has_failed:
                kept = KeptModel(options)
                kept.task = self._tasks.start(self._run(kept, self._launch(options)))
            self.models[options.name] = kept
        for name in before.keys() - self.models.keys():
            self._leaving[name] = self._tasks.start(self._remove(before[name]))
        await self._publish()

    def adopt(self) -> None:
        """Takes over the detached fleets of the list, which another process has started."""
        for listed in self.watch.listed:
            kept = KeptModel(listed.options, listed.problem)
            self.models[listed.options.name] = kept
            if listed.problem is None:
                opening = attach_fleet(listed.options.fleet.name)
            elif listed.problem == LOADING:
                opening = self._launch(listed.options, is_left_over=True)
            else:
                continue
            kept.task = self._tasks.start(self._run(kept, opening))

    async def settle(self, timeout_s: float | None) -> None:
        """Waits until no model is loading and the list says so, for at most `timeout_s`."""
        await wait_until(
            lambda: all(kept.problem != LOADING for kept in self.models.values()), timeout_s
        )
        await self._publish()

    async def close(self, stops_fleets: bool) -> None:
        """Lets go of every fleet. One that is not detached, or still loads, stops in any case."""
        end = self._stop if stops_fleets else self._release
        await asyncio.gather(*map(end, self.models.values()), *self._leaving.values())
        await self._tasks.close()

    @contextlib.asynccontextmanager
    async def _launch(
        self, options: ModelOptions, is_left_over: bool = False
    ) -> AsyncIterator[Fleet]:
        """Launches a model's fleet, once the last one of that name has gone."""
        if options.name in self._leaving:
            await asyncio.wait([self._leaving[options.name]])
        if is_left_over:
            await registry.stop_if_running(options.fleet.name)

        def progress(message: str) -> None:
            # The line shows one model at a time, or it would flicker between them.
            loading = (name for name, kept in self.models.items() if kept.problem == LOADING)
            if next(loading, None) == options.name:
                self.progress(f"{options.name}: {message}")

        others = [kept.options.fleet for name, kept in self.models.items() if name != options.name]
        num_other_ranks = sum(each.workers * each.tensor_parallel_size for each in others)
        async with launch_fleet(options.fleet, progress, self._detach, num_other_ranks) as fleet:
            yield fleet

    async def _run(
        self, kept: KeptModel, opening: contextlib.AbstractAsyncContextManager[Fleet]
    ) -> None:
        """Holds a model's fleet until it is released or ends, and lists what became of it."""
        facts = {"model": kept.options.name}
        try:
            async with opening as fleet:
                kept.fleet = fleet
                kept.problem = None
                self._tasks.start(self._publish())
                await first_of(kept.released.wait(), fleet.ending.wait())
                kept.fleet = None
            problem = "has lost its fleet." if fleet.lost else "was stopped."
        except WarmfleetError as error:
            problem = f"could not be loaded: {error}"
        except Exception:
            _log.exception("A model's fleet failed.", extra=facts)
            problem = "could not be loaded; see the log."
        if not kept.released.is_set():
            kept.fleet = None
            kept.problem = problem
            await self._publish()
            if not self.watch.ending.is_set():
                _log.error("A model is not served.", extra=facts | {"cause": f"It {problem}"})

    async def _release(self, kept: KeptModel) -> None:
        if kept.task is None or kept.released.is_set():
            return
        kept.released.set()
        if kept.problem is not None:  # Cancelling a launch stops its fleet.
            kept.task.cancel()
        await asyncio.wait([kept.task])

    async def _stop(self, kept: KeptModel) -> None:
        await self._release(kept)
        if self._detach and kept.problem is None:
            await registry.stop_if_running(kept.options.fleet.name)

    async def _remove(self, kept: KeptModel) -> None:
        """Stops a model that has left the list. Each gateway leaves it when its streams end."""
        name = kept.options.name

        def is_unused() -> bool:
            return kept.fleet is None or not kept.fleet.view.gateways or self.watch.ending.is_set()

        try:
            await wait_until(is_unused, REMOVAL_S)
            await self._stop(kept)
        finally:
            if self._leaving.get(name) is asyncio.current_task():
                del self._leaving[name]

    async def _publish(self) -> None:
        """Writes the list as it is now, unless `warmfleet stop` has erased it."""
        async with self._writing:
            await self.watch.refresh()
            while not self.watch.ending.is_set():
                listed = [ListedModel(kept.options, kept.problem) for kept in self.models.values()]
                try:
                    await model_list.write_list(self.watch.name, listed)
                    break
                except UnavailableError:  # Ray's head is being replaced.
                    await asyncio.sleep(_RETRY_S)
            await self.watch.refresh()


@contextlib.asynccontextmanager
async def launch_models(
    name: str, models: Sequence[ModelOptions], progress: Progress, detach: bool
) -> AsyncIterator[ModelKeeper]:
    """Starts a fleet for each model, and yields once each is up or has failed.

    It raises a `StartupError` only if all have failed. Unless they are to be detached, a model that
    is slow to load is waited for no longer than `PATIENCE_S` after the first is up. The fleets stop
    with the block, unless they are detached and it ends without an error.
    """
    ray_address = models[0].fleet.ray_address
    progress("Joining Ray" if cluster.named_address(ray_address) else "Starting Ray")
    async with cluster.connect(ray_address):
        if name in await registry.fleet_names() or await model_list.has_fleets(name):
            raise name_is_taken(name)
        await model_list.write_list(name, [ListedModel(options, LOADING) for options in models])
        async with model_list.watch_models(name) as watch:
            keeper = ModelKeeper(watch, detach, progress)
            leave_running = False
            try:
                await keeper.keep(models)
                await _await_first(keeper)
                await keeper.settle(None if detach else PATIENCE_S)
                keeper.progress = silently
                yield keeper
                leave_running = detach
            finally:
                if not leave_running and not watch.ending.is_set():
                    watch.ending.set()
                    await model_list.erase_list(name)
                await keeper.close(stops_fleets=not leave_running)


async def _await_first(keeper: ModelKeeper) -> None:
    """Waits until one model is up, or raises a `StartupError` with the cause of each failure."""
    models = keeper.models
    await wait_until(lambda: keeper.fleets or all(kept.has_failed for kept in models.values()))
    if not keeper.fleets:
        problems = (f"The model {name!r} {kept.problem}" for name, kept in models.items())
        raise StartupError(" ".join(problems))


@contextlib.asynccontextmanager
async def adopt_models(watch: ModelWatch) -> AsyncIterator[ModelKeeper]:
    """Yields a keeper of detached fleets that run already, and leaves them running."""
    keeper = ModelKeeper(watch, detach=True)
    keeper.adopt()
    try:
        models = keeper.models.values()
        await wait_until(lambda: all(kept.fleet or kept.problem for kept in models), PATIENCE_S)
        yield keeper
    finally:
        await keeper.close(stops_fleets=False)


@contextlib.asynccontextmanager
async def attach(name: str, progress: Progress = silently) -> AsyncIterator[Fleet | ModelWatch]:
    """Yields what runs under `name`: one fleet, or a watch on several models."""
    if name not in await registry.fleet_names() and await model_list.has_fleets(name):
        async with model_list.watch_models(name) as watch:
            yield watch
    else:
        async with attach_fleet(name, progress) as fleet:
            yield fleet
