"""Runs a prediction head in the CPU's kernels. `runner/head.py` explains what it stores."""

from collections.abc import Sequence

import numpy as np

from warmfleet.core.arrays import Floats, Ints, Tokens
from warmfleet.models.builder import Normed
from warmfleet.models.heads.base import HeadBuilder
from warmfleet.models.heads.weights import HeadWeights
from warmfleet.models.lora_replacements import ABSENT_TOKEN_LOGIT
from warmfleet.models.matrix import Matrix
from warmfleet.models.shard import Peers
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.linear import linear
from warmfleet.workers.cpu.machine import activations
from warmfleet.workers.cpu.mixer import PoolMemory
from warmfleet.workers.cpu.model import CpuModel, rms_normed
from warmfleet.workers.cpu.packing import PackedMatrix
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.sizing import LOGIT_ROWS
from warmfleet.workers.cpu.streams import start_streams
from warmfleet.workers.runner.head import HeadInputs, RowFunction, StateStore
from warmfleet.workers.runner.plan import StepPlan

_NO_ROWS: Ints = np.zeros(0, np.int32)


class CpuHeadModel(CpuModel, HeadBuilder[Input]):
    """Builds a head's layer as any model, but fills its stream itself. Call `attach` next."""

    def __init__(
        self,
        weights: HeadWeights,
        dtype: str,
        pool: PoolMemory,
        max_num_rows: int,
        threads: Threads,
        peers: Peers | None,
    ) -> None:
        self._has_embedding = weights.has_embedding
        self._pair: Input | None = None
        super().__init__(weights, dtype, pool, max_num_rows, threads, peers)
        parts = weights.parts()
        self._inputs = HeadInputs(parts, self)
        self._passes_normed = parts.passes_normed
        self._token_ids = parts.token_ids
        self._is_first_rank = not weights.shard.rank
        self._own_logits: RowFunction | None = None
        if parts.logits is not None and self._is_first_rank:
            packed = self._products.pack(parts.logits)
            self._own_logits = self._product(packed, parts.logits.shape, LOGIT_ROWS)

    def attach(self, model: CpuModel) -> None:
        """Makes it draft for this model, whose embedding and logits it may share."""
        self._model = model
        if self._token_ids is None:
            shape = (len(self._vocab_rows), self._config.hidden_size)
            self._model_logits = self._product(model.head_matrix, shape, LOGIT_ROWS)

    def store(self, plan: StepPlan, taps: Sequence[Floats], states: StateStore) -> None:
        """Writes its keys and values for a step that the model has just run."""
        count = len(plan.token_ids)
        if taps:
            own = self._inputs.fuse([tap[:count] for tap in taps])
        elif self._config.num_streams:
            own = self._model.last_streams()
        else:
            own = self._model.compute_hidden_states(np.arange(count, dtype=np.int32))
        self._run(plan.for_head(), states.shift(plan, own), _NO_ROWS)

    def draft(self, plan: StepPlan, states: StateStore) -> None:
        """Runs a draft pass up to the logits."""
        rows = plan.sampling.rows
        previous = np.empty((len(rows), self._config.residual_size), np.float32)
        states.read_into(previous, plan)
        self._run(plan, previous, rows)
        self._outputs = self.compute_hidden_states(rows)
        if self._config.num_streams:
            states.remember(plan, self.last_streams())
        elif self._passes_normed:
            states.remember(plan, self._outputs)
        else:
            states.remember(plan, self._stream_rows(rows)[:, : self._config.hidden_size])

    def compute_logits(self, rows: Ints) -> Floats | None:
        """Returns the logits of at most LOGIT_ROWS rows of a pass, or None on all ranks but 0."""
        if self._token_ids is None:
            own_part: Floats = np.ascontiguousarray(self._model_logits(self._outputs[rows]))
            return self._peers.gather_columns(own_part) if self._peers else own_part
        if self._own_logits is None:
            return None
        logits = np.full((len(rows), self._config.vocab_size), ABSENT_TOKEN_LOGIT, np.float32)
        logits[:, self._token_ids] = self._own_logits(self._outputs[rows])
        return logits

    def _run(self, plan: StepPlan, previous: Floats, wanted: Ints) -> None:
        inputs = self._inputs.enter(self._embeddings(plan.token_ids), previous)
        count, width = inputs.x.shape
        self._stream.floats[:count, :width] = inputs.x
        if self._pair is not None:
            self._pair.floats[:count, : 2 * width] = inputs.pair
        if inputs.streams is not None:
            start_streams(self._computed["streams"], inputs.streams)
        self.forward(plan, wanted)

    def _embeddings(self, token_ids: Tokens) -> Floats:
        return (self if self._has_embedding else self._model).embeddings_of(token_ids)

    # As a `HeadBuilder`

    def embed(self, table: Matrix, scale: float = 1.0) -> Input:
        return super().embed(table) if self._has_embedding else self._stream

    def _embed_tokens(self, token_ids: Tokens) -> None:
        """Does nothing, since `_run` has filled the stream."""

    def _first_branch(self, x: Input) -> Floats:
        """Returns the token's projection. `_run` has started the streams as the state's."""
        return x.floats

    def pair(self) -> Input:
        self._pair = self._products.buffer("pair", 2 * self._config.hidden_size)
        return self._pair

    def logits(self, x: Normed[Input], head: Matrix | None, soft_cap: float = 0.0) -> None:
        self._run_layers = self._threads.program(self._products.take_stages())
        self._final_norm = np.asarray(x.weight)

    # As `RowOperations`

    def load_norm(self, weight: Floats) -> RowFunction:
        gains = np.array(weight)
        eps = self._config.norm_eps
        return lambda x: rms_normed(x, gains, eps)

    def load_product(self, matrix: Matrix) -> RowFunction:
        max_rows = self._max_num_rows * max(1, self._config.num_streams)
        return self._product(self._products.pack(matrix), matrix.shape, max_rows)

    def join(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts, axis=1)

    def _product(self, matrix: PackedMatrix, shape: tuple[int, int], max_rows: int) -> RowFunction:
        """Returns a product that has a program and buffers of its own."""
        height, width = shape
        count = np.zeros(1, np.int64)
        source = Input(activations(max_rows, width), self._rounds)
        out = activations(max_rows, height)
        calls = [*source.round_for(matrix, count), linear(count, source.to(matrix), matrix, out)]
        run = self._threads.program(calls)

        def multiply(x: Floats) -> Floats:
            count[0] = len(x)
            source.floats[: len(x), :width] = x
            run()
            return out[: len(x), :height]

        return multiply
