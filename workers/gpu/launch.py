"""How our Triton kernels are declared and launched."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warmfleet.core.jit import cache_root

os.environ.setdefault("TRITON_CACHE_DIR", str(cache_root() / "triton"))


def kernel(function: Callable[..., Any]) -> Any:
    """`triton.jit`. An `int` argument's value never makes it compile again, as 1 or 16 would."""
    counts = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=counts)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def as_bits(tensor: Tensor | None) -> Tensor | None:
    """Kernels take floats of 8 bits as bytes, since Triton lacks their types on some GPUs."""
    return tensor.view(torch.uint8) if tensor is not None and tensor.itemsize == 1 else tensor


@dataclass(frozen=True, slots=True)
class Launcher:
    """For a model's kernels, each of which begins with `follow(EARLY)`."""

    is_early: bool = False  # a kernel is set up while the one before it runs; from 9.0 on
    # Each operation is rounded as it is written. Left to itself, the compiler fuses some products
    # with the sums after them, and need not choose the same ones in two kernels or tiles.
    is_exact: bool = False

    def __call__(self, function: Any, grid: tuple[int, ...], *values: Any, **options: Any) -> None:
        if self.is_exact:
            options["enable_fp_fusion"] = False
        function[grid](*values, EARLY=self.is_early, launch_pdl=self.is_early, **options)


@kernel
def follow(EARLY: tl.constexpr) -> None:
    """Waits for the writes of the kernel before, and then lets the next one be set up."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
