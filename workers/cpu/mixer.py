"""What the CPU's model asks of each kind of mixer, and what it gives one to work with."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from warmfleet.core.arrays import Ints
from warmfleet.models.config import ModelConfig
from warmfleet.models.layout import BlockLayout
from warmfleet.models.shard import Peers
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.products import Products
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.runner.plan import StepPlan


class PoolMemory(NamedTuple):
    """Holds the KV pool as the kernels address it."""

    blocks: NDArray[Any]  # [blocks, items], in the type of the keys and values
    block_size: int
    layout: BlockLayout


class MixerContext(NamedTuple):
    """Holds the parts of a model that its mixers are built from."""

    config: ModelConfig  # with this rank's heads
    pool: PoolMemory
    products: Products  # has the buffers, and the stages to append to
    threads: Threads
    max_num_rows: int
    rounds: bool  # whether products take their inputs in bfloat16
    peers: Peers | None


class CpuMixer(Protocol):
    """Serves the layers whose mixers have one shape, which share its view of each step.

    It is made from that shape and a `MixerContext`.
    """

    def prepare(self, plan: StepPlan, wanted: Ints) -> None:
        """Takes from the plan what its kernels read, before the layers run."""

    def add_layer(self, spec: Any, *inputs: Input) -> Input:
        """Appends one layer's calls to the stages, and returns the buffer that they write."""
