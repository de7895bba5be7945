"""Compiles every kernel for a GPU that is not there, and prints what each uses as JSON lines.

    python -m support.compiling CAPABILITY DTYPE CASE ...

A case is a part of a published model, with its widths, on torch's meta device; `all` names every
one. Triton must not be interpreting.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
import types

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from support.attention import attention_shape
from support.matrices import FORMS, random_matrix
from warmfleet.checkpoint.config import DeltaNetShape
from warmfleet.checkpoint.families import parse_config
from warmfleet.core.groups import FULL_ONLY
from warmfleet.workers.gpu import adapters, checks, experts, linear, rowwise
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.delta_net import DeltaRule
from warmfleet.workers.gpu.kernels import GpuKernels, StepBounds, Tuning
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.models.adapters import AdapterRoom
from warmfleet.workers.models.builder import SILU, Activation, AttentionSpec, Linear, Mlp
from warmfleet.workers.models.matrix import Matrix, Provenance
from warmfleet.workers.models.shard import WHOLE
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.plan import LogitEdits, LogitRules, TokenMasks
from warmfleet.workers.runner.torch_adapters import TorchAdapters
from warmfleet.workers.runner.torch_matrix import TorchMatrix
from warmfleet.workers.runner.torch_model import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
    TorchModel,
)
from warmfleet.workers.runner.torch_runner import new_state

SHARED_MEMORY_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
VOCAB_SIZE = 128256


class AbsentGpu(Device):
    def __init__(self, capability):
        self.where, self.num_processors = torch.device("meta"), 132
        self.shared_memory_bytes = SHARED_MEMORY_BYTES[capability]
        self._target = GPUTarget("cuda", capability, 32)

    # What Triton asks of its driver.
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self._target


def weights_of(heads, kv_heads, size, hidden, mlp):
    def matrix(*shape):
        return Matrix(np.zeros(shape, np.float16))  # Its pages are never touched.

    gains, width = np.ones(hidden, np.float32), (heads + 2 * kv_heads) * size
    keys = {"model_type": "llama", "vocab_size": VOCAB_SIZE, "num_hidden_layers": 1}
    keys |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    config = parse_config("m", keys | {"hidden_size": hidden, "intermediate_size": mlp})

    def build(ops):
        x = ops.embed(matrix(VOCAB_SIZE, hidden))
        qkv = ops.linear(ops.norm(x, gains), Linear(matrix(width, hidden), np.ones(width, "f")))
        spec = AttentionSpec(0, config.attentions[0], (gains[:size], gains[:size]))
        ops.add(x, ops.linear(ops.attention(qkv, spec), Linear(matrix(hidden, heads * size))))
        inward, outward = Linear(matrix(mlp, hidden)), Linear(matrix(hidden, mlp))
        ops.add(x, ops.gated_mlp(ops.norm(x, gains), Mlp(inward, inward, outward)))
        ops.logits(ops.norm(x, gains), None)

    return types.SimpleNamespace(
        config=config, shard=WHOLE, vocab_rows=range(VOCAB_SIZE), build=build
    )


def usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        text = subprocess.check_output(command, text=True)
    ptx = compiled.asm["ptx"]
    return {
        "name": compiled.name,
        "shared_bytes": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", text)[1]),
        "uses": [
            each for each in ("wgmma", "mma.sync", "cp.async", "griddepcontrol") if each in ptx
        ],
    }


def llama(gpu, dtype, launch):
    """One layer of Llama-3.1-8B, and the sampler."""
    model = TorchModel(weights_of(32, 8, 128, 4096, 14336), gpu.where, dtype, 512)
    kernels = GpuKernels(model, gpu, StepBounds(16, 64, 8, 512))
    kernels.tuning = Tuning(thin_products=True, early_launches=launch.is_early)
    spec = types.SimpleNamespace(block_size=16, groups=FULL_ONLY)
    info = types.SimpleNamespace(spec=spec, vocab_size=VOCAB_SIZE, num_blocks=64)
    state = new_state(model, info, 8)
    for shape in (checks.MANY_TOKENS, checks.FEW_TOKENS):
        plan = checks.plan_of(info, shape)
        (step := kernels.begin(plan, state)).launch_every_kernel()
        logits = kernels.project(model.head, model.forward(step))[: len(shape)]
    one, weight = np.zeros(1, np.int32), np.ones(1, np.float32)
    rules = LogitRules(LogitEdits(one, one, weight, weight), TokenMasks(one, one[None]))
    kernels.sample(logits, plan.sampling, rules, state.sampled)
    kernels.score(logits, state.sampled, 5)


def absent(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


WORDS = absent(torch.int32, 64)


def product(form, tile_rows, has_experts, gpu, dtype, launch):
    """Gates and ups: of Qwen3-30B-A3B's experts, of gpt-oss's, or of Llama-3.1-8B."""
    outputs, inputs = (5760, 2880) if form == "mxfp4" else (1536, 2048)
    outputs, inputs, stacked = (outputs, inputs, (128,)) if has_experts else (28672, 4096, ())
    group = {"float": 0, "fp8": 0, "mxfp4": 32}.get(form, 128)
    small = TorchMatrix.of(random_matrix(form, 2, inputs, group=group or inputs), gpu.where, dtype)
    values, scales, zeros, order = small.values, small.scales, small.zeros, small.order
    weight = TorchMatrix(
        absent(values.dtype, *stacked, outputs, values.shape[1]),
        None if scales is None else absent(scales.dtype, *stacked, len(scales), outputs),
        group,
        None if zeros is None else absent(zeros.dtype, *stacked, len(zeros), outputs),
        None if order is None else absent(order.dtype, *stacked, inputs),
    )
    activation = Activation("clamped", 1.702, 7.0) if form == "mxfp4" else SILU
    groups = linear.ExpertPairs(absent(torch.int32, 128), absent(torch.int32, 128, 9), 8)
    projection, x = Projection(weight, activation=activation), absent(dtype, 9, inputs)
    linear.project(launch, gpu, tile_rows, projection, x, None, groups if has_experts else None)


def routing(gpu, dtype, launch):
    layer = ExpertsLayer(None, None, 8, True, absent(torch.float32, 128))
    _, weights = experts.route(launch, WORDS, layer, absent(dtype, 9, 128))
    shared = SharedExpert(absent(dtype, 9, 2048), absent(dtype, 9, 1))
    experts.combine(launch, absent(dtype, 72, 2048), weights, shared, shared.result)


def lora(gpu, dtype, launch):
    """Queries, keys and values of Llama-3.1-8B."""
    sizes = {"q": 4096, "k": 1024, "v": 1024}
    parts = [Provenance.of(name, (n, 4096), range(n), range(4096)) for name, n in sizes.items()]
    site = TorchAdapters(AdapterRoom(8, 64), gpu.where, dtype).add(Provenance.join(parts))
    adapters.adapt(launch, WORDS, site, absent(dtype, 9, 4096), absent(dtype, 9, 6144))


def attention(shape, is_fp8, gpu, dtype, launch):
    """A layer with a window has sinks."""
    heads, kv_heads, size = shape.num_heads, shape.num_kv_heads, shape.head_size
    keys = absent(torch.float8_e4m3fn if is_fp8 else dtype, 9, 3, 16, kv_heads, size)[:, 0]
    rotations = absent(torch.float32, 9, 2 * len(shape.rope.frequencies))
    layer = AttentionLayer(0, shape, rotations, absent(dtype, 2, size), True)
    qkv, sums = absent(dtype, 9, (heads + 2 * kv_heads) * size), absent(torch.float32, 9, heads)
    queries = rowwise.rotate_and_store(launch, WORDS, 0, layer, qkv, 1e-6, keys, keys)
    operands = queries, keys, keys, queries, sums, sums[0] if shape.window else None
    PagedAttention(shape, dtype, gpu)(launch, WORDS, (1, 1, 1), *operands)


def delta_net(gpu, dtype, launch):
    """Qwen3.5-35B-A3B's."""
    shape, vector = DeltaNetShape(16, 32, 128, 128, 4), absent(torch.float32, 128)
    net, layer = DeltaRule(shape, 200, gpu, 9, 9), DeltaNetLayer(0, shape, *[vector] * 4)
    qkvz, rows = absent(dtype, 9, 12288), absent(torch.float32, 9, 5, shape.row_size)
    qkv = net.convolve(launch, WORDS, 1, layer, qkvz, rows)
    out = net.recur(launch, WORDS, (1, 1), layer, qkv, absent(dtype, 9, 64), rows)
    rowwise.normalize(launch, out, vector, 1e-6, gates=qkvz[:, 8192:])


