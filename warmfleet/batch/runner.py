"""Sends a plan's requests in order, as many at once as the fleet will take."""

import asyncio
import heapq
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from warmfleet.api.request import Request
from warmfleet.api.results import ModelInfo, RequestOutput
from warmfleet.batch.lines import Record, answer_record, error_record
from warmfleet.batch.output import Output
from warmfleet.batch.plan import Item
from warmfleet.core.errors import (
    ConfigError,
    DeadlineExceededError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    WarmfleetError,
)

# Stops a job before it writes an answer of other weights, or another adapter, than it began with.
#
# Each check raises a `ConfigError`, which ends the job and leaves its output ready to be resumed.


class SameAnswers:
    """Goes by what each answer says of itself.

    Asking the fleet now and then would miss an adapter that is replaced and then put back.
    """

    def __init__(self, first: ModelInfo) -> None:
        self._weights_version = first.weights_version
        self._adapter_digests = {each.name: each.digest for each in first.adapters}

    def check_answer(self, request: Request, result: RequestOutput) -> None:
        if _weights_of(result.weights_version) != _weights_of(self._weights_version):
            raise ConfigError(
                f"The fleet's weights changed from version {self._weights_version} to "
                f"{result.weights_version}, so the job stopped. Its output has only answers of "
                "the first; load those again to resume it, or start over with --overwrite."
            )
        answered_by = result.adapter_digest
        if answered_by and answered_by != self._adapter_digests.get(request.model):
            raise _adapter_changed(request.model, "replaced")

    def check_refusal(self, request: Request, error: InvalidRequestError) -> None:
        """Keeps a line whose adapter has gone from being written off as a bad line."""
        if error.field == "model" and request.model in self._adapter_digests:
            raise _adapter_changed(request.model, "unloaded")


def check_same_model(first: ModelInfo, now: ModelInfo) -> None:
    """Checks a fleet that has been away, and so may have been started anew."""
    if now.fingerprint != first.fingerprint:
        raise ConfigError("The fleet at --address came back with another model.")
    if now.settings_digest != first.settings_digest:
        raise ConfigError(
            "The fleet at --address came back with another chat template or generation config."
        )


def _weights_of(version: str) -> str:
    """Leaves out the count of updates: the same weights may have been loaded again."""
    return version.partition("-")[2]


def _adapter_changed(name: str, how: str) -> ConfigError:
    return ConfigError(
        f"The adapter {name!r} was {how}, so the job stopped. Its output has only answers of the "
        "adapter that it began with; load that again to resume it, or start over with --overwrite."
    )


# Sends a plan's requests in order, as many at once as the fleet will take.

OUTAGE_LIMIT_S = 300.0  # how long the fleet may be away before the job gives up
OUTAGE_PAUSE_S = 2.0
MAX_FAILURES = 1000  # of valid requests, in one run; past that, the fault is the fleet's

_WINDOW_GROWTH = 0.25  # requests, for each answer


class Target(Protocol):
    """The job's own workers, or a running fleet."""

    @property
    def info(self) -> ModelInfo: ...

    async def generate(self, request: Request) -> RequestOutput: ...

    def token_bytes(self, token_id: int) -> bytes:
        """Of the first token of a prompt that was echoed with log-probabilities."""


