"""Runs the operations of sparse attention on a GPU, and compares each with plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.models.config import PoolTable
from warmfleet.models.mixers.sparse import Attend, Compress, FormHeads, Select
from warmfleet.workers.gpu import latent, sparse_attention, sparse_rows
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.mixers import KindContext, KindStep
from warmfleet.workers.runner import row_tables
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.mixers import MixerStep
from warmfleet.workers.torch.sparse import (
    SELECTION,
    Arrays,
    AttendedTables,
    PlacedTable,
    PlainSparseStep,
    SparseLayer,
    SparseStep,
    result_name,
)

_MAX_SCORES = 1 << 27  # of the indexer at a time. A step that has more takes its tokens in turns.
_SCORING_PROGRAMS = 4  # for each processor


class SparseKernels:
    """The `MixerKind` of sparse attention."""

    def __init__(self, context: KindContext) -> None:
        self._gpu = context.gpu
        self._config = context.model.config
        self._layout = context.model.layout(context.block_size)
        where = context.gpu.where
        num_words = row_tables.max_words(
            self._layout, context.max_tokens, context.max_num_seqs, context.max_len
        )
        # A graph has these addresses built in. An upload is padded.
        self._words = torch.zeros(num_words + 4, dtype=torch.int32, device=where)
        layers = (each for each in context.model.mixer_layers if isinstance(each, SparseLayer))
        operations = (each.op for layer in layers for each in layer.operations)
        rates = [op.keys.rate for op in operations if isinstance(op, Select)]
        max_rows = -(-context.max_len // min(rates)) if rates else 1
        num_tokens = min(context.max_tokens, max(1, _MAX_SCORES // max_rows))
        self._scores = torch.zeros((num_tokens, max_rows), dtype=torch.float32, device=where)
        self._selection: dict[str, Tensor] = {}  # from one layer to the next, if there is one

    def upload(self, plan: StepPlan, size: int) -> None:
        self._upload(row_tables.list_tables(plan, self._config, self._layout, size))

    def upload_padding(self, size: int) -> None:
        self._upload(row_tables.padding(size))

    def run(self, step: KindStep, layer: SparseLayer, *inputs: Tensor) -> Tensor:
        ours = self._begin(step)
        ours.values.update(self._selection)
        result = ours.run(layer, *inputs)
        if SELECTION in ours.values:
            self._selection[SELECTION] = ours.values[SELECTION]
        return result

    def compare(
        self,
        step: KindStep,
        plain_step: MixerStep,
        record: Callable[[str, Tensor, Tensor], object],
        layer: Any,
        *inputs: Tensor,
    ) -> Tensor:
        """Runs a layer in plain torch, and each operation's kernel on the same inputs.

        `record` gets a name, our result and the plain one. Whole layers cannot be compared: where
        two rows score almost alike, rounding may choose either.
        """
        ours = self._begin(step)
        plain = PlainSparseStep.of(plain_step)
        plain.values.update(zip(layer.inputs, inputs, strict=True))
        for loaded in layer.operations:
            op = loaded.op
            ours.values = dict(plain.values)
            results = []
            # The kernel goes first, so that it cannot pass by what plain torch has stored.
            for each in (ours, plain):
                each.apply(layer.index, loaded)
                if isinstance(op, FormHeads) and isinstance(op.target, PoolTable):
                    results.append(plain.own_rows(plain.place(layer.index, op.target)))
                else:
                    results.append(each.values[result_name(op)])
            found, expected = _overlap(*results) if isinstance(op, Select) else results
            if len(expected):
                record(f"{type(op).__name__} in layer {layer.index}", found, expected)
        return plain.values[layer.result]

    def _begin(self, step: KindStep) -> "GpuSparseStep":
        num_programs = _SCORING_PROGRAMS * self._gpu.num_processors
        return GpuSparseStep(step, self._words, self._scores, num_programs)

    def _upload(self, words: Ints) -> None:
        self._gpu.upload(words, into=self._words.view(torch.uint8))


def _overlap(found: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the share of each token's expected rows that were found, and what it should be."""
    places = torch.searchsorted(found, expected).clamp(max=found.shape[1] - 1)
    share = (found.gather(1, places) == expected).float().mean(1, keepdim=True)
    return share, torch.ones_like(share)


class GpuSparseStep(SparseStep):
    """Launches the operations' kernels."""

    def __init__(self, step: KindStep, words: Tensor, scores: Tensor, num_programs: int) -> None:
        super().__init__(words, step.state.pool, step.state.layout)
        self._launch: Launcher = step.launch
        self._scores = scores
        self._num_programs = num_programs

    def form_heads(self, op: FormHeads, arrays: Arrays) -> Tensor:
        x = self.values[op.source]
        out = x.new_empty((len(x), op.count * op.size))
        sparse_rows.form_heads(self._launch, self.words, op, arrays, x, out)
        return out

    def store_heads(self, op: FormHeads, arrays: Arrays, table: PlacedTable) -> None:
        sparse_rows.form_heads(self._launch, self.words, op, arrays, self.values[op.source], table)

    def compress(self, op: Compress, bias: Tensor, source: PlacedTable) -> Tensor:
        size = len(self.values[op.source.name])
        return sparse_rows.compress(self._launch, self.words, op, bias, source, size)

    def select(self, op: Select, keys: PlacedTable) -> Tensor:
        operands = self.values[op.queries], self.values[op.weights].contiguous(), keys
        room = self._scores, self._num_programs
        return sparse_attention.select(self._launch, self.words, op, *operands, *room)

    def attend(self, op: Attend, sinks: Tensor | None, tables: AttendedTables) -> Tensor:
        queries = self.values[op.queries].contiguous()
        extra = self.values[op.extra_queries] if op.extra else None
        chosen = self.values[SELECTION] if op.num_selected else None
        operands = queries, extra, chosen, sinks, tables
        return sparse_attention.attend(self._launch, self.words, op, *operands)

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        out = x.new_empty((len(x), *matrices.shape[:2]))
        latent.multiply_heads(self._launch, x, matrices, out)
        return out.flatten(1)
