"""The series of one gateway's own requests. Queries add them up over a fleet's gateways.

All of its counts are cells of one row of numbers, so that processes can add theirs up.
"""

import contextlib
import itertools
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

CACHE_OUTCOMES = tuple(field.name for field in fields(CacheReport))

Cells: TypeAlias = "list[float] | memoryview[float]"

_free_cells = itertools.count()


def _cells_for(keys: Sequence[str]) -> dict[str, int]:
    return {key: next(_free_cells) for key in keys}


class _Durations:
    """The cells of a histogram: one for each bound, one for the rest, and the total."""

    def __init__(self, low_s: float, high_s: float) -> None:
        steps = (float(f"{s}e{power}") for power in range(-5, 4) for s in (1, 1.5, 2.5, 4, 6))
        self.bounds = tuple(step for step in steps if low_s <= step <= high_s)
        self.first, *_, self.total = itertools.islice(_free_cells, len(self.bounds) + 2)

    def observe(self, cells: Cells, seconds: float) -> None:
        cells[self.first + bisect_left(self.bounds, seconds)] += 1.0
        cells[self.total] += seconds

    def read(self, cells: Cells) -> Histogram:
        counts = [int(count) for count in cells[self.first : self.total]]
        return Histogram(self.bounds, counts, cells[self.total])


_PROMPT_TOKENS = _cells_for(CACHE_OUTCOMES)
_REQUESTS = _cells_for(get_args(Outcome))
_REFUSALS = _cells_for(get_args(Refusal))
_GENERATED_TOKENS, _FAILOVERS, _SAVED_S = itertools.islice(_free_cells, 3)
_FIRST_TOKEN = _Durations(0.001, 600)
_BETWEEN_TOKENS = _Durations(0.001, 60)
_QUEUED = _Durations(0.001, 600)
_DURATION = _Durations(0.01, 4000)
_PLACEMENT = _Durations(0.0001, 2.5)
NUM_CELLS = next(_free_cells)


class RequestMetrics:
    """An `Observer` that counts in one of `rows`, and shows the sums of all. For one event loop."""

    def __init__(self, rows: Sequence[Cells] = (), own_row: int = 0) -> None:
        self._rows = rows or [[0.0] * NUM_CELLS]
        self._cells = self._rows[own_row]

    def on_refused(self, reason: Refusal) -> None:
        self._cells[_REFUSALS[reason]] += 1.0

    def on_placed(self, seconds: float) -> None:
        _PLACEMENT.observe(self._cells, seconds)

    def on_failover(self) -> None:
        self._cells[_FAILOVERS] += 1.0

    def on_started(self, start: Start, hashes: Hashes, num_prompt_tokens: int) -> None:
        for outcome, cell in _PROMPT_TOKENS.items():
            self._cells[cell] += getattr(start.report, outcome)
        _QUEUED.observe(self._cells, start.queued_s)
        self._cells[_SAVED_S] += start.saved_s

    def on_first_token(self, ttft_s: float) -> None:
        _FIRST_TOKEN.observe(self._cells, ttft_s)

    def on_token(self, gap_s: float | None) -> None:
        cells, gaps = self._cells, _BETWEEN_TOKENS
        cells[_GENERATED_TOKENS] += 1.0
        if gap_s is not None:  # `observe`, less a call for each token
            cells[gaps.first + bisect_left(gaps.bounds, gap_s)] += 1.0
            cells[gaps.total] += gap_s

    def on_finished(self, record: RequestRecord) -> None:
        self._cells[_REQUESTS[record.outcome]] += 1.0
        if record.outcome == "completed":
            _DURATION.observe(self._cells, record.duration_s)

    def add_to(self, scrape: Scrape) -> None:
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


# The counts of gateway processes that share a port, in memory that they all map.
#
# Each writes its own row, and a replacement goes on in the row of the dead one. So any of them can
# give the sums at once, and no sum ever falls, which Prometheus would take for a restart of all.

_ROW_BYTES = -(-NUM_CELLS * 8 // mmap.PAGESIZE) * mmap.PAGESIZE  # so that none shares a cache line


@dataclass(frozen=True, slots=True)
class SharedCounts:
    """Says where the memory is. It has no file, so not even SIGKILL leaves one behind."""

    path: str
    name: str

    def open_rows(self) -> list[Cells]:
        # Among other process ids than its maker's, the path could be any file.
        with contextlib.suppress(OSError):
            if self.name in os.readlink(self.path):
                with open(self.path, "r+b") as file:
                    memory = memoryview(mmap.mmap(file.fileno(), 0))
                starts = range(0, len(memory), _ROW_BYTES)
                return [memory[start:].cast("d")[:NUM_CELLS] for start in starts]
        raise StartupError(
            "--gateways needs `serve` to run as the user of its Ray node, and in its container."
        )


@contextlib.contextmanager
def share_counts(num_rows: int) -> Iterator[SharedCounts]:
    name = f"warmfleet-{secrets.token_hex(8)}"
    with open(os.memfd_create(name), "r+b") as file:
        file.truncate(num_rows * _ROW_BYTES)
        yield SharedCounts(f"/proc/{os.getpid()}/fd/{file.fileno()}", name)
