"""Says which keys each of a step's tokens attends to, for the attention of every device."""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Ints
from warmfleet.models.config import AttentionShape
from warmfleet.workers.runner.plan import StepPlan


class VisibleKeys(NamedTuple):
    """The positions of the first and the last key that each token sees.

    Neither falls within a sequence. With a window of 4, the tokens at the positions 6 to 8 have

        first  [3, 4, 5], or [4, 4, 8] if the window is chunked
        last   [6, 7, 8], or [7, 7, 8] if the layer sees ahead and an image ends at 7
    """

    first: Ints
    last: Ints

    def in_window_table(self, plan: StepPlan, block_size: int) -> "VisibleKeys":
        """Counts the positions from the start of each sequence's table, as `for_column` does."""
        assert plan.windows is not None
        num_skipped = plan.windows.first_blocks * np.int32(block_size)
        by_token = np.repeat(num_skipped, np.diff(plan.query_starts))
        return VisibleKeys(self.first - by_token, self.last - by_token)


def visible_keys(plan: StepPlan, shape: AttentionShape) -> VisibleKeys:
    """Returns what the step's tokens see in a layer of this shape."""
    positions = plan.positions
    first = np.minimum(positions, shape.first_key)
    if shape.window:
        num_earlier = positions % shape.window if shape.is_chunked else shape.window - 1
        first = np.maximum(first, positions - num_earlier)
    if shape.sees_ahead and plan.last_seen is not None:
        return VisibleKeys(first, plan.last_seen)
    return VisibleKeys(first, positions)


def hides_early_keys(shape: AttentionShape) -> bool:
    """Says whether a token's first key can be any but the sequence's first."""
    return bool(shape.window or shape.first_key)
