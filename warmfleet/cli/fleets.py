"""`warmfleet list` and `warmfleet stop`: the fleets of a Ray cluster."""

import dataclasses
import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmfleet.cli.options import with_options
from warmfleet.cli.runtime import Interrupt, run
from warmfleet.core.options import ClusterOptions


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
        rows = [
            {
                "name": view.status.name,
                "model": view.status.model,
                "ready_workers": sum(worker.state == "ready" for worker in view.status.workers),
                "wanted_workers": view.status.wanted_workers,
                "gateways": [dataclasses.asdict(gateway) for gateway in view.gateways],
            }
            for view in views
        ]
        if as_json:
            print(json.dumps(rows, indent=2))
            return
        table = Table("fleet", "workers", "gateways", "model", box=None)
        for row, view in zip(rows, views, strict=True):
            gateways = "\n".join(dict.fromkeys(f"{each} on {each.node}" for each in view.gateways))
            workers = f"{row['ready_workers']} of {row['wanted_workers']}"
            table.add_row(*map(Text, (view.status.name, workers, gateways, view.status.model)))
        Console(width=400).print(table if views else "This Ray cluster has no fleet.")

    run(main)


@with_options(ClusterOptions)
def stop(
    name: Annotated[str, typer.Argument(help="The fleet's name.")], *, options: ClusterOptions
) -> None:
    """Drain a fleet, and free its devices."""

    async def main(interrupt: Interrupt) -> None:
        from warmfleet.fleet import cluster, registry

        async with cluster.join(options.ray_address):
            await registry.stop_fleet(name, await registry.find_supervisor(name))
        print(f"Fleet {name} has stopped.")

    run(main)
