"""Models with windows, experts and states on the fused kernels: in graphs, and as they start."""

import pytest

from support.families import FAMILIES, LLAMAS, family_folder
from support.formats import write_4bit
from support.gpu_doubles import HAS_GPU
from support.stepping import assert_scores_like_transformers, random_prompts
from support.torch_runners import fused_runner
from warmfleet.workers.gpu.kernels import GpuKernels

# Between them these have every operation. The interpreter would take minutes over the others.
FEW = ["gemma-4", "gemma-4-moe", "gpt-oss", "qwen3.5-moe"]


@pytest.mark.parametrize(
    "name", [name for name in FAMILIES if name not in LLAMAS] if HAS_GPU else FEW
)
def test_one_graph_serves_a_familys_padded_and_mixed_steps(gpu, name, monkeypatch, tmp_path):
    folder = twin = family_folder(name)
    if name == "gpt-oss":
        folder, twin = write_4bit(tmp_path, name, "mxfp4")
    runner = fused_runner(gpu, folder, graphs=[28], thin_products=False)
    monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    assert_scores_like_transformers(runner, twin, random_prompts(28, 5), sizes=(26, 1, 3))
