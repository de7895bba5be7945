"""Builds a model as lists of kernel calls over buffers that are made once."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Tokens
from warmfleet.models.builder import (
    AttentionSpec,
    Builder,
    DeltaNetSpec,
    MixerSpec,
    Normed,
    Product,
    Term,
)
from warmfleet.models.config import AttentionShape, Mixer
from warmfleet.models.lora_replacements import ABSENT_TOKEN_LOGIT, Replaceable
from warmfleet.models.matrix import Matrix
from warmfleet.models.mixers.recurrent import Mamba2Spec, ShortConvSpec
from warmfleet.models.mixers.sparse import SparseSpec
from warmfleet.models.shard import Peers
from warmfleet.models.streams import Connection
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu.attention import Attention
from warmfleet.workers.cpu.bfloat16 import Input, has_fast_products
from warmfleet.workers.cpu.delta_net import DeltaStates
from warmfleet.workers.cpu.linear import Finish, linear
from warmfleet.workers.cpu.lora_slots import CpuAdapters
from warmfleet.workers.cpu.machine import activations
from warmfleet.workers.cpu.mamba import MambaStates
from warmfleet.workers.cpu.mixer import CpuMixer, MixerContext, PoolMemory
from warmfleet.workers.cpu.packing import PackedMatrix
from warmfleet.workers.cpu.products import Products
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.replacements import CpuHead
from warmfleet.workers.cpu.rowwise import Elementwise, elementwise
from warmfleet.workers.cpu.sizing import COMPUTE_TYPES, LOGIT_ROWS
from warmfleet.workers.cpu.sparse import SparseCalls
from warmfleet.workers.cpu.states import ShortConvolutions
from warmfleet.workers.cpu.streams import add_connection, streams_in
from warmfleet.workers.runner.plan import NO_ADAPTER, ImageRows, StepPlan

# For each class of `MixerSpec`, what makes the `CpuMixer` for one shape of it.
_MIXER_KINDS: dict[type, Callable[[Any, MixerContext], CpuMixer]] = {
    SparseSpec: SparseCalls,
    Mamba2Spec: MambaStates,
    ShortConvSpec: ShortConvolutions,
}


class _CpuMixer(Protocol):
    """Serves the layers whose mixers are of one kind, which share its view of each step."""

    def prepare(self, plan: StepPlan, wanted: Ints) -> None:
        """Takes from the plan what its kernels read, before the layers run."""


class _Table(NamedTuple):
    """Holds an embedding table, and the buffer that its rows are looked up into."""

    matrix: PackedMatrix
    scale: float
    out: Floats


class _SharedAttention(NamedTuple):
    """Holds what the attention layers of one shape share."""

    calls: Attention
    output: Input


class CpuModel(Builder[Input]):
    """Turns a family's calls into two programs: one for the layers, and one for the head.

    The `Builder` methods run once, at the start, and append kernel calls that are bound to fixed
    buffers. A step then only fills in its tokens and row counts, and runs the programs.
    """

    def __init__(
        self,
        weights: Weights,
        dtype: str,
        pool: PoolMemory,
        max_num_rows: int,
        threads: Threads,
        peers: Peers | None,
        adapters: CpuAdapters | None = None,
        taps: Mapping[int, Floats] | None = None,
    ) -> None:
        """`taps` get copies of the stream as it enters those layers, for an EAGLE-3 head."""
        config = weights.config
        self._config = config
        self._pool = pool
        self._max_num_rows = max_num_rows
        self._threads = threads
        self._peers = peers
        self._num_ranks = weights.shard.size
        self._kv_scales = weights.kv_scales()
        self._vocab_rows = weights.vocab_rows
        self._adapters = adapters
        self._taps = taps or {}
        self._item_bytes = np.dtype(COMPUTE_TYPES[dtype]).itemsize
        self._lora_slots: Ints | None = None  # of the step's tokens, if any has an adapter
        # A program goes when its adapter leaves the slot, and the head's memory with it.
        self._adapter_heads: WeakKeyDictionary[CpuHead, Callable[[], None]] = WeakKeyDictionary()
        self._rounds = dtype == "bfloat16" and has_fast_products()

        # What changes at each step. Past its cache write, the last layer has only the wanted rows.
        self._num_rows = np.zeros(1, np.int64)
        self._num_wanted = np.zeros(1, np.int64)
        self._num_logits = np.zeros(1, np.int64)
        self._wanted = np.zeros(max_num_rows, np.int32)
        self._images: ImageRows | None = None

        num_rows = max(max_num_rows, LOGIT_ROWS)
        new_products = functools.partial(
            Products,
            max_num_rows=num_rows,
            eps=config.norm_eps,
            dtype=COMPUTE_TYPES[dtype],
            rounds=self._rounds,
        )
        self._products = new_products(self._num_rows, adapters=adapters)
        if weights.expert_peers is not None:
            from warmfleet.workers.cpu.spread_experts import CpuSpreadExperts  # It imports torch.

            spread = CpuSpreadExperts(weights.expert_peers, threads, new_products)
            self._products.spread = spread.stage
        self._stream = self._products.buffer("stream", config.hidden_size)
        self._last_states = self._products.buffer("last states", config.hidden_size, LOGIT_ROWS)
        self._logits = activations(LOGIT_ROWS, len(self._vocab_rows))
        self._tables: list[_Table] = []  # the embedding first
        self._attentions: dict[AttentionShape, _SharedAttention] = {}
        self._delta_net: DeltaStates | None = None
        self._other_mixers: dict[Mixer, CpuMixer] = {}
        self._mixers: list[_CpuMixer] = []  # each of the three above
        self._computed: dict[str, Floats] = {}  # what `compute` has last written, by name
        self._num_totals = 0  # buffers that `total` has filled since the last `add`
        weights.build(self)

    def forward(self, plan: StepPlan, wanted: Ints) -> None:
        """Writes the step's keys and values, and keeps the last states of the rows `wanted`."""
        self._num_rows[0] = len(plan.token_ids)
        self._num_wanted[0] = len(wanted)
        self._wanted[: len(wanted)] = wanted
        if self._adapters:
            lora_slots = plan.token_adapters()
            self._lora_slots = lora_slots
            self._adapters.all_rows.set(lora_slots)
            self._adapters.wanted_rows.set(None if lora_slots is None else lora_slots[wanted])
        self._products.token_ids[: len(plan.token_ids)] = plan.token_ids
        self._embed_tokens(plan.token_ids)
        self._images = plan.images
        if plan.images is not None:
            embeddings = plan.images.embeddings[0]
            self._stream.floats[plan.images.rows, : self._config.hidden_size] = embeddings
        for mixer in self._mixers:
            mixer.prepare(plan, wanted)
        self._run_layers()
        self._images = None

    def compute_logits(self, rows: Ints) -> Floats | None:
        """Returns the logits of at most LOGIT_ROWS wanted rows, or None on all ranks but 0.

        The result may be padded, and is valid until the next call.
        """
        heads = self._adapters.replacements.heads if self._adapters else {}
        if not heads or self._lora_slots is None:
            return self._logits_of(rows, self._run_head)
        lora_slots = self._lora_slots[rows]
        lora_slots[~np.isin(lora_slots, list(heads))] = NO_ADAPTER

        # Each head runs on its own rows, and in the same order on all ranks.
        logits = None
        for lora_slot in np.unique(lora_slots).tolist():
            head = heads.get(lora_slot)
            is_own = lora_slots == lora_slot
            part = self._logits_of(rows[is_own], self._program_of(head) if head else self._run_head)
            if part is None:
                continue
            if logits is None:
                logits = np.empty((len(rows), part.shape[1]), np.float32)
            logits[is_own] = part
            if head and head.num_tokens is not None:
                logits[is_own, head.num_tokens : self._config.vocab_size] = ABSENT_TOKEN_LOGIT
        return logits

    def compute_hidden_states(self, rows: Ints) -> Floats:
        """Returns [rows, hidden] after the final norm, for some of the wanted rows."""
        states = self._stream_rows(rows)[:, : self._config.hidden_size]
        weights = np.tile(self._final_norm, (len(rows), 1))
        if self._adapters and self._lora_slots is not None:
            for lora_slot, head in self._adapters.replacements.heads.items():
                if head.norm is not None:
                    weights[self._lora_slots[rows] == lora_slot] = head.norm
        return rms_normed(states, weights, self._config.norm_eps)

    def last_streams(self) -> Floats:
        """Returns the residual streams after the last layer, [wanted rows, streams * hidden]."""
        config = self._config
        rows = self._computed["streams"][: self._num_wanted[0]]
        return streams_in(rows, config.num_streams, config.hidden_size).reshape(len(rows), -1)

    def embeddings_of(self, token_ids: Tokens) -> Floats:
        """Returns [tokens, hidden] from the model's own embedding."""
        out = np.zeros((len(token_ids), self._config.hidden_size), np.float32)
        self._look_up(self._tables[0], token_ids, out)
        return out

    def _stream_rows(self, rows: Ints) -> Floats:
        """Returns the last layer's output for wanted rows, which it has moved to the top."""
        places = np.searchsorted(self._wanted[: self._num_wanted[0]], rows)
        return self._stream.floats[places]

    def _program_of(self, head: CpuHead) -> Callable[[], None]:
        """Returns the program of an adapter's own head, which is built at its first use."""
        if head not in self._adapter_heads:
            norm = self._final_norm if head.norm is None else head.norm
            self._adapter_heads[head] = self._head_program(norm, head.matrix or self.head_matrix)
        return self._adapter_heads[head]

    def _logits_of(self, rows: Ints, run_head: Callable[[], None]) -> Floats | None:
        """Runs one head on these rows, and gathers the ranks' parts of the vocabulary."""
        self._num_logits[0] = len(rows)
        self._last_states.floats[: len(rows)] = self._stream_rows(rows)
        run_head()
        logits = self._logits[: len(rows)]
        if self._peers is None:
            return logits
        return self._peers.gather_columns(np.ascontiguousarray(logits[:, : len(self._vocab_rows)]))

    def _embed_tokens(self, token_ids: Tokens) -> None:
        """Looks the tokens up in every table, and in their adapter's embedding if it has one."""
        for table in self._tables:
            self._look_up(table, token_ids, table.out[: len(token_ids)])
        if self._adapters is None or self._lora_slots is None:
            return
        embedding = self._tables[0]
        for lora_slot, matrix in sorted(self._adapters.replacements.embeddings.items()):
            rows = np.flatnonzero(self._lora_slots == lora_slot)
            if len(rows):
                own = np.zeros((len(rows), embedding.out.shape[1]), np.float32)
                self._look_up(embedding._replace(matrix=matrix), token_ids[rows], own)
                embedding.out[rows] = own

    def _look_up(self, table: _Table, token_ids: Tokens, out: Floats) -> None:
        """Writes the table's scaled row for each token to `out`."""
        size = table.matrix.depth
        scale = np.float32(table.scale)
        if self._peers is None:
            np.multiply(table.matrix.rows(token_ids), scale, out=out[:, :size])
            return
        # Each rank has some rows of the table, and gives zeros for the other tokens.
        rows = token_ids - self._vocab_rows.start
        ours = (rows >= 0) & (rows < len(self._vocab_rows))
        out.fill(0)
        out[ours, :size] = table.matrix.rows(rows[ours]) * scale
        self._peers.all_reduce(out)

    def embed(self, table: Matrix, scale: float = 1.0) -> Input:
        """Starts the residual stream with a table's rows."""
        self._add_table(table, scale, self._stream)
        return self._stream

    def add_image_features(self, x: Input, level: int) -> Input:
        """Adds a stage that adds a further level of the step's images to their rows."""
        stream = x.floats[:, : self._config.hidden_size]

        def add_features() -> None:
            if self._images is not None:
                stream[self._images.rows] += self._images.embeddings[level]

        self._products.stages.append(add_features)
        self._products.forget_norm()
        return x

    def layer_inputs(
        self, table: Matrix, scale: float, context: Product[Input], norm: Floats, eps: float
    ) -> Input:
        """Adds the look-up and the product that make each layer's own embedding."""
        width = table.shape[1]
        count = self._num_rows
        inputs = self._products.buffer("layer inputs", width)
        self._add_table(table, scale, inputs)
        projected = self._products.into("context", context)

        def add_normed_context() -> None:
            runs = projected[: count[0], :width].reshape(count[0], -1, len(norm))
            runs = rms_normed(runs, norm, eps)
            inputs.floats[: count[0], :width] += runs.reshape(count[0], width)

        self._products.stages.append(add_normed_context)
        return inputs

    def attention(
        self, qkv: Product[Input], spec: AttentionSpec, kv: Product[Input] | None = None
    ) -> Input:
        """Adds the calls of an attention mixer."""
        products = self._products
        spec = replace(spec, kv_scales=self._kv_scales.get(spec.layer))
        attention, out = self._attention_of(spec.shape)
        place = self._pool.layout.places[spec.layer]
        is_last = spec.layer == self._config.last_mixer_layer
        self._tap(spec.layer)
        projected = products.into("projected", qkv)
        latents = None if kv is None else products.into("latents", kv)
        norms = [products.offer_norm(weight) for weight in spec.head_norms or ()]
        products.stages += attention.calls(
            spec, place, products.rows, projected, is_last, norms, kv=latents
        )
        if is_last:
            self._keep_wanted_rows(out)
        return out

    def recurrent(self, qkvz: Product[Input], ba: Product[Input], spec: DeltaNetSpec) -> Input:
        """Adds the calls of a recurrent mixer."""
        config = self._config
        products = self._products
        pool = self._pool
        if self._delta_net is None:
            floats = pool.blocks.view(np.float32)
            self._delta_net = DeltaStates(floats, pool.layout.rows_per_block, config.norm_eps)
            self._mixers.append(self._delta_net)
        self._tap(spec.layer)
        projected = products.into("projected", qkvz)
        rates = products.into("rates", ba)
        out = products.buffer("recalled", spec.shape.num_value_heads * spec.shape.value_size)
        first_row = config.first_state_row(spec.layer)
        norm = products.offer_norm(spec.norm)
        call = self._delta_net.call(spec, first_row, projected, rates, out.floats, norm)
        products.stages.append(call)
        if spec.layer == config.last_mixer_layer:
            self._keep_wanted_rows(out)
        return out

    def mixer(self, spec: MixerSpec, *inputs: Input | Product[Input]) -> Input:
        """Adds the products that a mixer takes, and then the calls of its kind."""
        products = self._products
        if spec.shape not in self._other_mixers:
            context = MixerContext(
                self._config,
                self._pool,
                products,
                self._threads,
                self._max_num_rows,
                self._rounds,
                self._peers,
            )
            self._other_mixers[spec.shape] = _MIXER_KINDS[type(spec)](spec.shape, context)
            self._mixers.append(self._other_mixers[spec.shape])
        self._tap(spec.layer)
        buffers = [
            products.computed(f"mixer input {index}", each) if isinstance(each, Product) else each
            for index, each in enumerate(inputs)
        ]
        out = self._other_mixers[spec.shape].add_layer(spec, *buffers)
        if spec.layer == self._config.last_mixer_layer:
            self._keep_wanted_rows(out)
        return out

    def compute(self, name: str, product: Product[Input]) -> Input:
        """Adds a product that is written to a buffer of this name."""
        out = self._products.computed(f"computed {name}", product)
        self._computed[name] = out.floats
        return out

    def add(self, x: Input, *terms: Term[Input], scale: float = 1.0) -> Input:
        """Adds the calls that add the terms to the stream."""
        products = self._products
        first = terms[0]
        # A lone product adds itself to the stream, unless it must be summed over the ranks first.
        if len(terms) == 1 and scale == 1 and self._peers is None and not isinstance(first, Normed):
            products.write(first, x.floats, Finish.ADD)
        else:
            self._add_to(x.floats, self.total(*terms).floats, scale)
        self._num_totals = 0
        products.forget_norm()
        return x

    def connect(self, x: Input, connection: Connection, *terms: Term[Input]) -> Input:
        """Adds the calls that sum the terms, and the one that mixes the streams."""
        branch = self.total(*terms).floats if terms else self._first_branch(x)
        eps = self._config.norm_eps
        self._computed["streams"] = add_connection(
            self._products, connection, x.floats, branch, eps
        )
        self._num_totals = 0
        self._products.forget_norm()
        return x

    def _first_branch(self, x: Input) -> Floats | None:
        """Returns what the first connection adds to the streams, or None if they start as `x`."""
        return None

    def total(self, *terms: Term[Input]) -> Input:
        """Adds the calls that sum the terms into a buffer of their own."""
        products = self._products
        size = self._config.hidden_size
        self._num_totals += 1
        total = products.buffer(f"total {self._num_totals}", size)
        parts = [term for term in terms if not isinstance(term, Normed)]
        for index, part in enumerate(parts):
            products.write(part, total.floats, Finish.ADD if index else Finish.SET)
        if parts and self._peers is not None:
            self._sum_over_ranks(self._peers, total.floats)
        norms = [term for term in terms if isinstance(term, Normed)]
        if not parts:
            products.norm(norms.pop(0), total.floats)
        for normed in norms:
            addend = products.buffer("term", size).floats
            products.norm(normed, addend)
            self._add_to(total.floats, addend)
        return total

    def logits(self, x: Normed[Input], head: Matrix | None, soft_cap: float = 0.0) -> None:
        """Ends the program of the layers, and builds that of the head."""
        self._run_layers = self._threads.program(self._products.take_stages())
        self.head_matrix = self._tables[0].matrix if head is None else self._products.pack(head)
        # A plain array has no origin. An adapter's final norm is part of its head's program.
        self._final_norm = np.asarray(x.weight)
        self._soft_cap = soft_cap
        self._run_head = self._head_program(self._final_norm, self.head_matrix)
        if self._adapters:
            rows = self._vocab_rows
            is_tied = head is None
            tables = Replaceable.of_family(self._config, rows, is_tied, self._item_bytes)
            self._adapters.replacements.offer_tables(tables, rows, x.weight)

    def _head_program(self, norm: Floats, matrix: PackedMatrix) -> Callable[[], None]:
        """Returns a program of its own, over the rows that `_logits_of` has gathered."""
        products = self._products
        out = self._logits
        soft_cap = self._soft_cap
        products.rows = self._num_logits
        normed = products.feed(Normed(self._last_states, norm), matrix)
        products.stages.append(linear(products.rows, normed, matrix, out))
        if soft_cap:
            width = len(self._vocab_rows)
            products.stages.append(
                elementwise(products.rows, Elementwise.CAP, out, width, out, soft_cap)
            )
        return self._threads.program(products.take_stages())

    def _attention_of(self, shape: AttentionShape) -> _SharedAttention:
        """Returns what the layers of this shape share, which the first of them makes."""
        shape = replace(shape, kv_layer=None)  # Whose keys a layer reads makes no difference here.
        if shape not in self._attentions:
            attention = Attention(
                shape,
                eps=self._config.norm_eps,
                pool=self._pool.blocks,
                block_size=self._pool.block_size,
                max_num_rows=self._max_num_rows,
                threads=self._threads,
                in_bfloat16=self._rounds,
                pack=self._products.pack,
                peers=self._peers,
                num_ranks=self._num_ranks,
            )
            output = Input(attention.output, self._rounds)
            self._attentions[shape] = _SharedAttention(attention, output)
            self._mixers.append(attention)
        return self._attentions[shape]

    def _tap(self, layer: int) -> None:
        """Adds a stage that copies the stream as it enters this layer, if it has a tap."""
        if layer not in self._taps:
            return
        out = self._taps[layer]
        count = self._num_rows
        stream = self._stream.floats[:, : self._config.hidden_size]

        def copy_stream() -> None:
            out[: count[0]] = stream[: count[0]]

        self._products.stages.append(copy_stream)

    def _add_table(self, table: Matrix, scale: float, out: Input) -> None:
        floats = table if table.scales is None else Matrix(table.float32())
        self._tables.append(_Table(self._products.pack(floats), scale, out.floats))

    def _add_to(self, x: Floats, other: Floats, scale: float = 1.0) -> None:
        products = self._products
        size = self._config.hidden_size
        products.stages.append(elementwise(products.rows, Elementwise.ADD, x, size, other, scale))

    def _sum_over_ranks(self, peers: Peers, part: Floats) -> None:
        """Adds a stage that sums the ranks' parts. It returns to Python, for the collective."""
        count = self._products.rows

        def sum_over_ranks() -> None:
            if count[0]:
                peers.all_reduce(part[: count[0]])

        self._products.stages.append(sum_over_ranks)

    def _keep_wanted_rows(self, mixed: Input) -> None:
        """Makes all later calls run on the wanted rows alone, which a stage moves to the top."""
        buffers: list[NDArray[Any]] = [mixed.floats, self._products.token_ids]
        buffers += [*(table.out for table in self._tables), *self._computed.values()]
        wanted = self._wanted
        count = self._num_wanted

        def move_wanted_rows_to_the_top() -> None:
            for buffer in buffers:
                buffer[: count[0]] = buffer[wanted[: count[0]]]

        self._products.stages.append(move_wanted_rows_to_the_top)
        self._products.rows = count
        if self._adapters:
            self._adapters.rows = self._adapters.wanted_rows
        self._products.forget_norm()


def rms_normed(x: Floats, weight: Floats, eps: float) -> Floats:
    """Returns the RMS norm of `x` along its last axis."""
    normed: Floats = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + np.float32(eps)) * weight
    return normed
