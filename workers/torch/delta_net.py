"""The gated delta rule in plain torch, a token at a time, over states that are in the pool."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.models.config import DeltaNetShape
from warmfleet.workers.torch.ops import DeltaNetLayer
from warmfleet.workers.torch.states import StepStates


class Recurrence(StepStates):
    """Runs the DeltaNet layers of one step, as `DeltaNetSpec` describes them."""

    def run(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor, eps: float) -> Tensor:
        """Carries each sequence's state on, and returns [tokens, value heads * value size]."""
        shape = layer.shape
        channels, z = qkvz.float().tensor_split([shape.num_channels], 1)
        b, a = ba.float().chunk(2, 1)
        kept = torch.exp(-layer.decay * functional.softplus(a + layer.decay_bias))
        rates = b.sigmoid()  # [tokens, value heads], as is `kept`
        out = z.new_empty((len(z), shape.num_value_heads, shape.value_size))
        with self.holding(shape, layer.first_row) as held:
            channels = functional.silu(self.convolve(channels, layer.conv, held.recent))
            states = held.matrices.unflatten(2, (shape.key_size, shape.value_size))
            for tokens in self.turns():
                q, k, v = _split_heads(shape, channels[tokens])
                state = states[: len(tokens)]
                state *= kept[tokens, :, None, None]
                state += k.mT * (rates[tokens, :, None, None] * (v - k @ state))
                out[tokens] = (q @ state)[:, :, 0] * shape.key_size**-0.5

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
