"""What every family has: the common keys of a config.json, and the shapes that follow from them."""

import abc
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from warmfleet.models.builder import SILU, Activation, Builder, ExpertGroups, V
from warmfleet.models.config import AttentionShape, ExpertsShape, LayerShape, ModelConfig
from warmfleet.models.keys import Json, invalid, unsupported
from warmfleet.models.rope import (
    gather_rope_keys,
    read_rope,
    stretched_positions,
    with_top_level_length,
)
from warmfleet.models.weights import Weights

# The values of `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"

_MAX_LAYERS = 4096

ActivationName = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]
ACTIVATIONS: dict[ActivationName, Activation] = {
    "silu": SILU,
    "swish": SILU,
    "gelu": Activation("gelu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "relu": Activation("relu"),
}

# Keys that change the computation, with the values that ask for nothing. Any other is refused,
# unless the family has the key as a field.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "output_gate_type": ("silu", "swish"),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "compression_config": (),
    "per_layer_config": ({},),
}


class Family(BaseModel):
    """The base of every family: it parses a config.json, and builds the model that it describes.

    A field is a key of config.json, with the default that transformers gives it. A value outside a
    `Literal` is refused as not implemented. A subclass sets `ARCHITECTURES`, adds its own keys,
    overrides the methods for the shapes that differ, and writes `build`. Most start from `Llama`.

    Fields enter the model's fingerprint through `describe`, so never rename one or change its
    default.
    """

    model_config = ConfigDict(allow_inf_nan=False, frozen=True, defer_build=True)

    # The class that config.json names in `architectures`, by its `model_type`. It includes those of
    # checkpoints that have this model beside a vision tower. The first type enters `describe`.
    ARCHITECTURES: ClassVar[Mapping[str, str]]
    LAYER_TYPES: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    MAY_OVERFLOW_FLOAT16: ClassVar[bool] = False  # in its residual stream
    # Other names that transformers takes for a key. Where a config has both, the other name wins.
    ALIASES: ClassVar[Mapping[str, str]] = {}

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: PositiveFloat = 1.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    @abc.abstractmethod
    def build(self, ops: Builder[V], weights: Weights) -> None:
        """Calls `ops` for each operation of the model, from its embedding to its logits."""

    def layer_shape(self, index: int) -> LayerShape:
        """Returns a layer's mixer, and the sizes of its MLP and its experts."""
        return LayerShape(self.attention_shape(index), self.intermediate_size)

    def window(self, index: int) -> int | None:
        """Returns a layer's sliding window, or None if it has full attention."""
        return None

    def rope_keys(self, index: int) -> Json:
        """Returns all of a layer's rotary settings in one dict, for `read_rope`."""
        given = self.rope_scaling or self.rope_parameters or {}
        if any(isinstance(value, dict) for value in given.values()):
            raise unsupported("rope_parameters", list(given))
        return {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
            **given,
        }

    def kv_heads(self, index: int) -> tuple[int | None, int | None]:
        """Returns the number and the size of a layer's KV heads, where the config gives them."""
        return self.num_key_value_heads, self.head_dim

    def attention_shape(self, index: int) -> AttentionShape:
        """Returns a layer's attention mixer."""
        num_heads = self.num_attention_heads
        given_count, given_size = self.kv_heads(index)
        num_kv_heads = given_count or num_heads
        size = given_size or self.hidden_size // num_heads
        if num_heads % num_kv_heads:
            raise invalid("num_key_value_heads (it must divide num_attention_heads)")
        if size % 2 or not size:
            raise invalid("head_dim (it must be even)")
        window = self.window(index) or 0
        return AttentionShape(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=size,
            rope=read_rope(self.rope_keys(index), size),
            scale=size**-0.5,
            # A window that covers the whole context is full attention, which is simpler to cache.
            window=window if window < self.max_positions() else 0,
        )

    def max_positions(self) -> int:
        """Returns the longest context, which YaRN may stretch past the stated one."""
        last = self.rope_keys(self.num_hidden_layers - 1)
        return max(self.max_position_embeddings, stretched_positions(last))

    def shape(self) -> ModelConfig:
        """Returns the whole model's shape."""
        return ModelConfig(
            family=self,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=tuple(self.layer_shape(index) for index in range(self.num_hidden_layers)),
            max_positions=self.max_positions(),
            norm_eps=self.rms_norm_eps,
            tied_embeddings=self.tie_word_embeddings,
            may_overflow_float16=self.MAY_OVERFLOW_FLOAT16,
            tensor_name=self.tensor_name,
        )

    def is_full(self, index: int, period: int) -> bool:
        """Says whether a layer has full attention.

        Without `layer_types`, the last layer of each `period` has.
        """
        if self.layer_types:
            return self.layer_types[index] == FULL
        return (index + 1) % period == 0

    def mtp_layer(self) -> Self | None:
        """Returns the family of a model with only the layer of this one's MTP head, if any."""
        return None

    def tensor_name(self, stored: str) -> str:
        """Returns the name under which `build` asks for a tensor of the checkpoint."""
        return stored

    def describe(self) -> str:
        """Returns the family and its keys as the text that the model's digests cover.

        Keys with their default are left out, so that adding a field changes no model's name.
        """
        keys = json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)
        return f"{next(iter(self.ARCHITECTURES))} {keys}"

    @classmethod
    def read(cls, keys: Json) -> ModelConfig:
        """Parses a config.json's keys, or raises `RefusedKeyError`."""
        for key, neutral in _NEUTRAL.items():
            if key not in cls.model_fields and keys.get(key) not in (None, *neutral):
                raise unsupported(key, keys[key])
        family = cls._validated(cls.keys_in_effect(keys))
        if family.num_hidden_layers > _MAX_LAYERS:
            raise unsupported("num_hidden_layers", family.num_hidden_layers)
        for kind in family.layer_types or ():
            if kind not in cls.LAYER_TYPES:
                raise unsupported("layer_types", kind)
        if family.layer_types and len(family.layer_types) < family.num_hidden_layers:
            raise invalid("layer_types (it must name every layer)")
        return family.shape()

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        """Returns a config's keys under our fields' names, without those that must not apply.

        Put a rule here, and not in the methods that read a field, when it corrects what an
        earlier release computed. `describe` then changes with it, so no stale block is reused.
        """
        renamed = {key: keys[alias] for alias, key in cls.ALIASES.items() if keys.get(alias)}
        rope_defaults = {
            key: cls.model_fields[key].default for key in ("rope_theta", "partial_rotary_factor")
        }
        return with_top_level_length(gather_rope_keys({**keys, **renamed}, rope_defaults))

    @classmethod
    def _validated(cls, keys: Json) -> Self:
        """Fills the fields. A null stands for the default, unless the field may be None."""
        given = {}
        for key, field in cls.model_fields.items():
            may_be_none = type(None) in get_args(field.annotation)
            if key in keys and (keys[key] is not None or may_be_none):
                given[key] = keys[key]
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "literal_error":
                raise unsupported(str(first["loc"][0]), first["input"]) from None
            raise invalid(f"{first['loc'][0]} ({first['msg'].lower()})") from None


def without_key(keys: Json, unwanted: str) -> Json:
    """Returns a config's keys but for one."""
    return {key: value for key, value in keys.items() if key != unwanted}


def experts_shape(
    count: int, per_token: int, size: int, groups: ExpertGroups | None = None
) -> ExpertsShape:
    """Returns the shape of a layer's experts, or refuses numbers that make no sense.

    Pass the routing's `groups`, if it has any, so that they are checked before weights download.
    """
    if not size:
        raise invalid("size of an expert")
    if not 0 < per_token <= count:
        raise invalid(f"number of experts for a token ({per_token} of {count})")
    if groups is not None and not groups.can_choose(per_token, count):
        raise invalid(f"n_group and topk_group (for {per_token} of {count} experts)")
    return ExpertsShape(count, per_token, size)
