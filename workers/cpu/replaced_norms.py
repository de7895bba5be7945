"""Lets the kernels give each row the weight that its adapter has saved for a norm."""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.program import Cell
from warmfleet.workers.cpu.simd import at
from warmfleet.workers.cpu.tasks import subroutine


class SlotWeights(NamedTuple):
    """One norm's weight in every slot, and the slots of the rows that it runs on."""

    num_pairs: Longs  # 0 in a step without adapters, whose `slots` are left from an earlier one
    slots: Ints  # [rows]; negative for none
    is_replaced: Ints  # [slots]
    weights: Floats  # [slots, stride]; empty until an adapter replaces this norm
    stride: int


NO_WEIGHTS: Floats = np.zeros((0, 0), np.float32)
_NO_INTS = np.zeros(0, np.int32)
NOT_REPLACED = Cell(SlotWeights(np.zeros(1, np.int64), _NO_INTS, _NO_INTS, NO_WEIGHTS, 0))


@subroutine
def weight_of_row(replaced: Cell[SlotWeights], row: int, model_weight: Floats) -> Floats:
    norm = replaced[0]
    if norm.num_pairs[0]:
        slot = norm.slots[row]
        if slot >= 0 and norm.is_replaced[slot]:
            weight: Floats = at(norm.weights, slot * norm.stride)
            return weight
    return model_weight
