"""`warmfleet status`."""

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from warmfleet.cli.connection import AdminOptions
from warmfleet.cli.options import with_options
from warmfleet.core.errors import DeadlineExceededError, UnavailableError
from warmfleet.messages.status import FleetStatus

_TIMEOUT_S = 20.0
_INTERVAL_S = 1.0


@with_options(AdminOptions)
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Look every second until Ctrl-C, and show rates.")
    ] = False,
    *,
    options: AdminOptions,
) -> None:
    """Show a running fleet: its hit rate, why it misses, and each worker."""
    with options.connect(_TIMEOUT_S) as client:
        if as_json and not watch:
            print(json.dumps(dataclasses.asdict(client.status()), indent=2))
            return
        from warmfleet.cli import status_view

        if not watch:
            status_view.show(client.status())
            return
        with contextlib.suppress(KeyboardInterrupt):
            (_print_lines if as_json else status_view.watch)(_looks(client.status))


def _looks(read: Callable[[], FleetStatus]) -> Iterator[FleetStatus | str]:
    """A status, or why there is none. Only the first must succeed: a gateway may come back."""
    yield read()
    while True:
        time.sleep(_INTERVAL_S)
        try:
            yield read()
        except (UnavailableError, DeadlineExceededError) as error:
            yield f"{error} Trying again."


def _print_lines(looks: Iterator[FleetStatus | str]) -> None:
    for look in looks:
        if isinstance(look, str):
            print(look, file=sys.stderr)
        else:
            print(json.dumps(dataclasses.asdict(look)), flush=True)
