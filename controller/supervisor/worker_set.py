"""Keeps as many workers as the desired state asks for."""

import asyncio
import itertools
from collections.abc import Callable, Sequence

from warmfleet.controller.scaling import SizeLimits
from warmfleet.controller.supervisor.shared import Shared
from warmfleet.controller.supervisor.worker_monitor import WorkerMonitor
from warmfleet.core.options import MAX_WORKERS
from warmfleet.core.tasks import Tasks
from warmfleet.wire.placement import WorkerId


class WorkerSet:
    """Adds and retires workers. Each has a monitor, which restarts it without being asked.

    `on_failure` hears why a worker failed, and `on_retired` that one has left for good.
    """

    def __init__(
        self,
        shared: Shared,
        limits: SizeLimits,
        tasks: Tasks,
        on_failure: Callable[[str], None],
        on_retired: Callable[[], None],
    ) -> None:
        self._shared = shared
        self._limits = limits
        self._tasks = tasks
        self._on_failure = on_failure
        self._on_retired = on_retired
        self._monitors: dict[int, WorkerMonitor] = {}
        self._running: dict[int, asyncio.Task[None]] = {}

    def monitors(self) -> list[WorkerMonitor]:
        """Returns every worker, in whatever state, in the order of their ids."""
        return [self._monitors[worker_id] for worker_id in sorted(self._monitors)]

    def ready(self) -> dict[int, WorkerMonitor]:
        """Returns the workers that take new work, by id."""
        return {
            worker_id: monitor
            for worker_id, monitor in self._monitors.items()
            if monitor.is_up and not monitor.draining
        }

    def reconcile(self, cheapest_first: Sequence[int] = ()) -> None:
        """Begins to start the workers that are missing, or to retire those that are too many.

        `cheapest_first` lists the workers in the order in which the fleet can best spare them.
        """
        size = self._shared.desired.record.size
        # A leaving worker is replaced only once it has gone, since it still holds its device.
        num_missing = max(0, size - len(self._monitors))
        free_ids = (number for number in range(MAX_WORKERS) if number not in self._monitors)
        for worker_id in itertools.islice(free_ids, num_missing):
            monitor = WorkerMonitor(WorkerId(worker_id), self._shared)
            self._monitors[worker_id] = monitor
            self._running[worker_id] = self._tasks.start(monitor.run(self._on_failure))

        staying = [each.worker_id for each in self._monitors.values() if not each.draining]
        if len(staying) > size:
            leavers = self._limits.order_leavers(staying, self.ready(), cheapest_first)
            for worker_id in leavers[: len(staying) - size]:
                self._monitors[worker_id].draining = True
                self._tasks.start(self._retire(worker_id))

    async def _retire(self, worker_id: int) -> None:
        await self._monitors[worker_id].drain()
        running = self._running.pop(worker_id)
        running.cancel()
        await asyncio.wait([running])
        del self._monitors[worker_id]
        # A monitor that is cancelled before its first run has not removed its own entry.
        self._shared.nodes.pop(worker_id, None)
        self._on_retired()
