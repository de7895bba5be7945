"""Has streams take turns to send, so that they cannot crowd new calls out of the event loop.

grpc.aio hears of one finished operation for each pass of the loop, in order, and asks for the next
call only when it has heard of the last. If streams sent faster than that, each new call would wait
behind a write from every one of them. A stream that waits for its turn sends a larger chunk.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeAlias, TypeVar
from weakref import WeakValueDictionary

# Runs slow work on threads, where it waits only for its own tenant's work of the same kind.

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


# Has streams take turns to send, so that they cannot crowd new calls out of the event loop.
#
# grpc.aio hears of one finished operation for each pass of the loop, in order, and asks for the next
# call only when it has heard of the last. If streams sent faster than that, each new call would wait
# behind a write from every one of them. A stream that waits for its turn sends a larger chunk.

PASSES_A_TURN = 3


class Turns:
    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._is_taken = False

    async def take(self) -> None:
        """First come, first served."""
        if self._is_taken:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn
        else:
            self._is_taken = True
            self._count_down(PASSES_A_TURN)

    def _count_down(self, num_passes: int) -> None:
        while not num_passes and self._waiting:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                num_passes = PASSES_A_TURN
        if num_passes:
            asyncio.get_running_loop().call_soon(self._count_down, num_passes - 1)
        else:
            self._is_taken = False
