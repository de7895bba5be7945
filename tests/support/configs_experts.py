"""Small configs of the families whose routing is more than the top of a softmax."""

_GLM = {"moe_intermediate_size": 24, "n_routed_experts": 12, "num_experts_per_tok": 3}
_GLM |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "head_dim": 24}
_GLM |= {"attention_bias": True, "use_qk_norm": True}
CONFIGS = {"glm-4.5": ("glm4_moe", _GLM)}
