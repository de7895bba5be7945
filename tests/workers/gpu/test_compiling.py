"""Every kernel compiles for real GPUs, which catches what the interpreter lets through."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.compiling import SHARED_MEMORY_BYTES

KERNELS = (
    "_embed _normalize _gate _rotate_and_store _project _attend _merge _edit _mask _sample _score"
)


def compile_all(capability, *cases):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compiling", str(capability), "bfloat16", *cases]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_and_fits(capability):
    kernels = compile_all(capability, "llama")
    assert {kernel["name"] for kernel in kernels} == set(KERNELS.split())
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY_BYTES[capability]
    wide, narrow = (kernel for kernel in kernels if kernel["name"] == "_attend")
    assert ("wgmma" if capability == 90 else "mma.sync") in wide["uses"]
    for kernel in (wide, narrow, *(each for each in kernels if each["name"] == "_project")):
        assert "cp.async" in kernel["uses"] and kernel["spilled_bytes"] <= 32, kernel
    # Two turns of keys and values, or the next turn's copy would wait for this turn's arithmetic.
    assert narrow["shared_bytes"] >= 2 * 2 * 64 * 128 * 2


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (80, "gpt-oss-fp8-attention int4-16 block-fp8-experts-16"),  # with no type for FP8
        (90, "routing lora delta-net mxfp4-experts-64 block-fp8-experts-16"),
    ],
)
def test_the_kernels_of_other_families_compile_and_fit(capability, cases):
    kernels = compile_all(capability, *cases.split())
    assert {kernel["case"] for kernel in kernels} == set(cases.split())
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY_BYTES[capability], kernel
        assert kernel["spilled_bytes"] <= 32, kernel
        assert kernel["name"] not in ("_attend", "_project") or "cp.async" in kernel["uses"], kernel
