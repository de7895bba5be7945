"""Launches kernels on a GPU that is not there, and prints what each one's machine code is like.

    python -m support.compiling CAPABILITY CASE ...

A case is a shape from `support.shapes`, on which a whole worker starts and then runs steps of many
sizes. With `:ours` after it, torch's special products fail, so that our kernel stands in, and with
`:exact` it starts with `--exact`. With `:head` it drafts with an EAGLE-3 head. The other cases are
parts of other published models, with their widths: `PARTS` here, and in each file `compiling_*.py`
beside this one.

Each kernel is a line of JSON.
"""

import functools
import importlib
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from support import absent_gpu, machine_code
from support.attention import attention_shape
from support.matrices import random_matrix
from support.shapes import shape_named, write_head, write_model
from warmfleet.core.options import EngineOptions
from warmfleet.models.builder import SILU, Activation
from warmfleet.models.config import DeltaNetShape, LatentShape, QueryTemperature, Rope
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.models.matrix import Provenance
from warmfleet.workers.gpu import experts, latent, linear, probe_steps, rotary, rowwise
from warmfleet.workers.gpu import lora as adapters
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.delta_net import DeltaRule
from warmfleet.workers.gpu.exact_attention import ExactAttention
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.rotary import LayerPool
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.probes import draft_pass, with_head_plan
from warmfleet.workers.start.build import MachineShare, start_runner
from warmfleet.workers.torch.lora_slots import TorchAdapters
from warmfleet.workers.torch.matrix import TorchMatrix
from warmfleet.workers.torch.ops import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    LatentTensors,
    Projection,
    SharedExpert,
)

DTYPE = torch.bfloat16
_STEP_SIZES = (1, 3, 16, 17, 50, 64, 65, 129, 600, 2049, 8192)


def whole_worker(name, stub):
    """Starts as `serve` would. No later step may need a kernel that start-up did not compile."""
    shape, *modes = name.split(":")
    is_ours = "ours" in modes
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        if is_ours:
            monkeypatch.delattr(functional, "scaled_mm")
            monkeypatch.delattr(functional, "grouped_mm")
            monkeypatch.delattr(torch, "_scaled_grouped_mm")
        write_model(shape_named(shape), folder, is_hollow=True)
        of_head = {}
        if "head" in modes:
            of_head = write_head(shape_named(shape), Path(folder) / "head", is_hollow=True)
        options = EngineOptions(model=folder, exact="exact" in modes, **of_head)
        started = start_runner(options, MachineShare(), None)
        failed = [check for check in started.checks if check.passed is False]
        assert len(failed) == bool(is_ours), failed
        runner, num_loaded = started.runner, len(stub.loaded)
        runner.kernels.drop_graphs()  # A replay launches nothing from Python.
        for size in _STEP_SIZES:
            plan = probe_steps.plan_of(runner.info, probe_steps.of_size(size))
            run_step(runner, with_head_plan(plan) if of_head else plan)
            if of_head and size <= options.max_num_seqs:
                run_step(runner, draft_pass_over_one_prefix(runner.info, size))
        assert [each.name for each in stub.loaded[num_loaded:]] == []


def draft_pass_over_one_prefix(info, num_seqs):
    """Its attention has every kind of task."""
    plan = probe_steps.plan_of(info, [(1, 4096, 4200)] * num_seqs)
    usual = draft_pass(info, num_seqs)
    return replace(plan, sampling=usual.sampling, head=usual.head)


