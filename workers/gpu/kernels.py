"""Carries a model's operations out with fused kernels; a small step replays a CUDA graph."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from warmfleet.checkpoint.config import AttentionShape
from warmfleet.core.arrays import Ints
from warmfleet.workers.gpu import adapters, experts, inputs, linear, rowwise
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.delta_net import TILES, DeltaRule
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.fla import LinearAttentionLibrary, LongRunsCall, long_runs
from warmfleet.workers.gpu.flash import FlashCall, FlashLibrary, long_chunks
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.sampler import GpuSampler
from warmfleet.workers.models.builder import Activation
from warmfleet.workers.runner.plan import LogitRules, SamplingPlan, StepPlan
from warmfleet.workers.runner.reference import DeviceState, PlainKernels, PlainStep
from warmfleet.workers.runner.torch_adapters import AdapterSite
from warmfleet.workers.runner.torch_model import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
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
    fla: LinearAttentionLibrary | None = None

    def names(self) -> list[str]:
        flags = {"thin products": self.thin_products, "early launches": self.early_launches}
        libraries = [each.name for each in (self.flash, self.fla) if each]
        return ["Triton", *filter(flags.get, flags), *libraries]


class AttentionKind:
    """For the layers of one shape, which work from the same tasks."""

    def __init__(
        self, shape: AttentionShape, model: TorchModel, gpu: Gpu, bounds: StepBounds, num_lanes: int
    ) -> None:
        self.shape, self.attention = shape, PagedAttention(shape, model.dtype, gpu)
        size, num_seqs = bounds.block_size, bounds.max_num_seqs
        max_blocks = num_seqs * -(-bounds.max_len // size)
        if shape.window:
            in_windows = num_seqs * (shape.window // size + 3) + bounds.max_tokens // size
            max_blocks = min(max_blocks, in_windows)
        self.inputs = inputs.InputBuilder(
            self.attention.tiling,
            size,
            bounds.max_tokens,
            max_blocks,
            shape.window,
            num_lanes if shape.window else 1,
        )
        # A graph has these addresses built in.
        rows, self.words = self.inputs.max_output_rows, _new_words(self.inputs.max_words, gpu)
        self.attended = model.embedding.new_zeros((rows, shape.num_heads, shape.head_size))
        self.log_sums = self.words.new_zeros((rows, shape.num_heads), dtype=torch.float32)


def _new_words(count: int, gpu: Gpu) -> Tensor:
    return torch.zeros(count + 4, dtype=torch.int32, device=gpu.where)  # An upload is padded.


class GpuKernels(PlainKernels):
    def __init__(self, model: TorchModel, gpu: Gpu, bounds: StepBounds) -> None:
        super().__init__(model, gpu)
        self.gpu, self.bounds, self.tuning = gpu, bounds, Tuning()
        config, num_lanes = model.config, model.layout(bounds.block_size).groups.num_lanes
        shapes = {at: replace(shape, kv_layer=None) for at, shape in config.attentions.items()}
        kinds = {
            s: AttentionKind(s, model, gpu, bounds, num_lanes)
            for s in dict.fromkeys(shapes.values())
        }
        self.kinds = list(kinds.values())
        self.kind_of = {layer: kinds[shape] for layer, shape in shapes.items()}
        self.words = self.kinds[0].words  # Each kind's have the step's tokens.
        self.delta_net: DeltaRule | None = None
        if shape := next(iter(config.delta_nets.values()), None):
            self.delta_net = DeltaRule(
                shape, num_lanes, gpu, bounds.max_tokens, bounds.max_num_seqs
            )
            self.run_words = _new_words(self.delta_net.max_words, gpu)
        if room := model.adapter_room:
            count = adapters.max_words(bounds.max_tokens, room.num_slots)
            self.adapter_words = _new_words(count, gpu)
        self.hidden = model.embedding.new_zeros((bounds.max_tokens, config.hidden_size))
        self._sampler = GpuSampler(config.vocab_size, gpu)
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}  # by size and adapters
        self._graph_sizes: list[int] = []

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
        for kind in self.kinds:
            self._upload(kind.inputs.build(plan, size), kind.words)
        if self.delta_net:
            self._upload(self.delta_net.build(plan), self.run_words)
        self._graphs[size, self._upload_adapters(plan)].replay()
        return self.hidden[:num_tokens] if rows is None else self.hidden.index_select(0, rows)

    def begin(self, plan: StepPlan, state: DeviceState) -> "GpuStep":
        """Uploads a step that runs without a graph."""
        flash, fla, step = (
            self.tuning.flash,
            self.tuning.fla,
            GpuStep(self, state, len(plan.token_ids), self._upload_adapters(plan)),
        )
        step.plan = plan
        if flash and (chunks := long_chunks(plan)):
            step.flash = flash.prepare(plan, chunks, self.gpu)
        for kind in self.kinds:
            skipped = chunks if step.flash and not kind.shape.window else range(0)
            step.counts[kind] = self._upload(
                kind.inputs.build(plan, step.size, skipped), kind.words
            )
        if self.delta_net:
            runs = long_runs(plan) if fla else []
            step.fla = fla.prepare(plan, runs, self.gpu) if fla and runs else None
            step.counts[self.delta_net] = self._upload(
                self.delta_net.build(plan, runs), self.run_words
            )
        return step

    def capture(self, sizes: Sequence[int], state: DeviceState) -> None:
        """Records a graph for each of these numbers of tokens, with the tuning as it is now.

        Steps with adapters have graphs of their own, so that others pay nothing for them.
        """
        self.drop_graphs()
        ordered = sorted(sizes, reverse=True)
        kinds = [True, False] if self.model.adapters else [False]
        keys = list(itertools.product(ordered, kinds))
        steps = [GpuStep(self, state, *key) for key in keys]
        for step in steps:
            for kind in self.kinds:
                step.counts[kind] = kind.attention.counts_for_graph(
                    step.size, self.bounds.max_num_seqs
                )
            if self.delta_net:
                step.counts[self.delta_net] = self.delta_net.counts_for_graph(step.size)
        with self.gpu.stepping():
            for kind in self.kinds:
                self._upload(inputs.padding(ordered[0], kind.inputs.num_lanes), kind.words)
            if self.delta_net:
                self._upload(np.zeros(inputs.HEADER_WORDS, np.int32), self.run_words)
            if self.model.adapters:
                self.adapter_words.zero_()
            graphs = self.gpu.capture(
                [functools.partial(self.model.forward, step) for step in steps]
            )
        self._graphs, self._graph_sizes = dict(zip(keys, graphs, strict=True)), ordered[::-1]

    def drop_graphs(self) -> None:
        self._graph_sizes = []
        while self._graphs:
            self._graphs.popitem()[1].reset()

    def project(
        self, projection: Projection, x: Tensor, onto: Tensor | None = None, tile_rows: int = 0
    ) -> Tensor:
        """`tile_rows` overrides the tile that suits so many rows."""
        weight, tile_rows = projection.weight, tile_rows or linear.tile_rows_for(len(x))
        is_thin = self.tuning.thin_products and tile_rows == linear.THIN_ROWS
        if self.rounds_inputs(weight) or (weight.scales is None and not is_thin):
            return super().project(projection, x, onto)
        fuses_norm = is_thin and linear.may_fuse_norm(x.dtype) and weight.order is None
        if projection.norm is not None and not fuses_norm:
            x = self.normalize(x, projection.norm, projection.eps)
            projection = replace(projection, norm=None)
        if weight.order is not None:  # once, and not for each strip of the weights
            x = x.index_select(1, weight.order)
            projection = replace(projection, weight=replace(weight, order=None))
        return linear.project(self.launcher, self.gpu, tile_rows, projection, x, onto)

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
        tile_rows: int = 0,
    ) -> Tensor:
        launch = self.launcher
        # Twice an even share, so that most experts' weights are read once.
        tile_rows = tile_rows or linear.tile_rows_for(
            2 * len(x) * layer.per_token / scores.shape[1]
        )
        groups, weights = experts.route(launch, self.words, layer, scores)
        for projection in (layer.inward, layer.outward):
            x = linear.project(launch, self.gpu, tile_rows, projection, x, groups=groups)
        return experts.combine(launch, x, weights, shared, onto)

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor:
        return rowwise.normalize(self.launcher, x, weight, eps, onto)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(self.launcher, activation, *x.chunk(2, 1))

    def sample(self, logits: Tensor, plan: SamplingPlan, rules: LogitRules, out: Tensor) -> None:
        sample = self._sampler.sample if self.tuning.fused_sampler else super().sample
        sample(logits, plan, rules, out)

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
        score = self._sampler.score if self.tuning.fused_sampler else super().score
        return score(logits, token_ids, num_top)

    def _upload_adapters(self, plan: StepPlan) -> bool:
        """Returns whether it has any."""
        if (slots := plan.token_adapters()) is not None:
            self.gpu.upload(adapters.list_tiles(slots), into=self.adapter_words.view(torch.uint8))
        return slots is not None

    def _upload(self, words: Ints, into: Tensor) -> tuple[int, ...]:
        self.gpu.upload(words, into=into.view(torch.uint8))
        return inputs.counts_of(words)


class GpuStep:
    """Reads all else about its tokens from the kernels' words, when they run."""

    def __init__(
        self, kernels: GpuKernels, state: DeviceState, size: int, has_adapters: bool
    ) -> None:
        self.project, self.normalize, self.mix = kernels.project, kernels.normalize, kernels.mix
        self.gate, self.size, self.has_adapters = kernels.gate, size, has_adapters
        self.plan: StepPlan | None = None  # A graph has none.
        # For each of the three lists in some words, how many entries to launch programs for.
        self.counts: dict[AttentionKind | DeltaRule, tuple[int, ...]] = {}
        self.flash: FlashCall | None = None
        self.fla: LongRunsCall | None = None
        self._kernels, self._state, self._launch = kernels, state, kernels.launcher
        self._eps = kernels.model.config.norm_eps

    def inputs(self) -> tuple[Tensor, Tensor]:
        assert self.plan is not None
        return PlainStep(self._kernels, self.plan, self._state).inputs()

    def embed(self) -> Tensor:
        return self.look_up(self._kernels.model.embedding, self._kernels.hidden[: self.size])

    def look_up(self, table: Tensor, out: Tensor | None = None) -> Tensor:
        words, first_id = self._kernels.words, self._kernels.model.first_token_id
        out = table.new_empty((self.size, table.shape[1])) if out is None else out
        return rowwise.embed(self._launch, words, self._state.sampled, table, first_id, out)

    def adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        adapters.adapt(self._launch, self._kernels.adapter_words, site, x, out)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        launch, kind = self._launch, self._kernels.kind_of[layer.index]
        words, (keys, values) = kind.words, self._state.kv[layer.index]
        lane = self._state.layout.places[layer.index].lane or 0
        queries = rowwise.rotate_and_store(launch, words, lane, layer, qkv, self._eps, keys, values)
        operands = queries, keys, values, kind.attended
        if self.flash is not None and not layer.shape.window:
            self.flash(*operands, layer.shape.scale)
        kind.attention(
            launch, words, self.counts[kind], *operands, kind.log_sums, layer.sinks, lane
        )
        out = kind.attended[: self.size].flatten(1)
        return rowwise.gate(launch, None, qkv[:, -out.shape[1] :], out) if layer.is_gated else out

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        net, launch, rows = self._kernels.delta_net, self._launch, self._state.state_rows
        assert net is not None
        words, counts = self._kernels.run_words, self.counts[net]
        qkv = net.convolve(launch, words, counts[TILES], layer, qkvz, rows)
        out = net.recur(launch, words, counts, layer, qkv, ba, rows)
        if self.fla is not None:
            self.fla(layer, qkv, ba, rows, out)
        return rowwise.normalize(launch, out, layer.norm, self._eps, gates=qkvz[:, qkv.shape[1] :])

    def launch_every_kernel(self) -> None:
        """And so compile each, whether or not it has a task."""
        self.counts = {key: tuple(max(1, n) for n in each) for key, each in self.counts.items()}
