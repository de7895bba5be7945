"""The public `Admin` service."""

from typing import Protocol

from warmfleet.core.options import MAX_WORKERS
from warmfleet.frontend import checks
from warmfleet.gateway.auth import Keyring
from warmfleet.gateway.grpc_methods import Context, GrpcCall, Service, authorization
from warmfleet.gateway.wire.records import write_record
from warmfleet.messages.status import FleetStatus
from warmfleet.proto import warmfleet_pb2 as pb

ADMIN = pb.DESCRIPTOR.services_by_name["Admin"].full_name


class FleetAdmin(Protocol):
    """A `WarmfleetError` from any of these reaches the caller."""

    async def status(self) -> FleetStatus: ...

    async def scale(self, num_workers: int, /) -> None: ...

    async def reset_cache(self) -> None: ...


class AdminServicer:
    def __init__(self, fleet: FleetAdmin, keyring: Keyring) -> None:
        self._fleet = fleet
        self._keyring = keyring

    def service(self) -> Service:
        methods = {"GetStatus": self.status, "Scale": self.scale, "ResetCache": self.reset_cache}
        return Service(ADMIN, self._tenant_of, methods)

    async def status(self, call: GrpcCall) -> None:
        await call.read(pb.GetStatusRequest)
        await call.write(write_record(pb.GetStatusResponse(), await self._fleet.status()))

    async def scale(self, call: GrpcCall) -> None:
        wanted = (await call.read(pb.ScaleRequest)).workers
        await self._fleet.scale(checks.integer("workers", wanted, 1, MAX_WORKERS))
        await call.write(pb.ScaleResponse())

    async def reset_cache(self, call: GrpcCall) -> None:
        await call.read(pb.ResetCacheRequest)
        await self._fleet.reset_cache()
        await call.write(pb.ResetCacheResponse())

    def _tenant_of(self, context: Context) -> str:
        self._keyring.check_admin(authorization(context))
        return "admin"
