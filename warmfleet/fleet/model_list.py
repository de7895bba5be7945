"""Tells gateways which models are served under one name, through Ray's key-value store.

`serve` with the option `models` runs one fleet for each model, and writes their list under its own
`--name`. Every gateway reads that list, and attaches to the fleets that are up. With Redis behind
Ray, the list outlives the head, as a detached fleet does.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from warmfleet.controller.store.archive import RayKeyValues
from warmfleet.core.errors import StartupError, UnavailableError
from warmfleet.core.models_config import ModelOptions
from warmfleet.core.tasks import Tasks
from warmfleet.fleet import cluster, registry

FORMAT_VERSION = 1
LOADING = "is loading."
REMOVAL_S = 600.0  # the longest that a model which has left the list runs on for its streams

_POLL_S = 1.0
_POLLS_A_CHECK = 5  # of whether any of the fleets is left


@dataclass(frozen=True, slots=True)
class ListedModel:
    """Says how a model is served, or why it is not."""

    options: ModelOptions
    problem: str | None  # completes "The model 'x' ..."; None while its fleet is up


_LIST = TypeAdapter(list[ListedModel])


async def read_list(name: str) -> list[ListedModel] | None:
    """Returns the models that are listed under `name`, or None if there is no such list."""
    stored = await RayKeyValues().get(_key_of(name))
    if stored is None:
        return None
    content = json.loads(stored)
    if content["version"] != FORMAT_VERSION:
        raise StartupError(
            f"The models of {name!r} are listed in format {content['version']}, "
            f"but this release of warmfleet reads only format {FORMAT_VERSION}."
        )
    return _LIST.validate_python(content["models"])


async def write_list(name: str, models: Sequence[ListedModel]) -> None:
    """Replaces the list under `name`."""
    # Without its defaults, a list can be read by a release that has fewer options.
    listed = _LIST.dump_python(list(models), mode="json", exclude_defaults=True)
    content = json.dumps({"version": FORMAT_VERSION, "models": listed})
    await RayKeyValues().put(_key_of(name), content.encode())


async def erase_list(name: str) -> None:
    """Deletes the list under `name`, which has its gateways drain and end."""
    with contextlib.suppress(UnavailableError, TimeoutError):
        await asyncio.wait_for(RayKeyValues().delete(_key_of(name)), cluster.LEAVE_TIMEOUT_S)


async def find_list(name: str) -> list[ListedModel] | None:
    """Does as `read_list`, but raises a `StartupError` if Ray's head does not answer."""
    try:
        return await asyncio.wait_for(read_list(name), cluster.ANSWER_TIMEOUT_S)
    except TimeoutError:
        raise cluster.no_answer("The Ray cluster", cluster.ANSWER_TIMEOUT_S) from None


async def has_fleets(name: str) -> bool:
    """Tells whether models run under `name`. A `serve` that was killed leaves a list of none."""
    listed = await find_list(name)
    if listed is None:
        return False
    running = await registry.fleet_names()
    return any(each.options.fleet.name in running for each in listed)


async def stop_models(name: str, listed: Sequence[ListedModel]) -> None:
    """Drains and stops the fleet of every model, and then the gateway that was left with them."""
    await erase_list(name)
    await asyncio.gather(*(registry.stop_if_running(each.options.fleet.name) for each in listed))
    await registry.stop_detached_gateway(name)


def _key_of(name: str) -> str:
    return f"models/{name}"


class ModelWatch:
    """Follows a list of models. It is to a gateway of several models what `Fleet` is to one's."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.listed: Sequence[ListedModel] = ()
        self.on_read: Callable[[], None] = lambda: None
        self.ending = asyncio.Event()  # set once the models are being stopped, or are lost
        self.lost = False  # Their fleets have gone without being stopped.
        self._reading = asyncio.Lock()  # An older list must not replace a newer one.

    async def refresh(self) -> None:
        """Reads the list. While Ray's head is gone, it waits for the next."""
        async with self._reading:
            try:
                listed = await read_list(self.name)
            except UnavailableError:
                return
        if listed is None:
            self.ending.set()
        else:
            self.listed = listed
            self.on_read()

    async def follow(self) -> None:
        """Reads the list again and again, until it is erased or its fleets are gone."""
        while not self.ending.is_set():
            for _ in range(_POLLS_A_CHECK):
                await asyncio.sleep(_POLL_S)
                await self.refresh()
            if not self.ending.is_set() and await self._are_fleets_lost():
                self.lost = True
                self.ending.set()

    async def _are_fleets_lost(self) -> bool:
        listed = self.listed
        if all(each.problem for each in listed):  # None is expected to run.
            return False
        try:
            running = await registry.fleet_names()
        except StartupError:  # The head does not answer, and the workers may be serving.
            return False
        if any(each.options.fleet.name in running for each in listed):
            return False
        await self.refresh()  # A reload may have replaced them all just now.
        return self.listed == listed and not self.ending.is_set()


@contextlib.asynccontextmanager
async def watch_models(name: str) -> AsyncIterator[ModelWatch]:
    """Yields a watch on the list under `name`, which it has read once."""
    watch = ModelWatch(name)
    await watch.refresh()
    tasks = Tasks()
    tasks.start(watch.follow())
    try:
        yield watch
    finally:
        await tasks.close()
