"""The calls by which rank 0 has each rank of its worker move its part of the blocks."""

import asyncio
from collections import OrderedDict
from typing import Any

import grpc
import numpy as np

from warmfleet.core.arrays import BlockIds, Bytes, Ints
from warmfleet.core.tasks import Tasks
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import BlockServiceServicer
from warmfleet.wire.channels import Credentials
from warmfleet.wire.codec import unpack
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.serving.transport import BlockTransport

MAX_CHANNELS = 64
CLOSING_S = 5.0  # for the calls on a channel that makes room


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
            self._closing.start(self._open.popitem(last=False)[1].close(grace=CLOSING_S))
        return self._open[address]

    async def close(self) -> None:
        await self._closing.close()
        await asyncio.gather(*(channel.close() for channel in self._open.values()))


def encode_places(tiers: Bytes, places: Ints) -> pb.Places:
    return pb.Places(tiers=tiers.tobytes(), places=places.tobytes())


def decode_places(message: pb.Places) -> tuple[Bytes, Ints]:
    return unpack(message.tiers, np.uint8), unpack(message.places, np.int32)


class BlockService(BlockServiceServicer):
    def __init__(self, store: BlockStore, transport: BlockTransport) -> None:
        self._store = store
        self._transport = transport

    async def Locate(self, request: pb.LocateRequest, context: Any) -> pb.LocateResponse:
        return pb.LocateResponse(address=self._transport.address)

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
        return await self._transport.fetch(address, *decode_places(blocks), block_ids, stop)
