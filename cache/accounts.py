"""Counts each tenant's blocks in a pool, for compiled loops.

Each block that is not free has a *label*: the number of its owner, and the *account* of that
owner's tenant. `Owners` hands both out. An account has a *quota*, and its own eviction queues, so
that eviction can pass over the accounts that hold no more than their quota.
"""

from warmfleet.cache.layout import ACCOUNT_MASK, header_of, label_at
from warmfleet.cache.memory import leaf, operation
from warmfleet.core.arrays import Longs


@leaf
def account_of(state: Longs, block_id: int) -> int:
    """Returns the account that a block counts against."""
    return int(label_at(state, header_of(state).labels_at + block_id).value & ACCOUNT_MASK)


@leaf
def has_flag(state: Longs, block_id: int, flag: int) -> bool:
    """Returns whether a block's label has `DISOWNED`, or `PREFETCHED`."""
    return bool(label_at(state, header_of(state).labels_at + block_id).value & flag)


@leaf
def flip_flag(state: Longs, block_id: int, flag: int) -> None:
    """Gives a block's label a flag that it lacks, or takes away one that it has."""
    label_at(state, header_of(state).labels_at + block_id).value ^= flag


@leaf
def set_label(state: Longs, block_id: int, label: int) -> None:
    """Labels a block that has just been allocated."""
    label_at(state, header_of(state).labels_at + block_id).value = label


@leaf
def charge(state: Longs, label: int, count: int) -> None:
    """Counts blocks against a label's account, before the victims for them are chosen.

    So a tenant that an allocation takes past its quota pays for it with its own blocks.
    """
    header = header_of(state)
    header.held[label & ACCOUNT_MASK] += count
    header.last_label = label


@operation
def count_protected(state: Longs, account: int) -> int:
    """Counts the unreferenced blocks that lie within the quotas of all other accounts."""
    header = header_of(state)
    count = 0
    for other in range(header.num_accounts):
        if other != account:
            excess = max(0, header.held[other] - header.quotas[other])
            count += max(0, header.evictable[other] - excess)
    return count
