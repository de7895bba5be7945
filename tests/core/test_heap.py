"""An `LLM` gives its user's collector back as it found it."""

import gc

import pytest

from warmfleet.core.heap import fewer_collections


@pytest.mark.parametrize(("before", "during"), [(700, 20_000), (0, 0), (10**6, 10**6)])
def test_the_threshold_is_only_raised_and_the_last_to_leave_restores_it(before, during):
    original = gc.get_threshold()
    gc.set_threshold(before)
    try:
        with fewer_collections:
            with fewer_collections:
                pass
            assert gc.get_threshold()[0] == during
        assert gc.get_threshold() == (before, *original[1:])
    finally:
        gc.set_threshold(*original)
