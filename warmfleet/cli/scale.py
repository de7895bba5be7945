"""`warmfleet scale`: changes the number of workers of a running fleet."""

import contextlib
import time
from typing import Annotated

import typer

from warmfleet.cli.connection import AdminOptions
from warmfleet.cli.options import with_options
from warmfleet.cli.runtime import Progress
from warmfleet.core.errors import DeadlineExceededError, UnavailableError

_POLL_S = 0.25
_CALL_TIMEOUT_S = 30.0


@with_options(AdminOptions)
def scale(
    count: Annotated[int, typer.Argument(metavar="N", help="The number of workers.")],
    wait: Annotated[bool, typer.Option(help="Wait until the fleet has that many.")] = True,
    timeout: Annotated[float, typer.Option(min=0, help="Most seconds to wait.")] = 600.0,
    *,
    options: AdminOptions,
) -> None:
    """Change the number of workers of a running fleet."""
    with options.connect(_CALL_TIMEOUT_S) as client, contextlib.closing(Progress()) as progress:
        client.scale(count)
        while wait:
            status = client.status()
            if status.wanted_workers != count:
                raise UnavailableError(
                    f"The fleet has since been scaled to {status.wanted_workers}."
                )
            unsettled = [worker for worker in status.workers if worker.state != "ready"]
            if len(status.workers) == count and not unsettled:
                break
            state = f"{len(status.workers) - len(unsettled)} of {count} workers are ready"
            for worker in unsettled[:1]:
                state += f"; worker {worker.id} is {worker.state}"
                state += f" ({worker.detail.rstrip('.')})" if worker.detail else ""
            if progress.elapsed_s > timeout:
                raise DeadlineExceededError(
                    f"After {timeout:g} s, {state}. The fleet keeps trying."
                )
            progress(f"{state}.")
            time.sleep(_POLL_S)
    size = f"{count} worker{'s' * (count != 1)}"
    print(f"The fleet has {size}." if wait else f"The fleet is going to {size}.")
