"""Mamba-2 and the gated short convolution: their shapes, their arithmetic and their tensors.

Like gated DeltaNet, whose tensors are also read here, each runs a causal convolution over its
channels, and keeps a state for each sequence in place of keys and values. A state is rows of
float32. First come `num_matrices` rows, one for each head. The other rows, read as one run, begin
with the convolution's last inputs, [conv size - 1, channels], the oldest first.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field

from warmfleet.core.arrays import Floats
from warmfleet.models.builder import Builder, DeltaNetSpec, Linear, Normed, Product, V
from warmfleet.models.config import DeltaNetShape, HeadCounts, RecurrentMixer
from warmfleet.models.keys import invalid
from warmfleet.models.weights import LayerWeights

STRIP = 16  # A head's matrix has room for whole strips of columns, which a CPU takes as vectors.
NO_STEP_LIMIT = (0.0, float(np.finfo(np.float32).max))


def _finite(limit: Any) -> Any:
    """Turns an infinite limit, which transformers writes in two ways, into the largest float32."""
    if limit == {"__float__": "Infinity"}:
        return NO_STEP_LIMIT[1]
    return min(limit, NO_STEP_LIMIT[1]) if isinstance(limit, float) else limit


# Types for a family's keys.
ConvSize = Annotated[int, Field(ge=2)]
_Limit = Annotated[float, Field(ge=0), BeforeValidator(_finite)]
StepLimits = tuple[_Limit, _Limit]


@dataclass(frozen=True, slots=True)
class Mamba2Shape(RecurrentMixer):
    """A Mamba-2 mixer. Each head has a matrix of [state size, head size]."""

    num_heads: int
    head_size: int
    num_groups: int  # equal runs of heads, which share their B, their C and their norm
    state_size: int
    conv_size: int

    def __post_init__(self) -> None:
        if self.num_heads % self.num_groups:
            raise invalid("number of Mamba groups (it must divide that of the heads)")

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_size

    @property
    def num_channels(self) -> int:
        """The width of the convolution, which runs over x, B and C."""
        return self.inner_size + 2 * self.num_groups * self.state_size

    @property
    def num_matrices(self) -> int:
        return self.num_heads

    @property
    def row_size(self) -> int:
        return self.state_size * -(-self.head_size // STRIP) * STRIP

    @property
    def num_state_rows(self) -> int:
        num_conv_floats = (self.conv_size - 1) * self.num_channels
        return self.num_heads + -(-num_conv_floats // self.row_size)

    @property
    def heads(self) -> HeadCounts:
        return HeadCounts(self.num_heads, self.num_groups)

    def with_heads(self, heads: HeadCounts) -> Self:
        return replace(self, num_heads=heads.num_heads, num_groups=heads.num_shared)

    def describe_heads(self) -> str:
        return f"{self.num_heads} Mamba heads in {self.num_groups} groups"

    def num_weights(self, hidden_size: int) -> int:
        return (2 * self.inner_size + self.num_channels + self.num_heads) * hidden_size

    @property
    def num_activations(self) -> int:
        return 2 * (self.inner_size + self.num_channels) + self.num_heads


@dataclass(frozen=True, slots=True)
class ShortConvShape(RecurrentMixer):
    """A gated short convolution. Its channels are independent, so ranks divide them as heads."""

    num_channels: int
    conv_size: int

    @property
    def num_matrices(self) -> int:
        return 0

    @property
    def row_size(self) -> int:
        return self.num_channels

    @property
    def num_state_rows(self) -> int:
        return self.conv_size - 1

    @property
    def heads(self) -> HeadCounts:
        return HeadCounts(self.num_channels, self.num_channels)

    def with_heads(self, heads: HeadCounts) -> Self:
        return replace(self, num_channels=heads.num_heads)

    def describe_heads(self) -> str:
        return f"{self.num_channels} channels of convolution"

    def num_weights(self, hidden_size: int) -> int:
        return 4 * self.num_channels * hidden_size

    @property
    def num_activations(self) -> int:
        return 4 * self.num_channels


ConvolvingShape: TypeAlias = DeltaNetShape | Mamba2Shape | ShortConvShape


@dataclass(frozen=True, slots=True)
class GroupNorm:
    """Mamba-2's RMS norm, which takes the heads of each group together.

    With more ranks than groups, a rank has only a part of one group. The ranks then add up their
    sums of squares, in a table with a column for each group of the model.
    """

    eps: float
    group_size: int  # in the whole model, as is the next
    num_groups: int
    first_group: int  # of this rank
    is_split: bool


@dataclass(frozen=True, slots=True)
class Mamba2Spec:
    """Mamba-2's selective scan, in float32.

    Its input has the columns z, x, B, C and dt. The channels x, B and C first become
    `silu(conv_bias + sum(conv[:, j] * input[t - (K - 1) + j]))` over `j < K`, the size of the
    convolution, with zeros before position 0. Then, for each token and head, with its matrix S:

        step = clip(softplus(dt + step_bias), *step_limits)
        S = S * exp(-decay * step) + outer(B, step * x)
        y = (C @ S + skip * x) * silu(z)

    The result is `y` through `norm`, times `gains`.
    """

    layer: int
    shape: Mamba2Shape
    conv: Floats  # [channels, K]
    conv_bias: Floats  # [channels]
    decay: Floats  # [heads], as are the next two
    step_bias: Floats
    skip: Floats
    step_limits: tuple[float, float]
    norm: GroupNorm
    gains: Floats  # [heads * head size]


@dataclass(frozen=True, slots=True)
class ShortConvSpec:
    """LFM2's mixer, `C * convolution(B * x)`, of an input that has the columns B, C and x.

    The convolution is as in `Mamba2Spec`, without the SiLU.
    """

    layer: int
    shape: ShortConvShape
    conv: Floats
    conv_bias: Floats


def mamba2(
    ops: Builder[V],
    layer: LayerWeights,
    x: Normed[V],
    module: str,
    *,
    eps: float,
    step_limits: tuple[float, float],
    has_bias: bool,
    has_conv_bias: bool,
) -> Product[V]:
    """Returns the branch of a layer whose `module` is a Mamba-2 mixer."""
    whole = layer.whole.mixer
    assert isinstance(whole, Mamba2Shape)
    shard = layer.shard
    inner = (whole.num_heads, whole.head_size)  # a count of heads and their size, for z and for x
    shared = (whole.num_groups, whole.state_size)  # for B and for C
    channels = np.concatenate(shard.runs([inner, shared, shared]))
    conv, conv_bias = _convolution(layer, f"{module}.conv1d", whole, has_conv_bias)

    def by_head(name: str) -> Floats:
        return layer.floats(f"{module}.{name}", whole.num_heads)[shard.heads(whole.num_heads)]

    norm = GroupNorm(
        eps=eps,
        group_size=whole.inner_size // whole.num_groups,
        num_groups=whole.num_groups,
        first_group=shard.heads(whole.num_groups).start,
        is_split=shard.size > whole.num_groups,
    )
    spec = Mamba2Spec(
        layer.index,
        layer.config.mixers(Mamba2Shape)[layer.index],
        conv=conv[channels],
        conv_bias=conv_bias[channels],
        decay=np.exp(by_head("A_log")),
        step_bias=by_head("dt_bias"),
        skip=by_head("D"),
        step_limits=step_limits,
        norm=norm,
        gains=layer.floats(f"{module}.norm.weight", whole.inner_size)[shard.heads(*inner)],
    )
    columns = [inner, inner, shared, shared, (whole.num_heads, 1)]
    mixed = ops.mixer(spec, ops.linear(x, layer.fused(f"{module}.in_proj", columns, has_bias)))
    return ops.linear(mixed, layer.outward(f"{module}.out_proj", whole.inner_size, has_bias))


def short_conv(
    ops: Builder[V], layer: LayerWeights, x: Normed[V], module: str, has_bias: bool
) -> Product[V]:
    """Returns the branch of a layer whose `module` is a gated short convolution."""
    whole = layer.whole.mixer
    assert isinstance(whole, ShortConvShape)
    channels = layer.shard.heads(whole.num_channels)
    conv, conv_bias = _convolution(layer, f"{module}.conv", whole, has_bias)
    shape = layer.config.mixers(ShortConvShape)[layer.index]
    spec = ShortConvSpec(layer.index, shape, conv[channels], conv_bias[channels])
    inward = layer.fused(f"{module}.in_proj", [(whole.num_channels, 1)] * 3, has_bias)
    mixed = ops.mixer(spec, ops.linear(x, inward))
    return ops.linear(mixed, layer.outward(f"{module}.out_proj", whole.num_channels, has_bias))


def delta_net(
    ops: Builder[V], layer: LayerWeights, x: Normed[V], module: str, *, qkvz: Linear, ba: Linear
) -> Product[V]:
    """Returns the branch of a layer whose `module` is gated DeltaNet, given its two projections."""
    whole = layer.whole.mixer
    assert isinstance(whole, DeltaNetShape)
    count = whole.num_value_heads
    heads = layer.shard.heads(count)
    keys = (whole.num_key_heads, whole.key_size)  # Queries have the same heads.
    values = (count, whole.value_size)
    conv, _ = _convolution(layer, f"{module}.conv1d", whole, has_bias=False)
    spec = DeltaNetSpec(
        layer.index,
        layer.config.delta_nets[layer.index],
        conv=conv[np.concatenate(layer.shard.runs([keys, keys, values]))],
        decay=np.exp(layer.floats(f"{module}.A_log", count)[heads]),
        decay_bias=layer.floats(f"{module}.dt_bias", count)[heads],
        norm=layer.floats(f"{module}.norm.weight", whole.value_size),
    )
    mixed = ops.recurrent(ops.linear(x, qkvz), ops.linear(x, ba), spec)
    return ops.linear(mixed, layer.outward(f"{module}.out_proj", count * whole.value_size))


def _convolution(
    layer: LayerWeights, name: str, whole: ConvolvingShape, has_bias: bool
) -> tuple[Floats, Floats]:
    """Reads a convolution's weights, [channels, size], and its bias or else zeros."""
    weights = layer.floats(f"{name}.weight", whole.num_channels, 1, whole.conv_size)[:, 0]
    if has_bias:
        return weights, layer.floats(f"{name}.bias", whole.num_channels)
    return weights, np.zeros(whole.num_channels, np.float32)
