"""Counts a gateway's own requests. Queries add these series up over a fleet's gateways.

All counts of a process are cells in one row of numbers. Processes that share a port keep their rows
in memory that they all map. Each writes only its own row, and a replacement goes on in the row of
the dead one. So any of them can give the sums at once, and no sum ever falls, which Prometheus
would take for a restart of all.
"""

import contextlib
import itertools
import math
import mmap
import os
import secrets
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TypeAlias, get_args

from warmfleet.core.arrays import Hashes
from warmfleet.core.errors import StartupError
from warmfleet.frontend.observer import Outcome, Refusal, RequestRecord
from warmfleet.gateway.metrics.series import Histogram, Scrape
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Start

_CACHE_OUTCOMES = tuple(field.name for field in fields(CacheReport))

Cells: TypeAlias = "list[float] | memoryview[float]"

_free_cells = itertools.count()  # hands out the indices of a row, as this module is imported


def _cells_for(keys: Sequence[str]) -> dict[str, int]:
    """Allocates a cell for each key."""
    return {key: next(_free_cells) for key in keys}


class _Durations:
    """Allocates the cells of a histogram: one for each bound, one for the rest, and the total."""

    def __init__(self, low_s: float, high_s: float) -> None:
        steps = (float(f"{s}e{power}") for power in range(-5, 4) for s in (1, 1.5, 2.5, 4, 6))
        self.bounds = tuple(step for step in steps if low_s <= step <= high_s)
        cells = list(itertools.islice(_free_cells, len(self.bounds) + 2))
        self.first = cells[0]
        self.total = cells[-1]

    def observe(self, cells: Cells, seconds: float) -> None:
        """Counts one duration in the row `cells`."""
        cells[self.first + bisect_left(self.bounds, seconds)] += 1.0
        cells[self.total] += seconds

    def read(self, cells: Cells) -> Histogram:
        """Returns the histogram that the row `cells` holds."""
        counts = [int(count) for count in cells[self.first : self.total]]
        return Histogram(self.bounds, counts, cells[self.total])


_PROMPT_TOKENS = _cells_for(_CACHE_OUTCOMES)
_REQUESTS = _cells_for(get_args(Outcome))
_REFUSALS = _cells_for(get_args(Refusal))
_GENERATED_TOKENS = next(_free_cells)
_FAILOVERS = next(_free_cells)
_SAVED_S = next(_free_cells)
_FIRST_TOKEN = _Durations(0.001, 600)
_BETWEEN_TOKENS = _Durations(0.001, 60)
_QUEUED = _Durations(0.001, 600)
_DURATION = _Durations(0.01, 4000)
_PLACEMENT = _Durations(0.0001, 2.5)
_NUM_CELLS = next(_free_cells)

# A shared row is whole pages of 8-byte cells, so that no two rows share a cache line.
_ROW_BYTES = math.ceil(_NUM_CELLS * 8 / mmap.PAGESIZE) * mmap.PAGESIZE


