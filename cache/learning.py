"""Learns how likely each class of block is to be reused at each age, and so what it is worth."""

from warmfleet.cache.eviction import age_bin, epoch_at, first_class
from warmfleet.cache.layout import NUM_AGE_BINS, NUM_CLASSES, header_of
from warmfleet.cache.memory import leaf, operation
from warmfleet.cache.outlooks import NUM_ENDINGS, NUM_OUTLOOKS
from warmfleet.core.arrays import Longs

_LAST = NUM_AGE_BINS - 1  # has no end, and is worth nothing


@leaf
def _shift_of(age: int) -> int:
    """A bin is `2 ** shift` epochs wide."""
    return max(0, age // 4 - 1)


@leaf
def _grow_older(state: Longs, num_epochs: int) -> None:
    header = header_of(state)
    before, header.epoch = header.epoch, header.epoch + num_epochs
    for age in range(_LAST - 1, -1, -1):
        shift = _shift_of(age)
        later = age_bin((before >> shift) - (age - 4 * shift) << shift, header.epoch)
        for c in range(NUM_CLASSES):
            count, header.waiting[age, c] = header.waiting[age, c], 0
            header.exposure[age, c] += count * num_epochs
            header.waiting[later, c] += count


@leaf
def _refine(state: Longs, first: int, end: int, level: int, spread: int, prior: float, scale_prior: float) -> None:
    """Fits `rates[level]` to some classes: the level above, scaled, except at ages where many hits
    say otherwise.
    """
    header = header_of(state)
    all_hits = all_expected = scale_prior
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
        hits = expected = prior
        for near in range(max(age - spread, 0), min(age + spread + 1, _LAST)):
            weight = 1 - abs(near - age) / (spread + 1)
            hits += weight * header.observed[near]
            expected += weight * header.expected[near] * scale
        header.rates[level, age] = header.rates[level - 1, age] * scale * hits / expected


@leaf
def _estimate_worth(state: Longs, c: int) -> None:
    """At each age, the most hits for each epoch of stay, over all lengths of stay."""
    header = header_of(state)
    stays = header.best_stays
    for age in range(_LAST - 1, -1, -1):
        rate, width, end = header.rates[3, age], 1 << _shift_of(age), age + 1
        time = width / (1 + rate * width)
        hits = rate * time
        while end < _LAST and header.worth[end, c] * time > hits:
            more = (1 - hits) * stays[end]
            time, hits, end = time + more, hits + more * header.worth[end, c], header.best_ends[end]
        header.worth[age, c], stays[age], header.best_ends[age] = hits / time, time, end


@leaf
def _learn(state: Longs) -> None:
    header = header_of(state)
    k = header.knobs
    turnovers = header.num_new_blocks / header.num_blocks
    decay = 0.5 ** min(turnovers / k[0], header.num_new_sequences / k[1])
    if header.num_new_sequences == 0:
        decay = 0.5 ** (turnovers / k[0])
    header.num_new_blocks = header.num_new_sequences = 0
    for age in range(_LAST):
        header.rates[0, age] = 1 / (4 + (age - 4 * _shift_of(age) << _shift_of(age)))
        for c in range(NUM_CLASSES):
            header.hits[age, c] *= decay
            header.exposure[age, c] *= decay
    header.runs *= decay
    header.squared_runs *= decay
    run = (1 + header.squared_runs) / (1 + header.runs)
    _refine(state, 0, first_class(NUM_ENDINGS), 1, int(k[2]), k[3] * run, run)
    for outlook in range(NUM_OUTLOOKS):
        first, end = first_class(outlook), first_class(outlook + 1)
        _refine(state, first, end, 2, int(k[4]), k[5] * run, k[6] * run)
        for c in range(first, end):
            _refine(state, c, c + 1, 3, int(k[7]), k[8] * run, k[9] * run)
            _estimate_worth(state, c)


@operation
def set_time(state: Longs, now_s: float) -> None:
    header = header_of(state)
    header.now_s = max(header.now_s, now_s)
    start, now = header.epoch, epoch_at(header.now_s)
    while header.epoch < now:  # in strides that skip no bin
        _grow_older(state, min(now - header.epoch, max(1, (header.epoch - start) // 8)))
    if now > start and (16 * header.num_new_blocks >= header.num_blocks or header.num_new_sequences >= 16):
        _learn(state)
