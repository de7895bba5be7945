"""The commands that change a running fleet: its size, weights, config and pins, and forget."""

import contextlib
import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmfleet.cli.connection import AdminOptions, ConnectionOptions, ModelFlag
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
    model: ModelFlag = None,
    *,
    options: AdminOptions,
) -> None:
    """Change the number of workers of a running fleet."""
    with options.connect(_CALL_TIMEOUT_S) as client, contextlib.closing(Progress()) as progress:
        client.scale(count, model=model)
        if wait:
            _wait_for_workers(client, model, count, timeout, progress)
    size = "1 worker" if count == 1 else f"{count} workers"
    print(f"The fleet has {size}." if wait else f"The fleet is going to {size}.")


def _wait_for_workers(
    client: "Client", model: str | None, count: int, timeout_s: float, progress: Progress
) -> None:
    """Waits until the fleet has exactly `count` workers, and all of them are ready."""
    while True:
        status = client.status(model=model)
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
    served_model: ModelFlag = None,
    *,
    options: AdminOptions,
) -> None:
    """Swap weights of the same shape into a running fleet."""
    with options.connect() as client:
        source = os.path.abspath(model) if os.path.isdir(model) else model
        version = client.update_weights(source, revision, served_model=served_model)
    print(f"The fleet serves version {version}.")


@with_options(AdminOptions)
def reload(*, options: AdminOptions) -> None:
    """Apply the config file's tenants, keys, certificates, models and worker counts."""
    with options.connect() as client:
        report = client.reload()
    for change in report.changes:
        print(change)
    if report.needs_restart:
        print(f"These need a restart: {', '.join(report.needs_restart)}.")
    elif not report.changes:
        print("Nothing has changed.")
    for warning in report.warnings:
        print(f"warning: {warning}", file=sys.stderr)


@with_options(AdminOptions)
def forget(
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="A tenant, as the logs name it.")
    ] = None,
    cache_salt: Annotated[
        str | None, typer.Option(metavar="SALT", help="Only the requests that had this salt.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    options: AdminOptions,
) -> None:
    """Delete all that is held of a tenant or a salt. With neither: of this key's tenant."""
    with options.connect() as client:
        counts = client.forget(tenant=tenant, cache_salt=cache_salt)
    if as_json:
        print(json.dumps(counts, indent=2))
        return
    print("Forgotten:" if any(counts.values()) else "Nothing was held of that scope:")
    for place, count in counts.items():
        print(f"{count:>10,}  {place.replace('_', ' ')}")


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


@with_options(AdminOptions)
def pins(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    of_all: Annotated[bool, typer.Option("--all", help="Of all tenants, as admin.")] = False,
    *,
    options: AdminOptions,
) -> None:
    """List the pins of this key's tenant."""
    connection = options if of_all else ConnectionOptions.part_of(options)
    with connection.connect(_CALL_TIMEOUT_S) as client:
        found = client.pins(of_all)
    if as_json:
        print(json.dumps(list(map(asdict, found)), indent=2))
    elif not found:
        print("Nothing is pinned.")
    else:
        for each in found:
            warm = f"{each.num_warm_prompts} of {each.num_prompts} prompts warm"
            whose = f"  {each.tenant or '(no key)'}, {each.model}" if of_all else ""
            print(f"{each.id}  {warm}, {each.num_tokens:,} tokens{whose}")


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
