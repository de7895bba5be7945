"""Carries a model's operations out with fused kernels; a small step replays a CUDA graph."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.core.errors import ModelError
from warmfleet.workers.gpu import inputs, linear, rowwise
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.flash import FlashCall, FlashLibrary, long_chunks
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.sampler import GpuSampler
from warmfleet.workers.models.builder import SILU, Activation
from warmfleet.workers.runner.plan import LogitRules, SamplingPlan, StepPlan
from warmfleet.workers.runner.reference import DeviceState, PlainKernels
from warmfleet.workers.runner.torch_model import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    TorchModel,
)

# In tokens. Past the last, a step takes the GPU longer than its launches take Python.
_GRAPH_SIZES = (
    *(1, 2, 4),
    *range(8, 64, 8),
    *range(64, 256, 16),
    *range(256, 512, 32),
    *range(512, 2049, 128),
)


def graph_sizes(max_tokens: int) -> list[int]:
    largest = min(max_tokens, _GRAPH_SIZES[-1])
    return [size for size in _GRAPH_SIZES if size < largest] + [largest]


@dataclass(frozen=True, slots=True)
class StepBounds:
    block_size: int
    max_tokens: int
    max_num_seqs: int
    max_len: int


@dataclass(frozen=True, slots=True)
class Tuning:
    """What start-up has found to be right, and faster, on this GPU and model."""

    fused_sampler: bool = True
    thin_products: bool = False  # a few rows are multiplied by our kernel, and not by cuBLAS
    early_launches: bool = False
    flash: FlashLibrary | None = None

    def names(self) -> list[str]:
        flags = {"thin products": self.thin_products, "early launches": self.early_launches}
        return ["Triton", *filter(flags.get, flags), *([self.flash.name] if self.flash else [])]


class GpuKernels(PlainKernels):
    def __init__(self, model: TorchModel, gpu: Gpu, bounds: StepBounds) -> None:
        super().__init__(model, gpu)
        self.gpu, self.bounds, self.tuning = gpu, bounds, Tuning()
        self.attention = PagedAttention(model.config, model.dtype, gpu)
        self._sampler = GpuSampler(model.config.vocab_size, gpu)
        max_blocks = bounds.max_num_seqs * -(-bounds.max_len // bounds.block_size)
        self._inputs = builder = inputs.InputBuilder(
            self.attention.tiling, bounds.block_size, bounds.max_tokens, max_blocks
        )
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._graph_sizes: list[int] = []
        # A graph has these addresses built in.
        new = functools.partial(torch.zeros, device=gpu.where)
        config, rows = model.config, builder.max_output_rows
        self.words = new(builder.max_words + 4, dtype=torch.int32)  # An upload is padded.
        self.hidden = new((bounds.max_tokens, config.hidden_size), dtype=model.dtype)
        self.attended = new((rows, config.num_heads, config.head_size), dtype=model.dtype)
        self.log_sums = new((rows, config.num_heads), dtype=torch.float32)

    @property
    def launcher(self) -> Launcher:
        return Launcher(self.tuning.early_launches)

    def forward(self, plan: StepPlan, wanted: Ints, state: DeviceState) -> Tensor:
        num_tokens = len(plan.token_ids)
        rows = None if len(wanted) == num_tokens else self.gpu.upload(wanted)[0]
        index = bisect.bisect_left(self._graph_sizes, num_tokens)
        if index == len(self._graph_sizes):
            return self.model.forward(self.begin(plan, state), rows)
        size = self._graph_sizes[index]
        self._upload(self._inputs.build(plan, size))
        self._graphs[size].replay()
        return self.hidden[:num_tokens] if rows is None else self.hidden.index_select(0, rows)

    def begin(self, plan: StepPlan, state: DeviceState) -> "GpuStep":
        """Uploads a step that runs without a graph."""
        flash, num_tokens = self.tuning.flash, len(plan.token_ids)
        chunks = long_chunks(plan) if flash else range(0)
        self._upload(words := self._inputs.build(plan, num_tokens, chunks))
        step = GpuStep(self, state, num_tokens, self.attention.counts_of(words))
        return (
            replace(step, flash=flash.prepare(plan, chunks, self.gpu)) if flash and chunks else step
        )

    def capture(self, sizes: Sequence[int], state: DeviceState) -> None:
        """Records a graph for each of these numbers of tokens, with the tuning as it is now."""
        self.drop_graphs()
        ordered = sorted(sizes, reverse=True)
        steps = [
            GpuStep(
                self, state, size, self.attention.counts_for_graph(size, self.bounds.max_num_seqs)
            )
            for size in ordered
        ]
        with self.gpu.stepping():
            self._upload(inputs.padding(ordered[0]))
            graphs = self.gpu.capture(
                [functools.partial(self.model.forward, step) for step in steps]
            )
        self._graphs, self._graph_sizes = dict(zip(ordered, graphs, strict=True)), ordered[::-1]

    def drop_graphs(self) -> None:
        self._graph_sizes = []
        while self._graphs:
            self._graphs.popitem()[1].reset()

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        is_thin = self.tuning.thin_products and len(x) <= linear.THIN_ROWS
        if (
            not is_thin
            or projection.scales is not None
            or projection.activation not in (None, SILU)
        ):
            return super().project(projection, x, onto)
        if projection.norm is not None and not linear.may_fuse_norm(x.dtype):
            x = self.normalize(x, projection.norm, projection.eps)
            projection = replace(projection, norm=None)
        return linear.project_thin(self.launcher, projection, x, onto, self.gpu.num_processors)

    def normalize(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.normalize(self.launcher, x, weight, eps)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(self.launcher, x) if activation == SILU else super().gate(x, activation)

    def sample(self, logits: Tensor, plan: SamplingPlan, rules: LogitRules, out: Tensor) -> None:
        sample = self._sampler.sample if self.tuning.fused_sampler else super().sample
        sample(logits, plan, rules, out)

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
        score = self._sampler.score if self.tuning.fused_sampler else super().score
        return score(logits, token_ids, num_top)

    def _upload(self, words: Ints) -> None:
        self.gpu.upload(words, into=self.words.view(torch.uint8))


@dataclass(frozen=True, slots=True)
class GpuStep:
    """Reads all else about its tokens from `kernels.words`, when its kernels run."""

    kernels: GpuKernels
    state: DeviceState
    size: int
    counts: tuple[int, ...]  # of narrow tasks, wide tasks and merges to launch programs for
    flash: FlashCall | None = None

    def embed(self) -> Tensor:
        kernels, model = self.kernels, self.kernels.model
        table = model.embedding, model.first_token_id
        return rowwise.embed(
            kernels.launcher, kernels.words, self.state.sampled, *table, kernels.hidden[: self.size]
        )

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return self.kernels.project(projection, x, onto)

    def normalize(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.kernels.normalize(x, weight, eps)

    def look_up(self, table: Tensor) -> Tensor:
        raise ModelError("There is no kernel for a layer's own embedding.")

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        raise ModelError("There is no kernel for a recurrent layer.")

    def mix(self, layer: ExpertsLayer, x: Tensor, scores: Tensor) -> Tensor:
        raise ModelError("There is no kernel for experts.")

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        kernels, model = self.kernels, self.kernels.model
        launch, words, out = kernels.launcher, kernels.words, kernels.attended
        keys, values = self.state.kv[layer.index]
        queries = rowwise.rotate_and_store(
            launch,
            words,
            qkv,
            layer.rotations,
            layer.head_norms,
            model.config.norm_eps,
            keys,
            values,
        )
        if self.flash is not None:
            self.flash(queries, keys, values, out)
        kernels.attention(launch, words, self.counts, queries, keys, values, out, kernels.log_sums)
        return out[: self.size].flatten(1)
