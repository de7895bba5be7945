"""Compares each fast path on a GPU with a plain one, on the model's own weights and shapes.

Each function returns an error that is 0 for equal results, and about 1 for unrelated ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.spec import FleetSpec
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.linear import TILE_ROWS
from warmfleet.workers.models.builder import Activation
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import LogitEdits, LogitRules, StepPlan, TokenMasks
from warmfleet.workers.runner.probes import PROBED_POSITIONS, probe_step, with_adapters
from warmfleet.workers.runner.reference import DeviceState, PlainKernels, PlainStep
from warmfleet.workers.runner.torch_adapters import AdapterSite
from warmfleet.workers.runner.torch_model import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
)

# Query tokens, tokens of a prefix that is shared, and tokens in all, for each sequence of a step.
Shape = Sequence[tuple[int, int, int]]

# Between them they launch every kernel in every form: nested prefixes, a split context, chunks.
FEW_TOKENS: Shape = [(1, 0, 300), (1, 64, 70), (2, 64, 90)]
MANY_TOKENS: Shape = [(1, 128, 140), (2, 128, 131), (1, 64, 65), (3, 64, 80), (20, 0, 290)]
MAX_TOKENS, MAX_SEQUENCES = 32, 8  # that kernels must have room for, to be checked
SAMPLER_TOLERANCE = 1e-3
_OTHER_BLOCKS = 23


def tolerance(dtype: torch.dtype) -> float:
    """Far above rounding, since a false alarm would cost most of a GPU's speed."""
    return 0.01 if dtype == torch.float32 else 0.1


def past_window(window: int) -> Shape:
    length = min(2 * window, PROBED_POSITIONS)
    return [(1, 0, length), (20, 0, length)]


def graph_shape(size: int) -> Shape:
    decoding = [(1, 0, 300), (1, 64, 70), (1, 64, 90)][:size]
    return decoding + [(size - 3, 0, size + 2)] * (size > 3)


