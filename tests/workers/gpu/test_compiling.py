"""With no GPU: Triton's real launcher makes every launch, and the machine code is read."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.flash_stand_in import UNPACKED
from support.machine_code import Listing

DENSE_KERNELS = (
    "_embed _normalize _gate _rotate_and_store _project _attend _merge _edit _mask _sample _score"
)
# The samplers run once in a step, and keep a few values outside their loops on the stack.
MAY_SPILL = {"_sample": 32, "_score": 32}


def run(module, *arguments):
    """Returns the lines of JSON that a module of `support` prints."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"support.{module}", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def scanned(capability, *cases, may_spill=MAY_SPILL):
    """Returns the kernels that the cases launch, none of which may race or spill."""
    kernels = run("compiling", capability, *cases)
    for kernel in kernels:
        assert kernel["races"] == [], kernel
        assert kernel["spilled_bytes"] <= may_spill.get(kernel["name"], 0), kernel
        assert kernel["registers"] * 32 * kernel["warps"] <= 1 << 16, kernel
        if kernel["name"] in ("_attend", "_attend_parts", "_project"):
            # They copy ahead, for the matrix units.
            assert "LDGSTS" in kernel["instructions"], kernel
            assert {"HMMA", "HGMMA"} & set(kernel["instructions"]), kernel
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_an_8b_models_kernels_neither_race_nor_spill(capability):
    kernels = scanned(capability, "llama-8b+short")
    assert {kernel["name"] for kernel in kernels} == set(DENSE_KERNELS.split())
    assert max(kernel["registers"] for kernel in kernels if kernel["name"] == "_merge") <= 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "formats"),
    [
        ("llama-8b+short", ["+fp8", "+fp8:ours", "+int4"]),
        ("llama-8b+short", ["+block-fp8", "+block-fp8:ours"]),
        ("qwen3-30b-a3b+short", ["", ":ours", "+int4"]),
        ("qwen3-30b-a3b+short", ["+fp8", "+fp8:ours", "+block-fp8"]),
    ],
    ids=str,
)
def test_nor_do_those_of_each_weight_format_and_of_experts(shape, formats):
    cases = [shape + each for each in formats]
    kernels = scanned(90, *cases)
    assert {kernel["case"] for kernel in kernels if kernel["name"] == "_project"} == set(cases)
    assert any(kernel["name"] == "_sort" for kernel in kernels) == shape.startswith("qwen")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (80, "gpt-oss-fp8-attention mxfp4-experts"),  # with no type for FP8
        (90, "shared-expert routings lora delta-net mxfp4-experts act-order-experts"),
        (90, "gpt-oss-attention gemma-2-attention gemma-4-attention qwen3.5-attention"),
        (90, "llama-fp8-attention gemma-2-fp8-attention qwen3.5-fp8-attention"),
        (90, "rotations deepseek-attention deepseek-fp8-attention exact-deepseek-attention"),
        (80, "glm-flash-attention"),
        (90, "mamba split-mamba large-mamba exact-mamba short-conv nvfp4-experts"),
    ],
)
def test_those_of_other_families_do_not_race_and_hardly_spill(capability, cases):
    # Latents, heads of 256 over an FP8 pool and the delta rule have more values than registers.
    kernels = scanned(capability, *cases.split(), may_spill={"_attend": 48, "_recur": 16})
    assert {kernel["case"] for kernel in kernels} == set(cases.split())


@pytest.mark.slow
def test_nor_do_those_of_sparse_attention():
    kinds = ("indexed", "compressed")
    cases = [f"{kind}{pool}-attention" for kind in kinds for pool in ("", "-fp8")]
    kernels = scanned(90, *cases, "hyper-connection", may_spill={"_pick_rows": 16})
    assert {kernel["case"] for kernel in kernels} == {*cases, "hyper-connection"}


@pytest.mark.slow
def test_exact_kernels_neither_race_nor_spill_and_attention_has_one_form():
    kernels = scanned(90, "llama-8b+short:exact", "exact-gemma-4-attention", "exact-delta-net")
    names = [kernel["name"] for kernel in kernels if kernel["case"].endswith(":exact")]
    assert names.count("_attend_parts") == names.count("_merge_parts") == 1
    assert "_attend" not in names
    # A product that is fused with a sum in one of them, and not in the other, would change a bit.
    for kernel in kernels:
        if kernel["name"].endswith("_parts"):
            assert "FFMA" not in kernel["instructions"], kernel


@pytest.mark.slow
def test_a_prediction_heads_kernels_compile_at_start_up_and_neither_race_nor_spill():
    kernels = scanned(90, "llama-8b+short:exact", "llama-8b+short:exact:head")
    assert any(each["name"] == "_project" and each["case"].endswith(":head") for each in kernels)


@pytest.mark.slow
def test_wide_attention_takes_its_softmax_while_the_matrix_units_work():
    wide, narrow = (each for each in scanned(90, "llama-attention") if each["name"] == "_attend")
    assert wide["exps_beside_products"] >= 32  # a thread's share of 128 rows by 64 keys
    # Two turns of keys and values, or the next turn's copy would wait for this turn's arithmetic.
    assert narrow["shared_bytes"] >= 2 * 2 * 64 * 128 * 2


@pytest.mark.slow
def test_the_scan_finds_the_race_in_products_that_do_not_wait():
    thin, *large = run("compiling", 90, "without-the-wait", "mxfp4-experts")
    assert not thin["races"] and len(large) == 2 and all(each["races"] for each in large)


def listing(*lines):
    return Listing(
        "\n".join(
            line if line.startswith(".L") else f"  /*{number:04x}*/ {line} ;"
            for number, line in enumerate(lines)
        )
    )


PRODUCT = "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0"


@pytest.mark.parametrize(
    ("wait", "write", "is_race"),
    [
        ("WARPGROUP.DEPBAR.LE gsb0, 0x1", "LDS.64 R6, [R2]", True),
        ("WARPGROUP.DEPBAR.LE gsb0, 0x1", "LDSM.16.M88.4 R1, [R9]", True),
        ("WARPGROUP.DEPBAR.LE gsb0, 0x1", "LOP3.LUT P1, R7, R9, R9, RZ, 0xc0, !PT", True),
        ("WARPGROUP.DEPBAR.LE gsb0, 0x1", "LDS.128 R8, [R4]", False),
        ("WARPGROUP.DEPBAR.LE gsb0, 0x1", "STS [R4], R5", False),
        ("WARPGROUP.DEPBAR.LE gsb0, 0x0", "LDS.64 R6, [R2]", False),
    ],
)
def test_a_race_is_a_write_to_a_running_products_operand_in_the_next_turn(wait, write, is_race):
    loop = listing(".L_x_0:", write, PRODUCT, wait, "@P0 BRA `(.L_x_0)", "EXIT")
    assert bool(loop.races()) == is_race


@pytest.mark.slow
@pytest.mark.skipif(
    not (UNPACKED / "4" / "nvidia_cutlass_dsl").exists(), reason="needs .tools/flash-attn/4"
)
def test_flash_attn_4_itself_takes_our_calls_and_compiles_only_at_start_up():
    (found,) = run("flash_compiling", UNPACKED / "4")
    assert "for long chunks" in found["runs_on"] and "for shared prefixes" in found["runs_on"]
    assert found["compiled"] == [2, 2]
