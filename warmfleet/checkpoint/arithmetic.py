"""Names all that a model computes from, for keys and values that outlive their fleet."""

import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor

from warmfleet.checkpoint.identity import content_digest
from warmfleet.checkpoint.source import Checkpoint, fetch_weights

_READERS = 8


def arithmetic_digest(checkpoint: Checkpoint) -> str:
    """Unlike the fingerprint it reads every byte of the weights, and leaves out the tokenizer."""
    config = checkpoint.config
    described = f"{config.family.describe()} {config.dtype} {config.quantization}"
    digest = hashlib.sha256(described.encode())
    tensors = dict(sorted(fetch_weights(checkpoint).items()))
    with ThreadPoolExecutor(_READERS) as readers:
        contents = readers.map(functools.partial(content_digest, whole=True), tensors.values())
        for (name, tensor), content in zip(tensors.items(), contents, strict=True):
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode() + content)
    return digest.hexdigest()
