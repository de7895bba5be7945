"""What an engine needs from a device: a `Runner` for its steps, and the pool's blocks as bytes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from warmfleet.core.arrays import BlockIds, Bytes, Ints
from warmfleet.core.spec import FleetSpec
from warmfleet.models import Checkpoint
from warmfleet.models.lora import Adapter
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.workers.runner.plan import NO_RULES, LogitRules, StepPlan, StepResult


class BlockMemory(Protocol):
    """Copies one rank's part of the pool's blocks to and from host memory.

    Arrays are [blocks, block_bytes]. Any thread may use it during a step, on blocks that no running
    step writes.
    """

    @property
    def in_host(self) -> Bytes | None:
        """The pool itself, if it lies in host memory."""

    def allocate(self, num_blocks: int) -> Bytes:
        """Returns the kind of host memory that copies reach fastest. It may take seconds."""

    def read(self, block_ids: BlockIds, out: Bytes, rows: Ints) -> None:
        """Copies blocks out of the pool: `out[rows] = pool[block_ids]`."""

    def write(self, block_ids: BlockIds, data: Bytes, rows: Ints) -> None:
        """Copies blocks into the pool: `pool[block_ids] = data[rows]`."""


class HostBlocks:
    """The `BlockMemory` of a pool in host memory.

    It copies a block at a time, since indexing with an array would copy each twice.
    """

    def __init__(self, pool: Bytes) -> None:
        self.in_host = pool

    def allocate(self, num_blocks: int) -> Bytes:
        return np.empty((num_blocks, self.in_host.shape[1]), np.uint8)

    def read(self, block_ids: BlockIds, out: Bytes, rows: Ints) -> None:
        for block_id, row in zip(block_ids.tolist(), rows.tolist(), strict=True):
            out[row] = self.in_host[block_id]

    def write(self, block_ids: BlockIds, data: Bytes, rows: Ints) -> None:
        for block_id, row in zip(block_ids.tolist(), rows.tolist(), strict=True):
            self.in_host[block_id] = data[row]


def runs_of(places: Ints) -> Iterator[tuple[slice, slice]]:
    """Yields each stretch of consecutive numbers: where it is in `places`, and what it covers.

    For [7, 8, 3] these are (0:2, 7:9) and (2:3, 3:4), so that two copies can do the work of three.
    """
    if not len(places):
        return
    breaks = np.flatnonzero(np.diff(places) != 1) + 1
    for start, stop in itertools.pairwise([0, *breaks.tolist(), len(places)]):
        yield slice(start, stop), slice(int(places[start]), int(places[stop - 1]) + 1)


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
    has_head: bool = False  # whether it runs a prediction head


class Launch(Protocol):
    """A step whose model is running or has run. A call that raises leaves nothing running."""

    def sample(self, rules: LogitRules) -> None:
        """Starts computing the step's outputs. Call it once, before the next step is launched."""

    def result(self) -> StepResult:
        """Waits for the step's outputs. The next step may have been launched."""


class FinishedLaunch:
    """The `Launch` of a runner that has done its work when a call returns."""

    def __init__(self, sample: Callable[[LogitRules], StepResult]) -> None:
        self._sample = sample

    def sample(self, rules: LogitRules) -> None:
        self._result = self._sample(rules)

    def result(self) -> StepResult:
        return self._result


class Runner(Protocol):
    """Holds a model and its pool of KV blocks on one device, and runs step plans.

    A step has three calls, so that the host can work while a device does: `launch` starts the
    layers, `Launch.sample` adds the rules that came too late for the plan, and `Launch.result`
    waits.
    """

    @property
    def info(self) -> RunnerInfo: ...

    @property
    def blocks(self) -> BlockMemory: ...

    def launch(self, plan: StepPlan) -> Launch:
        """Starts the model. Steps run in the order of their launches, mostly without the GIL."""

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        """Puts an adapter that has passed `info.adapters.check` into a LoRA slot.

        Call it from the thread that launches steps. It holds for later launches.
        """

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Loads other weights of the same model into host memory, or raises `ModelError`.

        Any thread may call it. The function that it returns makes them those of later launches.
        """

    def set_num_threads(self, num_threads: int) -> None:
        """Sets the threads of later steps. Any thread may call it, and a GPU ignores it."""


def run_step(runner: Runner, plan: StepPlan, rules: LogitRules = NO_RULES) -> StepResult:
    """Runs one step to its end, with no other beside it."""
    launch = runner.launch(plan)
    launch.sample(rules)
    return launch.result()
