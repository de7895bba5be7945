"""One engine in the caller's process, behind the interface of a fleet."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from warmfleet.core.errors import UnavailableError, WarmfleetError
from warmfleet.core.options import FAREWELL_S, EngineOptions
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts
from warmfleet.models import Checkpoint, checkpoint_of
from warmfleet.models.source import options_for
from warmfleet.wire.backend import Sink, Ticket
from warmfleet.wire.delivery import Delivery, deliver, error_of
from warmfleet.wire.generation import StepOutput, Submission
from warmfleet.wire.lora import AdapterRegistry, NoAdapters
from warmfleet.wire.reports import EngineNews, WorkerStats
from warmfleet.workers.engine.assembly import assemble_engine
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.engine.lora_keeper import AdapterKeeper
from warmfleet.workers.engine.updates import WeightSwap
from warmfleet.workers.kv.disk import RankDisk
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.kv.transfers import LocalMover

WAVE_SUBMISSIONS = 128


class LocalBackend:
    """Runs requests on an engine in this process. It serves one event loop at a time."""

    def __init__(
        self,
        engine: Engine,
        on_close: Callable[[], None] = lambda: None,
        weights: tuple[WeightSwap, Checkpoint] | None = None,
    ) -> None:
        self.spec = engine.info.spec
        self._engine = engine
        self._weights = weights
        self._on_close = on_close
        self._stats = engine.stats()
        self._deliveries: dict[int, Delivery] = {}
        self._unsent: list[Submission] = []
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self.loop = EngineLoop(engine, self._on_output, self._on_news)
        self.loop.done.add_done_callback(lambda _: self._on_event_loop(self._fail_all))
        self.adapters: AdapterRegistry = NoAdapters()
        room = engine.info.adapters
        if room:
            self.adapters = AdapterKeeper(room, engine.options.lora_memory_gb, [self.loop])
        self.loop.start()

    @classmethod
    def start(cls, options: EngineOptions) -> Self:
        """Loads the model. It blocks, and needs no event loop."""
        # The runners are slow to import, and an engine that is built elsewhere needs none of them.
        from warmfleet.workers.start.build import ALONE, start_runner

        checkpoint = checkpoint_of(options)
        options = options_for(checkpoint, options)
        started = start_runner(options, ALONE, None)
        runner = started.runner
        store = BlockStore(runner, options.host_cache_gb)
        mover = LocalMover(store)
        disk = RankDisk.open(store, options)

        def close() -> None:
            mover.close()
            if disk is not None:
                disk.close()

        engine = assemble_engine(store, mover, options, checkpoint, disk, started.tower)
        return cls(engine, close, (WeightSwap(runner, options, disk, started.tower), checkpoint))

    @property
    def enable_prefix_caching(self) -> bool:
        return self._engine.options.enable_prefix_caching

    def stats(self) -> WorkerStats:
        """Returns the engine's statistics as of its last step."""
        return self._stats

    def submit(self, submission: Submission, sink: Sink) -> Ticket:
        """Queues a submission, whose output goes to `sink`.

        Submissions of one turn of the event loop reach the engine together, which can then put them
        in prefix order. A GPU would idle meanwhile, so it gets them in waves.
        """
        self._event_loop = asyncio.get_running_loop()
        delivery = Delivery(submission, sink, self._cancel)
        self._deliveries[submission.key] = delivery
        if not self._unsent:
            self._event_loop.call_soon(self._send)
        self._unsent.append(submission)
        if self._engine.info.finishes_late and len(self._unsent) == WAVE_SUBMISSIONS:
            self._send()
        return delivery

    async def reset_cache(self) -> None:
        """Empties every tier of the cache."""
        self._send()
        await asyncio.wrap_future(self.loop.reset_cache())

    async def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Ends an order's requests, deletes all that is held of its owners, and counts by place."""
        self._send()
        return await asyncio.wrap_future(self.loop.forget(order))

    async def update_weights(self, model: str, revision: str | None) -> str:
        """Loads new weights, swaps them in between two steps, and returns their version."""
        assert self._weights is not None
        weights, served = self._weights
        staged, _ = await asyncio.to_thread(weights.stage, served, model, revision)
        spec = replace(staged, num_updates=self.spec.num_updates + 1)

        def swap(engine: Engine) -> None:
            engine.expect_weights(spec.num_updates)
            weights.swap()

        # The engine takes calls in order. So an interrupt cannot part the spec from the weights.
        self._send()
        swapped = self.loop.call(swap)
        self.spec = spec
        await asyncio.shield(asyncio.wrap_future(swapped))
        return spec.weights_version

    def close(self) -> None:
        """Stops the engine after its current step, and waits for the disk.

        Requests that have not ended get an `UnavailableError`.
        """
        if self._engine.options.disk_cache_dir is not None:
            with contextlib.suppress(UnavailableError, TimeoutError):
                self.loop.flush().result(FAREWELL_S)
        self.loop.stop()
        self._on_close()

    def _send(self) -> None:
        """Passes the gathered submissions to the engine."""
        submissions = self._unsent
        self._unsent = []
        if submissions:
            self.loop.submit(*submissions)
        if self.loop.done.done():
            self._on_event_loop(self._fail_all)

    def _cancel(self, delivery: Delivery, choice: int | None) -> None:
        self._send()
        self.loop.cancel(delivery.key, choice)
        if choice is None:
            del self._deliveries[delivery.key]

    def _on_news(self, news: EngineNews) -> None:
        self._stats = news.stats

    def _on_output(self, output: StepOutput) -> None:
        self._on_event_loop(lambda: self._deliver(output))

    def _on_event_loop(self, callback: Callable[[], None]) -> None:
        if self._event_loop is not None:
            with contextlib.suppress(RuntimeError):  # A closed loop has nobody left to tell.
                self._event_loop.call_soon_threadsafe(callback)

    def _deliver(self, output: StepOutput) -> None:
        deliver(output, self._deliveries.get, self._deliveries.pop)
        for failure in output.failures:
            self._fail(failure.key, error_of(failure))

    def _fail(self, key: int, error: WarmfleetError) -> None:
        delivery = self._deliveries.pop(key, None)
        if delivery is not None:
            delivery.fail(error)

    def _fail_all(self) -> None:
        cause = self.loop.done.exception()
        message = f"The engine has stopped: {cause!r}." if cause else "The engine has stopped."
        for key in list(self._deliveries):
            self._fail(key, UnavailableError(message))
