"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention, an MLP, or experts.

Attention has no rotation, since the Mamba layers know the order of the tokens. MLPs and experts
have no gate. The experts of the larger Nemotron 3 models work in a narrower, latent space.
"""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import (
    Activation,
    AttentionSpec,
    Builder,
    LatentProjections,
    Linear,
    Mixture,
    Normed,
    Term,
    V,
)
from warmfleet.models.config import LayerShape, ModelConfig, Rope
from warmfleet.models.families.routed import SigmoidRouter
from warmfleet.models.family import FULL, experts_shape
from warmfleet.models.keys import Json, invalid
from warmfleet.models.mixers.recurrent import (
    NO_STEP_LIMIT,
    ConvSize,
    Mamba2Shape,
    StepLimits,
    mamba2,
)
from warmfleet.models.weights import LayerWeights, Weights

_RELU2 = Activation("relu2")
_MLP_NAMES = ("up_proj", "down_proj")
_MAMBA = "linear_attention"
# The other names for the kinds of layers: the letters of `hybrid_override_pattern`, and words.
_KINDS = {"M": _MAMBA, "*": FULL, "-": "mlp", "E": "moe", "mamba": _MAMBA, "attention": FULL}


class NemotronH(SigmoidRouter):
    """Nemotron-H, Nemotron Nano 2, and Nemotron 3."""

    ARCHITECTURES: ClassVar = {"nemotron_h": "NemotronHForCausalLM"}
    LAYER_TYPES: ClassVar = (_MAMBA, FULL, "mlp", "moe")
    ALIASES: ClassVar = {
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
    }

    max_position_embeddings: PositiveInt = 4096
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    sliding_window: Literal[None] = None
    layer_norm_epsilon: PositiveFloat = 1e-5
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    n_groups: PositiveInt = 8
    ssm_state_size: PositiveInt = 128
    conv_kernel: ConvSize = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: StepLimits = NO_STEP_LIMIT
    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        names = ("layer_types", "layers_block_type", "hybrid_override_pattern")
        given = next((keys[name] for name in names if keys.get(name)), "ME*-")
        if not isinstance(given, str | list):
            raise invalid("layers_block_type or hybrid_override_pattern")
        kinds = [_KINDS.get(str(kind), kind) for kind in given]
        if all(kind in ("mlp", "moe") for kind in kinds):
            raise invalid("layers_block_type (it has neither Mamba nor attention)")
        own = {"layer_types": kinds, "num_hidden_layers": len(kinds)}
        if "mamba_conv_bias" in keys:  # An alias would be passed over where it is false.
            own["use_conv_bias"] = keys["mamba_conv_bias"]
        return super().keys_in_effect({**keys, **own})

    def shape(self) -> ModelConfig:
        return replace(super().shape(), norm_eps=self.layer_norm_epsilon)

    def mtp_layer(self) -> Self:
        """Returns the family of Nemotron 3's prediction head: attention, and then experts."""
        return self.model_copy(update={"num_hidden_layers": 2, "layer_types": [FULL, "moe"]})

    def layer_shape(self, index: int) -> LayerShape:
        assert self.layer_types
        kind = self.layer_types[index]
        if kind == FULL:
            attention = self.attention_shape(index)
            return LayerShape(replace(attention, rope=Rope.identity(attention.head_size)), 0)
        if kind == _MAMBA:
            mixer = Mamba2Shape(
                num_heads=self.mamba_num_heads,
                head_size=self.mamba_head_dim,
                num_groups=self.n_groups,
                state_size=self.ssm_state_size,
                conv_size=self.conv_kernel,
            )
            return LayerShape(mixer, 0)
        if kind == "mlp":
            return LayerShape(None, self.intermediate_size, is_gated=False)
        experts = experts_shape(
            self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size, self.groups
        )
        experts = replace(experts, latent_size=self.moe_latent_size or 0)
        return LayerShape(None, self.moe_shared_expert_intermediate_size, experts, is_gated=False)

    def build(self, ops: Builder[V], weights: Weights) -> None:
        x = ops.embed(weights.embedding())
        for layer in weights.layers():
            x = ops.add(x, *self._branch(ops, layer, ops.norm(x, layer.norm("norm"))))
        final_norm = weights.floats("model.norm_f.weight", self.hidden_size)
        ops.logits(ops.norm(x, final_norm), weights.head())

    def _branch(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        """Returns the terms of a layer's one branch, whose module is always called `mixer`."""
        if layer.whole.experts:
            shared = layer.mlp("mixer.shared_experts", _RELU2, names=_MLP_NAMES)
            return [self._mixture(ops, layer, x), ops.gated_mlp(x, shared)]
        if layer.whole.mlp_size:
            return [ops.gated_mlp(x, layer.mlp("mixer", _RELU2, names=_MLP_NAMES))]
        if not isinstance(layer.whole.mixer, Mamba2Shape):
            return [self._attend(ops, layer, x)]
        branch = mamba2(
            ops,
            layer,
            x,
            "mixer",
            eps=self.layer_norm_epsilon,
            step_limits=self.time_step_limit,
            has_bias=self.use_bias,
            has_conv_bias=self.use_conv_bias,
        )
        return [branch]

    def _attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        spec = AttentionSpec(layer.index, layer.config.attentions[layer.index])
        heads = ops.attention(ops.linear(x, layer.qkv(module="mixer")), spec)
        return ops.linear(heads, layer.out(name="mixer.o_proj"))

    def _mixture(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Mixture[V]:
        routing = self.routing(ops, layer, x, "mixer.gate")
        latent = None
        if size := self.moe_latent_size:
            outward = Linear(layer.matrix("mixer.fc2_latent_proj", (self.hidden_size, size)))
            latent = LatentProjections(layer.inward("mixer.fc1_latent_proj", size), outward)
        experts = layer.experts("mixer.experts", _RELU2, _MLP_NAMES, stacked=_MLP_NAMES)
        return Mixture(x, routing, experts, latent=latent)
