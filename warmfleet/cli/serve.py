"""`warmfleet serve` and `warmfleet gateway`, which serve until a signal stops them."""

import asyncio
import contextlib
import logging
import os
import signal
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from warmfleet.cli.options import OptionSources, flag_of, with_options
from warmfleet.cli.runtime import Interrupt, Progress, run
from warmfleet.core.errors import ConfigError, UnavailableError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import AttachOptions, FleetOptions, GatewayOptions, ServeOptions
from warmfleet.core.tasks import first_of

if TYPE_CHECKING:
    from warmfleet.controller.supervisor.plan import Addresses
    from warmfleet.fleet.handle import Fleet
    from warmfleet.gateway.access import GatewayAccess

_log = logging.getLogger(__name__)

Model = Annotated[str | None, typer.Argument(help="A model's name on the hub, or a folder.")]
Detach = Annotated[
    bool, typer.Option("--detach", help="Return when ready, and leave it all on the Ray cluster.")
]


class Reloader:
    """Has a gateway take its keys and its certificate again on SIGHUP.

    It catches the signal from the moment it is made, and keeps one from start-up for later.

    A terminal that closes sends SIGHUP too. That one stops the command, as SIGTERM does, so that
    no fleet is left holding its devices unseen. Under `nohup` the user has asked for it to stay.
    """

    def __init__(
        self, started: GatewayOptions, sources: OptionSources, interrupt: Interrupt
    ) -> None:
        self._started = started
        self._sources = sources
        self._interrupt = interrupt
        self._asked = asyncio.Event()
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._ends_with_terminal = _has_terminal() and not is_under_nohup
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_signal)

    async def run(self, access: "GatewayAccess") -> NoReturn:
        """Reloads after each signal, until it is cancelled. No failure of that ends the command."""
        while True:
            await self._asked.wait()
            self._asked.clear()
            try:
                await self._reload(access)
            except ConfigError as error:
                _log.error("Nothing was reloaded.", extra={"cause": str(error)})
            except Exception:
                _log.exception("The reload failed.")

    def _on_signal(self) -> None:
        if self._ends_with_terminal and not _has_terminal():
            self._interrupt.arrive()
        else:
            self._asked.set()

    async def _reload(self, access: "GatewayAccess") -> None:
        from warmfleet.gateway.access import RELOADED_OPTIONS

        in_file = await asyncio.to_thread(self._sources.read_file)
        options = self._sources.options_with(in_file)
        await access.reload(GatewayOptions.part_of(options))

        # Without this line, whoever took a key out of the file would believe it revoked.
        kept = [flag_of(name) for name in options.key_names() if name in self._sources.given]
        if kept:
            problem = (
                "Keys from a flag or a variable stay as they are, whatever a config file says."
            )
            _log.warning(problem, extra={"options": kept})
        changed = [name for name, value in options if value != getattr(self._started, name)]
        stale = [flag_of(name) for name in changed if name not in RELOADED_OPTIONS]
        if stale:
            _log.warning("Some changes need a restart.", extra={"options": stale})
        _log.info("Reloaded.", extra={"access": access.keyring.describe()})


def _has_terminal() -> bool:
    """Says whether this process has a controlling terminal, which it loses when that closes."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


@with_options(ServeOptions)
def serve(
    model: Model = None, detach: Detach = False, *, options: ServeOptions, sources: OptionSources
) -> None:
    """Run a fleet and its gateway, until SIGINT or SIGTERM. SIGHUP reloads its keys."""

    async def main(interrupt: Interrupt) -> None:
        # This comes before the slow imports, during which SIGHUP would end the process.
        reloader = None if detach else Reloader(options, sources, interrupt)

        from warmfleet.fleet.cluster import named_address
        from warmfleet.fleet.launch import launch_fleet
        from warmfleet.gateway.processes import check_processes, start_detached_gateway
        from warmfleet.gateway.server import check_gateway
        from warmfleet.models import checkpoint_of

        if detach and named_address(options.ray_address) is None:
            raise ConfigError("--detach needs a Ray cluster to leave the fleet on: --ray-address.")
        gateway_options = GatewayOptions.part_of(options)
        count = options.gateways or 1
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
                    fleet, gateway_options, progress, interrupt, reloader, count=count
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
    *,
    count: int = 1,
) -> None:
    """Serves from `count` processes until a signal comes or the fleet ends, and then drains."""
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
    """Prints that the fleet is ready, what needs a key, and where it is served."""
    from warmfleet.gateway.access import Keyring

    progress.close()
    count = fleet.view.status.wanted_workers
    size = "1 worker" if count == 1 else f"{count} workers"
    workers = f"{size} ({fleet.view.runner_description})"
    print(f"Fleet {fleet.options.name} is ready after {progress.elapsed_s:.1f} s with {workers}.")
    print(Keyring(options).describe())
    print(f"Serving {fleet.options.model} at {addresses}", flush=True)
