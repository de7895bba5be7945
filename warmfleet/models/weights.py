"""Reads one rank's shard of a checkpoint, a layer at a time, without torch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError
from warmfleet.models import Checkpoint, fetch_weights
from warmfleet.models.builder import Activation, Builder, Linear, Mlp, V
from warmfleet.models.matrix import Matrix, Provenance, stack
from warmfleet.models.norms import NormWeight
from warmfleet.models.quantized import MatrixReader
from warmfleet.models.shard import WHOLE, Shard, check_tensor_parallel, shifted
from warmfleet.models.tensors import StoredTensor, Tensors, text_model_name

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


class Weights:
    """A matrix is a view of its file wherever it can be; nothing is kept here."""

    def __init__(self, checkpoint: Checkpoint, shard: Shard = WHOLE) -> None:
        check_tensor_parallel(checkpoint.config, shard.size)
        self.shard = shard
        self.whole = checkpoint.config
        self.config = shard.of(checkpoint.config)  # with this rank's heads and widths
        self.vocab_rows = shard.part(checkpoint.config.vocab_size)
        self.tensors = Tensors(checkpoint.name, _text_model(fetch_weights(checkpoint)))
        self.reader = MatrixReader(self.tensors, self.whole.quantization)
        if self.whole.tied_embeddings:
            self._tie()

    @property
    def is_fp8(self) -> bool:
        return self.reader.is_fp8

    def num_bytes(self, item_bytes: int | None = None) -> int:
        """About what the shard takes once loaded: as stored, or converted to `item_bytes`."""
        return self.reader.num_bytes(item_bytes) // self.shard.size

    def build(self, ops: Builder[V]) -> None:
        """Runs the family's function."""
        self.whole.family.build(ops, self)
        for name in self.tensors.stored:
            if name.endswith(".bias") and name not in self.tensors.used and not self._is_void(name):
                raise ModelError(
                    f"Model {self.tensors.model} has the tensor {name}, "
                    "which its config.json does not call for."
                )

    def layers(self) -> Iterator["LayerWeights"]:
        return (LayerWeights(self, index) for index in range(self.whole.num_layers))

    def embedding(self, name: str = _EMBEDDING, width: int | None = None) -> Matrix:
        """The rows `vocab_rows`."""
        shape = (self.whole.vocab_size, width or self.whole.hidden_size)
        return self.matrix(name, shape, self.vocab_rows)

    def head(self) -> Matrix | None:
        """The rows `vocab_rows` of the output projection. None where that is the embedding."""
        is_tied = self.whole.tied_embeddings and f"{_HEAD}.weight" not in self.tensors
        return None if is_tied else self.embedding(_HEAD)

    def final_norm(self) -> Floats:
        return self.floats("model.norm.weight", self.whole.hidden_size)

    def floats(self, name: str, *shape: int) -> Floats:
        """Returns a small tensor in float32. A norm's remembers its name, for adapters."""
        values = self.tensors.mapped(name, shape).astype(np.float32)
        return NormWeight.of(name, values) if "norm" in name else values

    def matrix(
        self,
        name: str,
        shape: tuple[int, int],
        rows: range | None = None,
        columns: range | None = None,
    ) -> Matrix:
        part = name, shape, rows or range(shape[0]), columns or range(shape[1])
        return replace(self.reader.matrix(*part), origin=Provenance.of(*part))

    def _is_void(self, bias: str) -> bool:
        """Some quantizers write zeros for every bias that a model lacks."""
        return not self.tensors.mapped(bias).any()

    def _tie(self) -> None:
        """As in transformers: one stored table serves as both, and two that differ stay apart."""
        stored, embedding, head = self.tensors.stored, f"{_EMBEDDING}.weight", f"{_HEAD}.weight"
        if head in stored and embedding not in stored:
            stored[embedding] = stored.pop(head)
        elif head in stored:
            tables = [self.tensors.mapped(n).reshape(-1).view(np.uint8) for n in (embedding, head)]
            if all(map(np.array_equal, *(np.array_split(table, 64) for table in tables))):
                del stored[head]


