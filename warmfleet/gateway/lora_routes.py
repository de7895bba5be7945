"""Loading and unloading LoRA adapters, over HTTP and over gRPC."""

from starlette.responses import PlainTextResponse, Response

from warmfleet.api import checks
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.options import GatewayOptions
from warmfleet.dialects.json_body import Json
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.audit import Caller, audited
from warmfleet.gateway.grpc_methods import GrpcCall
from warmfleet.gateway.http_admin import AdminRequest, AdminRoute
from warmfleet.models.source import allowed_source
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.codec import write_record
from warmfleet.wire.lora import AdapterInfo

_LOAD, _UNLOAD = "load_adapter", "unload_adapter"  # in the log
_TEXT: Json = {"type": "string"}
_LOAD_BODY: dict[str, Json] = {
    "lora_name": _TEXT,
    "lora_path": _TEXT,
    "load_inplace": {"type": "boolean"},
    "is_3d_lora_weight": {"const": False},  # vLLM's, at its default
}
# vLLM's clients also send the last two. The name alone says which adapter is meant.
_UNLOAD_BODY: dict[str, Json] = {
    "lora_name": _TEXT,
    "lora_int_id": {"type": "integer"},
    "lora_path": _TEXT,
}


class AdapterAdmin:
    """Answers calls whose key the `Admin` service or an `AdminRoute` has checked."""

    def __init__(self, frontend: Frontend, options: GatewayOptions) -> None:
        self._models = frontend.models
        self._allowed_dirs = options.allowed_model_dirs

    def http_routes(self) -> list[AdminRoute]:
        load = AdminRoute(
            "/v1/load_lora_adapter",
            _LOAD,
            "Loads a LoRA adapter on every worker.",
            self._load_over_http,
            body=_LOAD_BODY,
        )
        unload = AdminRoute(
            "/v1/unload_lora_adapter",
            _UNLOAD,
            "Unloads a LoRA adapter.",
            self._unload_over_http,
            body=_UNLOAD_BODY,
        )
        return [load, unload]

    async def load_over_grpc(self, call: GrpcCall) -> None:
        caller, response = Caller.of_grpc(call), pb.LoadLoraAdapterResponse()
        with audited(_LOAD, caller) as details:
            asked = await call.read(pb.LoadLoraAdapterRequest)
            name, source = asked.lora_name, asked.lora_path
            info = await self._load(name, source, asked.load_inplace, caller, details)
        write_record(response.adapter, info)
        await call.write(response)

    async def unload_over_grpc(self, call: GrpcCall) -> None:
        with audited(_UNLOAD, Caller.of_grpc(call)) as details:
            name = (await call.read(pb.UnloadLoraAdapterRequest)).lora_name
            details["adapter"] = name
            await self._models.unload(name)
        await call.write(pb.UnloadLoraAdapterResponse())

    async def _load_over_http(self, request: AdminRequest) -> Response:
        body = request.body
        name = checks.text("lora_name", body.get("lora_name"))
        source = checks.text("lora_path", body.get("lora_path"))
        replaces = checks.flag("load_inplace", body.get("load_inplace", False))
        if body.get("is_3d_lora_weight"):
            raise InvalidRequestError("is_3d_lora_weight", "is not implemented.")
        await self._load(name, source, replaces, request.caller, request.details)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload_over_http(self, request: AdminRequest) -> Response:
        name = checks.text("lora_name", request.body.get("lora_name"))
        request.details["adapter"] = name
        await self._models.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def _load(
        self, name: str, source: str, replaces: bool, caller: Caller, details: dict[str, object]
    ) -> AdapterInfo:
        details.update(adapter=name, source=source, load_inplace=replaces)
        allowed = allowed_source(
            "lora_path", source, self._allowed_dirs, is_admin=caller.has_admin_key
        )
        info = await self._models.load(name, allowed, replaces)
        details["digest"] = info.digest
        return info
