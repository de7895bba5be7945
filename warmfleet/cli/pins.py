"""`warmfleet pin`, `unpin` and `pins`: prompts that a fleet keeps warm."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmfleet.cli.connection import ConnectionOptions
from warmfleet.cli.options import with_options
from warmfleet.core.errors import ConfigError, InvalidRequestError
from warmfleet.core.json_lines import one_object_a_line
from warmfleet.core.textfile import read_lines
from warmfleet.messages.pins import MAX_PINNED_PROMPTS

if TYPE_CHECKING:
    from warmfleet.frontend.request import Request

_CALL_TIMEOUT_S = 30.0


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
    for each in () if as_json else found:
        warm = f"{each.num_warm_prompts} of {each.num_prompts} prompts warm"
        print(f"{each.id}  {warm}, {each.num_tokens:,} tokens")


def _read_requests(file: Path) -> "list[Request]":
    from warmfleet.batch.lines import read_call, take_custom_id
    from warmfleet.openai_api.codec import decode_object, expect

    requests: list[Request] = []
    for row, line in enumerate(one_object_a_line(read_lines(file), str(file)), start=1):
        if line.problem:
            raise ConfigError(f"{file}: line {line.number} {line.problem}.")
        try:
            take_custom_id(entry := decode_object(line.text, "line"), row)
            translation, model = read_call(entry, row, {})
            translation.call.use_adapter(expect("model", model or "", str))
            requests += translation.call.requests
        except InvalidRequestError as error:
            raise ConfigError(f"{file}, line {line.number}: {error}") from None
        if len(requests) > MAX_PINNED_PROMPTS:
            raise ConfigError(f"{file} has more than the {MAX_PINNED_PROMPTS} prompts of a pin.")
    return requests
