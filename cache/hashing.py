"""Names each block of a prompt by a digest of everything up to its end."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from warmfleet.core.arrays import Hashes, Tokens

HASH_BYTES = 16
_TOKEN = np.dtype("<i4")
_WORD = np.dtype("<u8")


def chain_root(spec_digest: bytes, tenant: str, salt: str) -> bytes:
    """The parent of a prompt's first block. Prompts with different roots share no block."""
    digest = sha256()
    for part in (spec_digest, _encode(tenant), _encode(salt)):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()[:HASH_BYTES]


def hash_blocks(parent: bytes, tokens: Tokens | Sequence[int], block_size: int) -> Hashes:
    """One hash for each full block of `tokens`.

    `parent` is a `chain_root`, or `hashes[-1].tobytes()` to continue a chain.
    """
    assert len(parent) == HASH_BYTES
    data = np.asarray(tokens, _TOKEN).tobytes()
    step = block_size * _TOKEN.itemsize
    chain = bytearray()
    for end in range(step, len(data) + 1, step):
        parent = sha256(parent + data[end - step : end]).digest()[:HASH_BYTES]
        chain += parent
    return np.frombuffer(chain, _WORD).reshape(-1, 2)


def hash_next_blocks(parents: Hashes, tokens: Tokens) -> Hashes:
    """Continues many chains by one block each. `tokens` is [chains, block size]."""
    rows = np.hstack(
        (np.ascontiguousarray(parents, _WORD).view(_TOKEN), np.asarray(tokens, _TOKEN))
    )
    data, step = rows.tobytes(), rows.shape[1] * _TOKEN.itemsize
    digests = [sha256(data[at : at + step]).digest() for at in range(0, len(data), step)]
    return np.frombuffer(b"".join(digests), _WORD).reshape(-1, 4)[:, :2].copy()


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
