"""DeepSeek V4's attention: a short window of tokens, beside compressed entries for all before it.

There is one key head, which is also the value. A layer may have a *compressor*, which makes one
entry of every `rate` tokens. With an indexer too (CSA), a token attends to the best of the entries,
and without one (HCA) to all.

Entries lie in the blocks of full attention. Tokens whose entry is unfinished need no state of their
own: what the compressor reads of each token is kept in the window group, which is long enough for
an entry. So a hit, a fork or a rejected draft finds it just as it finds the window's keys.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from warmfleet.models.builder import Builder, Linear, Normed, Product, V
from warmfleet.models.config import HeadCounts, PoolTable, Rope
from warmfleet.models.matrix import Matrix
from warmfleet.models.mixers.sparse import (
    Attend,
    Compress,
    FormHeads,
    HeadNorm,
    IndexerShape,
    MultiplyHeads,
    Operation,
    Rotation,
    Select,
    SparseShape,
    SparseSpec,
)
from warmfleet.models.weights import LayerWeights, joined


class Compressor(NamedTuple):
    """A compressor's module, and its tables."""

    module: str
    inputs: PoolTable  # each token's values and gates
    entries: PoolTable


@dataclass(frozen=True, slots=True)
class CompressedShape(SparseShape):
    """One layer's attention."""

    num_heads: int
    head_size: int
    query_rank: int
    num_groups: int  # of heads, in the first factor of the output projection
    group_rank: int  # the outputs of each
    rope: Rope
    window: int
    num_kept: int  # the window of the model's cache group, which also covers any layer's entry
    rate: int = 0  # 0 for a layer with only the window
    indexer: IndexerShape | None = None  # With one, an entry also covers the `rate` tokens before.
    num_selected: int = 0
    first_key: int = 0

    @property
    def heads(self) -> HeadCounts:
        return HeadCounts(self.num_heads, self.num_groups)

    def with_heads(self, heads: HeadCounts) -> Self:
        return replace(self, num_heads=heads.num_heads, num_groups=heads.num_shared)

    def describe_heads(self) -> str:
        return f"{self.num_heads} attention heads in {self.num_groups} groups"

    def num_weights(self, hidden_size: int) -> int:
        of_stream = self.query_rank + self.head_size + self.num_groups * self.group_rank
        of_stream += sum(each.inputs.width for each in self.compressors)
        count = of_stream * hidden_size
        count += self.num_heads * self.head_size * (self.query_rank + self.group_rank)
        if self.indexer:
            count += self.indexer.num_weights(hidden_size, self.query_rank)
        return count

    @property
    def num_activations(self) -> int:
        count = 4 * self.num_heads * self.head_size + sum(table.width for table in self.tables)
        return count + (self.indexer.num_activations(self.num_selected) if self.indexer else 0)

    @property
    def recent(self) -> PoolTable:
        """The keys of the window."""
        return PoolTable("recent", self.head_size, window=self.num_kept)

    @property
    def compressors(self) -> list[Compressor]:
        """Any compressor of keys, and then any of the indexer's keys."""
        sizes = {"attn.compressor": self.head_size} if self.rate else {}
        if self.indexer:
            sizes["attn.indexer.compressor"] = self.indexer.head_size
        num_parts = 4 if self.indexer else 2
        return [
            Compressor(
                module,
                # FP8 is too coarse for gates, which are exponents.
                PoolTable(module, num_parts * size, window=self.num_kept, is_precise=True),
                PoolTable(f"{module} entries", size, self.rate),
            )
            for module, size in sizes.items()
        ]

    @property
    def tables(self) -> tuple[PoolTable, ...]:
        return self.recent, *(t for each in self.compressors for t in (each.inputs, each.entries))

    def rotation(self, size: int) -> Rotation:
        """Returns the rotation of a head of this size: of neighbours, at its end."""
        return Rotation(self.rope, size - 2 * len(self.rope.frequencies), is_interleaved=True)


