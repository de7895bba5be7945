"""One rank's blocks as files: their format, and how a prefix is found among them.

A file holds a run of blocks, and is named after the first. So the files are a radix tree that needs
no catalogue: where a prompt leaves one run, its next hash names the next. No run crosses a multiple
of `run_blocks`, so a walk can begin at any of those. The lanes of one block of tokens are one run.
"""

import contextlib
import functools
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from warmfleet.cache.hashing import HASH_BYTES
from warmfleet.cache.prefixes import lane_hashes
from warmfleet.core.arrays import Bytes, Hashes
from warmfleet.core.errors import ConfigError
from warmfleet.core.spec import FleetSpec
from warmfleet.workers.kv.disk_directory import PAGE_BYTES, DiskDirectory
from warmfleet.workers.scheduler.transfers import Prefix

FORMAT_VERSION = 1  # It also rises when a release computes other keys and values from one model.
RUN_BYTES, MAX_RUN_BLOCKS = 8 * 2**20, 64  # These are part of the format.

_MAGIC = b"warmfKV\n"
_HEAD = struct.Struct("<8sII32sQ")  # magic, version, rank, identity, bytes of a block
_CHECKSUM_BYTES = 16
_NONE: Hashes = np.empty((0, 2), np.uint64)
_Listings = dict[bytes, Hashes]  # the hashes in each file that one call has opened, by its first


class BlockRun(NamedTuple):
    hashes: Hashes
    used_ns: int  # earlier than that of the runs before it, so that a prefix outlives its tail


