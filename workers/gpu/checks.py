"""Compares each fast path on a GPU with a plain one, on the model's own weights and shapes.

Each function returns an error that is 0 for equal results, and about 1 for unrelated ones.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import LogitEdits, LogitRules, StepPlan, TokenMasks
from warmfleet.workers.runner.probes import probe_step
from warmfleet.workers.runner.reference import DeviceState, PlainKernels, PlainStep
from warmfleet.workers.runner.torch_model import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
)

# Query tokens, tokens of a prefix that is shared, and tokens in all, for each sequence of a step.
Shape = Sequence[tuple[int, int, int]]

# Between them they launch every kernel in every form: nested prefixes, a split context, chunks.
FEW_TOKENS: Shape = [(1, 0, 300), (1, 64, 70), (2, 64, 90)]
MANY_TOKENS: Shape = [(1, 128, 140), (2, 128, 131), (1, 64, 65), (3, 64, 80), (20, 0, 290)]
MAX_TOKENS, MAX_SEQUENCES = 32, 8  # that kernels must have room for, to be checked
SAMPLER_TOLERANCE = 1e-3


def tolerance(dtype: torch.dtype) -> float:
    """Far above rounding, since a false alarm would cost most of a GPU's speed."""
    return 0.01 if dtype == torch.float32 else 0.1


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
    tables = num_written + (columns + is_own * (3 + 7 * sequences)) % (
        blocks_for(shape, size) - num_written
    )
    tables[is_written] = np.arange(num_written)
    return probe_step(info, query_lens.tolist(), context_lens.tolist(), tables.astype(np.int32))


def blocks_for(shape: Shape, block_size: int) -> int:
    """How many blocks `plan_of` uses."""
    written = sum(-(-total // block_size) - (total - new) // block_size for new, _, total in shape)
    return written + 23


def fill(blocks: Tensor) -> None:
    """Made-up keys and values, the same at every call."""
    blocks.normal_(generator=torch.Generator(blocks.device).manual_seed(0))


def row_error(found: Tensor, expected: Tensor) -> Tensor:
    """Of the worst row. It is NaN if a value is, unless the plain way overflows too."""
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    sizes = expected.norm(dim=1)
    errors = (found - expected).norm(dim=1) / (sizes + 1e-6)
    return torch.where(sizes.isfinite(), errors, 0).max()


class _ComparedStep:
    """Carries each operation out both ways on the same input, so that errors do not add up."""

    def __init__(self, kernels: GpuKernels, plan: StepPlan, state: DeviceState) -> None:
        self.errors: list[Tensor] = []
        self._plain = PlainStep(PlainKernels(kernels.model, kernels.gpu), plan, state)
        step, self._kv = kernels.begin(plan, state), state.kv
        # Every kernel is launched, and so compiled, whether or not it has a task.
        self._fused = replace(step, counts=tuple(max(1, count) for count in step.counts))
        (self._slots,) = kernels.gpu.upload(plan.kv_slots)

    def embed(self) -> Tensor:
        return self._compare(self._fused.embed(), self._plain.embed())

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        expected = self._plain.project(projection, x)
        if onto is None:
            return self._compare(self._fused.project(projection, x), expected)
        # The residual stream itself could be large enough to hide any error.
        self._compare(self._fused.project(projection, x, expected / 2), expected * 1.5)
        return onto.add_(expected)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        tokens = self._kv[layer.index].movedim(0, 2)
        at = self._slots // tokens.shape[1], self._slots % tokens.shape[1]
        expected, stored = self._plain.attend(layer, qkv), tokens[at]
        tokens[at] = 0
        self._fused.kernels.attended.fill_(torch.nan)
        found = self._fused.attend(layer, qkv)
        self._compare(tokens[at].flatten(0, 1), stored.flatten(0, 1))
        return self._compare(found, expected)

    def normalize(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._compare(*(s.normalize(x, weight, eps) for s in (self._fused, self._plain)))

    def look_up(self, table: Tensor) -> Tensor:
        return self._compare(self._fused.look_up(table), self._plain.look_up(table))

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        return self._fused.recur(layer, qkvz, ba)

    def mix(self, layer: ExpertsLayer, x: Tensor, scores: Tensor) -> Tensor:
        return self._compare(self._fused.mix(layer, x, scores), self._plain.mix(layer, x, scores))

    def _compare(self, found: Tensor, expected: Tensor) -> Tensor:
        self.errors.append(row_error(found, expected))
        return expected


def kernel_error(kernels: GpuKernels, plans: Sequence[StepPlan], state: DeviceState) -> float:
    """The worst of all operations in all layers."""
    errors = []
    with kernels.gpu.stepping():
        for plan in plans:
            fill(state.pool)
            step = _ComparedStep(kernels, plan, state)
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
    plans = [plan_of(info, graph_shape(size)) for size in sizes]
    used = state.pool[: max(int(plan.block_tables.max()) for plan in plans) + 1]

    def run(plan: StepPlan) -> Tensor:
        with kernels.gpu.stepping():
            fill(used)
            return kernels.forward(plan, plan.wanted_rows(), state).clone()

    kernels.drop_graphs()
    expected = list(map(run, plans))
    kernels.capture(sizes, state)
    return float(torch.stack(list(map(row_error, map(run, plans), expected))).max())
