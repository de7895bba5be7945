"""Small asyncio tools for long-lived streams."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_TICK_S = 1.0

unfinished: set[Future[Any]] = set()  # what `in_daemon_thread` is still running


class Tasks:
    """Background tasks that are kept alive, have their failures logged, and end together."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def close(self) -> None:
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
        self._items.append(item)
        self._filled.set()

    def wake(self) -> None:
        """Makes the next `take` return at once, with or without items."""
        self._filled.set()

    async def take(self, timeout_s: float | None = None, limit: int | None = None) -> list[_T]:
        """Waits for an item. Returns none if `timeout_s` passes first."""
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
        self._heard_at = time.monotonic()

    async def lasted(self, timeout_s: float) -> None:
        silent_s = 0.0
        while silent_s < timeout_s:
            tick_s = min(_TICK_S, timeout_s / 4, timeout_s - silent_s + 0.01)
            await asyncio.sleep(tick_s)
            silent_s = min(silent_s + tick_s, time.monotonic() - self._heard_at)


def heartbeat_s(timeout_s: float) -> float:
    """How often to speak to a peer that bears `timeout_s` of silence."""
    return timeout_s / 5


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()


async def wait_until(condition: Callable[[], object], timeout_s: float | None = None) -> bool:
    """Polls, for start-up and shutdown, where 20 ms do not matter."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(0.02)
    return bool(condition())


def in_daemon_thread(work: Callable[[], _T]) -> Future[_T]:
    """For a call that may never return. Unlike a pool's thread, this one does not delay an exit."""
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
    """The outcome of whichever ends first. The others are cancelled and waited for."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
