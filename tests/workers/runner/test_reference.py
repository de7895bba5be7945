import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.attention import assert_close, nested_step, random_pool, written_out_attention
from warmfleet.workers.runner.plan import LogitEdits, LogitRules, SamplingPlan, TokenMasks
from warmfleet.workers.torch import reference


@settings(max_examples=40)
@given(
    seed=st.integers(0, 99),
    query_lens=st.lists(st.sampled_from([1, 1, 2, 6]), min_size=1, max_size=7),
    tile_elements=st.sampled_from([1, 2000, 1 << 26]),
)
def test_plain_attention_is_right_however_it_is_tiled(seed, query_lens, tile_elements):
    plan = nested_step(np.random.default_rng(seed), 4, query_lens, (4, 8), most_own=9)
    keys, values = random_pool(plan, 4, 2, 8)
    queries = torch.randn(sum(query_lens), 6, 8, generator=torch.Generator().manual_seed(0))
    visible = np.stack([0 * plan.positions, plan.positions])
    arrays = map(torch.tensor, (visible, plan.block_tables))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "TILE_ELEMENTS", tile_elements)
        found = reference.paged_attention(
            queries, keys, values, plan, *arrays, reference.ScoreRules(8**-0.5)
        )
    assert_close(found, written_out_attention(queries, keys, values, plan))


def test_each_part_of_a_sampling_plan_gets_its_own_rows_rules():
    rows, special = np.arange(7, dtype=np.int32), np.array([0, 1, 6], np.int32)
    rules = LogitRules(
        LogitEdits(special, 10 + special, special, special), TokenMasks(special[2:], special[2:])
    )
    parts = list(SamplingPlan(*[rows] * 8, special[1:], 5).parts(rules, 3))
    assert [part.seeds.tolist() for part, _ in parts] == [[0, 1, 2], [3, 4, 5], [6]]
    (first, first_rules), (second, second_rules), (last, last_rules) = parts
    assert (first.logprob_rows, second.logprob_rows, last.logprob_rows) == ([1], None, [0])
    assert first_rules.edits.token_ids.tolist() == [10, 11] and first_rules.masks is None
    assert second_rules == LogitRules()
    assert (last_rules.edits.rows, last_rules.edits.token_ids, last_rules.masks.rows) == (
        [0],
        [16],
        [0],
    )
