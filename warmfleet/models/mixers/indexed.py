"""DeepSeek V3.2's sparse attention: latent attention over the tokens that an indexer chooses.

The indexer's keys are one more table in the blocks of full attention, so they are shared, moved and
stored with the latents.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from warmfleet.models.builder import LatentWeights
from warmfleet.models.config import AttentionShape, HeadCounts, PoolTable
from warmfleet.models.matrix import Matrix
from warmfleet.models.mixers.sparse import (
    Attend,
    FormHeads,
    HeadNorm,
    IndexerShape,
    MultiplyHeads,
    Operation,
    Rotation,
    Select,
    SparseShape,
)

# The names of a layer's inputs. Only a layer with an indexer has the last three.
INPUTS = ("queries", "latents", "index queries", "index keys", "index weights")
RESULT = "values"


@dataclass(frozen=True, slots=True)
class IndexedShape(SparseShape):
    """One layer's attention."""

    dense: AttentionShape  # the latent attention that it would be if it chose every token
    num_selected: int
    indexer: IndexerShape | None  # None in a layer that takes the choice of the last one before it
    first_key: int = 0

    @property
    def heads(self) -> HeadCounts:
        return self.dense.heads

    def with_heads(self, heads: HeadCounts) -> Self:
        return replace(self, dense=self.dense.with_heads(heads))

    def describe_heads(self) -> str:
        return self.dense.describe_heads()

    def num_weights(self, hidden_size: int) -> int:
        assert self.dense.latent
        count = self.dense.num_weights(hidden_size)
        if self.indexer:
            count += self.indexer.num_weights(hidden_size, self.dense.latent.query_rank)
            count += self.indexer.head_size * hidden_size
        return count

    @property
    def num_activations(self) -> int:
        of_indexer = self.indexer.num_activations(self.num_selected) if self.indexer else 0
        return self.dense.num_activations + of_indexer

    @property
    def tables(self) -> tuple[PoolTable, ...]:
        """The latents, the rotated keys, and any keys of the indexer."""
        latents = PoolTable("latents", self.dense.value_size)
        rotated = PoolTable("rotated keys", self.dense.head_size - latents.width)
        if self.indexer is None:
            return latents, rotated
        return latents, rotated, PoolTable("index keys", self.indexer.head_size)


def choose_tokens(shape: IndexedShape, key_norm: HeadNorm, is_interleaved: bool) -> list[Operation]:
    """Returns the operations of an indexer, whose heads start with the part that is rotated."""
    assert shape.indexer
    count, size = shape.indexer
    *_, keys = shape.tables
    rotation = Rotation(shape.dense.rope, is_interleaved=is_interleaved)
    return [
        FormHeads("index keys", keys, size, norm=key_norm, rotation=rotation),
        FormHeads("index queries", "index heads", size, count, rotation=rotation),
        Select("index heads", "index weights", keys, count, shape.num_selected),
    ]


def over_scale(weights: LatentWeights, kv_scale: float) -> LatentWeights:
    """Returns weights that store each latent over a checkpoint's scale for an FP8 cache.

    The latent's norm divides, and the matrices that read the latent multiply again, so no kernel
    knows of the scale. It is rounded up to a power of two, which changes no weight's digits.
    """
    if kv_scale == 1:
        return weights
    power = 2.0 ** math.ceil(math.log2(kv_scale))

    def enlarged(matrix: Matrix) -> Matrix:
        return Matrix((matrix.float32() * power).astype(matrix.values.dtype))

    return weights._replace(
        norm=weights.norm / power,
        keys=[enlarged(each) for each in weights.keys],
        values=[enlarged(each) for each in weights.values],
    )


def attend_to_chosen(shape: IndexedShape, weights: LatentWeights) -> list[Operation]:
    """Returns the operations of latent attention, with its projections folded in."""
    dense = shape.dense
    assert dense.latent
    latents, rotated, *_ = shape.tables
    key_size = dense.latent.key_size
    query_size = key_size + rotated.width
    rotation = Rotation(dense.rope)
    norm = HeadNorm("rms", weights.eps, weights.norm)
    return [
        FormHeads("latents", latents, latents.width, norm=norm),
        FormHeads("latents", rotated, rotated.width, start=latents.width, rotation=rotation),
        MultiplyHeads("queries", "folded", weights.keys, stride=query_size),
        FormHeads(
            "queries",
            "rotated",
            rotated.width,
            dense.num_heads,
            start=key_size,
            stride=query_size,
            rotation=rotation,
        ),
        Attend(
            "folded",
            "attended",
            dense.num_heads,
            latents.width,
            dense.scale,
            distant=latents,
            num_selected=shape.num_selected,
            extra=rotated,
            extra_queries="rotated",
        ),
        MultiplyHeads("attended", RESULT, weights.values, stride=latents.width),
    ]
