"""`warmfleet generate`: streams one answer from a running fleet."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from warmfleet.api.params import SamplingParams
from warmfleet.cli.connection import ConnectionOptions, ModelFlag
from warmfleet.cli.options import with_options
from warmfleet.core.errors import ConfigError

if TYPE_CHECKING:
    from warmfleet.api.results import Chunk

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_options(ConnectionOptions)
def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask; `-` reads standard input.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int, typer.Option(help="Most tokens in the answer.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Unset: the model's own.")
    ] = None,
    top_p: Annotated[float | None, typer.Option(help="Unset: the model's own.")] = None,
    seed: Annotated[int | None, typer.Option(help="Unset: a random one.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer before this.")] = None,
    model: ModelFlag = None,
    *,
    options: ConnectionOptions,
) -> None:
    """Stream an answer from a running fleet."""
    if raw and system is not None:
        raise ConfigError("--system needs the chat template, which --raw leaves out.")
    text = sys.stdin.read() if prompt == "-" else prompt
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, stop=stop
    )
    messages = [{"role": "user", "content": text}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    on_terminal = sys.stdout.isatty()
    with options.connect() as client:
        is_chat = not raw and (
            system is not None or client.model_info(model=model).has_chat_template
        )
        for chunk in client.stream(messages if is_chat else text, params, model=model):
            # A model's text must not be able to drive the terminal.
            print(_CONTROLS.sub("", chunk.text) if on_terminal else chunk.text, end="", flush=True)
            _print_summary(chunk)


def _print_summary(chunk: "Chunk") -> None:
    """Prints the usage and the cache advice that the last chunk has, on standard error."""
    usage = chunk.usage
    if usage:
        print(flush=True)
        print(
            f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached), "
            f"{usage.completion_tokens} generated; finish reason: {chunk.finish_reason}.",
            file=sys.stderr,
        )
    advice = chunk.cache_advice
    if advice:
        message = _CONTROLS.sub("", advice.message)
        if advice.lost_tokens:
            message = f"{advice.lost_tokens} more could have been cached. {message}"
        print(message, file=sys.stderr)
