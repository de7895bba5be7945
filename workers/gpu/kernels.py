"""Carries a model's operations out with fused kernels. Most steps replay a CUDA graph."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.models.builder import Activation
from warmfleet.models.config import AttentionShape
from warmfleet.workers.gpu import flash_calls, inputs, latent, lora, rotary, rowwise
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.delta_net import DeltaRule
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.exact_attention import ExactAttention
from warmfleet.workers.gpu.exact_inputs import ExactInputBuilder
from warmfleet.workers.gpu.fla import LinearAttentionLibrary, LongRunsCall, long_runs
from warmfleet.workers.gpu.flash_calls import LongChunks, SharedPrefixes
from warmfleet.workers.gpu.graphs import StepForm
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.linear import ProductKernel
from warmfleet.workers.gpu.mamba import Mamba2Kind, ShortConvKind
from warmfleet.workers.gpu.mixers import KindContext, KindStep, MixerKind
from warmfleet.workers.gpu.products import TORCH_WAYS, GpuProducts, Way
from warmfleet.workers.gpu.rotary import LayerPool
from warmfleet.workers.gpu.sampler import GpuSampler
from warmfleet.workers.gpu.sparse import SparseKernels
from warmfleet.workers.gpu.states import TILES
from warmfleet.workers.gpu.streams import ConnectionKernels
from warmfleet.workers.runner.plan import LogitRules, SamplingPlan, StepPlan
from warmfleet.workers.torch.lora_slots import AdapterSite
from warmfleet.workers.torch.lora_step import ReplacingStep
from warmfleet.workers.torch.mamba import Mamba2Layer, ShortConvLayer
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.ops import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
    gates_and_ups,
)
from warmfleet.workers.torch.reference import (
    DeviceState,
    PlainKernels,
    PlainStep,
    keys_and_values,
    kv_scales_of,
    mean_over_ranks,
)
from warmfleet.workers.torch.sparse import SparseLayer
from warmfleet.workers.torch.streams import ConnectionLayer

# The kernels of each further kind of mixer, by the class of its layers.
_MIXER_KINDS: dict[type, Callable[[KindContext], MixerKind]] = {
    ConnectionLayer: ConnectionKernels,
    SparseLayer: SparseKernels,
    Mamba2Layer: Mamba2Kind,
    ShortConvLayer: ShortConvKind,
}


@dataclass(frozen=True, slots=True)
class StepBounds:
    block_size: int
    max_tokens: int
    max_num_seqs: int
    max_len: int

    @property
    def max_blocks(self) -> int:
        """Of one sequence."""
        return -(-self.max_len // self.block_size)

    def max_blocks_read(self, window: int) -> int:
        """Returns the most blocks that a step's sequences read in a layer with this window."""
        most = self.max_num_seqs * self.max_blocks
        if not window:
            return most
        in_windows = self.max_num_seqs * (window // self.block_size + 3)
        return min(most, in_windows + self.max_tokens // self.block_size)


@dataclass(frozen=True, slots=True)
class Tuning:
    """What start-up has found to be right, and faster, on this GPU and model."""

    refused_ways: frozenset[Way] = frozenset()
    fused_sampler: bool = True
    thin_products: bool = False  # a few rows are multiplied by our kernel, and not by torch's
    early_launches: bool = False
    has_one_tile: bool = False  # for exact products, where tiles of other sizes round otherwise
    flash_chunks: LongChunks | None = None
    flash_prefixes: SharedPrefixes | None = None
    min_prefix_pairs: int = flash_calls.MIN_PREFIX_PAIRS  # Checks lower it, for small steps.
    fla: LinearAttentionLibrary | None = None

    def library_names(self) -> list[str]:
        return [each.name for each in (self.flash_chunks, self.flash_prefixes, self.fla) if each]

    def without_libraries(self) -> "Tuning":
        return replace(self, flash_chunks=None, flash_prefixes=None, fla=None)


class AttentionKind:
    """For the layers of one shape, which work from the same tasks."""

    def __init__(
        self,
        shape: AttentionShape,
        model: TorchModel,
        gpu: Gpu,
        bounds: StepBounds,
        num_columns: int,
    ) -> None:
        self.shape, self.attention = shape, PagedAttention(shape, model.dtype, gpu)
        self.inputs = inputs.InputBuilder(
            self.attention.tiling,
            bounds.block_size,
            bounds.max_tokens,
            bounds.max_blocks_read(shape.window),
            shape,
            num_columns if shape.window else 1,
        )
        # A graph has these addresses built in.
        rows, self.words = self.inputs.max_output_rows, _new_words(self.inputs.max_words, gpu)
        self.attended = model.embedding.new_zeros((rows, shape.num_heads, shape.value_size))
        self.log_sums = self.words.new_zeros((rows, shape.num_heads), dtype=torch.float32)

    def attend(
        self,
        launch: Launcher,
        counts: tuple[int, ...],
        queries: Tensor,
        pool: LayerPool,
        sinks: Tensor | None,
    ) -> None:
        """Launches the attention of the tasks in `words`, into `attended`."""
        tensors = queries, pool, self.attended, self.log_sums
        self.attention(launch, self.words, counts, *tensors, sinks)


class ExactAttentionKind:
    """Does what `AttentionKind` does, with `--exact`."""

    def __init__(
        self,
        shape: AttentionShape,
        model: TorchModel,
        gpu: Gpu,
        bounds: StepBounds,
        num_columns: int,
    ) -> None:
        self.shape = shape
        self.attention = ExactAttention(shape, model.dtype, gpu)
        self.inputs = ExactInputBuilder(
            self.attention.tiling,
            bounds.block_size,
            bounds.max_tokens,
            bounds.max_blocks_read(shape.window),
            shape,
            num_columns if shape.window else 1,
        )
        self.words = _new_words(self.inputs.max_words, gpu)
        sizes = bounds.max_tokens, shape.num_heads, shape.value_size
        self.attended = model.embedding.new_zeros(sizes)
        self._partials = self.attention.new_partials(self.inputs.max_partials)

    def attend(
        self,
        launch: Launcher,
        counts: tuple[int, ...],
        queries: Tensor,
        pool: LayerPool,
        sinks: Tensor | None,
    ) -> None:
        """Launches the attention of the tasks in `words`, into `attended`."""
        tensors = queries, pool, self.attended, self._partials
        self.attention(launch, self.words, counts, *tensors, sinks)


def _new_words(count: int, gpu: Gpu) -> Tensor:
    return torch.zeros(count + 4, dtype=torch.int32, device=gpu.where)  # An upload is padded.


class GpuKernels(PlainKernels):
    """Runs a model's steps on a GPU. With `is_exact`, no token's bits depend on its step."""

    def __init__(
        self, model: TorchModel, gpu: Gpu, bounds: StepBounds, is_exact: bool = False
    ) -> None:
        super().__init__(model, gpu)
        self.is_exact = is_exact
        self.gpu, self.bounds, self.tuning = gpu, bounds, Tuning()
        config, num_columns = model.config, model.layout(bounds.block_size).groups.tail_width
        shapes = {at: replace(shape, kv_layer=None) for at, shape in config.attentions.items()}
        kind_type = ExactAttentionKind if is_exact else AttentionKind
        kinds = {
            s: kind_type(s, model, gpu, bounds, num_columns) for s in dict.fromkeys(shapes.values())
        }
        self.kinds = list(kinds.values())
        self.kind_of = {layer: kinds[shape] for layer, shape in shapes.items()}
        ordinary = (kind for kind in self.kinds if isinstance(kind, AttentionKind))
        self.flash_kind = next((kind for kind in ordinary if not kind.shape.window), None)
        if self.kinds:
            self.words = self.kinds[0].words  # Each kind's have the step's tokens.
        else:
            self.words = _new_words(len(inputs.padding(bounds.max_tokens)), gpu)
        context = KindContext(
            model=model,
            gpu=gpu,
            block_size=bounds.block_size,
            max_tokens=bounds.max_tokens,
            max_num_seqs=bounds.max_num_seqs,
            max_len=bounds.max_len,
            is_exact=is_exact,
        )
        classes = dict.fromkeys(type(layer) for layer in model.mixer_layers)
        self.mixer_kinds = {each: _MIXER_KINDS[each](context) for each in classes}
        self.delta_net: DeltaRule | None = None
        if shape := next(iter(config.delta_nets.values()), None):
            self.delta_net = DeltaRule(
                shape, num_columns, gpu, bounds.max_tokens, bounds.max_num_seqs, is_exact
            )
            self.run_words = _new_words(self.delta_net.max_words, gpu)
        if room := model.adapter_room:
            count = lora.max_words(bounds.max_tokens, room.num_slots)
            self.adapter_words = _new_words(count, gpu)
        self.hidden = model.embedding.new_zeros((bounds.max_tokens, config.hidden_size))
        self._product_kernel = ProductKernel(gpu)
        self._sampler = GpuSampler(config.vocab_size, gpu)
        self._graphs: dict[StepForm, torch.cuda.CUDAGraph] = {}
        self._graph_sizes: list[int] = []

    @property
    def launcher(self) -> Launcher:
        return Launcher(self.tuning.early_launches, self.is_exact)

    @property
    def products(self) -> GpuProducts:
        return GpuProducts(
            self.gpu,
            self._product_kernel,
            self.launcher,
            self.model.dtype,
            self.tuning.refused_ways,
            self.tuning.thin_products,
            self.tuning.has_one_tile,
        )

    def torch_ways(self) -> list[Way]:
        """Returns those of torch's special kernels that the model's largest steps would use."""
        products, num_tokens = replace(self.products, thin_is_ours=False), self.bounds.max_tokens
        used = {products.way(each, num_tokens) for each in self.model.projections}
        used |= {products.experts_way(each, num_tokens) for each in self.model.experts_layers}
        return [way for way in TORCH_WAYS if way in used]

    def names(self) -> list[str]:
        """Says what it runs on, for people."""
        names = ["Triton", *(way.value for way in self.torch_ways())]
        if self.is_exact:
            names.append("exact, in one tile" if self.tuning.has_one_tile else "exact")
        if self.tuning.thin_products:
            names.append("thin products")
        if self.tuning.early_launches:
            names.append("early launches")
        return names + self.tuning.library_names()

    def forward(self, plan: StepPlan, wanted: Ints, state: DeviceState) -> Tensor:
        num_tokens = len(plan.token_ids)
        rows = None if len(wanted) == num_tokens else self.gpu.upload(wanted)[0]
        if groups := self.replaced_rows(plan):
            # A graph would have the addresses of these adapters' tensors built in.
            replacing = ReplacingStep(self.begin(plan, state), self.model, groups)
            return self.model.forward(replacing, rows, plan.images)
        index = bisect.bisect_left(self._graph_sizes, num_tokens)
        if index == len(self._graph_sizes) or plan.images is not None:
            return self.model.forward(self.begin(plan, state), rows, plan.images)
        step = self._upload_step(plan, state, self._graph_sizes[index], long_runs=[])
        self._graphs[step.form].replay()
        return self.hidden[:num_tokens] if rows is None else self.hidden.index_select(0, rows)

    def begin(self, plan: StepPlan, state: DeviceState) -> "GpuStep":
        """Uploads a step that runs without a graph."""
        fla = self.tuning.fla
        runs = long_runs(plan) if fla else []
        step = self._upload_step(plan, state, len(plan.token_ids), runs)
        step.plan = plan
        if fla and runs:
            step.fla = fla.prepare(plan, runs, self.gpu)
        return step

    def forms(self, sizes: Sequence[int]) -> list[StepForm]:
        """Returns the graphs that steps of these sizes need, the largest first.

        Adapters and flash-attn's prefixes have graphs of their own, so that steps without them
        launch nothing for them.
        """
        forms = [StepForm(size) for size in sizes]
        if self.tuning.flash_prefixes:
            some = [form for form in forms if form.size in flash_calls.PREFIX_STEP_SIZES]
            forms += [form._replace(has_flash_prefixes=True) for form in some]
        if self.model.adapters:
            forms += [form._replace(has_adapters=True) for form in forms]
        return sorted(forms, reverse=True)

    def capture(self, sizes: Sequence[int], state: DeviceState) -> None:
        """Records the graphs for these numbers of tokens, with the tuning as it is now."""
        self.drop_graphs()
        forms = self.forms(sizes)
        with self.gpu.stepping():
            self._upload_padding(max(sizes))
            steps = [self._graph_step(form, state) for form in forms]
            graphs = self.gpu.capture(
                [functools.partial(self.model.forward, step) for step in steps]
            )
        self._graphs = dict(zip(forms, graphs, strict=True))
        self._graph_sizes = sorted(sizes)

    def graph_bytes(self, size: int, state: DeviceState) -> int:
        """Measures the temporaries of the graphs up to this size, which all of them share."""
        with self.gpu.stepping():
            self._upload_padding(size)
            step = self._graph_step(self.forms([size])[0], state)
            return self.gpu.peak_bytes(lambda: self.model.forward(step))

    def drop_graphs(self) -> None:
        self._graph_sizes = []
        while self._graphs:
            self._graphs.popitem()[1].reset()

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return self.products.project(projection, x, onto)

    def sample(self, logits: Tensor, plan: SamplingPlan, rules: LogitRules, out: Tensor) -> None:
        sample = self._sampler.sample if self.tuning.fused_sampler else super().sample
        # Any row's rules make all logits float32, whose kernel may add them up in another order.
        sample(logits.float() if self.is_exact else logits, plan, rules, out)

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
        score = self._sampler.score if self.tuning.fused_sampler else super().score
        return score(logits, token_ids, num_top)

    def _upload_step(
        self, plan: StepPlan, state: DeviceState, size: int, long_runs: list[int]
    ) -> "GpuStep":
        """Uploads all that the kernels read about a step, which is padded to `size` tokens."""
        step = GpuStep(self, state, StepForm(size))
        if (slots := plan.token_adapters()) is not None:
            self.gpu.upload(lora.list_tiles(slots), into=self.adapter_words.view(torch.uint8))
            step.form = step.form._replace(has_adapters=True)
        for kind in self.kinds:
            if kind is self.flash_kind:
                words = self._words_beside_flash(self.flash_kind, plan, step)
            else:
                words = kind.inputs.build(plan, size)
            step.counts[kind] = self._upload(words, kind.words)
        if not self.kinds:
            self._upload(inputs.only_tokens(plan, size), self.words)
        for mixer_kind in self.mixer_kinds.values():
            mixer_kind.upload(plan, size)
        if net := self.delta_net:
            step.counts[net] = self._upload(net.build(plan, long_runs), self.run_words)
        return step

    def _words_beside_flash(self, kind: AttentionKind, plan: StepPlan, step: "GpuStep") -> Ints:
        """Gives flash-attn any tasks that it takes, and returns the words of the others."""
        tuning = self.tuning
        size = step.form.size
        chunks = range(0)
        if tuning.flash_chunks and plan.last_seen is not None:  # Its only mask is the causal one.
            tuning.flash_chunks.clear()
        elif tuning.flash_chunks and LongChunks.most_in(size):
            chunks = tuning.flash_chunks.take(plan)
            step.num_flash_chunks = len(chunks)
        words = kind.inputs.build(plan, size, chunks)
        if tuning.flash_prefixes and size in flash_calls.PREFIX_STEP_SIZES:
            is_taken = tuning.flash_prefixes.take(words, tuning.min_prefix_pairs)
            step.form = step.form._replace(has_flash_prefixes=is_taken)
        return words

    def _upload_padding(self, size: int) -> None:
        """Uploads a step that reads and writes no block. A capture runs each step once."""
        for kind in self.kinds:
            self._upload(inputs.padding(size, kind.inputs.num_columns), kind.words)
        if not self.kinds:
            self._upload(inputs.padding(size), self.words)
        for mixer_kind in self.mixer_kinds.values():
            mixer_kind.upload_padding(size)
        if self.delta_net:
            self._upload(np.zeros(inputs.HEADER_WORDS, np.int32), self.run_words)
        if self.model.adapters:
            self.adapter_words.zero_()
        for call in (self.tuning.flash_chunks, self.tuning.flash_prefixes):
            if call:
                call.clear()

    def _graph_step(self, form: StepForm, state: DeviceState) -> "GpuStep":
        """Returns a step whose launches serve any plan of this form."""
        step = GpuStep(self, state, form)
        for kind in self.kinds:
            step.counts[kind] = kind.attention.counts_for_graph(form.size, self.bounds.max_num_seqs)
        if self.delta_net:
            step.counts[self.delta_net] = self.delta_net.counts_for_graph(form.size)
        if self.tuning.flash_chunks:
            step.num_flash_chunks = LongChunks.most_in(form.size)
        return step

    def _upload(self, words: Ints, into: Tensor) -> tuple[int, ...]:
        self.gpu.upload(words, into=into.view(torch.uint8))
        return inputs.counts_of(words)


class GpuStep:
    """Launches one step's kernels. They read all else about its tokens from their words."""

    def __init__(self, kernels: GpuKernels, state: DeviceState, form: StepForm) -> None:
        self.form = form
        self.plan: StepPlan | None = None  # A graph has none.
        # For each of the three lists in some words, how many entries to launch programs for.
        self.counts: dict[AttentionKind | ExactAttentionKind | DeltaRule, tuple[int, ...]] = {}
        self.num_flash_chunks = 0
        self.fla: LongRunsCall | None = None
        self._kernels, self._state, self._tuning = kernels, state, kernels.tuning
        self._launch, self._products = kernels.launcher, kernels.products
        self._eps = kernels.model.config.norm_eps

    @property
    def has_adapters(self) -> bool:
        return self.form.has_adapters

    def inputs(self) -> tuple[Tensor, Tensor]:
        assert self.plan is not None
        return PlainStep(self._kernels, self.plan, self._state).inputs()

    def embed(self) -> Tensor:
        return self.look_up(self._kernels.model.embedding, self._kernels.hidden[: self.form.size])

    def look_up(self, table: Tensor, out: Tensor | None = None) -> Tensor:
        words, first_id = self._kernels.words, self._kernels.model.first_token_id
        out = table.new_empty((self.form.size, table.shape[1])) if out is None else out
        return rowwise.embed(self._launch, words, self._state.sampled, table, first_id, out)

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return self._products.project(projection, x, onto)

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        return self._products.mlp(inward, outward, x, onto)

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        return self._products.mix(self._kernels.words, layer, x, scores, shared, onto)

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor:
        return rowwise.normalize(self._launch, x, weight, eps, onto)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(self._launch, activation, *gates_and_ups(activation, x))

    def adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        lora.adapt(self._launch, self._kernels.adapter_words, site, x, out)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        launch, kind = self._launch, self._kernels.kind_of[layer.index]
        stored = self._state.kv[layer.index]
        pool = LayerPool(
            *keys_and_values(stored, layer.shape),
            column=self._state.layout.places[layer.index].column or 0,
            scales=kv_scales_of(layer, stored),
        )
        queries = self._store_and_query(layer, qkv, kind.words, pool)
        if kind is self._kernels.flash_kind:
            tensors = queries, pool.keys, pool.values, kind.attended
            chunks, prefixes = self._tuning.flash_chunks, self._tuning.flash_prefixes
            if chunks and self.num_flash_chunks:
                chunks.attend(self.num_flash_chunks, *tensors, layer.shape.scale)
            if prefixes and self.form.has_flash_prefixes:
                prefixes.attend(*tensors, self._kernels.flash_kind.log_sums, layer.shape.scale)
        kind.attend(launch, self.counts[kind], queries, pool, layer.sinks)
        attended = kind.attended[: self.form.size]
        out = (latent.unfold(launch, layer, attended) if layer.latent else attended).flatten(1)
        return rowwise.gate(launch, None, qkv[:, -out.shape[1] :], out) if layer.is_gated else out

    def _store_and_query(
        self, layer: AttentionLayer, qkv: Tensor, words: Tensor, pool: LayerPool
    ) -> Tensor:
        """Writes a layer's keys and values to the pool, and returns its queries."""
        launch = self._launch
        if layer.latent:
            return latent.fold_and_store(launch, words, layer, qkv, pool)
        squares = None
        if layer.wide_norms is not None:
            squares = mean_over_ranks(self._kernels.model, rotary.mean_squares(launch, layer, qkv))
        return rotary.rotate_and_store(launch, words, layer, qkv, self._eps, pool, squares)

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        net, launch, rows = self._kernels.delta_net, self._launch, self._state.state_rows
        assert net is not None
        words, counts = self._kernels.run_words, self.counts[net]
        qkv = net.convolve(launch, words, counts[TILES], layer, qkvz, rows)
        out = net.recur(launch, words, counts, layer, qkv, ba, rows)
        if self.fla is not None:
            self.fla(layer, qkv, ba, rows, out)
        return rowwise.normalize(launch, out, layer.norm, self._eps, gates=qkvz[:, qkv.shape[1] :])

    def run_mixer(self, layer: object, *inputs: Tensor) -> Tensor:
        return self._kernels.mixer_kinds[type(layer)].run(self.kind_step, layer, *inputs)

    @property
    def kind_step(self) -> KindStep:
        return KindStep(self._launch, self._products, self._state, self._kernels.words)

    def launch_every_kernel(self) -> None:
        """And so compile each, whether or not it has a task."""
        self.counts = {key: tuple(max(1, n) for n in each) for key, each in self.counts.items()}
