"""What several kernels do to single values: activations, and types of 8 and 4 bits."""

import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from warmfleet.models.builder import Activation
from warmfleet.workers.gpu.launch import kernel

FP8_MAX = tl.constexpr(448.0)


@kernel
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-tl.maximum(x, -80.0)))


@kernel
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * sigmoid(2 * x) - 1


def activation_fields(activation: Activation) -> tuple[str, float, float]:
    """Returns what `activate` takes as `ACTIVATION`."""
    return activation.name, activation.alpha, activation.limit


@kernel
def activate(gates: tl.tensor, ups: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`ACTIVATION` has the fields of an `Activation`, whose name may also be `sigmoid`."""
    NAME: tl.constexpr = ACTIVATION[0]
    if NAME == "silu":
        gates *= sigmoid(gates)
    elif NAME == "sigmoid":
        gates = sigmoid(gates)
    elif NAME == "gelu":
        gates *= 0.5 + 0.5 * tl.erf(gates * 0.7071067811865476)
    elif NAME == "gelu_tanh":
        gates *= sigmoid(1.5957691216057308 * (gates + 0.044715 * gates * gates * gates))
    elif NAME == "relu" or NAME == "relu2":  # The second has no gate: its ups are its gates.
        gates = tl.maximum(gates, 0.0)
    elif NAME == "clamped_silu":
        gates = tl.minimum(gates, ACTIVATION[2])
        gates *= sigmoid(gates)
        ups = tl.maximum(tl.minimum(ups, ACTIVATION[2]), -ACTIVATION[2])
    else:
        tl.static_assert(NAME == "clamped")
        gates = tl.minimum(gates, ACTIVATION[2])
        gates *= sigmoid(gates * ACTIVATION[1])
        ups = tl.maximum(tl.minimum(ups, ACTIVATION[2]), -ACTIVATION[2]) + 1
    return gates * ups


@kernel
def from_fp8(bits: tl.tensor) -> tl.tensor:
    """The bytes of e4m3 as float16, which holds each exactly. Below 8.9, Triton lacks the type."""
    if cuda_capability_geq(8, 9):
        wide = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = bits.to(tl.uint16)
        wide = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return wide


@kernel
def to_fp8(x: tl.tensor) -> tl.tensor:
    """The bytes of the nearest e4m3 to each float32, and of the even one at a tie."""
    size = tl.minimum(tl.abs(x), FP8_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    # At 2**14, float32 has the steps that e4m3 has below 2**-6.
    small = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 0.015625, small, normal) | sign).to(tl.uint8)


@kernel
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    codes = codes.to(tl.uint16)
    return ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True) * 16384


@kernel
def above_2_23(codes: tl.tensor) -> tl.tensor:
    """`2**23 + code` as float32, at a fraction of the cost of converting an integer."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
