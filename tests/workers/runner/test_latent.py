"""Latent attention against transformers, on every device: in chunks, on hits, and over ranks."""

import numpy as np
import pytest
import torch

from support.engines import Driver
from support.families import FAMILIES, SHAPE, edit_config, edit_tensors, family_folder, write_family
from support.reference import assert_greedy
from support.stepping import (
    assert_like_transformers,
    assert_scores_like_transformers,
    generate,
    random_prompts,
    score,
    small_options,
)
from support.sweeps import sweep
from support.torch_runners import ThreadRanks, plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.layout import block_layout
from warmfleet.models.registry import parse_config
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu.runner import CpuRunner
from warmfleet.workers.parallel.collectives import ArrayPeers
from warmfleet.workers.start.build import build_runner

LATENT = ["deepseek-v3", "glm-4.7-flash"]
PROMPTS = random_prompts(3, 40)


def cpu_runner(folder, **changes):
    return build_runner(small_options(folder, device="cpu", num_blocks=128, **changes))


def parsed(**changes):
    keys = SHAPE | FAMILIES["deepseek-v3"][2] | {"model_type": "deepseek_v3"}
    return parse_config("m", keys | changes)


def test_deepseek_v3_caches_576_items_for_a_token_in_each_layer():
    keys = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
    keys |= {"num_hidden_layers": 61, "num_attention_heads": 128, "model_type": "deepseek_v3"}
    assert block_layout(parse_config("m", keys), 16, 2).block_bytes == 16 * 61 * 576 * 2


def test_kimi_k2_is_deepseek_v3_under_another_name():
    kimi = parsed(model_type="kimi_k2", architectures=["DeepseekV3ForCausalLM"])
    assert kimi == parsed()


@pytest.mark.parametrize(
    ("key", "value"),
    [("qk_rope_head_dim", 7), ("partial_rotary_factor", 0.5), ("mlp_layer_types", ["dense"])],
)
def test_a_config_that_makes_no_sense_is_refused_by_its_key(key, value):
    with pytest.raises(ModelError, match=key):
        parsed(**{key: value})


def test_a_cpu_reads_a_shared_prefix_once():
    folder = family_folder("deepseek-v3")
    runner, prompts = cpu_runner(folder), random_prompts(1, 2, 7, shared=320)
    runner.set_num_threads(1)
    assert_like_transformers(runner, folder, prompts, shared=320, num_tokens=2)
    [(attention, _)] = runner._model._attentions.values()
    reads = attention._pieces[False][None][0].reads.tolist()
    assert [(first, end) for *_, first, end in reads if first < 320] == [(0, 320)]


@pytest.mark.parametrize("start", [cpu_runner, plain_runner])
def test_an_engine_goes_on_from_a_hit(start):
    folder, (prompt, more) = family_folder("deepseek-v3"), random_prompts(37, 9)
    driver = Driver(start(folder))
    driver.generate(prompt, 1)
    second = driver.generate(prompt + more, 2)
    assert second.report.hit_local == 32
    assert_greedy(folder, prompt + more, second.tokens[0])


@sweep("name", LATENT)
def test_cpu_ranks_each_hold_the_latent_and_some_heads(name):
    def start_rank(folder, shard, peers):
        weights = Weights(open_checkpoint(folder), shard)
        return CpuRunner(weights, info=info, num_threads=1, peers=ArrayPeers(peers))

    folder = family_folder(name)
    info = cpu_runner(folder).info
    assert_scores_like_transformers(ThreadRanks(folder, 4, start_rank), folder, PROMPTS)


def test_a_checkpoint_in_fp8_blocks_that_straddle_heads_and_ranks(tmp_path):
    """Its tensors are named as DeepSeek's are, with a prediction head as one more layer."""
    narrow, wide, widened = tmp_path / "fp8", tmp_path / "widened", {}

    def quantize(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in tensors if "_proj" in name]:
            height, width = tensors[name].shape
            scales = (1 + torch.rand(-(-height // 20), -(-width // 16), generator=generator)) / 256
            each = scales.repeat_interleave(20, 0).repeat_interleave(16, 1)[:height, :width]
            tensors[name] = (tensors[name] / each).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            widened[name] = tensors[name].float() * each
        tensors["model.layers.2.mlp.gate.e_score_correction_bias"] = torch.ones(6)

    write_family(narrow, "deepseek-v3")
    edit_tensors(narrow, quantize)
    edit_config(narrow, quantization_config={"quant_method": "fp8", "weight_block_size": [20, 16]})
    write_family(wide, "deepseek-v3")
    edit_tensors(wide, lambda tensors: tensors.update(widened))
    for runner in (cpu_runner(narrow), ThreadRanks(str(narrow), 2)):
        assert_scores_like_transformers(runner, str(wide), PROMPTS)


def test_an_fp8_pool_rounds_alike_on_a_cpu_and_in_plain_torch():
    folder = family_folder("deepseek-v3")
    runners = (
        cpu_runner(folder, kv_cache_dtype="fp8"),
        plain_runner(folder, kv_dtype=torch.float8_e4m3fn),
        plain_runner(folder),
    )
    found, expected, wide = (score(each, PROMPTS[1]).chosen for each in runners)
    assert np.abs(found - expected).mean() < np.abs(wide - expected).mean() / 10


@pytest.mark.slow
def test_a_cpu_with_the_published_sizes_of_heads_splits_a_long_context(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192}
    sizes |= {"v_head_dim": 256, "num_attention_heads": 20, "num_key_value_heads": 20}
    folder = write_family(tmp_path, "glm-4.7-flash", **sizes)
    runner, prompts = cpu_runner(folder, max_num_batched_tokens=700), random_prompts(600)
    runner.set_num_threads(3)
    assert_like_transformers(runner, folder, prompts, num_tokens=2)
    on_three = generate(runner, prompts, 2)[1]
    runner.set_num_threads(1)
    np.testing.assert_array_equal(generate(runner, prompts, 2)[1], on_three)
