"""Counts a gateway's own requests to one fleet. Queries add these series up over gateways.

Each count is a cell in a list of numbers: one list for the fleet, and one for each of its tenants.
`counters.py` keeps the lists, so that processes which share a port can show their sums.
"""

import itertools
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import get_args

from warmfleet.core.arrays import Hashes
from warmfleet.core.tenants import OPEN_ADMIN_TENANT, tenant_label
from warmfleet.frontend.observer import Outcome, Refusal, RequestRecord
from warmfleet.gateway.metrics.counters import Cells, CounterKey, Counters
from warmfleet.gateway.metrics.series import Histogram, Scrape
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Start

_CACHE_OUTCOMES = tuple(field.name for field in fields(CacheReport))
_MAX_KNOWN_TENANTS = 4096

_free_cells = itertools.count()  # hands out the indices of a list, as this module is imported


def _cells_for(keys: Sequence[str]) -> dict[str, int]:
    """Allocates a cell for each key."""
    return {key: next(_free_cells) for key in keys}


class _Durations:
    """Allocates the cells of a histogram: one for each bound, one for the rest, and the total."""

    def __init__(
        self, low_s: float, high_s: float, digits: Sequence[float] = (1, 1.5, 2.5, 4, 6)
    ) -> None:
        steps = (float(f"{digit}e{power}") for power in range(-5, 4) for digit in digits)
        self.bounds = tuple(step for step in steps if low_s <= step <= high_s)
        cells = list(itertools.islice(_free_cells, len(self.bounds) + 2))
        self.first = cells[0]
        self.total = cells[-1]

    def observe(self, cells: Cells, seconds: float) -> None:
        """Counts one duration in `cells`."""
        cells[self.first + bisect_left(self.bounds, seconds)] += 1.0
        cells[self.total] += seconds

    def read(self, cells: Sequence[float]) -> Histogram:
        """Returns the histogram that `cells` hold."""
        counts = [int(count) for count in cells[self.first : self.total]]
        return Histogram(self.bounds, counts, cells[self.total])


# A fleet and a tenant both have these.
_PROMPT_TOKENS = _cells_for(_CACHE_OUTCOMES)
_REQUESTS = _cells_for(get_args(Outcome))
_REFUSALS = _cells_for(get_args(Refusal))
_GENERATED_TOKENS = next(_free_cells)
# Each bucket is a series for each tenant, so these are fewer than the fleet's.
_TENANT_FIRST_TOKEN = _Durations(0.01, 100, digits=(1, 2.5, 5))
_FAILOVERS = next(_free_cells)
_SAVED_S = next(_free_cells)
_FIRST_TOKEN = _Durations(0.001, 600)
_BETWEEN_TOKENS = _Durations(0.001, 60)
_QUEUED = _Durations(0.001, 600)
_DURATION = _Durations(0.01, 4000)
_PLACEMENT = _Durations(0.0001, 2.5)

_LABELLED_COUNTERS: tuple[tuple[str, str, Mapping[str, int], str], ...] = (
    ("prompt_tokens", "outcome", _PROMPT_TOKENS, "Prompt tokens, by cache outcome."),
    ("requests", "outcome", _REQUESTS, "Admitted requests, by how they ended."),
    ("refusals", "reason", _REFUSALS, "Requests that were turned away."),
)
_GENERATED_TEXT = "Tokens generated, of all choices."
_FIRST_TOKEN_TEXT = "From arrival to the first token."


