"""Finds, lists and stops the fleets of a Ray cluster. Each has a Ray namespace of its own."""

import asyncio
import contextlib
import functools
from typing import Any

import ray
from ray.exceptions import RayError

from warmfleet.controller.store.archive import RayKeyValues, archives_of
from warmfleet.controller.supervisor.monitor import cause_of
from warmfleet.controller.supervisor.plan import FleetView
from warmfleet.core.errors import StartupError, UnavailableError
from warmfleet.core.options import FAREWELL_S
from warmfleet.fleet import cluster
from warmfleet.wire.actor import call

# The names of actors within a fleet's namespace.
SUPERVISOR = "supervisor"
GATEWAY = "gateway"  # the one that `serve --detach` leaves running

_PREFIX = "warmfleet."
_STOP_TIMEOUT_S = 10.0  # for each step but the draining


def namespace_of(name: str) -> str:
    """Returns the Ray namespace of the fleet with that name."""
    return _PREFIX + name


async def fleet_names() -> list[str]:
    """Lists the names of the cluster's fleets, in order."""
    actors: Any = await cluster.ask(lambda: ray.util.list_named_actors(all_namespaces=True))
    spaces = [actor["namespace"] for actor in actors if actor["name"] == SUPERVISOR]
    return sorted(space.removeprefix(_PREFIX) for space in spaces if space.startswith(_PREFIX))


async def find_supervisor(name: str) -> Any:
    """Returns a fleet's supervisor, or raises a `StartupError` that lists the fleets there are."""
    supervisor = await cluster.ask(lambda: _find(SUPERVISOR, name))
    if supervisor is None:
        known = ", ".join(await fleet_names()) or "none"
        raise StartupError(f"This Ray cluster has no fleet {name!r}; it has: {known}.")
    return supervisor


async def ask_supervisor(name: str, method: Any, extra_s: float = 0.0) -> Any:
    """Calls a supervisor's method, and turns silence or a failure into a `StartupError`."""
    timeout_s = cluster.ANSWER_TIMEOUT_S + extra_s
    try:
        return await asyncio.wait_for(call(method), timeout_s)
    except TimeoutError:
        raise cluster.no_answer(f"Fleet {name!r} on the Ray cluster", timeout_s) from None
    except RayError as error:
        raise StartupError(f"The supervisor on Ray's head failed: {cause_of(error)}") from error


async def list_fleets() -> list[FleetView]:
    """Returns the view of each fleet on the cluster."""
    views = []
    for name in await fleet_names():
        try:
            supervisor = await cluster.ask(functools.partial(_find, SUPERVISOR, name))
            if supervisor is not None:
                views.append(await ask_supervisor(name, supervisor.view))
        except StartupError as error:
            if not isinstance(error.__cause__, RayError):  # Else it has just stopped.
                raise
    return views


async def stop_fleet(name: str, supervisor: Any) -> None:
    """Drains the fleet's gateways, and returns when its actors are dead and its state erased."""
    gateway = await cluster.ask(lambda: _find(GATEWAY, name), _STOP_TIMEOUT_S)
    archives = []
    # Found now, because a new fleet may take the name as soon as this one is dead.
    with contextlib.suppress(UnavailableError, TimeoutError):
        archives = await asyncio.wait_for(archives_of(RayKeyValues(), name), _STOP_TIMEOUT_S)
    await _ask_to_stop(supervisor)
    for actor in filter(None, [gateway, supervisor]):  # Ray kills whatever the last still owns.
        await cluster.ask(functools.partial(ray.kill, actor), _STOP_TIMEOUT_S)
    await _await_death(supervisor)
    # The supervisor has done this, unless it hung, or a write of the store was still on its way.
    for archive in archives:
        with contextlib.suppress(UnavailableError, TimeoutError):
            await asyncio.wait_for(archive.erase(), _STOP_TIMEOUT_S)
    if gateway is not None:
        await erase_reloaded(name)


async def stop_if_running(name: str) -> None:
    """Does as `stop_fleet`, if there is a fleet of that name."""
    supervisor = await cluster.ask(lambda: _find(SUPERVISOR, name))
    if supervisor is not None:
        await stop_fleet(name, supervisor)


async def stop_detached_gateway(name: str) -> None:
    """Kills the gateway that `serve --detach` left with several models, once they have stopped."""
    gateway = await cluster.ask(lambda: _find(GATEWAY, name), _STOP_TIMEOUT_S)
    if gateway is not None:
        await cluster.ask(functools.partial(ray.kill, gateway), _STOP_TIMEOUT_S)
    await erase_reloaded(name)


def reloaded_key(name: str) -> str:
    """Returns where Ray's key-value store has the keys that a detached gateway last reloaded."""
    return f"gateways/{name}"


async def erase_reloaded(name: str) -> None:
    """Deletes what is stored under `reloaded_key`."""
    with contextlib.suppress(UnavailableError, TimeoutError):
        await asyncio.wait_for(RayKeyValues().delete(reloaded_key(name)), _STOP_TIMEOUT_S)


async def _ask_to_stop(supervisor: Any) -> None:
    """Gives the supervisor the time that its options allow to drain and stop the fleet."""
    with contextlib.suppress(RayError, TimeoutError):
        plan, _ = await asyncio.wait_for(call(supervisor.describe), _STOP_TIMEOUT_S)
        timeout_s = plan.options.drain_timeout + _STOP_TIMEOUT_S
        if plan.options.disk_cache_dir:
            timeout_s += FAREWELL_S  # for the workers to write their blocks
        await asyncio.wait_for(call(supervisor.stop), timeout_s)


async def _await_death(actor: Any) -> None:
    """Calls an actor until a call fails, since `ray.kill` returns before it has died."""
    with contextlib.suppress(RayError, TimeoutError):
        async with asyncio.timeout(_STOP_TIMEOUT_S):
            while True:
                await call(actor.locate)


def _find(actor: str, fleet: str) -> Any:
    """Returns a fleet's actor of that name, or None if it has none."""
    with contextlib.suppress(ValueError):
        return ray.get_actor(actor, namespace_of(fleet))
