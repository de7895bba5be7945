"""What a worker tells the controller."""

import math
from dataclasses import dataclass, field

from warmfleet.cache.events import NO_EVENTS, CacheEvents
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.placement import Member

EVICTION_AGE_BOUNDS_S = (1.0, 4.0, 15.0, 60.0, 240.0, 900.0, 3600.0, 14400.0)
MIN_REPORT_INTERVAL_S = 0.02  # A fast GPU's steps share a report.
_WORKERS_AT_FULL_RATE = 20  # So a fleet of any size sends at most 1,000 reports a second.


def report_interval_s(num_workers: int) -> float:
    """Returns the least time between two reports of a worker.

    Until the next one, the controller adds what it has placed there to the worker's load.
    """
    return MIN_REPORT_INTERVAL_S * max(1, math.ceil(num_workers / _WORKERS_AT_FULL_RATE))


@dataclass(frozen=True, slots=True)
class WorkerStats:
    """Holds a worker's present load, and its totals since it started."""

    num_waiting: int = 0  # sequences
    num_running: int = 0
    queued_tokens: int = 0  # prompt tokens still to compute, of waiting and running sequences
    running_blocks: int = 0  # these three add up to the pool
    cached_blocks: int = 0
    free_blocks: int = 0
    host_cached_blocks: int = 0
    host_free_blocks: int = 0
    prefill_tokens_per_s: float = 0.0  # measured rates; 0 until known
    decode_tokens_per_s: float = 0.0  # over all sequences of a step
    pull_tokens_per_s: float = 0.0
    computed_prompt_tokens: int = 0  # that entered the model, recomputation included
    evictions: int = 0
    host_evictions: int = 0
    # Evictions by time since last use: one count for each of EVICTION_AGE_BOUNDS_S, then the rest.
    eviction_ages: tuple[int, ...] = (0,) * (len(EVICTION_AGE_BOUNDS_S) + 1)
    eviction_age_sum_s: float = 0.0
    preemptions: int = 0
    pulls: int = 0
    failed_pulls: int = 0
    pulled_blocks: int = 0
    prompt_tokens: CacheReport = field(default_factory=CacheReport)  # the sum of its reports
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones
    adopted_blocks: int = 0  # of the pulled ones, those that a leaving peer handed over
    disk_used_bytes: int = 0  # in the whole directory, as of this worker's last write
    disk_tokens_per_s: float = 0.0
    disk_read_blocks: int = 0
    disk_written_blocks: int = 0
    failed_disk_reads: int = 0
    failed_disk_writes: int = 0
    disk_id: int = 0  # the same for workers that share a directory; 0 for no disk
    prefetched_blocks: int = 0  # brought up from host memory or the disk before they were asked for
    prefetch_hit_blocks: int = 0  # of those, the ones that a request then reused
    prepared_tokens: int = 0  # computed ahead of a next turn; not in `computed_prompt_tokens`
    dropped_preparations: int = 0
    # Running and cached blocks, by the tenant's number. Tenants beyond the 63rd are all under 0.
    blocks_by_tenant: dict[int, int] = field(default_factory=dict)
    host_blocks_by_tenant: dict[int, int] = field(default_factory=dict)
    blocks_by_worth: tuple[int, ...] = ()  # as `BlockPool` counts them
    adapters: tuple[str, ...] = ()  # the digests of those in its LoRA slots
    idle_adapter_slots: int = 0
    adapter_loads: int = 0  # into a LoRA slot
    adapter_load_s: float = 0.0  # the time of one load; 0 until known
    encoded_images: int = 0  # by the vision tower


@dataclass(frozen=True, slots=True)
class EngineNews:
    """Holds what changed in an engine since it was last asked, as of one moment between steps."""

    stats: WorkerStats
    events: CacheEvents = NO_EVENTS
    is_snapshot: bool = False  # `events` lists every block, and replaces all that came before
    digest: int | None = None  # of all the cached blocks, after `events`
    accepted: tuple[int, ...] = ()  # keys of submissions that `stats` now counts
    settled: tuple[int, ...] = ()  # keys whose prompt is written, or that ended before it was


@dataclass(frozen=True, slots=True)
class WorkerReport:
    """Carries an engine's news to the controller. A gap in `sequence` shows a lost report."""

    member: Member
    sequence: int  # rises by one with each report of an epoch
    news: EngineNews
    draining: bool = False  # finishes its streams and lends its blocks, but takes no request
    age_s: float = 0.0  # how long `news` waited to be sent