@dataclass(slots=True)
class Totals:
    """Of this run alone."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    failures: int = 0  # lines that the next run will try again


@dataclass(slots=True)
class _Line:
    item: Item
    results: dict[int, RequestOutput] = field(default_factory=dict)  # by prompt
    has_failed: bool = False


@dataclass(frozen=True, slots=True, order=True)
class _Work:
    """One prompt of one line."""

    turn: int
    prompt: int
    line: _Line = field(compare=False)


class BatchRunner:
    def __init__(
        self,
        target: Target,
        output: Output,
        *,
        model_names: Sequence[str],
        max_concurrency: int,
        max_errors: int | None,
    ) -> None:
        self.totals = Totals()
        self.waiting_for: str | None = None  # why the fleet takes nothing, until it answers again
        self._target = target
        self._output = output
        self._model_names = model_names
        self._adapters = {each.name for each in target.info.adapters}
        self._same_answers = SameAnswers(target.info)
        self._max_concurrency = max_concurrency
        self._max_errors = max_errors
        self._window = float(max_concurrency)
        self._running: dict[asyncio.Task[RequestOutput], _Work] = {}
        self._ended: asyncio.Queue[asyncio.Task[RequestOutput]] = asyncio.Queue()
        self._refused: list[_Work] = []  # a heap, so that they keep their place in the order
        self._failures: list[Record] = []
        self._pause_s = 0.0
        self._away_since_s: float | None = None

    async def run(self, items: Iterator[Item]) -> None:
        """Returns when every item has its record, or there are too many errors."""
        fresh = (
            _Work(turn, prompt, line)
            for turn, line in enumerate(map(_Line, items))
            for prompt in range(len(line.item.requests))
        )
        try:
            while not self._has_too_many_errors() and await self._fill(fresh):
                task = await self._ended.get()
                self._settle(task, self._running.pop(task))
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
        for record in self._failures:  # last, where a resumed job cuts them off
            self._output.write(record)

    def _has_too_many_errors(self) -> bool:
        errors = self._output.tally.errors + len(self._failures)
        return self._max_errors is not None and errors > self._max_errors

    async def _fill(self, fresh: Iterator[_Work]) -> bool:
        """Starts what the window has room for. False when nothing is left to wait for."""
        if self._pause_s and self._running:
            return True  # An answer ends the pause sooner than the clock would.
        if self._pause_s:
            await asyncio.sleep(self._pause_s)
            self._pause_s = 0.0
        while len(self._running) < int(self._window):
            work = heapq.heappop(self._refused) if self._refused else next(fresh, None)
            if work is None:
                break
            if not work.line.has_failed:
                task = asyncio.create_task(self._generate(work))
                task.add_done_callback(self._ended.put_nowait)
                self._running[task] = work
        return bool(self._running)

    async def _generate(self, work: _Work) -> RequestOutput:
        item = work.line.item
        item.pick_model(self._model_names, self._adapters)
        request = item.requests[work.prompt]
        with item.translation.naming_fields():
            try:
                result = await self._target.generate(request)
            except InvalidRequestError as error:
                self._same_answers.check_refusal(request, error)
                raise
        self._same_answers.check_answer(request, result)
        return result

    def _settle(self, task: asyncio.Task[RequestOutput], work: _Work) -> None:
        self.waiting_for = None
        try:
            result = task.result()
        except (InvalidRequestError, GenerationError) as error:
            self._fail(work.line, error)
        except OverloadedError as error:
            self._away_since_s = None
            if not self._running:
                self.waiting_for = f"room at the fleet ({_reason(error)})"
            self._put_back(work, error.retry_after_s)
        except (UnavailableError, DeadlineExceededError) as error:
            self._away_since_s = self._away_since_s or time.monotonic()
            if time.monotonic() - self._away_since_s > OUTAGE_LIMIT_S:
                raise _given_up(error) from None
            self.waiting_for = f"the fleet, {OUTAGE_LIMIT_S:g} s at most ({_reason(error)})"
            self._put_back(work, OUTAGE_PAUSE_S)
        else:
            self._pause_s, self._away_since_s = 0.0, None
            self._window = min(self._window + _WINDOW_GROWTH, self._max_concurrency)
            work.line.results[work.prompt] = result
            if len(work.line.results) == len(work.line.item.requests):
                self._answer(work.line)

    def _put_back(self, work: _Work, pause_s: float) -> None:
        """Narrows the window to what the fleet has taken. Answers widen it again."""
        heapq.heappush(self._refused, work)
        self._window = max(len(self._running), 1)
        self._pause_s = pause_s

    def _answer(self, line: _Line) -> None:
        translation, target = line.item.translation, self._target
        results = [line.results[prompt] for prompt in range(len(line.item.requests))]
        prompts = [result.prompt_token_ids for result in results]
        translation.begin(translation.call.adapter or target.info.name, prompts, target.token_bytes)
        body = translation.whole(results)
        self._output.write(answer_record(line.item.place, translation.call.id, body))
        for usage in (result.usage for result in results):
            self.totals.prompt_tokens += usage.prompt_tokens
            self.totals.cached_tokens += usage.cached_tokens
            self.totals.generated_tokens += usage.completion_tokens

    def _fail(self, line: _Line, error: WarmfleetError) -> None:
        if line.has_failed:
            return
        line.has_failed = True
        record = error_record(line.item.place, error)
        if isinstance(error, InvalidRequestError):
            self._output.write(record)
            return
        self._failures.append(record)
        self.totals.failures += 1
        if self.totals.failures > MAX_FAILURES:
            raise _given_up(error)


def _reason(error: WarmfleetError) -> str:
    return str(error).rstrip(".")


def _given_up(error: WarmfleetError) -> UnavailableError:
    reason = _reason(error)
    return UnavailableError(f"The job stopped ({reason}); the same command will finish the rest.")
