"""`warmfleet explain`: finds what keeps the prompts of a file from reusing each other."""

import json
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmfleet.cli.options import with_options
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import DEFAULT_MODEL, Options, PromptOptions, option
from warmfleet.wire.advice import MissCause

if TYPE_CHECKING:
    from warmfleet.batch.explain import Explanation

_CAUSE_ROW = "{:>11}  {:>9}  {:11}  {}"
_NOTE_INDENT = " " * 24
_WIDTH = 80


class ExplainOptions(Options):
    """Says how the file's prompts become tokens and blocks."""

    model: str = option(DEFAULT_MODEL, "Whose tokenizer and chat template to use.", min_length=1)
    revision: str | None = option(None, "The model's branch, tag or commit on the hub.")
    served_model_name: list[str] = option(
        [], "Other names of the model. Any further name in a line is taken for an adapter's."
    )
    chat_template: Path | None = option(None, "A Jinja file to use in place of the model's own.")
    block_size: int = option(16, "Tokens in a KV block.", ge=1)


@with_options(ExplainOptions)
def explain(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A batch file: a path or a URL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    options: ExplainOptions,
) -> None:
    """List what costs a file's prompts their reuse, largest first. Needs no fleet."""
    from warmfleet.batch.explain import Explainer
    from warmfleet.batch.location import Location
    from warmfleet.frontend.prepare import Preparer
    from warmfleet.models import open_checkpoint

    source = Location(file)
    checkpoint = open_checkpoint(options.model, options.revision)
    preparer = Preparer(checkpoint, PromptOptions(chat_template=options.chat_template))
    names = [options.model, *options.served_model_name]
    found = Explainer(preparer, options.block_size, names).explain(source)
    for line in found.tally.error_lines():
        print(line, file=sys.stderr)
    if not found.tally.answers:
        raise ConfigError("No line was good.")
    if as_json:
        _print_json(found)
    else:
        _print_text(found)


def _print_json(found: "Explanation") -> None:
    facts = {
        "lines": found.tally.total,
        "bad_lines": found.tally.errors,
        "prompt_tokens": found.prompt_tokens,
        "cached_tokens": found.cached_tokens,
        "lost_tokens": sum(cause.lost_tokens for cause, _ in found.causes),
        "causes": [asdict(cause) | {"line": line} for cause, line in found.causes],
    }
    print(json.dumps(facts, indent=2))


def _print_text(found: "Explanation") -> None:
    tally = found.tally
    whole = found.prompt_tokens
    skipped = f", {tally.errors:,} of them skipped for errors" if tally.errors else ""
    cached = found.cached_tokens
    reuse = f"{cached:,} of {whole:,} prompt tokens ({cached / whole:.1%})"
    print(f"{tally.total:,} lines{skipped}: {reuse} can be reused.")
    if not found.causes:
        print("No prompt loses reuse to a change.")
        return
    causes = [cause for cause, _ in found.causes]
    lost = sum(cause.lost_tokens for cause in causes)
    print(f"Another {lost:,} ({lost / whole:.1%}) were seen before, and are lost to changes.\n")
    notes = [f"Line {line}: {cause.costliest.message}" for cause, line in found.causes]
    print(*cause_lines(causes, notes), sep="\n")


def cause_lines(causes: Sequence[MissCause], notes: Sequence[str]) -> Iterator[str]:
    """Yields a heading, and then a row for each cause with its note below, within 80 columns."""
    yield _CAUSE_ROW.format("lost tokens", "prompts", "part", "cause")
    for miss, note in zip(causes, notes, strict=True):
        lost_tokens = f"{miss.lost_tokens:,}"
        yield _CAUSE_ROW.format(lost_tokens, f"{miss.requests:,}", miss.part, miss.cause)
        yield from textwrap.wrap(
            note, _WIDTH, initial_indent=_NOTE_INDENT, subsequent_indent=_NOTE_INDENT
        )
