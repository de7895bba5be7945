"""Keeps a backend open on an event loop of its own, for callers that block."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from warmfleet.core.errors import UnavailableError
from warmfleet.core.tasks import first_of
from warmfleet.messages.backend import OwnBackend

_T = TypeVar("_T")
Opener = Callable[[], contextlib.AbstractAsyncContextManager[OwnBackend]]

_open_hosts: set["Host"] = set()


class Host:
    """The caller's thread may have a loop of its own, as a notebook's has."""

    def __init__(self, open_backend: Opener) -> None:
        self._loop = asyncio.new_event_loop()
        self._opened: concurrent.futures.Future[OwnBackend] = concurrent.futures.Future()
        self._closing = asyncio.Event()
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
        """Runs `work` on the loop. An interrupt, such as Ctrl-C, cancels it wherever it lands."""
        caller_left: concurrent.futures.Future[_T] = concurrent.futures.Future()

        async def attend() -> _T:
            return await first_of(work, asyncio.wrap_future(caller_left), self._fail_on_close())

        try:
            with self._lock:
                if self._is_closed:
                    work.close()
                    raise _closed()
                outcome = asyncio.run_coroutine_threadsafe(attend(), self._loop)
            return outcome.result()
        except concurrent.futures.CancelledError:
            raise _closed() from None
        finally:
            caller_left.cancel()

    def close(self, wait: bool = True) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                with contextlib.suppress(RuntimeError):  # After a failed start the loop is closed.
                    self._loop.call_soon_threadsafe(self._stop)
        if wait:
            self._thread.join()

    def _stop(self) -> None:
        self._closing.set()
        if not self._opened.done():
            self._main.cancel()

    async def _fail_on_close(self) -> NoReturn:
        await self._closing.wait()
        raise _closed()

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


def _closed() -> UnavailableError:
    return UnavailableError("This LLM is closed.")


def _close_all() -> None:
    for host in list(_open_hosts):
        host.close()


# `atexit` is too late: by then thread pools take no work, and stopping a fleet needs them. These
# hooks run in reverse order, so the pools' own hook has to be registered first.
_ = concurrent.futures.ThreadPoolExecutor
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
