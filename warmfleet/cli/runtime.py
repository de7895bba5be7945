"""What long-running commands share: an event loop that heeds signals, and a progress line."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop
from rich.console import Console
from rich.text import Text


class Interrupt:
    """Cancels the command on SIGINT or SIGTERM, unless it is in `wait`, which then returns."""

    def __init__(self) -> None:
        self._task = asyncio.current_task()
        self._waiting = False
        self._arrived = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.arrive)

    async def wait(self) -> None:
        """Waits for a signal. A second one cancels the command, and so cuts a drain short."""
        self._waiting = True
        try:
            await self._arrived.wait()
        finally:
            self._waiting = False

    def arrive(self) -> None:
        """Acts as either signal does."""
        self._arrived.set()
        if not self._waiting and self._task is not None and not self._task.cancelling():
            self._task.cancel()


def run(command: Callable[[Interrupt], Coroutine[Any, Any, None]]) -> None:
    """Runs `command` on an event loop. If a signal cancels it, the exit status is 130."""

    async def main() -> None:
        await command(Interrupt())

    try:
        uvloop.run(main())
    except asyncio.CancelledError:
        raise SystemExit(130) from None


class Progress:
    """Shows the message that it is called with: beside a spinner, or in a log as a new line."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._spinner = self._console.status("")
        self._started_at = time.monotonic()
        self._message = ""

    @property
    def elapsed_s(self) -> float:
        """Returns the time since this was made."""
        return time.monotonic() - self._started_at

    def __call__(self, message: str) -> None:
        if message == self._message:
            return
        self._message = message
        if self._console.is_terminal:
            self._spinner.update(Text(message))
            self._spinner.start()
        else:
            self._console.print(Text(f"[{self.elapsed_s:5.1f} s] {message}"))

    def close(self) -> None:
        """Takes the spinner off the terminal."""
        self._spinner.stop()
