"""`warmfleet generate`: streams one answer from a running fleet."""

import re
import sys
from typing import Annotated

import typer

from warmfleet.api.params import SamplingParams
from warmfleet.cli.connection import ConnectionOptions
from warmfleet.cli.options import with_options
from warmfleet.core.errors import ConfigError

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
    turns = [("system", system), ("user", text)]
    messages = [{"role": role, "content": said} for role, said in turns if said is not None]
    on_terminal = sys.stdout.isatty()
    with options.connect() as client:
        is_chat = not raw and (system is not None or client.model_info().has_chat_template)
        for chunk in client.stream(messages if is_chat else text, params):
            # A model's text must not be able to drive the terminal.
            print(_CONTROLS.sub("", chunk.text) if on_terminal else chunk.text, end="", flush=True)
            if usage := chunk.usage:
                print(flush=True)
                print(
                    f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached), "
                    f"{usage.completion_tokens} generated; finish reason: {chunk.finish_reason}.",
                    file=sys.stderr,
                )
            if advice := chunk.cache_advice:
                said = _CONTROLS.sub("", advice.message)
                if advice.lost_tokens:
                    said = f"{advice.lost_tokens} more could have been cached. {said}"
                print(said, file=sys.stderr)
