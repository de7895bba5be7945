"""What a fleet has done: since its processes started, or between a series of looks at it."""

from collections import Counter, deque
from dataclasses import asdict, dataclass, field

from warmfleet.messages.cache_report import CacheReport
from warmfleet.messages.reports import WorkerStats
from warmfleet.messages.status import FleetStatus, IndexStats

OUTCOMES = tuple(asdict(CacheReport()))
HITS = tuple(outcome for outcome in OUTCOMES if outcome.startswith("hit_"))


@dataclass(slots=True)
class Counts:
    workers: dict[int, Counter[str]] = field(default_factory=dict)  # by slot
    controller: Counter[str] = field(default_factory=Counter)
    duration_s: float = 0.0

    @classmethod
    def since_start(cls, status: FleetStatus) -> "Counts":
        return cls(
            {w.id: _of_worker(w.stats) for w in status.workers if w.stats is not None},
            _of_controller(status.controller.index),
        )

    def total(self) -> Counter[str]:
        return sum(self.workers.values(), self.controller)


class Window:
    """The counts of the last `length_s` seconds. A restart loses none from before it."""

    def __init__(self, length_s: float) -> None:
        self._length_s = length_s
        self._steps: deque[Counts] = deque()
        self._looked_s: float | None = None
        # By slot, or None for the controller: which process it was, and its totals then.
        self._last: dict[int | None, tuple[int, Counter[str]]] = {}

    def add(self, status: FleetStatus, now_s: float) -> Counts:
        totals = Counts.since_start(status)
        step = Counts(duration_s=0.0 if self._looked_s is None else now_s - self._looked_s)
        self._looked_s = now_s
        for worker in status.workers:
            if worker.stats is not None:
                step.workers[worker.id] = self._rise(
                    worker.id, worker.epoch, totals.workers[worker.id]
                )
        if totals.workers:  # Otherwise the controller may not have answered.
            step.controller = self._rise(None, status.controller.restarts, totals.controller)
        self._steps.append(step)
        while sum(s.duration_s for s in self._steps) - self._steps[0].duration_s >= self._length_s:
            self._steps.popleft()
        return self._sum()

    def _rise(self, slot: int | None, process: int, totals: Counter[str]) -> Counter[str]:
        last_process, last_totals = self._last.get(slot, (process, totals))
        self._last[slot] = process, totals
        return totals - last_totals if process == last_process else totals

    def _sum(self) -> Counts:
        counts = Counts()
        for step in self._steps:
            for slot, rise in step.workers.items():
                counts.workers.setdefault(slot, Counter()).update(rise)
            counts.controller.update(step.controller)
            counts.duration_s += step.duration_s
        return counts


def _of_worker(stats: WorkerStats) -> Counter[str]:
    names = ("generated_tokens", "evictions", "pulls", "preemptions")
    return Counter(asdict(stats.prompt_tokens) | {name: getattr(stats, name) for name in names})


def _of_controller(index: IndexStats) -> Counter[str]:
    hits = {f"curve_{position}": n for position, n in enumerate(index.curve_hit_tokens)}
    return Counter(hits | {"curve_prompt_tokens": index.curve_prompt_tokens})
