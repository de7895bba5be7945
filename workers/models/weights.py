"""Reads one rank's shard of a checkpoint, a layer at a time, without torch."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray

from warmfleet.checkpoint import Checkpoint, fetch_weights
from warmfleet.checkpoint.tensors import NUMPY_TYPES
from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError
from warmfleet.workers.models.matrix import Matrix, stack
from warmfleet.workers.models.shard import WHOLE, Shard, check_tensor_parallel

# What FP8 weights become on load. Those with a scale for each block are never kept in 8 bits.
Fp8Target = Literal["fp8", "bfloat16", "float32"]

_FP8 = "F8_E4M3"
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True, slots=True)
class LayerWeights:
    attention_norm: Floats
    qkv: Matrix  # the rows of the queries, then the keys, then the values
    qkv_bias: Floats | None
    head_norms: tuple[Floats, Floats] | None  # of queries and of keys
    out: Matrix
    mlp_norm: Floats
    gate: Matrix
    up: Matrix
    down: Matrix


class Weights:
    """A matrix is a view of its file wherever it can be; nothing is kept here."""

    def __init__(
        self, checkpoint: Checkpoint, shard: Shard = WHOLE, fp8_target: Fp8Target = "float32"
    ) -> None:
        check_tensor_parallel(checkpoint.config, shard.size)
        self.shard = shard
        self.config = shard.of(checkpoint.config)  # with this rank's heads and MLP width
        self.vocab_rows = shard.part(checkpoint.config.vocab_size)
        self._whole = checkpoint.config
        self._name = checkpoint.name
        self._fp8_target = fp8_target
        self._tensors = dict(fetch_weights(checkpoint))
        self._refuse_unused_biases()
        if self._whole.tied_embeddings:
            self._tie()

    @property
    def is_fp8(self) -> bool:
        return any(tensor.dtype == _FP8 for tensor in self._tensors.values())

    def num_bytes(self, item_bytes: int | None = None) -> int:
        """About what the shard takes once loaded: as stored, or converted to `item_bytes`."""
        kept = self._fp8_target == "fp8" and self._whole.fp8_block is None
        fp8_bytes = 1 if kept else item_bytes or (2 if self._fp8_target == "bfloat16" else 4)
        total = 0
        for tensor in self._tensors.values():
            count = math.prod(tensor.shape)
            if tensor.dtype == _FP8:
                total += count * fp8_bytes
            else:
                total += count * item_bytes if item_bytes else tensor.num_bytes
        return total // self.shard.size

    def embedding(self) -> Matrix:
        """The rows `vocab_rows`."""
        return self._vocabulary(_EMBEDDING)

    def head(self) -> Matrix | None:
        """The rows `vocab_rows` of the output projection. None where that is the embedding."""
        is_tied = self._whole.tied_embeddings and f"{_HEAD}.weight" not in self._tensors
        return None if is_tied else self._vocabulary(_HEAD)

    def final_norm(self) -> Floats:
        return self._vector("model.norm.weight", self._whole.hidden_size)

    def layer(self, index: int) -> LayerWeights:
        config, prefix = self._whole, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_size
        q_width, kv_width = config.num_heads * size, config.num_kv_heads * size
        kv_heads = self.shard.kv_heads(config)
        q_rows, inner_rows = self.shard.part(q_width), self.shard.part(inner)
        kv_rows = range(kv_heads.start * size, kv_heads.stop * size)
        projections = [
            (f"{attention}.q_proj", q_width, q_rows),
            (f"{attention}.k_proj", kv_width, kv_rows),
            (f"{attention}.v_proj", kv_width, kv_rows),
        ]
        bias = head_norms = None
        if config.qk_norm:
            head_norms = (
                self._vector(f"{attention}.q_norm.weight", size),
                self._vector(f"{attention}.k_norm.weight", size),
            )
        if config.qkv_bias:
            bias = np.concatenate(
                [self._vector(f"{name}.bias", width)[rows] for name, width, rows in projections]
            )
        return LayerWeights(
            attention_norm=self._vector(f"{prefix}.input_layernorm.weight", hidden),
            qkv=stack([self._matrix(name, (n, hidden), rows) for name, n, rows in projections]),
            qkv_bias=bias,
            head_norms=head_norms,
            out=self._matrix(f"{attention}.o_proj", (hidden, q_width), columns=q_rows),
            mlp_norm=self._vector(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate=self._matrix(f"{mlp}.gate_proj", (inner, hidden), inner_rows),
            up=self._matrix(f"{mlp}.up_proj", (inner, hidden), inner_rows),
            down=self._matrix(f"{mlp}.down_proj", (hidden, inner), columns=inner_rows),
        )

    def _tie(self) -> None:
        """As in transformers: one stored table serves as both, and two that differ stay apart."""
        embedding, head = f"{_EMBEDDING}.weight", f"{_HEAD}.weight"
        if head in self._tensors and embedding not in self._tensors:
            self._tensors[embedding] = self._tensors.pop(head)
        elif head in self._tensors:
            tables = [self._mapped(name).reshape(-1).view(np.uint8) for name in (embedding, head)]
            if all(map(np.array_equal, *(np.array_split(table, 64) for table in tables))):
                del self._tensors[head]

    def _refuse_unused_biases(self) -> None:
        for name in self._tensors:
            used = self._whole.qkv_bias and re.search(r"\.[qkv]_proj\.bias$", name)
            if name.endswith(".bias") and not used:
                raise ModelError(
                    f"Model {self._name} has the tensor {name}, which warmfleet does not implement."
                )

    def _mapped(self, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelError(f"The weights of {self._name} lack the tensor {name}.")
        if tensor.dtype not in NUMPY_TYPES:
            raise ModelError(
                f"Tensor {name} of {self._name} has the type {tensor.dtype}, "
                "which warmfleet does not implement."
            )
        if shape is not None and tensor.shape != shape:
            raise ModelError(
                f"Tensor {name} of {self._name} has the shape {list(tensor.shape)}, "
                f"but its config.json calls for {list(shape)}."
            )
        return tensor.mapped()

    def _vector(self, name: str, length: int) -> Floats:
        return self._mapped(name, (length,)).astype(np.float32)

    def _vocabulary(self, name: str) -> Matrix:
        shape = (self._whole.vocab_size, self._whole.hidden_size)
        return self._matrix(name, shape, self.vocab_rows)

    def _matrix(
        self,
        name: str,
        shape: tuple[int, int],
        rows: range | None = None,
        columns: range | None = None,
    ) -> Matrix:
        rows, columns = rows or range(shape[0]), columns or range(shape[1])
        stored = self._mapped(f"{name}.weight", shape)
        values = stored[rows.start : rows.stop, columns.start : columns.stop]
        if values.dtype != float8_e4m3fn:
            return Matrix(values)
        scales = self._scales(name, shape, rows, columns)
        if self._fp8_target == "fp8" and self._whole.fp8_block is None:
            return Matrix(values, scales[:, 0].copy())
        wide = values.astype(np.float32)
        wide *= scales
        return Matrix(wide.astype(bfloat16) if self._fp8_target == "bfloat16" else wide)

    def _scales(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Floats:
        """[rows, 1] or [rows, columns], from a scale for the tensor, each row or each block."""
        key = f"{name}.weight_scale_inv"  # Despite the name, it multiplies too.
        key = key if key in self._tensors else f"{name}.weight_scale"
        scales = self._mapped(key).reshape(-1).astype(np.float32)
        if len(scales) == 1 or (len(scales) == shape[0] and self._whole.fp8_block is None):
            return np.broadcast_to(scales, shape[0])[rows.start : rows.stop, None]
        height, width = self._whole.fp8_block or shape
        grid = self._mapped(key, (-(-shape[0] // height), -(-shape[1] // width))).astype(np.float32)
        each: Floats = grid[np.ix_(np.array(rows) // height, np.array(columns) // width)]
        return each
