"""The engine's thread, and the ways in which other threads reach it."""

import asyncio
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from warmfleet.core.arrays import Floats, Hashes
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, Owner
from warmfleet.core.work_clock import WorkClock
from warmfleet.models.lora import unpack_adapter
from warmfleet.wire.generation import ImageName, RequestKey, StepOutput, Submission
from warmfleet.wire.reports import EngineNews, WorkerStats
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.kv.disk_format import Deletion
from warmfleet.workers.kv.disk_runs import DeletedFiles
from warmfleet.workers.kv.leases import Lease

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class _Task(NamedTuple):
    """Work for the engine's thread."""

    run: Callable[[], None]
    future: Future[Any] | None  # is failed if the work never runs


class EngineLoop:
    """Steps an engine on a thread of its own, and passes other threads' calls to it.

    Every method is thread-safe, and takes effect between steps, in the order of the calls. After
    the thread has ended, submissions are dropped and futures fail with `UnavailableError`.

    The callbacks run on the engine's thread. News comes before the output of the same step, so that
    the index hears of a block before anyone who saw the answer can ask for it again.
    """

    def __init__(
        self,
        engine: Engine,
        on_output: Callable[[StepOutput], object],
        on_news: Callable[[EngineNews], object],
        *,
        on_thread_start: Callable[[], None] | None = None,
        step_clock: WorkClock | None = None,
    ) -> None:
        """Pass a `step_clock` that the runner pauses, if its steps wait for other workers."""
        self._engine = engine
        self._on_output = on_output
        self._on_news = on_news
        self._on_thread_start = on_thread_start
        self._inbox: deque[_Task] = deque()
        self._lock = threading.Lock()
        self._is_open = True
        self._awake = threading.Event()
        self._step_clock = step_clock or WorkClock()
        self._last_stats: WorkerStats | None = None
        self._thread = threading.Thread(target=self._run, name="warmfleet-engine", daemon=True)
        self.done: Future[None] = Future()  # holds the exception, if the thread died of one
        self.done.set_running_or_notify_cancel()
        self.num_resets = 0  # of the cache, counted when each begins
        engine.wake = self._awake.set

    def start(self) -> None:
        """Starts the engine's thread."""
        self._thread.start()

    def stop(self, timeout_s: float | None = None) -> None:
        """Cancels everything once the current step is over, and waits for that."""
        with self._lock:
            self._is_open = False
        self._awake.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(timeout_s)

    @property
    def step_age_s(self) -> float:
        """How long the current step has run, less its waits for other workers; 0 while idle."""
        return self._step_clock.age_s

    def submit(self, *submissions: Submission) -> None:
        """Queues submissions, all between the same two steps."""

        def submit_all() -> None:
            for submission in submissions:
                self._engine.submit(submission)

        self._post(submit_all)

    def cancel(self, key: RequestKey, choice: int | None = None) -> None:
        """Drops one choice of a request, or all of them."""
        self._post(lambda: self._engine.cancel(key, choice))

    def call(self, function: Callable[[Engine], _T]) -> Future[_T]:
        """Calls a function with the engine, on the engine's thread."""
        future: Future[_T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(self._engine))
                except Exception as error:
                    future.set_exception(error)

        self._post(run, future)
        return future

    def lend(self, hashes: Hashes, wait_s: float = 0.0) -> Future[Lease]:
        """Pins the leading blocks of `hashes` for a peer.

        Cancelling the future ends the wait, and pins nothing. With no wait, it may be answered
        during a step, and so ahead of earlier calls.
        """
        answer: Future[Lease] = Future()

        def ask() -> None:
            self._engine.lend(hashes, wait_s, answer)

        if wait_s or not self._engine.lend_meanwhile(hashes, answer):
            self._post(ask, answer)
        return answer

    def give_back(self, lease_id: int) -> Future[bool]:
        """Ends a lease, and resolves to whether it held.

        That it has held is known at once, though its blocks are let go between steps.
        """
        has_held = self._engine.is_lent(lease_id)
        returned = self.call(lambda engine: engine.give_back(lease_id))
        if has_held:
            returned = Future()
            returned.set_result(True)
        return returned

    def last_image_rows(self, name: ImageName, num_rows: int) -> Floats:
        """Returns the last rows of a tower's output for a peer, at once and so during a step."""
        return self._engine.last_image_rows(name, num_rows)

    async def add_adapter(self, packed: bytes) -> None:
        """Gives the engine an adapter. With `keep_adapters`, this makes the loop an
        `AdapterHolder`.
        """
        adapter = unpack_adapter(packed)
        await asyncio.wrap_future(self.call(lambda engine: engine.add_adapter(adapter)))

    async def keep_adapters(self, digests: set[str]) -> set[str]:
        """Drops other adapters unless requests use them. Returns all that requests use."""
        return await asyncio.wrap_future(self.call(lambda engine: engine.keep_adapters(digests)))

    def reset_cache(self) -> Future[None]:
        """Empties every tier. It resolves after `on_news` has had the removals."""

        def reset(engine: Engine, done: Future[None]) -> None:
            self.num_resets += 1
            emptied = Future[None]()
            engine.reset_cache(emptied)
            self._tell_news()
            emptied.add_done_callback(lambda _: _pass_on(emptied, done))

        return self._begin(reset)

    def forget(
        self, order: ForgetOrder, before_unix_s: float = math.inf
    ) -> Future[ForgottenCounts]:
        """Does `Engine.forget`. It resolves after `on_news` has had the removals from memory."""

        def forget(engine: Engine, done: Future[ForgottenCounts]) -> None:
            forgotten = Future[ForgottenCounts]()
            engine.forget(order, forgotten, before_unix_s)
            self._tell(engine.take_output())
            forgotten.add_done_callback(lambda _: _pass_on(forgotten, done))

        return self._begin(forget)

    def delete_files(self, deletions: Sequence[Deletion]) -> Future[DeletedFiles]:
        """Deletes some owners' files from the disk, if there is one."""
        return self._begin(lambda engine, done: engine.delete_files(deletions, done))

    def expect_weights(self, num_updates: int) -> Future[None]:
        """Drops all that came of the weights so far, before new ones are swapped in."""
        return self.call(lambda engine: engine.expect_weights(num_updates))

    def flush(self) -> Future[None]:
        """Resolves once all that is due on the disk has been written."""
        return self._begin(Engine.flush)

    def adopt(self, address: str, prefix: Hashes, owner: Owner) -> Future[int]:
        """Pulls a leaving peer's prefix into the cache, and resolves to the count of new blocks."""
        return self._begin(lambda engine, done: engine.adopt(address, prefix, owner, done))

    def report(self, snapshot: bool = False, digest: bool = False) -> Future[None]:
        """Has `on_news` called, even if nothing has changed."""

        def tell(engine: Engine) -> None:
            self._on_news(engine.take_news(snapshot, digest))

        return self.call(tell)

    def _begin(self, work: Callable[[Engine, Future[_T]], None]) -> Future[_T]:
        """Posts work that resolves its future in a later step."""
        done: Future[_T] = Future()

        def begin() -> None:
            if done.set_running_or_notify_cancel():
                work(self._engine, done)

        self._post(begin, done)
        return done

    def _post(self, action: Callable[[], None], future: Future[Any] | None = None) -> None:
        with self._lock:
            is_open = self._is_open
            if is_open:
                self._inbox.append(_Task(action, future))
        if is_open:
            self._awake.set()
        else:
            _refuse(future)

    def _run(self) -> None:
        try:
            try:
                self._serve()
            finally:
                self._shut()
        except BaseException as error:
            _log.exception("The engine's thread died")
            self.done.set_exception(error)
        else:
            self.done.set_result(None)

    def _serve(self) -> None:
        engine = self._engine
        if self._on_thread_start is not None:
            self._on_thread_start()
        while True:
            # Cleared before the work is looked at, so that no wake-up is lost.
            self._awake.clear()
            if not self._is_open:
                return
            self._step_clock.start()
            if self._inbox:
                # Only what is there now, so that a flood of input cannot hold off the step.
                for _ in range(len(self._inbox)):
                    self._inbox.popleft().run()
                self._tell(engine.take_output())
            self._tell(engine.step(self._tell_news))
            if not engine.is_busy:
                self._step_clock.stop()
                self._awake.wait(engine.idle_timeout_s)

    def _tell(self, output: StepOutput) -> None:
        self._tell_news()
        if not output.is_empty:
            self._on_output(output)

    def _tell_news(self) -> None:
        """Passes the news on, unless nothing has changed."""
        news = self._engine.take_news()
        has_items = len(news.events) or news.is_snapshot or news.accepted or news.settled
        if has_items or news.stats != self._last_stats:
            self._last_stats = news.stats
            self._on_news(news)

    def _shut(self) -> None:
        with self._lock:
            self._is_open = False
        self._step_clock.stop()
        while self._inbox:
            _refuse(self._inbox.popleft().future)
        self._engine.close()


def _pass_on(source: Future[_T], target: Future[_T]) -> None:
    """Ends `target` in the way that `source` has ended."""
    error = source.exception()
    if error is None:
        target.set_result(source.result())
    else:
        target.set_exception(error)


def _refuse(future: Future[Any] | None) -> None:
    if future is not None and future.set_running_or_notify_cancel():
        future.set_exception(UnavailableError("The engine has stopped."))
