"""`warmfleet update-weights`: swaps weights of the same shape into a running fleet."""

import os
from typing import Annotated

import typer

from warmfleet.cli.connection import AdminOptions
from warmfleet.cli.options import with_options


@with_options(AdminOptions)
def update_weights(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A name on the hub, or a folder of the fleet's.")
    ],
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the hub.")
    ] = None,
    *,
    options: AdminOptions,
) -> None:
    """Swap weights of the same shape into a running fleet."""
    with options.connect() as client:
        source = os.path.abspath(model) if os.path.isdir(model) else model
        print(f"The fleet serves version {client.update_weights(source, revision)}.")
