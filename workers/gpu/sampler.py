"""Picks tokens with the CPU's noise, and reports log-probabilities, with no sort.

A program takes one row. A first pass finds a bound below which no token can survive top-k, top-p or
min-p; a second lists the tokens above it. The exact cuts and the noise are worked out on that list.
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.launch import kernel, next_power_of_2
from warmfleet.workers.runner.plan import LogitRules, SamplingPlan

MAX_LANES = 4096
_EDITS = 1024  # for a program
_SETTINGS = tl.constexpr(8)  # words for a row
_LOWEST = tl.constexpr(float(np.finfo(np.float32).min))
_INFINITY = tl.constexpr(float("inf"))


class GpuSampler:
    def __init__(self, vocab_size: int, gpu: Gpu) -> None:
        self._gpu, self._vocab_size = gpu, vocab_size
        lanes = min(MAX_LANES, next_power_of_2(vocab_size))
        self._options = {"VOCAB": vocab_size, "LANES": lanes, "num_warps": max(1, lanes // 256)}
        # Each program's list, which may be as long as the vocabulary.
        shape = (gpu.num_processors, vocab_size)
        self._lists = [
            torch.empty(shape, dtype=t, device=gpu.where) for t in (torch.float32, torch.int32)
        ]

    def sample(self, logits: Tensor, plan: SamplingPlan, rules: LogitRules, out: Tensor) -> None:
        settings = np.empty((len(logits), _SETTINGS.value), np.int32)
        floats = settings.view(np.float32)
        floats[:, 0], floats[:, 1], floats[:, 2] = plan.temperatures, plan.top_ps, plan.min_ps
        settings[:, 3], settings[:, 4], settings[:, 5] = plan.top_ks, plan.positions, plan.choices
        settings.view(np.uint64)[:, 3] = plan.seeds
        if rules.edits is not None or rules.masks is not None:
            logits = self._with_rules(logits, rules)
        _sample[self._grid(logits)](
            logits, *self._gpu.upload(settings), *self._lists, out, len(logits), **self._options
        )

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
        count, num_top = len(logits), min(num_top, self._vocab_size)
        chosen = logits.new_empty(count, dtype=torch.float32)
        shape = (count, max(1, num_top))  # An empty tensor's null pointer is no kernel's argument.
        top_ids, top = token_ids.new_empty(shape), chosen.new_empty(shape)
        _score[self._grid(logits)](
            logits, token_ids, *self._lists, chosen, top_ids, top, count, num_top, **self._options
        )
        return chosen, top_ids[:, :num_top], top[:, :num_top]

    def _grid(self, logits: Tensor) -> tuple[int]:
        return (min(len(logits), self._gpu.num_processors),)

    def _with_rules(self, logits: Tensor, rules: LogitRules) -> Tensor:
        logits, edits, masks = logits.to(torch.float32, copy=True), rules.edits, rules.masks
        if edits is not None and (count := len(edits.rows)):
            columns = self._gpu.upload(edits.rows, edits.token_ids, edits.penalties, edits.biases)
            _edit[(-(-count // _EDITS),)](logits, *columns, count, self._vocab_size, _EDITS)
        if masks is not None:
            grid = (len(masks.rows), -(-self._vocab_size // self._options["LANES"]))
            _mask[grid](logits, *self._gpu.upload(masks.rows, masks.bits), **self._options)
        return logits


@kernel
def _edit(
    logits: tl.tensor,
    rows: tl.tensor,
    token_ids: tl.tensor,
    penalties: tl.tensor,
    biases: tl.tensor,
    count: int,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = tl.program_id(0) * LANES + tl.arange(0, LANES)
    live = at < count
    targets = (
        logits + tl.load(rows + at, live, 0).to(tl.int64) * VOCAB + tl.load(token_ids + at, live, 0)
    )
    old, penalty = tl.load(targets, live, 0.0), tl.load(penalties + at, live, 1.0)
    new = tl.minimum(tl.maximum(tl.where(old > 0, old / penalty, old * penalty), _LOWEST), -_LOWEST)
    tl.store(targets, new + tl.load(biases + at, live, 0.0), live)


@kernel
def _mask(
    logits: tl.tensor, rows: tl.tensor, bits: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> None:
    mask, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    words = tl.load(bits + mask * ((VOCAB + 31) // 32) + ids // 32, ids < VOCAB, -1)
    row = logits + tl.load(rows + mask).to(tl.int64) * VOCAB
    tl.store(row + ids, -_INFINITY, (words >> (ids % 32)) & 1 == 0)


@kernel
def _load(values: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(values + at, at < count, -_INFINITY).to(tl.float32)


@kernel
def _first_best(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The highest score, and the lowest id that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, ids, 2**31 - 1))


@kernel
def _lane_peaks(row: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """The highest logit of each lane, and its token. A NaN never is."""
    peaks, ids = tl.full((LANES,), -_INFINITY, tl.float32), tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, VOCAB, LANES, num_stages=3):
        at = start + tl.arange(0, LANES)
        x = _load(row, at, VOCAB)
        peaks, ids = tl.where(x > peaks, x, peaks), tl.where(x > peaks, at, ids)
    return peaks, ids


@kernel
def _ranked(rank: tl.tensor) -> tl.tensor:
    """The float32 values in order: rank 0 is 0.0."""
    return tl.where(rank >= 0, rank, -(2**31) - rank).to(tl.int32).to(tl.float32, bitcast=True)


@kernel
def _lane_bound(peaks: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The `count`th highest of the lanes' peaks. At least so many tokens reach it."""
    rank = tl.full((), -0x7F7FFFFF, tl.int64)
    for bit in range(32):
        higher = tl.minimum(rank + (tl.full((), 2**31, tl.int64) >> bit), 0x7F800000)
        rank = tl.where(tl.sum((peaks >= _ranked(higher)).to(tl.int32)) >= count, higher, rank)
    return _ranked(rank)


