"""Fits the whole tensors that an adapter has saved to a model, on any device.

Beside its low-rank factors, an adapter may replace the embedding, the output head and the weights
of norms. The first two are called tables here, since each has a row for every token.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmfleet.core.errors import ModelError
from warmfleet.models.config import ModelConfig
from warmfleet.models.lora import Adapter, Factors

# The logit of a token that an adapter's head has no row for. No temperature that a request may
# set makes it likely, and it is finite in float16, as a log-probability in JSON has to be.
ABSENT_TOKEN_LOGIT = -60_000.0
_ROWS_AT_ONCE = 4096  # bounds the float32 temporaries of a table


class TablePlace(NamedTuple):
    """A model's embedding or head."""

    module: str
    shape: tuple[int, int]  # [vocabulary, hidden], of all ranks together


@dataclass(frozen=True, slots=True)
class AdapterTable:
    """An adapter's embedding or head: its saved values, plus any LoRA that it has on them."""

    values: NDArray[Any]  # [tokens, hidden]
    factors: Factors | None = None

    def is_same(self, other: "AdapterTable | None") -> bool:
        """Says whether one copy can serve as both, as with tied weights."""
        if other is None or self.factors or other.factors:
            return False
        return self.values is other.values

    def rows(self, token_ids: range, dtype: DTypeLike) -> NDArray[Any]:
        """Returns one rank's rows in new memory, with zeros for tokens that the table lacks."""
        rows = np.zeros((len(token_ids), self.values.shape[1]), dtype)
        end = min(token_ids.stop, len(self.values))
        for start in range(token_ids.start, end, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, end)
            part = self.values[start:stop]
            if self.factors:
                down, up, scale = self.factors
                change = up[start:stop].astype(np.float32) @ down.astype(np.float32)
                part = part.astype(np.float32) + np.float32(scale) * change
            rows[start - token_ids.start : stop - token_ids.start] = part
        return rows


class AdapterTables(NamedTuple):
    """The embedding and the head that an adapter's requests use. None is the model's own."""

    embedding: AdapterTable | None
    head: AdapterTable | None


@dataclass(frozen=True, slots=True)
class Replaceable:
    """The tensors of a built model that an adapter may replace."""

    embedding: TablePlace
    head: TablePlace
    are_tied: bool
    row_bytes: int  # of one token in one table, as a LoRA slot holds it
    num_rows_on_rank: int
    norms: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # shapes, by tensor name

    @classmethod
    def of_family(
        cls, config: ModelConfig, vocab_rows: range, are_tied: bool, item_bytes: int
    ) -> "Replaceable":
        """Describes the tables of a model that one of our families has built."""
        shape = (config.vocab_size, config.hidden_size)
        return cls(
            embedding=TablePlace("model.embed_tokens", shape),
            head=TablePlace("lm_head", shape),
            are_tied=are_tied,
            row_bytes=config.hidden_size * item_bytes,
            num_rows_on_rank=len(vocab_rows),
        )

    @property
    def table_modules(self) -> tuple[str, str]:
        return self.embedding.module, self.head.module

    def tables_of(self, adapter: Adapter) -> AdapterTables:
        """Returns the tables that the adapter's requests use."""
        return AdapterTables(
            embedding=self._table(adapter, self.embedding.module, self.head.module),
            head=self._table(adapter, self.head.module, self.embedding.module),
        )

    def _table(self, adapter: Adapter, module: str, other_module: str) -> AdapterTable | None:
        """Returns the adapter's table for `module`, which may be the one that it is tied to."""
        saved = adapter.saved.get(f"{module}.weight")
        if saved is None and self.are_tied:
            # PEFT loads a table that is no copy over the model's own, and so over both of its uses.
            other = adapter.saved.get(f"{other_module}.weight")
            saved = None if other is None or other.is_copy else other
        return None if saved is None else AdapterTable(saved.values, adapter.modules.get(module))

    def num_bytes(self, adapter: Adapter) -> int:
        """Returns the memory that the adapter's saved tensors take on one rank."""
        embedding, head = self.tables_of(adapter)
        num_tables = 0 if embedding is None else 1
        if head is not None and not head.is_same(embedding):
            num_tables += 1
        num_floats = sum(math.prod(self.norms[name]) for name in adapter.saved.keys() & self.norms)
        return num_tables * self.num_rows_on_rank * self.row_bytes + 4 * num_floats

    def check(self, adapter: Adapter) -> None:
        """Raises `ModelError` unless each saved tensor, and any LoRA on a table, can be served."""
        table_names = [f"{module}.weight" for module in self.table_modules]
        for name, saved in adapter.saved.items():
            if name in table_names:
                continue
            if name not in self.norms:
                raise not_replaceable(name)
            if saved.values.shape != self.norms[name]:
                raise other_shape(name, saved.values.shape, self.norms[name])
        for place, table in zip((self.embedding, self.head), self.tables_of(adapter), strict=True):
            if table is not None:
                _check_table(place, table)
            elif place.module in adapter.modules:
                raise ModelError(
                    f"The adapter has a LoRA on {place.module}, but not that layer's own weights; "
                    "save it with save_embedding_layers=True."
                )


def _check_table(place: TablePlace, table: AdapterTable) -> None:
    shape = table.values.shape
    vocab_size, hidden_size = place.shape
    if shape[1:] != (hidden_size,):
        raise other_shape(place.module, shape, place.shape)
    # Fewer rows are usual: resizing a table to its tokenizer removes the model's padding rows.
    if shape[0] > vocab_size:
        raise ModelError(
            f"The adapter adds tokens: its {place.module} has {shape[0]:,} rows, but the model's "
            f"vocab_size is {vocab_size:,}. A fleet has one vocabulary, so resize the model's "
            "embeddings to that size, save it with the adapter's tokenizer, and serve that."
        )
    if table.factors and table.factors.shape != shape:
        raise other_shape(f"the LoRA of {place.module}", table.factors.shape, shape)


def not_replaceable(name: str) -> ModelError:
    """Returns the error for a saved tensor that no device can swap in."""
    return ModelError(
        f"The adapter saves the whole tensor {name} (modules_to_save), but warmfleet can replace "
        "only this model's embedding, its head, and the norms of its layers."
    )


def other_shape(name: str, theirs: tuple[int, ...], ours: tuple[int, ...]) -> ModelError:
    """Returns the error for a tensor that was trained on a model of another size."""
    return ModelError(
        f"The adapter is for another model: it gives {name} the shape {list(theirs)}, "
        f"but this model's is {list(ours)}."
    )