class RequestMetrics:
    """Counts in one of `rows`, and shows the sums of all. It is an `Observer`, for one loop."""

    def __init__(self, rows: Sequence[Cells] = (), own_row: int = 0) -> None:
        self._rows = rows or [[0.0] * _NUM_CELLS]
        self._cells = self._rows[own_row]

    def on_refused(self, reason: Refusal) -> None:
        """Counts a request that was turned away."""
        self._cells[_REFUSALS[reason]] += 1.0

    def on_placed(self, seconds: float) -> None:
        """Records how long the controller took to choose a worker."""
        _PLACEMENT.observe(self._cells, seconds)

    def on_failover(self) -> None:
        """Counts a request that moved to another worker."""
        self._cells[_FAILOVERS] += 1.0

    def on_started(self, start: Start, hashes: Hashes, num_prompt_tokens: int) -> None:
        """Records a prompt's hits and misses, and its time in the worker's queue."""
        for outcome, cell in _PROMPT_TOKENS.items():
            self._cells[cell] += getattr(start.report, outcome)
        _QUEUED.observe(self._cells, start.queued_s)
        self._cells[_SAVED_S] += start.saved_s

    def on_first_token(self, ttft_s: float) -> None:
        """Records a request's time to its first token."""
        _FIRST_TOKEN.observe(self._cells, ttft_s)

    def on_token(self, gap_s: float | None) -> None:
        """Counts a token, and records the time since the one before."""
        cells = self._cells
        gaps = _BETWEEN_TOKENS
        cells[_GENERATED_TOKENS] += 1.0
        if gap_s is not None:
            # This is `gaps.observe`, written out to spare every token a call.
            cells[gaps.first + bisect_left(gaps.bounds, gap_s)] += 1.0
            cells[gaps.total] += gap_s

    def on_finished(self, record: RequestRecord) -> None:
        """Counts a request by its outcome, and records the duration of a completed one."""
        self._cells[_REQUESTS[record.outcome]] += 1.0
        if record.outcome == "completed":
            _DURATION.observe(self._cells, record.duration_s)

    def add_to(self, scrape: Scrape) -> None:
        """Adds every series to `scrape`, summed over all rows."""
        sums: list[float] = [sum(column) for column in zip(*self._rows, strict=True)]
        for name, label, cells, text in (
            ("prompt_tokens", "outcome", _PROMPT_TOKENS, "Prompt tokens, by cache outcome."),
            ("requests", "outcome", _REQUESTS, "Admitted requests, by how they ended."),
            ("refusals", "reason", _REFUSALS, "Requests that were turned away."),
        ):
            scrape.counter(name, text, {(key,): sums[cell] for key, cell in cells.items()}, label)
        for name, cell, text in (
            ("generated_tokens", _GENERATED_TOKENS, "Tokens generated, of all choices."),
            ("failovers", _FAILOVERS, "Times that a request moved to another worker."),
            ("prefill_saved_seconds", _SAVED_S, "Estimated prefill time that reuse saved."),
        ):
            scrape.counter(name, text, sums[cell])
        for name, durations, text in (
            ("time_to_first_token", _FIRST_TOKEN, "From arrival to the first token."),
            ("inter_token_latency", _BETWEEN_TOKENS, "Between two tokens of a choice."),
            ("request_queue_time", _QUEUED, "Time in a worker's queue."),
            ("e2e_request_latency", _DURATION, "From arrival to a completed request's end."),
            ("placement", _PLACEMENT, "From asking the controller to hearing its choice."),
        ):
            scrape.histogram(f"{name}_seconds", text, durations.read(sums))


@dataclass(frozen=True, slots=True)
class SharedCounts:
    """Locates the shared rows. They have no file, so not even SIGKILL leaves one behind."""

    path: str
    name: str

    def open_rows(self) -> list[Cells]:
        """Maps the memory into this process, and returns the row of every process."""
        # In another namespace of process ids, the path could be any file. So check its name.
        with contextlib.suppress(OSError):
            if self.name in os.readlink(self.path):
                with open(self.path, "r+b") as file:
                    memory = memoryview(mmap.mmap(file.fileno(), 0))
                starts = range(0, len(memory), _ROW_BYTES)
                return [memory[start:].cast("d")[:_NUM_CELLS] for start in starts]
        raise StartupError(
            "--gateways needs `serve` to run as the user of its Ray node, and in its container."
        )


@contextlib.contextmanager
def share_counts(num_rows: int) -> Iterator[SharedCounts]:
    """Makes memory for `num_rows` rows, which other processes can open during the block."""
    name = f"warmfleet-{secrets.token_hex(8)}"
    with open(os.memfd_create(name), "r+b") as file:
        file.truncate(num_rows * _ROW_BYTES)
        yield SharedCounts(f"/proc/{os.getpid()}/fd/{file.fileno()}", name)
