"""What a worker learns of the price of drafts."""

import numpy as np

from warmfleet.workers.scheduler.speculation import StepCosts


def after_a_step_with(num_drafts, times_as_long):
    """Returns the costs of 1, 2, 4 and more drafts for 8 sequences, before and after that step."""
    costs = StepCosts(8)
    before = costs.of(8).copy()
    costs.add(8, 0, 1.0)
    costs.add(8, num_drafts, times_as_long)
    return before, costs.of(8)


def test_longer_drafts_are_priced_by_the_longest_that_were_tried():
    before, after = after_a_step_with(8, 1.75)
    np.testing.assert_allclose(after[3:7], [1.75, 2.5, 4, 7], rtol=1e-6)
    assert (after[:3] == before[:3]).all()


def test_the_cost_of_a_few_drafts_says_nothing_of_many():
    before, after = after_a_step_with(2, 1.5)
    assert np.isclose(after[1], 1.5) and (after[2:] == before[2:]).all()
