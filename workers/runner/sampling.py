"""Sampling on the device. It draws the same noise as the CPU sampler, so both pick alike."""

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.messages.generation import Logprobs
from warmfleet.workers.attention.base import Put
from warmfleet.workers.runner.plan import SamplingPlan, StepResult

ROWS_AT_ONCE = 128  # bounds the temporaries, each of which is as wide as the vocabulary

# SplitMix64's constants, as signed numbers.
_GOLDEN, _MIX_1, _MIX_2 = (
    value - (1 << 64) for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class StepSampler:
    """One step's sampling. It stages its inputs when made, and reads them when called."""

    def __init__(self, plan: SamplingPlan, put: Put) -> None:
        edits, masks = plan.edits, plan.masks
        self._edits = edits and [
            put(array) for array in (edits.rows, edits.token_ids, edits.penalties, edits.biases)
        ]
        self._masks = masks and (put(masks.rows), put(masks.bits))
        self._logprob_rows = None if plan.logprob_rows is None else put(plan.logprob_rows)
        self._num_top = plan.num_top_logprobs
        random = np.flatnonzero(plan.temperatures > 0).astype(np.int32)
        self._draws = [
            _Draw(plan, random[start : start + ROWS_AT_ONCE], put)
            for start in range(0, len(random), ROWS_AT_ONCE)
        ]

    def __call__(self, logits: Tensor) -> StepResult:
        """Overwrites `logits`, float32 [sampled rows, vocabulary]."""
        rows = self._logprob_rows
        raw = None if rows is None else logits[rows]
        self._edit(logits)
        tokens = logits.argmax(-1)
        for draw in self._draws:
            tokens[draw.rows] = draw(logits[draw.rows])
        found = None if raw is None else logprobs(raw, tokens[rows], self._num_top)
        return StepResult(tokens.int().cpu().numpy(), found)

    def _edit(self, logits: Tensor) -> None:
        if self._edits:
            rows, token_ids, penalties, biases = self._edits
            old = logits[rows, token_ids]
            logits[rows, token_ids] = (
                torch.where(old > 0, old / penalties, old * penalties) + biases
            )
        if self._masks:
            rows, bits = self._masks
            shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
            allowed = ((bits[:, :, None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
            logits[rows] = logits[rows].masked_fill_(allowed == 0, -torch.inf)


class _Draw:
    """Gumbel-max for some rows. Only top-k and top-p need a sort."""

    def __init__(self, plan: SamplingPlan, rows: Ints, put: Put) -> None:
        column = rows[:, None]
        self.rows = put(rows)
        self._temperatures = put(plan.temperatures[column])
        self._min_ps = put(plan.min_ps[column])
        self._seeds = put(plan.seeds[column].view(np.int64))
        self._counters = put(plan.choices[column].astype(np.int64) << 32 | plan.positions[column])
        top_ks, top_ps = plan.top_ks[column].astype(np.int64), plan.top_ps[column]
        self._limits = (put(top_ks), put(top_ps)) if top_ks.any() or top_ps.min() < 1 else None

    def __call__(self, logits: Tensor) -> Tensor:
        # A GPU may flush a denormal temperature to zero.
        scores = (logits - logits.amax(-1, keepdim=True)) / self._temperatures.clamp(min=1e-30)
        cut = self._min_ps.log()
        if self._limits:
            cut = _cut(scores.sort(descending=True).values, cut, *self._limits)
        scores.masked_fill_(scores < cut, -torch.inf)
        return scores.add_(self._noise(logits.shape[1])).argmax(-1)

    def _noise(self, vocab_size: int) -> Tensor:
        keys = _mix(_mix(self._seeds + _GOLDEN) ^ self._counters)
        steps = torch.arange(1, vocab_size + 1, device=keys.device) * _GOLDEN
        uniform = _shift(_mix(keys + steps), 32).float().add_(0.5).mul_(2.0**-32)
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
    """A logical shift to the right."""
    return (z >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def _mix(z: Tensor) -> Tensor:
    z = _shift(z, 30).bitwise_xor_(z).mul_(_MIX_1)
    z = _shift(z, 27).bitwise_xor_(z).mul_(_MIX_2)
    return _shift(z, 31).bitwise_xor_(z)


def logprobs(logits: Tensor, token_ids: Tensor, num_top: int) -> Logprobs:
    normalised = logits.log_softmax(-1)
    top_ids = _best(logits, min(num_top, logits.shape[1]))
    return Logprobs(
        chosen=normalised.gather(1, token_ids.long()[:, None])[:, 0].cpu().numpy(),
        top_ids=top_ids.int().cpu().numpy(),
        top=normalised.gather(1, top_ids).cpu().numpy(),
    )


def _best(logits: Tensor, count: int) -> Tensor:
    """Ties go to the lowest id, which `topk` alone does not promise; in 16 bits ties are common."""
    if count == 0:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    bits = logits.view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()
    ids = torch.arange(logits.shape[1], device=logits.device)
    return ordered.mul_(1 << 32).sub_(ids).topk(count).indices
