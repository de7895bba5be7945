"""The models that tests run."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

from warmfleet.core.options import DEFAULT_MODEL


@functools.cache
def real_model():
    return snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors"])


def write_tiny_llama(folder, seed=0):
    """Its weights are large enough that every token of the context changes the next one."""
    real = Path(real_model())
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]:
        shutil.copyfile(real / name, folder / name)
    config = json.loads((real / "config.json").read_text())
    config.update(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        tie_word_embeddings=False,
        torch_dtype="float32",
    )
    (folder / "config.json").write_text(json.dumps(config))

    vocabulary = (config["vocab_size"], 64)
    shapes = {"model.embed_tokens": vocabulary, "lm_head": vocabulary, "model.norm": (64,)}
    for layer in range(2):
        for name, shape in {
            "input_layernorm": (64,),
            "self_attn.q_proj": (128, 64),
            "self_attn.k_proj": (64, 64),
            "self_attn.v_proj": (64, 64),
            "self_attn.o_proj": (64, 128),
            "post_attention_layernorm": (64,),
            "mlp.gate_proj": (128, 64),
            "mlp.up_proj": (128, 64),
            "mlp.down_proj": (64, 128),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    rng = np.random.default_rng(seed)
    weights = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
