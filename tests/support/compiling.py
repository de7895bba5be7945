"""Compiles every kernel for a GPU that is not there, and prints what each uses as JSON lines.

    python -m support.compiling CAPABILITY DTYPE HEADS KV_HEADS HEAD_SIZE HIDDEN MLP

The model has these widths and one layer, on torch's meta device. Triton must not be interpreting.
"""

import dataclasses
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

from warmfleet.checkpoint.families import parse_config
from warmfleet.core.groups import FULL_ONLY
from warmfleet.workers.gpu import checks
from warmfleet.workers.gpu.kernels import GpuKernels, StepBounds, Tuning
from warmfleet.workers.models.builder import AttentionSpec, Linear, Mlp
from warmfleet.workers.models.matrix import Matrix
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.plan import LogitEdits, LogitRules, TokenMasks
from warmfleet.workers.runner.torch_model import TorchModel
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

    return types.SimpleNamespace(config=config, vocab_rows=range(VOCAB_SIZE), build=build)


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


def compile_all(capability, dtype, *widths):
    gpu, compiled, run = AbsentGpu(capability), {}, triton.JITFunction.run

    def only_compile(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    triton.runtime.driver.set_active(gpu)
    model = TorchModel(weights_of(*widths), gpu.where, dtype, 512)
    kernels = GpuKernels(model, gpu, StepBounds(16, 64, 8, 512))
    kernels.tuning = Tuning(thin_products=True, early_launches=capability >= 90)
    spec = types.SimpleNamespace(block_size=16, groups=FULL_ONLY)
    info = types.SimpleNamespace(spec=spec, vocab_size=VOCAB_SIZE, num_blocks=64)
    state = new_state(model, info, 8)
    for shape in (checks.MANY_TOKENS, checks.FEW_TOKENS):
        plan = checks.plan_of(info, shape)
        step = dataclasses.replace(kernels.begin(plan, state), counts=(1, 1, 1))
        logits = kernels.project(model.head, model.forward(step))[: len(shape)]
    one, weight = np.zeros(1, np.int32), np.ones(1, np.float32)
    rules = LogitRules(LogitEdits(one, one, weight, weight), TokenMasks(one, one[None]))
    kernels.sample(logits, plan.sampling, rules, state.sampled)
    kernels.score(logits, state.sampled, 5)
    return list(compiled.values())


if __name__ == "__main__":
    _, capability, dtype, *widths = sys.argv
    for kernel in compile_all(int(capability), getattr(torch, dtype), *map(int, widths)):
        print(json.dumps(usage(kernel)))
