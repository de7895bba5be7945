"""Every operation in plain torch: what kernels are checked against, and what stands in for them."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmfleet.core.arrays import Ints
from warmfleet.models.builder import Activation
from warmfleet.models.config import AttentionShape
from warmfleet.models.layout import BlockLayout
from warmfleet.workers.runner.plan import NO_ADAPTER, LogitRules, SamplingPlan, StepPlan
from warmfleet.workers.runner.visibility import visible_keys
from warmfleet.workers.torch import experts, sampler
from warmfleet.workers.torch.delta_net import Recurrence
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.lora_replacements import RowGroup
from warmfleet.workers.torch.lora_slots import AdapterSite
from warmfleet.workers.torch.lora_step import ReplacingStep
from warmfleet.workers.torch.mixers import MixerStep, PlainMixer, multiply_heads
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.ops import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    LatentTensors,
    Projection,
    SharedExpert,
    StepOps,
    activate,
    gates_and_ups,
)

TILE_ELEMENTS = 1 << 26  # bounds attention's temporaries
_FP8_MAX = 448.0
# cuDNN's attention would compile for each new shape.
_PREBUILT = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class DeviceState:
    """What steps leave on the device for later ones."""

    layout: BlockLayout
    pool: Tensor  # [blocks, items], in the type of keys and values; what follows are views of it
    kv: Mapping[int, Tensor]  # by layer: [kv parts, blocks, block size, kv heads, head size]
    state_rows: Tensor  # float32 [blocks, rows in a block, row size]
    sampled: Tensor  # int32: the last step's tokens, by sampled row


class PlainKernels:
    """Runs a model's steps in plain torch. A GPU overrides the methods that it has kernels for.

    Those that `StepOps` also has are described there.
    """

    def __init__(self, model: TorchModel, device: Device) -> None:
        self.model = model
        self.device = device

    def forward(self, plan: StepPlan, wanted: Ints, state: DeviceState) -> Tensor:
        """Returns the last layer's output for the rows `wanted`, valid until the next call."""
        step: StepOps = PlainStep(self, plan, state)
        if groups := self.replaced_rows(plan):
            step = ReplacingStep(step, self.model, groups)
        return self.model.forward(step, self.device.upload(wanted)[0], plan.images)

    def replaced_rows(self, plan: StepPlan) -> list[RowGroup]:
        """Groups the step's tokens whose adapters replace the embedding or a norm of the layers."""
        adapters = self.model.adapters
        if adapters is None or adapters.replacements.is_empty:
            return []
        lora_slots = plan.token_adapters()
        return (
            []
            if lora_slots is None
            else adapters.replacements.layer_groups(lora_slots, self.device)
        )

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        if projection.norm is not None:
            x = self.normalize(x, projection.norm, projection.eps)
        if projection.activation is None:
            return multiply(projection, x, onto)
        return _added(self.gate(multiply(projection, x), projection.activation), onto)

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        return self.project(outward, self.project(inward, x), onto)

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor:
        return _added(_rms_norm(x, weight, eps).to(x.dtype), onto)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(activation, *gates_and_ups(activation, x))

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        return _added(experts.mix(layer, x, scores, shared), onto)

    def sample(self, logits: Tensor, plan: SamplingPlan, rules: LogitRules, out: Tensor) -> None:
        """Writes a token for each row to `out`, and leaves `logits` as they were."""
        out.copy_(sampler.sample(logits, plan, rules, self.device))

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
        """Returns the fields of `Logprobs`, for one token of each row and its best few."""
        return sampler.score(logits, token_ids, num_top)


class _AttentionView(NamedTuple):
    """A step as the layers of one shape and block table see it, with its arrays on the device."""

    plan: StepPlan
    visible: Tensor  # [2, tokens]: `VisibleKeys`
    kv_slots: Tensor
    block_tables: Tensor


