"""What an engine needs from a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from warmfleet.checkpoint import Checkpoint
from warmfleet.checkpoint.adapter import Adapter
from warmfleet.core.spec import FleetSpec
from warmfleet.workers.models.adapters import AdapterRoom
from warmfleet.workers.runner.blocks import BlockMemory
from warmfleet.workers.runner.plan import NO_RULES, LogitRules, StepPlan, StepResult


class RunnerBrokenError(Exception):
    """No later step can succeed either, so the fault is the worker's and not a request's."""


@dataclass(frozen=True, slots=True)
class RunnerInfo:
    """What a runner settled on, once it had seen the model and the device."""

    spec: FleetSpec
    vocab_size: int
    num_blocks: int
    block_bytes: int  # keys and values of one block, over all layers, on this rank
    max_num_batched_tokens: int
    description: str  # device, dtype and back end, for people
    finishes_late: bool = False  # `launch` returns while the step runs, so steps can overlap
    adapters: AdapterRoom | None = None  # with `--enable-lora`


class Launch(Protocol):
    """A step whose model is running or has run. A call that raises leaves nothing running."""

    def sample(self, rules: LogitRules) -> None:
        """Call it once, before the next step is launched."""

    def result(self) -> StepResult:
        """Waits for the step. The next one may have been launched."""


class FinishedLaunch:
    """For a runner that has done its work when a call returns."""

    def __init__(self, sample: Callable[[LogitRules], StepResult]) -> None:
        self._sample = sample

    def sample(self, rules: LogitRules) -> None:
        self._result = self._sample(rules)

    def result(self) -> StepResult:
        return self._result


class Runner(Protocol):
    @property
    def info(self) -> RunnerInfo: ...

    @property
    def blocks(self) -> BlockMemory: ...

    def launch(self, plan: StepPlan) -> Launch:
        """Starts the model. Steps run in the order of their launches, mostly without the GIL."""

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """For later launches, from their thread. It has passed `info.adapters.check`."""

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Loads weights of the same model into host memory, from any thread, or raises
        `ModelError`. What it returns makes them those of later launches.
        """

    def set_num_threads(self, num_threads: int) -> None:
        """From the next step on. Any thread may call it. A GPU ignores it."""


def run_step(runner: Runner, plan: StepPlan, rules: LogitRules = NO_RULES) -> StepResult:
    """One step by itself."""
    launch = runner.launch(plan)
    launch.sample(rules)
    return launch.result()
