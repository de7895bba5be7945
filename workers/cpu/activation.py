"""The activation functions that join a gate and what it gates."""

import math
from enum import IntEnum

from warmfleet.core.arrays import Floats
from warmfleet.workers.cpu.machine import PANEL
from warmfleet.workers.cpu.simd import exp, fma, load, maximum, minimum, splat, store, times_sigmoid
from warmfleet.workers.cpu.tasks import subroutine

# The normal distribution's tail, to within 1e-7: Abramowitz and Stegun, formula 26.2.17.
_TAIL_RATE = 0.2316419
_TAIL_SERIES = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
_DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


class Function(IntEnum):
    """Numbers the names of `Activation`, for compiled code."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    CLAMPED = 4
    CLAMPED_SILU = 5


@subroutine
def activate(
    function: int, alpha: float, limit: float, gates: Floats, ups: Floats, stride: int, count: int
) -> None:
    """Replaces a vector of gates in each of `count` rows with `function(gate) * up`.

    The rows of `gates` are PANEL apart, and those of `ups` are `stride` apart.
    """
    for row in range(count):
        gate = load(gates, row * PANEL)
        up = load(ups, row * stride)
        if function == Function.SILU.value:
            result = times_sigmoid(gate * up, gate)
        elif function == Function.GELU_TANH.value:
            slope = fma(gate * gate, splat(0.044715 * _TANH_SLOPE), splat(_TANH_SLOPE))
            result = times_sigmoid(gate * up, gate * slope)
        elif function == Function.CLAMPED.value:
            gate = minimum(gate, splat(limit))
            up = minimum(up, splat(limit))
            up = maximum(up, splat(-limit)) + splat(1)
            result = times_sigmoid(gate * up, gate * splat(alpha))
        elif function == Function.CLAMPED_SILU.value:
            gate = minimum(gate, splat(limit))
            up = maximum(minimum(up, splat(limit)), splat(-limit))
            result = times_sigmoid(gate * up, gate)
        elif function == Function.GELU.value:
            # gelu(x) = max(x, 0) - |x| * tail(|x|)
            size = maximum(gate, splat(0) - gate)
            t = splat(1) / fma(size, splat(_TAIL_RATE), splat(1))
            series = splat(0)
            for coefficient in _TAIL_SERIES:
                series = (series + splat(coefficient * _DENSITY_AT_0)) * t
            result = (maximum(gate, splat(0)) - size * series * exp(size * size * splat(-0.5))) * up
        else:
            result = maximum(gate, splat(0)) * up
        store(gates, row * PANEL, result)
