"""Names a model by its content alone, so that every copy of it has the same names.

- `fingerprint` covers the config, the tokenizer and the weights. Workers of a fleet must agree
  on it, and batch jobs store it.
- `arithmetic_digest` leaves out the tokenizer. The disk tier's files are found by it.

Users keep both, so neither may change for a model that a release has served.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import xxhash

from warmfleet.models.checkpoint import Checkpoint, fetch_weights
from warmfleet.models.config import ModelConfig
from warmfleet.models.files import read_json, vocabulary_files
from warmfleet.models.keys import Json
from warmfleet.models.tensors import StoredTensor

Contents: TypeAlias = Mapping[str, bytes]  # a digest for each tensor, by its name

WHOLE_MODEL_BYTES = 1 << 30  # `sampled_fingerprint` samples the tensors of a larger model.

_NUM_READERS = 8
_READ_BYTES = 1 << 20
_NUM_SAMPLES = 16
_SAMPLE_BYTES = 16 << 10


def whole_contents(tensors: Mapping[str, StoredTensor]) -> Contents:
    """Reads every byte of the tensors, on several threads."""
    with ThreadPoolExecutor(_NUM_READERS) as readers:
        digests = readers.map(_whole_digest, tensors.values())
        return dict(zip(tensors, digests, strict=True))


def sampled_contents(tensors: Mapping[str, StoredTensor], whole: Contents) -> Contents:
    """Reads evenly spaced samples of each large tensor. A small one keeps its digest in `whole`."""
    sampled = {
        name: _sampled_digest(tensor)
        for name, tensor in tensors.items()
        if tensor.num_bytes > _NUM_SAMPLES * _SAMPLE_BYTES
    }
    return {**whole, **sampled}


def _whole_digest(tensor: StoredTensor) -> bytes:
    return _digest(tensor, range(0, tensor.num_bytes, _READ_BYTES), _READ_BYTES)


def _sampled_digest(tensor: StoredTensor) -> bytes:
    last = tensor.num_bytes - _SAMPLE_BYTES
    starts = (last * index // (_NUM_SAMPLES - 1) for index in range(_NUM_SAMPLES))
    return _digest(tensor, starts, _SAMPLE_BYTES)


def _digest(tensor: StoredTensor, starts: Iterable[int], max_bytes: int) -> bytes:
    """Digests up to `max_bytes` of a tensor from each of `starts`."""
    digest = xxhash.xxh3_128()
    with tensor.opened() as file:
        for start in starts:
            num_bytes = min(max_bytes, tensor.num_bytes - start)
            digest.update(os.pread(file.fileno(), num_bytes, tensor.offset + start))
    return digest.digest()


def arithmetic_digest(checkpoint: Checkpoint, contents: Contents | None = None) -> str:
    """Returns a digest of the config and the weights, which it reads unless `contents` is given.

    Unlike the fingerprint it leaves out the tokenizer. The disk tier's files are found by it, so a
    model's must never change.
    """
    digest = hashlib.sha256(checkpoint.config.describe().encode())
    tensors = fetch_weights(checkpoint)
    contents = contents or whole_contents(tensors)
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode() + contents[name])
    return digest.hexdigest()


def fingerprint(checkpoint: Checkpoint, contents: Contents | None = None) -> str:
    """Returns a digest of the config, the tokenizer and every byte of every tensor.

    It reads the tensors unless their `contents` are given. How they are split over files does not
    count. Batch jobs store it, so a model's must never change.
    """
    digest = hashlib.sha256(_description(checkpoint).encode())
    if checkpoint.pooling is not None:
        digest.update(checkpoint.pooling.describe().encode())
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
    """Returns the config as the fingerprint covers it."""
    config = checkpoint.config
    raw = read_json(checkpoint.name, checkpoint.folder / "config.json") or {}
    if _was_served_at_first(raw, config):
        return _first_description(raw, config)
    return config.describe()


def _was_served_at_first(raw: Json, config: ModelConfig) -> bool:
    """Says whether release 0.1.0 served this model, and so gave it its fingerprint."""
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
    """Returns the `repr` of the config as release 0.1.0 parsed it.

    That release served a model with a window only up to the window's length.
    """
    family = raw["model_type"]
    shape = config.attentions[0]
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
        "fp8_block": config.quantization.block if config.quantization else None,
    }
    fields = ", ".join(f"{key}={value!r}" for key, value in values.items())
    return f"ModelConfig({fields})"
