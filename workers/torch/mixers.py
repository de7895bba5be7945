"""What plain torch asks of a kind of mixer that lives in a file of its own."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from warmfleet.models.config import ModelConfig
from warmfleet.models.layout import BlockLayout
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.ops import Projection

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class MixerStep:
    """One step, as such a mixer's layers see it."""

    plan: StepPlan
    positions: Tensor  # the plan's, on the device
    pool: Tensor  # [blocks, items], in the type of keys and values
    layout: BlockLayout
    state_rows: Tensor  # the pool as float32 [blocks, rows in a block, row size]
    config: ModelConfig
    device: Device
    project: Callable[[Projection, Tensor], Tensor]
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Returns what the step's layers share under `key`, which the first of them makes."""
        if key not in self._shared:
            self._shared[key] = make()
        shared: _T = self._shared[key]
        return shared


class PlainMixer(Protocol):
    """One layer's mixer on the device, as its loader returns it."""

    @property
    def shape(self) -> Hashable:
        """Equal for the layers that the same kernels run."""

    def run_plain(self, step: MixerStep, *inputs: Tensor) -> Tensor:
        """Updates what the layer caches, and returns its result for the step's tokens."""


def multiply_heads(x: Tensor, weights: Tensor) -> Tensor:
    """Multiplies [tokens, heads, inputs] by each head's own matrix, [heads, outputs, inputs]."""
    return torch.bmm(x.transpose(0, 1), weights.mT).transpose(0, 1)
