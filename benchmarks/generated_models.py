"""Models of about 500M parameters with random weights, for kinds that have no small checkpoint."""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.shapes import write_tokenizer

# DeepSeek V3's heads, latent and routing, in a narrower and shorter model.
_LATENT = {"hidden_size": 1024, "num_hidden_layers": 14, "vocab_size": 32768}
_LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 384}
_LATENT |= {"intermediate_size": 4096, "first_k_dense_replace": 1, "moe_intermediate_size": 512}
_LATENT |= {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
_LATENT |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "num_nextn_predict_layers": 0}

# The shape of granite-4.0-h-350m, widened.
_HYBRID = {"hidden_size": 1024, "num_hidden_layers": 28, "vocab_size": 100352}
_HYBRID |= {"layer_types": (["mamba"] * 6 + ["attention"]) * 4, "position_embedding_type": "nope"}
_HYBRID |= {"num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True}
_HYBRID |= {"intermediate_size": 2560, "shared_intermediate_size": 2560}
_HYBRID |= {"num_local_experts": 0, "num_experts_per_tok": 0, "rms_norm_eps": 1e-5}
_HYBRID |= {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
_HYBRID |= {"attention_multiplier": 0.015625, "embedding_multiplier": 12}
_HYBRID |= {"residual_multiplier": 0.25, "logits_scaling": 3}

# The model type and the keys of config.json, by name.
GENERATED = {"latent": ("deepseek_v3", _LATENT), "mamba-hybrid": ("granitemoehybrid", _HYBRID)}


def generated_folder(name):
    """Has transformers write the model to the temporary folder, unless an earlier run has."""
    folder = Path(tempfile.gettempdir()) / f"warmfleet-generated-{name}"
    if not (folder / "tokenizer_config.json").exists():  # It is written last.
        import torch
        import transformers

        model_type, keys = GENERATED[name]
        config = transformers.AutoConfig.for_model(
            model_type, max_position_embeddings=32768, **keys
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        write_tokenizer(config.vocab_size, folder)
    return str(folder)
