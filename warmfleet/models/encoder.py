"""BERT and RoBERTa: models whose tokens attend both ways, and which therefore cache nothing.

Like a family, an encoder is written once for all devices. It calls an `EncoderBuilder`, of which
the CPU and torch each have one.
"""

import json
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from warmfleet.core.arrays import Floats, Ints, Tokens
from warmfleet.models.builder import Activation
from warmfleet.models.config import ModelConfig
from warmfleet.models.family import ACTIVATIONS
from warmfleet.models.keys import Json, invalid, unsupported
from warmfleet.models.tensors import StoredTensor, Tensors

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
# Checkpoints that TensorFlow first wrote have other names for a norm's tensors.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Affine(NamedTuple):
    """The tensors of a linear layer, [outputs, inputs] and [outputs], or those of a layer norm."""

    weight: Floats
    bias: Floats


class EncoderBuilder(Protocol):
    """Takes an encoder's operations in order. Each ends with a layer norm of the stream `x`."""

    def embed(self, tables: list[Floats], norm: Affine) -> None:
        """x = norm(the sum of a row from each table), at the rows that `table_rows` gives."""

    def attention(self, qkv: Affine, out: Affine, norm: Affine, is_last: bool) -> None:
        """x = norm(x + out(attention(qkv(x)))), where a token sees all of its own text."""

    def mlp(self, up: Affine, activation: Activation, down: Affine, norm: Affine) -> None:
        """x = norm(x + down(activation(up(x))))"""


class Encoder(BaseModel):
    """The keys of an encoder's config.json, with transformers' defaults."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    pad_token_id: NonNegativeInt = 1  # Only RoBERTa's positions depend on it.
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    quantization_config: None = None

    @classmethod
    def read(cls, raw: Json) -> Self:
        """Parses a config.json, or raises `RefusedKeyError`."""
        try:
            encoder = cls.model_validate({key: v for key, v in raw.items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] in ("literal_error", "none_required"):
                raise unsupported(str(first["loc"][0]), first["input"]) from None
            raise invalid(f"{first['loc'][0]} ({first['msg'].lower()})") from None
        if encoder.hidden_size % encoder.num_attention_heads:
            raise invalid("num_attention_heads (it must divide hidden_size)")
        if encoder.max_position_embeddings <= encoder.first_position:
            raise invalid("max_position_embeddings")
        return encoder

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def first_position(self) -> int:
        """The row of the table of positions that a text's first token takes."""
        return 0 if self.model_type == "bert" else self.pad_token_id + 1

    def shape(self) -> ModelConfig:
        """Returns its config. That lists no layers, since it has none that take part in a cache."""
        return ModelConfig(
            family=self,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=(),
            max_positions=self.max_position_embeddings - self.first_position,
            norm_eps=self.layer_norm_eps,
            dtype="float32",
        )

    def describe(self) -> str:
        """Returns its keys as the text that the model's digests cover."""
        return json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)

    def table_rows(self, token_ids: Tokens, starts: Ints, pair_starts: Ints) -> list[Ints]:
        """Returns each token's row in the tables of words, token types and positions.

        Text `i` has the tokens from `starts[i]` to `starts[i + 1]`. If it is a pair, its tokens
        from `pair_starts[i]` on are of the second type.
        """
        lengths = np.diff(starts)
        text_starts = np.repeat(starts[:-1], lengths)
        positions = np.arange(len(token_ids), dtype=np.int32) - text_starts
        second = np.repeat(pair_starts, lengths)
        types = (second > 0) & (positions >= second) & (self.type_vocab_size > 1)
        if self.first_position:
            # RoBERTa does not count the padding token, even where a text spells it.
            is_counted = token_ids != self.pad_token_id
            counts = np.concatenate([[0], np.cumsum(is_counted)])
            positions = (counts[1:] - counts[text_starts]) * is_counted + self.pad_token_id
        return [token_ids, types.astype(np.int32), positions.astype(np.int32)]

    def build(self, ops: EncoderBuilder, weights: Tensors) -> None:
        """Calls `ops` for each operation. The arrays that it passes are copies, in float32."""
        hidden = self.hidden_size
        inner = self.intermediate_size

        def floats(name: str, *shape: int) -> Floats:
            return weights.mapped(name, shape).astype(np.float32)

        def affine(module: str, *shape: int) -> Affine:
            return Affine(floats(f"{module}.weight", *shape), floats(f"{module}.bias", shape[0]))

        heights = {
            "word": self.vocab_size,
            "token_type": self.type_vocab_size,
            "position": self.max_position_embeddings,
        }
        tables = [
            floats(f"embeddings.{k}_embeddings.weight", n, hidden) for k, n in heights.items()
        ]
        ops.embed(tables, affine("embeddings.LayerNorm", hidden))

        for index in range(self.num_hidden_layers):
            layer = f"encoder.layer.{index}"
            names = (f"{layer}.attention.self.{name}" for name in ("query", "key", "value"))
            matrices, biases = zip(*(affine(name, hidden, hidden) for name in names), strict=True)
            ops.attention(
                qkv=Affine(np.concatenate(matrices), np.concatenate(biases)),
                out=affine(f"{layer}.attention.output.dense", hidden, hidden),
                norm=affine(f"{layer}.attention.output.LayerNorm", hidden),
                is_last=index == self.num_hidden_layers - 1,
            )
            ops.mlp(
                up=affine(f"{layer}.intermediate.dense", inner, hidden),
                activation=ACTIVATIONS[self.hidden_act],
                down=affine(f"{layer}.output.dense", hidden, inner),
                norm=affine(f"{layer}.output.LayerNorm", hidden),
            )


def is_encoder(raw: Json) -> bool:
    """Says whether a config.json is that of an encoder which this file serves."""
    return raw.get("model_type") in ENCODER_TYPES and not raw.get("is_decoder")


def encoder_tensors(name: str, stored: dict[str, StoredTensor]) -> Tensors:
    """Returns a checkpoint's tensors under the names that they have in a bare `BertModel`."""
    renamed = {}
    for key, tensor in stored.items():
        key = key.removeprefix("bert.").removeprefix("roberta.")
        for old, new in _OLD_NAMES.items():
            key = key.replace(old, new)
        renamed[key] = tensor
    return Tensors(name, renamed)
