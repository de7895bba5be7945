"""Gathers what the console shows of one model. A part that does not answer leaves only a gap."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeVar

from warmfleet.controller.store.timeline_history import sum_traffic
from warmfleet.core.errors import DeadlineExceededError, UnavailableError
from warmfleet.core.ownership import number_of
from warmfleet.core.tenants import TenantOptions
from warmfleet.gateway.catalog import Catalog, ServedFleet
from warmfleet.gateway.console.findings import (
    CurvePoint,
    Fix,
    Health,
    capacity_curve,
    judge_health,
    rank_fixes,
)
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.status import FleetStatus, Pin, WorkerStatus
from warmfleet.wire.timeline import Activity, TenantTraffic, Traffic

READ_TIMEOUT_S = 4.0  # for the store and for the pins

_MAX_PINS = 100
_MAX_TENANTS = 200
_LIMITS = ("weight", "cache_share", "requests_per_minute", "tokens_per_minute")
_HEALTH_WINDOW_S = 60  # or one step of the chart, if that is longer

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class ModelChoice:
    """Is one entry in the page's list of models."""

    name: str
    is_up: bool


@dataclass(frozen=True, slots=True)
class WorkerLoad:
    """Holds the part of a worker's `WorkerStats` that the page shows."""

    num_running: int
    num_waiting: int
    running_blocks: int
    cached_blocks: int
    free_blocks: int
    host_cached_blocks: int
    evictions: int
    preemptions: int
    prompt_tokens: CacheReport


@dataclass(frozen=True, slots=True)
class WorkerRow:
    """Describes one worker."""

    id: int
    state: str
    detail: str
    node: str
    restarts: int
    load: WorkerLoad | None  # None unless it is reporting


@dataclass(frozen=True, slots=True)
class TenantRow:
    """Describes a tenant that has sent requests, or that the config file names."""

    tenant: str
    traffic: Traffic
    median_ttft_s: float | None
    cache_held: float | None  # its share of all device blocks
    limits: Mapping[str, float | None]


@dataclass(slots=True)
class Overview:
    """Holds all that the page shows of one model, but for its requests."""

    models: Sequence[ModelChoice]
    model: str
    is_up: bool
    health: Health
    wanted_workers: int = 0
    workers: Sequence[WorkerRow] = ()
    curve: Sequence[CurvePoint] = ()
    activity: Activity | None = None
    total: Traffic | None = None  # of the activity's periods
    fixes: Sequence[Fix] = ()
    tenants: Sequence[TenantRow] = ()
    pins: Sequence[Pin] = ()  # the largest
    num_pins: int = 0
    unavailable: dict[str, str] = field(default_factory=dict)  # why "activity" or "pins" is missing


async def read_overview(
    catalog: Catalog, tenants: Mapping[str, TenantOptions], model: str, window_s: int
) -> Overview:
    """Reads the model of that name, or if there is none (any more), the first that is up."""
    fleets = {fleet.name: fleet for fleet in catalog.fleets}
    models = [ModelChoice(name, name in fleets) for name in catalog.listed]
    if model not in catalog.listed:
        model = next(iter(fleets or catalog.listed))
    if model not in fleets:
        health = Health("down", [catalog.problems.get(model, "It is starting.")])
        return Overview(models, model, is_up=False, health=health)
    return await _read_fleet(fleets[model], models, tenants, window_s)


async def _read_fleet(
    fleet: ServedFleet,
    models: Sequence[ModelChoice],
    tenants: Mapping[str, TenantOptions],
    window_s: int,
) -> Overview:
    unavailable: dict[str, str] = {}

    async def attempt(part: str, reading: Awaitable[_T]) -> _T | None:
        try:
            return await asyncio.wait_for(reading, READ_TIMEOUT_S)
        except (UnavailableError, DeadlineExceededError) as error:
            unavailable[part] = str(error)
        except TimeoutError:
            unavailable[part] = f"The fleet gave no answer within {READ_TIMEOUT_S:g} s."
        return None

    assert fleet.store is not None, "A gateway opens each fleet with its store."
    info = fleet.frontend.info
    status, activity, pins = await asyncio.gather(
        fleet.admin.status(),
        attempt("activity", fleet.store.timelines.activity(window_s, info.block_size)),
        attempt("pins", fleet.admin.pins(None)),
    )
    overview = Overview(
        models=models,
        model=fleet.name,
        is_up=True,
        health=judge_health(status, None if activity is None else _latest_traffic(activity)),
        wanted_workers=status.wanted_workers,
        workers=[_worker_row(worker) for worker in status.workers],
        curve=capacity_curve(status.controller.index),
        pins=sorted(pins or (), key=lambda pin: pin.num_tokens, reverse=True)[:_MAX_PINS],
        num_pins=len(pins or ()),
        unavailable=unavailable,
    )
    if activity is not None:
        overview.activity = activity
        overview.total = sum_traffic(activity.periods)
        overview.fixes = rank_fixes(
            overview.total.prompt_tokens, activity.lost_tokens, status.miss_causes, overview.curve
        )
        overview.tenants = _tenant_rows(activity.tenants, tenants, status)
    return overview


def _latest_traffic(activity: Activity) -> Traffic:
    """Sums the last whole minute or step, and the one that is going on."""
    num_periods = max(int(_HEALTH_WINDOW_S // activity.step_s), 1) + 1
    return sum_traffic(activity.periods[-num_periods:])


def _worker_row(worker: WorkerStatus) -> WorkerRow:
    load = None
    if worker.stats is not None:
        load = WorkerLoad(*(getattr(worker.stats, each.name) for each in fields(WorkerLoad)))
    return WorkerRow(worker.id, worker.state, worker.detail, worker.node, worker.restarts, load)


def _tenant_rows(
    active: Sequence[TenantTraffic], configured: Mapping[str, TenantOptions], status: FleetStatus
) -> list[TenantRow]:
    """Lists the tenants that have traffic, the busiest first, and then the idle ones."""
    blocks_by_tenant: Counter[int | None] = Counter()
    num_blocks = 0
    for worker in status.workers:
        if worker.stats is not None:
            stats = worker.stats
            blocks_by_tenant.update(stats.blocks_by_tenant)
            num_blocks += stats.running_blocks + stats.cached_blocks + stats.free_blocks

    def row_of(each: TenantTraffic) -> TenantRow:
        is_known = num_blocks > 0 and each.tenant_number is not None
        held = blocks_by_tenant[each.tenant_number] / num_blocks if is_known else None
        options = configured.get(each.tenant)
        limits = {} if options is None else {name: getattr(options, name) for name in _LIMITS}
        return TenantRow(each.tenant, each.traffic, each.median_ttft_s, held, limits)

    names = {each.tenant for each in active}
    idle = [
        TenantTraffic(name, number_of(name), sum_traffic(()))
        for name in configured
        if name not in names
    ]
    return [row_of(each) for each in [*active, *idle][:_MAX_TENANTS]]
