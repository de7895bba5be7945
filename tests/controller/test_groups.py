"""The index and the placer count a prefix only where its window or state is held too."""

import numpy as np
import pytest

from support.placement import ScriptedFleet, prompt
from warmfleet.cache.events import DEVICE_STORED, HOST_STORED, CacheEvents
from warmfleet.cache.prefixes import closing_hashes, longest_prefix, tail_hashes
from warmfleet.controller.index import PrefixIndex
from warmfleet.core.spec import CacheGroups, FullAttentionGroup, RecurrentGroup, WindowGroup

RECURRENT = CacheGroups.of(FullAttentionGroup(), RecurrentGroup(3))


def names(hashes):
    return set(map(tuple, hashes.tolist()))


def plainly_longest(groups, hashes, held):
    def can_go_on(count):
        full = hashes[: count * groups.has_full]
        return names(full) | names(closing_hashes(groups, 4, hashes[:count])) <= held

    return max(filter(can_go_on, range(len(hashes) + 1)))


@pytest.mark.parametrize(
    "groups",
    [
        RECURRENT,
        CacheGroups.of(FullAttentionGroup(), WindowGroup(10, 2)),
        CacheGroups.of(WindowGroup(13, 2)),
    ],
)
def test_the_index_and_a_worker_find_the_same_prefix_as_a_plain_search(groups):
    random, hashes, lengths = np.random.default_rng(0), prompt(chat=20), set()
    for _ in range(10):
        index, tiers = PrefixIndex(groups, 4), {}
        for worker_id in (0, 1, 2, 3, 63, 64, 200):
            tiers[worker_id] = []
            for kind in (DEVICE_STORED, HOST_STORED):
                full = hashes[: random.integers(21) * groups.has_full]
                stored = np.concatenate(
                    [full, tail_hashes(groups, hashes[random.random(20) < 0.5])]
                )
                index.apply(worker_id, CacheEvents.of(stored, kind))
                tiers[worker_id].append(names(stored))
        match = index.match(hashes)
        for worker_id, (device, host) in tiers.items():
            assert match.on_device[worker_id] == plainly_longest(groups, hashes, device)
            held = device | host
            assert (
                match.stored[worker_id]
                == match.expected[worker_id]
                == plainly_longest(groups, hashes, held)
            )
            found, _ = longest_prefix(
                groups,
                4,
                hashes,
                lambda h, held=held: np.array([tuple(x) in held for x in h.tolist()], bool),
            )
            assert found == match.stored[worker_id]
            lengths.add(found)
    assert len(lengths) > 10


def test_a_request_goes_to_the_snapshot_and_learns_where_the_prompts_part():
    fleet, hashes = ScriptedFleet(groups=RECURRENT), prompt(system=30, chat=30)
    fleet.store(0, hashes[:50])
    fleet.store(1, np.concatenate([hashes[:30], closing_hashes(RECURRENT, 16, hashes[:30])]))
    placement = fleet.place(hashes)
    assert placement.member.worker_id == 1 and placement.hint.source is None
    assert (placement.hint.num_blocks_elsewhere, placement.hint.num_blocks_matched) == (0, 50)


def test_a_snapshot_after_the_last_token_is_of_no_use():
    fleet, hashes = ScriptedFleet(routing="round-robin", groups=RECURRENT), prompt(chat=8)
    fleet.store(1, np.concatenate([hashes, tail_hashes(RECURRENT, hashes[[4, 7]])]))
    assert fleet.place(hashes, tail=0).hint.num_blocks_elsewhere == 5
