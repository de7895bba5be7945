"""Carries blocks from a rank of one worker to the same rank of another.

A pull is one connection. It asks for a lease's places, and gets their bytes in chunks, each
followed by its XXH3. Blocks in host memory are sent from where they lie and received where they
belong; a device's go through a pinned buffer.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Iterator

import numpy as np
import xxhash

from warmfleet.cache.events import DEVICE
from warmfleet.core.arrays import BlockIds, Bytes, Ints
from warmfleet.core.tasks import first_of
from warmfleet.wire.bulk import BulkConnection, BulkPort
from warmfleet.wire.channels import Credentials
from warmfleet.workers.kv.tiers import BlockStore

CHUNK_BYTES = 2 * 2**20  # or one block, if that is larger
MAX_BYTES_IN_FLIGHT = 32 * 2**20  # or one chunk; over all of a rank's pulls, and again its sends

# Padded, so that blocks stay aligned in the kernel's buffers. Some CPUs copy a third slower if not.
_CHECKSUM_BYTES = 64

_log = logging.getLogger(__name__)


class BlockTransport:
    """Sends this rank's part of blocks to peers, and fetches theirs.

    It is all that a worker knows of how blocks travel. The leases are its caller's business.
    """

    def __init__(self, store: BlockStore, credentials: Credentials, host: str) -> None:
        self._store = store
        self._chunk_blocks = max(1, CHUNK_BYTES // store.block_bytes)
        max_chunks = max(1, MAX_BYTES_IN_FLIGHT // (self._chunk_blocks * store.block_bytes))
        self._pulls = asyncio.Semaphore(max_chunks)
        # Apart, or two workers that pull from each other could wait for each other's buffers.
        self._outgoing = _Buffers(store, self._chunk_blocks, max_chunks)
        self._incoming = _Buffers(store, self._chunk_blocks, max_chunks)
        self._port = BulkPort(credentials, host, self._answer)
        self.address = self._port.address

    def start(self) -> None:
        """Starts to answer the pulls of peers."""
        self._port.start()

    async def close(self) -> None:
        """Stops answering, and closes the port."""
        await self._port.close()

    async def fetch(
        self, address: str, tiers: Bytes, places: Ints, block_ids: BlockIds, stop: asyncio.Event
    ) -> int:
        """Reads the peer's blocks at `tiers` and `places` into this rank's `block_ids`.

        Returns how many leading blocks arrived whole. Nothing is written after it returns, also if
        `stop` has cut it short.
        """
        num_arrived = 0

        def ask(connection: BulkConnection) -> None:
            nonlocal num_arrived
            connection.send(len(places).to_bytes(4, "little") + tiers.tobytes() + places.tobytes())
            for chunk in self._chunks(len(places)):
                self._receive_chunk(connection, block_ids[chunk])
                num_arrived = chunk.stop

        async def pull() -> None:
            async with self._pulls:
                await self._port.call(address, ask)

        try:
            if len(places):
                await first_of(pull(), stop.wait())
        except OSError as error:
            cause = str(error) or type(error).__name__
            _log.warning("A pull failed; computing instead.", extra={"cause": cause})
        return num_arrived

    def _answer(self, connection: BulkConnection) -> None:
        """Sends a peer the blocks that it asks for, or hangs up if there are no such places."""
        count = int.from_bytes(connection.receive(4), "little")
        # The count is checked before anything of that size is read.
        if not 0 < count <= self._store.runner.info.num_blocks + self._store.num_host_blocks:
            return
        tiers = np.frombuffer(connection.receive(count), np.uint8)
        places = np.frombuffer(connection.receive(4 * count), np.int32)
        if self._store.holds(tiers, places):
            for chunk in self._chunks(count):
                self._send_chunk(connection, tiers[chunk], places[chunk])

    def _send_chunk(self, connection: BulkConnection, tiers: Bytes, places: Ints) -> None:
        views = self._store.views(tiers.tolist(), places.tolist())
        if views is not None:
            _send(connection, views)
        else:
            with self._outgoing.borrow(len(places)) as buffer:
                _send(connection, [self._store.read(tiers, places, buffer)])

    def _receive_chunk(self, connection: BulkConnection, block_ids: BlockIds) -> None:
        views = self._store.views([DEVICE] * len(block_ids), block_ids.tolist())
        if views is not None:
            _receive(connection, views)
        else:
            with self._incoming.borrow(len(block_ids)) as buffer:
                _receive(connection, [buffer])
                self._store.write(block_ids, buffer)

    def _chunks(self, num_blocks: int) -> Iterator[slice]:
        for start in range(0, num_blocks, self._chunk_blocks):
            yield slice(start, min(start + self._chunk_blocks, num_blocks))


def _send(connection: BulkConnection, views: list[Bytes]) -> None:
    """Sends one chunk, and then its checksum."""
    checksum = xxhash.xxh3_64()
    for view in views:
        checksum.update(view.data)
        connection.send(view)
    connection.send(checksum.digest().ljust(_CHECKSUM_BYTES))


def _receive(connection: BulkConnection, views: list[Bytes]) -> None:
    """Receives one chunk in place. If it is damaged or short, zeroes it and raises `OSError`."""
    checksum = xxhash.xxh3_64()
    try:
        for view in views:
            connection.receive_into(view)
            checksum.update(view.data)
        if not connection.receive(_CHECKSUM_BYTES).startswith(checksum.digest()):
            raise ConnectionError("a chunk's checksum is wrong")
    except OSError:
        for view in views:  # A kernel may multiply the unused end of a block by 0, so no NaN stays.
            view.fill(0)
        raise


class _Buffers:
    """Lends up to `limit` chunks of the memory that a device copies fastest, made when needed."""

    def __init__(self, store: BlockStore, num_blocks: int, limit: int) -> None:
        self._store = store
        self._num_blocks = num_blocks
        self._room = threading.Semaphore(limit)
        self._free: list[Bytes] = []

    @contextlib.contextmanager
    def borrow(self, num_blocks: int) -> Iterator[Bytes]:
        """Waits for a free buffer, and yields [num_blocks, block_bytes] of it."""
        with self._room:
            try:
                buffer = self._free.pop()
            except IndexError:
                buffer = self._store.runner.blocks.allocate(self._num_blocks)
            try:
                yield buffer[:num_blocks]
            finally:
                self._free.append(buffer)
