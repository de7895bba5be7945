"""Remembers evicted hashes, with their class, their reuses and the epoch of their last use.

A hash belongs to one bucket, which is a cache line of entries `epoch | class | reuses |
fingerprint`. A full bucket drops the entry that was used longest ago. A stranger is taken for a
known hash about once in half a million times, which changes a statistic and never an answer.
"""

from warmfleet.cache.layout import HISTORY_WAYS, header_of
from warmfleet.cache.memory import leaf, prefetch, word_at
from warmfleet.cache.table import mix
from warmfleet.core.arrays import Longs

_FINGERPRINT_BITS = 22
_FINGERPRINT = 2**_FINGERPRINT_BITS - 1
_REUSE_BITS = 3
_CLASS_BITS = 5
_REUSE_SHIFT = _FINGERPRINT_BITS
_CLASS_SHIFT = _REUSE_SHIFT + _REUSE_BITS
_EPOCH_SHIFT = _CLASS_SHIFT + _CLASS_BITS

FOREIGN = 2**_CLASS_BITS - 1  # in place of a class: it was cached elsewhere, and nobody here waits


@leaf
def _bucket(state: Longs, key: int) -> int:
    """Returns the word at which a key's bucket starts."""
    header = header_of(state)
    index = (((key >> 32) & 0xFFFFFFFF) * header.num_history_buckets) >> 32
    return int(header.history_at + HISTORY_WAYS * index)


@leaf
def _fingerprint(key: int) -> int:
    return int((key >> 7) & _FINGERPRINT)


@leaf
def prefetch_bucket(state: Longs, low: int, high: int) -> None:
    """Asks the CPU to load a hash's bucket."""
    prefetch(state, _bucket(state, mix(low, high)))


@leaf
def reuses_of(entry: int) -> int:
    """Returns how often an entry's block had been reused."""
    return (entry >> _REUSE_SHIFT) & ((1 << _REUSE_BITS) - 1)


@leaf
def class_of(entry: int) -> int:
    """Returns the class that an entry's block was in, or `FOREIGN`."""
    return (entry >> _CLASS_SHIFT) & ((1 << _CLASS_BITS) - 1)


@leaf
def epoch_of(entry: int) -> int:
    """Returns the epoch in which an entry's block was last used."""
    return (entry >> _EPOCH_SHIFT) - 1


@leaf
def remember(state: Longs, low: int, high: int, block_class: int, reuses: int, epoch: int) -> int:
    """Adds a hash that is not there. Returns the entry that made room, or 0."""
    key = mix(low, high)
    bucket = _bucket(state, key)
    # The epoch is in the highest bits, so the least entry is an empty one, or else the oldest.
    way = 0
    dropped = word_at(state, bucket).value
    for other in range(1, HISTORY_WAYS):
        entry = word_at(state, bucket + other).value
        if entry < dropped:
            way = other
            dropped = entry
    # The epoch is stored plus one, so that no entry is 0.
    stamp = ((epoch + 1) << _EPOCH_SHIFT) | (block_class << _CLASS_SHIFT) | (reuses << _REUSE_SHIFT)
    word_at(state, bucket + way).value = stamp | _fingerprint(key)
    return int(dropped)


@leaf
def recall(state: Longs, low: int, high: int, remove: bool) -> int:
    """Returns the hash's entry, or 0. With `remove`, the entry is taken out."""
    key = mix(low, high)
    bucket = _bucket(state, key)
    for way in range(HISTORY_WAYS):
        entry = word_at(state, bucket + way).value
        if (entry & _FINGERPRINT) == _fingerprint(key) and entry:
            if remove:
                word_at(state, bucket + way).value = 0
            return int(entry)
    return 0
