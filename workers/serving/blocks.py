"""One rank's side of a block transfer: serves its blocks, and reads a peer's."""

import asyncio
import logging
from collections import OrderedDict
from typing import Any

import grpc
import numpy as np
import xxhash

from warmfleet.core.arrays import BlockIds, Bytes, Ints
from warmfleet.core.tasks import Tasks, first_of
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import BlockServiceServicer, BlockServiceStub
from warmfleet.rpc.channels import Credentials
from warmfleet.rpc.packing import unpack
from warmfleet.workers.kv.tiers import BlockStore

CHUNK_BYTES = 2 * 2**20  # or one block, if that is larger
MAX_BYTES_IN_FLIGHT = 32 * 2**20  # or one chunk; over all of a rank's pulls
CALL_TIMEOUT_S = 5.0
MAX_CHANNELS = 64

_log = logging.getLogger(__name__)


class Channels:
    """Open channels to the peers that were used last."""

    def __init__(self, credentials: Credentials) -> None:
        self.metadata = credentials.metadata
        self._credentials = credentials
        self._open: OrderedDict[str, grpc.aio.Channel] = OrderedDict()
        self._closing = Tasks()

    def to(self, address: str) -> grpc.aio.Channel:
        if address not in self._open:
            self._open[address] = self._credentials.connect(address)
        self._open.move_to_end(address)
        if len(self._open) > MAX_CHANNELS:
            self._closing.start(self._open.popitem(last=False)[1].close(grace=CALL_TIMEOUT_S))
        return self._open[address]

    async def close(self) -> None:
        await self._closing.close()
        await asyncio.gather(*(channel.close() for channel in self._open.values()))


def encode_places(tiers: Bytes, places: Ints) -> pb.Places:
    return pb.Places(tiers=tiers.tobytes(), places=places.tobytes())


def decode_places(message: pb.Places) -> tuple[Bytes, Ints]:
    return unpack(message.tiers, np.uint8), unpack(message.places, np.int32)


class BlockService(BlockServiceServicer):
    def __init__(self, store: BlockStore, channels: Channels) -> None:
        self._store = store
        self._channels = channels
        self._chunk_blocks = max(1, CHUNK_BYTES // store.block_bytes)
        self._max_chunks = max(1, MAX_BYTES_IN_FLIGHT // (self._chunk_blocks * store.block_bytes))
        self._reading = asyncio.Semaphore(self._max_chunks)
        self._serving = asyncio.Semaphore(self._max_chunks)

    async def Read(self, request: pb.ReadRequest, context: Any) -> pb.ReadResponse:
        async with self._serving:
            return await asyncio.to_thread(self._pack, *decode_places(request.blocks))

    async def Fetch(self, request: pb.FetchRequest, context: Any) -> pb.FetchResponse:
        block_ids = unpack(request.block_ids, np.int32)
        arrived = await self.fetch(request.address, request.blocks, block_ids, asyncio.Event())
        return pb.FetchResponse(num_blocks=arrived)

    async def Copy(self, request: pb.CopyRequest, context: Any) -> pb.CopyResponse:
        block_ids, slots = unpack(request.block_ids, np.int32), unpack(request.host_slots, np.int32)
        if request.to_host:
            await asyncio.to_thread(self._store.offload, block_ids, slots)
        else:
            await asyncio.to_thread(self._store.restore, slots, block_ids)
        return pb.CopyResponse()

    async def fetch(
        self, address: str, blocks: pb.Places, block_ids: BlockIds, stop: asyncio.Event
    ) -> int:
        """How many leading blocks arrived whole. Nothing is written after it returns."""
        tiers, places = decode_places(blocks)
        stub = BlockServiceStub(self._channels.to(address))
        starts = iter(range(0, len(places), self._chunk_blocks))
        arrived = np.zeros(len(places) + 1, np.bool_)
        failed = False

        async def read_chunks() -> None:
            nonlocal failed
            for start in starts:
                part = slice(start, min(start + self._chunk_blocks, len(places)))
                request = pb.ReadRequest(blocks=encode_places(tiers[part], places[part]))
                async with self._reading:
                    if failed or stop.is_set():
                        return
                    arrived[part] = await self._read_chunk(stub, request, block_ids[part], stop)
                failed = failed or not arrived[start]

        await asyncio.gather(*(read_chunks() for _ in range(min(self._max_chunks, 4))))
        return int(arrived.argmin())

    async def _read_chunk(
        self, stub: Any, request: pb.ReadRequest, block_ids: BlockIds, stop: asyncio.Event
    ) -> bool:
        call = stub.Read(request, timeout=CALL_TIMEOUT_S, metadata=self._channels.metadata)
        try:
            chunk: Any = await first_of(call, stop.wait())
            if not stop.is_set():
                await asyncio.to_thread(self._unpack, chunk, block_ids)
        except (grpc.aio.AioRpcError, ValueError) as error:
            cause = error.code().name if isinstance(error, grpc.aio.AioRpcError) else str(error)
            _log.warning("A pull failed; computing instead.", extra={"cause": cause})
            return False
        return not stop.is_set()

    def _pack(self, tiers: Bytes, places: Ints) -> pb.ReadResponse:
        data = self._store.read(tiers, places).tobytes()
        return pb.ReadResponse(data=data, checksum=xxhash.xxh3_64_intdigest(data))

    def _unpack(self, chunk: pb.ReadResponse, block_ids: BlockIds) -> None:
        data = chunk.data
        if xxhash.xxh3_64_intdigest(data) != chunk.checksum:
            raise ValueError("a chunk's checksum is wrong")
        blocks = np.frombuffer(data, np.uint8).reshape(len(block_ids), self._store.block_bytes)
        self._store.write(block_ids, blocks)
