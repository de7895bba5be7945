"""Names all that can make two machines' answers differ in their bits.

On one machine a token's logits depend only on the tokens before it. Across machines they also
depend on how wide a vector is (sums across its lanes), on whether a multiply-add rounds once, on
whether products round their inputs to bfloat16, and on the libraries behind sines and logarithms.
Nothing is chosen by timing.
"""

import platform

import numpy as np

from warmfleet.workers.cpu.bfloat16 import has_fast_products
from warmfleet.workers.cpu.machine import FEATURES, LANES


def arithmetic_name(dtype: str) -> str:
    """Returns a name that two CPUs share only if one release gives the same bits on both."""
    parts = [platform.machine(), f"{32 * LANES}-bit vectors"]
    if FEATURES & {"fma", "neon"}:
        parts.append("fma")
    if dtype == "bfloat16" and has_fast_products():
        parts.append("bfloat16 products")
    parts.append(f"numpy {np.__version__}")
    parts.append(" ".join(platform.libc_ver()).strip() or platform.system())
    return ", ".join(parts)
