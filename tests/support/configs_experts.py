"""Small configs of the families whose routing is more than the top of a softmax."""

_GLM = {"moe_intermediate_size": 24, "n_routed_experts": 12, "num_experts_per_tok": 3}
_GLM |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "head_dim": 24}
_GLM |= {"attention_bias": True, "use_qk_norm": True}
_MINIMAX = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 40}
_MINIMAX |= {"head_dim": 24, "rotary_dim": 12, "bos_token_id": 1, "eos_token_id": 2}
_NEXT = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 32}
_NEXT |= {"shared_expert_intermediate_size": 40, "full_attention_interval": 2}
_NEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_NEXT |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
_LLAMA_4 = {"num_local_experts": 5, "intermediate_size": 40, "intermediate_size_mlp": 72}
_LLAMA_4 |= {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "head_dim": 24}
_LLAMA_4 |= {"attention_chunk_size": 24, "floor_scale": 7, "attn_scale": 0.5}
CONFIGS = {
    "glm-4.5": ("glm4_moe", _GLM),
    "minimax-m2": ("minimax_m2", _MINIMAX),
    "qwen3-next": ("qwen3_next", _NEXT),
    "llama-4": ("llama4_text", _LLAMA_4),
}

WALKED = {"llama4": _LLAMA_4, "idefics3": {"model_type": "llama"}}
WALKED["glm4_moe"] = _GLM | {"partial_rotary_factor": 0.25}
WALKED["qwen3_next"] = _NEXT | {"mlp_only_layers": [0]}
WALKED["smolvlm"] = WALKED["idefics3"]
OTHER_VALUES = {"moe_layers": [0], "no_rope_layers": [0, 1]}
NOT_RUN = {"a prediction head, which drafts": r"num_mtp_layers|num_nextn_predict_layers"}
