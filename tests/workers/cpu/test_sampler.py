"""Sampled tokens against the distribution that the settings describe."""

import numpy as np
import pytest

from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.sampler import Sampler
from warmfleet.workers.runner.plan import SamplingPlan

VOCAB_SIZE = 70
LOGITS = np.random.default_rng(0).normal(0, 2, VOCAB_SIZE).astype(np.float32)


def draw(seeds, choices, positions, temperature=1, top_k=0, top_p=1, min_p=0, num_threads=2):
    columns = np.broadcast_arrays(temperature, top_k, top_p, min_p, seeds, choices, positions)
    plan = SamplingPlan(np.arange(len(columns[0])), *columns)
    logits = np.tile(LOGITS, (len(plan.rows), 1))
    return Sampler(VOCAB_SIZE, Threads(num_threads)).sample(logits, plan).token_ids


def probabilities(temperature=1, top_k=VOCAB_SIZE, top_p=1, min_p=0):
    order = np.argsort(-LOGITS)
    weights = np.exp((LOGITS[order].astype(float) - LOGITS.max()) / temperature)
    weights[(weights < min_p) | (np.arange(VOCAB_SIZE) >= top_k)] = 0
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    return (weights / weights.sum())[np.argsort(order)]


@pytest.mark.parametrize("varied", ["seeds", "choices", "positions"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.5, "top_k": 5},
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.1, "top_k": 30, "top_p": 0.9},
    ],
)
def test_tokens_follow_their_distribution(settings, varied):
    count, expected = 20_000, probabilities(**settings)
    keys = {"seeds": 7, "choices": 0, "positions": 3} | {varied: np.arange(count)}
    found = np.bincount(draw(**keys, **settings), minlength=VOCAB_SIZE) / count
    assert not found[expected == 0].any()
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected / count) + 1 / count).all()


def test_a_token_depends_on_neither_the_batch_nor_the_threads():
    positions = np.arange(200)
    whole = draw(5, 1, positions)
    assert len(set(whole)) > 10
    assert draw(5, 1, positions[::-3], num_threads=1).tolist() == whole[::-3].tolist()
