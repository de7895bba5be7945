"""`warmfleet status`: shows a fleet's hit rate first, then its causes, then each worker."""

import contextlib
import dataclasses
import functools
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from warmfleet.cache.scales import SCALES
from warmfleet.cli.connection import AdminOptions, ModelFlag
from warmfleet.cli.explain import cause_lines
from warmfleet.cli.options import with_options
from warmfleet.cli.status_counts import HITS, OUTCOMES, Counts, Window
from warmfleet.core.errors import DeadlineExceededError, UnavailableError
from warmfleet.wire.status import FleetStatus, WorkerStatus

_TIMEOUT_S = 20.0
_INTERVAL_S = 1.0
_WINDOW_S = 60.0
_BAR_WIDTH = 20
_MAX_CAUSES = 5
_WORKER_COLUMNS = (
    "worker",
    "state",
    "hit",
    "run",
    "wait",
    "blocks",
    "host",
    "evicted",
    "pulls",
    "preempt",
    "restarts",
)


@with_options(AdminOptions)
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Look every second until Ctrl-C, and show rates.")
    ] = False,
    model: ModelFlag = None,
    *,
    options: AdminOptions,
) -> None:
    """Show a running fleet: its hit rate, why it misses, and each worker."""
    with options.connect(_TIMEOUT_S) as client:
        read = functools.partial(client.status, model=model)
        if watch:
            show_each = _print_json_lines if as_json else _draw_each
            with contextlib.suppress(KeyboardInterrupt):
                show_each(_poll(read))
        elif as_json:
            print(json.dumps(dataclasses.asdict(read()), indent=2))
        else:
            Console().print(draw(read()))


def _poll(read: Callable[[], FleetStatus]) -> Iterator[FleetStatus | str]:
    """Yields a status every second, or a message that says why there is none.

    Only the first must succeed, since a gateway that was there may come back.
    """
    yield read()
    while True:
        time.sleep(_INTERVAL_S)
        try:
            yield read()
        except (UnavailableError, DeadlineExceededError) as error:
            yield f"{error} Trying again."


def _print_json_lines(updates: Iterable[FleetStatus | str]) -> None:
    for update in updates:
        if isinstance(update, str):
            print(update, file=sys.stderr)
        else:
            print(json.dumps(dataclasses.asdict(update)), flush=True)


def _draw_each(updates: Iterable[FleetStatus | str]) -> None:
    """Draws each status, or each message, over the last. In a file they follow each other."""
    window = Window(_WINDOW_S)
    console = Console()

    def frame_of(update: FleetStatus | str) -> RenderableType:
        if isinstance(update, str):
            return _plain(update, "red")
        return draw(update, window.add(update, time.monotonic()))

    if not console.is_terminal:
        for update in updates:
            console.print(frame_of(update))
            console.print()
        return
    with Live(console=console, auto_refresh=False) as live:
        for update in updates:
            live.update(frame_of(update), refresh=True)


def draw(status: FleetStatus, recent: Counts | None = None) -> Group:
    """Lays out a status. With `recent` it shows rates, and bars and workers show that period."""
    since_start = Counts.since_start(status)
    periods = {"since start": since_start}
    if recent is not None:
        periods = {f"last {recent.duration_s:.0f} s": recent, **periods}
    parts = [
        _heading(status),
        _cache({name: counts.total() for name, counts in periods.items()}),
        *_causes(status),
        _load(status, recent),
        _workers(status, since_start if recent is None else recent),
        *_notes(status),
    ]
    return Group(*parts)


def _plain(text: str, style: str = "") -> Text:
    """Returns text from elsewhere in a form in which no markup or escape sequence counts."""
    return Text("".join(c if c.isprintable() else " " for c in text), style)


def _heading(status: FleetStatus) -> Text:
    ready = sum(worker.state == "ready" for worker in status.workers)
    workers = f"{ready} of {status.wanted_workers} workers ready"
    return _plain(f"Fleet {status.name}: {status.model}, {workers}", "bold")


