"""`warmfleet serve` and `warmfleet gateway`, which serve until a signal stops them."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from warmfleet.cli.options import with_options
from warmfleet.cli.runtime import Interrupt, Progress, run
from warmfleet.core.config_file import OptionSources
from warmfleet.core.errors import ConfigError, UnavailableError, WarmfleetError
from warmfleet.core.logs import configure_logs
from warmfleet.core.models_config import ModelOptions, models_of
from warmfleet.core.options import AttachOptions, FleetOptions, GatewayOptions, ServeOptions
from warmfleet.core.tasks import Tasks, first_of

if TYPE_CHECKING:
    from warmfleet.controller.supervisor.plan import Addresses
    from warmfleet.fleet.handle import Fleet
    from warmfleet.fleet.model_keeper import ModelKeeper
    from warmfleet.fleet.model_list import ModelWatch

Model = Annotated[str | None, typer.Argument(help="A model's name on the hub, or a folder.")]
Detach = Annotated[
    bool, typer.Option("--detach", help="Return when ready, and leave it all on the Ray cluster.")
]


class Hangups:
    """Has a gateway reload on SIGHUP.

    It catches the signal from the moment it is made, and keeps one from start-up for later.

    A terminal that closes sends SIGHUP too. That one stops the command, as SIGTERM does, so that
    no fleet is left holding its devices unseen. Under `nohup` the user has asked for it to stay.
    """

    def __init__(self, interrupt: Interrupt) -> None:
        self._interrupt = interrupt
        self._asked = asyncio.Event()
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._ends_with_terminal = _has_terminal() and not is_under_nohup
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_signal)

    async def run(self, reload: Callable[[], Awaitable[object]]) -> NoReturn:
        """Reloads after each signal, until it is cancelled. No failure of that ends the command."""

        async def try_to_reload() -> None:
            with contextlib.suppress(WarmfleetError):  # It is in the log.
                await reload()

        # A reload may wait for a model to load, and the next must not wait with it.
        tasks = Tasks()
        try:
            while True:
                await self._asked.wait()
                self._asked.clear()
                tasks.start(try_to_reload())
        finally:
            await tasks.close()

    def _on_signal(self) -> None:
        if self._ends_with_terminal and not _has_terminal():
            self._interrupt.arrive()
        else:
            self._asked.set()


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
    """Run a fleet and its gateway, until SIGINT or SIGTERM. SIGHUP reloads its config file."""

    async def main(interrupt: Interrupt) -> None:
        # This comes before the slow imports, during which SIGHUP would end the process.
        hangups = None if detach else Hangups(interrupt)

        from warmfleet.fleet.cluster import named_address
        from warmfleet.fleet.model_keeper import ModelKeeper
        from warmfleet.gateway.detached import start_detached_gateway
        from warmfleet.gateway.processes import check_processes, choose_count
        from warmfleet.gateway.server import check_gateway

        is_embedded = named_address(options.ray_address) is None
        if detach and is_embedded:
            raise ConfigError("--detach needs a Ray cluster to leave the fleet on: --ray-address.")
        gateway_options = GatewayOptions.part_of(options)
        with sources.naming_lines():
            models = models_of(options)
            check_processes(gateway_options, options.gateways)
            check_gateway(gateway_options)
        async with await _launch(options, models, progress, detach) as owned:
            served = owned.watch if isinstance(owned, ModelKeeper) else owned
            fleets = owned.fleets.values() if isinstance(owned, ModelKeeper) else [owned]
            count = options.gateways or 1
            # Processes share memory with their owner. On a cluster, Ray may start them as another
            # user than this command's, or in another container.
            if options.gateways is None and (is_embedded or detach):
                count = choose_count([fleet.options for fleet in fleets], gateway_options)
            if hangups is None:
                addresses = await start_detached_gateway(options, sources, count)
                _announce(served, addresses, options, progress)
            else:
                session = _Session(options, sources, progress, interrupt, hangups)
                await session.serve(served, owned, count)

    configure_logs(options.log_level, fleet=options.name, part="gateway")
    with contextlib.closing(Progress()) as progress:
        run(main)


async def _launch(
    options: ServeOptions, models: Sequence[ModelOptions], progress: Progress, detach: bool
) -> "contextlib.AbstractAsyncContextManager[Fleet | ModelKeeper]":
    """Returns what starts the one fleet, or a fleet for each of `models`."""
    from warmfleet.fleet.launch import launch_fleet
    from warmfleet.fleet.model_keeper import launch_models
    from warmfleet.models import checkpoint_of

    if models:
        return launch_models(options.name, models, progress, detach)
    # The gateway would refuse a wrong generation config only after the workers have loaded.
    progress(f"Reading {options.model}")
    await asyncio.to_thread(checkpoint_of, options)
    return launch_fleet(FleetOptions.part_of(options), progress, detach)


@with_options(AttachOptions)
def gateway(*, options: AttachOptions, sources: OptionSources) -> None:
    """Add a gateway to a running fleet. Run it on a node of the fleet's Ray cluster."""

    async def main(interrupt: Interrupt) -> None:
        session = _Session(options, sources, progress, interrupt, Hangups(interrupt))

        from warmfleet.fleet import cluster
        from warmfleet.fleet.model_keeper import attach
        from warmfleet.gateway.server import check_gateway

        with sources.naming_lines():
            check_gateway(options)
        progress("Joining Ray")
        async with cluster.join(options.ray_address), attach(options.name, progress) as served:
            await session.serve(served, owned=None, count=1)

    configure_logs(options.log_level, fleet=options.name, part="gateway")
    with contextlib.closing(Progress()) as progress:
        run(main)


