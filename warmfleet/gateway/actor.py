"""The gateway that `serve --detach` leaves behind, as a Ray actor that Ray restarts."""

import asyncio
import functools
from pathlib import Path

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmfleet.controller.supervisor.actor import Addresses
from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, cause_of
from warmfleet.core.errors import StartupError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tasks import first_of
from warmfleet.fleet import cluster, registry
from warmfleet.fleet.launch import attach_fleet
from warmfleet.gateway.server import open_gateway
from warmfleet.rpc.actor import call, start_actor


async def start_detached_gateway(name: str, options: GatewayOptions) -> Addresses:
    """On this node, for as long as the node lasts."""
    paths = {k: v.resolve() for k, v in options if isinstance(v, Path)}
    here = ray.get_runtime_context().get_node_id()
    start = functools.partial(
        start_actor,
        _GatewayActor,
        name,
        options.model_copy(update=paths),
        name=registry.GATEWAY,
        namespace=registry.namespace_of(name),
        lifetime="detached",
        num_cpus=0,
        max_restarts=-1,
        # Ray ignores a soft affinity for an actor that asks for no resources.
        scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
    )
    actor = await cluster.ask(start)
    try:
        addresses: Addresses = await asyncio.wait_for(call(actor.addresses), LOADING_SILENCE_S)
    except TimeoutError:
        raise cluster.no_answer("The gateway on the Ray cluster", LOADING_SILENCE_S) from None
    except RayError as error:
        raise StartupError(f"The gateway failed: {cause_of(error)}") from None
    return addresses


class _GatewayActor:
    async def __init__(self, name: str, options: GatewayOptions) -> None:  # type: ignore[misc]
        configure_logs(options.log_level, fleet=name, part="gateway")
        self._addresses: asyncio.Future[Addresses] = asyncio.Future()
        self._running = asyncio.create_task(self._run(name, options))

    async def addresses(self) -> Addresses | None:
        return await first_of(asyncio.shield(self._addresses), asyncio.shield(self._running))

    async def _run(self, name: str, options: GatewayOptions) -> None:
        async with attach_fleet(name) as fleet, open_gateway(fleet, options) as addresses:
            self._addresses.set_result(addresses)
            await fleet.ending.wait()
        ray.kill(ray.get_runtime_context().current_actor)
