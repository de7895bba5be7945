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

FOREIGN = 2**_CLASS_BITS - 1  # in place of a class: it was cached elsewhere, and nobody here waits


@leaf
def _bucket(state: Longs, key: int) -> int:
    header = header_of(state)
    return int(
        header.history_at + HISTORY_WAYS * ((key >> 32 & 2**32 - 1) * header.num_buckets >> 32)
    )


@leaf
def prefetch_bucket(state: Longs, low: int, high: int) -> None:
    prefetch(state, _bucket(state, mix(low, high)))


@leaf
def reuses_of(entry: int) -> int:
    return entry >> _FINGERPRINT_BITS & (1 << _REUSE_BITS) - 1


@leaf
def class_of(entry: int) -> int:
    return entry >> _FINGERPRINT_BITS + _REUSE_BITS & (1 << _CLASS_BITS) - 1


@leaf
def epoch_of(entry: int) -> int:
    return (entry >> _FINGERPRINT_BITS + _REUSE_BITS + _CLASS_BITS) - 1


@leaf
def remember(state: Longs, low: int, high: int, block_class: int, reuses: int, epoch: int) -> int:
    """Adds a hash that is not there. Returns the entry that made room, or 0."""
    key = mix(low, high)
    bucket = _bucket(state, key)
    way, dropped = 0, word_at(state, bucket).value
    for other in range(1, HISTORY_WAYS):
        entry = word_at(state, bucket + other).value
        if entry < dropped:
            way, dropped = other, entry
    stamp = ((epoch + 1 << _CLASS_BITS | block_class) << _REUSE_BITS | reuses) << _FINGERPRINT_BITS
    word_at(state, bucket + way).value = stamp | key >> 7 & _FINGERPRINT
    return int(dropped)


@leaf
def recall(state: Longs, low: int, high: int, remove: bool) -> int:
    """The hash's entry, or 0."""
    key = mix(low, high)
    bucket = _bucket(state, key)
    for way in range(HISTORY_WAYS):
        entry = word_at(state, bucket + way).value
        if entry & _FINGERPRINT == key >> 7 & _FINGERPRINT and entry:
            if remove:
                word_at(state, bucket + way).value = 0
            return int(entry)
    return 0
