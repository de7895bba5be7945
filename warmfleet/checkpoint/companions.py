"""Finds the tensors that are stored beside a matrix, such as its scales, so that none is dropped.

A quantizer stores `q_proj.weight_scale` or `q_proj.pre_quant_scale` beside `q_proj.weight`. A
loader that reads only the names it knows gets a matrix of the right shape and the wrong values.
"""

import bisect
from collections.abc import Container, Iterator

from warmfleet.checkpoint.tensors import Tensors
from warmfleet.core.errors import ModelError

# The ends of names whose tensors do not change what a matrix is.
_WITHOUT_EFFECT = (
    # How to round activations, keys and values. We leave them wider, or work out fresh scales.
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".k_bias",
    ".v_bias",
    "input_quantizer._amax",
    # The shape before packing, which the config gives too.
    ".weight_shape",
)


class Companions:
    """Looks up a checkpoint's tensors by the matrix that they belong to."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._names = sorted(tensors.stored)

    def starting_with(self, prefix: str) -> Iterator[str]:
        """Lists the names of the tensors that start with `prefix`."""
        for index in range(bisect.bisect_left(self._names, prefix), len(self._names)):
            if not self._names[index].startswith(prefix):
                return
            yield self._names[index]

    def refuse_unread(self, prefix: str, read: Container[str]) -> None:
        """Refuses a tensor under `prefix` that changes the arithmetic and is not among `read`."""
        for name in self.starting_with(prefix):
            if name in read or name.endswith(_WITHOUT_EFFECT):
                continue
            # Some quantizers write zeros for every offset or bias that a model lacks.
            if name.endswith(("zero_point", "bias")) and not self._tensors.mapped(name).any():
                continue
            raise ModelError(
                f"Model {self._tensors.model} has the tensor {name}, which changes "
                f"{prefix[:-1]} in a way that its config.json does not call for, or that "
                "warmfleet does not implement."
            )
