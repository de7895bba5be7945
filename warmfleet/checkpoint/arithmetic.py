"""Names all that a model computes from, for keys and values that outlive their fleet."""

import hashlib

from warmfleet.checkpoint.contents import Contents, whole_contents
from warmfleet.checkpoint.source import Checkpoint, fetch_weights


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
