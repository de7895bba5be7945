"""One rank's blocks as files: their format, and how a prefix is found among them.

A file holds a run of blocks, and is named after the first. So the files are a radix tree that needs
no catalogue: where a prompt leaves one run, its next hash names the next. No run crosses a multiple
of `run_blocks`, so a walk can begin at any of those. A window's or a state's blocks
for one block of tokens are one run.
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
from warmfleet.cache.prefixes import tail_hashes
from warmfleet.core.arrays import Bytes, Hashes
from warmfleet.core.errors import ConfigError
from warmfleet.core.spec import FleetSpec
from warmfleet.workers.kv.disk_directory import PAGE_BYTES, DiskDirectory
from warmfleet.workers.scheduler.transfers import Prefix

FORMAT_VERSION = 1  # It also rises when a release computes other keys and values from one model.
# The length of a run is part of the format.
RUN_BYTES = 8 * 2**20
MAX_RUN_BLOCKS = 64

_MAGIC = b"warmfKV\n"
_HEAD = struct.Struct("<8sII32sQ")  # magic, version, rank, identity, bytes of a block
_CHECKSUM_BYTES = 16
_NONE: Hashes = np.empty((0, 2), np.uint64)
_Listings = dict[bytes, Hashes]  # the hashes in each file that one call has opened, by its first


class BlockRun(NamedTuple):
    """The blocks of one file."""

    hashes: Hashes
    used_ns: int  # earlier than that of the runs before it, so that a prefix outlives its tail


class _NeededRun(NamedTuple):
    """One of the runs that a prefix consists of."""

    position: int  # in blocks of tokens
    hashes: Hashes
    is_stored: bool


class RunFiles:
    """Finds, reads and writes one rank's runs.

    Every call blocks. A file that cannot be read counts as a file that is not there.
    """

    def __init__(
        self, path: Path, max_bytes: int, spec: FleetSpec, block_bytes: int, rank: int = 0
    ) -> None:
        identity = spec.digest()
        self._groups = spec.groups
        self._span = spec.groups.span(spec.block_size)
        self._block_bytes = block_bytes
        self._rank = rank
        self._head = _HEAD.pack(_MAGIC, FORMAT_VERSION, rank, identity, block_bytes)
        self._run_blocks = max(1, min(RUN_BYTES // block_bytes, MAX_RUN_BLOCKS))
        self._max_blocks = max(self._run_blocks, spec.groups.tail_width)
        least = (self._size_of(self._max_blocks) + PAGE_BYTES) * spec.tensor_parallel_size
        if max_bytes < least:
            raise ConfigError(
                f"Option disk_cache_gb: one run of this model's blocks takes "
                f"{least / 2**30:.2g} GiB."
            )
        self.directory = DiskDirectory(path, f"v{FORMAT_VERSION}-{identity[:16].hex()}", max_bytes)

    def count_stored(self, questions: Sequence[tuple[Hashes, int]]) -> list[int]:
        """Returns, for each prompt, the longest stored prefix that the model could continue from.

        Each question is hashes, and the leading blocks that are held already. The answer is 0
        unless the disk has more than those.
        """
        listings: _Listings = {}
        return [self._count_stored(hashes, start, listings) for hashes, start in questions]

    def locate(self, prefix: Hashes, start: int) -> list[Hashes]:
        """Returns the runs with a prefix's last window or state, and its blocks from `start` on."""
        runs = list(self._tail_runs(prefix[-self._span :]))
        if self._groups.has_full:
            runs += [prefix[first:end] for first, end in self._walk(prefix, start, {})]
        return runs

    def list_missing(self, prefixes: Sequence[Prefix]) -> list[BlockRun]:
        """Returns the runs of these prefixes that are not stored. The others count as used now."""
        listings: _Listings = {}
        missing = []
        seen = set()
        now_ns = time.time_ns()
        for prefix in prefixes:
            for needed in self._cut(prefix, listings):
                name = needed.hashes[0].tobytes()
                used_ns = now_ns - 1000 * needed.position
                if not needed.is_stored:
                    listings[name] = needed.hashes  # Later prefixes count on it being written.
                    missing.append(BlockRun(needed.hashes, used_ns))
                elif name not in seen:
                    self.directory.touch(self._name_of(needed.hashes), used_ns)
                seen.add(name)
        return missing

    def write(self, run: BlockRun, data: Bytes) -> None:
        """Writes one file: a header, the hashes, the blocks and a checksum of all that."""
        top = self._head + run.hashes.tobytes()
        blocks = data.reshape(-1).data
        checksum = xxhash.xxh3_128(top)
        checksum.update(blocks)
        parts: list[bytes | memoryview] = [top, blocks, checksum.digest()]
        self.directory.write(self._name_of(run.hashes), parts, run.used_ns)

    def read(self, run: Hashes) -> Bytes | None:
        """Returns a run's blocks as [blocks, block_bytes], or None if they cannot be read.

        A damaged file is deleted, so that it gets written again.
        """
        name = self._name_of(run)
        with contextlib.suppress(OSError), self.directory.open(name) as (file, size):
            count = self._count_in(size)
            content = np.empty(size if count else 0, np.uint8)
            file.readinto(content.data)
            body = content[:-_CHECKSUM_BYTES]
            checksum = content[-_CHECKSUM_BYTES:].tobytes()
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
        def lacks_entry(block: int) -> bool:
            return not self._has_all(tail_hashes(self._groups, hashes[block][None]), listings)

        # A block that lacks its window or state rules out every end whose window it is in.
        while self._groups.tail_width and end > start:
            gap = next(filter(lacks_entry, range(max(0, end - self._span), end)), None)
            if gap is None:
                break
            end = gap
        return end if end > start else 0

    def _walk(self, hashes: Hashes, start: int, listings: _Listings) -> Iterator[tuple[int, int]]:
        """Yields the bounds of consecutive stored runs, from the one with `start`."""
        first = start - start % self._run_blocks
        while first < len(hashes):
            count = self._count_matching(hashes[first:], listings)
            if not count:
                return
            if first + count > start:
                yield first, first + count
            first += count

    def _cut(self, prefix: Prefix, listings: _Listings) -> Iterator[_NeededRun]:
        """Cuts a prefix into runs, along those that are stored already."""
        hashes = prefix.hashes
        first = 0
        while self._groups.has_full and first < len(hashes):
            rest = hashes[first : first - first % self._run_blocks + self._run_blocks]
            count = self._count_matching(rest, listings)
            run = rest[:count] if count else rest
            yield _NeededRun(first, run, is_stored=count > 0)
            first += len(run)
        for end in prefix.ends:
            for entry in self._tail_runs(hashes[max(0, end - self._span) : end]):
                yield _NeededRun(end, entry, self._has_all(entry, listings))

    def _tail_runs(self, hashes: Hashes) -> Iterator[Hashes]:
        """Yields the hashes of each block of tokens' window or state."""
        width = self._groups.tail_width
        if width:
            yield from tail_hashes(self._groups, hashes).reshape(-1, width, 2)

    def _has_all(self, hashes: Hashes, listings: _Listings) -> bool:
        return self._count_matching(hashes, listings) == len(hashes)

    def _count_matching(self, hashes: Hashes, listings: _Listings) -> int:
        """Counts the leading blocks that the file named after the first says that it has."""
        name = hashes[0].tobytes()
        if name not in listings:
            listings[name] = self._list(self._name_of(hashes))
        listed = listings[name][: len(hashes)]
        return int(np.argmin(np.append((listed == hashes[: len(listed)]).all(1), False)))

    def _list(self, name: str) -> Hashes:
        """Returns the hashes in a file's header, with no check of its blocks."""
        with contextlib.suppress(OSError), self.directory.open(name) as (file, size):
            count = self._count_in(size)
            wanted = _HEAD.size + count * HASH_BYTES
            top = file.read(wanted)
            if len(top) == wanted and top.startswith(self._head):
                return np.frombuffer(top[_HEAD.size :], np.uint64).reshape(-1, 2)
        return _NONE

    def _name_of(self, run: Hashes) -> str:
        return f"{run[0].tobytes().hex()}.{self._rank}.kv"

    def _size_of(self, num_blocks: int) -> int:
        return _HEAD.size + num_blocks * (HASH_BYTES + self._block_bytes) + _CHECKSUM_BYTES

    def _count_in(self, size: int) -> int:
        """Returns the number of blocks in a file of this size, or 0 if no whole file has it."""
        count, rest = divmod(size - self._size_of(0), HASH_BYTES + self._block_bytes)
        return count if 0 < count <= self._max_blocks and not rest else 0
