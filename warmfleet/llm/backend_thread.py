"""Keeps a backend open on an event loop of its own, for callers that block."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from warmfleet.core.errors import UnavailableError
from warmfleet.core.tasks import first_of
from warmfleet.wire.backend import OwnBackend

_T = TypeVar("_T")
_Opener = Callable[[], contextlib.AbstractAsyncContextManager[OwnBackend]]

_running: set["BackendThread"] = set()


class BackendThread:
    """Opens a backend on a new thread's event loop, and runs other threads' coroutines there.

    The caller's own thread will not do, since it may be running a loop already, as a notebook's is.
    The constructor returns once the backend is open, or raises what opening it raised.
    """

    def __init__(self, open_backend: _Opener) -> None:
        self._loop = asyncio.new_event_loop()
        self._opened: concurrent.futures.Future[OwnBackend] = concurrent.futures.Future()
        self._closing = asyncio.Event()
        # The garbage collector may call `close` on a thread that holds this lock already.
        self._lock = threading.RLock()
        self._is_closed = False
        self._main = self._loop.create_task(self._hold_open(open_backend))
        self._thread = threading.Thread(target=self._run, name="warmfleet-llm", daemon=True)
        _running.add(self)
        self._thread.start()
        try:
            self.backend = self._opened.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Runs `work` on the loop. An interrupt, such as Ctrl-C, cancels it wherever it lands."""
        # This exists before the work is handed over, so no interrupt can come too early to cancel.
        caller_left: concurrent.futures.Future[_T] = concurrent.futures.Future()

        async def run_while_wanted() -> _T:
            return await first_of(work, asyncio.wrap_future(caller_left), self._fail_on_close())

        try:
            with self._lock:
                if self._is_closed:
                    work.close()
                    raise _closed_error()
                outcome = asyncio.run_coroutine_threadsafe(run_while_wanted(), self._loop)
            return outcome.result()
        except concurrent.futures.CancelledError:
            raise _closed_error() from None
        finally:
            caller_left.cancel()

    def close(self, wait: bool = True) -> None:
        """Fails the calls that still run, and closes the backend. Any thread may call it."""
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
        raise _closed_error()

    async def _hold_open(self, open_backend: _Opener) -> None:
        async with open_backend() as backend:
            self._opened.set_result(backend)
            await self._closing.wait()

    def _run(self) -> None:
        """Runs the loop until the backend has closed. This is the thread's whole life."""

        async def wait_for_main() -> None:
            await self._main

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(wait_for_main())
        except BaseException as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)
        finally:
            _running.discard(self)


def _closed_error() -> UnavailableError:
    return UnavailableError("This LLM is closed.")


def _close_all() -> None:
    for thread in list(_running):
        thread.close()


# `atexit` is too late: by then thread pools take no work, and stopping a fleet needs them. These
# hooks run in reverse order, so the pools' own hook has to be registered first. Naming the class
# imports its module, which does that.
_ = concurrent.futures.ThreadPoolExecutor
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