@dataclass(frozen=True, slots=True)
class _Session:
    """Holds what a command that stays in the foreground serves with."""

    options: GatewayOptions
    sources: OptionSources
    progress: Progress
    interrupt: Interrupt
    hangups: Hangups

    async def serve(
        self, served: "Fleet | ModelWatch", owned: "Fleet | ModelKeeper | None", count: int
    ) -> None:
        """Serves from `count` processes until a signal comes or the fleet ends, and then drains."""
        from warmfleet.gateway.access import GatewayAccess
        from warmfleet.gateway.processes import open_gateways
        from warmfleet.gateway.reload import Reloader

        options = GatewayOptions.part_of(self.options)
        access = GatewayAccess(options)
        reloader = Reloader(self.options, self.sources, access, owned)
        async with open_gateways(served, options, count, access, reloader.reload) as addresses:
            reloader.addresses = addresses
            _announce(served, addresses, options, self.progress)
            reloading = self.hangups.run(reloader.reload)
            await first_of(self.interrupt.wait(), served.ending.wait(), reloading)
        if served.lost:
            raise UnavailableError("The fleet's supervisor is gone, and its workers with it.")


def _announce(
    served: "Fleet | ModelWatch",
    addresses: "Addresses",
    options: GatewayOptions,
    progress: Progress,
) -> None:
    """Prints that the fleet is ready, what needs a key, and where it is served."""
    from warmfleet.fleet.handle import Fleet
    from warmfleet.gateway.access import Keyring

    progress.close()
    ready = f"is ready after {progress.elapsed_s:.1f} s with"
    if isinstance(served, Fleet):
        count = served.view.status.wanted_workers
        size = "1 worker" if count == 1 else f"{count} workers"
        print(f"Fleet {served.options.name} {ready} {size} ({served.view.runner_description}).")
        names = [served.options.model]
    else:
        names = [each.options.name for each in served.listed if each.problem is None]
        print(f"Fleet {served.name} {ready} {len(names)} of {len(served.listed)} models.")
        for each in served.listed:
            if each.problem is not None:
                print(f"The model {each.options.name!r} {each.problem}")
    print(Keyring(options).describe())
    scheme = "http" if options.tls_cert is None else "https"
    print(f"The console is at {scheme}://{addresses.http}/console")
    print(f"Serving {', '.join(names)} at {addresses}", flush=True)
