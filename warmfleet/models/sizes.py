"""Estimates what a model takes on a GPU, from its config alone."""

from dataclasses import dataclass, replace

from warmfleet.models.config import AttentionShape, LayerShape, ModelConfig
from warmfleet.models.heads.base import HeadLayout, PlannedHead
from warmfleet.models.layout import BlockLayout, block_layout
from warmfleet.models.shard import Shard, check_tensor_parallel

WORKING_BYTES = 2 << 30  # a guess at what a real worker measures: activations, logits and graphs

_ITEM_BYTES = 2  # A GPU computes and caches in 16 bits.


@dataclass(frozen=True, slots=True)
class GpuEstimate:
    """Holds what one rank needs on its GPU."""

    weight_bytes: int
    layout: BlockLayout  # of its part of a block

    def blocks_that_fit(self, budget_bytes: int) -> int:
        """Returns how many KV blocks a GPU has room for beside all else, which may be none."""
        spare_bytes = budget_bytes - self.weight_bytes - WORKING_BYTES
        return max(0, spare_bytes // self.layout.block_bytes)


def estimate_rank(
    config: ModelConfig,
    num_ranks: int,
    block_size: int,
    kv_dtype: str = "auto",
    num_expert_holders: int = 1,
    head: PlannedHead | None = None,
) -> GpuEstimate:
    """Sizes one of a worker's `num_ranks`. Its experts may be spread over several workers."""
    check_tensor_parallel(config, num_ranks)
    item_bytes = 1 if kv_dtype == "fp8" else _ITEM_BYTES
    layout = block_layout(Shard(0, num_ranks).of(config), block_size, item_bytes)
    weight_bytes = count_weight_bytes(config, num_ranks, num_expert_holders)
    if head is None:
        return GpuEstimate(weight_bytes, layout)

    layer = estimate_rank(head.layer, num_ranks, block_size, kv_dtype, num_expert_holders)
    place = HeadLayout.after(
        layout.block_bytes, layout.groups, layer.layout, head.layer.residual_size, _ITEM_BYTES
    )
    return GpuEstimate(
        weight_bytes=weight_bytes + layer.weight_bytes + head.num_other_weights * _ITEM_BYTES,
        layout=replace(layout, block_bytes=layout.block_bytes + place.num_bytes),
    )


def count_weight_bytes(config: ModelConfig, num_ranks: int, num_expert_holders: int = 1) -> int:
    """Estimates the bytes of the matrices that one rank holds."""
    if config.num_parameters:
        return config.num_parameters * _ITEM_BYTES // num_ranks
    rank = Shard(0, num_ranks).of(config)
    hidden = rank.hidden_size
    num_dense = sum(_count_dense(layer, hidden, bool(rank.delta_nets)) for layer in rank.layers)

    # Embeddings, routers and all that serves per-layer inputs are never quantized.
    num_vocab_tables = 1 if rank.tied_embeddings else 2
    layer_inputs = rank.num_layers * rank.layer_input_size
    num_wide = rank.vocab_size * (num_vocab_tables * hidden + layer_inputs) // num_ranks
    num_wide += 3 * layer_inputs * hidden

    num_routed = 0
    for layer in rank.layers:
        if layer.experts:
            num_own = -(-layer.experts.count // num_expert_holders)
            num_routed += num_own * layer.num_expert_weights(hidden)
            num_wide += layer.experts.count * hidden

    quantization = config.quantization
    if quantization is None:
        return (num_wide + num_dense + num_routed) * _ITEM_BYTES
    routed_bytes = num_routed * quantization.bytes_per_weight(is_routed=True)
    dense_bytes = num_dense * quantization.bytes_per_weight(is_routed=False)
    return int(routed_bytes + dense_bytes) + num_wide * _ITEM_BYTES


def _count_dense(layer: LayerShape, hidden_size: int, has_gates: bool) -> int:
    """Counts the weights of a layer's mixer, with attention's gates if any, and of its MLP."""
    count = layer.num_dense_weights(hidden_size)
    if has_gates and isinstance(layer.mixer, AttentionShape):
        count += layer.mixer.num_heads * layer.mixer.head_size * hidden_size
    return count
