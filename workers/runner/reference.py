"""Every operation in plain torch: what kernels are checked against, and what stands in for them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmfleet.core.arrays import Ints
from warmfleet.workers.runner import reference_sampler
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.plan import LogitRules, SamplingPlan, StepPlan
from warmfleet.workers.runner.torch_model import AttentionLayer, Projection, TorchModel

TILE_ELEMENTS = 1 << 26  # bounds attention's temporaries
_FP8_MAX = 448.0
# cuDNN's attention would compile for each new shape.
_PREBUILT = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class DeviceState:
    """What steps leave on the device for later ones."""

    pool: Tensor  # [layers, 2, blocks, block size, kv heads, head size]
    sampled: Tensor  # int32: the last step's tokens, by sampled row


class PlainKernels:
    """A device's own kernels replace those of these methods that it has tuned."""

    def __init__(self, model: TorchModel, device: Device) -> None:
        self.model = model
        self.device = device

    def forward(self, plan: StepPlan, wanted: Ints, state: DeviceState) -> Tensor:
        """The last hidden state of the rows `wanted`, valid until the next call."""
        return self.model.forward(PlainStep(self, plan, state), *self.device.upload(wanted))

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        if projection.norm is not None:
            x = self.normalize(x, projection.norm, projection.eps)
        weight, bias = projection.weight, projection.bias
        if projection.scales is not None:
            out = multiply_fp8(x, weight, projection.scales)
            out = out if bias is None else out.add_(bias)
        elif onto is not None and bias is None and not projection.is_gated:
            return onto.addmm_(x, weight.T)
        else:
            out = functional.linear(x, weight, bias)
        if projection.is_gated:
            out = self.gate(out)
        return out if onto is None else onto.add_(out)

    def normalize(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _rms_norm(x, weight, eps).to(x.dtype)

    def gate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def sample(self, logits: Tensor, plan: SamplingPlan, rules: LogitRules, out: Tensor) -> None:
        """Writes a token for each row to `out`, and leaves `logits` as they were."""
        out.copy_(reference_sampler.sample(logits, plan, rules, self.device))

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
        """The fields of `Logprobs`."""
        return reference_sampler.score(logits, token_ids, num_top)


class PlainStep:
    def __init__(self, kernels: PlainKernels, plan: StepPlan, state: DeviceState) -> None:
        self.project = kernels.project
        self._model, self._plan, self._state = kernels.model, plan, state
        self._token_ids, self._positions, self._slots, self._tables, self._carried = (
            kernels.device.upload(
                plan.token_ids, plan.positions, plan.kv_slots, plan.block_tables, plan.carried
            )
        )

    def embed(self) -> Tensor:
        table, carried = self._model.embedding, self._carried
        self._token_ids[carried[:, 0]] = self._state.sampled[carried[:, 1]]
        rows = self._token_ids - self._model.first_token_id
        held = rows.clamp(0, len(table) - 1)
        return functional.embedding(held, table) * (held == rows)[:, None]

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        config, (keys, values) = self._model.config, self._state.pool[layer.index]
        heads = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        q, k, v = qkv.unflatten(1, (-1, config.head_size)).split(heads, 1)
        norms = (None, None) if layer.head_norms is None else layer.head_norms
        q, k = self._rotate(q, norms[0]), self._rotate(k, norms[1])
        keys.flatten(0, 1).index_copy_(0, self._slots, k)
        values.flatten(0, 1).index_copy_(0, self._slots, v)
        return paged_attention(q, keys, values, self._plan, self._positions, self._tables).flatten(
            1
        )

    def _rotate(self, x: Tensor, norm: Tensor | None) -> Tensor:
        wide = x.float() if norm is None else _rms_norm(x, norm, self._model.config.norm_eps)
        cos, sin = self._model.rotations[self._positions, None].chunk(2, -1)
        low, high = wide.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def multiply_fp8(x: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """Each token's activations are scaled to FP8 to meet the weights."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12) / _FP8_MAX
    narrow = (x / scales).clamp_(-_FP8_MAX, _FP8_MAX).to(weight.dtype)
    out = torch._scaled_mm(
        narrow, weight.T, scale_a=scales, scale_b=weight_scales, out_dtype=torch.bfloat16
    )
    return out.to(x.dtype)


def paged_attention(
    queries: Tensor, keys: Tensor, values: Tensor, plan: StepPlan, positions: Tensor, tables: Tensor
) -> Tensor:
    """Gathers each sequence's blocks. `positions` and `tables` are the plan's, on the device."""
    (_, block_size, kv_heads, size), heads = keys.shape, queries.shape[1]
    out = queries.new_empty(queries.shape)
    for first, stop, key_len in _tiles(plan, heads, 2 * kv_heads * size):
        rows = slice(plan.query_starts[first], plan.query_starts[stop])
        shape = (stop - first, -1, kv_heads, heads // kv_heads, size)
        q, tile_out = queries[rows].view(shape), out[rows].view(shape)
        last_seen = positions[rows].view(shape[:2])
        places = torch.arange(key_len, device=queries.device)
        # What lies past a sequence's end is anyone's, and may not even be finite.
        is_foreign = (places > last_seen[:, -1:])[:, None, :, None]
        blocks = tables[first:stop, : -(-key_len // block_size)]
        k, v = (
            pool[blocks].flatten(1, 2)[:, :key_len].transpose(1, 2).masked_fill_(is_foreign, 0)
            for pool in (keys, values)
        )
        step = max(1, TILE_ELEMENTS // ((stop - first) * heads * key_len))
        for start in range(0, q.shape[1], step):
            part = slice(start, start + step)
            # The heads of a group count as more queries, so that no key is repeated for them.
            visible = places <= last_seen[:, None, part, None].repeat_interleave(shape[3], 2)
            grouped = q[:, part].transpose(1, 2).flatten(2, 3)
            with sdpa_kernel(_PREBUILT):
                result = functional.scaled_dot_product_attention(grouped, k, v, visible)
            tile_out[:, part] = result.unflatten(2, (-1, shape[3])).transpose(1, 2)
    return out


def _tiles(plan: StepPlan, heads: int, kv_width: int) -> Iterator[tuple[int, int, int]]:
    """Runs of sequences with one query length: first, stop and longest context."""
    query_lens = np.diff(plan.query_starts).tolist()
    first, longest = 0, 0
    for index, key_len in enumerate(plan.context_lens.tolist()):
        query_len = query_lens[first]
        cost = (index + 1 - first) * max(longest, key_len) * max(heads * query_len, kv_width)
        if index > first and (query_lens[index] != query_len or cost > TILE_ELEMENTS):
            yield first, index, longest
            first, longest = index, 0
        longest = max(longest, key_len)
    yield first, len(query_lens), longest


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
