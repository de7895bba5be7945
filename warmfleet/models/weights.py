"""Reads one rank's shard of a checkpoint, a layer at a time, without torch."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from warmfleet.core.arrays import Bytes, Floats, Ints
from warmfleet.core.errors import ModelError
from warmfleet.models.builder import Activation, Builder, Linear, Mlp, V
from warmfleet.models.checkpoint import Checkpoint, fetch_weights
from warmfleet.models.config import ModelConfig
from warmfleet.models.lora_norms import NormWeight
from warmfleet.models.matrix import Matrix, Provenance, stack
from warmfleet.models.quantized import BIAS_NAMES, MatrixReader
from warmfleet.models.shard import WHOLE, ExpertPeers, Shard, check_tensor_parallel, shifted
from warmfleet.models.tensors import StoredTensor, Tensors, text_model_name

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")

_EMBEDDING = "model.embed_tokens"
_HEAD = "lm_head"
_OF_EXPERTS = re.compile(r"\.experts\.|block_sparse_moe\.(input|output)_linear")
_IN_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_NUM_COMPARED_PARTS = 64  # Tables are compared in parts, so that two that differ are hardly read.


class Weights:
    """Hands a family one rank's part of each of a checkpoint's tensors.

    `whole` is the model's config, and `config` has this rank's heads and widths. A matrix is a view
    of its file wherever it can be; nothing is kept here.
    """

    def __init__(
        self, checkpoint: Checkpoint, shard: Shard = WHOLE, expert_peers: ExpertPeers | None = None
    ) -> None:
        check_tensor_parallel(checkpoint.config, shard.size)
        self.shard = shard
        self.expert_peers = expert_peers
        self.whole = checkpoint.config
        self.config = shard.of(checkpoint.config)  # with this rank's heads and widths
        self.vocab_rows = shard.part(checkpoint.config.vocab_size)
        stored = _text_model(fetch_weights(checkpoint), self.whole)
        self.tensors = Tensors(checkpoint.name, stored)
        self.reader = MatrixReader(self.tensors, self.whole.quantization)
        if self.whole.tied_embeddings:
            self._tie()

    @property
    def is_fp8(self) -> bool:
        return self.reader.is_fp8

    def num_bytes(self, item_bytes: int | None = None) -> int:
        """Estimates what the shard takes once loaded: as stored, or converted to `item_bytes`."""
        total = self.reader.num_bytes(item_bytes)
        if self.expert_peers is not None:  # It holds only its part of the experts.
            stored = {name: tensor.num_bytes for name, tensor in self.tensors.stored.items()}
            of_experts = sum(size for name, size in stored.items() if _OF_EXPERTS.search(name))
            elsewhere = of_experts / sum(stored.values()) * (1 - 1 / self.expert_peers.shard.size)
            total -= int(total * elsewhere)
        return total // self.shard.size

    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """Returns the scales of an FP8 cache's keys and values, for the layers that have any."""
        found = {
            layer: self.reader.kv_scales(f"model.layers.{layer}.")
            for layer in self.whole.attentions
        }
        return {layer: scales for layer, scales in found.items() if scales != (1.0, 1.0)}

    def build(self, ops: Builder[V]) -> None:
        """Has the family build the model on `ops`, and refuses a bias that it left unread."""
        self.whole.family.build(ops, self)
        for name in self.tensors.stored:
            is_bias = name.rpartition(".")[2] in BIAS_NAMES
            is_unread_bias = is_bias and name not in self.tensors.used
            # Some quantizers write zeros for every bias that a model lacks.
            if is_unread_bias and self.tensors.mapped(name).any():
                raise ModelError(
                    f"Model {self.tensors.model} has the tensor {name}, "
                    "which its config.json does not call for."
                )

    def layers(self) -> Iterator["LayerWeights"]:
        """Yields the weights of each layer, in order."""
        return (LayerWeights(self, index) for index in range(self.whole.num_layers))

    def embedding(self, name: str = _EMBEDDING, width: int | None = None) -> Matrix:
        """Returns the rows `vocab_rows` of a table that has a row for each token."""
        shape = (self.whole.vocab_size, width or self.whole.hidden_size)
        return self.matrix(name, shape, self.vocab_rows)

    def head(self) -> Matrix | None:
        """Returns the rows `vocab_rows` of the head, or None if that is the embedding."""
        is_tied = self.whole.tied_embeddings and f"{_HEAD}.weight" not in self.tensors
        return None if is_tied else self.embedding(_HEAD)

    def final_norm(self) -> Floats:
        """Returns the weight of the norm before the head."""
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
        """Returns these rows and columns of a module's matrix, or all of them."""
        rows = rows or range(shape[0])
        columns = columns or range(shape[1])
        matrix = self.reader.matrix(name, shape, rows, columns)
        return replace(matrix, origin=Provenance.of(name, shape, rows, columns))

    def _tie(self) -> None:
        """Makes one stored table serve as embedding and head, as transformers does.

        Two stored tables that differ stay apart.
        """
        stored = self.tensors.stored
        embedding = f"{_EMBEDDING}.weight"
        head = f"{_HEAD}.weight"
        if head in stored and embedding not in stored:
            stored[embedding] = stored.pop(head)
        elif head in stored and self._have_equal_bytes(embedding, head):
            del stored[head]

    def _have_equal_bytes(self, name: str, other_name: str) -> bool:
        def parts(tensor: str) -> list[Bytes]:
            as_bytes = self.tensors.mapped(tensor).reshape(-1).view(np.uint8)
            return np.array_split(as_bytes, _NUM_COMPARED_PARTS)

        return all(map(np.array_equal, parts(name), parts(other_name)))


