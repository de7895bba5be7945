"""What a fleet reports about itself: its processes, its index, and its tenants' pins."""

from dataclasses import dataclass, field
from typing import Literal

from warmfleet.wire.advice import MissCause
from warmfleet.wire.placement import WorkerId
from warmfleet.wire.reports import WorkerStats

MAX_PINNED_PROMPTS = 4096  # of a tenant
MAX_PINNED_TOKENS = 2**24
MAX_PINNED_IMAGE_BYTES = 64 * 2**20  # of the files, which are kept to compute a prompt again
# Of all tenants together. The supervisor has the tokens in memory, and a detached one stores them.
MAX_FLEET_PINNED_PROMPTS = 16 * MAX_PINNED_PROMPTS
MAX_FLEET_PINNED_TOKENS = 8 * MAX_PINNED_TOKENS
MAX_FLEET_PINNED_IMAGE_BYTES = 8 * MAX_PINNED_IMAGE_BYTES


@dataclass(frozen=True, slots=True)
class ReloadReport:
    """Says what came of reading the config file again."""

    changes: tuple[str, ...] = ()  # sentences
    needs_restart: tuple[str, ...] = ()  # options, such as "--dtype" or "models.coder.dtype"
    warnings: tuple[str, ...] = ()  # sentences


@dataclass(frozen=True, slots=True)
class Pin:
    """Describes a set of prompts that a tenant keeps cached."""

    id: str
    num_prompts: int
    num_tokens: int
    num_warm_prompts: int  # The others are being computed again, or wait for room.
    tenant: str = ""
    model: str = ""


# `pending` waits for room on the cluster; `restarting` waits out its backoff.
WorkerState = Literal["pending", "starting", "ready", "draining", "restarting"]


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """Describes one worker, whether or not it is running."""

    id: WorkerId
    state: WorkerState
    epoch: int = 0
    pid: int | None = None
    rank_pids: tuple[int, ...] = ()
    node: str = ""
    address: str = ""
    detail: str = ""  # what it waits for, or why it last stopped
    restarts: int = 0
    indexed_blocks: int = 0  # its entries in the index, one for each hash and tier
    stats: WorkerStats | None = None  # None unless it is reporting


@dataclass(frozen=True, slots=True)
class IndexStats:
    """Describes the prefix index. Totals are since the controller started."""

    entries: int = 0
    lag_s: float = 0.0  # the oldest news among each worker's latest report, when it was applied
    events: int = 0
    gap_repairs: int = 0  # snapshots asked for because a report was missing
    drift_repairs: int = 0  # and because a digest differed
    # The capacity curve: prompt tokens placed, and how many of them would have been hits with each
    # of `cache.capacity.SCALES` times the fleet's cache.
    curve_prompt_tokens: int = 0
    curve_hit_tokens: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ControllerStatus:
    """Describes the process that places requests."""

    state: Literal["starting", "ready", "restarting"]
    pid: int | None = None
    restarts: int = 0
    index: IndexStats = field(default_factory=IndexStats)


@dataclass(frozen=True, slots=True)
class FleetStatus:
    """Describes a whole fleet, for `warmfleet status` and for metrics."""

    name: str
    model: str
    block_size: int
    wanted_workers: int
    controller: ControllerStatus
    workers: tuple[WorkerStatus, ...]
    miss_causes: tuple[MissCause, ...] = ()  # since the store started, the costliest first
    weights_version: str = ""
    exact: bool = False  # An answer is the same, bit for bit, however it is computed.
    why_not_exact: str = ""  # a clause
    # The gateway's other models, each with "" or with the reason that it is not being served.
    other_models: dict[str, str] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        """Says whether the controller and every worker are ready."""
        return {self.controller.state, *(worker.state for worker in self.workers)} == {"ready"}
