"""The device's sampler against the CPU's: a stream may move from one to the other."""

import numpy as np
import pytest
import torch

from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.sampler import Sampler
from warmfleet.workers.runner.plan import LogitEdits, SamplingPlan, TokenMasks
from warmfleet.workers.runner.sampling import StepSampler

ROWS, VOCAB_SIZE = 300, 1003


def random_plan(rng, with_limits):
    def pick(values, dtype):
        return rng.choice(np.array(values, dtype), ROWS)

    edited = rng.choice(ROWS * VOCAB_SIZE, 20000, replace=False)
    edited.sort()
    masked = np.arange(0, ROWS, 3, dtype=np.int32)
    return SamplingPlan(
        rows=np.arange(ROWS, dtype=np.int32),
        temperatures=pick([0, 1e-9, 0.5, 1, 2], np.float32),
        top_ks=pick([0, 0, 1, 5, 2**31 - 1] if with_limits else [0], np.int32),
        top_ps=pick([1, 1, 1e-9, 0.5, 0.9] if with_limits else [1], np.float32),
        min_ps=pick([0, 0, 0.1, 1], np.float32),
        seeds=rng.integers(0, 2**64, ROWS, np.uint64),
        choices=pick(range(4), np.int32),
        positions=pick(range(100000), np.int32),
        edits=LogitEdits(
            (edited // VOCAB_SIZE).astype(np.int32),
            (edited % VOCAB_SIZE).astype(np.int32),
            rng.choice(np.array([1, 1.3], np.float32), len(edited)),
            rng.choice(np.array([0, 2, -np.inf], np.float32), len(edited)),
        ),
        masks=TokenMasks(masked, rng.integers(-(2**31), 2**31, (len(masked), 32), np.int32)),
        logprob_rows=np.arange(1, ROWS, 7, dtype=np.int32),
        num_top_logprobs=5,
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("with_limits", [False, True])
@pytest.mark.parametrize("with_ties", [False, True])
def test_both_samplers_pick_the_same_tokens(device, with_limits, with_ties):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    rng = np.random.default_rng(0)
    logits = rng.normal(-4, 2, (ROWS, VOCAB_SIZE)).astype(np.float32)
    logits = logits.round() + np.float32(0) if with_ties else logits
    plan = random_plan(rng, with_limits)
    tokens, logprobs = Sampler(VOCAB_SIZE, Threads(1)).sample(logits, plan)

    def put(array):
        return torch.tensor(array, device=device)

    result = StepSampler(plan, put)(put(logits))
    assert (tokens != logits.argmax(axis=1)).sum() > 50
    np.testing.assert_array_equal(result.token_ids, tokens)
    np.testing.assert_array_equal(result.logprobs.top_ids, logprobs.top_ids)
    np.testing.assert_allclose(result.logprobs.top, logprobs.top, atol=1e-4)
    np.testing.assert_allclose(result.logprobs.chosen, logprobs.chosen, atol=1e-4)
