"""Has streams take turns to send, so that they cannot crowd new calls out of the event loop.

grpc.aio hears of one finished operation for each pass of the loop, in order, and asks for the next
call only when it has heard of the last. If streams sent faster than that, each new call would wait
behind a write from every one of them. A stream that waits for its turn sends a larger chunk.
"""

import asyncio
from collections import deque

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
