"""The entry point: lists the commands, and turns the user's mistakes into one line each."""

import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from warmfleet.cli import (
    admin,
    batch,
    dashboards,
    demo,
    doctor,
    explain,
    fleets,
    generate,
    requests,
    serve,
    simulate,
    status,
)
from warmfleet.cli.spellings import VllmSpellings
from warmfleet.core.errors import WarmfleetError
from warmfleet.core.tasks import unfinished

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "serve": serve.serve,
    "gateway": serve.gateway,
    "list": fleets.list_fleets,
    "stop": fleets.stop,
    "generate": generate.generate,
    "status": status.status,
    "requests": requests.requests,
    "scale": admin.scale,
    "update-weights": admin.update_weights,
    "reload": admin.reload,
    "forget": admin.forget,
    "pin": admin.pin,
    "unpin": admin.unpin,
    "pins": admin.pins,
    "batch": batch.batch,
    "explain": explain.explain,
    "simulate": simulate.simulate,
    "dashboards": dashboards.dashboards,
    "doctor": doctor.doctor,
}
for name, command in _COMMANDS.items():
    # Left to itself, the list of commands cuts each summary off at the end of the line.
    app.command(name, cls=VllmSpellings, short_help=command.__doc__)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("warmfleet"))
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _root(_: Annotated[bool, _VERSION] = False) -> None:
    """A language-model serving cluster whose workers act as one prefix cache."""


def main() -> None:
    """Runs the `warmfleet` command."""
    try:
        app(prog_name="warmfleet")
    except WarmfleetError as error:
        print(f"error: {error}", file=sys.stderr)
        _exit(1)
    except SystemExit as ending:
        _exit(ending.code)


def _exit(code: str | int | None) -> None:
    if unfinished and isinstance(code, int):  # Ray crashes if Python ends under one of its calls.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)