_ATTENTIONS = {
    "gpt-oss": attention_shape(64, 8, 64, window=128),
    "gemma-2": attention_shape(16, 8, 256, window=4096, soft_cap=50.0),
    "gemma-4": attention_shape(32, 4, 512),
    "qwen3": attention_shape(32, 4, 128),
    "qwen3.5": attention_shape(16, 2, 256, pairs=32),
}
CASES = {
    "llama": llama,
    "routing": routing,
    "lora": lora,
    "delta-net": delta_net,
    **{
        f"{name}{'-fp8' * is_fp8}-attention": functools.partial(attention, shape, is_fp8)
        for name, shape in _ATTENTIONS.items()
        for is_fp8 in (False, True)
    },
    **{
        f"{form}{'-experts' * has_experts}-{rows}": functools.partial(
            product, form, rows, has_experts
        )
        for form, has_experts in [
            *((each, True) for each in FORMS),
            ("int4", False),
            ("block-fp8", False),
        ]
        for rows in linear.TILE_ROWS
    },
}


def compile_cases(capability, dtype, names):
    """Yields each case's name with each of its kernels."""
    gpu, compiled, run = AbsentGpu(capability), {}, triton.JITFunction.run

    def only_compile(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    triton.runtime.driver.set_active(gpu)
    for name in names:
        CASES[name](gpu, dtype, Launcher(capability >= 90))
        yield from ((name, kernel) for kernel in compiled.values())
        compiled.clear()


if __name__ == "__main__":
    _, capability, dtype, *names = sys.argv
    names = CASES if names == ["all"] else names
    for name, kernel in compile_cases(int(capability), getattr(torch, dtype), names):
        print(json.dumps({"case": name, **usage(kernel)}), flush=True)
