import itertools

import numpy as np
import pytest

from support.placement import entries, prompt
from warmfleet.cache.events import (
    DEVICE_REMOVED,
    DEVICE_STORED,
    HOST_STORED,
    CacheEvents,
    digest_of,
)
from warmfleet.controller import index_ops
from warmfleet.controller.index import MIN_EVICTED_HASHES, PrefixIndex
from warmfleet.core.options import MAX_WORKERS


def random_hashes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 2**64, (count, 2), dtype=np.uint64)


def leading(blocks, held):
    return len(list(itertools.takewhile(held.__contains__, blocks)))


@pytest.mark.parametrize(
    "worker_ids",
    [[0, 1], list(range(7)), [0, 5, 62, 63, 64, 127, 128, 700, MAX_WORKERS - 1]],
    ids=len,
)
def test_the_index_agrees_with_plain_sets(worker_ids):
    random = np.random.default_rng(len(worker_ids))
    prompts = [prompt(system=3, **{f"user{n % 3}": 4, f"turn{n}": 150}) for n in range(8)]
    index, tiers, flights = (
        PrefixIndex(),
        {worker_id: (set(), set()) for worker_id in worker_ids},
        [],
    )
    for step in range(1, 500):
        worker_id = worker_ids[random.integers(min(len(worker_ids), 1 + step // 10))]
        hashes = prompts[random.integers(len(prompts))]
        part = hashes[random.choice([0, 0, 2, 9]) : random.choice([3, 8, 20, 157])]
        action = random.choice(9, p=[0.3, 0.15, 0.15, 0.1, 0.1, 0.1, 0.04, 0.03, 0.03])
        if action < 4:
            index.apply(worker_id, CacheEvents.of(part, action))
            change = set.difference_update if action % 2 else set.update
            change(tiers[worker_id][action // 2], map(tuple, part.tolist()))
        elif action == 4:
            index.add_pending(worker_id, part, step)
            flights.append((worker_id, part))
        elif action < 8 and flights:
            index.remove_pending(*flights.pop(random.integers(len(flights))))
        elif action == 8:
            index.drop(worker_id)
            tiers[worker_id] = set(), set()

        blocks, match = list(map(tuple, hashes.tolist())), index.match(hashes)
        for worker_id in (worker_id for worker_id in worker_ids if worker_id < index.num_workers):
            device, host = tiers[worker_id]
            pending = {tuple(h) for s, part in flights if s == worker_id for h in part.tolist()}
            assert match.on_device[worker_id] == leading(blocks, device)
            assert match.stored[worker_id] == leading(blocks, device | host)
            assert match.expected[worker_id] == leading(blocks, device | host | pending)
    index.check_invariants()
    for worker_id, (device, host) in tiers.items():
        wanted = {(h, DEVICE_STORED) for h in device} | {(h, HOST_STORED) for h in host}
        assert entries(index.blocks_of(worker_id)) == wanted


def test_a_block_that_every_worker_holds_leaves_with_the_last():
    index, hashes = PrefixIndex(), prompt(system=3)
    for worker_id in range(MAX_WORKERS):
        index.apply(worker_id, CacheEvents.of(hashes, DEVICE_STORED))
    remaining = np.full(MAX_WORKERS, 3)
    for worker_id in np.random.default_rng(0).permutation(MAX_WORKERS).tolist():
        index.apply(worker_id, CacheEvents.of(hashes, DEVICE_REMOVED))
        remaining[worker_id] = 0
        assert (index.match(hashes).stored == remaining).all()
    assert index.num_entries() == 0


def test_hashes_that_share_a_word_are_different_blocks():
    index, hashes = PrefixIndex(), np.array([[7, 1], [7, 2], [8, 1], [0, 0]], np.uint64)
    index.apply(0, CacheEvents.of(hashes[[0, 3]], DEVICE_STORED))
    assert [index.match(block[None]).stored[0] for block in hashes] == [1, 0, 0, 1]


def test_the_digest_follows_events_in_both_tiers():
    index, hashes = PrefixIndex(), random_hashes(100)
    kept = CacheEvents.of(hashes[:60], DEVICE_STORED), CacheEvents.of(hashes[40:], HOST_STORED)
    index.apply(3, CacheEvents.of(hashes, DEVICE_STORED))
    index.apply(3, CacheEvents.join(CacheEvents.of(hashes[60:], DEVICE_REMOVED), kept[1]))
    assert index.digest(3) == digest_of(CacheEvents.join(*kept))


def test_evictions_are_remembered_with_their_worker_and_pending_blocks_are_not():
    index, hashes = PrefixIndex(), prompt(chat=10)
    index.apply(2, CacheEvents.of(hashes[:6], DEVICE_STORED))
    index.add_pending(1, hashes, 1)
    assert (index.match(hashes).num_seen, index.match(hashes).evicted_by) == (6, None)
    index.remove_pending(1, hashes)
    index.apply(2, CacheEvents.of(hashes[2:6], DEVICE_REMOVED))
    assert (index.match(hashes).num_seen, index.match(hashes).evicted_by) == (6, 2)


def test_memory_stays_bounded_under_churn_and_old_evictions_fade():
    index, first = PrefixIndex(), random_hashes(1000, seed=999)
    sizes = set()
    for hashes in [first, *(random_hashes(MIN_EVICTED_HASHES // 16, seed) for seed in range(48))]:
        index.apply(0, CacheEvents.of(hashes, DEVICE_STORED))
        index.drop(0)
        sizes.add(index.num_bytes)
    assert len(sizes) == 2
    assert sum(index.match(block[None]).num_seen for block in first) < 100
    assert all(index.match(block[None]).num_seen for block in hashes[-1:])


def test_no_layout_of_hashes_needs_another_compilation():
    index, hashes = PrefixIndex(), random_hashes(8)
    unaligned = np.frombuffer(b"\0" + hashes.tobytes(), np.uint64, offset=1).reshape(-1, 2)
    for variant in unaligned, np.asfortranarray(hashes), hashes.repeat(2, axis=0)[::2]:
        index.apply(0, CacheEvents(variant, np.frombuffer(bytes(8), np.uint8)))
        assert index.match(variant).stored[0] == 8
    assert len(index_ops.apply_events.signatures) == len(index_ops.look_up.signatures) == 1


def test_events_that_could_corrupt_the_index_are_refused():
    index, hashes = PrefixIndex(), random_hashes(4)
    with pytest.raises(ValueError, match="4 hashes came with 3 kinds"):
        index.apply(0, CacheEvents(hashes, np.zeros(3, np.uint8)))
    with pytest.raises(ValueError, match="Worker id"):
        index.apply(MAX_WORKERS, CacheEvents.of(hashes, DEVICE_STORED))
    index.apply(0, CacheEvents.of(hashes, 200))
    assert index.num_entries() == 0
