"""Provides small asyncio tools for long-lived streams."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_TICK_S = 1.0

unfinished: set[Future[Any]] = set()  # what `in_daemon_thread` is still running


class Tasks:
    """Keeps background tasks alive, logs their failures, and cancels them together."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Runs `work` in the background. The loop itself holds only a weak reference to a task."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def close(self) -> None:
        """Cancels every task, and waits until all have ended."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            _log.error("A background task failed.", exc_info=task.exception())


class Outbox(Generic[_T]):
    """Collects items for one sender, which takes all that are there at once."""

    def __init__(self) -> None:
        self._items: list[_T] = []
        self._filled = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: _T) -> None:
        """Adds an item, and wakes the sender."""
        self._items.append(item)
        self._filled.set()

    def wake(self) -> None:
        """Makes the next `take` return at once, with or without items."""
        self._filled.set()

    async def take(self, timeout_s: float | None = None, limit: int | None = None) -> list[_T]:
        """Waits for an item and returns up to `limit` items, or none if `timeout_s` passes."""
        if not self._items:
            await wait_for_event(self._filled, timeout_s)
        self._filled.clear()
        taken = self._items[:limit]
        del self._items[:limit]
        return taken


class Silence:
    """Measures how long a peer has said nothing.

    A pause of this process counts as one tick at most, so that it is not held against the peer.
    """

    def __init__(self) -> None:
        self.broken()

    def broken(self) -> None:
        """Records that the peer has just been heard from."""
        self._heard_at = time.monotonic()

    async def lasted(self, timeout_s: float) -> None:
        """Returns once the peer has been silent for `timeout_s`."""
        silent_s = 0.0
        while silent_s < timeout_s:
            tick_s = min(_TICK_S, timeout_s / 4, timeout_s - silent_s + 0.01)
            await asyncio.sleep(tick_s)
            # Count the sleep that was asked for, not the time that passed, which may hold a pause.
            silent_s = min(silent_s + tick_s, time.monotonic() - self._heard_at)


def heartbeat_s(timeout_s: float) -> float:
    """Returns the heartbeat interval for a peer that gives up after `timeout_s` of silence."""
    return timeout_s / 5


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> bool:
    """Waits for the event for at most `timeout_s`, and returns whether it is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()


async def all_of(works: Iterable[Awaitable[_T]]) -> list[_T]:
    """Runs all at once, and returns their results. It raises only when none is left running."""
    results = []
    for outcome in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


async def wait_until(condition: Callable[[], object], timeout_s: float | None = None) -> bool:
    """Polls `condition` for at most `timeout_s`, and returns whether it holds.

    This is for start-up and shutdown, where a delay of 20 ms does not matter.
    """
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(0.02)
    return bool(condition())


def in_daemon_thread(work: Callable[[], _T]) -> Future[_T]:
    """Runs a call that may never return in a thread of its own, and returns its future.

    Unlike a pool's thread, this one does not delay the exit of the process.
    """
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()
    unfinished.add(outcome)
    outcome.add_done_callback(unfinished.discard)

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


async def first_of(*work: Awaitable[_T]) -> _T:
    """Returns the outcome of whichever ends first, once the others have been cancelled."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    # Of several that ended together, the earliest argument wins.
    first = next(task for task in tasks if task in done)
    return first.result()
