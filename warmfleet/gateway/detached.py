"""Runs the gateway that `serve --detach` leaves behind, as an actor that Ray restarts."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import os
from pathlib import Path

import ray
from pydantic import SecretStr
from ray.exceptions import RayError

from warmfleet.controller.store.archive import RayKeyValues
from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, cause_of
from warmfleet.controller.supervisor.plan import Addresses
from warmfleet.core.config_file import OptionSources
from warmfleet.core.errors import StartupError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import GatewayOptions, ServeOptions
from warmfleet.core.tasks import first_of
from warmfleet.fleet import cluster, registry
from warmfleet.fleet.handle import Fleet
from warmfleet.fleet.job import in_ray_job
from warmfleet.fleet.model_keeper import ModelKeeper, adopt_models, attach
from warmfleet.gateway.access import RELOADED_OPTIONS, GatewayAccess
from warmfleet.gateway.processes import on_this_node, open_gateways, with_absolute_paths
from warmfleet.gateway.reload import Reloader
from warmfleet.wire.actor import call, start_actor

FORMAT_VERSION = 1  # of what is stored under `registry.reloaded_key`

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, slots=True)
class _Command:
    """Holds what a detached gateway has to know of the command that started it."""

    options: ServeOptions
    gateway_options: GatewayOptions  # with absolute paths
    sources: OptionSources
    count: int
    directory: Path | None  # that relative paths in the config file start from


async def start_detached_gateway(
    options: ServeOptions, sources: OptionSources, count: int
) -> Addresses:
    """Starts `count` gateway processes that stay on this node until it or the fleet ends."""
    config = None if sources.config is None else sources.config.absolute()
    command = _Command(
        options,
        with_absolute_paths(GatewayOptions.part_of(options)),
        dataclasses.replace(sources, config=config),
        count,
        # In a job, Ray gives the actor a copy of the directory, and may delete the command's.
        directory=None if in_ray_job() else Path.cwd(),
    )
    await registry.erase_reloaded(options.name)  # An earlier fleet of this name may have left it.
    start = functools.partial(
        start_actor,
        _GatewayActor,
        command,
        name=registry.GATEWAY,
        namespace=registry.namespace_of(options.name),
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
    """Does for a detached fleet what the `serve` command does for an attached one."""

    async def __init__(self, command: _Command) -> None:  # type: ignore[misc]
        self._command = command
        self._name = command.options.name
        configure_logs(command.options.log_level, fleet=self._name, part="gateway")
        if command.directory is not None:
            with contextlib.suppress(OSError):  # It may have been deleted since.
                os.chdir(command.directory)
        self._addresses: asyncio.Future[Addresses] = asyncio.Future()
        self._running = asyncio.create_task(self._run())

    async def addresses(self) -> Addresses | None:
        """Returns the addresses once they are served, or raises what kept them from that."""
        return await first_of(asyncio.shield(self._addresses), asyncio.shield(self._running))

    async def _run(self) -> None:
        command = self._command
        options = command.gateway_options
        if ray.get_runtime_context().was_current_actor_reconstructed:
            options = await self._resumed(options)
        access = GatewayAccess(options)
        access.add_listener(self._store_reloaded)
        async with contextlib.AsyncExitStack() as stack:
            served = await stack.enter_async_context(attach(self._name))
            owned: Fleet | ModelKeeper
            if isinstance(served, Fleet):
                owned = served
            else:
                owned = await stack.enter_async_context(adopt_models(served))
            reloader = Reloader(command.options, command.sources, access, owned)
            gateways = open_gateways(served, options, command.count, access, reloader.reload)
            reloader.addresses = await stack.enter_async_context(gateways)
            self._addresses.set_result(reloader.addresses)
            await served.ending.wait()
        await registry.erase_reloaded(self._name)
        ray.kill(ray.get_runtime_context().current_actor)

    async def _store_reloaded(self, options: GatewayOptions) -> None:
        """Stores the keys in force. Ray restarts an actor with its first, which may be revoked."""
        values = with_absolute_paths(options).model_dump(include=set(RELOADED_OPTIONS))
        content = json.dumps({"version": FORMAT_VERSION, "options": values}, default=_as_json)
        await RayKeyValues().put(registry.reloaded_key(self._name), content.encode())

    async def _resumed(self, options: GatewayOptions) -> GatewayOptions:
        """Returns the options for a restart: with the last reload's keys, and with no trace."""
        values = dict(options)
        if options.record_trace is not None:
            # The trace's key was never stored, so new lines would share no prefix with its own.
            problem = "Stopped recording the trace %s: the gateway was restarted."
            _log.error(problem, options.record_trace)
            values["record_trace"] = None
        stored = await RayKeyValues().get(registry.reloaded_key(self._name))
        if stored is not None:
            content = json.loads(stored)
            if content["version"] != FORMAT_VERSION:
                raise StartupError(f"The gateway's keys are stored in format {content['version']}.")
            values |= content["options"]
        return GatewayOptions.parse(values)


def _as_json(value: object) -> str:
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)
