"""The public `Admin` service."""

import re
from typing import Protocol

from warmfleet.api import checks
from warmfleet.core.errors import InvalidRequestError, ModelError
from warmfleet.core.options import MAX_WORKERS, GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.audit import Caller, audited
from warmfleet.gateway.grpc_methods import Context, GrpcCall, Service, authorization
from warmfleet.gateway.lora_routes import AdapterAdmin
from warmfleet.models.source import allowed_source
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.codec import optional, write_record
from warmfleet.wire.status import FleetStatus

ADMIN = pb.DESCRIPTOR.services_by_name["Admin"].full_name
_REVISION = re.compile(r"\w[\w.-]{0,63}(/\w[\w.-]{0,63}){0,3}", re.ASCII)


class FleetAdmin(Protocol):
    """A `WarmfleetError` from any of these reaches the caller."""

    async def status(self) -> FleetStatus: ...

    async def scale(self, num_workers: int, /) -> None: ...

    async def reset_cache(self) -> None: ...

    async def update_weights(self, model: str, revision: str | None, /) -> str: ...


class AdminServicer:
    def __init__(
        self, frontend: Frontend, fleet: FleetAdmin, keyring: Keyring, options: GatewayOptions
    ) -> None:
        self._adapters = AdapterAdmin(frontend, options)
        self._options = options
        self._fleet = fleet
        self._keyring = keyring

    def service(self) -> Service:
        methods = {
            "GetStatus": self.status,
            "Scale": self.scale,
            "ResetCache": self.reset_cache,
            "UpdateWeights": self.update_weights,
            "LoadLoraAdapter": self._adapters.load_over_grpc,
            "UnloadLoraAdapter": self._adapters.unload_over_grpc,
        }
        return Service(ADMIN, self._tenant_of, methods, is_strict=True)

    async def status(self, call: GrpcCall) -> None:
        await call.read(pb.GetStatusRequest)
        await call.write(write_record(pb.GetStatusResponse(), await self._fleet.status()))

    async def scale(self, call: GrpcCall) -> None:
        with audited("scale", Caller.of_grpc(call)) as details:
            wanted = (await call.read(pb.ScaleRequest)).workers
            details["workers"] = wanted
            await self._fleet.scale(checks.integer("workers", wanted, 1, MAX_WORKERS))
        await call.write(pb.ScaleResponse())

    async def reset_cache(self, call: GrpcCall) -> None:
        with audited("reset_cache", Caller.of_grpc(call)):
            await call.read(pb.ResetCacheRequest)
            await self._fleet.reset_cache()
        await call.write(pb.ResetCacheResponse())

    async def update_weights(self, call: GrpcCall) -> None:
        caller = Caller.of_grpc(call)
        with audited("update_weights", caller) as details:
            message = await call.read(pb.UpdateWeightsRequest)
            revision = optional(message, "revision") or None
            details.update(source=message.model, revision=revision)
            version = await self._update_weights(message.model, revision, caller)
            details["weights_version"] = version
        await call.write(pb.UpdateWeightsResponse(weights_version=version))

    async def _update_weights(self, source: str, revision: str | None, caller: Caller) -> str:
        folders = self._options.allowed_model_dirs
        model = allowed_source("model", source, folders, is_admin=caller.has_admin_key)
        if revision and not _REVISION.fullmatch(revision):
            raise InvalidRequestError("revision", "must be a branch, a tag or a commit.")
        try:
            return await self._fleet.update_weights(model, revision)
        except ModelError as error:
            raise InvalidRequestError("model", str(error)) from None

    def _tenant_of(self, context: Context) -> str:
        return self._keyring.check_admin(authorization(context))
