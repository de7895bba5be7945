"""Writes the tables of options in serving.md from their declarations."""

import re
from pathlib import Path

from warmfleet.cli.options import HEADINGS
from warmfleet.core.options import ServeOptions, flag_of

# `serve` has all the options of a gateway, and some of its own.
GROUPS = HEADINGS | {"Only for `serve`": ServeOptions}
PAGE = Path(__file__).with_name("serving.md")


def with_tables(page):
    lines, listed = [], set()
    for title, group in GROUPS.items():
        lines += ["", f"### {title}", "", "| flag | default | meaning |", "|---|---|---|"]
        for name, field in group.model_fields.items():
            if name not in listed:
                default = "" if field.default in (None, [], {}) else f"`{field.default}`"
                words = [
                    word for word in getattr(field.annotation, "__args__", ()) if str(word) == word
                ]
                choices = f" One of {', '.join(f'`{word}`' for word in words)}." if words else ""
                flags = ", ".join(f"`{flag_of(each)}`" for each in [name, *group.other_names(name)])
                lines.append(f"| {flags} | {default} | {field.description}{choices} |")
        listed |= group.model_fields.keys()
    tables = "\n".join([*lines, "", ""])
    return re.sub(r"(?s)(<!-- options.*?-->\n).*(<!-- end)", lambda m: m[1] + tables + m[2], page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
