"""The commands that change a running fleet: `scale`, `update-weights`, and those for pins."""

import contextlib
import json
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmfleet.cli.connection import AdminOptions, ConnectionOptions
from warmfleet.cli.options import with_options
from warmfleet.cli.runtime import Progress
from warmfleet.core.errors import (
    ConfigError,
    DeadlineExceededError,
    InvalidRequestError,
    UnavailableError,
)
from warmfleet.core.textfile import one_object_a_line, read_lines
from warmfleet.wire.status import MAX_PINNED_PROMPTS

if TYPE_CHECKING:
    from warmfleet.api.request import Request
    from warmfleet.client import Client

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
        if wait:
            _wait_for_workers(client, count, timeout, progress)
    size = "1 worker" if count == 1 else f"{count} workers"
    print(f"The fleet has {size}." if wait else f"The fleet is going to {size}.")


def _wait_for_workers(client: "Client", count: int, timeout_s: float, progress: Progress) -> None:
    """Waits until the fleet has exactly `count` workers, and all of them are ready."""
    while True:
        status = client.status()
        if status.wanted_workers != count:
            raise UnavailableError(f"The fleet has since been scaled to {status.wanted_workers}.")
        unready = [worker for worker in status.workers if worker.state != "ready"]
        if len(status.workers) == count and not unready:
            return
        state = f"{len(status.workers) - len(unready)} of {count} workers are ready"
        if unready:
            worker = unready[0]
            state += f"; worker {worker.id} is {worker.state}"
            if worker.detail:
                state += f" ({worker.detail.rstrip('.')})"
        if progress.elapsed_s > timeout_s:
            raise DeadlineExceededError(f"After {timeout_s:g} s, {state}. The fleet keeps trying.")
        progress(f"{state}.")
        time.sleep(_POLL_S)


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


@with_options(ConnectionOptions)
def pin(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A batch file of the prompts.")],
    *,
    options: ConnectionOptions,
) -> None:
    """Compute a file's prompts, keep them cached, and print the pin's id."""
    requests = _read_requests(file)
    with options.connect() as client:
        print(client.pin_requests(requests).id)


@with_options(ConnectionOptions)
def unpin(
    pin_id: Annotated[str, typer.Argument(metavar="ID", help="As `pin` or `pins` printed it.")],
    *,
    options: ConnectionOptions,
) -> None:
    """Let a pin's prompts be evicted again."""
    with options.connect(_CALL_TIMEOUT_S) as client:
        client.unpin(pin_id)


@with_options(ConnectionOptions)
def pins(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    options: ConnectionOptions,
) -> None:
    """List the pins of this key's tenant."""
    with options.connect(_CALL_TIMEOUT_S) as client:
        found = client.pins()
    if as_json:
        print(json.dumps(list(map(asdict, found)), indent=2))
    elif not found:
        print("Nothing is pinned.")
    else:
        for each in found:
            warm = f"{each.num_warm_prompts} of {each.num_prompts} prompts warm"
            print(f"{each.id}  {warm}, {each.num_tokens:,} tokens")


def _read_requests(file: Path) -> "list[Request]":
    """Returns the requests of a batch file. Raises `ConfigError` for its first wrong line."""
    from warmfleet.batch.lines import read_call, take_custom_id
    from warmfleet.dialects.json_body import decode_object, expect

    requests: list[Request] = []
    for row, line in enumerate(one_object_a_line(read_lines(file), str(file)), start=1):
        if line.problem:
            raise ConfigError(f"{file}: line {line.number} {line.problem}.")
        try:
            entry = decode_object(line.text, "line")
            take_custom_id(entry, row)
            translation, model = read_call(entry, row, {})
            translation.call.use_adapter(expect("model", model or "", str))
            requests += translation.call.requests
        except InvalidRequestError as error:
            raise ConfigError(f"{file}, line {line.number}: {error}") from None
        if len(requests) > MAX_PINNED_PROMPTS:
            raise ConfigError(f"{file} has more than the {MAX_PINNED_PROMPTS} prompts of a pin.")
    return requests
