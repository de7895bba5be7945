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
# The most of `--max-num-seqs` and of the blocks that the workers' sequences may take.
MAX_OCCUPANCY = 0.8
MAX_WINDOW_S = 60.0  # over which load is averaged


class SizeOptions(Protocol):
    """Has the options that set a fleet's size, as a real fleet's and a simulation's both do."""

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
    """Holds the sizes that a fleet may have. All of them count its prefill workers."""

    first: int  # at launch
    least: int
    most: int
    num_prefill: int
    is_automatic: bool

    @staticmethod
    def of(options: SizeOptions) -> "SizeLimits":
        """Reads the limits, or raises a `ConfigError` for options that contradict each other."""
        first = options.workers
        num_prefill = options.prefill_workers
        if num_prefill and options.routing != "cache-aware":
            raise ConfigError("--prefill-workers needs --routing cache-aware.")
        _check_decoders(options)
        least = options.min_workers or num_prefill + 1
        if options.min_workers is None and options.max_workers is None:
            return SizeLimits(first, least, MAX_WORKERS, num_prefill, is_automatic=False)
        if options.max_workers is None and first <= least:
            raise ConfigError("--min-workers needs --max-workers, or a larger --workers.")
        most = options.max_workers or first
        if least > most:
            raise ConfigError(f"--min-workers {least} is more than --max-workers {most}.")
        first = min(max(first, least), most)
        return SizeLimits(first, least, most, num_prefill, is_automatic=True)

    def refusal(self, size: int) -> str | None:
        """Returns why the fleet cannot be scaled to `size`, or None if it can."""
        if self.least <= size <= self.most:
            return None
        why = f", since {self.num_prefill} of them only prefill" if self.num_prefill else ""
        if self.is_automatic:
            why = ", the fleet's --min-workers and --max-workers"
        return f"must be from {self.least} to {self.most}{why}"

    def order_leavers(
        self, workers: Collection[int], ready: Collection[int], cheapest_first: Sequence[int]
    ) -> list[int]:
        """Orders the workers that may leave: those that are not ready, then the cheapest.

        Without a ranking, the highest ids go first. Prefill workers never leave.
        """
        order = {worker_id: place for place, worker_id in enumerate(cheapest_first)}
        decoders = (worker_id for worker_id in workers if worker_id >= self.num_prefill)
        return sorted(decoders, key=lambda each: (each in ready, order.get(each, -1), -each))


def _check_decoders(options: SizeOptions) -> None:
    """Raises a `ConfigError` if, at the smallest size that a flag names, no worker decodes."""
    sizes = {
        "--min-workers": options.min_workers,
        "--max-workers": options.max_workers,
        "--workers": options.workers,
    }
    flag, size = next((flag, size) for flag, size in sizes.items() if size is not None)
    if options.prefill_workers >= size:
        raise ConfigError(
            f"--prefill-workers {options.prefill_workers} leaves none to decode, "
            f"with {flag} {size}."
        )


@dataclass(frozen=True, slots=True)
class Reading:
    """Holds what the controller knows of the load at one time."""

    workers: dict[Member, WorkerStats]
    index: IndexStats


def read_load(state: "ControllerState") -> Reading:
    """Takes a reading from the controller."""
    return Reading({view.member: view.stats for view in state.workers()}, state.index_stats())


class Resize(NamedTuple):
    """Asks for a new size, with a reason for the log."""

    size: int
    reason: str


