"""Latent attention on the fused kernels, against transformers."""

import numpy as np
import pytest
import torch

from support.families import family_folder, write_family
from support.stepping import (
    assert_like_transformers,
    assert_scores_like_transformers,
    plan_of,
    random_prompts,
    score_in_chunks,
    tables_for,
)
from support.sweeps import sweep
from support.torch_runners import fused_runner
from warmfleet.workers.gpu import inputs, latent
from warmfleet.workers.gpu.compared_step import ComparedStep, MadeUpStep

# Two dense layers, since the interpreter is slow over experts.
DENSE = {"first_k_dense_replace": 2, "mlp_layer_types": None}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("dense"), "deepseek-v3", **DENSE)


@sweep("name", ["dense", "deepseek-v3", "glm-4.7-flash"])
def test_one_graph_serves_chunks_and_decoding(gpu, dense, name):
    folder = dense if name == "dense" else family_folder(name)
    runner = fused_runner(gpu, folder, graphs=[20], thin_products=False)
    assert_scores_like_transformers(runner, folder, random_prompts(19, 3), sizes=(17, 1))


@pytest.mark.slow
def test_a_shared_prefix_is_one_task_for_all_who_decode(gpu, dense):
    runner, prompts = (
        fused_runner(gpu, dense, thin_products=False),
        random_prompts(1, 2, 3, shared=64),
    )
    assert_like_transformers(runner, dense, prompts, shared=64, num_tokens=2)
    words = runner.kernels.words.cpu().numpy()
    num_tasks = words[2 * inputs.NARROW + 1] + words[2 * inputs.WIDE + 1]
    tasks = words[words[2 * inputs.NARROW] :][: num_tasks * inputs.TASK_WORDS].reshape(
        num_tasks, -1
    )
    assert [count for _, count, _, start, _, _ in tasks.tolist() if start < 64] == [3]


@pytest.mark.slow
def test_exact_kernels_give_the_same_bits_in_any_chunks(gpu, dense):
    runner, prompts = fused_runner(gpu, dense, exact=True), random_prompts(21)
    assert_scores_like_transformers(runner, dense, prompts, sizes=[20])
    whole, in_chunks = (score_in_chunks(runner, prompts, each) for each in ([20], [18, 1]))
    np.testing.assert_array_equal(whole, in_chunks)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ComparedStep, MadeUpStep])
@pytest.mark.parametrize("is_right", [True, False])
def test_the_start_up_check_with_more_heads_than_a_program_takes(
    gpu, tmp_path, monkeypatch, kind, is_right
):
    heads = {"num_attention_heads": 36, "num_key_value_heads": 36, "num_hidden_layers": 1}
    runner = fused_runner(gpu, write_family(tmp_path, "deepseek-v3", **heads), torch.bfloat16)
    if not is_right:
        unfold = latent.unfold
        monkeypatch.setattr(latent, "unfold", lambda *each: unfold(*each).roll(1, 1))
    prompts = random_prompts(7, 2)
    plan = plan_of(runner.info, prompts, [0, 0], tables_for(runner.info, prompts, 0))
    step = kind(runner.kernels, plan, runner.state)
    runner.kernels.model.forward(step)
    wrong = [each.place for each in step.comparisons if not each.error <= each.limit]
    assert wrong == ([] if is_right else ["the attention of layer 0, in a step of 9 tokens"])