class PlainStep:
    """The `StepOps` of one step in plain torch. It adds the operations that need the plan."""

    def __init__(self, kernels: PlainKernels, plan: StepPlan, state: DeviceState) -> None:
        self.project = kernels.project
        self.mlp = kernels.mlp
        self.normalize = kernels.normalize
        self.gate = kernels.gate
        self.mix = kernels.mix
        self.has_adapters = plan.adapters is not None
        self._model = kernels.model
        self._device = kernels.device
        self._plan = plan
        self._state = state
        self._token_ids, self._positions, self._carried = self._device.upload(
            plan.token_ids, plan.positions, plan.carried
        )
        self._views: dict[tuple[AttentionShape, int | None], _AttentionView] = {}

    def inputs(self) -> tuple[Tensor, Tensor]:
        self._token_ids[self._carried[:, 0]] = self._state.sampled[self._carried[:, 1]]
        return self._token_ids, self._positions

    def embed(self) -> Tensor:
        self.inputs()
        return self.look_up(self._model.embedding)

    def look_up(self, table: Tensor) -> Tensor:
        rows = self._token_ids - self._model.first_token_id
        held = rows.clamp(0, len(table) - 1)
        return functional.embedding(held, table) * (held == rows)[:, None]

    def adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        for lora_slot, rows in self._rows_by_lora_slot.items():
            lows = x[rows] @ site.downs[lora_slot].mT  # [modules, rows, rank]
            ups = site.ups[lora_slot]  # [rank, outputs]
            parts = [lows[module] @ ups[:, start:stop] for start, stop, module in site.runs]
            out.index_add_(0, rows, torch.cat(parts, 1))

    @functools.cached_property
    def _rows_by_lora_slot(self) -> dict[int, Tensor]:
        lora_slots = self._plan.token_adapters()
        assert lora_slots is not None
        used = np.unique(lora_slots[lora_slots != NO_ADAPTER]).tolist()
        return {each: self._device.upload(np.flatnonzero(lora_slots == each))[0] for each in used}

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        shape = layer.shape
        pool = self._state.kv[layer.index]
        view = self._view_of(layer, block_size=pool.shape[2])
        kv_scales = kv_scales_of(layer, pool)
        if layer.latent:
            qkv = _folded(shape, layer.latent, qkv)

        num_stored = shape.num_stored_heads
        num_values = 0 if layer.latent else num_stored
        num_gates = shape.num_heads if layer.is_gated else 0
        heads = qkv.unflatten(1, (-1, shape.head_size))  # [tokens, heads of all kinds, size]
        q, k, v, gates = heads.split([shape.num_heads, num_stored, num_values, num_gates], 1)
        q, k = self._normed(layer, q, k)
        if num_stored:
            k = self._rotate(layer, k).to(qkv.dtype)
            if layer.norms_values:
                v = _rms_norm(v, None, self._model.config.norm_eps).to(v.dtype)
            stored = k[None] if layer.latent else torch.stack([k, v])
            if kv_scales is not None:
                stored = stored.float() * (1 / kv_scales[: len(stored), None, None, None])
            _store(pool, view.kv_slots, stored)
        q = self._rotate(layer, q)
        if temperature := shape.temperature:
            num_periods = (self._positions + temperature.offset) // temperature.period
            q = q * (1 + temperature.scale * num_periods.log1p())[:, None, None]

        rules = ScoreRules(shape.scale, shape.soft_cap, layer.sinks, kv_scales)
        keys, values = keys_and_values(pool, shape)
        q = q.to(qkv.dtype)
        out = paged_attention(q, keys, values, view.plan, view.visible, view.block_tables, rules)
        if layer.latent:
            out = multiply_heads(out, layer.latent.values)
        if layer.is_gated:
            out = out * gates.sigmoid()
        return out.flatten(1)

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        return self._recurrence.run(layer, qkvz, ba, self._model.config.norm_eps)

    def run_mixer(self, layer: PlainMixer, *inputs: Tensor) -> Tensor:
        return layer.run_plain(self.mixer_step, *inputs)

    @functools.cached_property
    def mixer_step(self) -> MixerStep:
        return MixerStep(
            plan=self._plan,
            positions=self._positions,
            pool=self._state.pool,
            layout=self._state.layout,
            state_rows=self._state.state_rows,
            config=self._model.config,
            device=self._device,
            project=self.project,
        )

    @functools.cached_property
    def _recurrence(self) -> Recurrence:
        return Recurrence(self._plan, self._state.state_rows, self._device)

    def _view_of(self, layer: AttentionLayer, block_size: int) -> _AttentionView:
        column = self._state.layout.places[layer.index].column
        key = layer.shape, column
        if key not in self._views:
            plan = self._plan
            visible = visible_keys(plan, layer.shape)
            if column is not None:
                visible = visible.in_window_table(plan, block_size)
                plan = plan.for_column(column, block_size)
            arrays = self._device.upload(np.stack(visible), plan.kv_slots, plan.block_tables)
            self._views[key] = _AttentionView(plan, *arrays)
        return self._views[key]

    def _normed(self, layer: AttentionLayer, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Returns queries and keys, [tokens, heads, size], in float32 and after any norm."""
        eps = self._model.config.norm_eps
        q = q.float()
        k = k.float()
        if layer.head_norms is not None:
            query_norm, key_norm = layer.head_norms.split(1, -2)  # Each broadcasts over the heads.
            return _rms_norm(q, None, eps) * query_norm, _rms_norm(k, None, eps) * key_norm
        if layer.wide_norms is None:
            return q, k
        squares = torch.stack([each.square().mean((1, 2)) for each in (q, k)], 1)
        factors = (mean_over_ranks(self._model, squares) + eps).rsqrt()[:, :, None, None]
        query_norm, key_norm = layer.wide_norms.view(-1, q.shape[2]).tensor_split([q.shape[1]])
        return q * factors[:, 0] * query_norm, k * factors[:, 1] * key_norm

    def _rotate(self, layer: AttentionLayer, x: Tensor) -> Tensor:
        """Rotates heads, [tokens, heads, size]."""
        if layer.axes is None or self._plan.rotary_positions is None:
            turns = layer.rotations[self._positions]
        else:
            by_pair = self._rotary_positions[layer.axes].T.long()  # [tokens, pairs]
            turns = layer.rotations.gather(0, by_pair.repeat(1, 2))
        pairs = turns.shape[1] // 2
        cos, sin = turns[:, None].tensor_split([pairs], -1)
        first = layer.shape.latent.size if layer.shape.latent else 0
        before, low, high, after = x.tensor_split([first, first + pairs, first + 2 * pairs], -1)
        return torch.cat([before, low * cos - high * sin, high * cos + low * sin, after], -1)

    @functools.cached_property
    def _rotary_positions(self) -> Tensor:
        assert self._plan.rotary_positions is not None
        return self._device.upload(self._plan.rotary_positions)[0]


def mean_over_ranks(model: TorchModel, means: Tensor) -> Tensor:
    """Turns each rank's means over its heads into those over all heads, in place."""
    if model.peers:
        model.peers.all_reduce(means)
        means /= model.num_ranks
    return means


def keys_and_values(pool: Tensor, shape: AttentionShape) -> tuple[Tensor, Tensor]:
    """Returns two views of a layer's part of the pool. A latent's value is the start of its key."""
    return pool[0], pool[-1, ..., : shape.value_size]


def kv_scales_of(layer: AttentionLayer, pool: Tensor) -> Tensor | None:
    """Returns what a layer's keys and values are divided by in this pool, if by anything."""
    if layer.kv_scales is None or pool.itemsize > 1:
        return None
    return layer.kv_scales[:1].repeat(2) if layer.latent else layer.kv_scales


def _folded(shape: AttentionShape, latent: LatentTensors, projected: Tensor) -> Tensor:
    """Turns latent attention's queries and latent into those of attention with one shared head."""
    queries = projected[:, : -shape.head_size].unflatten(1, (shape.num_heads, -1))
    own, rotated = queries.tensor_split([latent.keys.shape[2]], 2)
    queries = torch.cat([multiply_heads(own, latent.keys), rotated], 2)
    stored, rotated = projected[:, -shape.head_size :].tensor_split([shape.value_size], 1)
    stored = _rms_norm(stored, latent.norm, latent.eps).to(projected.dtype)
    return torch.cat([queries.flatten(1), stored, rotated], 1)


def multiply(projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """Applies a projection's weights and bias, but not its norm or its activation."""
    x, weight = projection.weight.plain(x)
    if onto is not None and projection.bias is None:
        return onto.addmm_(x, weight.T)
    return _added(functional.linear(x, weight, projection.bias), onto)


def _added(x: Tensor, onto: Tensor | None) -> Tensor:
    return x if onto is None else onto.add_(x)


def _store(pool: Tensor, slots: Tensor, kv: Tensor) -> None:
    """Writes `kv`, [KV parts, tokens, KV heads, size], to the tokens' slots."""
    if pool.dtype == torch.float8_e4m3fn:  # as bytes, which every torch can index
        kv = kv.clamp(-_FP8_MAX, _FP8_MAX).to(pool.dtype).view(torch.uint8)
        pool = pool.view(torch.uint8)
    pool[:, slots // pool.shape[2], slots % pool.shape[2]] = kv


def _gather(pool: Tensor, blocks: Tensor, dtype: torch.dtype) -> Tensor:
    """Reads these blocks of keys or of values, as `dtype`."""
    bits = pool.view(torch.uint8) if pool.dtype == torch.float8_e4m3fn else pool
    return bits[blocks].view(pool.dtype).to(dtype)


@dataclass(frozen=True, slots=True)
class ScoreRules:
    """What attention does to its scores, as `AttentionSpec` describes."""

    scale: float
    soft_cap: float = 0.0
    sinks: Tensor | None = None
    kv_scales: Tensor | None = None  # [2]: what the pool's keys and values were divided by


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: StepPlan,
    visible: Tensor,
    tables: Tensor,
    rules: ScoreRules,
) -> Tensor:
    """Computes causal attention over a copy of each sequence's blocks.

    `queries` are [tokens, heads, size], and `keys` and `values` are [blocks, block size, KV heads,
    size], each with its own size. `visible` has each token's first key and its last.
    """
    _, block_size, kv_heads, size = keys.shape
    heads = queries.shape[1]
    group = heads // kv_heads
    out = queries.new_empty((len(queries), heads, values.shape[-1]))
    for first, stop, key_len in _tiles(plan, heads, 2 * kv_heads * size):
        rows = slice(plan.query_starts[first], plan.query_starts[stop])
        shape = (stop - first, -1, kv_heads, group)  # The second axis has the queries.
        q = queries[rows].view(*shape, size)
        tile_out = out[rows].view(*shape, out.shape[2])
        first_seen, last_seen = visible[:, rows].unflatten(1, shape[:2])  # [sequences, queries]
        places = torch.arange(key_len, device=queries.device)

        # What no query of a sequence sees is anyone's, and may not even be finite.
        is_foreign = ((places > last_seen[:, -1:]) | (places < first_seen[:, :1]))[..., None, None]
        blocks = tables[first:stop, : -(-key_len // block_size)]
        k, v = (  # [sequences, keys, KV heads, size]
            _gather(pool, blocks, q.dtype).flatten(1, 2)[:, :key_len].masked_fill_(is_foreign, 0)
            for pool in (keys, values)
        )
        if rules.kv_scales is not None:
            k *= rules.kv_scales[0]
            v *= rules.kv_scales[1]

        # A long prefill is cut into runs of queries, which bounds the scores too.
        step = max(1, TILE_ELEMENTS // ((stop - first) * heads * key_len))
        for start in range(0, q.shape[1], step):
            part = slice(start, start + step)
            # The heads of a group count as more queries, so that no key is repeated for them.
            grouped = q[:, part].transpose(1, 2).flatten(2, 3)
            low = first_seen[:, None, part, None].repeat_interleave(group, 2)
            high = last_seen[:, None, part, None].repeat_interleave(group, 2)
            is_seen = (low <= places) & (places <= high)
            result = _attention(grouped, k.transpose(1, 2), v.transpose(1, 2), is_seen, rules)
            tile_out[:, part] = result.unflatten(2, (-1, group)).transpose(1, 2)
    return out


def _attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, rules: ScoreRules) -> Tensor:
    """Returns [sequences, KV heads, rows, size], with a row for each token and grouped head."""
    if not rules.soft_cap and rules.sinks is None:
        with sdpa_kernel(_PREBUILT):
            return functional.scaled_dot_product_attention(q, k, v, visible, scale=rules.scale)
    scores = (q.float() @ k.float().mT).mul_(rules.scale)
    if rules.soft_cap:
        scores.div_(rules.soft_cap).tanh_().mul_(rules.soft_cap)
    log_sums = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1)
    if rules.sinks is not None:
        sinks = rules.sinks.view(q.shape[1], -1)
        log_sums = log_sums.logaddexp(sinks.repeat(1, q.shape[2] // sinks.shape[1]))
    return scores.sub_(log_sums[..., None]).exp_().to(v.dtype) @ v


class _SequenceTile(NamedTuple):
    """A run of sequences with equally many queries, which attention takes as one batch."""

    first: int
    stop: int
    key_len: int  # of the longest context


def _tiles(plan: StepPlan, heads: int, kv_width: int) -> Iterator[_SequenceTile]:
    """Cuts a step into tiles whose scores, and whose gathered keys, fit `TILE_ELEMENTS`."""
    query_lens = np.diff(plan.query_starts).tolist()
    first = 0
    longest = 0
    for index, key_len in enumerate(plan.context_lens.tolist()):
        query_len = query_lens[first]
        cost = (index + 1 - first) * max(longest, key_len) * max(heads * query_len, kv_width)
        if index > first and (query_lens[index] != query_len or cost > TILE_ELEMENTS):
            yield _SequenceTile(first, index, longest)
            first = index
            longest = 0
        longest = max(longest, key_len)
    yield _SequenceTile(first, len(query_lens), longest)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    gains = None if weight is None else weight.float()
    return functional.rms_norm(x.float(), x.shape[-1:], gains, eps)
