"""`warmfleet dashboards`: copies the Grafana dashboards out of the installed package."""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from warmfleet.core.errors import ConfigError


def dashboards(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write them.")],
) -> None:
    """Write this release's Grafana dashboards into a folder."""
    shipped = resources.files("warmfleet.gateway.metrics") / "dashboards"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in sorted(shipped.iterdir(), key=lambda each: each.name):
            target = folder / f"warmfleet-{source.name}"
            target.write_bytes(source.read_bytes())
            print(target)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}.") from None
