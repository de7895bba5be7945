"""Sampling in plain torch. It draws the same noise as the CPU's sampler, so both pick alike."""

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.workers.runner.plan import LogitEdits, LogitRules, SamplingPlan, TokenMasks
from warmfleet.workers.torch.device import Device

_ROWS_AT_ONCE = 128  # bounds the temporaries, each of which is as wide as the vocabulary

# SplitMix64's constants, as signed numbers.
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_MIX_1 = 0xBF58476D1CE4E5B9 - (1 << 64)
_MIX_2 = 0x94D049BB133111EB - (1 << 64)


def sample(logits: Tensor, plan: SamplingPlan, rules: LogitRules, device: Device) -> Tensor:
    """Returns a token for each row of `logits`, [rows, vocabulary], which stay as they are."""
    logits = logits.to(torch.float32, copy=True)
    if rules.edits is not None:
        _apply_edits(logits, rules.edits, device)
    if rules.masks is not None:
        _apply_masks(logits, rules.masks, device)
    tokens = logits.argmax(-1)
    random = np.flatnonzero(plan.temperatures > 0).astype(np.int32)
    for start in range(0, len(random), _ROWS_AT_ONCE):
        _draw(logits, tokens, plan, random[start : start + _ROWS_AT_ONCE], device)
    return tokens


def _apply_edits(logits: Tensor, edits: LogitEdits, device: Device) -> None:
    rows, token_ids, penalties, biases = device.upload(
        edits.rows, edits.token_ids, edits.penalties, edits.biases
    )
    old = logits[rows, token_ids]
    penalized = torch.where(old > 0, old / penalties, old * penalties)
    logits[rows, token_ids] = penalized.nan_to_num_() + biases


def _apply_masks(logits: Tensor, masks: TokenMasks, device: Device) -> None:
    rows, bits = device.upload(masks.rows, masks.bits)
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = ((bits[:, :, None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
    logits[rows] = logits[rows].masked_fill_(allowed == 0, -torch.inf)


def _draw(logits: Tensor, tokens: Tensor, plan: SamplingPlan, which: Ints, device: Device) -> None:
    """Overwrites the `tokens` of the rows `which` with draws, by Gumbel-max."""
    column = which[:, None]
    rows, temperatures, min_ps, top_ks, top_ps, seeds, streams = device.upload(
        which,
        plan.temperatures[column],
        plan.min_ps[column],
        plan.top_ks[column].astype(np.int64),
        plan.top_ps[column],
        plan.seeds[column].view(np.int64),  # torch has little unsigned arithmetic
        plan.choices[column].astype(np.int64) << 32 | plan.positions[column],
    )
    scores = logits[rows]
    # A GPU may flush a denormal temperature to zero.
    scores.sub_(scores.amax(-1, keepdim=True)).div_(temperatures.clamp(min=1e-30))
    # Each filter comes down to a lowest allowed score. Only top-k and top-p need a sort for it.
    cut = min_ps.log()
    if plan.top_ks[which].any() or plan.top_ps[which].min() < 1:
        cut = _cut(scores.sort(descending=True).values, cut, top_ks, top_ps)
    noise = _gumbel_noise(seeds, streams, logits.shape[1])
    tokens[rows] = scores.masked_fill_(scores < cut, -torch.inf).add_(noise).argmax(-1)


def _gumbel_noise(seeds: Tensor, streams: Tensor, vocab_size: int) -> Tensor:
    """Returns [rows, vocabulary], as a hash of each row's seed and stream and the token's id."""
    keys = _mix(_mix(seeds + _GOLDEN) ^ streams)
    steps = torch.arange(1, vocab_size + 1, device=keys.device) * _GOLDEN
    uniform = _shift(_mix(keys + steps), 32).float().add_(0.5).mul_(2.0**-32)
    # This is -log(-log(1 - uniform)), in place. The clamp undoes a rounding up to 1.
    return uniform.clamp_(max=1 - 2.0**-24).neg_().log1p_().neg_().log_().neg_()


def _cut(ordered: Tensor, cut: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """Raises each row's lowest allowed score to what top-k, and then top-p, leave."""
    vocab_size = ordered.shape[1]
    kth = torch.where(top_ks > 0, top_ks, vocab_size).clamp_(max=vocab_size) - 1
    cut = torch.maximum(cut, ordered.gather(1, kth))
    mass = ordered.exp().masked_fill_(ordered < cut, 0).cumsum(-1)
    last = (mass < top_ps * mass[:, -1:]).sum(-1, keepdim=True).clamp_(max=vocab_size - 1)
    return torch.where(top_ps < 1, torch.maximum(cut, ordered.gather(1, last)), cut)


def _shift(z: Tensor, bits: int) -> Tensor:
    """Shifts to the right and fills with zeros, where `>>` would repeat the sign."""
    return (z >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def _mix(z: Tensor) -> Tensor:
    """Scrambles 64 bits, with SplitMix64's finalizer."""
    z = _shift(z, 30).bitwise_xor_(z).mul_(_MIX_1)
    z = _shift(z, 27).bitwise_xor_(z).mul_(_MIX_2)
    return _shift(z, 31).bitwise_xor_(z)


def score(logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
    """Returns the fields of `Logprobs`, for one token of each row and the row's best few."""
    logits = logits.float()
    normalised = logits.log_softmax(-1)
    top_ids = _best(logits, min(num_top, logits.shape[1]))
    chosen = normalised.gather(1, token_ids.long()[:, None])[:, 0]
    return chosen, top_ids.int(), normalised.gather(1, top_ids)


def _best(logits: Tensor, count: int) -> Tensor:
    """Returns each row's best tokens, the lowest id first among equals.

    `topk` alone does not promise that, and in 16 bits ties are common.
    """
    if count == 0:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    # An integer that orders as the logit does goes in the high half of a key, and the id below it.
    bits = logits.view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()
    ids = torch.arange(logits.shape[1], device=logits.device)
    return ordered.mul_(1 << 32).sub_(ids).topk(count).indices