class Autoscaler:
    """Decides a fleet's size. Give it a reading every `interval_s`, with times on one clock."""

    def __init__(self, limits: SizeLimits, max_num_seqs: float, delay_s: float) -> None:
        self._limits = limits
        self._max_num_seqs = max_num_seqs
        self._delay_s = delay_s
        self._window_s = min(MAX_WINDOW_S, delay_s / 2)
        self.interval_s = max(0.25, self._window_s / 12)
        self._sizes = np.arange(limits.least, limits.most + 1)
        self._last: Reading | None = None
        self._last_s = 0.0
        self._prefill_tokens_per_s = 0.0  # of one worker
        # Fading means, of the workers that decode.
        self._tokens_per_s = 0.0
        self._occupancy = 0.0  # in workers that would be full
        # What the curve's LRU would miss in a second: now, with half the cache, and at each size.
        self._misses = 0.0
        self._misses_at_half = 0.0
        self._misses_by_size = np.zeros(len(self._sizes))
        self._needs: deque[tuple[float, int]] = deque()  # (time, size) over the last `delay_s`

    def decide(self, reading: Reading | None, size: int, now_s: float) -> Resize | None:
        """Returns the size that the fleet should change to, or None if it should stay.

        `size` counts workers that are still starting. With no reading the fleet stays, and the
        delay before shrinking starts again.
        """
        if reading is not None and not reading.workers:
            reading = None
        before = self._last
        elapsed_s = now_s - self._last_s
        self._last = reading
        self._last_s = now_s
        if before is None or reading is None:
            self._needs = deque([(now_s, size)])  # Load that was not seen may have needed them all.
            return None

        self._learn_work(before, reading, elapsed_s)
        self._learn_misses(before, reading, elapsed_s)
        waits = self._predict(reading, size)
        enough = self._sizes[waits <= MAX_WAIT]
        need = int(enough[0]) if len(enough) else self._limits.most
        self._needs.append((now_s, need))
        while self._needs[0][0] < now_s - self._delay_s:
            self._needs.popleft()
        # It grows at once, but shrinks only to the most that it has needed within the delay.
        most_needed = max(needed for _, needed in self._needs)
        wanted = need if need > size else min(size, most_needed)
        if wanted == size:
            return None
        if wanted < size:
            cause = f"no more than {wanted} were needed for {self._delay_s:g} s"
        else:
            cause = self._describe(size, waits)
        return Resize(wanted, f"{cause}; {self._describe(wanted, waits)}")

    def _learn_work(self, before: Reading, after: Reading, elapsed_s: float) -> None:
        """Updates how fast a worker computes, how much the fleet does, and how full it is."""
        rates = [stats.prefill_tokens_per_s for stats in after.workers.values()]
        measured = [rate for rate in rates if rate]
        if measured:
            self._prefill_tokens_per_s = sum(measured) / len(measured)
        num_tokens = 0
        occupancy = 0.0
        for member, stats in self._decoders(after).items():
            num_tokens += _count_tokens(stats) - _count_tokens(before.workers.get(member, stats))
            if num_sequences := stats.num_running + stats.num_waiting:
                pool = stats.running_blocks + stats.cached_blocks + stats.free_blocks
                occupancy += max(num_sequences / self._max_num_seqs, stats.running_blocks / pool)
        weight = self._weight_of(elapsed_s)
        self._tokens_per_s += weight * (num_tokens / elapsed_s - self._tokens_per_s)
        self._occupancy += weight * (occupancy - self._occupancy)

    def _learn_misses(self, before: Reading, after: Reading, elapsed_s: float) -> None:
        """Updates, from the capacity curve, how many tokens a second each size would miss."""
        misses = (_count_misses(after.index) - _count_misses(before.index)) / elapsed_s
        if misses[0] < 0:  # The controller is a new one, whose totals began at 0.
            return
        scales = np.append([0.5, 1], self._sizes / len(after.workers))
        at_half, at_present, *by_size = np.interp(scales, (0, *SCALES), np.maximum(misses, 0))
        weight = self._weight_of(elapsed_s)
        self._misses += weight * (at_present - self._misses)
        self._misses_at_half += weight * (at_half - self._misses_at_half)
        self._misses_by_size += weight * (by_size - self._misses_by_size)

    def _weight_of(self, elapsed_s: float) -> float:
        """Returns how much a reading that covers so long counts in a fading mean."""
        return 1 - math.exp(-elapsed_s / self._window_s)

    def _predict(self, reading: Reading, size: int) -> NDArray[np.float64]:
        """Returns the mean wait at each size, as for `MAX_WAIT`: infinite if the queue grows."""
        num_decoders = self._sizes - self._limits.num_prefill
        token_s = 1 / self._prefill_tokens_per_s if self._prefill_tokens_per_s else 0.0
        queued = sum(stats.queued_tokens for stats in self._decoders(reading).values())
        # A queue is work too, which should be done within one window.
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
        """Says in words how a fleet of that size would fare."""
        wait = waits[size - self._limits.least]
        if self._occupancy > MAX_OCCUPANCY * (size - self._limits.num_prefill):
            return f"with {size}, sequences would be short of room in the batch or the pool"
        if math.isinf(wait):
            return f"with {size}, prompts would come faster than they are computed"
        return f"with {size}, a prompt would wait {wait:.2f} times as long as it takes to compute"

    def _decoders(self, reading: Reading) -> dict[Member, WorkerStats]:
        """Returns the workers that decode. What overflows from the others shows in their load."""
        return {
            member: stats
            for member, stats in reading.workers.items()
            if member.worker_id >= self._limits.num_prefill
        }


def _count_tokens(stats: WorkerStats) -> int:
    return stats.computed_prompt_tokens + stats.generated_tokens


def _count_misses(index: IndexStats) -> NDArray[np.float64]:
    """Returns the prompt tokens missed so far with no cache, and then with each of `SCALES`."""
    return index.curve_prompt_tokens - np.array([0, *index.curve_hit_tokens], np.float64)
