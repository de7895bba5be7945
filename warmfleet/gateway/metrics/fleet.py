"""The series of workers and controller. Every gateway shows the same, so queries take the `max`."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from itertools import zip_longest

from warmfleet.cache.scales import SCALES
from warmfleet.gateway.metrics.series import Histogram, Scrape
from warmfleet.wire.reports import EVICTION_AGE_BOUNDS_S, WorkerStats
from warmfleet.wire.status import FleetStatus, IndexStats

_ByLabels = Mapping[tuple[str, ...], float]


def add_fleet(scrape: Scrape, status: FleetStatus) -> None:
    _add_processes(scrape, status)
    reporting = {str(w.id): w.stats for w in status.workers if w.stats is not None}
    _add_workers(scrape, reporting)
    # A controller that did not answer leaves zeros, which a query would take for a restart.
    if reporting or status.controller.index != IndexStats():
        _add_index(scrape, status)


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
    def add(
        kind: Callable[..., None],
        name: str,
        text: str,
        read: Callable[[WorkerStats], _ByLabels],
        *labels: str,
    ) -> None:
        values = {
            (worker, *key): value
            for worker, stats in reporting.items()
            for key, value in read(stats).items()
        }
        kind(f"worker_{name}", text, values, "worker", *labels)

    gauge, counter = scrape.gauge, scrape.counter
    add(counter, "prompt_tokens", "Prompt tokens, by cache outcome.", _prompt_tokens, "outcome")
    add(counter, "generated_tokens", "Tokens generated.", lambda s: {(): s.generated_tokens})
    add(counter, "drafted_tokens", "Guessed tokens that a step checked.", _drafts, "outcome")
    add(gauge, "blocks", "KV blocks.", _blocks, "tier", "state")
    add(gauge, "sequences", "Sequences; `waiting` is the queue's length.", _sequences, "state")
    add(gauge, "queued_tokens", "Prompt tokens still to compute.", lambda s: {(): s.queued_tokens})
    add(counter, "evictions", "Cached blocks that made room for others.", _evictions, "tier")
    add(counter, "pulls", "Attempts to copy a prefix from a peer.", lambda s: {(): s.pulls})
    add(counter, "failed_pulls", "Pulls that brought no block.", lambda s: {(): s.failed_pulls})
    add(counter, "pulled_blocks", "Blocks copied from peers.", lambda s: {(): s.pulled_blocks})
    text = "Of the pulled blocks, those that a leaving peer handed over."
    add(counter, "adopted_blocks", text, lambda s: {(): s.adopted_blocks})
    text = "Bytes in the disk tier's directory, as of the worker's last write."
    add(gauge, "disk_used_bytes", text, lambda s: {(): s.disk_used_bytes})
    add(counter, "disk_blocks", "Blocks copied from and to the disk.", _disk_blocks, "operation")
    add(counter, "disk_failures", "Reads and writes that fell short.", _disk_failures, "operation")
    add(counter, "preemptions", "Sequences set back to free blocks.", lambda s: {(): s.preemptions})
    add(
        counter,
        "computed_prompt_tokens",
        "Prompt tokens that entered the model, recomputation included.",
        lambda s: {(): s.computed_prompt_tokens},
    )
    ages: dict[tuple[str, ...], Histogram] = {
        (worker,): Histogram(EVICTION_AGE_BOUNDS_S, stats.eviction_ages, stats.eviction_age_sum_s)
        for worker, stats in reporting.items()
    }
    text = "Time since last use of the blocks evicted from the device."
    scrape.histogram("worker_eviction_age_seconds", text, ages, "worker")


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
