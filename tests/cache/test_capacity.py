import functools

import pytest

from support.pools import prefix, serve
from warmfleet.cache.capacity import CapacityCurve
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.scales import SCALES
from warmfleet.simulator.workloads import generate

CAPACITY = 4000


@functools.cache
def prompts():
    trace = generate("chat", 500, block_size=64)
    return [request.hashes[: request.num_prompt_tokens // 64] for request in trace.requests]


def curve_of(max_sample):
    curve = CapacityCurve(max_sample)
    for hashes in prompts():
        curve.record(hashes, 64 * len(hashes) + 1, 64, CAPACITY)
    return [tokens / curve.prompt_tokens for tokens in curve.hit_tokens]


@pytest.mark.parametrize(("max_sample", "tolerance"), [(CAPACITY, 1e-12), (256, 0.03)])
def test_the_curve_is_what_lru_pools_of_those_sizes_reach(max_sample, tolerance):
    total = sum(64 * len(hashes) + 1 for hashes in prompts())
    pools = [BlockPool(int(scale * CAPACITY), "lru") for scale in SCALES]
    exact = [64 * sum(serve(pool, hashes) for hashes in prompts()) / total for pool in pools]
    assert exact[0] + 0.1 < exact[-1]
    assert curve_of(max_sample) == pytest.approx(exact, abs=tolerance)


def test_a_fleet_that_changes_size_keeps_what_the_curve_knew():
    curve = CapacityCurve()
    for capacity in (0, 100, 150):
        curve.record(prefix(1, 10), 161, 16, capacity)
    assert (curve.prompt_tokens, curve.hit_tokens) == (322, (160,) * len(SCALES))
