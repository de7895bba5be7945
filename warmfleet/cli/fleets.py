"""`warmfleet list` and `warmfleet stop`: the fleets of a Ray cluster."""

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmfleet.cli.options import with_options
from warmfleet.cli.runtime import Interrupt, run
from warmfleet.core.options import ClusterOptions

if TYPE_CHECKING:
    from warmfleet.controller.supervisor.plan import FleetView


@with_options(ClusterOptions)
def list_fleets(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    options: ClusterOptions,
) -> None:
    """Show a Ray cluster's fleets and their addresses."""

    async def main(interrupt: Interrupt) -> None:
        from warmfleet.fleet import cluster, registry

        async with cluster.join(options.ray_address):
            views = await registry.list_fleets()
        if as_json:
            print(json.dumps([_as_json(view) for view in views], indent=2))
        else:
            Console(width=400).print(_table(views) if views else "This Ray cluster has no fleet.")

    run(main)


def _as_json(view: "FleetView") -> dict[str, object]:
    return {
        "name": view.status.name,
        "model": view.status.model,
        "ready_workers": _num_ready(view),
        "wanted_workers": view.status.wanted_workers,
        "gateways": [dataclasses.asdict(gateway) for gateway in view.gateways],
    }


def _table(views: Sequence["FleetView"]) -> Table:
    table = Table("fleet", "workers", "gateways", "model", box=None)
    for view in views:
        workers = f"{_num_ready(view)} of {view.status.wanted_workers}"
        # Processes that share their ports are listed once.
        gateways = dict.fromkeys(f"{gateway} on {gateway.node}" for gateway in view.gateways)
        cells = (view.status.name, workers, "\n".join(gateways), view.status.model)
        table.add_row(*map(Text, cells))  # As `Text`, a name is never read as markup.
    return table


def _num_ready(view: "FleetView") -> int:
    return sum(worker.state == "ready" for worker in view.status.workers)


@with_options(ClusterOptions)
def stop(
    name: Annotated[str, typer.Argument(help="The fleet's name.")], *, options: ClusterOptions
) -> None:
    """Drain a fleet, or all the models that are served under a name, and free their devices."""

    async def main(interrupt: Interrupt) -> None:
        from warmfleet.fleet import cluster, model_list, registry

        async with cluster.join(options.ray_address):
            is_fleet = name in await registry.fleet_names()
            listed = None if is_fleet else await model_list.find_list(name)
            if listed is None:
                await registry.stop_fleet(name, await registry.find_supervisor(name))
            else:
                await model_list.stop_models(name, listed)
        print(f"Fleet {name} has stopped.")

    run(main)
