"""Loads the operations of sparse attention onto a torch device, and runs them in plain torch."""

import abc
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.models.config import PoolTable
from warmfleet.models.layout import BlockLayout
from warmfleet.models.mixers.sparse import (
    Attend,
    Compress,
    FormHeads,
    MultiplyHeads,
    Operation,
    Rotation,
    Select,
    SparseShape,
    SparseSpec,
)
from warmfleet.workers.runner import row_tables
from warmfleet.workers.torch.mixers import MixerStep, multiply_heads
from warmfleet.workers.torch.ops import MixerLoader

TILE_ELEMENTS = 1 << 26  # bounds the temporaries
SELECTION = "selection"  # names the result of a `Select`: int32 [tokens, count], ascending
_FP8_MAX = 448.0

Arrays = Mapping[str, Tensor]


class LoadedOperation(NamedTuple):
    """An operation, with its arrays on the device under the names of their fields."""

    op: Operation
    arrays: Arrays


@dataclass(frozen=True, slots=True)
class SparseLayer:
    """A `SparseSpec`, on the device."""

    index: int
    shape: SparseShape
    inputs: tuple[str, ...]
    operations: tuple[LoadedOperation, ...]
    result: str

    def run_plain(self, step: MixerStep, *inputs: Tensor) -> Tensor:
        """Runs its operations in plain torch."""
        return PlainSparseStep.of(step).run(self, *inputs)


def load_sparse(loader: MixerLoader, spec: SparseSpec) -> SparseLayer:
    """Puts a layer's arrays on the device."""
    operations = tuple(_load(loader, op) for op in spec.operations)
    return SparseLayer(spec.layer, spec.shape, spec.inputs, operations, spec.result)


def _load(loader: MixerLoader, op: Operation) -> LoadedOperation:
    arrays = {}
    match op:
        case FormHeads(norm=norm, rotation=rotation):
            if norm:
                arrays["gains"] = loader.load_floats(norm.gains)
            if norm and norm.bias is not None:
                arrays["bias"] = loader.load_floats(norm.bias)
            if rotation:
                arrays["rotation"] = loader.rotations_for(rotation.rope)
        case Compress():
            arrays["bias"] = loader.load_floats(op.bias)
        case Attend() if op.sinks is not None:
            arrays["sinks"] = loader.load_floats(op.sinks)
        case MultiplyHeads():
            arrays["matrices"] = loader.load_vector(np.stack([m.float32() for m in op.matrices]))
            op = replace(op, matrices=())  # They could keep the checkpoint's file mapped.
    return LoadedOperation(op, arrays)


class PlacedTable(NamedTuple):
    """One layer's `PoolTable` in the pool."""

    rows: Tensor  # [blocks, rows in a block, padded width]
    width: int
    rate: int
    block_size: int
    column: int | None  # as in `KvPlace`


