"""Drives a block pool with requests that are given as hashes, and counts its work."""

import numpy as np

from warmfleet.cache.layout import NUM_COUNTS, Views
from warmfleet.cache.reuse_hints import NUM_ENDINGS, NUM_REUSE_HINTS, UNFINISHED
from warmfleet.simulator.trace import chain


def prefix(name, length):
    """The first `length` hashes of the chain with this number."""
    return chain(np.full(length, name, np.uint64))


def store(pool, hashes):
    """Computes every block anew, and returns the blocks still held."""
    block_ids = pool.allocate(len(hashes))
    pool.register(block_ids, hashes, written=True)
    return block_ids


def serve(pool, hashes, ending=UNFINISHED):
    """Runs a request from start to end, and returns how many blocks it reused."""
    found = pool.lookup(hashes)
    pool.touch(found)
    pool.free(np.concatenate([found, store(pool, hashes[len(found) :])]), ending=ending)
    return len(found)


def hit_rate(pool, prompts, gap_s=1.0):
    num_reused = 0
    for hashes in prompts:
        pool.set_time(Views.of(pool.state).header["now_s"] + gap_s)
        num_reused += serve(pool, hashes)
    return num_reused / sum(map(len, prompts))


def reuse_hints_of(pool, hashes):
    """What eviction takes these cached blocks for."""
    hint_of = [*sorted(NUM_COUNTS * [*range(NUM_ENDINGS)]), *range(NUM_ENDINGS, NUM_REUSE_HINTS)]
    block_ids = pool.find(hashes)
    assert (block_ids >= 0).all()
    return {hint_of[each] for each in Views.of(pool.state).blocks["block_class"][block_ids]}


def keys(hashes):
    return [tuple(row) for row in hashes.tolist()]


def mean_probes(state):
    """Buckets of the table that a lookup reads: for a hash that is held, and one that is not."""
    table = Views.of(state).table
    used, empty = np.flatnonzero(table), np.flatnonzero(table == 0)
    homes = ((table[used] >> 32) * np.uint64(len(table)) >> 32).astype(np.int64)
    buckets = np.arange(len(table))
    next_empty = np.append(empty, empty[0] + len(table))[np.searchsorted(empty, buckets)]
    return 1 + ((used - homes) % len(table)).mean(), 1 + (next_empty - buckets).mean()


def records_changed(before, after):
    """Blocks, with their queue links, and table buckets that differ between two states."""
    old, new = Views.of(before), Views.of(after)
    return int((old.blocks != new.blocks).sum() + (old.table != new.table).sum())
