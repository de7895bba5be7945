"""The public `Admin` service."""

from typing import Any, Protocol

from warmfleet.core.options import MAX_WORKERS
from warmfleet.frontend import checks
from warmfleet.gateway.auth import Keyring
from warmfleet.gateway.grpc_methods import Context, authorization, parse, unary
from warmfleet.gateway.wire.records import write_record
from warmfleet.messages.status import FleetStatus
from warmfleet.proto import warmfleet_pb2 as pb


class FleetAdmin(Protocol):
    """A `WarmfleetError` from any of these reaches the caller."""

    async def status(self) -> FleetStatus: ...

    async def scale(self, num_workers: int, /) -> None: ...

    async def reset_cache(self) -> None: ...


class AdminServicer:
    def __init__(self, fleet: FleetAdmin, keyring: Keyring) -> None:
        self._fleet = fleet
        self._keyring = keyring

    def handlers(self) -> dict[str, Any]:
        return {
            "GetStatus": unary(self.get_status),
            "Scale": unary(self.scale),
            "ResetCache": unary(self.reset_cache),
        }

    async def get_status(self, data: bytes, context: Context) -> bytes:
        self._keyring.check_admin(authorization(context))
        return write_record(pb.GetStatusResponse(), await self._fleet.status()).SerializeToString()

    async def scale(self, data: bytes, context: Context) -> bytes:
        self._keyring.check_admin(authorization(context))
        wanted = parse(pb.ScaleRequest, data).workers
        await self._fleet.scale(checks.integer("workers", wanted, 1, MAX_WORKERS))
        return pb.ScaleResponse().SerializeToString()

    async def reset_cache(self, data: bytes, context: Context) -> bytes:
        self._keyring.check_admin(authorization(context))
        await self._fleet.reset_cache()
        return pb.ResetCacheResponse().SerializeToString()
