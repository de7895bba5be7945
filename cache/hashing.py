"""Names each block of a prompt by a digest of everything up to its end."""

import functools
from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from warmfleet.core.arrays import Hashes, Tokens

HASH_BYTES = 16
_RUN_TOKENS, _REMEMBERED_RUNS = 256, 2048  # 3 MB
_TOKEN = np.dtype("<i4")
_WORD = np.dtype("<u8")


def chain_root(spec_digest: bytes, tenant: str, salt: str, adapter: str = "") -> bytes:
    """The parent of a prompt's first block. Prompts with different roots share no block.

    `adapter` is the digest of one's content.
    """
    digest = sha256()
    for part in (spec_digest, *map(_encode, [tenant, salt] + [adapter] * bool(adapter))):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()[:HASH_BYTES]


def hash_blocks(parent: bytes, tokens: Tokens | Sequence[int], block_size: int) -> Hashes:
    """One hash for each full block of `tokens`.

    `parent` is a `chain_root`, or `hashes[-1].tobytes()` to continue a chain.
    """
    assert len(parent) == HASH_BYTES
    data = np.asarray(tokens, _TOKEN).tobytes()
    step = block_size * _TOKEN.itemsize
    run = max(1, _RUN_TOKENS // block_size) * step
    chain = bytearray()
    for start in range(0, len(data) - step + 1, run):
        part = data[start : start + run]
        hashes = (_remembered_run if len(part) == run else _hash_run)(parent, part, step)
        chain += hashes
        parent = hashes[-HASH_BYTES:]
    return np.frombuffer(chain, _WORD).reshape(-1, 2)


def _hash_run(parent: bytes, data: bytes, step: int) -> bytes:
    chain = []
    for end in range(step, len(data) + 1, step):
        parent = sha256(parent + data[end - step : end]).digest()[:HASH_BYTES]
        chain.append(parent)
    return b"".join(chain)


# A shared prefix is hashed once, too. The parent covers tenant and salt, so no other gains by it.
_remembered_run = functools.lru_cache(_REMEMBERED_RUNS)(_hash_run)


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
