"""Kernels for CPUs that this machine may not be. Each is compiled in a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from warmfleet.workers.cpu.machine import FEATURES

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")

HERE = Path(__file__).parent
TESTS = Path(__file__).parents[2]
AVX2 = "+sse2,+avx,+avx2,+fma,+f16c"
AVX512_BF16 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512bf16"

ONLY_COMPILED = """
import numba
from warmfleet.workers.cpu import attention_keys, simd, tiles
words, floats = numba.types.CPointer(numba.uint16), numba.types.CPointer(numba.float32)
codes = numba.types.CPointer(numba.uint32)
@numba.cfunc(numba.void(floats, words, words, codes, numba.int64))
def products(c, a, b, quantized, n):
    tiles.multiply_weights(c, a, n, quantized, n, n, n, n > 1, n, n, b)
    tiles.multiply_thin(c, a, n, b, n, n, n, 0, 0)
    tiles.multiply_thin(c, a, n, quantized, n, n, n, n, n)
    attention_keys.load_keys(a, b, simd.as_longs(c), n)
    attention_keys.load_values(a, b, simd.as_longs(c), n)
print(products._library.get_asm_str())
"""


def python(*arguments, features=None):
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    if features:
        environment |= {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow  # It compiles every kernel a second time.
@pytest.mark.skipif("avx512f" not in FEATURES, reason="every other test runs these kernels")
def test_the_kernels_for_256_bit_vectors_match_transformers_and_are_invariant():
    chosen = [
        f"{HERE}/test_runner.py::test_any_mix_of_sequences[16]",
        f"{HERE}/test_invariance.py::test_other_dtypes[gpt-oss-float32-auto]",
    ]
    assert "2 passed" in python("-m", "pytest", *chosen, features=AVX2).stdout


def test_the_bfloat16_instructions_assemble():
    assert "vdpbf16ps" in python("-c", ONLY_COMPILED, features=AVX512_BF16).stdout
