"""Keeps one caller from crowding others out of a gateway's threads and its event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeAlias, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

WorkKind: TypeAlias = Literal[
    "parse", "compile", "tokenize", "decode", "download", "reply", "next_turn"
]

# Parsing and replying hold the interpreter's lock, so more threads would gain them nothing.
_THREADS_PER_TENANT: dict[WorkKind, int] = {
    "parse": 1,
    "compile": 2,
    "tokenize": 4,
    "decode": 4,  # prompts with images
    "download": 16,  # prompts with images that are fetched first, which is mostly waiting
    "reply": 1,
    "next_turn": 1,
}
_MAX_THREADS = 64

PASSES_PER_TURN = 3  # of the event loop


class WorkQueues:
    """Runs slow work on threads, where it waits only for its own tenant's work of the same kind."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "warmfleet-work")
        # However many tenants wait for slow hosts, the threads above stay free.
        self._download_threads = ThreadPoolExecutor(_MAX_THREADS, "warmfleet-download")
        # An entry lives only while some work holds it, so an idle tenant costs nothing.
        self._queues: WeakValueDictionary[tuple[str, WorkKind], asyncio.Semaphore] = (
            WeakValueDictionary()
        )

    async def run(self, tenant: str, kind: WorkKind, is_quick: bool, work: Callable[[], _T]) -> _T:
        """Returns the result of `work`. Quick work, of about a millisecond, runs on the loop."""
        if is_quick:
            return work()
        queue = self._queues.setdefault(
            (tenant, kind), asyncio.Semaphore(_THREADS_PER_TENANT[kind])
        )
        await queue.acquire()
        threads = self._download_threads if kind == "download" else self._threads
        running = asyncio.get_running_loop().run_in_executor(threads, work)
        # A caller who leaves cannot stop the thread, and so does not get its place back sooner.
        running.add_done_callback(lambda _: queue.release())
        return await asyncio.shield(running)


class Turns:
    """Has streams take turns to send, so that they cannot crowd new calls out of the event loop.

    grpc.aio hears of one finished operation for each pass of the loop, in order, and asks for the
    next call only when it has heard of the last. If streams sent faster than that, each new call
    would wait behind a write from every one of them. So one stream sends every `PASSES_PER_TURN`
    passes. A stream that has waited for its turn sends a larger chunk.
    """

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        # Set while a turn is taken. Asking asyncio for it costs a system call each time.
        self._loop: asyncio.AbstractEventLoop | None = None

    async def take(self) -> None:
        """Waits for a turn. Turns are given in the order in which they were asked for."""
        if self._loop is not None:
            turn = self._loop.create_future()
            self._waiting.append(turn)
            await turn
        else:
            self._loop = asyncio.get_running_loop()
            self._count_down(PASSES_PER_TURN)

    def _count_down(self, num_passes: int) -> None:
        """Runs once in each pass of the loop, and starts the next turn when this one is over."""
        while not num_passes and self._waiting:
            turn = self._waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
                num_passes = PASSES_PER_TURN
        assert self._loop is not None
        if num_passes:
            self._loop.call_soon(self._count_down, num_passes - 1)
        else:
            self._loop = None
