"""Checkpoints in the shapes of published models, with random weights or with none.

The GPU benchmarks import this in vLLM's environment too, so it imports nothing of ours.
"""

import json
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

GROUP = 128  # the columns that share a scale, in the formats that have groups
WEIGHT_STD = 0.02
_DRAFT_VOCAB_SIZE = 32000
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "I32": 4, "I64": 8, "U8": 1}
_ROW_SCALES = {"type": "float", "num_bits": 8, "strategy": "channel"}
_QUANTIZATION_CONFIGS = {
    "fp8": {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _ROW_SCALES}},
    },
    "block-fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "format": "gptq_v2"},
}


class Experts(NamedTuple):
    count: int
    per_token: int
    size: int


@dataclass(frozen=True)
class ModelShape:
    family: str
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    is_tied: bool = False
    experts: Experts | None = None  # in place of each MLP
    weight_format: str = "bfloat16"


_LLAMA_8B = ModelShape("llama", 32, 4096, 14336, 32, 8, 128, 128256)
_QWEN_30B = ModelShape("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, False, Experts(128, 8, 768))
_REHEARSAL = ModelShape("qwen3", 2, 64, 128, 4, 2, 32, 2048, is_tied=True)
SHAPES = {
    "llama-8b": _LLAMA_8B,
    "qwen3-0.6b": ModelShape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, is_tied=True),
    "qwen3-30b-a3b": _QWEN_30B,
    # A CPU can run these two.
    "rehearsal": _REHEARSAL,
    "rehearsal-experts": replace(_REHEARSAL, family="qwen3_moe", experts=Experts(8, 2, 64)),
}


def shape_named(name):
    """Reads a name such as `llama-8b`, or `llama-8b+short+int4`.

    A short model has two layers. It launches every kernel that the whole model does, in the same
    form, and takes seconds to write and to load.
    """
    base, *changes = name.split("+")
    shape = SHAPES[base]
    for change in changes:
        if change == "short":
            shape = replace(shape, num_layers=2)
        elif change in _QUANTIZATION_CONFIGS:
            shape = replace(shape, weight_format=change)
        else:
            raise KeyError(change)
    return shape


def config_of(shape):
    config = {
        "model_type": shape.family,
        "architectures": [shape.family.title().replace("_", "") + "ForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": shape.num_layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.mlp_size,
        "hidden_act": "silu",
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.is_tied,
        "max_position_embeddings": 32768,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-6,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    if shape.experts:
        config["num_experts"] = shape.experts.count
        config["num_experts_per_tok"] = shape.experts.per_token
        config["moe_intermediate_size"] = shape.experts.size
        config["norm_topk_prob"] = True
    if shape.weight_format != "bfloat16":
        config["quantization_config"] = _QUANTIZATION_CONFIGS[shape.weight_format]
    return config


def write_model(shape, folder, is_hollow=False):
    """Writes the checkpoint a layer at a time, unless the folder has all of it already.

    A hollow one's weights are holes in its files, which read as zeros and take no room.
    """
    folder = Path(folder)
    index_file = folder / "model.safetensors.index.json"
    if index_file.exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(shape)))
    write_tokenizer(shape.vocab_size, folder)

    files = [_outer_tensors(shape)]
    files += [_layer_tensors(shape, index) for index in range(shape.num_layers)]
    num_bytes = sum(_num_bytes(*each) for tensors in files for each in tensors.values())
    if not is_hollow and num_bytes > shutil.disk_usage(folder).free:
        raise OSError(f"{folder} has no room for {num_bytes / 1e9:.0f} GB of weights.")
    weight_map = {}
    for number, tensors in enumerate(files, 1):
        path = folder / f"model-{number:05}-of-{len(files):05}.safetensors"
        if is_hollow:
            _write_hollow(tensors, path)
        else:
            _write_random(tensors, path, seed=number)
        weight_map |= dict.fromkeys(tensors, path.name)
    index_file.write_text(
        json.dumps({"metadata": {"total_size": num_bytes}, "weight_map": weight_map})
    )


