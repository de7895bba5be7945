"""Mamba-2 and the gated short convolution on a torch device, and in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.models.mixers.recurrent import (
    GroupNorm,
    Mamba2Shape,
    Mamba2Spec,
    ShortConvShape,
    ShortConvSpec,
)
from warmfleet.workers.torch.mixers import MixerStep
from warmfleet.workers.torch.ops import MixerLoader
from warmfleet.workers.torch.states import StepStates


@dataclass(frozen=True, slots=True)
class Mamba2Layer:
    """A `Mamba2Spec`, on the device and in float32."""

    first_row: int  # in a sequence's state
    shape: Mamba2Shape
    conv: Tensor
    conv_bias: Tensor
    decay: Tensor
    step_bias: Tensor
    skip: Tensor
    step_limits: tuple[float, float]
    norm: GroupNorm
    gains: Tensor
    sum_over_ranks: Callable[[Tensor], Tensor]  # in place

    @classmethod
    def load(cls, loader: MixerLoader, spec: Mamba2Spec) -> Self:
        """Puts a layer's weights on the device."""
        return cls(
            first_row=loader.config.first_state_row(spec.layer),
            shape=spec.shape,
            conv=loader.load_floats(spec.conv),
            conv_bias=loader.load_floats(spec.conv_bias),
            decay=loader.load_floats(spec.decay),
            step_bias=loader.load_floats(spec.step_bias),
            skip=loader.load_floats(spec.skip),
            step_limits=spec.step_limits,
            norm=spec.norm,
            gains=loader.load_floats(spec.gains),
            sum_over_ranks=loader.summed,
        )

    def run_plain(self, step: MixerStep, *inputs: Tensor) -> Tensor:
        """Carries each sequence's state on, and returns [tokens, heads * head size]."""
        (projected,) = inputs
        shape = self.shape
        z, channels, dt = projected.float().split(
            [shape.inner_size, shape.num_channels, shape.num_heads], 1
        )
        steps = functional.softplus(dt + self.step_bias).clamp(*self.step_limits)  # [tokens, heads]
        states = _states_of(step)
        with states.holding(shape, self.first_row) as held:
            convolved = states.convolve(channels, self.conv, held.recent) + self.conv_bias
            y = self._scan(states, held.matrices, functional.silu(convolved), steps)
        return self._normalize(y * functional.silu(z)).to(projected.dtype)

    def _scan(self, states: StepStates, rows: Tensor, channels: Tensor, steps: Tensor) -> Tensor:
        shape = self.shape
        matrices = rows.unflatten(2, (shape.state_size, shape.head_size))
        # Each of x, b and c is [tokens, heads, 1, size].
        x = channels[:, : shape.inner_size].unflatten(1, (-1, 1, shape.head_size))
        shared = channels[:, shape.inner_size :].unflatten(1, (-1, 1, shape.state_size))
        b, c = shared.repeat_interleave(shape.num_heads // shape.num_groups, 1).chunk(2, 1)
        fades = torch.exp(-self.decay * steps)
        y: Tensor = x * self.skip[:, None, None]
        for tokens in states.turns():
            matrix = matrices[: len(tokens)]
            matrix *= fades[tokens, :, None, None]
            matrix += b[tokens].mT * (x[tokens] * steps[tokens, :, None, None])
            y[tokens] += c[tokens] @ matrix
        return y.flatten(1)

    def _normalize(self, y: Tensor) -> Tensor:
        norm = self.norm
        groups = torch.unflatten(y, 1, (self.shape.num_groups, -1))
        squares = groups.square().sum(2)
        if norm.is_split:
            table = y.new_zeros((len(y), norm.num_groups))
            table[:, norm.first_group, None] = squares
            squares = self.sum_over_ranks(table)[:, norm.first_group, None]
        scales = torch.rsqrt(squares / norm.group_size + norm.eps)
        return (groups * scales[..., None]).flatten(1) * self.gains


@dataclass(frozen=True, slots=True)
class ShortConvLayer:
    """A `ShortConvSpec`, on the device and in float32."""

    first_row: int
    shape: ShortConvShape
    conv: Tensor
    conv_bias: Tensor

    @classmethod
    def load(cls, loader: MixerLoader, spec: ShortConvSpec) -> Self:
        """Puts a layer's weights on the device."""
        first_row = loader.config.first_state_row(spec.layer)
        conv = loader.load_floats(spec.conv)
        return cls(first_row, spec.shape, conv, loader.load_floats(spec.conv_bias))

    def run_plain(self, step: MixerStep, *inputs: Tensor) -> Tensor:
        """Carries each sequence's state on, and returns [tokens, channels]."""
        (projected,) = inputs
        b, c, x = projected.float().chunk(3, 1)
        states = _states_of(step)
        with states.holding(self.shape, self.first_row) as held:
            convolved = states.convolve(b * x, self.conv, held.recent) + self.conv_bias
        return (c * convolved).to(projected.dtype)


def _states_of(step: MixerStep) -> StepStates:
    return step.once(StepStates, lambda: StepStates(step.plan, step.state_rows, step.device))