def attend(ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Product[V]:
    """Returns a layer's attention branch."""
    whole = layer.whole.mixer
    shape = layer.config.layers[layer.index].mixer  # with this rank's heads
    assert isinstance(whole, CompressedShape) and isinstance(shape, CompressedShape)
    size = shape.head_size
    rank = shape.query_rank
    eps = layer.config.norm_eps

    low_rank = ops.compute("query latent", ops.linear(x, layer.inward("attn.wq_a", rank)))
    source = ops.norm(low_rank, layer.floats("attn.q_norm.weight", rank))
    own_rows = layer.shard.heads(whole.num_heads, size)
    to_queries = layer.matrix("attn.wq_b", (whole.num_heads * size, rank), own_rows)
    inputs = {"keys": ops.linear(x, layer.inward("attn.wkv", size))}
    key_norm = HeadNorm("rms", eps, layer.floats("attn.kv_norm.weight", size))
    rotation = shape.rotation(size)
    operations: list[Operation] = [
        FormHeads("keys", shape.recent, size, norm=key_norm, rotation=rotation)
    ]
    for compressor in shape.compressors:
        parts = (f"{compressor.module}.{name}" for name in ("wkv", "wgate"))
        linears = [layer.inward(part, compressor.inputs.width // 2) for part in parts]
        inputs[compressor.module] = ops.linear(x, joined(linears))
        operations += _compress(layer, shape, compressor)

    if shape.indexer:
        count, index_size = shape.indexer
        inputs["index weights"] = ops.linear(x, layer.inward("attn.indexer.weights_proj", count))
        matrix = layer.matrix("attn.indexer.wq_b", (count * index_size, rank))
        inputs["index queries"] = Product(source, matrix)
        index_keys = shape.compressors[1].entries
        turned = shape.rotation(index_size)
        operations += [
            FormHeads("index queries", "index heads", index_size, count, rotation=turned),
            Select("index heads", "index weights", index_keys, count, shape.num_selected),
        ]

    inputs["queries"] = Product(source, to_queries)
    query_norm = HeadNorm("rms", eps, np.ones(size, np.float32))
    sinks = layer.floats("attn.attn_sink", whole.num_heads)[layer.shard.heads(whole.num_heads)]
    groups = _group_matrices(layer, whole, own_rows)
    operations += [
        FormHeads("queries", "heads", size, shape.num_heads, norm=query_norm, rotation=rotation),
        Attend(
            "heads",
            "attended",
            shape.num_heads,
            size,
            scale=size**-0.5,
            distant=shape.compressors[0].entries if shape.rate else None,
            num_selected=shape.num_selected,
            recent=shape.recent,
            window=shape.window,
            sinks=sinks,
        ),
        # A value was rotated as the key that it is, so its sum is turned back by the query's angle.
        FormHeads("attended", "values", size, shape.num_heads, rotation=rotation._replace(sign=-1)),
        MultiplyHeads("values", "grouped", groups, stride=groups[0].shape[1]),
    ]
    spec = SparseSpec(layer.index, shape, tuple(inputs), tuple(operations), "grouped")
    columns = layer.shard.heads(whole.num_groups, whole.group_rank)
    out_shape = (layer.config.hidden_size, whole.num_groups * whole.group_rank)
    outward = Linear(layer.matrix("attn.wo_b", out_shape, columns=columns))
    return ops.linear(ops.mixer(spec, *inputs.values()), outward)


def _compress(
    layer: LayerWeights, shape: CompressedShape, compressor: Compressor
) -> list[Operation]:
    """Keeps each token's inputs, and writes the entries that the step finishes."""
    module, inputs, entries = compressor
    size = entries.width
    bias = layer.floats(f"{module}.ape", shape.rate, inputs.width // 2)
    norm = HeadNorm("rms", layer.config.norm_eps, layer.floats(f"{module}.norm.weight", size))
    # An entry has the position of the first token of its group.
    rotation = shape.rotation(size)._replace(lag=shape.rate - 1)
    return [
        FormHeads(module, inputs, inputs.width),
        Compress(inputs, "compressed", size, bias),
        FormHeads("compressed", entries, size, norm=norm, rotation=rotation),
    ]


def _group_matrices(layer: LayerWeights, whole: CompressedShape, own: range) -> list[Matrix]:
    """Reads the first factor of the output projection, for the columns `own` of all heads.

    With more ranks than groups, each has some of a group's columns, and their results add up.
    """
    width = whole.num_heads * whole.head_size // whole.num_groups
    shape = (whole.num_groups * whole.group_rank, width)
    columns = range(own.start % width, (own.stop - 1) % width + 1)
    rows = layer.shard.heads(whole.num_groups, whole.group_rank)
    matrix = layer.matrix("attn.wo_a", shape, rows, columns)
    values = matrix.values if matrix.scales is None else matrix.float32()
    return [Matrix(group) for group in np.split(values, len(rows) // whole.group_rank)]
