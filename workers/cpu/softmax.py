"""The running softmax of attention. Scores are in base 2, so a weight is 2**(score - peak).

A column is one query head of one row. Its *record* holds what it has seen so far:

    peak   the highest score, in every lane of a vector
    mass   the sum of the weights, spread over a vector's lanes
    sums   [width]: the sum of the values times their weights

A masked key weighs exactly 0, so a round or a part in which a column sees nothing leaves its record
as it was, to the bit. That is why a column's result does not depend on the columns beside it.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats
from warmfleet.workers.cpu.attention_plan import ROUND_KEYS
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.simd import (
    BFLOAT16,
    FLOATS,
    INTS,
    VECTOR,
    Pointer,
    broadcast,
    fma,
    instruction,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    where_less,
)
from warmfleet.workers.cpu.tasks import inlined

TO_BASE_2 = 1 / math.log(2)
PEAK = 0
MASS = LANES
SUMS = 2 * LANES
# Both are finite, so that differences are never NaN. A masked key is far below even an empty peak.
NO_PEAK = -1e30
_MASKED = -2e30
_LEAST_POWER = -86.0  # Lower ones give 0, so that no product is subnormal.
# The polynomials with the least relative error from 2**x, from -0.5 to 0.5, that are 1 at 0.
_CUBIC = (1.0, 0.693282928, 0.242210967, 0.0550089314)
_QUINTIC = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151277, 0.00132647273)


@instruction(VECTOR, VECTOR, None)
def _power_of_two(builder: Any, x: Any, weights: Pointer) -> Any:
    """Returns 2**x for x up to 0: within 2e-7, or 2e-4 if `weights` are rounded to bfloat16."""
    coefficients = _CUBIC if weights.dtype == BFLOAT16 else _QUINTIC
    shifter = FLOATS(1.5 * 2**23)  # adding it leaves a whole number in the low bits
    shifted = builder.fadd(x, shifter)
    rest = builder.fsub(x, builder.fsub(shifted, shifter))
    series = FLOATS(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        series = multiply_add(builder, series, rest, FLOATS(coefficient))
    exponent = builder.shl(builder.bitcast(shifted, INTS), INTS(23))
    power = builder.bitcast(builder.add(builder.bitcast(series, INTS), exponent), FLOATS)
    return builder.select(builder.fcmp_ordered("<", x, FLOATS(_LEAST_POWER)), FLOATS(0.0), power)


@instruction(VECTOR, types.float32)
def _counting_from(builder: Any, first: Any) -> Any:
    """Returns first, first + 1, and so on."""
    return builder.fadd(broadcast(builder, first), FLOATS([float(lane) for lane in range(LANES)]))


@inlined
def clear(record: Floats, width: int, peak: float, mass: float) -> None:
    """Starts a record. One with a peak and a mass of 1 has seen a sink: a key with no value."""
    store(record, PEAK, splat(peak))
    store(record, MASS, splat(mass / LANES))
    for index in range(SUMS, SUMS + width, LANES):
        store(record, index, splat(0))


@inlined
def mask(scores: Floats, first: int, end: int) -> None:
    """Masks a round's scores but for those from `first` to `end`."""
    for key in range(0, ROUND_KEYS, LANES):
        keys = _counting_from(key)
        seen = where_less(keys, splat(end), load(scores, key), splat(_MASKED))
        store(scores, key, where_less(keys, splat(first), splat(_MASKED), seen))


@inlined
def next_peak(record: Floats, scores: Floats) -> float:
    """Returns the highest of a record's peak and a round's scores."""
    highest = load(record, PEAK)
    for key in range(0, ROUND_KEYS, LANES):
        highest = maximum(load(scores, key), highest)
    peak: float = lane_max(highest)
    return peak


@inlined
def weigh(record: Floats, width: int, peak: float, scores: Floats, weights: NDArray[Any]) -> None:
    """Turns a round's scores into `weights`, which may take their place, and adds up their mass.

    It scales the record to the new `peak`. The caller then adds the weighted values to its sums.
    """
    peaks = splat(peak)
    fade = _power_of_two(load(record, PEAK) - peaks, weights)
    mass = load(record, MASS) * fade
    for key in range(0, ROUND_KEYS, LANES):
        weight = _power_of_two(load(scores, key) - peaks, weights)
        store(weights, key, weight)
        mass = mass + weight
    store(record, PEAK, peaks)
    store(record, MASS, mass)
    for index in range(SUMS, SUMS + width, LANES):
        store(record, index, load(record, index) * fade)


@inlined
def merge(total: Floats, part: Floats, width: int) -> None:
    """Adds the record of the next part to that of all the parts before it."""
    peak = maximum(load(total, PEAK), load(part, PEAK))
    old = _power_of_two(load(total, PEAK) - peak, total)
    new = _power_of_two(load(part, PEAK) - peak, total)
    store(total, PEAK, peak)
    for index in range(MASS, SUMS + width, LANES):
        store(total, index, fma(load(part, index), new, load(total, index) * old))


@inlined
def finish(record: Floats, out: Floats, size: int, factor: float) -> None:
    """Writes a column's result times `factor`, which is exactly `size` floats."""
    scale = np.float32(factor) / lane_sum(load(record, MASS))
    whole = size // LANES * LANES
    for index in range(0, whole, LANES):
        store(out, index, load(record, SUMS + index) * splat(scale))
    for index in range(whole, size):
        out[index] = record[SUMS + index] * scale
