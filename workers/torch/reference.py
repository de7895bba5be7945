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
from warmfleet.models.builder import Activation, ExpertGroups
from warmfleet.models.layout import BlockLayout
from warmfleet.workers.runner.plan import NO_ADAPTER, LogitRules, SamplingPlan, StepPlan
from warmfleet.workers.torch import sampler
from warmfleet.workers.torch.delta_net import Recurrence
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.lora_replacements import RowGroup
from warmfleet.workers.torch.lora_slots import AdapterSite
from warmfleet.workers.torch.lora_step import ReplacingStep
from warmfleet.workers.torch.mixers import MixerStep, PlainMixer
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.ops import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
    StepOps,
    activate,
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
    kv: Mapping[int, Tensor]  # by layer: [2, blocks, block size, kv heads, head size]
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
        return self.model.forward(step, *self.device.upload(wanted))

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
        return activate(activation, *x.chunk(2, -1))

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        """Runs one expert after another. It waits for the device, to learn each one's tokens."""
        weights, chosen = route(layer, scores)
        # A choice is an index into the flattened [tokens, per token].
        by_expert = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=scores.shape[1]).tolist()
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert, choices in enumerate(by_expert.split(counts)):
            if len(choices):
                tokens = choices // layer.per_token
                inward = layer.inward.expert(expert)
                outward = layer.outward.expert(expert)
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
        """Returns the fields of `Logprobs`, for one token of each row and its best few."""
        return sampler.score(logits, token_ids, num_top)


class _AttentionView(NamedTuple):
    """A step as the layers of one block table see it, with the plan's arrays on the device."""

    plan: StepPlan
    positions: Tensor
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
        self._views: dict[int | None, _AttentionView] = {}  # by `KvPlace.column`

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
        view = self._view_of(layer.index, block_size=pool.shape[2])

        num_stored = shape.num_stored_heads
        num_gates = shape.num_heads if layer.is_gated else 0
        heads = qkv.unflatten(1, (-1, shape.head_size))  # [tokens, heads of all kinds, size]
        q, k, v, gates = heads.split([shape.num_heads, num_stored, num_stored, num_gates], 1)
        query_norm = key_norm = None
        if layer.head_norms is not None:
            query_norm, key_norm = layer.head_norms.split(1, -2)  # Each broadcasts over the heads.
        if num_stored:
            k = self._rotate(layer, k, key_norm)
            if layer.norms_values:
                v = _rms_norm(v, None, self._model.config.norm_eps).to(v.dtype)
            _store(pool, view.kv_slots, torch.stack([k, v]))
        q = self._rotate(layer, q, query_norm)

        rules = ScoreRules(shape.scale, shape.window, shape.soft_cap, layer.sinks)
        keys, values = pool
        out = paged_attention(q, keys, values, view.plan, view.positions, view.block_tables, rules)
        if layer.is_gated:
            out = out * gates.sigmoid()
        return out.flatten(1)

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        return self._recurrence.run(layer, qkvz, ba, self._model.config.norm_eps)

    def run_mixer(self, layer: PlainMixer, *inputs: Tensor) -> Tensor:
        return layer.run_plain(self._mixer_step, *inputs)

    @functools.cached_property
    def _mixer_step(self) -> MixerStep:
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

    def _view_of(self, layer: int, block_size: int) -> _AttentionView:
        column = self._state.layout.places[layer].column
        if column not in self._views:
            plan = self._plan if column is None else self._plan.for_column(column, block_size)
            arrays = self._device.upload(plan.positions, plan.kv_slots, plan.block_tables)
            self._views[column] = _AttentionView(plan, *arrays)
        return self._views[column]

    def _rotate(self, layer: AttentionLayer, x: Tensor, norm: Tensor | None) -> Tensor:
        """Norms heads, [tokens, heads, size], if they have a norm, and then rotates them."""
        wide = x.float() if norm is None else _rms_norm(x, None, self._model.config.norm_eps) * norm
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
    limited: Tensor = by_group.masked_fill(is_out[:, :, None], -torch.inf)
    return limited.flatten(1)


def _first_highest(values: Tensor, count: int) -> Tensor:
    """Returns the columns of each row's highest values. Unlike `topk`, it breaks ties in order."""
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def _added(x: Tensor, onto: Tensor | None) -> Tensor:
    return x if onto is None else onto.add_(x)


def _store(pool: Tensor, slots: Tensor, kv: Tensor) -> None:
    """Writes `kv`, [2, tokens, KV heads, size], to the tokens' slots."""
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
    """Computes causal attention over a copy of each sequence's blocks.

    `queries` are [tokens, heads, size], and `keys` and `values` are [blocks, block size, KV heads,
    size]. `positions` and `tables` are the plan's, on the device.
    """
    _, block_size, kv_heads, size = keys.shape
    heads = queries.shape[1]
    group = heads // kv_heads
    out = queries.new_empty(queries.shape)
    for first, stop, key_len in _tiles(plan, heads, 2 * kv_heads * size):
        rows = slice(plan.query_starts[first], plan.query_starts[stop])
        shape = (stop - first, -1, kv_heads, group, size)  # The second axis has the queries.
        q = queries[rows].view(shape)
        tile_out = out[rows].view(shape)
        last_seen = positions[rows].view(shape[:2])  # [sequences, queries]
        first_seen = last_seen - (rules.window or key_len) + 1
        places = torch.arange(key_len, device=queries.device)

        # What no query of a sequence sees is anyone's, and may not even be finite.
        is_foreign = ((places > last_seen[:, -1:]) | (places < first_seen[:, :1]))[..., None, None]
        blocks = tables[first:stop, : -(-key_len // block_size)]
        k, v = (  # [sequences, keys, KV heads, size]
            _gather(pool, blocks, q.dtype).flatten(1, 2)[:, :key_len].masked_fill_(is_foreign, 0)
            for pool in (keys, values)
        )

        # A long prefill is cut into runs of queries, which bounds the scores too.
        step = max(1, TILE_ELEMENTS // ((stop - first) * heads * key_len))
        for start in range(0, q.shape[1], step):
            part = slice(start, start + step)
            # The heads of a group count as more queries, so that no key is repeated for them.
            grouped = q[:, part].transpose(1, 2).flatten(2, 3)
            low = first_seen[:, None, part, None].repeat_interleave(group, 2)
            high = last_seen[:, None, part, None].repeat_interleave(group, 2)
            visible = (low <= places) & (places <= high)
            result = _attention(grouped, k.transpose(1, 2), v.transpose(1, 2), visible, rules)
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