class SparseStep(abc.ABC):
    """Runs the sparse layers of one step, whose tables are in `words` (see `row_tables`)."""

    def __init__(self, words: Tensor, pool: Tensor, layout: BlockLayout) -> None:
        self.words = words
        self.values: dict[str, Tensor] = {}  # by name; a selection outlives its layer
        self._pool = pool
        self._layout = layout

    def run(self, layer: SparseLayer, *inputs: Tensor) -> Tensor:
        """Runs one layer's mixer."""
        self.values.update(zip(layer.inputs, inputs, strict=True))
        for loaded in layer.operations:
            self.apply(layer.index, loaded)
        return self.values[layer.result]

    def apply(self, layer: int, loaded: LoadedOperation) -> None:
        """Runs one operation, whose result goes to the pool or to `values`."""
        op, arrays = loaded
        match op:
            case FormHeads(target=PoolTable() as table):
                self.store_heads(op, arrays, self.place(layer, table))
                return
            case FormHeads():
                result = self.form_heads(op, arrays)
            case Compress():
                result = self.compress(op, arrays["bias"], self.place(layer, op.source))
            case Select():
                result = self.select(op, self.place(layer, op.keys))
            case Attend():
                result = self.attend(op, arrays.get("sinks"), self._tables_of(layer, op))
            case MultiplyHeads():
                size = arrays["matrices"].shape[2]
                heads = self.values[op.source].unfold(1, size, op.stride)
                result = self.multiply_heads(heads, arrays["matrices"])
        self.values[result_name(op)] = result

    def place(self, layer: int, table: PoolTable) -> PlacedTable:
        """Returns a view of a layer's table."""
        place = self._layout.table_places[layer, table.name]
        pool = self._pool
        if table.is_precise and pool.itemsize == 1:
            pool = pool.view(torch.bfloat16)
        block_size = self._layout.block_size
        shape = (-(-block_size // table.rate), table.padded_width)
        first = place.offset // pool.itemsize
        rows = torch.unflatten(pool[:, first : first + shape[0] * shape[1]], 1, shape)
        return PlacedTable(rows, table.width, table.rate, block_size, place.column)

    def _tables_of(self, layer: int, op: Attend) -> "AttendedTables":
        tables = op.recent, op.distant, op.extra
        return AttendedTables(*(self.place(layer, each) if each else None for each in tables))

    @abc.abstractmethod
    def form_heads(self, op: FormHeads, arrays: Arrays) -> Tensor: ...

    @abc.abstractmethod
    def store_heads(self, op: FormHeads, arrays: Arrays, table: PlacedTable) -> None: ...

    @abc.abstractmethod
    def compress(self, op: Compress, bias: Tensor, source: PlacedTable) -> Tensor:
        """Returns float32, with zeros for the tokens that end no group."""

    @abc.abstractmethod
    def select(self, op: Select, keys: PlacedTable) -> Tensor:
        """Returns the chosen rows. A token that sees too few gets the first `count`."""

    @abc.abstractmethod
    def attend(self, op: Attend, sinks: Tensor | None, tables: "AttendedTables") -> Tensor: ...

    @abc.abstractmethod
    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Returns [tokens, heads * outputs], for an `x` of [tokens, heads, inputs]."""


class AttendedTables(NamedTuple):
    """The tables of an `Attend`."""

    recent: PlacedTable | None
    distant: PlacedTable | None
    extra: PlacedTable | None


def result_name(op: Operation) -> str:
    """Returns the name of the value that an operation makes."""
    return SELECTION if isinstance(op, Select) else str(op.target)


class PlainSparseStep(SparseStep):
    """The operations in plain torch, a few tokens of one sequence at a time."""

    def __init__(self, step: MixerStep) -> None:
        words = row_tables.list_tables(step.plan, step.config, step.layout)
        tokens = row_tables.tokens_of(words, len(step.positions)).astype(np.int64)
        on_device, self._tokens = step.device.upload(words.astype(np.int64), tokens)
        super().__init__(on_device, step.pool, step.layout)
        self._device = step.device
        self._query_starts = step.plan.query_starts.tolist()
        self._lengths = tokens[:, row_tables.POSITION] + 1  # of each token's context, on the host
        self._stores = tokens[:, row_tables.STORES] != 0
        self._positions = self._tokens[:, row_tables.POSITION]

    @classmethod
    def of(cls, step: MixerStep) -> "PlainSparseStep":
        """Returns the one that all of a step's layers share."""
        return step.once(cls, lambda: cls(step))

    def form_heads(self, op: FormHeads, arrays: Arrays) -> Tensor:
        return self._formed(op, arrays).flatten(1).to(self.values[op.source].dtype)

    def store_heads(self, op: FormHeads, arrays: Arrays, table: PlacedTable) -> None:
        tokens = self._tokens_that_store(table)
        heads = self._formed(op, arrays)[tokens]
        dtype = table.rows.dtype
        if dtype.itemsize == 1:
            heads = heads.clamp(-_FP8_MAX, _FP8_MAX)
        at = self._find(table, tokens, self._positions[tokens, None] // table.rate)
        _indexable(table)[at] = heads.to(dtype).view(_indexable(table).dtype)

    def compress(self, op: Compress, bias: Tensor, source: PlacedTable) -> Tensor:
        tokens = self._tokens_that_end(op.rate)
        num_groups = 2 if op.overlaps else 1
        back = torch.arange(1 - num_groups * op.rate, 1, device=bias.device)
        positions = self._positions[tokens, None] + back  # [groups that end, tokens in each]
        values, gates = self._read(source, tokens, positions.clamp(min=0)).chunk(2, -1)
        gates = gates + bias.repeat(num_groups, 1)
        gates.masked_fill_(positions[..., None] < 0, -torch.inf)
        if op.overlaps:
            values, gates = (
                torch.cat([each[:, : op.rate, : op.size], each[:, op.rate :, op.size :]], 1)
                for each in (values, gates)
            )
        out = bias.new_zeros((len(self._positions), op.size))
        out[tokens] = (values * gates.softmax(1)).sum(1)
        return out

    def select(self, op: Select, keys: PlacedTable) -> Tensor:
        queries = self.values[op.queries].unflatten(1, (op.num_heads, -1))
        weights = self.values[op.weights]
        chosen = torch.arange(op.count, dtype=torch.int32, device=queries.device)
        chosen = chosen.repeat(len(queries), 1)
        for sequence, context_len in self._sequences():
            num_rows = context_len // keys.rate
            if num_rows <= op.count:
                continue
            rows = torch.arange(num_rows, device=queries.device)
            found = self._read(keys, slice(sequence.stop - 1, sequence.stop), rows[None])[0]
            for tokens in _tiles(sequence, op.num_heads * num_rows):
                by_head = (queries[tokens].float() @ found.T).relu_()  # [tokens, heads, rows]
                scores = (weights[tokens, None].float() @ by_head)[:, 0]
                num_seen = (self._positions[tokens, None] + 1) // keys.rate
                scores.masked_fill_(rows >= num_seen, -torch.inf)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, : op.count]
                chosen[tokens] = best.sort(1).values.int()
        return chosen

    def attend(self, op: Attend, sinks: Tensor | None, tables: AttendedTables) -> Tensor:
        queries = self.values[op.queries].unflatten(1, (op.num_heads, op.size))
        out = torch.empty_like(queries)
        if tables.extra:
            extra = self.values[op.extra_queries].unflatten(1, (op.num_heads, -1))
            queries = torch.cat([queries, extra], -1)
        for sequence, context_len in self._sequences():
            num_distant = context_len // tables.distant.rate if tables.distant else 0
            num_distant = min(num_distant, op.num_selected or num_distant)
            width = max(queries.shape[1:])
            for tokens in _tiles(sequence, (op.window + num_distant) * width):
                keys, is_seen = self._keys_of(op, tables, tokens, num_distant)
                scores = (queries[tokens].float() @ keys.mT).mul_(op.scale)
                log_sums = scores.masked_fill_(~is_seen[:, None], -torch.inf).logsumexp(-1)
                if sinks is not None:
                    log_sums = log_sums.logaddexp(sinks)
                out[tokens] = scores.sub_(log_sums[..., None]).exp_() @ keys[..., : op.size]
        return out.flatten(1)

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        return multiply_heads(x, matrices).flatten(1)

    def own_rows(self, table: PlacedTable) -> Tensor:
        """Returns the rows that the step's tokens write to a table."""
        tokens = self._tokens_that_store(table)
        return self._read(table, tokens, self._positions[tokens, None] // table.rate)[:, 0]

    def _formed(self, op: FormHeads, arrays: Arrays) -> Tensor:
        """Returns float32 [tokens, heads, size]."""
        columns = self.values[op.source][:, op.start :]
        heads = columns.unfold(1, op.size, op.stride or op.size)[:, : op.count].float()
        if op.norm and op.norm.kind == "layer":
            gains = arrays["gains"]
            heads = functional.layer_norm(heads, [op.size], gains, arrays.get("bias"), op.norm.eps)
        elif op.norm:
            heads = functional.rms_norm(heads, [op.size], arrays["gains"], op.norm.eps)
        if op.rotation:
            angles = arrays["rotation"][(self._positions - op.rotation.lag).clamp(min=0), None]
            heads = _rotated(heads, op.rotation, *angles.chunk(2, -1))
        return heads

    def _keys_of(
        self, op: Attend, tables: AttendedTables, tokens: slice, num_distant: int
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's keys, [tokens, keys, width], and whether it sees each."""
        positions = self._positions[tokens, None]
        keys = []
        is_seen = []
        if tables.recent:
            rows = positions - torch.arange(op.window, device=positions.device)
            keys.append(self._read(tables.recent, tokens, rows.clamp(min=0)))
            is_seen.append(rows >= 0)
        if tables.distant:
            rows = torch.arange(num_distant, device=positions.device)
            is_seen.append(rows < (positions + 1) // tables.distant.rate)
            if op.num_selected:
                rows = self.values[SELECTION][tokens, :num_distant]
            # The sequence has row 0 by the end of this step, so that is finite.
            rows = torch.where(is_seen[-1], rows, 0).long()
            parts = filter(None, (tables.distant, tables.extra))
            keys.append(torch.cat([self._read(each, tokens, rows) for each in parts], -1))
        return torch.cat(keys, 1), torch.cat(is_seen, 1)

    def _sequences(self) -> Iterator[tuple[range, int]]:
        """Yields each sequence's tokens, and its length."""
        for start, stop in itertools.pairwise(self._query_starts):
            yield range(start, stop), int(self._lengths[stop - 1])

    def _tokens_that_end(self, rate: int) -> Tensor:
        """Returns the tokens that are the last of a group of `rate`."""
        return self._device.upload(np.flatnonzero(self._lengths % rate == 0))[0]

    def _tokens_that_store(self, table: PlacedTable) -> Tensor:
        """Returns the tokens that write a row to a table."""
        ends_row = self._lengths % table.rate == 0
        return self._device.upload(np.flatnonzero(ends_row & self._stores))[0]

    def _find(
        self, table: PlacedTable, tokens: Tensor | slice, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the blocks of some tokens' `rows`, [tokens, rows], and their places in them."""
        if table.column is None:
            starts = self._tokens[tokens, row_tables.FULL_TABLE]
        else:
            to_column = table.column * self.words[row_tables.COLUMN_STRIDE]
            starts = self._tokens[tokens, row_tables.WINDOW_TABLE] + to_column
        num_skipped = self._tokens[tokens, row_tables.NUM_SKIPPED, None]
        last_tokens = num_skipped + (rows + 1) * table.rate - 1
        blocks = self.words[starts[:, None] + last_tokens // table.block_size]
        return blocks, last_tokens % table.block_size // table.rate

    def _read(self, table: PlacedTable, tokens: Tensor | slice, rows: Tensor) -> Tensor:
        """Returns some tokens' `rows` as float32 [tokens, rows, width]."""
        found = _indexable(table)[self._find(table, tokens, rows)]
        return found.view(table.rows.dtype).float()


def _tiles(tokens: range, num_elements_each: int) -> Iterator[slice]:
    """Cuts tokens into runs whose temporaries fit `TILE_ELEMENTS`."""
    step = max(1, TILE_ELEMENTS // num_elements_each)
    return (slice(start, min(start + step, tokens.stop)) for start in tokens[::step])


def _indexable(table: PlacedTable) -> Tensor:
    """Returns a table's rows without their padding, and FP8 as bytes, which every torch indexes."""
    rows = table.rows[..., : table.width]
    return rows.view(torch.uint8) if rows.itemsize == 1 else rows


def _rotated(heads: Tensor, rotation: Rotation, cos: Tensor, sin: Tensor) -> Tensor:
    first = rotation.first
    middle = first + rotation.num_pairs
    end = middle + rotation.num_pairs
    lows, highs = slice(first, middle), slice(middle, end)
    if rotation.is_interleaved:
        lows, highs = slice(first, end, 2), slice(first + 1, end, 2)
    sin = rotation.sign * sin
    out = heads.clone()
    out[..., lows] = heads[..., lows] * cos - heads[..., highs] * sin
    out[..., highs] = heads[..., highs] * cos + heads[..., lows] * sin
    return out
