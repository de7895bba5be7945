"""Small configs of the families with latent attention. No size fills a vector or a tile."""

_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 14,
    "moe_intermediate_size": 24,
    "num_experts_per_tok": 2,
    "n_routed_experts": 6,
}
CONFIGS = {
    "deepseek-v3": (
        "deepseek_v3",
        _LATENT
        | {"q_lora_rank": 24, "first_k_dense_replace": 1, "n_group": 3, "topk_group": 2}
        | {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "rms_norm_eps": 0.01},
    ),
    "glm-4.7-flash": (
        "glm4_moe_lite",
        _LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
        | {"mlp_layer_types": ["sparse", "dense"]},
    ),
}
WALKED = {"kimi_k25": CONFIGS["deepseek-v3"][1] | {"model_type": "kimi_k2"}}
OTHER_VALUES = {"mlp_layer_types": ["dense", "dense"]}
# A latent serves every head.
UNREAD_BY = {name: {"num_key_value_heads"} for name in ("deepseek_v3", "glm4_moe_lite", "kimi_k25")}
NOT_RUN = {"Kimi's tower": r"projection_(hidden_size|layer_norm_eps)"}
