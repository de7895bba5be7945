"""Learns how likely each class of block is to be reused at each age, and ranks the queues by it."""

import numpy as np

from warmfleet.cache.layout import NUM_AGE_BINS, NUM_CLASSES, NUM_EPOCHS, block_at, header_of
from warmfleet.cache.memory import leaf
from warmfleet.core.arrays import Longs

# Ages in epochs: a bin for each of the first eight, then four bins for each doubling.
_BIN_STARTS = np.array(
    [*range(8), *(step << shift for shift in range(1, 7) for step in range(4, 8)), NUM_EPOCHS]
)
assert len(_BIN_STARTS) == NUM_AGE_BINS + 1
_BIN_OF_AGE = np.repeat(np.arange(NUM_AGE_BINS), np.diff(_BIN_STARTS)).astype(np.uint8)
_DECAY = 0.5 ** (1 / 256)
# Blocks come back a whole prompt at a time, so hits are far less evidence than their number says.
# Hence ages share theirs with `_SPREAD` bins on each side, and a class starts out typical, by as
# many hits as an epoch has blocks, and `_SHAPE_PRIOR` times that at each age.
_SPREAD = 4
_SHAPE_PRIOR = 8


@leaf
def epoch_at(state: Longs, tick: int) -> int:
    return int(tick >> header_of(state).epoch_shift)


@leaf
def queue_of(state: Longs, block_class: int) -> int:
    return block_class if header_of(state).adaptive else 0


@leaf
def start_waiting(state: Longs, block_class: int) -> None:
    header = header_of(state)
    header.waiting[block_class, epoch_at(state, header.tick) & NUM_EPOCHS - 1] += 1


@leaf
def stop_waiting(state: Longs, block_class: int, epoch: int, reused: bool) -> None:
    """A hash last used in `epoch` was reused, or is no longer watched."""
    header = header_of(state)
    age = epoch_at(state, header.tick) - epoch
    if age < NUM_EPOCHS:
        header.waiting[block_class, epoch & NUM_EPOCHS - 1] -= 1
        if reused:
            header.hits[block_class, _BIN_OF_AGE[age]] += 1
            header.exposure[block_class, _BIN_OF_AGE[age]] += 1


@leaf
def _estimate_typical(state: Longs) -> None:
    header = header_of(state)
    for b in range(NUM_AGE_BINS):
        hits, exposure = 0.0, 1.0
        for near in range(max(b - _SPREAD, 0), min(b + _SPREAD + 1, NUM_AGE_BINS)):
            weight = _SPREAD + 1 - abs(near - b)
            for c in range(NUM_CLASSES):
                hits += weight * header.hits[c, near]
                exposure += weight * header.exposure[c, near]
        header.typical[b] = hits / exposure


@leaf
def _estimate_rates(state: Longs, c: int) -> None:
    """A class follows the typical curve, scaled, except at ages where many hits say otherwise."""
    header = header_of(state)
    hits = expected = float(1 << header.epoch_shift)
    prior_hits = _SHAPE_PRIOR * hits
    for b in range(NUM_AGE_BINS):
        hits += header.hits[c, b]
        expected += header.exposure[c, b] * header.typical[b]
    for b in range(NUM_AGE_BINS):
        rate = header.typical[b] * hits / expected
        surprise = (header.hits[c, b] + prior_hits) / (header.exposure[c, b] * rate + prior_hits)
        header.rates[b] = rate * surprise


@leaf
def _estimate_worth(state: Longs, c: int) -> None:
    """At each age, the most hits for each epoch of stay, over all lengths of stay."""
    header = header_of(state)
    for b in range(NUM_AGE_BINS):
        best, hits, stay, surviving = 0.0, 0.0, 0.0, 1.0
        for later in range(b, NUM_AGE_BINS):
            rate, width = header.rates[later], _BIN_STARTS[later + 1] - _BIN_STARTS[later]
            time = surviving * width / (1 + rate * width)
            hits += rate * time
            stay += time
            surviving -= rate * time
            best = max(best, hits / stay)
        header.worth[c, b] = best


@leaf
def end_epoch(state: Longs, epoch: int) -> None:
    header = header_of(state)
    for c in range(NUM_CLASSES):
        for b in range(NUM_AGE_BINS):
            header.hits[c, b] *= _DECAY
            header.exposure[c, b] *= _DECAY
        for age in range(NUM_EPOCHS):
            header.exposure[c, _BIN_OF_AGE[age]] += header.waiting[c, epoch - age & NUM_EPOCHS - 1]
        header.waiting[c, epoch + 1 & NUM_EPOCHS - 1] = 0
    _estimate_typical(state)
    for c in range(NUM_CLASSES):
        _estimate_rates(state, c)
        _estimate_worth(state, c)


@leaf
def goes_before(state: Longs, block_id: int, other_id: int) -> bool:
    header, block, other = header_of(state), block_at(state, block_id), block_at(state, other_id)
    now = epoch_at(state, header.tick)
    age = min(now - epoch_at(state, block.freed_tick), NUM_EPOCHS - 1)
    other_age = min(now - epoch_at(state, other.freed_tick), NUM_EPOCHS - 1)
    worth = header.worth[block.reuses, _BIN_OF_AGE[age]]
    other_worth = header.worth[other.reuses, _BIN_OF_AGE[other_age]]
    return bool(
        worth < other_worth or (worth == other_worth and block.freed_tick < other.freed_tick)
    )
