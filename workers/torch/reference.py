"""Every operation in plain torch: what kernels are checked against, and what stands in for them."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmfleet.core.arrays import Ints
from warmfleet.models.builder import Activation, ExpertGroups
from warmfleet.models.layout import BlockLayout
from warmfleet.workers.runner.plan import NO_ADAPTER, LogitRules, SamplingPlan, StepPlan
from warmfleet.workers.torch import sampler
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.lora_replacements import RowGroup
from warmfleet.workers.torch.lora_slots import AdapterSite
from warmfleet.workers.torch.lora_step import ReplacingStep
from warmfleet.workers.torch.model import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
    StepOps,
    TorchModel,
    activate,
)

# The gated delta rule in plain torch, a token at a time, over states that are in the pool.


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


# Every operation in plain torch: what kernels are checked against, and what stands in for them.

TILE_ELEMENTS = 1 << 26  # bounds attention's temporaries
_FP8_MAX = 448.0
# cuDNN's attention would compile for each new shape.
_PREBUILT = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class DeviceState:
    """What steps leave on the device for later ones."""

    layout: BlockLayout
    pool: Tensor  # [blocks, items], in the type of keys and values; what follows are views of it
    kv: Mapping[int, Tensor]  # by layer: [2, blocks, block size, kv heads, head size]
    state_rows: Tensor  # float32 [blocks, rows in a block, row size]
    sampled: Tensor  # int32: the last step's tokens, by sampled row


class PlainKernels:
    """A device's own kernels replace those of these methods that it has tuned."""

    def __init__(self, model: TorchModel, device: Device) -> None:
        self.model = model
        self.device = device

    def forward(self, plan: StepPlan, wanted: Ints, state: DeviceState) -> Tensor:
        """The last hidden state of the rows `wanted`, valid until the next call."""
        step: StepOps = PlainStep(self, plan, state)
        if groups := self.replaced_rows(plan):
            step = ReplacingStep(step, self.model, groups)
        return self.model.forward(step, *self.device.upload(wanted))

    def replaced_rows(self, plan: StepPlan) -> list[RowGroup]:
        """Groups the step's tokens whose adapters replace the embedding or a norm of the layers."""
        adapters = self.model.adapters
        if adapters is None or adapters.replacements.is_empty:
            return []
        slots = plan.token_adapters()
        return [] if slots is None else adapters.replacements.layer_groups(slots, self.device)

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
        return activate(activation, *x.chunk(2, -1))

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        """It waits for the device, to learn each expert's tokens."""
        weights, chosen = route(layer, scores)
        by_expert = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=scores.shape[1]).tolist()
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert, choices in enumerate(by_expert.split(counts)):
            if len(choices):
                tokens = choices // layer.per_token
                inward, outward = layer.inward.expert(expert), layer.outward.expert(expert)
                assert inward.activation
                inner = functional.linear(*inward.weight.plain(x[tokens]), inward.bias)
                inner = activate(inward.activation, *inner.chunk(2, -1))
                found = functional.linear(*outward.weight.plain(inner), outward.bias)
                out.index_add_(0, tokens, found * weights.flatten()[choices, None])
        if shared:
            out.addcmul_(shared.result, shared.gates.sigmoid())
        return _added(out.to(x.dtype), onto)

    def sample(self, logits: Tensor, plan: SamplingPlan, rules: LogitRules, out: Tensor) -> None:
        """Writes a token for each row to `out`, and leaves `logits` as they were."""
        out.copy_(sampler.sample(logits, plan, rules, self.device))

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
        """The fields of `Logprobs`."""
        return sampler.score(logits, token_ids, num_top)