@kernel
def _list_tokens(
    row: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    bound: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    least: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Lists the tokens from `bound` up that weigh `least`, in order. Returns how many, and the
    weight of those left out that weigh `min_p`. The best token weighs 1.
    """
    count, left_out = tl.zeros((), tl.int32), tl.zeros((LANES,), tl.float32)
    tl.debug_barrier()  # Other threads may still be reading the last row's list.
    for start in tl.range(0, VOCAB, LANES, num_stages=3):
        at = start + tl.arange(0, LANES)
        x = _load(row, at, VOCAB)
        weights = tl.exp((x - peak) * coldness)
        is_kept = (x >= bound) & (weights >= least)
        left_out += tl.where(~is_kept & (weights >= min_p), weights, 0.0)
        num_kept = tl.sum(is_kept.to(tl.int32))
        if num_kept > 0:
            places = count + tl.cumsum(is_kept.to(tl.int32)) - 1
            tl.store(values + places, x, is_kept)
            tl.store(ids + places, at, is_kept)
        count += num_kept
    tl.debug_barrier()
    return count, tl.sum(left_out)


@kernel
def _mass_from(
    values: tl.tensor,
    count: tl.tensor,
    cut: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The weight of the listed tokens from `cut` up. With no `coldness`, each weighs 1."""
    mass = tl.zeros((LANES,), tl.float32)
    for start in range(0, count, LANES):
        x = _load(values, start + tl.arange(0, LANES), count)
        mass += tl.where(x >= cut, tl.exp(tl.maximum(x - peak, _LOWEST) * coldness), 0.0)
    return tl.sum(mass)


@kernel
def _highest_cut(
    values: tl.tensor,
    count: tl.tensor,
    needed: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The highest cut that keeps the mass `needed`, found bit by bit among all finite floats."""
    rank = tl.full((), -0x7F7FFFFF, tl.int64)
    for bit in range(32):
        higher = tl.minimum(rank + (tl.full((), 2**31, tl.int64) >> bit), 0x7F800000)
        mass = _mass_from(values, count, _ranked(higher), peak, coldness, LANES)
        rank = tl.where(mass >= needed, higher, rank)
    return _ranked(rank)


@kernel
def _mix(z: tl.tensor) -> tl.tensor:
    """SplitMix64's output function."""
    z = (z ^ (z >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return z ^ (z >> 31)


@kernel
def _race(
    values: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    cut: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    settings: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Gumbel-max over a list, or with no `ids` over a whole row."""
    golden = tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    longs = settings.to(tl.pointer_type(tl.uint64))  # position and choice make one
    key = _mix(_mix(tl.load(longs + 3) + golden) ^ tl.load(longs + 2))
    best, winners = tl.full((LANES,), -_INFINITY, tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, count, LANES):
        tokens = start + tl.arange(0, LANES)
        x = _load(values, tokens, count)
        if ids is not None:
            tokens = tl.load(ids + tokens, tokens < count, 0)
        bits = (_mix(key + (tokens + 1).to(tl.uint64) * golden) >> 32).to(tl.uint32)
        # -log(1 - u), in a form that keeps its precision at either end.
        u, rest = (
            (bits.to(tl.float32) + 0.5) * 2.0**-32,
            ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32,
        )
        wait = tl.where(u < 2.0**-5, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(rest))
        scores = (x - peak) * coldness - tl.log(wait)
        is_better = (x >= cut) & (scores > best)
        best, winners = tl.where(is_better, scores, best), tl.where(is_better, tokens, winners)
    return _first_best(best, winners)[1]


@kernel
def _sample(
    logits: tl.tensor,
    all_settings: tl.tensor,
    all_values: tl.tensor,
    all_ids: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * VOCAB
    values, ids = all_values + own, all_ids + own
    for index in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        row, settings = logits + tl.cast(index, tl.int64) * VOCAB, all_settings + index * _SETTINGS
        floats = settings.to(tl.pointer_type(tl.float32))
        temperature, top_p, min_p = tl.load(floats), tl.load(floats + 1), tl.load(floats + 2)
        top_k = tl.load(settings + 3)
        peaks, firsts = _lane_peaks(row, VOCAB, LANES)
        peak, token = _first_best(peaks, firsts)
        coldness, cut = 1 / tl.maximum(temperature, 1e-30), tl.full((), _LOWEST, tl.float32)
        has_top_k = (top_k > 0) & (top_k < VOCAB)
        if temperature > 0:
            if has_top_k | (top_p < 1) | (min_p > 0):
                # Tokens that each weigh less than this add up to less than top-p drops.
                least = tl.maximum(min_p, tl.where(has_top_k, 0.0, (1 - top_p) / VOCAB))
                if has_top_k:
                    cut = _lane_bound(peaks, top_k)
                count, left_out = _list_tokens(
                    row, values, ids, cut, peak, coldness, least, min_p, VOCAB, LANES
                )
                if has_top_k:
                    cut, left_out = (
                        _highest_cut(values, count, top_k.to(tl.float32), peak, 0.0, LANES),
                        0.0,
                    )
                if top_p < 1:
                    mass = _mass_from(values, count, cut, peak, coldness, LANES) + left_out
                    needed = tl.maximum(top_p * mass, 1.0)
                    cut = tl.maximum(
                        cut, _highest_cut(values, count, needed, peak, coldness, LANES)
                    )
                token = _race(values, ids, count, cut, peak, coldness, settings, LANES)
            else:
                token = _race(row, None, VOCAB, cut, peak, coldness, settings, LANES)
        tl.store(out + index, token)


@kernel
def _score(
    logits: tl.tensor,
    token_ids: tl.tensor,
    all_values: tl.tensor,
    all_ids: tl.tensor,
    chosen: tl.tensor,
    top_ids: tl.tensor,
    top: tl.tensor,
    num_rows: int,
    num_top: int,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * VOCAB
    values, ids = all_values + own, all_ids + own
    for index in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        row = logits + tl.cast(index, tl.int64) * VOCAB
        peaks = _lane_peaks(row, VOCAB, LANES)[0]
        peak, bound = tl.max(peaks), _lane_bound(peaks, num_top)
        count = _list_tokens(row, values, ids, bound, peak, 1.0, 0.0, 0.0, VOCAB, LANES)[0]
        # The sum does not use the list, whose length depends on what other rows have asked for.
        log_sum = peak + tl.log(_mass_from(row, VOCAB, _LOWEST, peak, 1.0, LANES))
        tl.store(chosen + index, tl.load(row + tl.load(token_ids + index)).to(tl.float32) - log_sum)
        last, last_id = tl.full((), _INFINITY, tl.float32), tl.zeros((), tl.int32)
        for place in range(num_top):
            best, winners = tl.full((LANES,), -_INFINITY, tl.float32), tl.zeros((LANES,), tl.int32)
            for start in range(0, count, LANES):
                at = start + tl.arange(0, LANES)
                x, tokens = _load(values, at, count), tl.load(ids + at, at < count, 0)
                is_better = ((x < last) | ((x == last) & (tokens > last_id))) & (x > best)
                best, winners = tl.where(is_better, x, best), tl.where(is_better, tokens, winners)
            last, last_id = _first_best(best, winners)
            tl.store(top_ids + index * num_top + place, last_id)
            tl.store(top + index * num_top + place, last - log_sum)
