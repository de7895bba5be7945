"""Holds new requests back while weights change, and knows when the running ones have ended."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from warmfleet.core.tasks import wait_until


class Gate:
    """It only counts. Whoever is not inside already waits for `opened` before it enters."""

    def __init__(self) -> None:
        self.num_inside = 0
        self.opened = asyncio.Event()
        self.opened.set()

    @property
    def is_open(self) -> bool:
        return self.opened.is_set()

    def set_open(self, is_open: bool) -> None:
        if is_open:
            self.opened.set()
        else:
            self.opened.clear()

    def enter(self) -> None:
        self.num_inside += 1

    def leave(self) -> None:
        self.num_inside -= 1

    @contextlib.asynccontextmanager
    async def emptied(self) -> AsyncIterator[None]:
        """Nobody is inside during the block."""
        while not self.is_open:
            await self.opened.wait()
        self.set_open(False)
        try:
            await wait_until(lambda: not self.num_inside)
            yield
        finally:
            self.set_open(True)
