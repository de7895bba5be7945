"""Decides how many workers a fleet should have, for the supervisor and for the simulator.

It wants the fewest at which a prompt's predicted wait is short. A smaller fleet has less cache and
so more to compute, and the capacity curve says how much more.
"""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmfleet.cache.scales import SCALES
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import MAX_WORKERS, Routing
from warmfleet.wire.placement import Member
from warmfleet.wire.reports import WorkerStats
from warmfleet.wire.status import IndexStats

if TYPE_CHECKING:  # The supervisor does not load the compiled index.
    from warmfleet.controller.state import ControllerState

# The longest mean wait, as a multiple of the time that a prompt takes to compute.
MAX_WAIT = 1.0
# Load may rise so much while a new worker starts.
HEADROOM = 1.1
# The most of their seats and blocks that the workers' sequences may take.
MAX_OCCUPANCY = 0.8
MAX_WINDOW_S = 60.0  # over which load is averaged


class SizeOptions(Protocol):
    @property
    def workers(self) -> int: ...
    @property
    def min_workers(self) -> int | None: ...
    @property
    def max_workers(self) -> int | None: ...
    @property
    def prefill_workers(self) -> int: ...
    @property
    def routing(self) -> Routing: ...


@dataclass(frozen=True, slots=True)
class SizeLimits:
    """The sizes that a fleet may have. All of them count its prefill workers."""

    first: int
    least: int
    most: int
    num_prefill: int
    is_automatic: bool

    @staticmethod
    def of(options: SizeOptions) -> "SizeLimits":
        """Raises a `ConfigError` for options that contradict each other."""
        first, num_prefill = options.workers, options.prefill_workers
        least, most = options.min_workers, options.max_workers
        is_automatic = least is not None or most is not None
        if num_prefill and options.routing != "cache-aware":
            raise ConfigError("--prefill-workers needs --routing cache-aware.")
        flag, smallest = ("--min-workers", least) if least else ("--max-workers", most)
        if not is_automatic:
            flag, smallest = "--workers", first
        if smallest is not None and num_prefill >= smallest:
            raise ConfigError(
                f"--prefill-workers {num_prefill} leaves none to decode, with {flag} {smallest}."
            )
        least = least or num_prefill + 1
        if not is_automatic:
            return SizeLimits(first, least, MAX_WORKERS, num_prefill, False)
        if most is None and first <= least:
            raise ConfigError("--min-workers needs --max-workers, or a larger --workers.")
        most = most or first
        if least > most:
            raise ConfigError(f"--min-workers {least} is more than --max-workers {most}.")
        return SizeLimits(min(max(first, least), most), least, most, num_prefill, True)

    def refusal(self, size: int) -> str | None:
        """Why the fleet cannot be scaled to `size`, if it cannot."""
        if self.least <= size <= self.most:
            return None
        why = f", since {self.num_prefill} of them only prefill" if self.num_prefill else ""
        if self.is_automatic:
            why = ", the fleet's --min-workers and --max-workers"
        return f"must be from {self.least} to {self.most}{why}"

    def order_leavers(
        self, slots: Collection[int], ready: Collection[int], cheapest_first: Sequence[int]
    ) -> list[int]:
        """Those that are not up go first, then the cheapest. Unranked, the highest numbers do."""
        ranks = {slot: rank for rank, slot in enumerate(cheapest_first)}
        others = (slot for slot in slots if slot >= self.num_prefill)
        return sorted(others, key=lambda slot: (slot in ready, ranks.get(slot, -1), -slot))


@dataclass(frozen=True, slots=True)
class Reading:
    """What the controller knows of the load."""

    workers: dict[Member, WorkerStats]
    index: IndexStats


def read_load(state: "ControllerState") -> Reading:
    return Reading({view.member: view.stats for view in state.workers()}, state.index_stats())


class Resize(NamedTuple):
    size: int
    reason: str


