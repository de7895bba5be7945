"""What the walk over config keys needs for Qwen3-VL with experts."""

CONFIGS = {}
WALKED = {
    "qwen3_vl_moe": {
        "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]},
        "head_dim": 16,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [0],
    }
}
