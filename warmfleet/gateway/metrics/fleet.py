"""Turns a fleet's status into series. Every gateway shows the same, so queries take the `max`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import product, zip_longest
from typing import get_args

from warmfleet.cache.scales import SCALES
from warmfleet.gateway.metrics.series import Histogram, Scrape
from warmfleet.wire.advice import Cause, MissCause, PromptPart
from warmfleet.wire.reports import EVICTION_AGE_BOUNDS_S, WorkerStats
from warmfleet.wire.status import FleetStatus, IndexStats
from warmfleet.wire.timeline import OTHER_TENANTS

_ByLabels = Mapping[tuple[str, ...], float]


def add_fleet(scrape: Scrape, status: FleetStatus, tenant_names: Mapping[int, str]) -> None:
    """Adds the series of the workers, the controller and cache advice."""
    _add_processes(scrape, status)
    reporting = {str(w.id): w.stats for w in status.workers if w.stats is not None}
    _add_workers(scrape, reporting)
    if scrape.shows_tenants:
        _add_tenant_blocks(scrape, list(reporting.values()), tenant_names)
    # A controller that did not answer leaves zeros, which a query would take for a restart.
    if reporting or status.controller.index != IndexStats():
        _add_index(scrape, status)
    _add_miss_causes(scrape, status.miss_causes)


def _add_processes(scrape: Scrape, status: FleetStatus) -> None:
    controller = status.controller
    info: _ByLabels = {(status.model,): 1}
    up: _ByLabels = {(str(w.id),): w.state in ("ready", "draining") for w in status.workers}
    restarts: _ByLabels = {(str(w.id),): w.restarts for w in status.workers}
    scrape.gauge("fleet_info", "The fleet's model; always 1.", info, "model")
    scrape.gauge("block_size_tokens", "Tokens in a KV block.", status.block_size)
    scrape.gauge("wanted_workers", "Workers that the fleet should have.", status.wanted_workers)
    scrape.gauge("worker_up", "Whether the worker is ready or draining.", up, "worker")
    scrape.counter("worker_restarts", "Times that the worker was replaced.", restarts, "worker")
    scrape.gauge("controller_up", "Whether the controller is ready.", controller.state == "ready")
    scrape.counter("controller_restarts", "Times that it was replaced.", controller.restarts)


def _add_workers(scrape: Scrape, reporting: Mapping[str, WorkerStats]) -> None:
    """Adds the series that have a value for each worker in `reporting`, which is by worker id."""

    def add_field(kind: Callable[..., None], field: str, text: str) -> None:
        """Adds the series that is named after a field of `WorkerStats`."""
        values = {(worker,): getattr(stats, field) for worker, stats in reporting.items()}
        kind(f"worker_{field}", text, values, "worker")

    def add(
        kind: Callable[..., None],
        name: str,
        text: str,
        read: Callable[[WorkerStats], _ByLabels],
        *labels: str,
    ) -> None:
        """Adds a series with further `labels`, by which `read` splits a worker's value."""
        values = {
            (worker, *key): value
            for worker, stats in reporting.items()
            for key, value in read(stats).items()
        }
        kind(f"worker_{name}", text, values, "worker", *labels)

    gauge = scrape.gauge
    counter = scrape.counter
    add(counter, "prompt_tokens", "Prompt tokens, by cache outcome.", _prompt_tokens, "outcome")
    add_field(counter, "generated_tokens", "Tokens generated.")
    add(counter, "drafted_tokens", "Guessed tokens that a step checked.", _drafts, "outcome")
    add(gauge, "blocks", "KV blocks.", _blocks, "tier", "state")
    add(gauge, "sequences", "Sequences; `waiting` is the queue's length.", _sequences, "state")
    add_field(gauge, "queued_tokens", "Prompt tokens still to compute.")
    add(counter, "evictions", "Cached blocks that made room for others.", _evictions, "tier")
    add_field(counter, "pulls", "Attempts to copy a prefix from a peer.")
    add_field(counter, "failed_pulls", "Pulls that brought no block.")
    add_field(counter, "pulled_blocks", "Blocks copied from peers.")
    text = "Of the pulled blocks, those that a leaving peer handed over."
    add_field(counter, "adopted_blocks", text)
    text = "Bytes in the disk tier's directory, as of the worker's last write."
    add_field(gauge, "disk_used_bytes", text)
    add(counter, "disk_blocks", "Blocks copied from and to the disk.", _disk_blocks, "operation")
    add(counter, "disk_failures", "Reads and writes that fell short.", _disk_failures, "operation")
    add_field(counter, "preemptions", "Sequences set back to free blocks.")
    text = "Prompt tokens that entered the model, recomputation included."
    add_field(counter, "computed_prompt_tokens", text)
    text = "Blocks brought up from host memory or the disk before a request asked for them."
    add_field(counter, "prefetched_blocks", text)
    add_field(counter, "prefetch_hit_blocks", "Of the prefetched blocks, those that were reused.")
    add_field(counter, "encoded_images", "Images that the vision tower ran on.")
    add_field(counter, "prepared_tokens", "Tokens computed in idle time, for next turns.")
    add_field(counter, "dropped_preparations", "Next turns that load kept from being prepared.")
    ages: dict[tuple[str, ...], Histogram] = {
        (worker,): Histogram(EVICTION_AGE_BOUNDS_S, stats.eviction_ages, stats.eviction_age_sum_s)
        for worker, stats in reporting.items()
    }
    text = "Time since last use of the blocks evicted from the device."
    scrape.histogram("worker_eviction_age_seconds", text, ages, "worker")


