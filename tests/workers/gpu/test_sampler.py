"""The GPU's samplers against the CPU's: a stream may move from one to the other."""

import dataclasses

import numpy as np
import pytest
import torch

from support.gpu_doubles import HAS_GPU
from support.sweeps import sweep
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.sampler import Sampler
from warmfleet.workers.gpu import sampler as fused
from warmfleet.workers.runner.plan import NO_RULES, LogitEdits, LogitRules, SamplingPlan, TokenMasks
from warmfleet.workers.torch.reference import PlainKernels

VOCAB_SIZE = 1003


def random_plan(rng, count, with_limits=True):
    def pick(values, dtype):
        return rng.permutation(np.resize(np.array(values, dtype), count))

    return SamplingPlan(
        rows=np.arange(count, dtype=np.int32),
        temperatures=pick([0, 1e-9, 0.5, 1, 1, 2, 2], np.float32),
        top_ks=pick([0, 0, 0, 1, 5, 40, 600, 2**31 - 1] if with_limits else [0], np.int32),
        top_ps=pick([1, 1, 1e-9, 0.5, 0.9, 0.9] if with_limits else [1], np.float32),
        min_ps=pick([0, 0, 0, 0, 0.1, 1], np.float32),
        seeds=rng.integers(0, 2**64, count, np.uint64),
        choices=pick(range(4), np.int32),
        positions=rng.integers(0, 100000, count, np.int32),
        logprob_rows=np.arange(1, count, 7, dtype=np.int32),
        num_top_logprobs=5,
    )


def random_rules(rng, count):
    edited = np.sort(rng.choice(count * VOCAB_SIZE, 70 * count, replace=False))
    masked = np.arange(0, count, 3, dtype=np.int32)
    edits = LogitEdits(
        (edited // VOCAB_SIZE).astype(np.int32),
        (edited % VOCAB_SIZE).astype(np.int32),
        rng.choice(np.array([1, 1.3], np.float32), len(edited)),
        rng.choice(np.array([0, 2, -np.inf], np.float32), len(edited)),
    )
    bits = rng.integers(-(2**31), 2**31, (len(masked), 32), np.int32)
    return LogitRules(edits, TokenMasks(masked, bits))


@pytest.fixture
def sampler(gpu, monkeypatch):
    monkeypatch.setattr(fused, "MAX_LANES", 512)  # so that a row takes more than one turn
    return fused.GpuSampler(VOCAB_SIZE, gpu)


def sample(sampler, gpu, logits, plan, rules=NO_RULES):
    tokens = torch.full((len(logits),), -1, dtype=torch.int32, device=gpu.where)
    sampler.sample(logits.to(gpu.where), plan, rules, tokens)
    return tokens.cpu().numpy()


def assert_like_the_cpu(sampler, gpu, logits, plan, rules):
    wide, before = logits.float().numpy(), logits.clone()
    expected = Sampler(logits.shape[1], Threads(1)).sample(wide, plan, rules)
    assert (expected.token_ids != wide.argmax(axis=1)).mean() > 0.15
    np.testing.assert_array_equal(sample(sampler, gpu, logits, plan, rules), expected.token_ids)
    assert torch.equal(logits, before)
    rows = plan.logprob_rows
    chosen, top_ids, top = sampler.score(
        logits[rows].to(gpu.where), *gpu.upload(expected.token_ids[rows]), 5
    )
    np.testing.assert_array_equal(top_ids.cpu(), expected.logprobs.top_ids)
    np.testing.assert_allclose(top.cpu(), expected.logprobs.top, atol=1e-4)
    np.testing.assert_allclose(chosen.cpu(), expected.logprobs.chosen, atol=1e-4)


def random_logits(rng, count, with_ties, vocab_size=VOCAB_SIZE):
    logits = rng.normal(-4, 2, (count, vocab_size)).astype(np.float32)
    return torch.from_numpy(logits.round() + np.float32(0) if with_ties else logits)


@pytest.mark.parametrize("with_limits", [False, True])
@pytest.mark.parametrize("with_ties", [False, True])
def test_plain_torch_picks_the_cpus_tokens(gpu, with_limits, with_ties):
    rng = np.random.default_rng(0)
    logits, plan = random_logits(rng, 300, with_ties), random_plan(rng, 300, with_limits)
    assert_like_the_cpu(PlainKernels(None, gpu), gpu, logits, plan, random_rules(rng, 300))


@sweep("with_ties", [False, True])
def test_the_kernels_pick_the_cpus_tokens(gpu, sampler, with_ties):
    rng, count = np.random.default_rng(with_ties), 600 if HAS_GPU else 24
    logits, plan = random_logits(rng, count, with_ties), random_plan(rng, count)
    rules = NO_RULES if with_ties else random_rules(rng, count)
    assert_like_the_cpu(sampler, gpu, logits.half() if with_ties else logits, plan, rules)


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
def test_they_do_at_a_real_vocabulary_in_bfloat16(gpu):
    rng = np.random.default_rng(0)
    logits, plan = random_logits(rng, 150, False, 128256).bfloat16(), random_plan(rng, 150)
    assert_like_the_cpu(fused.GpuSampler(128256, gpu), gpu, logits, plan, NO_RULES)


def test_top_p_counts_the_weight_of_tokens_too_light_to_be_listed(gpu, sampler):
    """With them the best token alone has less than top-p, so the second stays in."""
    logits = torch.full((6, VOCAB_SIZE), float(np.log(3e-4)))
    logits[:, 700], logits[:, 3] = 0, float(np.log(0.6))
    ones = np.ones(6, np.float32)
    plan = random_plan(np.random.default_rng(3), 6, with_limits=False)
    plan = dataclasses.replace(plan, temperatures=ones, top_ps=0.6 * ones, min_ps=0 * ones)
    assert set(sample(sampler, gpu, logits, plan)) == {3, 700}


def test_logits_that_are_not_numbers_still_give_a_token_of_the_vocabulary(gpu, sampler):
    logits = torch.tensor([torch.nan, -torch.inf, torch.inf])[:, None].repeat(2, VOCAB_SIZE)
    tokens = sample(sampler, gpu, logits, random_plan(np.random.default_rng(0), 6))
    assert tokens.min() >= 0 and tokens.max() < VOCAB_SIZE


def test_no_alternatives_may_be_asked_for(gpu, sampler):
    logits = random_logits(np.random.default_rng(0), 2, False)
    targets = gpu.upload(np.array([5, 1002], np.int32))
    chosen, top_ids, top = sampler.score(logits.to(gpu.where), *targets, 0)
    assert top_ids.shape == top.shape == (2, 0)
    np.testing.assert_allclose(chosen.cpu(), logits.log_softmax(1)[[0, 1], [5, 1002]], atol=1e-4)
