"""Counts what a fleet has done: since its processes started, or within a recent window."""

from collections import Counter, deque
from dataclasses import asdict, dataclass, field
from typing import Self

from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.reports import WorkerStats
from warmfleet.wire.status import FleetStatus, IndexStats

OUTCOMES = tuple(asdict(CacheReport()))
HITS = tuple(outcome for outcome in OUTCOMES if outcome.startswith("hit_"))


@dataclass(slots=True)
class Counts:
    """Holds the counters of each worker and of the controller, over one period."""

    workers: dict[int, Counter[str]] = field(default_factory=dict)  # by worker id
    controller: Counter[str] = field(default_factory=Counter)
    duration_s: float = 0.0

    @classmethod
    def since_start(cls, status: FleetStatus) -> Self:
        """Returns what each process has counted since it started."""
        workers: dict[int, Counter[str]] = {
            worker.id: _worker_counters(worker.stats)
            for worker in status.workers
            if worker.stats is not None
        }
        return cls(workers, _controller_counters(status.controller.index))

    def total(self) -> Counter[str]:
        """Returns the sums over the whole fleet."""
        return sum(self.workers.values(), self.controller)


class Window:
    """Sums what the counters rose by in the last `length_s` seconds, from a series of statuses.

    A process that restarts counts from zero again, and the window keeps what it counted before.
    If a worker reports 10, 14, and after a restart 3, its count in the window is 4 + 3.
    """

    def __init__(self, length_s: float) -> None:
        self._length_s = length_s
        self._rises: deque[Counts] = deque()  # from each status to the next
        self._last_added_s: float | None = None
        # By worker id, or None for the controller: which process it was, and its totals then.
        self._last: dict[int | None, tuple[int, Counter[str]]] = {}

    def add(self, status: FleetStatus, now_s: float) -> Counts:
        """Takes the next status, and returns the counts of the window that ends with it."""
        totals = Counts.since_start(status)
        rise = Counts()
        if self._last_added_s is not None:
            rise.duration_s = now_s - self._last_added_s
        self._last_added_s = now_s
        for worker in status.workers:
            if worker.stats is not None:
                counters = totals.workers[worker.id]
                rise.workers[worker.id] = self._rise(worker.id, worker.epoch, counters)
        if totals.workers:  # Otherwise the controller may not have answered.
            rise.controller = self._rise(None, status.controller.restarts, totals.controller)
        self._rises.append(rise)
        # Drop the oldest for as long as the others still cover the window.
        while self._covered_s() - self._rises[0].duration_s >= self._length_s:
            self._rises.popleft()
        return self._sum()

    def _covered_s(self) -> float:
        return sum(rise.duration_s for rise in self._rises)

    def _rise(self, worker_id: int | None, process: int, totals: Counter[str]) -> Counter[str]:
        """Returns what was counted since the last status. All of a new process's count is new."""
        last_process, last_totals = self._last.get(worker_id, (process, totals))
        self._last[worker_id] = (process, totals)
        return totals - last_totals if process == last_process else totals

    def _sum(self) -> Counts:
        counts = Counts(duration_s=self._covered_s())
        for rise in self._rises:
            for worker_id, counters in rise.workers.items():
                counts.workers.setdefault(worker_id, Counter()).update(counters)
            counts.controller.update(rise.controller)
        return counts


def _worker_counters(stats: WorkerStats) -> Counter[str]:
    names = ("generated_tokens", "evictions", "pulls", "preemptions")
    return Counter(asdict(stats.prompt_tokens) | {name: getattr(stats, name) for name in names})


def _controller_counters(index: IndexStats) -> Counter[str]:
    hits = {f"curve_{position}": count for position, count in enumerate(index.curve_hit_tokens)}
    return Counter(hits | {"curve_prompt_tokens": index.curve_prompt_tokens})