class Autoscaler:
    """Give it a reading every `interval_s`, with times on any one clock."""

    def __init__(self, limits: SizeLimits, max_num_seqs: float, delay_s: float) -> None:
        self._limits, self._max_num_seqs, self._delay_s = limits, max_num_seqs, delay_s
        self._window_s = min(MAX_WINDOW_S, delay_s / 2)
        self.interval_s = max(0.25, self._window_s / 12)
        self._sizes = np.arange(limits.least, limits.most + 1)
        self._last: tuple[Reading, float] | None = None
        self._prefill_tokens_per_s = 0.0  # of one worker
        # Fading means, of the workers that decode.
        self._tokens_per_s = self._occupancy = 0.0
        # What the curve's LRU would miss in a second: now, at each size, and with half the cache.
        self._misses = self._misses_at_half = 0.0
        self._misses_by_size = np.zeros(len(self._sizes))
        self._needs: deque[tuple[float, int]] = deque()  # of the last `delay_s`, and when

    def decide(self, reading: Reading | None, size: int, now_s: float) -> Resize | None:
        """`size` counts workers that are still starting.

        With no reading it is to stay, and the delay before shrinking starts again.
        """
        before, self._last = self._last, (reading, now_s) if reading and reading.workers else None
        if before is None or reading is None or not reading.workers:
            self._needs = deque([(now_s, size)])  # Load that was not seen may have needed them all.
            return None
        self._learn(before[0], reading, now_s - before[1])
        waits = self._predict(reading, size)
        enough = np.flatnonzero(waits <= MAX_WAIT)
        need = int(self._sizes[enough[0] if len(enough) else -1])
        self._needs.append((now_s, need))
        while self._needs[0][0] < now_s - self._delay_s:
            self._needs.popleft()
        wanted = need if need > size else min(size, max(need for _, need in self._needs))
        if wanted == size:
            return None
        if wanted < size:
            cause = f"no more than {wanted} were needed for {self._delay_s:g} s"
        else:
            cause = self._describe(size, waits)
        return Resize(wanted, f"{cause}; {self._describe(wanted, waits)}")

    def _learn(self, before: Reading, after: Reading, seconds: float) -> None:
        weight = 1 - math.exp(-seconds / self._window_s)
        if rates := [r for stats in after.workers.values() if (r := stats.prefill_tokens_per_s)]:
            self._prefill_tokens_per_s = sum(rates) / len(rates)
        num_tokens, occupancy = 0, 0.0
        for member, stats in self._decoders(after).items():
            num_tokens += _count_tokens(stats) - _count_tokens(before.workers.get(member, stats))
            if num_sequences := stats.num_running + stats.num_waiting:
                pool = stats.running_blocks + stats.cached_blocks + stats.free_blocks
                occupancy += max(num_sequences / self._max_num_seqs, stats.running_blocks / pool)
        self._tokens_per_s += weight * (num_tokens / seconds - self._tokens_per_s)
        self._occupancy += weight * (occupancy - self._occupancy)

        misses = (_count_misses(after.index) - _count_misses(before.index)) / seconds
        if misses[0] >= 0:  # Else the controller is a new one.
            misses = np.maximum(misses, 0)
            scales = np.append([0.5, 1], self._sizes / len(after.workers))
            at_half, at_present, *by_size = np.interp(scales, (0, *SCALES), misses)
            self._misses += weight * (at_present - self._misses)
            self._misses_at_half += weight * (at_half - self._misses_at_half)
            self._misses_by_size += weight * (by_size - self._misses_by_size)

    def _predict(self, reading: Reading, size: int) -> NDArray[np.float64]:
        """The mean wait at each size, as for `MAX_WAIT`. It is infinite where the queue grows."""
        num_decoders = self._sizes - self._limits.num_prefill
        token_s = 1 / self._prefill_tokens_per_s if self._prefill_tokens_per_s else 0.0
        queued = sum(stats.queued_tokens for stats in self._decoders(reading).values())
        tokens_per_s = self._tokens_per_s + queued / self._window_s
        # Eviction that beats LRU, a disk and prefill workers each take a part of the misses.
        share = min(1.0, self._tokens_per_s / self._misses) if self._misses else 1.0
        work = tokens_per_s + share * (self._misses_by_size - self._misses)
        busy = np.maximum(0, HEADROOM * work * token_s / num_decoders)
        is_stable = (busy < 1) & (self._occupancy <= MAX_OCCUPANCY * num_decoders)
        # Between its points the curve is a guess, and all that half the cache loses could go with
        # the first worker. The rest must be able to compute that. Below half, nothing is known.
        worst = (tokens_per_s + share * (self._misses_at_half - self._misses)) * token_s
        num_up = min(size, len(reading.workers))
        is_safe = (worst < num_decoders) & (2 * self._sizes >= num_up)
        is_stable &= is_safe | (self._sizes >= num_up)
        busy = np.where(is_stable, busy, 0)
        # Sakasegawa's approximation for several servers with one queue.
        waits = busy ** (np.sqrt(2 * (num_decoders + 1)) - 1) / (num_decoders * (1 - busy))
        return np.where(is_stable, waits, np.inf)

    def _describe(self, size: int, waits: NDArray[np.float64]) -> str:
        wait = waits[size - self._limits.least]
        if self._occupancy > MAX_OCCUPANCY * (size - self._limits.num_prefill):
            return f"with {size}, sequences would be short of seats or blocks"
        if math.isinf(wait):
            return f"with {size}, prompts would come faster than they are computed"
        return f"with {size}, a prompt would wait {wait:.2f} times as long as it takes to compute"

    def _decoders(self, reading: Reading) -> dict[Member, WorkerStats]:
        """What overflows from the prefill workers shows in the others' load."""
        return {m: s for m, s in reading.workers.items() if m.worker_id >= self._limits.num_prefill}


def _count_tokens(stats: WorkerStats) -> int:
    return stats.computed_prompt_tokens + stats.generated_tokens


def _count_misses(index: IndexStats) -> NDArray[np.float64]:
    """With no cache, and then with each of `SCALES`."""
    return index.curve_prompt_tokens - np.array([0, *index.curve_hit_tokens], np.float64)
