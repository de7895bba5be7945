"""What a GPU's step asks of the kernels of a kind of mixer that lives in files of its own.

`_MIXER_KINDS` in `kernels.py` lists the kinds. The start-up check compares each with its layer's
`run_plain`.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.products import GpuProducts
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.reference import DeviceState


class KindContext(NamedTuple):
    """What a kind is made from. It finds its layers in `model.mixer_layers`."""

    model: TorchModel
    gpu: Gpu
    block_size: int
    max_tokens: int  # of a step
    max_num_seqs: int
    max_len: int
    is_exact: bool


class KindStep(NamedTuple):
    """One step, as a kind's launches see it."""

    launch: Launcher
    products: GpuProducts
    state: DeviceState
    words: Tensor  # They start with the step's tokens, as `inputs` describes.


class MixerKind(Protocol):
    """Runs all layers of one class.

    A graph replays its launches for any step of the same size. So they may depend on nothing else,
    and read the rest from tensors that stay at their addresses.
    """

    def upload(self, plan: StepPlan, size: int) -> None:
        """Uploads what its kernels read about a step, which is padded to `size` tokens."""

    def upload_padding(self, size: int) -> None:
        """Uploads a step of `size` tokens that reads and writes no block."""

    def run(self, step: KindStep, layer: Any, *inputs: Tensor) -> Tensor:
        """Launches one layer's kernels, and returns its result."""
