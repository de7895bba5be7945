"""A step plan as bytes, for the other ranks: a JSON outline, then the arrays as they are."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from warmfleet.workers.runner.plan import (
    LogitEdits,
    SamplingPlan,
    ScoringPlan,
    StepPlan,
    TokenMasks,
)

_PARTS = {
    "sampling": SamplingPlan,
    "scoring": ScoringPlan,
    "edits": LogitEdits,
    "masks": TokenMasks,
}
_ALIGNMENT = 8


def encode_plan(plan: StepPlan) -> bytes:
    data = bytearray()

    def outline(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {f.name: outline(getattr(value, f.name)) for f in dataclasses.fields(value)}
        if not isinstance(value, np.ndarray):
            return None if value is None else int(value)
        offset = len(data)
        data.extend(value.tobytes() + bytes(-value.nbytes % _ALIGNMENT))
        return [value.dtype.str, value.shape, offset]

    text = json.dumps(outline(plan)).encode()
    return b"".join([data, text, len(text).to_bytes(4, "little")])


def decode_plan(message: bytearray) -> StepPlan:
    """The arrays are writable views of `message`."""

    def build(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _PARTS.get(name, StepPlan)(**{k: build(k, v) for k, v in value.items()})
        if not isinstance(value, list):
            return value
        dtype, shape, offset = value
        return np.frombuffer(message, dtype, math.prod(shape), offset).reshape(shape)

    length = int.from_bytes(message[-4:], "little")
    plan: StepPlan = build("", json.loads(message[-4 - length : -4]))
    return plan
