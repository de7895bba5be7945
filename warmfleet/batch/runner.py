"""Sends a plan's requests in order, as many at once as the fleet will take."""

import asyncio
import heapq
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from warmfleet.api.request import Request
from warmfleet.api.results import ModelInfo, RequestOutput
from warmfleet.batch.output import Output
from warmfleet.batch.plan import Item
from warmfleet.batch.records import Record, answer_record, error_record
from warmfleet.core.errors import (
    ConfigError,
    DeadlineExceededError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    WarmfleetError,
)

OUTAGE_LIMIT_S = 300.0  # how long the fleet may be away before the job gives up
OUTAGE_PAUSE_S = 2.0
MAX_FAILURES = 1000  # of valid requests, in one run; past that, the fault is the fleet's

_WINDOW_GROWTH = 0.25  # requests, for each answer


class Target(Protocol):
    """Runs a job's requests: on workers of its own, or on a running fleet."""

    @property
    def info(self) -> ModelInfo:
        """Returns the model as it was when the job began."""

    async def generate(self, request: Request) -> RequestOutput:
        """Runs one request to its end."""

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes of the first token of a prompt echoed with log-probabilities."""


@dataclass(slots=True)
class Totals:
    """Counts what this run did, without the runs that it resumes."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    failures: int = 0  # lines that the next run will try again
    elapsed_s: float = 0.0


@dataclass(slots=True)
class _Line:
    """Collects the results of one line, which may have several prompts."""

    item: Item
    results: dict[int, RequestOutput] = field(default_factory=dict)  # by prompt
    has_failed: bool = False


@dataclass(frozen=True, slots=True, order=True)
class _Work:
    """Names one prompt of one line. Instances sort in the order in which they are to be sent."""

    turn: int  # its line's position in the plan's order
    prompt: int  # its position among the line's prompts
    line: _Line = field(compare=False)


class _SameModelCheck:
    """Stops a job before it writes an answer of other weights, or another adapter, than its first.

    Each check raises a `ConfigError`, which ends the job and leaves its output ready to be resumed.
    It goes by what each answer says of itself: asking the fleet now and then would miss an adapter
    that is replaced and then put back.
    """

    def __init__(self, first: ModelInfo) -> None:
        self._weights_version = first.weights_version
        self._adapter_digests = {each.name: each.digest for each in first.adapters}

    def check_answer(self, request: Request, result: RequestOutput) -> None:
        """Raises if an answer came from other weights, or from another version of its adapter."""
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
        """Keeps a line whose model or adapter has gone from being written off as a bad line."""
        if error.field == "model" and request.model in self._adapter_digests:
            raise _adapter_changed(request.model, "unloaded")
        if error.field == "model" and not request.model:
            raise ConfigError("The fleet at --address no longer serves the job's model.")


def check_same_model(first: ModelInfo, now: ModelInfo) -> None:
    """Raises if a fleet that was away has come back with another model or other settings."""
    if now.fingerprint != first.fingerprint:
        raise ConfigError("The fleet at --address came back with another model.")
    if now.settings_digest != first.settings_digest:
        raise ConfigError(
            "The fleet at --address came back with another chat template or generation config."
        )


def _weights_of(version: str) -> str:
    """Returns a version without its count of updates: the same weights may be loaded again."""
    return version.partition("-")[2]


def _adapter_changed(name: str, how: str) -> ConfigError:
    return ConfigError(
        f"The adapter {name!r} was {how}, so the job stopped. Its output has only answers of the "
        "adapter that it began with; load that again to resume it, or start over with --overwrite."
    )


class BatchRunner:
    """Keeps a window of requests in flight, and writes each line's record when it ends.

    The window works as TCP's does. It starts at `max_concurrency`. When the fleet refuses a
    request, it shrinks to those that are still running, and every four answers widen it by one.
    Refused requests are sent again before any new one, so the prefix order holds.
    """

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
        self._same_model = _SameModelCheck(target.info)
        self._max_concurrency = max_concurrency
        self._max_errors = max_errors
        self._window = float(max_concurrency)
        self._running: dict[asyncio.Task[RequestOutput], _Work] = {}
        self._ended: asyncio.Queue[asyncio.Task[RequestOutput]] = asyncio.Queue()
        self._refused: list[_Work] = []  # a heap, so that they keep their place in the order
        self._failures: list[Record] = []
        self._pause_s = 0.0  # before the next request is sent
        self._away_since_s: float | None = None  # when the fleet was first found unreachable

    async def run(self, items: Iterator[Item]) -> None:
        """Runs the items, until every one has its record or there are too many errors."""
        fresh = (
            _Work(turn, prompt, line)
            for turn, line in enumerate(map(_Line, items))
            for prompt in range(len(line.item.requests))
        )
        try:
            while not self._has_too_many_errors():
                await self._fill_window(fresh)
                if not self._running:
                    break
                task = await self._ended.get()
                self._take_outcome(task, self._running.pop(task))
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
        for record in self._failures:  # last, where a resumed job cuts them off
            self._output.write(record)

    def _has_too_many_errors(self) -> bool:
        errors = self._output.tally.errors + len(self._failures)
        return self._max_errors is not None and errors > self._max_errors

    async def _fill_window(self, fresh: Iterator[_Work]) -> None:
        """Starts as many requests as the window has room for, after any pause that is due."""
        if self._pause_s and self._running:
            return  # An answer ends the pause sooner than the clock would.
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

    async def _generate(self, work: _Work) -> RequestOutput:
        """Runs one prompt, and checks that the job's own model answered it."""
        item = work.line.item
        item.pick_model(self._model_names, self._adapters)
        request = item.requests[work.prompt]
        with item.translation.naming_fields():
            try:
                result = await self._target.generate(request)
            except InvalidRequestError as error:
                self._same_model.check_refusal(request, error)
                raise
        self._same_model.check_answer(request, result)
        return result

    def _take_outcome(self, task: asyncio.Task[RequestOutput], work: _Work) -> None:
        """Handles a request that has ended: with an answer, an error, or a call to try later."""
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
            if self._away_since_s is None:
                self._away_since_s = time.monotonic()
            if time.monotonic() - self._away_since_s > OUTAGE_LIMIT_S:
                raise _given_up(error) from None
            self.waiting_for = f"the fleet, {OUTAGE_LIMIT_S:g} s at most ({_reason(error)})"
            self._put_back(work, OUTAGE_PAUSE_S)
        else:
            self._pause_s = 0.0
            self._away_since_s = None
            self._window = min(self._window + _WINDOW_GROWTH, self._max_concurrency)
            work.line.results[work.prompt] = result
            if len(work.line.results) == len(work.line.item.requests):
                self._answer(work.line)

    def _put_back(self, work: _Work, pause_s: float) -> None:
        """Queues a refused request again, and narrows the window to what the fleet has taken."""
        heapq.heappush(self._refused, work)
        self._window = max(len(self._running), 1)
        self._pause_s = pause_s

    def _answer(self, line: _Line) -> None:
        """Writes the record of a line whose prompts have all been answered."""
        translation = line.item.translation
        target = self._target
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
        """Records a line's first error: at once if the line is at fault, else at the end."""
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
    """Returns the error that ends a job because of the fleet, and says that it can resume."""
    reason = _reason(error)
    return UnavailableError(f"The job stopped ({reason}); the same command will finish the rest.")
