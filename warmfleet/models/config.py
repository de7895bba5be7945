"""The shape of a model, layer by layer: all that sizes its weights, its buffers and its cache."""

from dataclasses import dataclass
from typing import Any, Protocol

from warmfleet.models.quantization import Quantization


@dataclass(frozen=True, slots=True)
class Rope:
    """Turns pair `i` of a head, its elements `i` and `i + len(frequencies)`, by the angle
    `position * frequencies[i]`. Elements past the pairs stay as they are.
    """

    frequencies: tuple[float, ...]  # with any scaling applied; zeros in a layer with no rotation
    factor: float = 1.0  # on every cosine and sine


@dataclass(frozen=True, slots=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float  # on the product of a query and a key
    window: int = 0  # the keys that a query sees, its own included; 0 for all
    soft_cap: float = 0.0  # a scaled score becomes `soft_cap * tanh(score / soft_cap)`
    kv_layer: int | None = None  # an earlier layer of this shape, whose keys and values it reads


@dataclass(frozen=True, slots=True)
class DeltaNetShape:
    """Its state is `num_state_rows` rows of `row_size` floats. First comes a row for each value
    head, [key size, value size]. The rest, read as one run, begin with the convolution's last
    inputs, [conv size - 1, channels], the oldest first.
    """

    num_key_heads: int
    num_value_heads: int  # a multiple: neighbours share a key head
    key_size: int
    value_size: int
    conv_size: int

    @property
    def num_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size

    @property
    def row_size(self) -> int:
        return self.key_size * self.value_size

    @property
    def num_state_rows(self) -> int:
        return self.num_value_heads + -(-(self.conv_size - 1) * self.num_channels // self.row_size)


@dataclass(frozen=True, slots=True)
class ExpertsShape:
    count: int
    per_token: int
    size: int  # the inner width of each


@dataclass(frozen=True, slots=True)
class LayerShape:
    mixer: AttentionShape | DeltaNetShape
    mlp_size: int  # the inner width of the MLP that every token takes, beside any experts; or 0
    experts: ExpertsShape | None = None


class Definition(Protocol):
    """What a model computes: one of `models/families`, with the values of its config."""

    def build(self, ops: Any, weights: Any) -> None: ...

    def describe(self) -> str:
        """All that changes the arithmetic, in the same words in every release."""


@dataclass(frozen=True, slots=True)
class ModelConfig:
    family: Definition
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerShape, ...]
    max_positions: int
    norm_eps: float
    tied_embeddings: bool = False
    may_overflow_float16: bool = False  # in its residual stream
    layer_input_size: int = 0  # of the embedding that each layer has of its own, if any
    dtype: str = "bfloat16"  # what the checkpoint was saved to compute in
    quantization: Quantization | None = None
    num_parameters: int = 0  # where the layers do not tell

    def describe(self) -> str:
        """Returns all that changes the arithmetic, in the same words in every release."""
        # FP8 that config.json does not mention has always been read from its tensors alone.
        quantization = self.quantization
        stated = quantization if quantization and quantization.is_in_config else None
        return f"{self.family.describe()} {self.dtype} {stated}"

    @property
    def is_traced(self) -> bool:
        """Whether transformers' modules run it. Its layers then say only what it caches."""
        return self.num_parameters > 0

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> dict[int, AttentionShape]:
        """By layer."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: each for index, each in mixers if isinstance(each, AttentionShape)}

    @property
    def delta_nets(self) -> dict[int, DeltaNetShape]:
        """By layer. All have one shape."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: each for index, each in mixers if isinstance(each, DeltaNetShape)}

    def first_state_row(self, layer: int) -> int:
        """Of a recurrent layer's, in a sequence's whole state."""
        return sum(each.num_state_rows for index, each in self.delta_nets.items() if index < layer)