class RequestMetrics:
    """Counts in this process's `counters`, and shows the sums of all. It is an `Observer`."""

    def __init__(self, fleet_name: str, counters: Counters | None = None) -> None:
        self._fleet_name = fleet_name
        self._counters = counters or Counters.private()
        self._cells = self._counters.of_fleet(fleet_name)
        self._tenant_cells: dict[str, Cells] = {}
        assert len(self._cells) > _PLACEMENT.total

    def on_refused(self, reason: Refusal, tenant: str | None = None) -> None:
        """Counts a request that was turned away."""
        self._cells[_REFUSALS[reason]] += 1.0
        if tenant is not None:
            self._cells_of(tenant)[_REFUSALS[reason]] += 1.0

    def on_placed(self, seconds: float) -> None:
        """Records how long the controller took to choose a worker."""
        _PLACEMENT.observe(self._cells, seconds)

    def on_failover(self) -> None:
        """Counts a request that moved to another worker."""
        self._cells[_FAILOVERS] += 1.0

    def on_started(self, start: Start, hashes: Hashes, num_prompt_tokens: int) -> None:
        """Records a prompt's hits and misses, and its time in the worker's queue."""
        _count_prompt(self._cells, start.report)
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
        """Counts a request by its outcome, and adds all of it to its tenant's series."""
        self._cells[_REQUESTS[record.outcome]] += 1.0
        if record.outcome == "completed":
            _DURATION.observe(self._cells, record.duration_s)

        cells = self._cells_of(record.tenant)
        cells[_REQUESTS[record.outcome]] += 1.0
        cells[_GENERATED_TOKENS] += record.num_generated_tokens
        if record.report is not None:
            _count_prompt(cells, record.report)
        ttft_s = record.marks.ttft_s
        if ttft_s is not None:
            _TENANT_FIRST_TOKEN.observe(cells, ttft_s)

    def add_to(self, scrape: Scrape) -> dict[int, str]:
        """Adds every series to `scrape`. Returns the names of the tenants, by their numbers."""
        by_key = self._counters.sums(self._fleet_name)
        _add_totals(scrape, by_key.pop(CounterKey.of(self._fleet_name)))
        if scrape.shows_tenants:
            _add_tenants(scrape, {key.label: sums for key, sums in by_key.items()})
        return {key.tenant: key.label for key in by_key}

    def _cells_of(self, tenant: str) -> Cells:
        cells = self._tenant_cells.get(tenant)
        if cells is None:
            if len(self._tenant_cells) >= _MAX_KNOWN_TENANTS:
                self._tenant_cells.clear()
            # To Prometheus an empty label is no label, so callers with no key need a name.
            label = tenant_label(tenant) or OPEN_ADMIN_TENANT
            cells = self._counters.of_tenant(self._fleet_name, tenant, label)
            self._tenant_cells[tenant] = cells
        return cells


def _count_prompt(cells: Cells, report: CacheReport) -> None:
    for outcome, cell in _PROMPT_TOKENS.items():
        count = getattr(report, outcome)
        if count:
            cells[cell] += count


def _add_totals(scrape: Scrape, sums: Sequence[float]) -> None:
    for name, label, cells, text in _LABELLED_COUNTERS:
        scrape.counter(name, text, {(key,): sums[cell] for key, cell in cells.items()}, label)
    for name, cell, text in (
        ("generated_tokens", _GENERATED_TOKENS, _GENERATED_TEXT),
        ("failovers", _FAILOVERS, "Times that a request moved to another worker."),
        ("prefill_saved_seconds", _SAVED_S, "Estimated prefill time that reuse saved."),
    ):
        scrape.counter(name, text, sums[cell])
    for name, durations, text in (
        ("time_to_first_token", _FIRST_TOKEN, _FIRST_TOKEN_TEXT),
        ("inter_token_latency", _BETWEEN_TOKENS, "Between two tokens of a choice."),
        ("request_queue_time", _QUEUED, "Time in a worker's queue."),
        ("e2e_request_latency", _DURATION, "From arrival to a completed request's end."),
        ("placement", _PLACEMENT, "From asking the controller to hearing its choice."),
    ):
        scrape.histogram(f"{name}_seconds", text, durations.read(sums))


def _add_tenants(scrape: Scrape, by_tenant: Mapping[str, Sequence[float]]) -> None:
    for name, label, cells, text in _LABELLED_COUNTERS:
        values: dict[tuple[str, ...], float] = {
            (tenant, key): sums[cell]
            for tenant, sums in by_tenant.items()
            for key, cell in cells.items()
        }
        scrape.counter(f"tenant_{name}", text, values, "tenant", label)
    values = {(tenant,): sums[_GENERATED_TOKENS] for tenant, sums in by_tenant.items()}
    scrape.counter("tenant_generated_tokens", _GENERATED_TEXT, values, "tenant")
    times: dict[tuple[str, ...], Histogram] = {
        (tenant,): _TENANT_FIRST_TOKEN.read(sums) for tenant, sums in by_tenant.items()
    }
    scrape.histogram("tenant_time_to_first_token_seconds", _FIRST_TOKEN_TEXT, times, "tenant")
