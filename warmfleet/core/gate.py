"""Holds new requests back while weights change, and knows when the running ones have ended."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from warmfleet.core.tasks import wait_until


class Gate:
    """Counts the requests in flight, and tells new ones whether they may start.

    The gate itself never blocks: a new request must wait for `opened` before it calls `enter`.
    Work for a request that is inside already may enter a closed gate, so that it can finish.
    """

    def __init__(self) -> None:
        self.num_inside = 0
        self.opened = asyncio.Event()
        self.opened.set()

    @property
    def is_open(self) -> bool:
        """Tells whether new requests may start."""
        return self.opened.is_set()

    def set_open(self, is_open: bool) -> None:
        """Opens the gate, which wakes those who wait for it, or closes it."""
        if is_open:
            self.opened.set()
        else:
            self.opened.clear()

    def enter(self) -> None:
        """Counts one more request in flight."""
        self.num_inside += 1

    def leave(self) -> None:
        """Counts one request fewer in flight."""
        self.num_inside -= 1

    @contextlib.asynccontextmanager
    async def emptied(self) -> AsyncIterator[None]:
        """Closes the gate, waits until nobody is inside, runs the block, and opens it again."""
        # Several callers may wake at one opening, and only the first finds the gate still open.
        while not self.is_open:
            await self.opened.wait()
        self.set_open(False)
        try:
            await wait_until(lambda: not self.num_inside)
            yield
        finally:
            self.set_open(True)
