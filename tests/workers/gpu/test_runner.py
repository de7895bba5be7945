"""Whole steps on the fused kernels: graphs, overlap, flash-attn and block copies."""

import threading
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from support.engines import Driver, Oracle
from support.families import trained, write_family
from support.stepping import (
    assert_carries_tokens,
    assert_like_transformers,
    generate,
    plan_of,
    random_prompts,
    reference_logprobs,
    score,
)
from support.torch_runners import fused_runner, plain_runner
from warmfleet.models import open_checkpoint
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.torch import blocks as torch_blocks
from warmfleet.workers.torch import runner as torch_runner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen3"), "qwen3")


def test_one_graph_serves_padded_mixed_and_shared_steps(gpu, model, monkeypatch):
    runner = fused_runner(gpu, model, graphs=[8, 200], early_launches=gpu.capability >= (9, 0))
    monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    assert_like_transformers(runner, model, random_prompts(1, 9, 20, shared=128), 128, num_tokens=2)
    assert_like_transformers(runner, model, random_prompts(1, 4), num_tokens=2)


@pytest.mark.slow
def test_a_16_bit_model_stays_close(gpu, model, torch_dtype):
    tolerance = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.3}[torch_dtype]
    runner = fused_runner(gpu, model, torch_dtype, thin_products=torch_dtype != torch.float32)
    assert_like_transformers(runner, model, random_prompts(3, 30), 0, tolerance, num_tokens=2)


@pytest.mark.slow
def test_sampled_tokens_reach_the_next_step_without_the_host(gpu, model):
    assert_carries_tokens(fused_runner(gpu, model, graphs=[4]))


@pytest.mark.slow
def test_a_graph_checks_drafts_in_overlapped_steps(gpu, model):
    runner = fused_runner(gpu, model, graphs=[8])
    (prompt,), oracle = random_prompts(2), Oracle(wrong=0)
    answer = generate(plain_runner(model), [prompt], 5)[0][0].tolist()
    oracle.texts.append(prompt + answer[:3] + [answer[3] ^ 1])
    driver = Driver(runner, drafter=oracle, max_num_seqs=8)
    assert driver.generate(prompt, 5).tokens[0] == answer
    # The oracle's first offer ends with the second token, and its next is the wrong fourth.
    assert (driver.stats.drafted_tokens, driver.stats.accepted_tokens) == (2, 1)


@pytest.mark.slow
def test_a_graph_reads_new_weights(gpu, model, tmp_path):
    runner, new = fused_runner(gpu, model, graphs=[4]), trained(model, tmp_path / "new")
    runner.stage_weights(open_checkpoint(new))()
    assert_like_transformers(runner, new, random_prompts(2), num_tokens=1)


@pytest.mark.slow
def test_rows_are_sampled_and_scored_in_parts(gpu, model, monkeypatch):
    monkeypatch.setattr(torch_runner, "LOGIT_ROWS", 4)
    runner, (prompt,) = fused_runner(gpu, model), random_prompts(7)
    assert_like_transformers(runner, model, random_prompts(1, 2, 3, 4, 5), num_tokens=1)
    scores, expected = score(runner, prompt), reference_logprobs(model, prompt)[:-1]
    np.testing.assert_allclose(scores.chosen, expected[range(6), prompt[1:]], atol=1e-3)
    np.testing.assert_array_equal(scores.top_ids, np.argsort(-expected)[:, :2])


def test_a_step_may_sample_nothing(gpu, model):
    runner = fused_runner(gpu, model)
    plan = plan_of(runner.info, random_prompts(9), [0], np.zeros((1, 1), np.int32))
    arrays = {k: v[:0] for k, v in asdict(plan.sampling).items() if isinstance(v, np.ndarray)}
    result = run_step(runner, replace(plan, sampling=replace(plan.sampling, **arrays)))
    assert len(result.token_ids) == 0 and runner.state.kv[1][:, 0, 8].any()


@pytest.mark.slow
def test_blocks_survive_a_trip_through_the_host_and_a_copy_in_the_pool(gpu, model, monkeypatch):
    monkeypatch.setattr(torch_blocks, "COPY_BYTES", 2 * fused_runner(gpu, model).info.block_bytes)
    runner, (prompt,) = fused_runner(gpu, model), random_prompts(104)
    info, (first, second, third) = runner.info, np.arange(21, dtype=np.int32).reshape(3, 7)
    run_step(runner, plan_of(info, [prompt[:-1]], [0], first[None]))
    data = np.zeros((7, info.block_bytes), np.uint8)
    runner.blocks.read(first, data, first)
    data.flags.writeable = False
    writer = threading.Thread(target=runner.blocks.write, args=(second, data, first))
    writer.start()
    writer.join()
    plan = plan_of(info, [prompt] * 3, [103] * 3, np.stack([first, second, third]))
    top = run_step(runner, replace(plan, block_copies=np.stack([first, third], 1))).logprobs.top
    np.testing.assert_allclose(top[1:], top[[0, 0]], atol=1e-5)


def test_arrays_arrive_together_each_aligned_for_a_kernel(gpu):
    arrays = [np.arange(7, dtype=np.int32), np.full((3, 2), 0.5, np.float32)[:, ::-1], np.arange(3)]
    for tensor, array in zip(gpu.upload(*arrays), arrays, strict=True):
        np.testing.assert_array_equal(tensor.cpu(), array)
        assert tensor.data_ptr() % 16 == 0
