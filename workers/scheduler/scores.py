"""Keeps prompt tokens' log-probabilities beside their cached blocks."""

import functools
import itertools
from typing import Any

import numpy as np

from warmfleet.cache.hashing import HASH_BYTES
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import Hashes
from warmfleet.wire.generation import Logprobs

MAX_SCORE_BYTES = 64 * 2**20
_ENTRY_OVERHEAD_BYTES = 160  # of its key, its `bytes` object and its place in the dict


class ScoreCache:
    """Maps a block's hash to its tokens' scores, once a request has had them computed.

    A token's score depends on it and on those before it, and so does its block's hash. It comes
    from the logits of the token before, though. So a prompt with scores for n blocks can skip only
    n - 1: it needs the last logits of block n to score the next token.

    A prompt's `Logprobs` have no position for its first token, so token `i` is at `i - 1`.
    """

    def __init__(self, pool: BlockPool, block_size: int, max_bytes: int = MAX_SCORE_BYTES) -> None:
        self._pool = pool
        self._block_size = block_size
        self._max_bytes = max_bytes
        self._entries: dict[bytes, bytes] = {}  # oldest first; each is an array of `_layout`
        self.num_bytes = 0

    def count(self, hashes: Hashes, num_top: int) -> int:
        """Counts the leading blocks that have scores with at least `num_top` alternatives."""
        least = self._block_size * _layout(num_top).itemsize
        for index, key in enumerate(_keys(hashes)):
            if len(self._entries.get(key, b"")) < least:
                return index
        return len(hashes)

    def read(self, hashes: Hashes, into: Logprobs) -> None:
        """Copies the scores of leading blocks that `count` has counted into a prompt's."""
        num_top = into.num_alternatives
        start = 0
        entries = (self._entries[key] for key in _keys(hashes))
        for size, run in itertools.groupby(entries, len):
            num_kept = (size // self._block_size - 4) // 8
            scores = np.frombuffer(b"".join(run), _layout(num_kept))
            if not start:
                scores = scores[1:]
            positions = slice(start, start + len(scores))
            into.chosen[positions] = scores["chosen"]
            into.top_ids[positions] = scores["top_ids"][:, :num_top]
            into.top[positions] = scores["top"][:, :num_top]
            start = positions.stop

    def store(self, hashes: Hashes, scores: Logprobs, new: slice) -> None:
        """Keeps the blocks that the `new` positions of a prompt's scores have completed."""
        size = self._block_size
        first = (new.start + 1) // size
        end = (new.stop + 1) // size
        if first >= end:
            return
        packed = np.zeros((end - first) * size, _layout(scores.num_alternatives))
        positions = slice(max(0, first * size - 1), end * size - 1)
        scored = packed if first else packed[1:]
        scored["chosen"] = scores.chosen[positions]
        scored["top_ids"] = scores.top_ids[positions]
        scored["top"] = scores.top[positions]
        for key, block in zip(_keys(hashes[first:end]), packed.reshape(-1, size), strict=True):
            if len(self._entries.get(key, b"")) < block.nbytes:
                self._remove(key)
                self._entries[key] = block.tobytes()
                self.num_bytes += block.nbytes + _ENTRY_OVERHEAD_BYTES
        if len(self._entries) > 2 * self._pool.num_blocks or self.num_bytes > self._max_bytes:
            self._make_room()

    def sweep(self) -> int:
        """Drops the scores of blocks that the pool no longer has. Returns how many blocks."""
        if not self._entries:
            return 0
        keys = list(self._entries)
        hashes = np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 2).copy()
        gone = np.flatnonzero(self._pool.find(hashes) < 0).tolist()
        for index in gone:
            self._remove(keys[index])
        return len(gone)

    def _make_room(self) -> None:
        """Frees a good part of the room at once, since a sweep visits every entry."""
        self.sweep()
        for key in list(self._entries):
            if self.num_bytes <= self._max_bytes * 3 // 4:
                return
            self._remove(key)

    def _remove(self, key: bytes) -> None:
        entry = self._entries.pop(key, None)
        if entry is not None:
            self.num_bytes -= len(entry) + _ENTRY_OVERHEAD_BYTES


@functools.lru_cache(64)
def _layout(num_top: int) -> np.dtype[Any]:
    """Returns the record of one token's score."""
    shape = (num_top,)
    return np.dtype([("chosen", "f4"), ("top_ids", "i4", shape), ("top", "f4", shape)])


def _keys(hashes: Hashes) -> list[bytes]:
    keys: list[bytes] = np.frombuffer(hashes.tobytes(), f"V{HASH_BYTES}").tolist()
    return keys
