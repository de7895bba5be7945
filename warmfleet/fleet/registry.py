"""Finds, lists and stops the fleets of a Ray cluster. Each has a Ray namespace of its own."""

import asyncio
import contextlib
from typing import Any

import ray
from ray.exceptions import RayError

from warmfleet.controller.supervisor.actor import FleetView
from warmfleet.core.errors import StartupError
from warmfleet.rpc.actor import call

SUPERVISOR = "supervisor"
GATEWAY = "gateway"  # the one that `serve --detach` leaves running

_PREFIX = "warmfleet."
_ANSWER_TIMEOUT_S = 10.0


def namespace_of(name: str) -> str:
    return _PREFIX + name


def fleet_names() -> list[str]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    spaces = [actor["namespace"] for actor in actors if actor["name"] == SUPERVISOR]
    return sorted(space.removeprefix(_PREFIX) for space in spaces if space.startswith(_PREFIX))


def find_supervisor(name: str) -> Any:
    try:
        return ray.get_actor(SUPERVISOR, namespace_of(name))
    except ValueError:
        known = ", ".join(fleet_names()) or "none"
        raise StartupError(f"This Ray cluster has no fleet {name!r}; it has: {known}.") from None


async def list_fleets() -> list[FleetView]:
    views = []
    for name in fleet_names():
        with contextlib.suppress(StartupError, RayError):  # It has just stopped.
            views.append(await call(find_supervisor(name).view))
    return views


async def stop_fleet(name: str, supervisor: Any) -> None:
    """Drains the fleet's gateways, and returns when its actors are dead."""
    with contextlib.suppress(RayError, TimeoutError):
        plan, _ = await asyncio.wait_for(call(supervisor.describe), _ANSWER_TIMEOUT_S)
        timeout_s = plan.options.drain_timeout + _ANSWER_TIMEOUT_S
        await asyncio.wait_for(call(supervisor.stop), timeout_s)
        with contextlib.suppress(ValueError):
            ray.kill(ray.get_actor(GATEWAY, namespace_of(name)))
    ray.kill(supervisor)  # Ray kills whatever it still owns.
    with contextlib.suppress(RayError, TimeoutError):
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            while True:
                await call(supervisor.locate)
