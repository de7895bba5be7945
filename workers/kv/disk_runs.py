"""One rank's blocks as files: their format, and how a prefix is found among them.

A file holds a run of blocks, and is named after the first. So the files are a radix tree that needs
no catalogue: where a prompt leaves one run, its next hash names the next. No run crosses a multiple
of `run_blocks`, so a walk can begin at any of those. A window's or a state's blocks
for one block of tokens are one run.
"""

import contextlib
import functools
import io
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from warmfleet.cache.events import DISK_REMOVED, DISK_STORED, CacheEvents
from warmfleet.cache.hashing import HASH_BYTES
from warmfleet.cache.prefixes import tail_hashes
from warmfleet.core.arrays import Bytes, Hashes
from warmfleet.core.errors import ConfigError
from warmfleet.core.ownership import Owner
from warmfleet.core.spec import FleetSpec
from warmfleet.workers.kv.disk_directory import PAGE_BYTES, DiskDirectory
from warmfleet.workers.kv.disk_format import (
    FORMAT_VERSION,
    HEADER_BYTES,
    MAX_HEADER_BYTES,
    OWNERLESS_VERSION,
    Deletion,
    DeletionTable,
    FileOrigin,
    HeaderFormat,
    read_provenance,
)
from warmfleet.workers.scheduler.transfers import Prefix

# The length of a run is part of the format.
RUN_BYTES = 8 * 2**20
MAX_RUN_BLOCKS = 64
MAX_ANNOUNCED_BLOCKS = 2**18  # of those that were there before

_MAX_UNSENT_FILES = 2**16  # whose events wait to be taken; the oldest are lost
_CHECKSUM_BYTES = 16
_NONE: Hashes = np.empty((0, 2), np.uint64)
_Listings = dict[bytes, Hashes]  # the hashes in each file that one call has opened, by its first


class BlockRun(NamedTuple):
    """The blocks of one file."""

    hashes: Hashes
    used_ns: int  # earlier than that of the runs before it, so that a prefix outlives its tail
    owner: Owner
    arrived_s: float  # as its prefix has it


