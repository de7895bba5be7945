"""`warmfleet requests`: lists a gateway's recent requests, or shows where one's time went."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import typer
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from warmfleet.cli.connection import AdminOptions
from warmfleet.cli.options import with_options
from warmfleet.core.errors import ConfigError
from warmfleet.wire.timeline import (
    DEFAULT_LISTED_TIMELINES,
    MAX_LISTED_TIMELINES,
    MAX_TIMELINES,
    Phase,
    Timeline,
)

_TIMEOUT_S = 20.0
_BAR_WIDTH = 24
_WIDTH = 400  # A line that is too long for the terminal wraps there, and no id is cut.


@with_options(AdminOptions)
def requests(
    request_id: Annotated[
        str, typer.Argument(metavar="[ID]", help="A request's id, or a trace's.")
    ] = "",
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model's.")] = None,
    slowest: Annotated[
        bool, typer.Option("--slowest", help="Those that waited longest for a first token.")
    ] = False,
    limit: Annotated[
        int, typer.Option(min=1, max=MAX_LISTED_TIMELINES, help="How many to show.")
    ] = DEFAULT_LISTED_TIMELINES,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    options: AdminOptions,
) -> None:
    """List recent requests, or show one's timeline. Neither has any text."""
    with options.connect(_TIMEOUT_S) as client:
        found = client.requests(
            request_id, tenant=tenant, limit=limit, slowest=slowest, model=model
        )
    if request_id and not found:
        raise ConfigError(
            f"No recent request has the id {request_id!r}. A fleet lists its last "
            f"{MAX_TIMELINES:,}, within a second of their end."
        )
    console = Console(width=_WIDTH, highlight=False)
    if as_json:
        print(json.dumps([dataclasses.asdict(timeline) for timeline in found], indent=2))
    elif request_id:
        for number, timeline in enumerate(found):  # A caller may use one id many times.
            if number:
                console.print()
            console.print(draw_timeline(timeline))
    elif found:
        console.print(draw_list(found))
    else:
        print("No recent request.")


def draw_list(timelines: Sequence[Timeline]) -> Table:
    """Lays out a row for each request. A column that says the same of all is left out."""
    columns = {
        "arrived": [_clock(each) for each in timelines],
        "id": [each.request_id for each in timelines],
        "model": [each.model for each in timelines],
        "tenant": [each.tenant or "-" for each in timelines],
        "outcome": [each.outcome for each in timelines],
        "prompt": [f"{each.prompt_tokens:,}" for each in timelines],
        "hit": [_hit_rate(each) for each in timelines],
        "output": [f"{each.generated_tokens:,}" for each in timelines],
        "first token": [_duration(each.ttft_s) for each in timelines],
        "total": [_duration(each.duration_s) for each in timelines],
    }
    if len(set(columns["model"])) == 1:
        del columns["model"]
    if set(columns["tenant"]) == {"-"}:
        del columns["tenant"]
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in columns:
        is_word = name in ("arrived", "id", "model", "tenant", "outcome")
        table.add_column(name, justify="left" if is_word else "right")
    for cells in zip(*columns.values(), strict=True):
        table.add_row(*map(_plain, cells))
    return table


def draw_timeline(timeline: Timeline) -> Group:
    """Lays out one request: what it was, and a row for each phase."""
    tenant = f" for {timeline.tenant}" if timeline.tenant else ""
    lines = [
        f"Arrived at {_clock(timeline)}{tenant}, on {timeline.model}",
        f"First token {_duration(timeline.ttft_s)}, total {_duration(timeline.duration_s)}; "
        f"{timeline.num_preemptions} preemptions, {timeline.num_failovers} failovers",
        f"Tokens: {timeline.prompt_tokens:,} in the prompt{_outcomes(timeline)}, "
        f"{timeline.generated_tokens:,} generated",
    ]
    if timeline.trace_id:
        lines.append(f"Trace {timeline.trace_id}")
    heading = _plain(f"Request {timeline.request_id}: {timeline.outcome}", "bold")
    rows = [_phase_row(phase, timeline.duration_s) for phase in timeline.phases]
    return Group(heading, *map(_plain, lines), Text(), *rows)


def _phase_row(phase: Phase, total_s: float) -> Text:
    columns_per_s = _BAR_WIDTH / total_s if total_s else 0.0
    start = min(round(phase.start_s * columns_per_s), _BAR_WIDTH - 1)
    length = round((phase.start_s + phase.duration_s) * columns_per_s) - start
    bar = " " * start + ("#" * length or ".")
    note = f"worker {phase.worker}: {phase.detail}" if phase.worker is not None else phase.detail
    row = f"{phase.name:14}{_duration(phase.duration_s):>9}  {bar:{_BAR_WIDTH}}"
    return _plain(f"{row}  {note}" if phase.detail else row.rstrip())


def _plain(text: str, style: str = "") -> Text:
    """Returns a caller's text in a form in which no markup or escape sequence counts."""
    return Text("".join(c if c.isprintable() else " " for c in text), style)


def _clock(timeline: Timeline) -> str:
    return f"{datetime.fromtimestamp(timeline.arrived_unix_s):%H:%M:%S}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _hit_rate(timeline: Timeline) -> str:
    if timeline.cache_report is None or not timeline.prompt_tokens:
        return "-"
    return f"{timeline.cache_report.num_cached_tokens / timeline.prompt_tokens:.0%}"


def _outcomes(timeline: Timeline) -> str:
    if timeline.cache_report is None:
        return ""
    counts = dataclasses.asdict(timeline.cache_report)
    return f" ({', '.join(f'{count:,} {name}' for name, count in counts.items() if count)})"
