"""The shape of a model, layer by layer: all that sizes its weights, its buffers and its cache."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from warmfleet.models.quantization import Quantization
from warmfleet.models.vision import Vision


@dataclass(frozen=True, slots=True)
class Rope:
    """A rotary position embedding.

    Pair `i` of a head is its elements `i` and `i + len(frequencies)`, and turns by the angle
    `position * frequencies[i]`. Elements past the pairs stay as they are.
    """

    frequencies: tuple[float, ...]  # with any scaling applied; none, or zeros, for no rotation
    factor: float = 1.0  # on every cosine and sine
    # M-RoPE: for each pair, the axis of `StepPlan.rotary_positions` that it turns by. Text has the
    # same position on all.
    axes: tuple[int, ...] = ()

    @staticmethod
    def identity(head_size: int) -> "Rope":
        """Returns the embedding that turns nothing."""
        return Rope((0.0,) * (head_size // 2))


class HeadCounts(NamedTuple):
    """A mixer's heads, as tensor parallelism divides them."""

    num_heads: int  # attention's query heads, or a recurrent layer's value heads
    num_shared: int  # the key heads, each of which serves an equal run of those


class PoolTable(NamedTuple):
    """Rows that a mixer keeps in the pool, in the type of keys and values."""

    name: str
    width: int
    # The tokens that a row covers. It lies in the block of the last of them, as that block's row
    # `position % block_size // rate`.
    rate: int = 1
    window: int = 0  # if only the rows of the last so many tokens are needed
    is_precise: bool = False  # An FP8 pool then holds it in bfloat16.

    @property
    def padded_width(self) -> int:
        """The items from one row to the next: whole vectors, on every device."""
        return -(-self.width // 16) * 16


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

    @property
    def tables(self) -> tuple[PoolTable, ...]:
        """What it keeps in the pool, other than the keys and values of an `AttentionShape`."""
        return ()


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
class QueryTemperature:
    """Multiplies a query by `1 + scale * log(1 + (position + offset) // period)`."""

    scale: float
    period: int
    offset: int = 0


@dataclass(frozen=True, slots=True)
class LatentShape:
    """Latent attention (MLA), where the pool holds one head and no values.

    That head is a latent of `size`, which is also the value, and then a key that is rotated.
    """

    size: int
    key_size: int  # of a head's own query and key, without the part that is rotated
    value_size: int  # of a head's own result
    query_rank: int = 0  # of the projection to the queries, if it has two factors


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
    is_chunked: bool = False  # a query sees only the keys from the last multiple of `window` on
    sees_ahead: bool = False  # a query sees up to `StepPlan.last_seen`: the end of its image
    first_key: int = 0  # Later queries see no key before this position.
    temperature: QueryTemperature | None = None
    latent: LatentShape | None = None  # Then there is one KV head, and a head's end is rotated.

    @property
    def num_kv_parts(self) -> int:
        """2 where the pool holds keys and values, and 1 where a key starts with its value."""
        return 1 if self.latent else 2

    @property
    def value_size(self) -> int:
        """The size of a value in the pool."""
        return self.latent.size if self.latent else self.head_size

    @property
    def output_size(self) -> int:
        """The size of a head's result."""
        return self.latent.value_size if self.latent else self.head_size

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
        latent = self.latent
        if latent is None:
            return 2 * (self.num_heads + self.num_stored_heads) * self.head_size * hidden_size
        query_width = self.num_heads * (latent.key_size + self.head_size - latent.size)
        rank = latent.query_rank
        of_queries = rank * (hidden_size + query_width) if rank else hidden_size * query_width
        folded = self.num_heads * latent.size * (latent.key_size + latent.value_size)
        return (
            of_queries
            + folded
            + (self.head_size + self.num_heads * latent.value_size) * hidden_size
        )

    @property
    def num_activations(self) -> int:
        if self.latent:
            return 8 * self.num_heads * self.head_size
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
    def num_matrices(self) -> int:
        """The rows of its state that come before the convolution's inputs."""
        return self.num_value_heads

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
    latent_size: int = 0  # the width of their inputs and results, if that is not the stream's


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
        in_latent = 2 * self.experts.latent_size * hidden_size if self.experts else 0
        return in_mixer + in_latent + self._num_mlp_weights(self.mlp_size, hidden_size)

    def num_expert_weights(self, hidden_size: int) -> int:
        """Counts the weights of one of its routed experts."""
        if self.experts is None:
            return 0
        return self._num_mlp_weights(self.experts.size, self.experts.latent_size or hidden_size)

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
    num_streams: int = 0  # of a model that has hyper-connections in place of one residual stream
    layer_input_size: int = 0  # of the embedding that each layer has of its own, if any
    dtype: str = "bfloat16"  # what the checkpoint was saved to compute in
    quantization: Quantization | None = None
    num_parameters: int = 0  # set only for a traced model, whose layers do not tell
    vision: Vision | None = None  # how images enter the text model, if the checkpoint has a tower
    # Gives the name under which the family asks for a tensor of the checkpoint.
    tensor_name: Callable[[str], str] = field(default=str, compare=False, repr=False)

    def describe(self) -> str:
        """Returns all that changes the arithmetic, in the same words in every release."""
        # FP8 that config.json does not mention has always been read from its tensors alone.
        quantization = self.quantization
        stated = quantization if quantization and quantization.is_in_config else None
        return f"{self.family.describe()} {self.dtype} {stated}"

    def with_vision(self, vision: Vision | None) -> Self:
        """Returns this text model beside a tower, with what images change in its attention."""
        if vision is None:
            return self
        layers = list(self.layers)
        for index, shape in self.attentions.items():
            rope = replace(shape.rope, axes=vision.pair_axes)
            mixer = replace(shape, rope=rope, sees_ahead=vision.sees_ahead(index))
            layers[index] = replace(layers[index], mixer=mixer)
        return replace(self, layers=tuple(layers), vision=vision)

    @property
    def is_traced(self) -> bool:
        """Whether transformers' modules run it. Its layers then say only what it caches."""
        return self.num_parameters > 0

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def residual_size(self) -> int:
        """The floats that the last layer leaves for a token, in all its residual streams."""
        return self.hidden_size * max(1, self.num_streams)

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
