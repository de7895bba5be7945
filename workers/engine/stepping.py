"""Runs the scheduler's steps on the model, and times them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from warmfleet.core.errors import GenerationError, RunnerBrokenError
from warmfleet.core.rate import Rate
from warmfleet.workers.engine.lora_loading import HeldAdapters
from warmfleet.workers.runner.base import Launch, Runner, RunnerInfo, run_step
from warmfleet.workers.runner.plan import NO_RULES, StepPlan, StepResult
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.head_drafter import DraftPass, RunHead
from warmfleet.workers.scheduler.scheduler import Scheduler
from warmfleet.workers.scheduler.step import Step

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

# A step with this many prompt tokens takes much longer than one that decodes, and times a prefill.
LONG_PREFILL_TOKENS = 32


class _StepFailedError(Exception):
    """Says that a step has to be undone. Its cause is what the runner raised."""


class _Collected(NamedTuple):
    """A step that has been committed, and when the device began it."""

    step: Step
    began_s: float


def _must_clear_blocks(info: RunnerInfo, has_disk: bool) -> bool:
    """Says whether a block must be zeroed before use, lest an earlier sequence's bytes escape.

    Cache groups share one size of block, so most leave a part of theirs unwritten. No step reads
    that part. But in a file it would outlive a forget of the earlier sequence's owner. And a worker
    whose weights lack the fleet's head lends blocks to others, which do read the head's part.
    """
    spec = info.spec
    lacks_head = spec.head_bytes > 0 and not info.has_head
    return lacks_head or (has_disk and bool(spec.groups.tails))


class Stepper:
    """Launches each planned step, and commits it or undoes it.

    With a runner that finishes late, each step is launched before the one before it is collected,
    so that the device always has work queued while Python plans, commits and delivers:

        launch(2), collect(1), sample(2), launch(3), collect(2), sample(3), ...

    Sampling comes after the earlier step is collected, since its masks depend on the last token.
    """

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        adapters: HeldAdapters,
        prefill_rate: Rate,
        clock: Callable[[], float],
        has_disk: bool,
    ) -> None:
        self.decode_rate = Rate()
        self.num_computed_prompt_tokens = 0
        self._runner = runner
        self._scheduler = scheduler
        self._adapters = adapters
        self._prefill_rate = prefill_rate
        self._clock = clock
        self._clears_blocks = _must_clear_blocks(runner.info, has_disk)
        self._launched: Launch | None = None  # sampled, and not yet collected
        self._began_s = 0.0  # when the device came to the oldest step in flight
        self._last: _Collected | None = None  # until a pause
        # The engine's thread holds this at all times, except while it waits for the model.
        self._pools_lock = threading.Lock()
        self._pools_lock.acquire()

    def run(self, step: Step | None) -> None:
        """Launches `step`, if there is one, and collects a step as far as the runner allows."""
        try:
            self._launch_and_collect(step)
        except _StepFailedError as failure:
            self._undo(failure.__cause__)

    def pause(self) -> None:
        """Notes that nothing runs, so that the time until the next step counts towards none."""
        self._last = None

    @contextlib.contextmanager
    def try_pools(self) -> Iterator[bool]:
        """Lets another thread use the pools, if the engine's thread is waiting for the model.

        It yields whether that is so, and never blocks.
        """
        is_acquired = self._pools_lock.acquire(blocking=False)
        try:
            yield is_acquired
        finally:
            if is_acquired:
                self._pools_lock.release()

    def close(self) -> None:
        """Waits until the device has finished the step in flight, and ignores how that ends."""
        if self._launched is not None:
            with contextlib.suppress(Exception):
                self._launched.result()

    def _launch_and_collect(self, step: Step | None) -> None:
        earlier = self._launched
        self._launched = None
        if earlier is None:
            self._began_s = self._clock()
        try:
            launch = None if step is None else self._launch(step)
        except _StepFailedError:
            if earlier is not None:  # It does not depend on its successor.
                self._collect(earlier)
            raise
        if earlier is not None:
            self._collect(earlier, successor=launch)
        if launch is None:
            return
        _attempt(launch.sample, self._scheduler.rules())
        if self._runner.info.finishes_late:
            self._launched = launch
        else:
            self._collect(launch)

    def _launch(self, step: Step) -> Launch:
        plan = step.plan
        if plan.adapters is not None:
            _attempt(self._adapters.load, plan.adapters)
        if self._clears_blocks and len(plan.token_ids):
            spec = self._runner.info.spec
            if len(begun := plan.begun_blocks(spec.block_size, spec.groups.has_full)):
                plan = replace(plan, cleared_blocks=begun)
        return self._await_model(self._runner.launch, plan)

    def _collect(self, launch: Launch, successor: Launch | None = None) -> None:
        """Waits for the oldest step's result, and commits it."""
        step = self._scheduler.oldest_step
        assert step is not None
        try:
            result = self._await_model(launch.result)
            _attempt(self._check, step, result)
        except _StepFailedError:
            if successor is not None:  # It must be over before its blocks are handed out again.
                with contextlib.suppress(_StepFailedError):
                    _attempt(successor.sample, NO_RULES)
                    _attempt(successor.result)
            raise
        self._time(step)
        self._scheduler.commit(result)
        if not step.is_idle:
            self.num_computed_prompt_tokens += step.num_prompt_tokens

    def _time(self, step: Step) -> None:
        """Updates the rates from a step that has just ended, which is when the next one begins."""
        began_s = self._began_s
        self._began_s = self._clock()
        if self._last is not None:
            self._scheduler.note_step_time(self._last.step, began_s - self._last.began_s)
        self._last = _Collected(step, began_s)
        seconds = self._began_s - began_s
        self._scheduler.note_run_time(step, seconds)
        num_tokens = len(step.plan.token_ids)
        if step.num_prompt_tokens >= LONG_PREFILL_TOKENS:
            self._prefill_rate.add(num_tokens, seconds)
        elif not step.num_prompt_tokens and num_tokens == len(step.rows):
            self.decode_rate.add(num_tokens, seconds)

    def _await_model(self, work: Callable[..., _T], *arguments: object) -> _T:
        self._pools_lock.release()
        try:
            return _attempt(work, *arguments)
        finally:
            self._pools_lock.acquire()

    def _undo(self, error: BaseException | None) -> None:
        failed = self._scheduler.oldest_step
        assert failed is not None
        _log.error("A model step failed", exc_info=error, extra={"num_sequences": len(failed.rows)})
        self._scheduler.undo(f"The model step failed: {type(error).__name__}: {error}")

    def _check(self, step: Step, result: StepResult) -> None:
        """Refuses bad tokens. Each is the next step's input, where no kernel checks its bounds."""
        if len(result.token_ids) != len(step.samples.rows):
            raise GenerationError("The runner did not sample one token for each row.")
        if not kernels.all_below(result.token_ids, self._runner.info.vocab_size):
            raise GenerationError("The runner sampled a token outside the vocabulary.")


def head_passes(runner: Runner, clock: Callable[[], float]) -> RunHead | None:
    """Returns what runs and times a pass of the runner's prediction head, if it has one."""
    if not runner.info.has_head:
        return None

    def run_pass(plan: StepPlan) -> DraftPass | None:
        began_s = clock()
        try:
            result = _attempt(run_step, runner, plan)
        except _StepFailedError as failure:  # It has written nothing that a step would keep.
            _log.error("A pass of the prediction head failed", exc_info=failure.__cause__)
            return None
        # A guess is a step's input, where no kernel checks its bounds.
        if not kernels.all_below(result.token_ids, runner.info.vocab_size):
            return None
        assert result.logprobs is not None
        return DraftPass(result.token_ids, result.logprobs.chosen, clock() - began_s)

    return run_pass


def _attempt(work: Callable[..., _T], *arguments: object) -> _T:
    """Calls into the runner, and turns what it raises into a failure of the step."""
    try:
        return work(*arguments)
    except RunnerBrokenError:
        raise  # No request is at fault, and none can run here again.
    except Exception as error:
        raise _StepFailedError from error
