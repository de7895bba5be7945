"""What an engine needs from a device."""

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

# A pool's blocks as bytes, for copies to and from host memory.


class BlockMemory(Protocol):
    """One rank's part of each block. Arrays are [blocks, block_bytes].

    Any thread may use it during a step, on blocks that no running step writes.
    """

    @property
    def in_host(self) -> Bytes | None:
        """The pool itself, if it lies in host memory."""

    def allocate(self, num_blocks: int) -> Bytes:
        """The kind of host memory that copies reach fastest. It may take seconds."""

    def read(self, block_ids: BlockIds, out: Bytes, rows: Ints) -> None:
        """`out[rows] = pool[block_ids]`"""

    def write(self, block_ids: BlockIds, data: Bytes, rows: Ints) -> None:
        """`pool[block_ids] = data[rows]`"""


class HostBlocks:
    """Copies a block at a time, since indexing with an array would copy each twice."""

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
    """Each stretch of consecutive places: where it is in `places`, and the places themselves."""
    starts = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist()] if len(places) else []
    for start, stop in itertools.pairwise([*starts, len(places)]):
        yield slice(start, stop), slice(int(places[start]), int(places[stop - 1]) + 1)


# What an engine needs from a device.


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