class DeletedFiles(NamedTuple):
    """What came of deleting some owners' files."""

    num_owned: int
    num_ownerless: int  # of format 1, or with a damaged header: they may have been theirs
    used_bytes: int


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
        # Fleets with a prediction head and without share their files, and so cut runs alike.
        model_bytes = block_bytes - spec.head_bytes
        self._headers = HeaderFormat(identity, rank, model_bytes, spec.head_digest, spec.head_bytes)
        self._run_blocks = max(1, min(RUN_BYTES // model_bytes, MAX_RUN_BLOCKS))
        self._max_blocks = max(self._run_blocks, spec.groups.tail_width)
        largest = MAX_HEADER_BYTES + self._max_blocks * (HASH_BYTES + block_bytes) + _CHECKSUM_BYTES
        least = (largest + PAGE_BYTES) * spec.tensor_parallel_size
        if max_bytes < least:
            raise ConfigError(
                f"Option disk_cache_gb: one run of this model's blocks takes "
                f"{least / 2**30:.2g} GiB."
            )
        # What placement should hear of, file by file. Only rank 0 reports.
        self.events: deque[CacheEvents] = deque(maxlen=0 if rank else _MAX_UNSENT_FILES)
        self.directory = DiskDirectory(
            path,
            f"v{FORMAT_VERSION}-{identity[:16].hex()}",
            max_bytes,
            older_folder_name=f"v{OWNERLESS_VERSION}-{identity[:16].hex()}",
            before_deleting=self._note_removed,
        )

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
                    missing.append(BlockRun(needed.hashes, used_ns, prefix.owner, prefix.arrived_s))
                elif name not in seen:
                    self.directory.touch(self._name_of(needed.hashes), used_ns)
                seen.add(name)
        return missing

    def write(self, run: BlockRun, data: Bytes, unix_offset_s: float) -> None:
        """Writes one file: a header, the hashes, the blocks and a checksum of all that.

        `unix_offset_s` is how far Unix time is ahead of the engine's clock.
        """
        provenance = FileOrigin(run.owner, run.arrived_s + unix_offset_s)
        top = self._headers.pack(provenance) + run.hashes.tobytes()
        blocks = data.reshape(-1).data
        checksum = xxhash.xxh3_128(top)
        checksum.update(blocks)
        parts: list[bytes | memoryview] = [top, blocks, checksum.digest()]
        self.directory.write(self._name_of(run.hashes), parts, run.used_ns)
        self._note(run.hashes, DISK_STORED)

    def read(self, run: Hashes) -> Bytes | None:
        """Returns a run's blocks as [blocks, block_bytes], or None if they cannot be read.

        A damaged file is deleted, so that it gets written again.
        """
        name = self._name_of(run)
        with contextlib.suppress(OSError), self.directory.open(name) as (file, size):
            listed = self._read_hashes(file, size)
            if listed[: len(run)].tobytes() != run.tobytes():
                return None
            blocks_at = file.tell()
            content = np.empty(size, np.uint8)
            file.seek(0)
            file.readinto(content.data)
            body = content[:-_CHECKSUM_BYTES]
            checksum = content[-_CHECKSUM_BYTES:].tobytes()
            if xxhash.xxh3_128_digest(body.data) == checksum:
                self._note(listed, DISK_STORED)  # Another fleet may have written it.
                blocks = body[blocks_at:].reshape(len(listed), -1)[: len(run)]
                return self._fitted(blocks, body[:MAX_HEADER_BYTES].tobytes())
            self.directory.delete(Path(file.name))
        return None

    def announce(self) -> None:
        """Adds events for the files that were used last, for a controller that knows of none."""
        listings = []
        num_blocks = 0
        for name in self.directory.list_own_names():
            if num_blocks >= MAX_ANNOUNCED_BLOCKS:
                break
            if name.endswith(f".{self._rank}.kv"):
                listings.append(self._list(name))
                num_blocks += len(listings[-1])
        for listed in reversed(listings):
            self._note(listed, DISK_STORED)

    def delete_owned(self, deletions: Sequence[Deletion]) -> DeletedFiles:
        """Deletes the files that these pick, of every model, and all files that name no owner.

        It raises `OSError` if one cannot be read or deleted, after it has tried all the others.
        """
        table = DeletionTable(deletions)
        num_owned = num_ownerless = 0
        failure: OSError | None = None
        for path in self.directory.list_all_files():
            try:
                with path.open("rb", buffering=0) as file:
                    top = file.read(HEADER_BYTES)
                provenance = read_provenance(top)
                if provenance is not None:
                    num_owned += table.picks(provenance) and self.directory.delete(path)
                # A file that another worker has only just begun is blank, and may be anyone's.
                elif any(top) or path.suffix != ".tmp":
                    num_ownerless += self.directory.delete(path)
            except FileNotFoundError:
                continue  # Another worker was faster.
            except OSError as error:
                failure = error
        if failure is not None:
            raise failure
        self.directory.recount()
        return DeletedFiles(num_owned, num_ownerless, self.directory.used_bytes)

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

    def _fitted(self, blocks: Bytes, top: bytes) -> Bytes | None:
        """Returns a file's blocks as our pool holds them.

        Where the file lacks our head's data they get zeros. That head then guesses worse after this
        prefix, which changes no answer.
        """
        layout = self._headers.measure(top)
        if layout is None:
            return None
        usable = blocks[:, : layout.usable_bytes]
        if layout.usable_bytes == self._block_bytes:
            return np.ascontiguousarray(usable)
        return np.pad(usable, [(0, 0), (0, self._block_bytes - layout.usable_bytes)])

    def _list(self, name: str) -> Hashes:
        """Returns the hashes in a file's header, with no check of its blocks."""
        with contextlib.suppress(OSError), self.directory.open(name) as (file, size):
            return self._read_hashes(file, size)
        return _NONE

    def _read_hashes(self, file: io.BufferedReader, size: int) -> Hashes:
        """Reads up to a file's blocks. Returns no hashes if it is not ours, or is not whole."""
        layout = self._headers.measure(file.read(MAX_HEADER_BYTES))
        if layout is None:
            return _NONE
        header_bytes = layout.header_bytes
        count, rest = divmod(size - header_bytes - _CHECKSUM_BYTES, HASH_BYTES + layout.block_bytes)
        if rest or not 0 < count <= self._max_blocks:
            return _NONE
        file.seek(header_bytes)
        data = file.read(count * HASH_BYTES)
        if len(data) < count * HASH_BYTES:
            return _NONE
        return np.frombuffer(data, np.uint64).reshape(-1, 2)

    def _note(self, hashes: Hashes, kind: int) -> None:
        if len(hashes):
            self.events.append(CacheEvents.of(hashes.copy(), kind))

    def _note_removed(self, path: Path) -> None:
        if not self._rank:
            with contextlib.suppress(OSError), path.open("rb") as file:
                self._note(self._read_hashes(file, os.fstat(file.fileno()).st_size), DISK_REMOVED)

    def _name_of(self, run: Hashes) -> str:
        return f"{run[0].tobytes().hex()}.{self._rank}.kv"
