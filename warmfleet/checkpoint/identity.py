"""A model's fingerprint: from its content alone, so that every copy has the same one."""

import hashlib

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.checkpoint.contents import Contents, sampled_contents, whole_contents
from warmfleet.checkpoint.files import read_json, vocabulary_files
from warmfleet.checkpoint.keys import Json
from warmfleet.checkpoint.source import Checkpoint, fetch_weights

WHOLE_MODEL_BYTES = 1 << 30  # `sampled_fingerprint` samples the tensors of a larger model.


def fingerprint(checkpoint: Checkpoint, contents: Contents | None = None) -> str:
    """Returns a digest of the config, the tokenizer and every byte of every tensor.

    It reads the tensors unless their `contents` are given. How they are split over files does not
    count. Batch jobs store it, so a model's must never change.
    """
    digest = hashlib.sha256(_description(checkpoint).encode())
    for path in vocabulary_files(checkpoint.folder):
        digest.update(path.read_bytes())
    tensors = fetch_weights(checkpoint)
    contents = contents or whole_contents(tensors)
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(contents[name])
    return digest.hexdigest()[:32]


def sampled_fingerprint(checkpoint: Checkpoint, contents: Contents) -> str:
    """Returns the fingerprint as batch states of version 1 hold it, and is good for nothing else.

    It differs from `fingerprint` only for a large model, in which it misses an edit to a few rows.
    """
    tensors = fetch_weights(checkpoint)
    if sum(tensor.num_bytes for tensor in tensors.values()) > WHOLE_MODEL_BYTES:
        contents = sampled_contents(tensors, contents)
    return fingerprint(checkpoint, contents)


def _description(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    raw = read_json(checkpoint.name, checkpoint.folder / "config.json") or {}
    if _was_served_at_first(raw, config):
        return _first_description(raw, config)
    return config.describe()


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
