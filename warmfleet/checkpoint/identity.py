"""A model's fingerprint: from its content alone, so that every copy has the same one."""

import hashlib
import os

import xxhash

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.checkpoint.files import read_json, vocabulary_files
from warmfleet.checkpoint.keys import Json
from warmfleet.checkpoint.source import Checkpoint, fetch_weights
from warmfleet.checkpoint.tensors import StoredTensor

WHOLE_MODEL_BYTES = 1 << 30  # A larger model's tensors are sampled.
_NUM_SAMPLES = 16
_SAMPLE_BYTES = 16 << 10
_READ_BYTES = 1 << 20


def fingerprint(checkpoint: Checkpoint) -> str:
    """Covers config, tokenizer and each tensor, however the tensors are split over files.

    Batch jobs store it, so a model's must never change.
    """
    digest = hashlib.sha256(_description(checkpoint).encode())
    for path in vocabulary_files(checkpoint.folder):
        digest.update(path.read_bytes())
    tensors = fetch_weights(checkpoint)
    whole = sum(tensor.num_bytes for tensor in tensors.values()) <= WHOLE_MODEL_BYTES
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(content_digest(tensor, whole))
    return digest.hexdigest()[:32]


def _description(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    raw = read_json(checkpoint.name, checkpoint.folder / "config.json") or {}
    if _was_served_at_first(raw, config):
        return _first_description(raw, config)
    return f"{config.family.describe()} {config.dtype} {config.quantization}"


def _was_served_at_first(raw: Json, config: ModelConfig) -> bool:
    """By release 0.1.0."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    return (
        raw.get("model_type") in ("llama", "mistral", "qwen2", "qwen3")
        and raw.get("hidden_act") in (None, "silu", "swish")
        and not (raw.get("attention_bias") or raw.get("mlp_bias"))
        and all(keys.get("partial_rotary_factor") in (None, 1) for keys in (raw, rope))
        and (rope.get("rope_type") or rope.get("type")) in (None, "default", "linear", "llama3")
        and (config.quantization is None or config.quantization.method == "fp8")
    )


def _first_description(raw: Json, config: ModelConfig) -> str:
    """As release 0.1.0 wrote it, which served a model with a window only up to that length."""
    family, shape = raw["model_type"], config.attentions[0]
    window = None
    if family == "mistral" or raw.get("use_sliding_window"):
        window = raw.get("sliding_window", None if family == "llama" else 4096)
    window = int(window) if window and int(window) < config.max_positions else None
    values = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.layers[0].mlp_size,
        "num_layers": config.num_layers,
        "num_heads": shape.num_heads,
        "num_kv_heads": shape.num_kv_heads,
        "head_size": shape.head_size,
        "max_positions": window or config.max_positions,
        "norm_eps": config.norm_eps,
        "rope_frequencies": shape.rope.frequencies,
        "tied_embeddings": config.tied_embeddings,
        "qkv_bias": family == "qwen2",
        "qk_norm": family == "qwen3",
        "dtype": config.dtype,
        "sliding_window": window,
        "fp8_block": config.quantization and config.quantization.block,
    }
    return f"ModelConfig({', '.join(f'{key}={value!r}' for key, value in values.items())})"


def content_digest(tensor: StoredTensor, whole: bool) -> bytes:
    size = tensor.num_bytes
    if whole or size <= _NUM_SAMPLES * _SAMPLE_BYTES:
        spans = [(at, min(_READ_BYTES, size - at)) for at in range(0, size, _READ_BYTES)]
    else:
        last = size - _SAMPLE_BYTES
        spans = [(last * i // (_NUM_SAMPLES - 1), _SAMPLE_BYTES) for i in range(_NUM_SAMPLES)]
    digest = xxhash.xxh3_128()
    with tensor.path.open("rb", buffering=0) as file:
        for start, length in spans:
            digest.update(os.pread(file.fileno(), length, tensor.offset + start))
    return digest.digest()
