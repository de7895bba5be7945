"""Lays out a command's `--help`, so that it reads well in 80 columns."""

import re
import textwrap
from typing import Any

from typer.core import TyperCommand

from warmfleet.cli.options import HEADINGS

_INDENT = " " * 6


class GroupedHelp(TyperCommand):
    """Flags come under headings, each on a line of its own, with its meaning below it."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[str]] = {title: [] for title in ("Arguments", "Options", *HEADINGS)}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = getattr(parameter, "rich_help_panel", None)
                lines = groups[title or f"{parameter.param_type_name.title()}s"]
                lines += _entry(*record, formatter.width)
        for title, lines in groups.items():
            if lines:
                formatter.write("\n".join(["", f"{title}:", *lines, ""]))


def _entry(names: str, record: str, width: int) -> list[str]:
    """typer ends a record with the variable and the default, in brackets after two spaces."""
    meaning, _, facts = record.partition("  [")
    facts = facts and "[" + re.sub(r"default: \((.*)\)", r"default: \1", facts)
    wrap = textwrap.TextWrapper(width, _INDENT, _INDENT, break_on_hyphens=False).wrap
    return [f"  {names}", *wrap(meaning), *wrap(facts)]
