"""Checks what must hold between any two operations on a pool."""

from collections import defaultdict

import numpy as np

from warmfleet.cache import ops
from warmfleet.cache.eviction import age_of
from warmfleet.cache.layout import (
    ACCOUNT_MASK,
    BLANK,
    FREE_QUEUE,
    MAX_ACCOUNTS,
    NUM_CLASSES,
    PENDING,
    SPARE,
    SPARE_QUEUE,
    WRITTEN,
    Views,
)
from warmfleet.core.arrays import Longs


def check_invariants(state: Longs) -> None:
    """Raises `AssertionError` if a pool's counts, queues and table disagree with its blocks."""
    views = Views.of(state)
    _check_counts(state, views)
    _check_accounts(views)
    _check_queues(views)
    _check_table(state, views)


def _check_counts(state: Longs, views: Views) -> None:
    header = views.header
    blocks = views.blocks
    assert (blocks["refs"] >= 0).all() and (blocks["pins"] >= 0).all()
    is_idle = (blocks["refs"] == 0) & (blocks["pins"] == 0)
    assert header["num_free"] == (is_idle & (blocks["status"] == BLANK)).sum()
    assert header["num_cached"] == (is_idle & (blocks["status"] == WRITTEN)).sum()
    is_unreferenced = (blocks["refs"] == 0) & (blocks["status"] == WRITTEN)
    assert header["num_spare"] == (is_unreferenced & (blocks["fate"] == SPARE)).sum()
    assert blocks["refs"][blocks["status"] == PENDING].all(), "a pending block has no holder"
    assert blocks["queued"][is_idle].all(), "a block is lost"
    assert not blocks["queued"][blocks["refs"] > 0].any(), "a block in use can be handed out"
    assert (header["waiting"] >= header["unreferenced"]).all() and (
        header["unreferenced"] >= 0
    ).all()
    counted = np.zeros_like(header["unreferenced"])
    kept = blocks[is_unreferenced & (blocks["fate"] != SPARE)]
    times_s, which = np.unique(kept["freed_s"], return_inverse=True)
    ages = np.array([age_of(state, time_s) for time_s in times_s.tolist()], np.int64)
    np.add.at(counted, (ages[which], kept["block_class"]), 1)
    assert (header["unreferenced"] == counted).all(), (
        "a block is counted at another age, or not at all"
    )


def _check_accounts(views: Views) -> None:
    header = views.header
    blocks = views.blocks
    accounts = views.labels & ACCOUNT_MASK
    is_held = (blocks["refs"] > 0) | (blocks["pins"] > 0) | (blocks["status"] != BLANK)
    assert (header["held"] == np.bincount(accounts[is_held], minlength=MAX_ACCOUNTS)).all()
    unreferenced = accounts[(blocks["refs"] == 0) & (blocks["status"] == WRITTEN)]
    assert (header["evictable"] == np.bincount(unreferenced, minlength=MAX_ACCOUNTS)).all()
    assert not header["held"][header["num_accounts"] :].any(), "eviction overlooks an account"


def _check_queues(views: Views) -> None:
    blocks = views.blocks
    older = blocks["older"].tolist()
    newer = blocks["newer"].tolist()
    queue_of = np.full(len(blocks), -1)
    for queue in (*range(views.header["num_accounts"] * NUM_CLASSES), FREE_QUEUE, SPARE_QUEUE):
        members = []
        last = -1 - queue
        block_id = int(views.sentinels[queue]["newer"])
        while block_id >= 0:
            assert older[block_id] == last, "a queue's links disagree"
            members.append(block_id)
            last = block_id
            block_id = newer[block_id]
        assert block_id == -1 - queue and views.sentinels[queue]["older"] == last
        queue_of[members] = queue
    class_queue = (views.labels & ACCOUNT_MASK) * NUM_CLASSES
    if views.header["adaptive"]:
        class_queue += blocks["block_class"]
    cached_queue = np.where(blocks["fate"] == SPARE, SPARE_QUEUE, class_queue)
    expected = np.where(blocks["status"] == BLANK, FREE_QUEUE, cached_queue)
    assert (queue_of == np.where(blocks["queued"], expected, -1)).all(), "a block is misplaced"
    assert not blocks["pins"][queue_of == FREE_QUEUE].any(), "a pinned block can be handed out"


def _check_table(state: Longs, views: Views) -> None:
    blocks = views.blocks
    block_ids = np.flatnonzero(blocks["status"] != BLANK)
    first_ids = np.empty(len(block_ids), np.int32)
    ops.find(state, views.hashes[block_ids], first_ids)
    assert (first_ids >= 0).all(), "a hash cannot be found"
    twins = defaultdict(set)
    for first_id, block_id in zip(first_ids.tolist(), block_ids.tolist(), strict=True):
        twins[first_id].add(block_id)
    assert np.count_nonzero(views.table) == len(twins), "the table has a stale entry"
    following = blocks["next_twin"].tolist()
    status = blocks["status"].tolist()
    assert (blocks["previous_twin"][blocks["next_twin"][block_ids]] == block_ids).all()
    for first_id, members in twins.items():
        ring = [first_id]
        while following[ring[-1]] != first_id:
            assert status[following[ring[-1]]] <= status[ring[-1]], "a written block is hidden"
            ring.append(following[ring[-1]])
        assert set(ring) == members