class PlainStep:
    def __init__(self, kernels: PlainKernels, plan: StepPlan, state: DeviceState) -> None:
        self.project, self.normalize, self.mix = kernels.project, kernels.normalize, kernels.mix
        self.gate, self.mlp = kernels.gate, kernels.mlp
        self.has_adapters = plan.adapters is not None
        self._model, self._device = kernels.model, kernels.device
        self._plan, self._state = plan, state
        self._token_ids, self._positions, self._carried = self._device.upload(
            plan.token_ids, plan.positions, plan.carried
        )
        self._lanes: dict[int | None, tuple[StepPlan, list[Tensor]]] = {}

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
        for slot, rows in self._rows_by_slot.items():
            lows = x[rows] @ site.downs[slot].mT  # [modules, rows, rank]
            parts = [lows[at] @ site.ups[slot, :, start:stop] for start, stop, at in site.runs]
            out.index_add_(0, rows, torch.cat(parts, 1))

    @functools.cached_property
    def _rows_by_slot(self) -> dict[int, Tensor]:
        slots = self._plan.token_adapters()
        assert slots is not None
        used = np.unique(slots[slots != NO_ADAPTER]).tolist()
        return {slot: self._device.upload(np.flatnonzero(slots == slot))[0] for slot in used}

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        shape, pool, eps = layer.shape, self._state.kv[layer.index], self._model.config.norm_eps
        plan, (positions, slots, tables) = self._lane(layer.index, pool.shape[2])
        stored = shape.num_kv_heads if shape.kv_layer is None else 0
        heads = [shape.num_heads, stored, stored, shape.num_heads * layer.is_gated]
        q, k, v, gates = qkv.unflatten(1, (-1, shape.head_size)).split(heads, 1)
        norms = (None, None) if layer.head_norms is None else layer.head_norms
        if stored:
            k = self._rotate(layer, k, norms[1])
            v = _rms_norm(v, None, eps).to(v.dtype) if layer.norms_values else v
            _store(pool, slots, torch.stack([k, v]))
        q = self._rotate(layer, q, norms[0])
        rules = ScoreRules(shape.scale, shape.window, shape.soft_cap, layer.sinks)
        out = paged_attention(q, pool[0], pool[1], plan, positions, tables, rules)
        return (out * gates.sigmoid() if layer.is_gated else out).flatten(1)

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        return self._recurrence.run(layer, qkvz, ba, self._model.config.norm_eps)

    @functools.cached_property
    def _recurrence(self) -> Recurrence:
        return Recurrence(self._plan, self._state.state_rows, self._device)

    def _lane(self, layer: int, block_size: int) -> tuple[StepPlan, list[Tensor]]:
        """The step as this layer sees it, with its positions, slots and tables on the device."""
        lane = self._state.layout.places[layer].column
        if lane not in self._lanes:
            plan = self._plan if lane is None else self._plan.for_column(lane, block_size)
            arrays = self._device.upload(plan.positions, plan.kv_slots, plan.block_tables)
            self._lanes[lane] = plan, arrays
        return self._lanes[lane]

    def _rotate(self, layer: AttentionLayer, x: Tensor, norm: Tensor | None) -> Tensor:
        wide = x.float() if norm is None else _rms_norm(x, norm, self._model.config.norm_eps)
        cos, sin = layer.rotations[self._positions, None].chunk(2, -1)
        pairs = cos.shape[-1]
        low, high, rest = wide.tensor_split([pairs, 2 * pairs], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)


