"""Small generated checkpoints of each family and format, written by transformers."""

import json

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
FAMILIES = {
    "llama-2": ("llama", torch.float16, {"num_key_value_heads": 4}),
    "llama-3": ("llama", torch.bfloat16, {"rope_theta": 500000.0}),
    "llama-3.1": ("llama", torch.bfloat16, {"rope_theta": 500.0, "rope_scaling": _LLAMA3_ROPE}),
    "linear-rope": ("llama", torch.float32, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "tied": ("llama", torch.bfloat16, {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "mistral": ("mistral", torch.bfloat16, {"sliding_window": 1024, "head_dim": 32}),
    "qwen2": ("qwen2", torch.bfloat16, {"sliding_window": 8, "use_sliding_window": False}),
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 32, "tie_word_embeddings": True}),
}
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
FP8_FORMATS = {
    "tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "channel": {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": _FLOAT8}}},
    "block": {"quant_method": "fp8", "weight_block_size": [24, 40]},
}


def write_family(folder, name, max_shard_size="1GB"):
    family, dtype, keys = FAMILIES[name]
    keys = SHAPE | keys
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(keys)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in key), 0.2, generator=generator)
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


def write_fp8(folder, kind):
    """An FP8 checkpoint, and its twin with the same values in float32."""
    narrow, wide = folder / "fp8", folder / "widened"
    widened = {}

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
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

    write_family(narrow, "llama-3")
    edit_tensors(narrow, quantize)
    edit_config(narrow, quantization_config=FP8_FORMATS[kind])
    write_family(wide, "llama-3")
    edit_tensors(wide, lambda tensors: tensors.update(widened))
    return str(narrow), str(wide)