def _cache(periods: dict[str, Counter[str]]) -> Table:
    """Lays out the shares of prompt tokens, with a column for each period."""
    table = Table("prompt tokens", box=None, pad_edge=False, header_style="dim")
    for name in periods:
        table.add_column(name, justify="right")

    def add(label: str, parts: Iterable[str], whole: Iterable[str], style: str) -> None:
        shares = [_share(counts, parts, whole) for counts in periods.values()]
        bar = "#" * round((shares[0] or 0) * _BAR_WIDTH)
        table.add_row(label, *map(_percent, shares), bar, style=style)

    add("Hit rate", HITS, OUTCOMES, "bold")
    for outcome in OUTCOMES:
        add(f"  {outcome}", [outcome], OUTCOMES, "green" if outcome in HITS else "yellow")
    table.add_row("Hit rate of LRU with", style="bold")
    for position, scale in enumerate(SCALES):
        add(f"  {scale:g}x the cache", [f"curve_{position}"], ["curve_prompt_tokens"], "cyan")
    return table


def _causes(status: FleetStatus) -> Iterator[Text]:
    """Lays out the changes to prompts that have cost the most reuse."""
    causes = status.miss_causes[:_MAX_CAUSES]
    if causes:
        yield Text("\nReuse lost to changes in prompts, since start", "bold")
        heading, *rows = cause_lines(causes, [cause.costliest.message for cause in causes])
        yield Text(heading, "dim")
        yield from map(_plain, rows)


def _load(status: FleetStatus, recent: Counts | None) -> Text:
    """Lays out the rates of tokens, and the state of the controller."""
    controller = status.controller
    index = controller.index
    lines = [""]
    if recent is not None and recent.duration_s:
        total = recent.total()
        prompt = sum(total[outcome] for outcome in OUTCOMES) / recent.duration_s
        generated = total["generated_tokens"] / recent.duration_s
        lines.append(f"Tokens a second: {prompt:,.0f} of prompts, {generated:,.0f} generated")
    lines.append(f"Controller: {controller.state}, {controller.restarts} restarts")
    repairs = index.gap_repairs + index.drift_repairs
    lag_ms = index.lag_s * 1000
    lines[-1] += f"; index: {index.entries:,} entries, lag {lag_ms:.0f} ms, {repairs} repairs\n"
    return Text("\n".join(lines))


def _workers(status: FleetStatus, counts: Counts) -> Table:
    """Lays out a row for each worker."""
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in _WORKER_COLUMNS:
        table.add_column(name, justify="left" if name == "state" else "right")
    for worker in status.workers:
        state = _plain(worker.state, "green" if worker.state == "ready" else "red")
        cells = _worker_cells(worker, counts.workers.get(worker.id, Counter()))
        table.add_row(str(worker.id), state, *cells, str(worker.restarts))
    return table


def _worker_cells(worker: WorkerStatus, counts: Counter[str]) -> list[str]:
    """Returns the cells of a worker's row between its state and its restarts."""
    stats = worker.stats
    if stats is None:
        return ["-"] * (len(_WORKER_COLUMNS) - 3)
    device = (stats.running_blocks, stats.cached_blocks, stats.free_blocks)
    host = stats.host_cached_blocks + stats.host_free_blocks
    return [
        _percent(_share(counts, HITS, OUTCOMES)),
        str(stats.num_running),
        str(stats.num_waiting),
        "/".join(f"{blocks / max(sum(device), 1):.0%}" for blocks in device),
        f"{stats.host_cached_blocks / host:.0%}" if host else "-",
        *(f"{counts[name]:,}" for name in ("evictions", "pulls", "preemptions")),
    ]


def _notes(status: FleetStatus) -> Iterator[RenderableType]:
    """Yields the table's legend, whether answers are exact, and what is not ready and why."""
    yield Text("blocks: running/cached/free", "dim")
    yield _plain("Exact: yes" if status.exact else f"Exact: no, because {status.why_not_exact}")
    for worker in status.workers:
        if worker.detail:
            verb = "last stopped" if worker.state in ("ready", "draining") else worker.state
            yield _plain(f"Worker {worker.id} ({verb}): {worker.detail}")
    for name, problem in sorted(status.other_models.items()):
        yield _plain(f"Model {name}: {problem or 'served; see --model'}", "red" if problem else "")


def _share(counts: Counter[str], parts: Iterable[str], whole: Iterable[str]) -> float | None:
    """Returns the counters `parts` as a share of the counters `whole`, or None if those are 0."""
    total = sum(counts[name] for name in whole)
    return sum(counts[name] for name in parts) / total if total else None


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
