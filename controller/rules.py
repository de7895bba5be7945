"""Placement rules that only pick a worker, and make no pulls: the cache-blind baselines."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from warmfleet.controller.costs import Loads
from warmfleet.controller.index import Match
from warmfleet.core.arrays import Longs
from warmfleet.messages.placement import PlaceRequest

# Gets the slots that can take the request, in the order of their next turns, and returns one.
Rule: TypeAlias = Callable[[PlaceRequest, Longs, Loads, Match], int]


def round_robin(request: PlaceRequest, slots: Longs, loads: Loads, match: Match) -> int:
    return int(slots[0])


def least_loaded(request: PlaceRequest, slots: Longs, loads: Loads, match: Match) -> int:
    """The fewest prompt tokens to compute, then the fewest sequences."""
    order = np.lexsort((loads["num_sequences"][slots], loads["queued_tokens"][slots]))
    return int(slots[order[0]])


RULES: dict[str, Rule] = {"round-robin": round_robin, "least-loaded": least_loaded}
