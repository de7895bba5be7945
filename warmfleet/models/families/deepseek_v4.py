"""DeepSeek V4: compressed attention and experts, between several residual streams."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from warmfleet.models.builder import Activation, Builder, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import LayerShape, ModelConfig
from warmfleet.models.family import SLIDING, Family, experts_shape, without_key
from warmfleet.models.keys import Json, invalid
from warmfleet.models.mixers.compressed import CompressedShape, attend
from warmfleet.models.mixers.sparse import IndexerShape
from warmfleet.models.rope import read_rope, rope_kind
from warmfleet.models.streams import StreamsShape
from warmfleet.models.weights import LayerWeights, Weights

_SGLANG = "deepseek_ref"  # the model type of SGLang's FP8 copies
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_TYPE_OF_RATIO = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}
_MLP_NAMES = ("w1", "w3", "w2")
_TABLE_NAMES = {"embed.weight": "model.embed_tokens.weight", "head.weight": "lm_head.weight"}
_Rate = Annotated[int, Field(ge=1, le=1024)]


class DeepseekV4(Family):
    """DeepSeek V4 Flash and Pro."""

    ARCHITECTURES: ClassVar = dict.fromkeys(("deepseek_v4", _SGLANG), "DeepseekV4ForCausalLM")
    LAYER_TYPES: ClassVar = tuple(_TYPE_OF_RATIO.values())
    ALIASES: ClassVar = {
        "num_local_experts": "n_routed_experts",
        "intermediate_size": "moe_intermediate_size",
    }

    intermediate_size: PositiveInt = 1  # No layer is dense.
    max_position_embeddings: PositiveInt = 1048576
    num_key_value_heads: Literal[1] = 1
    head_dim: PositiveInt = 512
    qk_rope_head_dim: PositiveInt | None = None  # It stands for the next.
    partial_rotary_factor: PositiveFloat = 0.125
    compress_rope_theta: PositiveFloat = 160000.0
    q_lora_rank: PositiveInt = 1024
    o_groups: PositiveInt = 8
    o_lora_rank: PositiveInt = 1024
    sliding_window: PositiveInt = 128
    compress_ratios: list[Literal[0, 4, 128]] | None = None  # It stands for `layer_types`.
    compress_rate_csa: _Rate = 4
    compress_rate_hca: _Rate = 128
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 512
    hc_mult: Annotated[int, Field(ge=1, le=8)] = 4
    hc_sinkhorn_iters: PositiveInt = 20
    hc_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    swiglu_limit: PositiveFloat = 10.0
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: PositiveInt = 6
    num_hash_layers: NonNegativeInt = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: PositiveFloat = 1.5

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        size = keys.get("moe_intermediate_size")
        if size and keys.get("intermediate_size") not in (None, size):
            raise invalid("intermediate_size (it is another name for moe_intermediate_size)")
        # SGLang's configs may leave out the routing's scale. The default is right only for Flash.
        is_flash = keys.get("n_routed_experts") == cls.model_fields["n_routed_experts"].default
        knows_scale = is_flash or keys.get("routed_scaling_factor")
        if keys.get("model_type") == _SGLANG and not knows_scale:
            raise invalid("routed_scaling_factor (it is 2.5 in DeepSeek V4 Pro)")
        if keys.get("partial_rotary_factor"):
            keys = without_key(keys, "qk_rope_head_dim")
        rates = keys.get("compress_rates") or {}
        if not isinstance(rates, dict):
            raise invalid("compress_rates")
        given = {"compress_rate_csa": rates.get(_SPARSE), "compress_rate_hca": rates.get(_HEAVY)}
        return super().keys_in_effect(
            {**keys, **{k: v for k, v in given.items() if keys.get(k) is None}}
        )

    def layer_type(self, index: int) -> str:
        """Returns which of the three kinds of attention a layer has."""
        types = self.layer_types or [_TYPE_OF_RATIO[each] for each in self.compress_ratios or ()]
        if not types:
            return _SPARSE if index > 2 and index % 2 else _HEAVY
        if index >= len(types):
            raise invalid("compress_ratios (it must name every layer)")
        return types[index]

    def is_hashed(self, index: int) -> bool:
        """Says whether a table, and not the router, chooses a layer's experts."""
        if self.mlp_layer_types is None:
            return index < self.num_hash_layers
        return self.mlp_layer_types[index : index + 1] == ["hash_moe"]

    def rope_keys(self, index: int) -> Json:
        """Only the layers that compress have the config's scaling, and a theta of their own."""
        given = self.rope_scaling or self.rope_parameters or {}
        share = self.partial_rotary_factor
        if self.qk_rope_head_dim:
            share = self.qk_rope_head_dim / self.head_dim
        common = {
            "partial_rotary_factor": share,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        is_sliding = self.layer_type(index) == SLIDING
        if all(isinstance(given.get(name), dict) for name in ("main", "compress")):
            return {**common, **given["main" if is_sliding else "compress"]}
        if is_sliding:
            return {**common, "rope_theta": self.rope_theta}
        unscaled = {"attention_factor": 1.0} if rope_kind(given) == "yarn" else {}
        return {**common, **unscaled, **given, "rope_theta": self.compress_rope_theta}

    def layer_shape(self, index: int) -> LayerShape:
        kind = self.layer_type(index)
        rates = {SLIDING: 0, _SPARSE: self.compress_rate_csa, _HEAVY: self.compress_rate_hca}
        rope = read_rope(self.rope_keys(index), self.head_dim)
        if self.num_attention_heads % self.o_groups:
            raise invalid("o_groups (it must divide num_attention_heads)")
        if 2 * len(rope.frequencies) > self.index_head_dim:
            raise invalid("index_head_dim (it must hold the part of a head that is rotated)")
        if self.is_hashed(self.num_hidden_layers - 1):
            raise invalid("num_hash_layers (the last layer must have a router)")
        is_sparse = kind == _SPARSE
        mixer = CompressedShape(
            num_heads=self.num_attention_heads,
            head_size=self.head_dim,
            query_rank=self.q_lora_rank,
            num_groups=self.o_groups,
            group_rank=self.o_lora_rank,
            rope=rope,
            window=self.sliding_window,
            num_kept=max(self.sliding_window, 2 * rates[_SPARSE], rates[_HEAVY]),
            rate=rates[kind],
            indexer=IndexerShape(self.index_n_heads, self.index_head_dim) if is_sparse else None,
            num_selected=self.index_topk if is_sparse else 0,
        )
        size = self.moe_intermediate_size
        experts = experts_shape(self.n_routed_experts, self.num_experts_per_tok, size)
        return LayerShape(mixer, size, experts)

    def shape(self) -> ModelConfig:
        return replace(super().shape(), num_streams=self.hc_mult)

    def mtp_layer(self) -> Self:
        layer = {"num_hidden_layers": 1, "layer_types": [SLIDING], "mlp_layer_types": ["moe"]}
        return self.model_copy(update=layer)

    def tensor_name(self, stored: str) -> str:
        """Takes DeepSeek's own names, and the few others that transformers saves them under."""
        name = stored.removeprefix("model.")
        name = name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
        return _TABLE_NAMES.get(name, name if name.startswith("lm_head") else f"model.{name}")

    def build(self, ops: Builder[V], weights: Weights) -> None:
        streams = StreamsShape(self.hc_mult, self.hidden_size, self.hc_eps, self.hc_sinkhorn_iters)
        x = ops.embed(weights.embedding())  # each branch's input, [tokens, hidden]
        branch: list[Term[V]] = []
        for layer in weights.layers():
            x = ops.connect(x, streams.between_branches(layer.floats, "hc_attn"), *branch)
            attended = attend(ops, layer, ops.norm(x, layer.norm("attn_norm")))
            x = ops.connect(x, streams.between_branches(layer.floats, "hc_ffn"), attended)
            branch = self._feed_forward(ops, layer, ops.norm(x, layer.norm("ffn_norm")))
        x = ops.connect(x, streams.last(weights.floats, "model.hc_head"), *branch)
        ops.logits(ops.norm(x, weights.final_norm()), weights.head())

    def _feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        per_token = self.num_experts_per_tok
        table = bias = None
        if self.is_hashed(layer.index):
            table = layer.ints("ffn.gate.tid2eid", self.vocab_size, per_token)
        else:
            bias = layer.floats("ffn.gate.bias", self.n_routed_experts)
        routing = Routing(
            ops.linear(x, layer.router("ffn.gate")),
            per_token,
            score_function=self.scoring_func,
            bias=bias,
            scale=self.routed_scaling_factor,
            table=table,
        )
        activation = Activation("clamped_silu", limit=self.swiglu_limit)
        experts = layer.experts("ffn.experts", activation, _MLP_NAMES)
        shared = layer.mlp("ffn.shared_experts", activation, names=_MLP_NAMES)
        return [Mixture(x, routing, experts), ops.gated_mlp(x, shared)]
