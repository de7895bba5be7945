"""What `serve --detach` leaves behind: a gateway, or the owner of several. Ray restarts it."""

import asyncio
import functools
import logging

import ray
from ray.exceptions import RayError

from warmfleet.controller.supervisor.actor import Addresses
from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, cause_of
from warmfleet.core.errors import StartupError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tasks import first_of
from warmfleet.fleet import cluster, registry
from warmfleet.fleet.launch import attach_fleet
from warmfleet.gateway.processes import on_this_node, open_gateways, with_absolute_paths
from warmfleet.wire.actor import call, start_actor

_log = logging.getLogger(__name__)


async def start_detached_gateway(name: str, options: GatewayOptions, count: int) -> Addresses:
    """On this node, for as long as the node lasts."""
    start = functools.partial(
        start_actor,
        _GatewayActor,
        name,
        with_absolute_paths(options),
        count,
        name=registry.GATEWAY,
        namespace=registry.namespace_of(name),
        lifetime="detached",
        max_restarts=-1,
        **on_this_node(),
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
    async def __init__(self, name: str, options: GatewayOptions, count: int) -> None:  # type: ignore[misc]
        configure_logs(options.log_level, fleet=name, part="gateway")
        is_restarted = ray.get_runtime_context().was_current_actor_reconstructed
        if is_restarted and options.record_trace is not None:
            # The trace's key was never stored, so new lines would share no prefix with its own.
            problem = "Stopped recording the trace %s: the gateway was restarted."
            _log.error(problem, options.record_trace)
            options = options.model_copy(update={"record_trace": None})
        self._addresses: asyncio.Future[Addresses] = asyncio.Future()
        self._running = asyncio.create_task(self._run(name, options, count))

    async def addresses(self) -> Addresses | None:
        return await first_of(asyncio.shield(self._addresses), asyncio.shield(self._running))

    async def _run(self, name: str, options: GatewayOptions, count: int) -> None:
        async with attach_fleet(name) as fleet, open_gateways(fleet, options, count) as addresses:
            self._addresses.set_result(addresses)
            await fleet.ending.wait()
        ray.kill(ray.get_runtime_context().current_actor)