class RunFiles:
    """Every call blocks. A file that cannot be read is a file that is not there."""

    def __init__(
        self, path: Path, max_bytes: int, spec: FleetSpec, block_bytes: int, rank: int = 0
    ) -> None:
        identity = spec.digest()
        self._groups, self._span = spec.groups, spec.groups.span(spec.block_size)
        self._block_bytes, self._rank = block_bytes, rank
        self._head = _HEAD.pack(_MAGIC, FORMAT_VERSION, rank, identity, block_bytes)
        self._run_blocks = max(1, min(RUN_BYTES // block_bytes, MAX_RUN_BLOCKS))
        self._max_blocks = max(self._run_blocks, spec.groups.num_lanes)
        least = (self._size_of(self._max_blocks) + PAGE_BYTES) * spec.tensor_parallel_size
        if max_bytes < least:
            raise ConfigError(
                f"Option disk_cache_gb: one run of this model's blocks takes "
                f"{least / 2**30:.2g} GiB."
            )
        self.directory = DiskDirectory(path, f"v{FORMAT_VERSION}-{identity[:16].hex()}", max_bytes)

    def count_stored(self, questions: Sequence[tuple[Hashes, int]]) -> list[int]:
        """For each prompt and the leading blocks that are held already: the longest prefix that
        the model could go on from, or 0.
        """
        listings: _Listings = {}
        return [self._count_stored(hashes, start, listings) for hashes, start in questions]

    def locate(self, prefix: Hashes, start: int) -> list[Hashes]:
        """The runs that hold the lanes which close a prefix, and its blocks from `start` on."""
        runs = list(self._rows(prefix[-self._span :]))
        if self._groups.has_full:
            runs += [prefix[first:end] for first, end in self._walk(prefix, start, {})]
        return runs

    def list_missing(self, prefixes: Sequence[Prefix]) -> list[BlockRun]:
        """The runs to write. Those that are there count as used now."""
        listings: _Listings = {}
        missing, seen, now_ns = [], set(), time.time_ns()
        for prefix in prefixes:
            for position, hashes, is_there in self._cut(prefix, listings):
                run, name = BlockRun(hashes, now_ns - 1000 * position), hashes[0].tobytes()
                if not is_there:
                    listings[name] = hashes
                    missing.append(run)
                elif name not in seen:
                    self.directory.touch(self._name_of(hashes), run.used_ns)
                seen.add(name)
        return missing

    def write(self, run: BlockRun, data: Bytes) -> None:
        top, blocks = self._head + run.hashes.tobytes(), data.reshape(-1).data
        checksum = xxhash.xxh3_128(top)
        checksum.update(blocks)
        parts = top, blocks, checksum.digest()
        self.directory.write(self._name_of(run.hashes), parts, run.used_ns)

    def read(self, run: Hashes) -> Bytes | None:
        """[blocks, block_bytes]. A damaged file is deleted, so that it gets written again."""
        name = self._name_of(run)
        with contextlib.suppress(OSError), self.directory.open(name) as (file, size):
            count = self._count_in(size)
            content = np.empty(size if count else 0, np.uint8)
            file.readinto(content.data)
            body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:].tobytes()
            if xxhash.xxh3_128_digest(body.data) != checksum:
                (self.directory.folder / name).unlink()
            elif body[: _HEAD.size + run.nbytes].tobytes() == self._head + run.tobytes():
                return body[_HEAD.size + count * HASH_BYTES :].reshape(count, -1)[: len(run)]
        return None

    def _count_stored(self, hashes: Hashes, start: int, listings: _Listings) -> int:
        end = len(hashes)
        if self._groups.has_full:
            end = max((last for _, last in self._walk(hashes, start, listings)), default=0)

        @functools.cache
        def lacks_lanes(block: int) -> bool:
            return not self._has_all(lane_hashes(self._groups, hashes[block][None]), listings)

        # A block without lanes rules out every end whose window it is in.
        while self._groups.num_lanes and end > start:
            gap = next(filter(lacks_lanes, range(max(0, end - self._span), end)), None)
            if gap is None:
                break
            end = gap
        return end if end > start else 0

    def _walk(self, hashes: Hashes, start: int, listings: _Listings) -> Iterator[tuple[int, int]]:
        """The bounds of the stored runs that follow each other, from the one with `start`."""
        first = start - start % self._run_blocks
        while first < len(hashes) and (count := self._count_matching(hashes[first:], listings)):
            if first + count > start:
                yield first, first + count
            first += count

    def _cut(self, prefix: Prefix, listings: _Listings) -> Iterator[tuple[int, Hashes, bool]]:
        """Each run that a prefix needs: its position, its hashes, and whether it is stored."""
        hashes, first = prefix.hashes, 0
        while self._groups.has_full and first < len(hashes):
            rest = hashes[first : first - first % self._run_blocks + self._run_blocks]
            count = self._count_matching(rest, listings)
            yield first, rest[: count or None], bool(count)
            first += count or len(rest)
        for end in prefix.ends:
            for row in self._rows(hashes[max(0, end - self._span) : end]):
                yield end, row, self._has_all(row, listings)

    def _rows(self, hashes: Hashes) -> Iterator[Hashes]:
        if width := self._groups.num_lanes:
            yield from lane_hashes(self._groups, hashes).reshape(-1, width, 2)

    def _has_all(self, hashes: Hashes, listings: _Listings) -> bool:
        return self._count_matching(hashes, listings) == len(hashes)

    def _count_matching(self, hashes: Hashes, listings: _Listings) -> int:
        """How many leading blocks the file named after the first says that it has."""
        if (name := hashes[0].tobytes()) not in listings:
            listings[name] = self._list(self._name_of(hashes))
        listed = listings[name][: len(hashes)]
        return int(np.argmin(np.append((listed == hashes[: len(listed)]).all(1), False)))

    def _list(self, name: str) -> Hashes:
        with contextlib.suppress(OSError), self.directory.open(name) as (file, size):
            count = self._count_in(size)
            top = file.read(wanted := _HEAD.size + count * HASH_BYTES)
            if len(top) == wanted and top.startswith(self._head):
                return np.frombuffer(top[_HEAD.size :], np.uint64).reshape(-1, 2)
        return _NONE

    def _name_of(self, run: Hashes) -> str:
        return f"{run[0].tobytes().hex()}.{self._rank}.kv"

    def _size_of(self, num_blocks: int) -> int:
        return _HEAD.size + num_blocks * (HASH_BYTES + self._block_bytes) + _CHECKSUM_BYTES

    def _count_in(self, size: int) -> int:
        """The blocks in a file of this size; 0 if no whole file has it."""
        count, rest = divmod(size - self._size_of(0), HASH_BYTES + self._block_bytes)
        return count if 0 < count <= self._max_blocks and not rest else 0
