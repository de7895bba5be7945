"""Gives the real flash-attn-4 a worker's calls, on tensors with no data, for a GPU not there.

    python -m support.flash_compiling FOLDER

FOLDER has the library and its compiler. It checks each call's arguments, compiles its kernel, and
returns tensors of the real shapes. This prints the worker's description, and how many kernels the
library had compiled after start-up and after steps of many sizes, as JSON.
"""

import json
import os
import site
import sys
import tempfile

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree

from support import absent_gpu
from support.shapes import shape_named, write_model
from warmfleet.core.options import EngineOptions
from warmfleet.workers.gpu import probe_steps
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.start.build import MachineShare, start_runner


def on_fake_gpu(function):
    def moved(values, device):
        def move(tensor):
            shape, strides = tensor.shape, tensor.stride()
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=device)

        return _pytree.tree_map_only(torch.Tensor, move, values)

    def call(*args, **kwargs):
        with FakeTensorMode():
            args, kwargs = moved((args, kwargs), "cuda")
            found = function(*args, **kwargs)
        return moved(found, "meta")

    return call


def main(library_folder):
    site.addsitedir(library_folder)
    os.environ.update(
        FLASH_ATTENTION_ARCH="sm_90", CUTE_DSL_ARCH="sm_90a", FLASH_ATTENTION_NUM_SMS="132"
    )
    from flash_attn import cute
    from flash_attn.cute.interface import _flash_attn_fwd

    def num_compiled():
        return len(_flash_attn_fwd.compile_cache.cache)

    cute.flash_attn_varlen_func = on_fake_gpu(cute.flash_attn_varlen_func)
    absent_gpu.install(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory() as folder:
        write_model(shape_named("llama-8b+short"), folder, is_hollow=True)
        runner = start_runner(EngineOptions(model=folder), MachineShare(), None).runner
    counts = [num_compiled()]
    runner.kernels.drop_graphs()
    shapes = [[(1, 8192, 8300)] * 200, [(64, 0, 700)] * 100, [(1500, 0, 30000), (1, 0, 9)]]
    for shape in shapes:
        run_step(runner, probe_steps.plan_of(runner.info, shape))
    print(json.dumps({"runs_on": runner.info.description, "compiled": [*counts, num_compiled()]}))


if __name__ == "__main__":
    main(sys.argv[1])
