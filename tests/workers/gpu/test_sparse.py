"""The kernels of sparse and compressed attention, and of hyper-connections."""

import pytest
import torch

from support.families import family_folder
from support.gpu_doubles import HAS_GPU
from support.sparse_models import (
    NAMES,
    assert_a_cached_last_token_stores_nothing,
    assert_hides_the_first_token,
    write_with_ties,
)
from support.stepping import assert_scores_like_transformers, random_prompts
from support.sweeps import sweep
from support.torch_runners import fused_runner
from warmfleet.workers.gpu import checks, sparse, sparse_attention
from warmfleet.workers.gpu.compared_step import MixersStep
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.probe_steps import plan_of

# Few tokens, deep in their contexts. One ends an entry of each rate, and one sees too few keys.
DEEP = [(2, 0, 385), (1, 0, 300), (1, 0, 9)]


def deviation(runner, shape=DEEP):
    steps = [(MixersStep, plan_of(runner.info, shape, has_own_blocks=True))]
    return checks.kernel_deviation(runner.kernels, runner.state, steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES if HAS_GPU else ["glm-5", "deepseek-v4"])
def test_one_graph_serves_a_padded_and_mixed_step_as_transformers_would(gpu, name, monkeypatch):
    folder = family_folder(name)
    runner = fused_runner(gpu, folder, graphs=[20], thin_products=False)
    monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    assert_scores_like_transformers(runner, folder, random_prompts(19, 2), sizes=[18])


@sweep(
    ("name", "dtype"),
    [("deepseek-v4", torch.float32), ("glm-5", torch.float32), ("deepseek-v4", torch.bfloat16)],
)
def test_each_kernel_equals_plain_torch_where_many_scores_tie(
    gpu, name, dtype, tmp_path, monkeypatch
):
    monkeypatch.setattr(sparse, "_MAX_SCORES", 3 * 128)  # so that tokens take turns
    monkeypatch.setattr(sparse_attention, "_PICKED_ROWS", 64)
    runner = fused_runner(gpu, write_with_ties(tmp_path, name, monkeypatch), dtype)
    assert deviation(runner).error < (1e-4 if dtype == torch.float32 else 0.02)


@pytest.mark.slow
def test_the_check_at_start_up_finds_an_indexer_that_chooses_the_worst_keys(gpu, monkeypatch):
    select = sparse_attention.select
    monkeypatch.setattr(
        sparse_attention,
        "select",
        lambda launch, words, op, queries, weights, *rest: select(
            launch, words, op, queries, -weights, *rest
        ),
    )
    found = deviation(fused_runner(gpu, family_folder("glm-5")), DEEP[1:2])
    assert found.error > found.limit and "Select" in found.place


@pytest.mark.slow
def test_a_prediction_heads_layer_sees_nothing_of_position_0(gpu, monkeypatch):
    assert_hides_the_first_token(
        lambda folder: fused_runner(gpu, folder, thin_products=False), monkeypatch
    )


@pytest.mark.slow
def test_the_last_token_of_a_wholly_cached_prompt_leaves_its_block_as_it_is(gpu):
    runner = fused_runner(gpu, family_folder("glm-5"), thin_products=False)
    assert_a_cached_last_token_stores_nothing(runner)
