"""Loading and unloading LoRA adapters, over HTTP and over gRPC."""

from collections.abc import Collection

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from warmfleet.checkpoint.allowed import allowed_source
from warmfleet.core.errors import InvalidRequestError, TooLargeError
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend import checks
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.auth import Keyring
from warmfleet.gateway.grpc_methods import GrpcCall
from warmfleet.gateway.wire.records import write_record
from warmfleet.messages.adapters import AdapterInfo
from warmfleet.openai_api.codec import Json, decode_object
from warmfleet.proto import warmfleet_pb2 as pb

_MAX_BODY_BYTES = 1 << 16


class AdapterAdmin:
    """The `Admin` service checks the key of its own calls."""

    def __init__(self, frontend: Frontend, keyring: Keyring, options: GatewayOptions) -> None:
        self._models, self._keyring, self._options = frontend.models, keyring, options

    async def load_over_grpc(self, call: GrpcCall) -> None:
        asked, response = await call.read(pb.LoadLoraAdapterRequest), pb.LoadLoraAdapterResponse()
        info = await self._load(asked.lora_name, asked.lora_path, asked.load_inplace)
        write_record(response.adapter, info)
        await call.write(response)

    async def unload_over_grpc(self, call: GrpcCall) -> None:
        await self._models.unload((await call.read(pb.UnloadLoraAdapterRequest)).lora_name)
        await call.write(pb.UnloadLoraAdapterResponse())

    async def load_over_http(self, request: Request) -> Response:
        body = await self._read(request, ("lora_name", "lora_path", "load_inplace"))
        name, source = (checks.text(key, body.get(key)) for key in ("lora_name", "lora_path"))
        await self._load(name, source, checks.flag("load_inplace", body.get("load_inplace", False)))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload_over_http(self, request: Request) -> Response:
        body = await self._read(request, ("lora_name", "lora_int_id", "lora_path"))
        await self._models.unload(name := checks.text("lora_name", body.get("lora_name")))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def _load(self, name: str, source: str, replaces: bool) -> AdapterInfo:
        is_admin = self._options.admin_key is not None  # and so the caller has shown it
        folders = self._options.allowed_model_dirs
        source = allowed_source("lora_path", source, folders, is_admin=is_admin)
        return await self._models.load(name, source, replaces)

    async def _read(self, request: Request, fields: Collection[str]) -> Json:
        self._keyring.check_admin(request.headers.get("authorization"))
        data = b""
        async for piece in request.stream():
            if len(data := data + piece) > _MAX_BODY_BYTES:
                raise TooLargeError("body", f"is larger than the limit of {_MAX_BODY_BYTES} bytes.")
        body = {key: value for key, value in decode_object(data).items() if value is not None}
        for key in sorted(key for key, value in body.items() if value and key not in fields):
            raise InvalidRequestError(key[:100], "there is no such parameter.")
        return body
