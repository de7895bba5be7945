"""Keeps a backend open on an event loop of its own, for callers that block."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from warmfleet.core.errors import UnavailableError
from warmfleet.messages.backend import Backend

_T = TypeVar("_T")
Opener = Callable[[], contextlib.AbstractAsyncContextManager[Backend]]

_open_hosts: set["Host"] = set()


class Host:
    """The caller's thread may have a loop of its own, as a notebook's has."""

    def __init__(self, open_backend: Opener) -> None:
        self._loop = asyncio.new_event_loop()
        self._opened: concurrent.futures.Future[Backend] = concurrent.futures.Future()
        self._closing = asyncio.Event()
        self._calls: set[concurrent.futures.Future[Any]] = set()
        self._lock = threading.RLock()
        self._is_closed = False
        self._main = self._loop.create_task(self._hold(open_backend))
        self._thread = threading.Thread(target=self._run, name="warmfleet-llm", daemon=True)
        _open_hosts.add(self)
        self._thread.start()
        try:
            self.backend = self._opened.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Runs `work` on the loop. An interrupt, such as Ctrl-C, cancels it."""
        with self._lock:
            if self._is_closed:
                work.close()
                raise UnavailableError("This LLM is closed.")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            self._calls.add(future)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise UnavailableError("This LLM was closed.") from None
        finally:
            future.cancel()
            self._calls.discard(future)

    def close(self, wait: bool = True) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                for future in list(self._calls):
                    future.cancel()
                with contextlib.suppress(RuntimeError):  # After a failed start the loop is closed.
                    self._loop.call_soon_threadsafe(self._stop)
        if wait:
            self._thread.join()

    def _stop(self) -> None:
        self._closing.set()
        if not self._opened.done():
            self._main.cancel()

    async def _hold(self, open_backend: Opener) -> None:
        async with open_backend() as backend:
            self._opened.set_result(backend)
            await self._closing.wait()

    def _run(self) -> None:
        async def wait() -> None:
            await self._main

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(wait())
        except BaseException as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)
        finally:
            _open_hosts.discard(self)


def _close_all() -> None:
    for host in list(_open_hosts):
        host.close()


# `atexit` is too late: by then thread pools take no work, and stopping a fleet needs them. These
# hooks run in reverse order, so the pools' own hook has to be registered first.
_ = concurrent.futures.ThreadPoolExecutor
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
