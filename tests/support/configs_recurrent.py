"""Tiny models with Mamba-2 or short convolutions, whose sizes fill no vector."""

_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
_GRANITE |= {"rms_norm_eps": 0.01, "tie_word_embeddings": True, "shared_intermediate_size": 80}
_NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 5, "n_groups": 2}
_NEMOTRON |= {"ssm_state_size": 7, "layer_norm_epsilon": 0.01, "chunk_size": 16}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LFM2 |= {"norm_eps": 0.01}

CONFIGS = {
    # It has one group, so that two ranks share its norm.
    "granite-4-h": (
        "granitemoehybrid",
        _GRANITE
        | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
        | {"mamba_n_heads": 4, "mamba_d_state": 18, "mamba_proj_bias": True}
        | {"mamba_chunk_size": 16, "num_local_experts": 0},
    ),
    "nemotron-3": (
        "nemotron_h",
        _NEMOTRON
        | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-*ME", "moe_latent_size": 24}
        | {"n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 2.5}
        | {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 36},
    ),
    "lfm2": ("lfm2", _LFM2 | {"conv_bias": True, "block_multiple_of": 24}),
    "lfm2-moe": (
        "lfm2_moe",
        _LFM2
        | {"num_dense_layers": 2, "num_experts": 5, "num_experts_per_tok": 2, "conv_L_cache": 4}
        | {"moe_intermediate_size": 24, "routed_scaling_factor": 1.5},
    ),
}

# For `tests/models/test_config_keys.py`.
WALKED = {
    "granitemoehybrid": CONFIGS["granite-4-h"][1]
    | {"num_local_experts": 5, "intermediate_size": 48, "position_embedding_type": "rope"}
}
_STEP_LIMITS = [0.3, 0.5]
OTHER_VALUES = {
    "time_step_limit": _STEP_LIMITS,
    "mamba_hidden_act": "gelu",
    "mlp_hidden_act": "gelu",
    "full_attn_idxs": [0],
    "mtp_layers_block_type": ["full_attention"],
}
NEEDS = {"full_attn_idxs": {"layer_types": None}}
UNREAD_BY = {
    "granitemoehybrid": {"mamba_chunk_size"},
    "nemotron_h": {
        *("chunk_size", "expand", "hidden_dropout", "mamba_proj_bias", "mamba_ssm_cache_dtype"),
        *("moe_shared_expert_overlap", "n_shared_experts", "num_logits_to_keep"),
        *("num_hidden_layers", "num_nextn_predict_layers", "mtp_layers_block_type"),
        *("rescale_prenorm_residual", "residual_in_fp32", "use_mamba_kernels"),
        *("time_step_floor", "time_step_max", "time_step_min", "rope_scaling", "rope_theta"),
    },
}
