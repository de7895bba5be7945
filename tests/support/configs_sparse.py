"""Tiny models of sparse and compressed attention, whose indexers drop keys within a short prompt.

An indexer has many heads, so that no two keys score exactly 0. transformers breaks a tie anyhow.
"""

_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_INDEXER = {"index_n_heads": 19, "index_head_dim": 20, "q_lora_rank": 28, "qk_rope_head_dim": 6}
_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# Neither rate divides a block of 16, and an entry of the second spans more than the window.
_V4 = {
    "num_hidden_layers": 3,
    "compress_ratios": [4, 0, 128, 0],
    "compress_rate_csa": 3,
    "compress_rate_hca": 18,
    "sliding_window": 11,
    "index_topk": 5,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "o_groups": 2,
    "o_lora_rank": 20,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 4,
    "num_hash_layers": 1,
    "swiglu_limit": 1.5,
    "rope_scaling": _YARN,
    "intermediate_size": 24,
}
_V32 = {
    "index_topk": 13,
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
CONFIGS = {
    "deepseek-v3.2": (
        "deepseek_v32",
        _INDEXER | _EXPERTS | _V32 | {"rope_scaling": _YARN | {"mscale": 1, "mscale_all_dim": 1}},
    ),
    "glm-5": ("glm_moe_dsa", _INDEXER | _EXPERTS | _V32 | {"indexer_types": ["full", "shared"]}),
    "deepseek-v4": ("deepseek_v4", _INDEXER | _EXPERTS | _V4),
}

# For the walk over config keys.
OTHER_VALUES = {
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
    "indexer_types": ["full", "full"],
}
NEEDS = {"compress_rates": {"compress_rate_csa": None, "compress_rate_hca": None}}
UNREAD_BY = {name: {"head_dim", "num_key_value_heads"} for name in ("deepseek_v32", "glm_moe_dsa")}
