"""What an engine needs from a device."""

from dataclasses import dataclass
from typing import Protocol

from warmfleet.core.arrays import BlockIds, Bytes
from warmfleet.core.spec import FleetSpec
from warmfleet.workers.runner.plan import StepPlan, StepResult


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


class Runner(Protocol):
    @property
    def info(self) -> RunnerInfo: ...

    def run(self, plan: StepPlan) -> StepResult:
        """Runs one step. The GIL is released for most of it."""

    def set_num_threads(self, num_threads: int) -> None:
        """From the next step on. Any thread may call it. A GPU ignores it."""

    def read_blocks(self, block_ids: BlockIds, out: Bytes) -> None:
        """Copies this rank's part of blocks to `out`, [blocks, block_bytes].

        Like `write_blocks`, it may be called from another thread during a step, on blocks that the
        step does not write.
        """

    def write_blocks(self, block_ids: BlockIds, data: Bytes) -> None: ...
