"""`warmfleet status`."""

import contextlib
import dataclasses
import json
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from warmfleet.cache.scales import SCALES
from warmfleet.cli.connection import AdminOptions
from warmfleet.cli.miss_causes import cause_lines
from warmfleet.cli.options import with_options
from warmfleet.core.errors import DeadlineExceededError, UnavailableError
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.reports import WorkerStats
from warmfleet.wire.status import FleetStatus, IndexStats, WorkerStatus

# What a fleet has done: since its processes started, or between a series of looks at it.

OUTCOMES = tuple(asdict(CacheReport()))
HITS = tuple(outcome for outcome in OUTCOMES if outcome.startswith("hit_"))


@dataclass(slots=True)
class Counts:
    workers: dict[int, Counter[str]] = field(default_factory=dict)  # by slot
    controller: Counter[str] = field(default_factory=Counter)
    duration_s: float = 0.0

    @classmethod
    def since_start(cls, status: FleetStatus) -> "Counts":
        return cls(
            {w.id: _of_worker(w.stats) for w in status.workers if w.stats is not None},
            _of_controller(status.controller.index),
        )

    def total(self) -> Counter[str]:
        return sum(self.workers.values(), self.controller)


class Window:
    """The counts of the last `length_s` seconds. A restart loses none from before it."""

    def __init__(self, length_s: float) -> None:
        self._length_s = length_s
        self._steps: deque[Counts] = deque()
        self._looked_s: float | None = None
        # By slot, or None for the controller: which process it was, and its totals then.
        self._last: dict[int | None, tuple[int, Counter[str]]] = {}

    def add(self, status: FleetStatus, now_s: float) -> Counts:
        totals = Counts.since_start(status)
        step = Counts(duration_s=0.0 if self._looked_s is None else now_s - self._looked_s)
        self._looked_s = now_s
        for worker in status.workers:
            if worker.stats is not None:
                step.workers[worker.id] = self._rise(
                    worker.id, worker.epoch, totals.workers[worker.id]
                )
        if totals.workers:  # Otherwise the controller may not have answered.
            step.controller = self._rise(None, status.controller.restarts, totals.controller)
        self._steps.append(step)
        while sum(s.duration_s for s in self._steps) - self._steps[0].duration_s >= self._length_s:
            self._steps.popleft()
        return self._sum()

    def _rise(self, slot: int | None, process: int, totals: Counter[str]) -> Counter[str]:
        last_process, last_totals = self._last.get(slot, (process, totals))
        self._last[slot] = process, totals
        return totals - last_totals if process == last_process else totals

    def _sum(self) -> Counts:
        counts = Counts()
        for step in self._steps:
            for slot, rise in step.workers.items():
                counts.workers.setdefault(slot, Counter()).update(rise)
            counts.controller.update(step.controller)
            counts.duration_s += step.duration_s
        return counts


def _of_worker(stats: WorkerStats) -> Counter[str]:
    names = ("generated_tokens", "evictions", "pulls", "preemptions")
    return Counter(asdict(stats.prompt_tokens) | {name: getattr(stats, name) for name in names})


def _of_controller(index: IndexStats) -> Counter[str]:
    hits = {f"curve_{position}": n for position, n in enumerate(index.curve_hit_tokens)}
    return Counter(hits | {"curve_prompt_tokens": index.curve_prompt_tokens})


# Draws a fleet's status for a terminal: the hit rate first, then its causes, then each worker.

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


def show(status: FleetStatus) -> None:
    Console().print(draw(status))


def watch(looks: Iterable[FleetStatus | str]) -> None:
    """Draws each status, or each message, over the last. In a file they follow each other."""
    window, console = Window(_WINDOW_S), Console()
    frames = (
        _plain(look, "red")
        if isinstance(look, str)
        else draw(look, window.add(look, time.monotonic()))
        for look in looks
    )
    if not console.is_terminal:
        for frame in frames:
            console.print(frame)
            console.print()
        return
    with Live(console=console, auto_refresh=False) as live:
        for frame in frames:
            live.update(frame, refresh=True)


