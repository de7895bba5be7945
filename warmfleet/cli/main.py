"""The entry point: lists the commands, and turns the user's mistakes into one line each."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from warmfleet.cli import batch, demo, doctor, fleets, generate, scale, serve, simulate, status
from warmfleet.core.errors import WarmfleetError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(serve.serve)
app.command()(serve.gateway)
app.command("list")(fleets.list_fleets)
app.command()(fleets.stop)
app.command()(generate.generate)
app.command()(status.status)
app.command()(scale.scale)
app.command()(batch.batch)
app.command()(simulate.simulate)
app.command()(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("warmfleet"))
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _root(_: Annotated[bool, _VERSION] = False) -> None:
    """A language-model serving cluster whose workers act as one prefix cache."""


def main() -> None:
    try:
        app(prog_name="warmfleet")
    except WarmfleetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
