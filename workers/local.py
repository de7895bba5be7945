"""One engine in the caller's process, behind the interface of a fleet."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from warmfleet.checkpoint import open_checkpoint
from warmfleet.core.errors import (
    GenerationError,
    InvalidRequestError,
    UnavailableError,
    WarmfleetError,
)
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.messages.backend import Sink, Ticket
from warmfleet.messages.generation import Failure, RequestKey, StepOutput, Submission
from warmfleet.messages.reports import EngineNews, WorkerStats
from warmfleet.workers.block_store import BlockStore, LocalMover
from warmfleet.workers.engine import Engine
from warmfleet.workers.grammar import Grammars
from warmfleet.workers.loop import EngineLoop


@dataclass(slots=True)
class _Stream:
    backend: "LocalBackend"
    key: RequestKey
    sink: Sink
    choices: set[int]  # that have not ended

    def cancel(self, choice: int | None = None) -> None:
        if self.choices and (choice is None or choice in self.choices):
            self.backend._cancel(self, choice)


class LocalBackend:
    """Serves one event loop at a time."""

    def __init__(self, engine: Engine, on_close: Callable[[], None] = lambda: None) -> None:
        self._engine = engine
        self._on_close = on_close
        self._stats = engine.stats()
        self._streams: dict[RequestKey, _Stream] = {}
        self._unsent: list[Submission] = []
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self.loop = EngineLoop(engine, self._on_output, self._on_news)
        self.loop.done.add_done_callback(lambda _: self._on_event_loop(self._fail_all))
        self.loop.start()

    @classmethod
    def start(cls, options: EngineOptions) -> Self:
        """Loads the model. It blocks, and needs no event loop."""
        from warmfleet.workers.runner.build import build_runner

        checkpoint = open_checkpoint(options.model, options.revision)
        runner = build_runner(options)
        store = BlockStore(runner, options.host_cache_gb)
        mover = LocalMover(store)
        grammars = Grammars(checkpoint.folder, runner.info.vocab_size, checkpoint.eos_token_ids)
        engine = Engine(runner, options, mover, store.num_host_slots, grammars=grammars)
        return cls(engine, mover.close)

    @property
    def spec(self) -> FleetSpec:
        return self._engine.info.spec

    @property
    def enable_prefix_caching(self) -> bool:
        return self._engine.options.enable_prefix_caching

    def stats(self) -> WorkerStats:
        """As of the last step."""
        return self._stats

    def submit(self, submission: Submission, sink: Sink) -> Ticket:
        """Submissions of one turn of the event loop reach the engine together."""
        self._event_loop = asyncio.get_running_loop()
        choices = {choice.index for choice in submission.choices}
        stream = self._streams[submission.key] = _Stream(self, submission.key, sink, choices)
        if not self._unsent:
            self._event_loop.call_soon(self._send)
        self._unsent.append(submission)
        return stream

    async def reset_cache(self) -> None:
        self._send()
        await asyncio.wrap_future(self.loop.reset_cache())

    def close(self) -> None:
        """Waits for the current step. Requests that have not ended get an `UnavailableError`."""
        self.loop.stop()
        self._on_close()

    def _send(self) -> None:
        submissions, self._unsent = self._unsent, []
        if submissions:
            self.loop.submit(*submissions)
        if self.loop.done.done():
            self._on_event_loop(self._fail_all)

    def _cancel(self, stream: _Stream, choice: int | None) -> None:
        self._send()
        self.loop.cancel(stream.key, choice)
        self._forget(stream, choice)

    def _forget(self, stream: _Stream, choice: int | None) -> None:
        stream.choices -= stream.choices if choice is None else {choice}
        if not stream.choices:
            del self._streams[stream.key]

    def _on_news(self, news: EngineNews) -> None:
        self._stats = news.stats

    def _on_output(self, output: StepOutput) -> None:
        self._on_event_loop(lambda: self._deliver(output))

    def _on_event_loop(self, callback: Callable[[], None]) -> None:
        if self._event_loop is not None:
            with contextlib.suppress(RuntimeError):  # A closed loop has nobody left to tell.
                self._event_loop.call_soon_threadsafe(callback)

    def _deliver(self, output: StepOutput) -> None:
        find = self._streams.get
        for start in output.starts:
            if stream := find(start.key):
                stream.sink.on_start(start)
        columns = output.keys.tolist(), output.choices.tolist(), output.token_ids.tolist()
        for row, (key, choice, token_id) in enumerate(zip(*columns, strict=True)):
            if (stream := find(key)) and choice in stream.choices:
                stream.sink.on_token(choice, token_id, output.logprobs.get(row))
        for end in output.ends:
            if (stream := find(end.key)) and end.choice in stream.choices:
                self._forget(stream, end.choice)
                stream.sink.on_end(end.choice, end.reason)
        for failure in output.failures:
            self._fail(failure.key, _error_of(failure))

    def _fail(self, key: RequestKey, error: WarmfleetError) -> None:
        if stream := self._streams.get(key):
            self._forget(stream, None)
            stream.sink.on_error(error)

    def _fail_all(self) -> None:
        cause = self.loop.done.exception()
        for key in list(self._streams):
            error = UnavailableError(f"The engine has stopped{f': {cause!r}' if cause else ''}.")
            self._fail(key, error)


def _error_of(failure: Failure) -> WarmfleetError:
    if failure.invalid_field is None:
        return GenerationError(failure.message)
    return InvalidRequestError(failure.invalid_field, failure.message)
