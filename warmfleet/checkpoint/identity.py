"""A model's fingerprint: from its content alone, so that every copy has the same one."""

import hashlib
import os

import xxhash

from warmfleet.checkpoint.files import vocabulary_files
from warmfleet.checkpoint.source import Checkpoint, fetch_weights
from warmfleet.checkpoint.tensors import StoredTensor

WHOLE_MODEL_BYTES = 1 << 30  # A larger model's tensors are sampled.
_NUM_SAMPLES = 16
_SAMPLE_BYTES = 16 << 10
_READ_BYTES = 1 << 20


def fingerprint(checkpoint: Checkpoint) -> str:
    """Covers config, tokenizer and each tensor, however the tensors are split over files.

    Batch jobs store it, so a model's must never change, and neither must `repr(ModelConfig)`.
    """
    digest = hashlib.sha256(repr(checkpoint.config).encode())
    for path in vocabulary_files(checkpoint.folder):
        digest.update(path.read_bytes())
    tensors = fetch_weights(checkpoint)
    whole = sum(tensor.num_bytes for tensor in tensors.values()) <= WHOLE_MODEL_BYTES
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(_content_digest(tensor, whole))
    return digest.hexdigest()[:32]


def _content_digest(tensor: StoredTensor, whole: bool) -> bytes:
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
