"""An FP8 cache uses the checkpoint's scales for keys and values, and is then named apart."""

import shutil

import numpy as np
import pytest
import torch

from support.families import edit_tensors, family_folder
from support.stepping import random_prompts, score, small_options
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.identity import arithmetic_digest
from warmfleet.workers.start.build import build_runner

(PROMPT,) = random_prompts(30)
FP8 = torch.float8_e4m3fn
ATTENTION = "model.layers.0.self_attn"


def with_scales(folder, scales):
    """Copies a model, whose first layer gets values that FP8 would clip, and these scales."""

    def change(tensors):
        tensors[f"{ATTENTION}.v_proj.weight"] *= 1024
        tensors[f"{ATTENTION}.o_proj.weight"] /= 1024
        tensors |= {f"{ATTENTION}.{name}": torch.tensor(each) for name, each in scales.items()}

    edit_tensors(shutil.copytree(family_folder("llama-3"), folder), change)
    return str(folder)


def on_cpu(folder, kv_cache_dtype):
    return build_runner(small_options(folder, device="cpu", kv_cache_dtype=kv_cache_dtype))


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_proj.k_scale": 0.03, "v_proj.v_scale": 20.0}, (0.03, 20.0)),  # Model Optimizer's
        ({"k_scale": [0.01, 0.03], "v_scale": [20.0]}, (0.03, 20.0)),  # llm-compressor's
        ({"kv_scale": 20.0}, (20.0, 20.0)),
    ],
)
def test_the_pool_holds_keys_and_values_over_their_scales(tmp_path, scales, expected):
    folder = with_scales(tmp_path / "model", scales)
    wide, narrow = (plain_runner(folder, kv_dtype=each) for each in (None, FP8))
    for runner in (wide, narrow):
        score(runner, PROMPT)
    for whole, stored, scale in zip(wide.state.kv[0], narrow.state.kv[0], expected, strict=True):
        torch.testing.assert_close(stored.float() * scale, whole, rtol=1 / 15, atol=scale / 512)


def test_scales_keep_large_values_from_being_clipped(tmp_path):
    scaled = with_scales(tmp_path / "scaled", {"k_scale": 0.03, "v_scale": 20.0})
    unscaled = with_scales(tmp_path / "unscaled", {})
    expected = score(plain_runner(unscaled), PROMPT).chosen
    np.testing.assert_allclose(score(on_cpu(scaled, "auto"), PROMPT).chosen, expected, atol=1e-3)
    found, clipped = (score(on_cpu(each, "fp8"), PROMPT).chosen for each in (scaled, unscaled))
    assert np.abs(found - expected).mean() < np.abs(clipped - expected).mean() / 4


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.2"])
def test_the_scale_of_keys_keeps_a_large_latent_from_being_clipped(tmp_path, name):
    def scores(scales, kv_dtype):
        def change(tensors):
            tensors[f"{ATTENTION}.kv_a_layernorm.weight"] *= 4096
            tensors[f"{ATTENTION}.kv_b_proj.weight"] /= 4096
            tensors |= {f"{ATTENTION}.k_proj.k_scale": torch.tensor(each) for each in scales}

        folder = tmp_path / f"{len(scales)}-{kv_dtype}"
        edit_tensors(shutil.copytree(family_folder(name), folder), change)
        return score(plain_runner(str(folder), kv_dtype=kv_dtype), PROMPT).chosen

    expected = scores([], None)
    np.testing.assert_array_equal(scores([50.0], None), expected)
    found, clipped = scores([50.0], FP8), scores([], FP8)
    assert np.median(np.abs(found - expected)) < np.median(np.abs(clipped - expected)) / 4


@pytest.mark.parametrize(
    ("scale", "kv_cache_dtype", "is_apart"),
    [(2.0, "fp8", True), (2.0, "auto", False), (1.0, "fp8", False)],
)
def test_scales_enter_the_digest_only_where_they_change_a_blocks_bytes(
    tmp_path, scale, kv_cache_dtype, is_apart
):
    folder = with_scales(tmp_path / "model", {"v_scale": scale})
    named = on_cpu(folder, kv_cache_dtype).info.spec.arithmetic_digest
    assert (named != arithmetic_digest(open_checkpoint(folder))) == is_apart


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_scale_that_is_not_positive_is_refused(tmp_path, scale):
    with pytest.raises(ModelError, match=r"self_attn\.k_scale .* is no positive scale"):
        plain_runner(with_scales(tmp_path / "model", {"k_scale": scale}), kv_dtype=FP8)