class LayerWeights:
    """Takes names within the layer and sizes of the whole model, and gives this rank's parts."""

    def __init__(self, weights: Weights, index: int) -> None:
        self.index = index
        self.whole = weights.whole.layers[index]
        self.shard = weights.shard
        self.config = weights.config
        self._weights, self._prefix = weights, f"model.layers.{index}."
        self._hidden = weights.whole.hidden_size

    def has(self, name: str) -> bool:
        return self._prefix + name in self._weights.tensors

    def floats(self, name: str, *shape: int) -> Floats:
        return self._weights.floats(self._prefix + name, *shape)

    def norm(self, name: str) -> Floats:
        return self.floats(f"{name}.weight", self._hidden)

    def inward(
        self, name: str, height: int, rows: range | None = None, bias: bool = False
    ) -> Linear:
        """A projection of the residual stream: these of its rows, or all."""
        matrix = self._weights.matrix(self._prefix + name, (height, self._hidden), rows)
        biases = self.floats(f"{name}.bias", height)[rows or range(height)] if bias else None
        return Linear(matrix, biases)

    def outward(self, name: str, width: int, bias: bool = False) -> Linear:
        """A projection onto the residual stream, of this rank's part of its inputs."""
        shape, columns = (self._hidden, width), self.shard.part(width)
        matrix = self._weights.matrix(self._prefix + name, shape, columns=columns)
        return Linear(matrix, self.once(self.floats(f"{name}.bias", shape[0])) if bias else None)

    def once(self, bias: Floats) -> Floats:
        """For a sum over the ranks."""
        return np.zeros_like(bias) if self.shard.rank else bias

    def fused(self, name: str, groups: Sequence[tuple[int, int]], bias: bool = False) -> Linear:
        """A projection to groups of heads, each with a count and a size."""
        height = sum(count * size for count, size in groups)
        return joined([self.inward(name, height, rows, bias) for rows in self.shard.runs(groups)])

    def qkv(self, names: Sequence[str] = "qkv", bias: bool = False) -> Linear:
        """The outputs of the projections that are named."""
        shape = self._weights.whole.attentions[self.index]
        counts = {"q": shape.num_heads, "k": shape.num_kv_heads, "v": shape.num_kv_heads}
        groups = [(f"self_attn.{name}_proj", (counts[name], shape.head_size)) for name in names]
        return joined([self.fused(name, [heads], bias) for name, heads in groups])

    def head_norms(self, names: Sequence[str] = "qk") -> tuple[Floats, Floats]:
        size = self.config.attentions[self.index].head_size
        queries, keys = (self.floats(f"self_attn.{name}_norm.weight", size) for name in names)
        return queries, keys

    def out(self, bias: bool = False) -> Linear:
        shape = self._weights.whole.attentions[self.index]
        return self.outward("self_attn.o_proj", shape.num_heads * shape.head_size, bias)

    def mlp(
        self,
        module: str,
        activation: Activation,
        bias: bool = False,
        names: Sequence[str] = MLP_NAMES,
        size: int | None = None,
    ) -> Mlp:
        """With two `names`, the first matrix has the gate's rows and then the others."""
        size = size or self.whole.mlp_size
        *inward, down = (f"{module}.{name}" for name in names)
        if len(inward) == 1:
            gate, up = (self.inward(inward[0], 2 * size, rows, bias) for rows in self._halves(size))
        else:
            gate, up = (self.inward(name, size, self.shard.part(size), bias) for name in inward)
        return Mlp(gate, up, self.outward(down, size, bias), activation)

    def router(self, name: str, bias: bool = False) -> Linear:
        assert self.whole.experts
        return self.inward(name, self.whole.experts.count, bias=bias)

    def experts(
        self,
        module: str,
        activation: Activation,
        names: Sequence[str] = MLP_NAMES,
        stacked: tuple[str, str] = ("gate_up_proj", "down_proj"),
    ) -> list[Mlp]:
        """From the two tensors `stacked` if they are there, and else from a module for each."""
        assert self.whole.experts
        count, size = self.whole.experts.count, self.whole.experts.size
        inward, down = (f"{module}.{name}" for name in stacked)
        if not self.has(inward):
            modules = (f"{module}.{index}" for index in range(count))
            return [self.mlp(each, activation, names=names, size=size) for each in modules]
        gates, ups = (self.experts_inward(inward, rows) for rows in self._halves(size))
        return [
            Mlp(Linear(gate), Linear(up), Linear(out), activation)
            for gate, up, out in zip(gates, ups, self.experts_outward(down), strict=True)
        ]

    def experts_inward(self, name: str, rows: range, is_transposed: bool = False) -> list[Matrix]:
        """Of one tensor with all experts' rows for gates and for what those gate."""
        assert self.whole.experts
        shape = (self.whole.experts.count, 2 * self.whole.experts.size, self._hidden)
        read = self._weights.reader.experts
        return read(self._prefix + name, shape, rows, range(self._hidden), is_transposed)

    def experts_outward(self, name: str, is_transposed: bool = False) -> list[Matrix]:
        assert self.whole.experts
        shape = (self.whole.experts.count, self._hidden, self.whole.experts.size)
        read, columns = self._weights.reader.experts, self.shard.part(shape[2])
        return read(self._prefix + name, shape, range(self._hidden), columns, is_transposed)

    def _halves(self, size: int) -> tuple[range, range]:
        rows = self.shard.part(size)
        return rows, shifted(rows, size)


def joined(parts: Sequence[Linear]) -> Linear:
    """One projection with the outputs of all."""
    if len(parts) == 1:
        return parts[0]
    biases = [part.bias for part in parts if part.bias is not None]
    return Linear(
        stack([part.matrix for part in parts]), np.concatenate(biases) if biases else None
    )


def _text_model(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Its tensors alone, under the names that they would have in a checkpoint of their own."""
    return {own: each for name, each in stored.items() if (own := text_model_name(name))}
