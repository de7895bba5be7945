"""Names each block of a prompt by a digest of everything up to its end."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from warmfleet.core.arrays import Hashes, Tokens
from warmfleet.core.memo import Memo

HASH_BYTES = 16
# The hashes of so many tokens are remembered together. For 512, hashlib would release the
# interpreter's lock, and a busy event loop would keep this thread waiting once for every run.
_RUN_TOKENS = 480
_TOKEN = np.dtype("<i4")
_WORD = np.dtype("<u8")


@dataclass(frozen=True, slots=True)
class Span:
    """Says that a prompt's keys and values depend on more than its token ids, from `start` on."""

    start: int  # the position of its first token
    digest: bytes  # names all that they depend on; two different spans never have the same


@dataclass(frozen=True, slots=True)
class PromptHashes:
    """Holds the hash chain of a prompt."""

    root: bytes  # where the chain starts: covers the fleet's spec and the scope, and no other span
    hashes: Hashes  # [full blocks, 2]


def scope_span(tenant: str, salt: str, adapter: str = "") -> Span:
    """Returns the span that covers a whole prompt. Prompts of different scopes share no block.

    `adapter` is the digest of a LoRA adapter's content, or empty for the model itself.
    """
    digest = _with_length(_encode(tenant)) + _with_length(_encode(salt))
    return Span(0, digest + _with_length(_encode(adapter)) if adapter else digest)


def hash_prompt(
    spec_digest: bytes,
    tokens: Tokens,
    spans: Sequence[Span],
    block_size: int,
    memo: Memo | None = None,
) -> PromptHashes:
    """Hashes each full block of a prompt, which is tokens and spans. The first span is its scope.

    The chain starts at the digest of the fleet's spec. A span's digest enters it just before the
    block that holds the span's first token, so it changes that block's hash and all later ones.
    With blocks of 16 tokens and spans at 0 and 40, the order is: spec, first span, block 0,
    block 1, second span, block 2.
    """
    assert spans[0].start == 0
    root = _enter_span(spec_digest, spans[0])
    if len(spans) == 1:
        return PromptHashes(root, hash_blocks(root, tokens, block_size, memo))
    spans_by_block: dict[int, list[Span]] = {0: []}
    for span in spans[1:]:
        spans_by_block.setdefault(span.start // block_size, []).append(span)
    bounds = [block * block_size for block in sorted(spans_by_block)]

    parent = root
    runs: list[Hashes] = []
    for start, end in itertools.pairwise([*bounds, len(tokens)]):
        parent = enter_spans(parent, spans_by_block[start // block_size])
        hashes = hash_blocks(parent, tokens[start:end], block_size, memo)
        runs.append(hashes)
        if len(hashes):
            parent = hashes[-1].tobytes()
    return PromptHashes(root, np.concatenate(runs))


def chain_root(spec_digest: bytes, tenant: str, salt: str, adapter: str = "") -> bytes:
    """Returns the root of every prompt of a scope."""
    return _enter_span(spec_digest, scope_span(tenant, salt, adapter))


def hash_blocks(
    parent: bytes, tokens: Tokens | Sequence[int], block_size: int, memo: Memo | None = None
) -> Hashes:
    """Returns one hash for each full block of `tokens`: [blocks, 2].

    `parent` is a `chain_root`, or `hashes[-1].tobytes()` to continue a chain. With a `memo`, a
    prefix that was hashed before costs one digest for each run of blocks, not one for each block.
    """
    assert len(parent) == HASH_BYTES
    data = np.asarray(tokens, _TOKEN).tobytes()
    block_bytes = block_size * _TOKEN.itemsize
    run_bytes = max(1, _RUN_TOKENS // block_size) * block_bytes
    chain = bytearray()
    start = 0
    # Only a whole run is likely to come again.
    while memo is not None and start + run_bytes <= len(data):
        run = data[start : start + run_bytes]
        digest = sha256(b"%b%d:%b" % (parent, block_size, run)).digest()
        hashes = memo.get("remembered_hashes", digest)
        if hashes is None:
            hashes = _hash_run(parent, run, block_bytes)
            memo.put("remembered_hashes", digest, hashes)
        chain += hashes
        parent = hashes[-HASH_BYTES:]
        start += run_bytes
    chain += _hash_run(parent, data[start:], block_bytes)
    return np.frombuffer(chain, _WORD).reshape(-1, 2)


def _hash_run(parent: bytes, data: bytes, block_bytes: int) -> bytes:
    chain = []
    for end in range(block_bytes, len(data) + 1, block_bytes):
        parent = sha256(parent + data[end - block_bytes : end]).digest()[:HASH_BYTES]
        chain.append(parent)
    return b"".join(chain)


def hash_next_blocks(parents: Hashes, tokens: Tokens) -> Hashes:
    """Continues many chains by one block each. `tokens` is [chains, block size]."""
    rows = np.hstack(
        (np.ascontiguousarray(parents, _WORD).view(_TOKEN), np.asarray(tokens, _TOKEN))
    )
    data = rows.tobytes()
    step = rows.shape[1] * _TOKEN.itemsize
    digests = [sha256(data[at : at + step]).digest() for at in range(0, len(data), step)]
    return np.frombuffer(b"".join(digests), _WORD).reshape(-1, 4)[:, :2].copy()


def enter_spans(parent: bytes, spans: Sequence[Span]) -> bytes:
    """Returns the parent that a block is hashed with, if these spans start in it."""
    for span in spans:
        parent = _enter_span(parent, span)
    return parent


def _enter_span(parent: bytes, span: Span) -> bytes:
    return sha256(_with_length(parent) + span.digest).digest()[:HASH_BYTES]


def _with_length(data: bytes) -> bytes:
    """Puts the length first, so that ("ab", "c") and ("a", "bc") give different bytes."""
    return len(data).to_bytes(8, "little") + data


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