def multiply(projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """Applies a projection's weights and bias, but not its norm or its activation."""
    x, weight = projection.weight.plain(x)
    if onto is not None and projection.bias is None:
        return onto.addmm_(x, weight.T)
    return _added(functional.linear(x, weight, projection.bias), onto)


def route(layer: ExpertsLayer, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Carries out a `Routing` on the router's `logits`, [tokens, experts], without a wait.

    Returns each token's weights, in float32, and its experts: both [tokens, per token].
    """
    logits = logits.float()
    is_softmax = layer.score_function == "softmax"
    scores = logits.softmax(1) if is_softmax else logits.sigmoid()

    # Logits rank as their scores do, and still differ where those have rounded to 0 or 1.
    ranking = logits
    if layer.score_bias is not None or layer.groups is not None:
        ranking = scores if layer.score_bias is None else scores + layer.score_bias
    if layer.groups is not None:
        ranking = _within_best_groups(ranking, layer.groups)
    chosen = _first_highest(ranking, layer.per_token)

    if layer.renormalizes:
        # This is `score / sum(scores)`, but cannot divide by scores that have all rounded to 0.
        log_scores = logits if is_softmax else functional.logsigmoid(logits)
        weights = log_scores.gather(1, chosen).softmax(1)
    else:
        weights = scores.gather(1, chosen)
    if layer.scales is not None:
        weights = weights * layer.scales[chosen]
    return weights, chosen


def _within_best_groups(ranking: Tensor, groups: ExpertGroups) -> Tensor:
    """Returns `ranking` with -inf for the experts outside each token's best groups."""
    by_group = ranking.unflatten(1, (groups.count, -1))  # [tokens, groups, experts of a group]
    group_scores = by_group.topk(groups.num_summed, 2).values.sum(2)
    best_groups = _first_highest(group_scores, groups.per_token)
    is_out = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
    return by_group.masked_fill(is_out[:, :, None], -torch.inf).flatten(1)


def _first_highest(values: Tensor, count: int) -> Tensor:
    """Returns the columns of each row's highest values. Unlike `topk`, it breaks ties in order."""
    return values.sort(descending=True, stable=True).indices[:, :count]


def _added(x: Tensor, onto: Tensor | None) -> Tensor:
    return x if onto is None else onto.add_(x)


def _store(pool: Tensor, slots: Tensor, kv: Tensor) -> None:
    if pool.dtype == torch.float8_e4m3fn:  # as bytes, which every torch can index
        kv = kv.clamp(-_FP8_MAX, _FP8_MAX).to(pool.dtype).view(torch.uint8)
        pool = pool.view(torch.uint8)
    pool[:, slots // pool.shape[2], slots % pool.shape[2]] = kv


def _gather(pool: Tensor, blocks: Tensor, dtype: torch.dtype) -> Tensor:
    bits = pool.view(torch.uint8) if pool.dtype == torch.float8_e4m3fn else pool
    return bits[blocks].view(pool.dtype).to(dtype)


@dataclass(frozen=True, slots=True)
class ScoreRules:
    """As in `AttentionSpec`."""

    scale: float
    window: int = 0
    soft_cap: float = 0.0
    sinks: Tensor | None = None


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: StepPlan,
    positions: Tensor,
    tables: Tensor,
    rules: ScoreRules,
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
        first_seen = last_seen - (rules.window or key_len) + 1
        # What no query of a sequence sees is anyone's, and may not even be finite.
        is_foreign = ((places > last_seen[:, -1:]) | (places < first_seen[:, :1]))[..., None, None]
        blocks = tables[first:stop, : -(-key_len // block_size)]
        k, v = (
            _gather(pool, blocks, q.dtype).flatten(1, 2)[:, :key_len].masked_fill_(is_foreign, 0)
            for pool in (keys, values)
        )
        step = max(1, TILE_ELEMENTS // ((stop - first) * heads * key_len))
        for start in range(0, q.shape[1], step):
            part = slice(start, start + step)
            # The heads of a group count as more queries, so that no key is repeated for them.
            low, high = (
                seen[:, None, part, None].repeat_interleave(shape[3], 2)
                for seen in (first_seen, last_seen)
            )
            grouped = q[:, part].transpose(1, 2).flatten(2, 3)
            visible = (low <= places) & (places <= high)
            result = _attention(grouped, k.transpose(1, 2), v.transpose(1, 2), visible, rules)
            tile_out[:, part] = result.unflatten(2, (-1, shape[3])).transpose(1, 2)
    return out


def _attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, rules: ScoreRules) -> Tensor:
    """[sequences, kv heads, rows, size], where a token has a row for each head of a group."""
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


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    gains = None if weight is None else weight.float()
    return functional.rms_norm(x.float(), x.shape[-1:], gains, eps)
