"""The Llama family, with Mistral, Qwen2 and Qwen3."""

from typing import TypeVar

from warmfleet.workers.models.builder import AttentionSpec, Builder
from warmfleet.workers.models.weights import Weights

_V = TypeVar("_V")


def llama(ops: Builder[_V], weights: Weights) -> None:
    x = ops.embed(weights.embedding())  # [tokens, hidden]
    for index in range(weights.config.num_layers):
        layer = weights.layer(index)
        qkv = ops.linear(ops.norm(x, layer.attention_norm), layer.qkv, layer.qkv_bias)
        heads = ops.attention(qkv, AttentionSpec(index, layer.head_norms))
        x = ops.add(x, ops.linear(heads, layer.out))
        x = ops.add(x, ops.gated_mlp(ops.norm(x, layer.mlp_norm), layer.gate, layer.up, layer.down))
    ops.logits(ops.norm(x, weights.final_norm()), weights.head())
