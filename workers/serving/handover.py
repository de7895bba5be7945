"""Has a leaving worker's peers pull its prefixes."""

import asyncio
import logging
from collections import defaultdict

import grpc

from warmfleet.core.errors import UnavailableError
from warmfleet.core.options import FAREWELL_S
from warmfleet.messages.placement import Member
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub, WorkerServiceStub
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.serving.blocks import Channels

_log = logging.getLogger(__name__)


async def hand_over(
    engine: EngineLoop, leaver: Member, controller_address: str | None, channels: Channels
) -> None:
    """The most valuable go first, and what has not gone within `FAREWELL_S` is lost."""
    counts: list[int] = []
    causes: list[str] = []

    async def bequeath(address: str, prefixes: list[bytes]) -> None:
        heir = WorkerServiceStub(channels.to(address))
        try:
            for prefix in prefixes:  # In turn, so that what they share is copied once.
                request = pb.AdoptRequest(address=leaver.address, prefix=prefix)
                counts.append((await heir.Adopt(request, metadata=channels.metadata)).num_blocks)
        except grpc.aio.AioRpcError as error:
            causes.append(error.code().name)

    if controller_address is None:
        return
    controller = ControllerServiceStub(channels.to(controller_address))
    try:
        async with asyncio.timeout(FAREWELL_S):
            legacy = await asyncio.wrap_future(engine.call(Engine.list_legacy))
            prefixes = [prefix.tobytes() for prefix in legacy]
            request = pb.NameHeirsRequest(slot=leaver.slot, prefixes=prefixes)
            heirs = await controller.NameHeirs(request, metadata=channels.metadata)
            shares = defaultdict(list)
            for address, prefix in zip(heirs.addresses, prefixes, strict=True):
                shares[address].append(prefix)
            await asyncio.gather(*(bequeath(*share) for share in shares.items() if share[0]))
    except (grpc.aio.AioRpcError, UnavailableError, TimeoutError) as error:
        causes.append(type(error).__name__)
    _log.info("Handed over.", extra={"blocks": sum(counts), "stopped_by": sorted(set(causes))})