def draw(status: FleetStatus, recent: Counts | None = None) -> Group:
    """With `recent`, rates are shown too, and bars and workers tell of that period."""
    periods = {"since start": Counts.since_start(status)}
    if recent is not None:
        periods = {f"last {recent.duration_s:.0f} s": recent, **periods}
    parts = [
        _heading(status),
        _cache({name: counts.total() for name, counts in periods.items()}),
        *_causes(status),
        _load(status, recent),
        _workers(status, next(iter(periods.values()))),
        *_notes(status),
    ]
    return Group(*parts)


def _plain(text: str, style: str = "") -> Text:
    """Names and causes come from elsewhere: no markup in them counts, and no escape sequence."""
    return Text("".join(c if c.isprintable() else " " for c in text), style)


def _heading(status: FleetStatus) -> Text:
    ready = sum(worker.state == "ready" for worker in status.workers)
    workers = f"{ready} of {status.wanted_workers} workers ready"
    return _plain(f"Fleet {status.name}: {status.model}, {workers}", "bold")


def _cache(periods: dict[str, Counter[str]]) -> Table:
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
    if causes := status.miss_causes[:_MAX_CAUSES]:
        yield Text("\nReuse lost to changes in prompts, since start", "bold")
        heading, *rows = cause_lines(causes, [cause.costliest.message for cause in causes])
        yield Text(heading, "dim")
        yield from map(_plain, rows)


def _load(status: FleetStatus, recent: Counts | None) -> Text:
    controller, index = status.controller, status.controller.index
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
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in _WORKER_COLUMNS:
        table.add_column(name, justify="left" if name == "state" else "right")
    for worker in status.workers:
        state = _plain(worker.state, "green" if worker.state == "ready" else "red")
        cells = _worker_cells(worker, counts.workers.get(worker.id, Counter()))
        table.add_row(str(worker.id), state, *cells, str(worker.restarts))
    return table


def _worker_cells(worker: WorkerStatus, counts: Counter[str]) -> list[str]:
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
    yield Text("blocks: running/cached/free", "dim")
    for worker in status.workers:
        if worker.detail:
            verb = "last stopped" if worker.state in ("ready", "draining") else worker.state
            yield _plain(f"Worker {worker.id} ({verb}): {worker.detail}")


def _share(counts: Counter[str], parts: Iterable[str], whole: Iterable[str]) -> float | None:
    total = sum(counts[name] for name in whole)
    return sum(counts[name] for name in parts) / total if total else None


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


# `warmfleet status`.

_TIMEOUT_S = 20.0
_INTERVAL_S = 1.0


@with_options(AdminOptions)
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Look every second until Ctrl-C, and show rates.")
    ] = False,
    *,
    options: AdminOptions,
) -> None:
    """Show a running fleet: its hit rate, why it misses, and each worker."""
    with options.connect(_TIMEOUT_S) as client:
        if as_json and not watch:
            print(json.dumps(dataclasses.asdict(client.status()), indent=2))
            return

        if not watch:
            show(client.status())
            return
        with contextlib.suppress(KeyboardInterrupt):
            (_print_lines if as_json else watch)(_looks(client.status))


def _looks(read: Callable[[], FleetStatus]) -> Iterator[FleetStatus | str]:
    """A status, or why there is none. Only the first must succeed: a gateway may come back."""
    yield read()
    while True:
        time.sleep(_INTERVAL_S)
        try:
            yield read()
        except (UnavailableError, DeadlineExceededError) as error:
            yield f"{error} Trying again."


def _print_lines(looks: Iterator[FleetStatus | str]) -> None:
    for look in looks:
        if isinstance(look, str):
            print(look, file=sys.stderr)
        else:
            print(json.dumps(dataclasses.asdict(look)), flush=True)
