"""Runs slow work on threads, where it waits only for its own tenant's work of the same kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeAlias, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

Lane: TypeAlias = Literal["parse", "compile", "tokenize", "reply"]

# Threads for each tenant. Parsing and replying hold the interpreter's lock, so more gain nothing.
_WIDTHS: dict[Lane, int] = {"parse": 1, "compile": 2, "tokenize": 4, "reply": 1}
_MAX_THREADS = 64


class Lanes:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "warmfleet-lane")
        self._free: WeakValueDictionary[tuple[str, Lane], asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, tenant: str, lane: Lane, is_quick: bool, work: Callable[[], _T]) -> _T:
        """What `is_quick`, about a millisecond, is done at once on the event loop."""
        if is_quick:
            return work()
        free = self._free.setdefault((tenant, lane), asyncio.Semaphore(_WIDTHS[lane]))
        await free.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        # A caller who leaves cannot stop the thread, and so does not get its place back sooner.
        running.add_done_callback(lambda _: free.release())
        return await asyncio.shield(running)