class LayerWeights:
    """Reads this rank's parts of one layer.

    Its methods take names within the layer, such as `mlp.up_proj`, and sizes of the whole model. An
    *inward* projection reads the residual stream and is split by its outputs: vLLM calls it
    column-parallel. An *outward* one writes to the stream and is split by its inputs: row-parallel.
    """

    def __init__(self, weights: Weights, index: int) -> None:
        self.index = index
        self.whole = weights.whole.layers[index]
        self.shard = weights.shard
        self.config = weights.config
        self._weights = weights
        self._prefix = f"model.layers.{index}."
        self._hidden = weights.whole.hidden_size

    def has(self, name: str) -> bool:
        """Says whether the checkpoint has this tensor."""
        return self._prefix + name in self._weights.tensors

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Returns a tensor's shape in the checkpoint, or None if there is no such tensor."""
        tensor = self._weights.tensors.stored.get(self._prefix + name)
        return None if tensor is None else tuple(tensor.shape)

    def floats(self, name: str, *shape: int) -> Floats:
        """Returns a small tensor, whole and in float32."""
        return self._weights.floats(self._prefix + name, *shape)

    def kv_scales(self) -> tuple[float, float]:
        """Returns the checkpoint's scales for this layer's keys and values in an FP8 cache."""
        return self._weights.reader.kv_scales(self._prefix)

    def ints(self, name: str, *shape: int) -> Ints:
        """Returns a tensor of integers, whole and in int32."""
        return self._weights.tensors.mapped(self._prefix + name, shape).astype(np.int32)

    def matrix(
        self,
        name: str,
        shape: tuple[int, int],
        rows: range | None = None,
        columns: range | None = None,
    ) -> Matrix:
        """Returns these rows and columns of a module's matrix of any shape, or all of them."""
        return self._weights.matrix(self._prefix + name, shape, rows, columns)

    def norm(self, name: str) -> Floats:
        """Returns the weight of a norm of the residual stream."""
        return self.floats(f"{name}.weight", self._hidden)

    def inward(
        self, name: str, height: int, rows: range | None = None, bias: bool = False
    ) -> Linear:
        """Reads a projection of the stream to `height` outputs: these of its rows, or all."""
        matrix = self.matrix(name, (height, self._hidden), rows)
        if not bias:
            return Linear(matrix)
        return Linear(matrix, self.floats(f"{name}.bias", height)[rows or range(height)])

    def outward(self, name: str, width: int, bias: bool = False) -> Linear:
        """Reads a projection onto the stream, for this rank's part of its `width` inputs."""
        matrix = self.matrix(name, (self._hidden, width), columns=self.shard.part(width))
        if not bias:
            return Linear(matrix)
        return Linear(matrix, self.on_first_rank(self.floats(f"{name}.bias", self._hidden)))

    def on_first_rank(self, bias: Floats) -> Floats:
        """Returns the bias on rank 0 and zeros elsewhere, so that their sum has it once."""
        return np.zeros_like(bias) if self.shard.rank else bias

    def fused(self, name: str, groups: Sequence[tuple[int, int]], bias: bool = False) -> Linear:
        """Reads a projection to groups of heads, each a count and a size, as in `Shard.runs`."""
        height = sum(count * size for count, size in groups)
        return joined([self.inward(name, height, rows, bias) for rows in self.shard.runs(groups)])

    def qkv(
        self, names: Sequence[str] = "qkv", bias: bool = False, module: str = "self_attn"
    ) -> Linear:
        """Reads `q_proj`, `k_proj` and `v_proj`, or those in `names`, as one projection."""
        shape = self._weights.whole.attentions[self.index]
        counts = {"q": shape.num_heads, "k": shape.num_kv_heads, "v": shape.num_kv_heads}
        parts = [
            self.fused(f"{module}.{name}_proj", [(counts[name], shape.head_size)], bias)
            for name in names
        ]
        return joined(parts)

    def head_norms(self, names: Sequence[str] = "qk") -> tuple[Floats, Floats]:
        """Returns the weights of the norms on each query head and each key head."""
        size = self.config.attentions[self.index].head_size
        queries, keys = (self.floats(f"self_attn.{name}_norm.weight", size) for name in names)
        return queries, keys

    def out(self, bias: bool = False, name: str = "self_attn.o_proj") -> Linear:
        """Reads attention's output projection."""
        shape = self._weights.whole.attentions[self.index]
        return self.outward(name, shape.num_heads * shape.output_size, bias)

    def mlp(
        self,
        module: str,
        activation: Activation,
        bias: bool = False,
        names: Sequence[str] = MLP_NAMES,
        size: int | None = None,
    ) -> Mlp:
        """Reads an MLP. With two `names`, the first has any gate's rows and then the others."""
        size = size or self.whole.mlp_size
        *inward, down = (f"{module}.{name}" for name in names)
        gate: Linear | None = None
        if not activation.is_gated:
            up = self.inward(inward[0], size, self.shard.part(size), bias)
        elif len(inward) == 1:
            gate, up = (self.inward(inward[0], 2 * size, rows, bias) for rows in self._halves(size))
        else:
            gate, up = (self.inward(name, size, self.shard.part(size), bias) for name in inward)
        return Mlp(gate, up, self.outward(down, size, bias), activation)

    def router(self, name: str, bias: bool = False) -> Linear:
        """Reads the projection to a logit for each expert. Every rank has all of it."""
        assert self.whole.experts
        return self.inward(name, self.whole.experts.count, bias=bias)

    def experts(
        self,
        module: str,
        activation: Activation,
        names: Sequence[str] = MLP_NAMES,
        stacked: tuple[str, str] = ("gate_up_proj", "down_proj"),
        is_transposed: bool = False,
    ) -> list[Mlp]:
        """Reads the experts: from the two tensors `stacked`, or else from a module for each.

        Stacked tensors that are transposed have each expert's inputs before its outputs.
        """
        assert self.whole.experts
        size = self.whole.experts.size
        inward, down = (f"{module}.{name}" for name in stacked)
        if not self.has(inward):
            # Latent experts are MLPs of a narrower stream.
            narrow = copy.copy(self)
            narrow._hidden = self._experts_width
            modules = (f"{module}.{index}" for index in range(self.whole.experts.count))
            return [narrow.mlp(each, activation, names=names, size=size) for each in modules]
        downs = map(Linear, self.experts_outward(down, is_transposed))
        if not activation.is_gated:
            ups = self.experts_inward(inward, self.shard.part(size), is_transposed)
            return [
                Mlp(None, Linear(up), out, activation) for up, out in zip(ups, downs, strict=True)
            ]
        gates, ups = (
            self.experts_inward(inward, rows, is_transposed) for rows in self._halves(size)
        )
        return [
            Mlp(Linear(gate), Linear(up), out, activation)
            for gate, up, out in zip(gates, ups, downs, strict=True)
        ]

    @property
    def _experts_width(self) -> int:
        """The width of what the experts read and write."""
        assert self.whole.experts
        return self.whole.experts.latent_size or self._hidden

    def experts_inward(self, name: str, rows: range, is_transposed: bool = False) -> list[Matrix]:
        """Reads these rows of each expert, from one tensor that has all their gates and ups."""
        assert self.whole.experts
        height = (2 if self.whole.is_gated else 1) * self.whole.experts.size
        shape = (self.whole.experts.count, height, self._experts_width)
        read = self._weights.reader.experts
        return read(self._prefix + name, shape, rows, range(shape[2]), is_transposed)

    def experts_outward(self, name: str, is_transposed: bool = False) -> list[Matrix]:
        """Reads each expert's down projection, from one tensor that has them all."""
        assert self.whole.experts
        shape = (self.whole.experts.count, self._experts_width, self.whole.experts.size)
        columns = self.shard.part(self.whole.experts.size)
        read = self._weights.reader.experts
        return read(self._prefix + name, shape, range(shape[1]), columns, is_transposed)

    def _halves(self, size: int) -> tuple[range, range]:
        """Returns this rank's rows of the gate and of the up, in a matrix that has both."""
        rows = self.shard.part(size)
        return rows, shifted(rows, size)


def joined(parts: Sequence[Linear]) -> Linear:
    """Returns one projection with the outputs of all."""
    if len(parts) == 1:
        return parts[0]
    matrix = stack([part.matrix for part in parts])
    biases = [part.bias for part in parts if part.bias is not None]
    return Linear(matrix, np.concatenate(biases) if biases else None)


def _text_model(stored: dict[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """Returns the text model's tensors, under their names in a checkpoint of that model alone.

    Layers past the last are left out: GLM and DeepSeek keep their prediction heads there.
    """
    tensors = {}
    for name, tensor in stored.items():
        own_name = text_model_name(config.tensor_name(name))
        in_layer = _IN_LAYER.match(own_name or "")
        if own_name and not (in_layer and int(in_layer[1]) >= config.num_layers):
            tensors[own_name] = tensor
    return tensors