def _add_tenant_blocks(
    scrape: Scrape, reporting: Sequence[WorkerStats], names: Mapping[int, str]
) -> None:
    """Adds the blocks of the tenants in `names`. Workers know a tenant only by its number."""
    blocks: dict[tuple[str, ...], float] = {}
    for number, name in names.items():
        if name != OTHER_TENANTS:
            blocks[name, "device"] = sum(each.blocks_by_tenant.get(number, 0) for each in reporting)
            blocks[name, "host"] = sum(
                each.host_blocks_by_tenant.get(number, 0) for each in reporting
            )
    text = "Running and cached KV blocks, on all workers."
    scrape.gauge("tenant_blocks", text, blocks, "tenant", "tier")


def _prompt_tokens(stats: WorkerStats) -> _ByLabels:
    return {(outcome,): count for outcome, count in asdict(stats.prompt_tokens).items()}


def _drafts(stats: WorkerStats) -> _ByLabels:
    accepted = stats.accepted_tokens
    return {("accepted",): accepted, ("rejected",): stats.drafted_tokens - accepted}


def _blocks(stats: WorkerStats) -> _ByLabels:
    return {
        ("device", "running"): stats.running_blocks,
        ("device", "cached"): stats.cached_blocks,
        ("device", "free"): stats.free_blocks,
        ("host", "cached"): stats.host_cached_blocks,
        ("host", "free"): stats.host_free_blocks,
    }


def _sequences(stats: WorkerStats) -> _ByLabels:
    return {("waiting",): stats.num_waiting, ("running",): stats.num_running}


def _disk_blocks(stats: WorkerStats) -> _ByLabels:
    return {("read",): stats.disk_read_blocks, ("write",): stats.disk_written_blocks}


def _disk_failures(stats: WorkerStats) -> _ByLabels:
    return {("read",): stats.failed_disk_reads, ("write",): stats.failed_disk_writes}


def _evictions(stats: WorkerStats) -> _ByLabels:
    return {("device",): stats.evictions, ("host",): stats.host_evictions}


def _add_index(scrape: Scrape, status: FleetStatus) -> None:
    index = status.controller.index
    repairs: _ByLabels = {("gap",): index.gap_repairs, ("drift",): index.drift_repairs}
    scrape.gauge("index_entries", "Entries in the controller's index of blocks.", index.entries)
    scrape.gauge("index_lag_seconds", "Age of the workers' news when it is applied.", index.lag_s)
    scrape.counter("index_events", "Stores and removals applied to the index.", index.events)
    scrape.counter("index_repairs", "Snapshots asked of workers.", repairs, "cause")
    curve = zip_longest(SCALES, index.curve_hit_tokens, fillvalue=0)
    hits: _ByLabels = {(f"{scale:g}",): count for scale, count in curve}
    text = "Of the curve's prompt tokens, the hits in an LRU cache of `scale` times the fleet's."
    scrape.counter("capacity_hit_tokens", text, hits, "scale")
    text = "Prompt tokens that the capacity curve has seen."
    scrape.counter("capacity_prompt_tokens", text, index.curve_prompt_tokens)


def _add_miss_causes(scrape: Scrape, causes: Sequence[MissCause]) -> None:
    """Adds the series of cache advice. Each starts at 0, so that its first rise shows as one."""
    all_labels = tuple(product(get_args(Cause), get_args(PromptPart)))
    lost_tokens: dict[tuple[str, ...], float] = dict.fromkeys(all_labels, 0)
    requests: dict[tuple[str, ...], float] = dict.fromkeys(all_labels, 0)
    for miss in causes:
        lost_tokens[miss.cause, miss.part] = miss.lost_tokens
        requests[miss.cause, miss.part] = miss.requests
    text = "Known prompt tokens that a change kept from reuse."
    scrape.counter("advice_lost_tokens", text, lost_tokens, "cause", "part")
    text = "Prompts that lost reuse to a change."
    scrape.counter("advice_requests", text, requests, "cause", "part")
