"""Images through a GPU's kernels and graphs, with the tower on the same device."""

import pytest
import torch

from support.gpu_doubles import HAS_GPU
from support.torch_runners import fused_runner
from support.towers import TOWERS, assert_sees_like_transformers, load_tower, tower_folder

# Between them these have all that images change. The interpreter takes long over each.
FEW = ["qwen3-vl", "gemma-3"]


@pytest.mark.slow
@pytest.mark.parametrize("name", TOWERS if HAS_GPU else FEW)
def test_a_gpu_sees_like_transformers(gpu, name, monkeypatch):
    # cuDNN would round the inputs of a tower's first convolution to 10 bits.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    folder = tower_folder(name)
    runner = fused_runner(gpu, folder, graphs=[8], thin_products=False)
    assert_sees_like_transformers(runner, folder, load_tower(folder, where=gpu.where))
