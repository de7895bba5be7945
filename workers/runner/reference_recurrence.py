"""The gated delta rule in plain torch, a token at a time, over states that are in the pool."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.torch_model import DeltaNetLayer


class Recurrence:
    """Of one step. Its sequences go side by side, the longest first, so that those that have a
    token at any turn are the first few.
    """

    def __init__(self, plan: StepPlan, state_rows: Tensor, device: Device) -> None:
        assert plan.states is not None
        lengths = np.diff(plan.query_starts)
        order = np.argsort(-lengths, kind="stable")
        starts = plan.query_starts[order]
        self._rows = state_rows
        self._counts: list[int] = np.searchsorted(
            -lengths[order], -np.arange(lengths.max())
        ).tolist()
        self._starts, positions, self._sources, self._targets = device.upload(
            starts, plan.positions[starts], plan.states.sources[order], plan.states.targets[order]
        )
        self._is_new = (positions == 0)[:, None, None]

    def run(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor, eps: float) -> Tensor:
        shape, heads = layer.shape, layer.shape.num_value_heads
        rows = layer.first_row + torch.arange(shape.num_state_rows, device=qkvz.device)
        lanes, rows = rows // self._rows.shape[1], rows % self._rows.shape[1]
        held = self._rows[self._sources[:, lanes], rows].masked_fill_(self._is_new, 0)
        states = held[:, :heads].unflatten(2, (shape.key_size, shape.value_size))
        recent = held[:, heads:].flatten(1)[:, : (shape.conv_size - 1) * shape.num_channels]
        recent = recent.unflatten(1, (shape.conv_size - 1, shape.num_channels))

        channels, z = qkvz.float().tensor_split([shape.num_channels], 1)
        b, a = ba.float().chunk(2, 1)
        kept = torch.exp(-layer.decay * functional.softplus(a + layer.decay_bias))
        rates, out = b.sigmoid(), z.new_empty((len(z), heads, shape.value_size))
        for turn, count in enumerate(self._counts):
            tokens, state = self._starts[:count] + turn, states[:count]
            window = torch.cat([recent[:count], channels[tokens, None]], 1)
            recent[:count] = window[:, 1:]
            q, k, v = _heads(layer, functional.silu((window * layer.conv.T).sum(1)))
            state *= kept[tokens, :, None, None]
            state += k.mT * (rates[tokens, :, None, None] * (v - k @ state))
            out[tokens] = (q @ state)[:, :, 0] * shape.key_size**-0.5

        self._rows[self._targets[:, lanes], rows] = held
        normed = functional.rms_norm(out, out.shape[-1:], layer.norm, eps)
        return (normed.flatten(1) * functional.silu(z)).to(qkvz.dtype)


def _heads(layer: DeltaNetLayer, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [sequences, value heads, 1, size]."""
    shape = layer.shape
    qk, v = channels.tensor_split([2 * shape.num_key_heads * shape.key_size], 1)
    qk = qk.unflatten(1, (-1, 1, shape.key_size))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(shape.num_value_heads // shape.num_key_heads, 1).chunk(2, 1)
    return q, k, v.unflatten(1, (-1, 1, shape.value_size))
