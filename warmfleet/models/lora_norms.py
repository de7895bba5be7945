"""Remembers which tensor a norm's weight came from, so that an adapter can replace that tensor.

A family rarely uses a norm's weight as it is stored: Gemma computes `1 + weight`, and Granite
`weight / logits_scaling`. An adapter's own weight needs the same arithmetic, long after the
family's function has run. So a stored weight records the arithmetic that is done with it:

    >>> weight = 1 + NormWeight.of("model.norm.weight", np.zeros(2, np.float32))
    >>> norm_origin(weight).derive(np.array([1, 2]))
    array([2., 3.], dtype=float32)

Only arithmetic with plain numbers is recorded. After anything else, such as slicing, the result has
no origin, and an adapter that replaces the tensor is refused.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats


class _Arithmetic(NamedTuple):
    """One NumPy operation that a family did on a weight."""

    function: np.ufunc
    operands: tuple[float | None, ...]  # None stands for the weight.


@dataclass(frozen=True, slots=True)
class NormOrigin:
    """A tensor of a checkpoint, and the arithmetic that makes a model's weight of it."""

    name: str
    shape: tuple[int, ...]
    steps: tuple[_Arithmetic, ...] = ()

    def derive(self, stored: NDArray[Any]) -> Floats:
        """Returns the weight that the model would have, had its checkpoint stored these values."""
        weight = stored.astype(np.float32)
        for function, operands in self.steps:
            weight = function(*(weight if each is None else each for each in operands))
        return weight


class NormWeight(np.ndarray[Any, np.dtype[np.float32]]):
    """An array that knows its origin. NumPy's views and copies of it do not inherit that."""

    origin: NormOrigin | None = None

    @classmethod
    def of(cls, name: str, stored: Floats) -> "NormWeight":
        """Wraps the values of the checkpoint's tensor `name`."""
        weight = stored.view(cls)
        weight.origin = NormOrigin(name, stored.shape)
        return weight

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        """Does the arithmetic, and records it if all other operands are plain numbers."""
        if "out" in options:
            options["out"] = tuple(map(_forget_origin, options["out"]))
        plain = [np.asarray(each) if isinstance(each, NormWeight) else each for each in inputs]
        result = getattr(ufunc, method)(*plain, **options)

        has_only_numbers = all(each is self or isinstance(each, int | float) for each in inputs)
        if self.origin is None or method != "__call__" or options or not has_only_numbers:
            return result
        step = _Arithmetic(ufunc, tuple(None if each is self else each for each in inputs))
        derived = result.view(NormWeight)
        derived.origin = replace(self.origin, steps=(*self.origin.steps, step))
        return derived


def _forget_origin(target: Any) -> Any:
    """Returns a plain view of an array that is about to be overwritten."""
    if not isinstance(target, NormWeight):
        return target
    target.origin = None
    return np.asarray(target)


def norm_origin(weight: Floats) -> NormOrigin | None:
    """Returns where a norm's weight came from, if that is known."""
    return weight.origin if isinstance(weight, NormWeight) else None