def write_head(shape, folder, is_hollow=False):
    """Writes an EAGLE-3 head for a model of this shape. Returns the options that ask for it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    own = replace(shape, family="llama", num_layers=1, experts=None, weight_format="bfloat16")
    hidden = shape.hidden_size
    num_predicted = min(_DRAFT_VOCAB_SIZE, shape.vocab_size)
    taps = [0, shape.num_layers // 2, shape.num_layers - 1]
    keys = {"draft_vocab_size": num_predicted, "eagle_aux_hidden_state_layer_ids": taps}
    (folder / "config.json").write_text(json.dumps(config_of(own) | keys))

    tensors = {
        "fc.weight": ("BF16", (hidden, len(taps) * hidden)),
        "midlayer.hidden_norm.weight": ("BF16", (hidden,)),
        "norm.weight": ("BF16", (hidden,)),
        "lm_head.weight": ("BF16", (num_predicted, hidden)),
        "d2t": ("I64", (num_predicted,)),
    }
    for name, (kind, sizes) in _layer_tensors(own, 0).items():
        reads_embedding_too = name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
        stored = (sizes[0], 2 * hidden) if reads_embedding_too else sizes
        tensors[name.replace("model.layers.0", "midlayer")] = (kind, stored)
    if is_hollow:
        _write_hollow(tensors, folder / "model.safetensors")
    else:
        _write_random(tensors, folder / "model.safetensors", seed=0)
    return {"speculation": "auto", "speculative_config": {"method": "eagle3", "model": str(folder)}}


def write_tokenizer(vocab_size, folder):
    """Every token past the bytes is a word of its own."""
    import tokenizers

    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = ["<s>", "</s>", *sorted(level.alphabet())]
    words += [f"Ġ{number}x" for number in range(vocab_size - len(words))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    tokenizer.pre_tokenizer = level
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(words[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _outer_tensors(shape):
    """The type and the sizes of each tensor outside the layers, by its name."""
    table = ("BF16", (shape.vocab_size, shape.hidden_size))
    tensors = {
        "model.embed_tokens.weight": table,
        "model.norm.weight": ("BF16", (shape.hidden_size,)),
    }
    if not shape.is_tied:
        tensors["lm_head.weight"] = table
    return tensors


def _layer_tensors(shape, index):
    hidden = shape.hidden_size
    query_width = shape.num_heads * shape.head_size
    kv_width = shape.num_kv_heads * shape.head_size
    plain = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    if shape.family != "llama":
        plain |= {"self_attn.q_norm": (shape.head_size,), "self_attn.k_norm": (shape.head_size,)}
    projections = {
        "self_attn.q_proj": (query_width, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, query_width),
    }
    mlp_sizes = {"mlp": shape.mlp_size}
    if experts := shape.experts:
        plain["mlp.gate"] = (experts.count, hidden)
        mlp_sizes = {f"mlp.experts.{expert}": experts.size for expert in range(experts.count)}
    for mlp, size in mlp_sizes.items():
        projections[f"{mlp}.gate_proj"] = (size, hidden)
        projections[f"{mlp}.up_proj"] = (size, hidden)
        projections[f"{mlp}.down_proj"] = (hidden, size)

    prefix = f"model.layers.{index}"
    tensors = {f"{prefix}.{name}.weight": ("BF16", sizes) for name, sizes in plain.items()}
    for name, sizes in projections.items():
        for ending, tensor in _stored_as(shape.weight_format, *sizes).items():
            tensors[f"{prefix}.{name}.{ending}"] = tensor
    return tensors


def _stored_as(weight_format, height, width):
    """The tensors that hold one matrix."""
    num_groups = -(-width // GROUP)
    if weight_format == "fp8":
        return {"weight": ("F8_E4M3", (height, width)), "weight_scale": ("F32", (height, 1))}
    if weight_format == "block-fp8":
        scales = ("F32", (-(-height // GROUP), num_groups))
        return {"weight": ("F8_E4M3", (height, width)), "weight_scale_inv": scales}
    if weight_format == "int4":
        return {
            "qweight": ("I32", (width // 8, height)),
            "qzeros": ("I32", (num_groups, height // 8)),
            "scales": ("F16", (num_groups, height)),
        }
    return {"weight": ("BF16", (height, width))}


def _num_bytes(kind, sizes):
    return _ITEM_BYTES[kind] * math.prod(sizes)


def _write_hollow(tensors, path):
    header = {}
    end = 0
    for name, (kind, sizes) in tensors.items():
        start, end = end, end + _num_bytes(kind, sizes)
        header[name] = {"dtype": kind, "shape": sizes, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _write_random(tensors, path, seed):
    import torch
    from safetensors.torch import save_file

    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    drawing = {"generator": generator, "device": device}

    def draw(name, kind, sizes):
        if name.endswith("qzeros"):  # Each zero is 7 or 8, so that weights have a mean of 0.
            return torch.full(sizes, 0x78787878, dtype=torch.int32)
        if name == "d2t":  # A head then predicts the vocabulary's first tokens.
            return torch.zeros(sizes, dtype=torch.int64)
        if kind == "I32":
            return torch.randint(-(2**31), 2**31, sizes, dtype=torch.int32, **drawing)
        if kind == "F8_E4M3":
            return (64 * torch.randn(sizes, **drawing)).to(torch.float8_e4m3fn)
        if kind == "BF16" and len(sizes) > 1:
            return torch.randn(sizes, dtype=torch.bfloat16, **drawing).mul_(WEIGHT_STD)
        near_one = 0.75 + torch.rand(sizes, **drawing) / 2
        if kind == "F32":  # the scales of FP8 values
            return near_one * WEIGHT_STD / 64
        if kind == "F16":  # the scales of 4-bit codes, whose deviation is 4.6
            return (near_one * WEIGHT_STD / 4.6).half()
        return near_one.bfloat16()

    drawn = {name: draw(name, *tensor).cpu() for name, tensor in tensors.items()}
    save_file(drawn, path, metadata={"format": "pt"})