def absent(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


WORDS = absent(torch.int32, 64)


def experts_product(form, gpu, launch):
    """Gates and ups: of gpt-oss's experts, or of Qwen3-30B-A3B's with act-order."""
    outputs, inputs, group = (5760, 2880, 32) if form == "mxfp4" else (1536, 2048, 128)
    small = TorchMatrix.of(random_matrix(form, 2, inputs, group=group), gpu.where, DTYPE)
    weight = TorchMatrix(
        absent(small.values.dtype, 128, outputs, small.values.shape[1]),
        absent(small.scales.dtype, 128, len(small.scales), outputs),
        group,
        None if small.zeros is None else absent(torch.uint8, 128, len(small.zeros), outputs),
        None if small.order is None else absent(small.order.dtype, 128, inputs),
    )
    activation = Activation("clamped", 1.702, 7.0) if form == "mxfp4" else SILU
    projection = Projection(weight, bias=absent(DTYPE, 128, outputs), activation=activation)
    rows = linear.RowsByExpert(absent(torch.int32, 128), absent(torch.int32, 72))
    for tile_rows in linear.TILE_ROWS:
        kernel = linear.ProductKernel(gpu)
        kernel(launch, tile_rows, projection, absent(DTYPE, 9, inputs), experts=rows)


def shared_expert(gpu, launch):
    layer = ExpertsLayer(None, None, 8, True, absent(torch.float32, 128))
    routes = experts.route(launch, WORDS, layer, absent(DTYPE, 9, 128))
    shared = SharedExpert(absent(DTYPE, 9, 2048), absent(DTYPE, 9, 1))
    experts.combine(launch, absent(DTYPE, 72, 2048), routes, shared, shared.result)


def lora(gpu, launch):
    """Queries, keys and values of Llama-3.1-8B."""
    sizes = {"q": 4096, "k": 1024, "v": 1024}
    parts = [Provenance.of(name, (n, 4096), range(n), range(4096)) for name, n in sizes.items()]
    site = TorchAdapters(AdapterRoom(8, 64), gpu.where, DTYPE).add(Provenance.join(parts))
    adapters.adapt(launch, WORDS, site, absent(DTYPE, 9, 4096), absent(DTYPE, 9, 6144))


def attention(shape, is_fp8, gpu, launch):
    """A layer with a window has sinks."""
    heads, kv_heads, size = shape.num_heads, shape.num_kv_heads, shape.head_size
    keys = absent(torch.float8_e4m3fn if is_fp8 else DTYPE, 9, 3, 16, kv_heads, size)[:, 0]
    rotations = absent(torch.float32, 9, 2 * len(shape.rope.frequencies))
    layer = AttentionLayer(0, shape, rotations, absent(DTYPE, 2, size), True)
    qkv, sums = absent(DTYPE, 9, (heads + 2 * kv_heads) * size), absent(torch.float32, 9, heads)
    queries = rotary.rotate_and_store(launch, WORDS, layer, qkv, 1e-6, LayerPool(keys, keys))
    operands = queries, LayerPool(keys, keys), queries, sums, sums[0] if shape.window else None
    PagedAttention(shape, DTYPE, gpu)(launch, WORDS, (1, 1, 1), *operands)


def exact_attention(shape, is_fp8, gpu, launch):
    heads, kv_heads, size = shape.num_heads, shape.num_kv_heads, shape.head_size
    keys = absent(torch.float8_e4m3fn if is_fp8 else DTYPE, 9, 3, 16, kv_heads, size)[:, 0]
    attention, queries = ExactAttention(shape, DTYPE, gpu), absent(DTYPE, 9, heads, size)
    sinks = absent(torch.float32, heads) if shape.window else None
    operands = queries, LayerPool(keys, keys), queries, attention.new_partials(9), sinks
    attention(Launcher(is_exact=True), WORDS, (1, 0, 1), *operands)


def latent_attention(heads, key_size, value_size, kv_dtype, gpu, launch):
    """With DeepSeek's latent of 512 and rotated key of 64. An FP8 pool has scales."""
    sizes = LatentShape(512, key_size, value_size)
    shape = attention_shape(heads, 1, 576, pairs=32, latent=sizes)
    matrices = absent(DTYPE, heads, 512, key_size), absent(DTYPE, heads, value_size, 512)
    weights = LatentTensors(absent(DTYPE, 512), 1e-6, *matrices)
    layer = AttentionLayer(0, shape, absent(torch.float32, 9, 64), latent=weights)
    keys = absent(kv_dtype, 9, 3, 16, 1, 576)[:, 0]
    pool = LayerPool(
        keys, keys[..., :512], 0, None if kv_dtype == DTYPE else absent(torch.float32, 2)
    )
    projected = absent(DTYPE, 9, heads * (key_size + 64) + 576)
    queries = latent.fold_and_store(launch, WORDS, layer, projected, pool)
    attended = absent(DTYPE, 9, heads, 512)
    if launch.is_exact:
        exact = ExactAttention(shape, DTYPE, gpu)
        exact(launch, WORDS, (1, 0, 1), queries, pool, attended, exact.new_partials(9))
    else:
        sums = absent(torch.float32, 9, heads)
        PagedAttention(shape, DTYPE, gpu)(launch, WORDS, (1, 1, 1), queries, pool, attended, sums)
    latent.unfold(launch, layer, attended)


def rotations(gpu, launch):
    """MiniMax M2's norms over all heads, Qwen's M-RoPE, and Llama 4's layers with no rotation."""
    shape = attention_shape(48, 8, 128, pairs=32)
    keys = absent(torch.float8_e4m3fn, 9, 3, 16, 8, 128)[:, 0]
    pool = LayerPool(keys, keys, scales=absent(torch.float32, 2))
    qkv = absent(DTYPE, 9, 64 * 128)
    plain = AttentionLayer(0, shape, absent(torch.float32, 9, 64))
    wide = replace(plain, wide_norms=absent(DTYPE, 56 * 128))
    squares = rotary.mean_squares(launch, wide, qkv)
    rotary.rotate_and_store(launch, WORDS, wide, qkv, 1e-6, pool, squares)
    unrotated = replace(shape, rope=Rope(()), temperature=QueryTemperature(0.1, 8192, 1))
    for layer in (replace(plain, axes=absent(torch.int32, 32)), replace(plain, shape=unrotated)):
        rotary.rotate_and_store(launch, WORDS, layer, qkv, 1e-6, pool)


def delta_net(gpu, launch):
    """Qwen3.5-35B-A3B's."""
    shape, vector = DeltaNetShape(16, 32, 128, 128, 4), absent(torch.float32, 128)
    net = DeltaRule(shape, 200, gpu, 9, 9, launch.is_exact)
    layer = DeltaNetLayer(0, shape, *[vector] * 4)
    qkvz, rows = absent(DTYPE, 9, 12288), absent(torch.float32, 9, 5, shape.row_size)
    qkv = net.convolve(launch, WORDS, 1, layer, qkvz, rows)
    out = net.recur(launch, WORDS, (1, 1), layer, qkv, absent(DTYPE, 9, 64), rows)
    rowwise.normalize(launch, out, vector, 1e-6, gates=qkvz[:, 8192:])


_ATTENTIONS = {
    "llama": attention_shape(32, 8, 128),
    "gpt-oss": attention_shape(64, 8, 64, window=128),
    "gemma-2": attention_shape(16, 8, 256, window=4096, soft_cap=50.0),
    "gemma-4": attention_shape(32, 4, 512),
    "qwen3.5": attention_shape(16, 2, 256, pairs=32),
}
PARTS = {
    "shared-expert": shared_expert,
    "lora": lora,
    "delta-net": delta_net,
    "exact-delta-net": lambda gpu, _: delta_net(gpu, Launcher(is_exact=True)),
    "rotations": rotations,
    "deepseek-attention": functools.partial(latent_attention, 128, 128, 128, DTYPE),
    # One rank of eight.
    "deepseek-fp8-attention": functools.partial(
        latent_attention, 16, 128, 128, torch.float8_e4m3fn
    ),
    "glm-flash-attention": functools.partial(latent_attention, 20, 192, 256, DTYPE),
    "exact-deepseek-attention": lambda gpu, _: latent_attention(
        128, 128, 128, DTYPE, gpu, Launcher(is_exact=True)
    ),
    "mxfp4-experts": functools.partial(experts_product, "mxfp4"),
    "act-order-experts": functools.partial(experts_product, "act-order"),
    **{
        f"{prefix}{name}{'-fp8' * is_fp8}-attention": functools.partial(part, shape, is_fp8)
        for prefix, part in (("", attention), ("exact-", exact_attention))
        for name, shape in _ATTENTIONS.items()
        for is_fp8 in (False, True)
    },
}


def main(capability, names):
    for path in Path(__file__).parent.glob("compiling_*.py"):
        PARTS.update(importlib.import_module(f"support.{path.stem}").PARTS)
    monkeypatch = pytest.MonkeyPatch()
    stub = absent_gpu.install(monkeypatch, capability)
    for name in names:
        num_loaded, num_launches = len(stub.loaded), stub.num_launches
        if name == "without-the-wait":  # a planted fault, for the cases after it
            monkeypatch.setattr(linear, "_finished", linear.kernel(_unchanged))
            continue
        if name in PARTS:
            with torch.inference_mode():
                PARTS[name](absent_gpu.AbsentGpu(), Launcher(capability >= 90))
        else:
            whole_worker(name, stub)
        assert stub.num_launches > num_launches
        for kernel in stub.loaded[num_loaded:]:
            print(json.dumps({"case": name, **machine_code.describe(kernel)}), flush=True)


def _unchanged(total):
    return total


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
