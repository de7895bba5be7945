"""The gated delta rule in plain torch, a token at a time, over states that are in the pool."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.models.config import DeltaNetShape
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.ops import DeltaNetLayer


class Recurrence:
    """Runs the recurrent layers of one step, as `DeltaNetSpec` describes them.

    In turn `t`, every sequence that has a token number `t` takes it. Sequences are sorted with the
    longest first, so those are always the first few: lengths of 4, 2 and 1 give turns of 3, 2, 1
    and 1 sequences.
    """

    def __init__(self, plan: StepPlan, state_rows: Tensor, device: Device) -> None:
        assert plan.states is not None
        lengths = np.diff(plan.query_starts)
        order = np.argsort(-lengths, kind="stable")
        starts = plan.query_starts[order]
        turns = np.arange(lengths.max())
        self._pool = state_rows  # [blocks, rows in a block, row size]
        self._counts: list[int] = np.searchsorted(-lengths[order], -turns).tolist()  # by turn
        self._starts, positions, self._sources, self._targets = device.upload(
            starts, plan.positions[starts], plan.states.sources[order], plan.states.targets[order]
        )
        self._is_new = (positions == 0)[:, None, None]

    def run(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor, eps: float) -> Tensor:
        """Carries each sequence's state on, and returns [tokens, value heads * value size]."""
        shape = layer.shape
        heads = shape.num_value_heads
        state_rows = layer.first_row + torch.arange(shape.num_state_rows, device=qkvz.device)
        columns = state_rows // self._pool.shape[1]
        rows = state_rows % self._pool.shape[1]

        # `held` is a copy, [sequences, state rows, row size], and the next two are views of it.
        held = self._pool[self._sources[:, columns], rows].masked_fill_(self._is_new, 0)
        states = held[:, :heads].unflatten(2, (shape.key_size, shape.value_size))
        recent = held[:, heads:].flatten(1)[:, : (shape.conv_size - 1) * shape.num_channels]
        recent = recent.unflatten(1, (shape.conv_size - 1, shape.num_channels))

        channels, z = qkvz.float().tensor_split([shape.num_channels], 1)
        b, a = ba.float().chunk(2, 1)
        kept = torch.exp(-layer.decay * functional.softplus(a + layer.decay_bias))
        rates = b.sigmoid()  # [tokens, value heads], as is `kept`
        out = z.new_empty((len(z), heads, shape.value_size))
        for turn, count in enumerate(self._counts):
            tokens = self._starts[:count] + turn
            window = torch.cat([recent[:count], channels[tokens, None]], 1)
            recent[:count] = window[:, 1:]
            q, k, v = _split_heads(shape, functional.silu((window * layer.conv.T).sum(1)))
            state = states[:count]
            state *= kept[tokens, :, None, None]
            state += k.mT * (rates[tokens, :, None, None] * (v - k @ state))
            out[tokens] = (q @ state)[:, :, 0] * shape.key_size**-0.5

        self._pool[self._targets[:, columns], rows] = held
        normed = functional.rms_norm(out, out.shape[-1:], None, eps) * layer.norm[..., None, :]
        return (normed.flatten(1) * functional.silu(z)).to(qkvz.dtype)


class _TurnHeads(NamedTuple):
    """The heads of one turn, each [sequences, value heads, 1, size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor


def _split_heads(shape: DeltaNetShape, channels: Tensor) -> _TurnHeads:
    """Cuts the convolution's output into heads, with queries and keys of length 1."""
    qk, v = channels.tensor_split([2 * shape.num_key_heads * shape.key_size], 1)
    qk = qk.unflatten(1, (-1, 1, shape.key_size))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(shape.num_value_heads // shape.num_key_heads, 1).chunk(2, 1)
    return _TurnHeads(q, k, v.unflatten(1, (-1, 1, shape.value_size)))
