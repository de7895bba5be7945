"""Learns how likely each class of block is to be reused at each age, and so what it is worth."""

import math

from warmfleet.cache.eviction import age_bin, epoch_at, first_class
from warmfleet.cache.layout import EPOCH_S, NUM_AGE_BINS, NUM_CLASSES, header_of
from warmfleet.cache.memory import leaf, operation
from warmfleet.cache.reuse_hints import NUM_ENDINGS, NUM_REUSE_HINTS
from warmfleet.core.arrays import Longs

_LAST = NUM_AGE_BINS - 1  # has no end, and is worth nothing
# Evidence halves once the pool has turned over so many times, and so many sequences have ended.
_HALF_LIFE_TURNOVERS = 24
_HALF_LIFE_SEQUENCES = 512
_SPREAD = 6  # An age shares its evidence with so many bins on each side.


@leaf
def _shift_of(age: int) -> int:
    """Returns the shift for which an age bin is `2 ** shift` epochs wide."""
    return max(0, age // 4 - 1)


@leaf
def _grow_older(state: Longs, num_epochs: int) -> None:
    """Moves the counts of waiting hashes to their later age bins, and adds the time they waited."""
    header = header_of(state)
    before = header.epoch
    header.epoch = header.epoch + num_epochs
    for age in range(_LAST - 1, -1, -1):
        shift = _shift_of(age)
        first_epoch = ((before >> shift) - (age - 4 * shift)) << shift
        later = age_bin(first_epoch, header.epoch)
        for c in range(NUM_CLASSES):
            count = header.waiting[age, c]
            header.waiting[age, c] = 0
            header.exposure[age, c] += count * num_epochs
            header.waiting[later, c] += count
            count = header.unreferenced[age, c]
            header.unreferenced[age, c] = 0
            header.unreferenced[later, c] += count


@leaf
def _refine(state: Longs, first: int, end: int, level: int, run: float) -> None:
    """Fits `rates[level]` to the classes from `first` up to `end`.

    The result is the level above, scaled, except at ages where many hits say otherwise. Blocks come
    back a whole prompt at a time, so hits are far less evidence than their number says. The level
    above therefore weighs as much as one prompt of `run` blocks.
    """
    header = header_of(state)
    all_hits = all_expected = run
    for age in range(_LAST):
        hits = exposure = 0.0
        for c in range(first, end):
            hits += header.hits[age, c]
            exposure += header.exposure[age, c]
        header.observed[age] = hits
        header.expected[age] = exposure * header.rates[level - 1, age]
        all_hits += hits
        all_expected += header.expected[age]
    scale = all_hits / all_expected
    for age in range(_LAST):
        hits = expected = run
        for near in range(max(age - _SPREAD, 0), min(age + _SPREAD + 1, _LAST)):
            weight = 1 - abs(near - age) / (_SPREAD + 1)
            hits += weight * header.observed[near]
            expected += weight * header.expected[near] * scale
        header.rates[level, age] = header.rates[level - 1, age] * scale * hits / expected


@leaf
def _estimate_worth(state: Longs, c: int) -> None:
    """Sets a class's worth at each age: the most hits for each epoch of stay, over all stays."""
    header = header_of(state)
    stays = header.best_stays
    for age in range(_LAST - 1, -1, -1):
        rate = header.rates[3, age]
        width = 1 << _shift_of(age)
        end = age + 1
        time = width / (1 + rate * width)
        hits = rate * time
        # The stay grows for as long as what comes after it is worth more than its mean so far.
        while end < _LAST and header.worth[end, c] * time > hits:
            more = (1 - hits) * stays[end]
            time = time + more
            hits = hits + more * header.worth[end, c]
            end = header.best_ends[end]
        header.worth[age, c] = hits / time
        stays[age] = time
        header.best_ends[age] = end


@leaf
def _learn(state: Longs) -> None:
    """Fades the old evidence, and works out the worth of every class and age again."""
    header = header_of(state)
    half_lives = header.num_new_blocks / header.num_blocks / _HALF_LIFE_TURNOVERS
    if header.runs:  # A host tier sees no sequences.
        half_lives = min(half_lives, header.num_new_sequences / _HALF_LIFE_SEQUENCES)
    decay = 0.5**half_lives
    header.num_new_blocks = header.num_new_sequences = 0
    for age in range(_LAST):
        # Before any evidence, the chance of a hit falls with age, and the order is that of LRU.
        header.rates[0, age] = 1 / (4 + ((age - 4 * _shift_of(age)) << _shift_of(age)))
        for c in range(NUM_CLASSES):
            header.hits[age, c] *= decay
            header.exposure[age, c] *= decay
    header.runs *= decay
    header.squared_runs *= decay
    run = (1 + header.squared_runs) / (1 + header.runs)  # the length of a typical prompt
    # Each level refines the one above: all endings together, then a reuse hint, then a class.
    _refine(state, 0, first_class(NUM_ENDINGS), 1, run)
    for reuse_hint in range(NUM_REUSE_HINTS):
        first = first_class(reuse_hint)
        end = first_class(reuse_hint + 1)
        _refine(state, first, end, 2, run)
        for c in range(first, end):
            _refine(state, c, c + 1, 3, run)
            _estimate_worth(state, c)


@operation
def set_time(state: Longs, now_s: float) -> None:
    """Moves the clock on, and learns again if enough has happened since the last time."""
    header = header_of(state)
    header.now_s = max(header.now_s, now_s)
    start = header.epoch
    now = epoch_at(header.now_s)
    while header.epoch < now:  # in strides that skip no bin
        _grow_older(state, min(now - header.epoch, max(1, (header.epoch - start) // 8)))
    has_evidence = 16 * header.num_new_blocks >= header.num_blocks or header.num_new_sequences >= 16
    if now > start and has_evidence:
        _learn(state)


@operation
def count_by_worth(state: Longs, out: Longs) -> None:
    """Adds to `out[i]` the cached blocks that should give about `2 ** -i` hits a second."""
    header = header_of(state)
    if not header.adaptive:
        return
    for age in range(_LAST):
        for c in range(NUM_CLASSES):
            if header.unreferenced[age, c] and header.worth[age, c]:
                level = max(0, int(0.5 - math.log2(header.worth[age, c] / EPOCH_S)))
                if level < len(out):
                    out[level] += header.unreferenced[age, c]