def plan_of(info: RunnerInfo, shape: Shape) -> StepPlan:
    """Blocks that the step writes are each one sequence's own. All others come from a few."""
    size = info.spec.block_size
    query_lens, shared_lens, context_lens = np.array(shape).T
    width = -(-context_lens.max() // size)
    sequences, columns = np.indices((len(shape), width))
    is_written = (columns >= (context_lens - query_lens)[:, None] // size) & (
        columns * size < context_lens[:, None]
    )
    num_written = int(is_written.sum())
    is_own = (columns + 1) * size > shared_lens[:, None]
    tables = num_written + (columns + is_own * (3 + 7 * sequences)) % (_OTHER_BLOCKS)
    tables[is_written] = np.arange(num_written)
    return probe_step(
        info,
        query_lens.tolist(),
        context_lens.tolist(),
        tables.astype(np.int32),
        blocks_for(shape, info.spec),
    )


def blocks_for(shape: Shape, spec: FleetSpec) -> int:
    """How many blocks `plan_of` uses."""
    size, groups = spec.block_size, spec.groups
    count = _OTHER_BLOCKS + sum(
        -(-total // size) - (total - new) // size for new, _, total in shape
    )
    return count + groups.num_lanes * (count if groups.window else len(shape))


def fill(state: DeviceState, plan: StepPlan, num_blocks: int | None = None) -> None:
    """Made-up keys, values and states, the same at every call."""
    blocks, generator = state.pool[:num_blocks], torch.Generator(state.pool.device).manual_seed(0)
    wide = blocks if blocks.itemsize > 1 else torch.empty_like(blocks, dtype=torch.float16)
    blocks.copy_(wide.normal_(generator=generator))
    if plan.states is not None:
        ids = plan.states.sources
        state.state_rows[ids.min() : ids.max() + 1].normal_(0, 0.2, generator=generator)


def row_error(found: Tensor, expected: Tensor) -> Tensor:
    """Of the worst row. It is NaN if a value is, unless the plain way overflows too."""
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    sizes = expected.norm(dim=1)
    errors = (found - expected).norm(dim=1) / (sizes + 1e-6)
    return torch.where(sizes.isfinite(), errors, 0).max()


class _ComparedStep:
    """Carries each operation out both ways on the same input, so that errors do not add up."""

    def __init__(
        self, kernels: GpuKernels, plan: StepPlan, state: DeviceState, seen: set[object]
    ) -> None:
        self.errors: list[Tensor] = []
        self._kernels, self._plan, self._state, self._seen = kernels, plan, state, seen
        self._plain = PlainStep(PlainKernels(kernels.model, kernels.gpu), plan, state)
        self._fused = kernels.begin(plan, state)
        self._fused.launch_every_kernel()
        self.has_adapters = self._plain.has_adapters

    def inputs(self) -> tuple[Tensor, Tensor]:
        return self._plain.inputs()

    def embed(self) -> Tensor:
        return self._compare(self._fused.embed(), self._plain.embed())

    def look_up(self, table: Tensor) -> Tensor:
        return self._compare(self._fused.look_up(table), self._plain.look_up(table))

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor:
        expected = self._plain.normalize(x, weight, eps)
        return self._add(lambda to, _: self._fused.normalize(x, weight, eps, to), expected, onto)

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        def fused(to: Tensor | None, tile_rows: int) -> Tensor:
            return self._fused.project(projection, x, to, tile_rows)

        form = None if projection.weight.scales is None else _form(projection)
        return self._add(fused, self._plain.project(projection, x), onto, form)

    def adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        expected = torch.zeros_like(out)
        self._plain.adapt(site, x, expected)
        self._fused.adapt(site, x, found := expected / 2)
        self._compare(found, expected * 1.5)
        out.add_(expected)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        return self._compare(self._fused.gate(x, activation), self._plain.gate(x, activation))

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        def fused(to: Tensor | None, tile_rows: int) -> Tensor:
            return self._fused.mix(layer, x, scores, shared, to, tile_rows)

        form = _form(layer.inward), _form(layer.outward)
        return self._add(fused, self._plain.mix(layer, x, scores, shared), onto, form)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        pool, lane = self._state.kv[layer.index], self._state.layout.places[layer.index].lane
        plan = self._plan if lane is None else self._plan.for_lane(lane, pool.shape[2])
        tokens = pool.view(torch.uint8).movedim(0, 2)  # Not every torch can index FP8.
        at = tuple(self._kernels.gpu.upload(*np.divmod(plan.kv_slots, pool.shape[2])))
        expected, stored = self._plain.attend(layer, qkv), tokens[at]
        if layer.shape.kv_layer is None:
            tokens[at] = 0
        self._kernels.kind_of[layer.index].attended.fill_(torch.nan)
        found = self._fused.attend(layer, qkv)
        self._compare(*(each.view(pool.dtype).flatten(0, 1) for each in (tokens[at], stored)))
        return self._compare(found, expected)

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        assert self._plan.states is not None
        pool, shape = self._state.state_rows, layer.shape
        lanes, rows = np.divmod(layer.first_row + np.arange(shape.num_state_rows), pool.shape[1])
        at = tuple(self._kernels.gpu.upload(self._plan.states.targets[:, lanes], rows))
        before, expected, after = pool[at], self._plain.recur(layer, qkvz, ba), pool[at]
        pool[at] = before
        found = self._fused.recur(layer, qkvz, ba)
        end = shape.num_value_heads * shape.row_size
        for part in (slice(end), slice(end, end + (shape.conv_size - 1) * shape.num_channels)):
            self._compare(pool[at].flatten(1)[:, part], after.flatten(1)[:, part])
        return self._compare(found, expected)

    def _add(
        self,
        fused: Callable[[Tensor | None, int], Tensor],
        expected: Tensor,
        onto: Tensor | None,
        form: object = None,
    ) -> Tensor:
        """The first product of each `form` goes through every tile, which larger steps will use."""
        is_new = form is not None and (form, onto is None) not in self._seen
        self._seen.add((form, onto is None))
        for tile_rows in TILE_ROWS if is_new else [0]:
            if onto is None:
                self._compare(fused(None, tile_rows), expected)
            else:  # The residual stream itself could be large enough to hide any error.
                self._compare(fused(expected / 2, tile_rows), expected * 1.5)
        return expected if onto is None else onto.add_(expected)

    def _compare(self, found: Tensor, expected: Tensor) -> Tensor:
        self.errors.append(row_error(found, expected))
        return expected


def _form(projection: Projection) -> object:
    """All that a product's kernel is compiled for."""
    weight = projection.weight
    tensors = (
        weight.values,
        weight.scales,
        weight.zeros,
        weight.order,
        projection.bias,
        projection.norm,
    )
    kinds = (None if each is None else (each.shape, each.dtype) for each in tensors)
    return *kinds, weight.group, projection.activation


def _both_ways(kernels: GpuKernels, plans: Sequence[StepPlan]) -> list[StepPlan]:
    """Where the model has slots, the plans come again with made-up adapters."""
    if (adapters := kernels.model.adapters) is None:
        return list(plans)
    with kernels.gpu.stepping():
        adapters.make_up()
    return [*plans, *(with_adapters(plan, adapters.room.num_slots) for plan in plans)]


def kernel_error(kernels: GpuKernels, plans: Sequence[StepPlan], state: DeviceState) -> float:
    """The worst of all operations in all layers."""
    errors, seen = [], set[object]()
    with kernels.gpu.stepping():
        for plan in _both_ways(kernels, plans):
            fill(state, plan)
            step = _ComparedStep(kernels, plan, state, seen)
            step.project(kernels.model.head, kernels.model.forward(step)[:MAX_TOKENS])
            errors += step.errors
        return float(torch.stack(errors).max())


def sampler_error(kernels: GpuKernels, info: RunnerInfo) -> float:
    """1 if a token differs, and else the largest difference between log-probabilities."""
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 9, 0.9, 0), (1.5, 0, 0.7, 0.01)]
    count, vocab_size, rng = len(settings), info.vocab_size, np.random.default_rng(0)
    temperatures, top_ks, top_ps, min_ps = np.array(settings, np.float32).T
    plan = replace(
        plan_of(info, [(1, 0, 1)] * count).sampling,
        temperatures=temperatures,
        top_ks=top_ks.astype(np.int32),
        top_ps=top_ps,
        min_ps=min_ps,
        seeds=rng.integers(0, 2**64, count, np.uint64),
    )
    rows = np.arange(count, dtype=np.int32)
    rules = LogitRules(
        LogitEdits(
            rows, rows, np.full(count, 1.5, np.float32), np.array([50, 0, 3, 3], np.float32)
        ),
        TokenMasks(
            rows[1:], rng.integers(-(2**31), 2**31, (count - 1, -(-vocab_size // 32)), np.int32)
        ),
    )
    with kernels.gpu.stepping():
        (wide,) = kernels.gpu.upload(rng.normal(0, 3, (count, vocab_size)).astype(np.float32))
        logits, outcomes = wide.to(kernels.model.dtype), []
        for each in (kernels, PlainKernels(kernels.model, kernels.gpu)):
            tokens = wide.new_zeros((2, count), dtype=torch.int32)
            each.sample(logits, plan, LogitRules(), tokens[0])
            each.sample(logits, plan, rules, tokens[1])
            outcomes.append([tokens, *each.score(logits, tokens[0], 3)])
        return float(
            torch.stack([(a - b).abs().max().float() for a, b in zip(*outcomes, strict=True)])
            .max()
            .clamp(max=1)
        )


def graph_error(
    kernels: GpuKernels, info: RunnerInfo, sizes: Sequence[int], state: DeviceState
) -> float:
    """Captures the graphs and leaves them in use. Each then runs a step unlike the one that it was
    captured with, which is compared with the same step without it.
    """
    plans = _both_ways(kernels, [plan_of(info, graph_shape(size)) for size in sizes])
    num_blocks = blocks_for(graph_shape(max(sizes)), info.spec)

    def run(plan: StepPlan) -> Tensor:
        # With all rows wanted, both ways round alike, and so choose the same experts.
        rows = np.arange(len(plan.token_ids), dtype=np.int32)
        with kernels.gpu.stepping():
            fill(state, plan, num_blocks)
            return kernels.forward(plan, rows, state)[kernels.gpu.upload(plan.wanted_rows())[0]]

    kernels.drop_graphs()
    expected = list(map(run, plans))
    kernels.capture(sizes, state)
    return float(torch.stack(list(map(row_error, map(run, plans), expected))).max())
