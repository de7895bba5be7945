"""The shape of a model, layer by layer: all that sizes its weights, its buffers and its cache."""

import abc
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from warmfleet.models.quantization import Quantization


@dataclass(frozen=True, slots=True)
class Rope:
    """A rotary position embedding.

    Pair `i` of a head is its elements `i` and `i + len(frequencies)`, and turns by the angle
    `position * frequencies[i]`. Elements past the pairs stay as they are.
    """

    frequencies: tuple[float, ...]  # with any scaling applied; zeros in a layer with no rotation
    factor: float = 1.0  # on every cosine and sine

    @staticmethod
    def identity(head_size: int) -> "Rope":
        """Returns the embedding that turns nothing."""
        return Rope((0.0,) * (head_size // 2))


class HeadCounts(NamedTuple):
    """A mixer's heads, as tensor parallelism divides them."""

    num_heads: int  # attention's query heads, or a recurrent layer's value heads
    num_shared: int  # the key heads, each of which serves an equal run of those


class Mixer(abc.ABC):
    """The shape of the part of a layer that carries information between tokens.

    It is the only part that caches anything, and `models/layout.py` gives each kind its cache
    group. A kind is a frozen dataclass, so that layers of equal shapes can share their buffers.
    """

    __slots__ = ()

    @property
    @abc.abstractmethod
    def heads(self) -> HeadCounts:
        """Its heads, which tensor parallelism divides."""

    @abc.abstractmethod
    def with_heads(self, heads: HeadCounts) -> Self:
        """Returns this mixer with only one rank's heads."""

    @abc.abstractmethod
    def describe_heads(self) -> str:
        """Names its heads, for an error message."""

    @abc.abstractmethod
    def num_weights(self, hidden_size: int) -> int:
        """Counts the weights of its projections, for estimates of memory and time."""

    @property
    @abc.abstractmethod
    def num_activations(self) -> int:
        """About how many floats a token takes in the buffers between its projections."""


class RecurrentMixer(Mixer):
    """A mixer that keeps a state of float32 rows in place of keys and values."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def row_size(self) -> int:
        """The floats in a row of its state. A row never straddles two blocks."""

    @property
    @abc.abstractmethod
    def num_state_rows(self) -> int:
        """The rows that one sequence's state takes."""


M = TypeVar("M", bound=Mixer)


@dataclass(frozen=True, slots=True)
class AttentionShape(Mixer):
    """A mixer that attends to every token so far, or to a sliding window of them."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float  # on the product of a query and a key
    window: int = 0  # the keys that a query sees, its own included; 0 for all
    soft_cap: float = 0.0  # a scaled score becomes `soft_cap * tanh(score / soft_cap)`
    kv_layer: int | None = None  # an earlier layer of this shape, whose keys and values it reads

    @property
    def num_stored_heads(self) -> int:
        """The KV heads that this layer computes and stores itself."""
        return self.num_kv_heads if self.kv_layer is None else 0

    @property
    def heads(self) -> HeadCounts:
        return HeadCounts(self.num_heads, self.num_kv_heads)

    def with_heads(self, heads: HeadCounts) -> Self:
        return replace(self, num_heads=heads.num_heads, num_kv_heads=heads.num_shared)

    def describe_heads(self) -> str:
        return f"{self.num_heads} attention heads and {self.num_kv_heads} key-value heads"

    def num_weights(self, hidden_size: int) -> int:
        return 2 * (self.num_heads + self.num_stored_heads) * self.head_size * hidden_size

    @property
    def num_activations(self) -> int:
        return (6 * self.num_heads + 2 * self.num_kv_heads) * self.head_size


@dataclass(frozen=True, slots=True)
class DeltaNetShape(RecurrentMixer):
    """A recurrent mixer, gated DeltaNet, which keeps a state in place of keys and values.

    The state is `num_state_rows` rows of `row_size` floats. First comes a row for each value head,
    [key size, value size]. The other rows, read as one run, begin with the convolution's last
    inputs, [conv size - 1, channels], the oldest first.
    """

    num_key_heads: int
    num_value_heads: int  # a multiple: neighbours share a key head
    key_size: int
    value_size: int
    conv_size: int

    @property
    def num_channels(self) -> int:
        """The width of the convolution, which runs over queries, keys and values."""
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size

    @property
    def row_size(self) -> int:
        return self.key_size * self.value_size

    @property
    def num_state_rows(self) -> int:
        num_conv_floats = (self.conv_size - 1) * self.num_channels
        return self.num_value_heads + -(-num_conv_floats // self.row_size)

    @property
    def heads(self) -> HeadCounts:
        return HeadCounts(self.num_value_heads, self.num_key_heads)

    def with_heads(self, heads: HeadCounts) -> Self:
        return replace(self, num_value_heads=heads.num_heads, num_key_heads=heads.num_shared)

    def describe_heads(self) -> str:
        return (
            f"{self.num_value_heads} value heads and {self.num_key_heads} key heads "
            "of linear attention"
        )

    def num_weights(self, hidden_size: int) -> int:
        return (self.num_channels + 2 * self.num_value_heads * (self.value_size + 1)) * hidden_size

    @property
    def num_activations(self) -> int:
        return self.num_channels + 2 * self.num_value_heads * self.value_size


@dataclass(frozen=True, slots=True)
class ExpertsShape:
    """The routed experts of one layer."""

    count: int
    per_token: int
    size: int  # the inner width of each


@dataclass(frozen=True, slots=True)
class LayerShape:
    """One layer: a mixer, and then an MLP, experts or both. Nemotron's have only one of those."""

    mixer: Mixer | None
    mlp_size: int  # the inner width of the MLP that every token takes, beside any experts; or 0
    experts: ExpertsShape | None = None
    is_gated: bool = True  # An MLP or an expert then has three matrices, and else two.

    def num_dense_weights(self, hidden_size: int) -> int:
        """Counts the weights of its mixer and its MLP, which every token is multiplied by."""
        in_mixer = self.mixer.num_weights(hidden_size) if self.mixer else 0
        return in_mixer + self._num_mlp_weights(self.mlp_size, hidden_size)

    def num_expert_weights(self, hidden_size: int) -> int:
        """Counts the weights of one of its routed experts."""
        return self._num_mlp_weights(self.experts.size, hidden_size) if self.experts else 0

    def _num_mlp_weights(self, inner_size: int, hidden_size: int) -> int:
        return (3 if self.is_gated else 2) * inner_size * hidden_size


class Definition(Protocol):
    """What a model computes: one of `models/families`, with the values of its config."""

    def build(self, ops: Any, weights: Any) -> None:
        """Calls the `Builder` `ops` for each operation of the model, with its `Weights`."""

    def describe(self) -> str:
        """Returns all that changes the arithmetic, in the same words in every release."""


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """A parsed config.json, in terms that do not depend on the model's family."""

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
    num_parameters: int = 0  # set only for a traced model, whose layers do not tell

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
    def last_mixer_layer(self) -> int:
        """The last layer that has a mixer. Past it, tokens no longer depend on each other."""
        return max(index for index, layer in enumerate(self.layers) if layer.mixer)

    def mixers(self, kind: type[M]) -> dict[int, M]:
        """Returns the mixers of one kind, by the index of their layer."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: each for index, each in mixers if isinstance(each, kind)}

    @property
    def attentions(self) -> dict[int, AttentionShape]:
        """The attention mixers, by the index of their layer."""
        return self.mixers(AttentionShape)

    @property
    def recurrents(self) -> dict[int, RecurrentMixer]:
        """The recurrent mixers, by the index of their layer. All have one shape."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: each for index, each in mixers if isinstance(each, RecurrentMixer)}

    @property
    def delta_nets(self) -> dict[int, DeltaNetShape]:
        """The gated DeltaNet mixers, by the index of their layer."""
        return self.mixers(DeltaNetShape)

    def first_state_row(self, layer: int) -> int:
        """Returns where a recurrent layer's rows start in a sequence's whole state."""
        return sum(each.num_state_rows for index, each in self.recurrents.items() if index < layer)
