"""Small generated checkpoints of each family and format, written by transformers."""

import atexit
import functools
import importlib
import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB_SIZE = 259  # odd, so that two ranks split it unevenly

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Family, the type that is saved, and config.json's keys as published checkpoints spell them.
LLAMAS = {
    "llama-2": ("llama", torch.float16, {"num_key_value_heads": 4}),
    "llama-3": ("llama", torch.bfloat16, {"rope_theta": 500000.0}),
    "llama-3.1": ("llama", torch.bfloat16, {"rope_theta": 500.0, "rope_scaling": _LLAMA3_ROPE}),
    "linear-rope": ("llama", torch.float32, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "tied": ("llama", torch.bfloat16, {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "mistral": ("mistral", torch.bfloat16, {"sliding_window": 1024, "head_dim": 32}),
    "qwen2": ("qwen2", torch.bfloat16, {"sliding_window": 8, "use_sliding_window": False}),
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 32, "tie_word_embeddings": True}),
}
WINDOW = 24  # neither a multiple of a block, nor within one
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
_GRANITE |= {"logits_scaling": 2.0, "rms_norm_eps": 0.01, "tie_word_embeddings": True}
_GRANITE_4 = _GRANITE | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 80}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 48}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "sliding_window": WINDOW, "query_pre_attn_scalar": 20}
_GEMMA_4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW, "rms_norm_eps": 0.01}
_GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"]}
_QWEN_3_5 = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 32}
_QWEN_3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN_3_5 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
_OTHERS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "yarn": ("qwen3", {"head_dim": 32, "rope_scaling": _YARN, "hidden_act": "relu"}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.75, "pad_token_id": 0, "eos_token_id": 2}),
    "granite": ("granite", _GRANITE),
    "granite-4": (
        "granitemoehybrid",
        _GRANITE_4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "granite-moe": ("granitemoe", _GRANITE | _EXPERTS),
    "granite-shared": ("granitemoehybrid", _GRANITE_4 | _EXPERTS),
    "mixtral": ("mixtral", _EXPERTS),
    "qwen3-moe": ("qwen3_moe", _QWEN_EXPERTS | {"mlp_only_layers": [0]}),
    "mistral-window": ("mistral", {"sliding_window": WINDOW}),
    "qwen2-window": (
        "qwen2",
        {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "gemma-2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 9.0}),
    "gemma-3": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "rope_local_base_freq": 100.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma-4": (
        "gemma4_text",
        _GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": _GEMMA_4["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 9.0}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE},
    ),
    "gemma-4-moe": (
        "gemma4_text",
        _GEMMA_4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss": (
        "gpt_oss",
        _EXPERTS
        | {"intermediate_size": 64, "head_dim": 16, "sliding_window": WINDOW, "swiglu_limit": 2.0}
        | {"rope_scaling": _YARN | {"truncate": False}},
    ),
    "qwen3.5": ("qwen3_5_text", _QWEN_3_5),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        _QWEN_3_5 | _QWEN_EXPERTS | {"num_hidden_layers": 2, "shared_expert_intermediate_size": 48},
    ),
}
# A file `configs_*.py` beside this one adds its `CONFIGS`, which have the form of those above.
CONFIG_FILES = [
    importlib.import_module(f"support.{path.stem}")
    for path in sorted(Path(__file__).parent.glob("configs_*.py"))
]
for _file in CONFIG_FILES:
    _OTHERS |= _file.CONFIGS
FAMILIES = LLAMAS | {name: (kind, torch.bfloat16, keys) for name, (kind, keys) in _OTHERS.items()}
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_FLOAT8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
_FP8_MATRIX = re.compile(r"(_proj|_proj_qkvz|\.w[123])\.weight$")
FP8_FORMATS = {
    "tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "channel": {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": _FLOAT8}}},
    "block": {"quant_method": "fp8", "weight_block_size": [24, 40]},
}


_SESSION = tempfile.TemporaryDirectory(prefix="families-")
atexit.register(_SESSION.cleanup)


@functools.cache
def family_folder(name):
    """Written once for all tests, so none may change it."""
    return write_family(Path(_SESSION.name) / name, name)


def randomize(model):
    """So that every weight matters."""
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        is_gain = "norm" in key or key.endswith("scale")
        mean = -2.0 if key.endswith("A_log") else float(is_gain)  # A state should fade slowly.
        parameter.data.normal_(mean, 2.0 if key.endswith("sinks") else 0.2, generator=generator)
    for key, buffer in model.named_buffers():
        if key.endswith("tid2eid"):
            buffer.random_(0, model.config.n_routed_experts, generator=generator)
        if key.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
        if key.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.2, generator=generator)
    return model


def write_family(folder, name, max_shard_size="1GB", **changes):
    family, dtype, keys = FAMILIES[name]
    keys = SHAPE | keys | changes
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(keys)))
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    published = {"model_type": family, "architectures": [type(model).__name__], **keys}
    published["torch_dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(published))
    return str(folder)


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write_fp8(folder, kind, name="llama-3"):
    """An FP8 checkpoint, and its twin with the same values in float32."""
    narrow, wide = folder / "fp8", folder / "widened"
    widened = {}

    def quantize(tensors):
        for key in [key for key in tensors if _FP8_MATRIX.search(key)]:
            weight = tensors[key].float()
            height, width = {"tensor": weight.shape, "channel": (1, weight.shape[1])}.get(
                kind, (24, 40)
            )
            peaks = torch.nn.functional.max_pool2d(
                weight.abs()[None], (height, width), ceil_mode=True
            )
            scales = peaks[0] / 448
            each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
            each = each[: weight.shape[0], : weight.shape[1]]
            tensors[key] = (weight / each).to(torch.float8_e4m3fn)
            widened[key] = tensors[key].float() * each
            tensors[key + ("_scale_inv" if kind == "block" else "_scale")] = scales
            if kind == "tensor":
                tensors[key + "_scale"] = scales.reshape(())
                tensors[key.replace(".weight", ".input_scale")] = torch.tensor(0.1)

    write_family(narrow, name)
    edit_tensors(narrow, quantize)
    edit_config(narrow, quantization_config=FP8_FORMATS[kind])
    write_family(wide, name)
    edit_tensors(wide, lambda tensors: tensors.update(widened))
    return str(narrow), str(wide)


def trained(folder, target, but=("layer_scalar",)):
    """A copy with every tensor moved."""

    def change(tensors):
        generator = torch.Generator().manual_seed(1)
        for name, tensor in tensors.items():
            if not name.endswith(but):
                tensor += 0.1 * torch.randn(tensor.shape, generator=generator)

    edit_tensors(Path(shutil.copytree(folder, target)), change)
    return str(target)
