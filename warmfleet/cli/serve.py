"""`warmfleet serve` and `warmfleet gateway`."""

import asyncio
import contextlib
from typing import TYPE_CHECKING, Annotated

import typer

from warmfleet.cli.options import OptionSources, with_options
from warmfleet.cli.reload import Reloader
from warmfleet.cli.runtime import Interrupt, Progress, run
from warmfleet.core.errors import ConfigError, UnavailableError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import AttachOptions, FleetOptions, GatewayOptions, ServeOptions
from warmfleet.core.tasks import first_of

if TYPE_CHECKING:
    from warmfleet.controller.supervisor.actor import Addresses
    from warmfleet.fleet.handle import Fleet

Model = Annotated[str | None, typer.Argument(help="A model's name on the hub, or a folder.")]
Detach = Annotated[
    bool, typer.Option("--detach", help="Return when ready, and leave it all on the Ray cluster.")
]


@with_options(ServeOptions)
def serve(
    model: Model = None, detach: Detach = False, *, options: ServeOptions, sources: OptionSources
) -> None:
    """Run a fleet and its gateway, until SIGINT or SIGTERM. SIGHUP reloads its keys."""

    async def main(interrupt: Interrupt) -> None:
        reloader = None if detach else Reloader(options, sources, interrupt)

        from warmfleet.checkpoint import checkpoint_of
        from warmfleet.fleet.cluster import named_address
        from warmfleet.fleet.launch import launch_fleet
        from warmfleet.gateway.actor import start_detached_gateway
        from warmfleet.gateway.processes import check_processes
        from warmfleet.gateway.server import check_gateway

        if detach and named_address(options.ray_address) is None:
            raise ConfigError("--detach needs a Ray cluster to leave the fleet on: --ray-address.")
        gateway_options, count = GatewayOptions.part_of(options), options.gateways
        check_processes(gateway_options, count)
        check_gateway(gateway_options)
        # The gateway would refuse a wrong generation config only after the workers have loaded.
        progress(f"Reading {options.model}")
        await asyncio.to_thread(checkpoint_of, options)
        async with launch_fleet(FleetOptions.part_of(options), progress, detach) as fleet:
            if reloader is None:
                addresses = await start_detached_gateway(options.name, gateway_options, count)
                _announce(fleet, addresses, options, progress)
            else:
                await _serve_until_stopped(
                    fleet, gateway_options, progress, interrupt, reloader, count
                )

    configure_logs(options.log_level, fleet=options.name, part="gateway")
    with contextlib.closing(Progress()) as progress:
        run(main)


@with_options(AttachOptions)
def gateway(*, options: AttachOptions, sources: OptionSources) -> None:
    """Add a gateway to a running fleet. Run it on a node of the fleet's Ray cluster."""

    async def main(interrupt: Interrupt) -> None:
        reloader = Reloader(options, sources, interrupt)

        from warmfleet.fleet import cluster
        from warmfleet.fleet.launch import attach_fleet
        from warmfleet.gateway.server import check_gateway

        check_gateway(options)
        progress("Joining Ray")
        async with cluster.join(options.ray_address), attach_fleet(options.name, progress) as fleet:
            await _serve_until_stopped(fleet, options, progress, interrupt, reloader)

    configure_logs(options.log_level, fleet=options.name, part="gateway")
    with contextlib.closing(Progress()) as progress:
        run(main)


async def _serve_until_stopped(
    fleet: "Fleet",
    options: GatewayOptions,
    progress: Progress,
    interrupt: Interrupt,
    reloader: Reloader,
    count: int = 1,
) -> None:
    from warmfleet.gateway.access import GatewayAccess
    from warmfleet.gateway.processes import open_gateways

    access = GatewayAccess(options)
    async with open_gateways(fleet, options, count, access) as addresses:
        _announce(fleet, addresses, options, progress)
        await first_of(interrupt.wait(), fleet.ending.wait(), reloader.run(access))
    if fleet.lost:
        raise UnavailableError("The fleet's supervisor is gone, and its workers with it.")


def _announce(
    fleet: "Fleet", addresses: "Addresses", options: GatewayOptions, progress: Progress
) -> None:
    from warmfleet.gateway.auth import Keyring

    progress.close()
    count = fleet.view.status.wanted_workers
    workers = f"{count} worker{'s' * (count != 1)} ({fleet.view.runner_description})"
    print(f"Fleet {fleet.options.name} is ready after {progress.elapsed_s:.1f} s with {workers}.")
    print(Keyring(options).describe())
    print(f"Serving {fleet.options.model} at {addresses}", flush=True)
