"""Names all that can make two CPUs' answers differ in their bits.

On one machine a token's logits depend only on the tokens before it. Across machines they also
depend on how wide a vector is (sums across its lanes), on whether a multiply-add rounds once, on
whether products round their inputs to bfloat16, and on the C library's exponentials and logarithms.
Nothing is chosen by timing.
"""

import platform

from warmfleet.workers.cpu.bfloat16 import has_fast_products
from warmfleet.workers.cpu.machine import HAS_FMA, LANES


def arithmetic_name(dtype: str) -> str:
    """Returns a name that two CPUs share only if the same code gives the same bits on both."""
    parts = [f"{32 * LANES}-bit vectors"]
    if HAS_FMA:
        parts.append("FMA")
    if dtype == "bfloat16" and has_fast_products():
        parts.append("bfloat16 products")
    parts.append(" ".join(platform.libc_ver()).strip() or platform.system())
    return ", ".join(parts)
