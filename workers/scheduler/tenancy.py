"""Decides whose sequence gives up its row and blocks, when tenants compete for them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from warmfleet.workers.scheduler.requests import Sequence

# One that has been preempted so often keeps its place, or a large sequence might never end.
MAX_PREEMPTIONS_FOR_TENANTS = 4


@dataclass(slots=True)
class TenantHolding:
    """The running sequences of one tenant."""

    weight: float
    sequences: dict[Sequence, None] = field(default_factory=dict)  # oldest first

    def rows(self) -> list[int]:
        """Returns their rows of the batch table."""
        return [sequence.row for sequence in self.sequences]


def find_excess(
    holdings: Mapping[int, TenantHolding],
    claimant: Sequence,
    wanted: int,
    measure: Callable[[TenantHolding], int],
) -> Sequence | None:
    """Returns the sequence to preempt for a waiting one, or None if that one has to wait.

    `measure` gives a tenant's amount of what is short, of which the claimant needs `wanted`. It has
    a claim only if its tenant would still be under its share. It then takes from the tenant that
    has the most for its weight, which therefore has no claim to take it back.
    """
    amounts = {tenant: measure(holding) for tenant, holding in holdings.items()}
    others = [tenant for tenant in holdings if tenant != claimant.tenant]
    if not others:
        return None
    own = amounts.get(claimant.tenant, 0) + wanted
    total_weight = claimant.weight + sum(holdings[tenant].weight for tenant in others)
    if own / claimant.weight >= (sum(amounts.values()) + wanted) / total_weight:
        return None
    largest = max(others, key=lambda tenant: amounts[tenant] / holdings[tenant].weight)
    for sequence in reversed(holdings[largest].sequences):
        if sequence.num_preemptions < MAX_PREEMPTIONS_FOR_TENANTS:
            return sequence
    return None
