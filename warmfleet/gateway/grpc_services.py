"""The public gRPC services, which translate messages to calls of a `Frontend` or an `Admin`."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import unquote

from google.protobuf.message import Message

from warmfleet.api.grpc_pooling import PoolingMessage, read_pooling_requests, write_pooling_results
from warmfleet.api.grpc_requests import PromptMessage, read_request
from warmfleet.api.grpc_results import write_chunk, write_output
from warmfleet.api.limits import SMALL_BYTES
from warmfleet.api.request import Request
from warmfleet.api.results import is_small
from warmfleet.frontend.budget import TOKEN_BYTES
from warmfleet.gateway import admin_across
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.admin import Admin, AdminAction, Caller, FleetControl, reading_call
from warmfleet.gateway.catalog import Catalog, CatalogEntry
from warmfleet.gateway.grpc_calls import (
    Context,
    GrpcCall,
    Method,
    Service,
    authorization,
    metadata_value,
)
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.codec import decode, encode, encode_into, optional
from warmfleet.wire.timeline import RequestQuery

INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
ADMIN = pb.DESCRIPTOR.services_by_name["Admin"].full_name
CACHE = pb.DESCRIPTOR.services_by_name["Cache"].full_name
PINS = pb.DESCRIPTOR.services_by_name["Pins"].full_name

_M = TypeVar("_M", bound=Message)
_T = TypeVar("_T")
_P = TypeVar("_P", bound=PromptMessage)


@dataclass(frozen=True, slots=True)
class _ReadPrompt(Generic[_P]):
    """Holds a message with a prompt, the request that it makes, and the model that it names."""

    message: _P
    request: Request
    model: CatalogEntry


class InferenceServicer:
    """Serves `Inference`, for callers with an API key."""

    def __init__(self, catalog: Catalog, keyring: Keyring) -> None:
        self._catalog = catalog
        self._keyring = keyring

    def service(self) -> Service:
        """Returns the service, for a server to register."""
        methods: dict[str, Method] = {
            "Generate": self._generate,
            "GenerateStream": self._generate_stream,
            "Embed": functools.partial(self._pool, kind=pb.EmbedRequest),
            "Score": functools.partial(self._pool, kind=pb.ScoreRequest),
            "Tokenize": self._tokenize,
            "GetModelInfo": self._get_model_info,
        }
        return Service(INFERENCE, self._tenant_of, methods)

    async def _generate(self, call: GrpcCall) -> None:
        asked = await self._read(call, pb.GenerateRequest)
        output = await asked.model.frontend.generate(asked.request, call.account)
        build = functools.partial(write_output, output, asked.request)
        await call.build_and_write(build, is_quick=call.account.reply_bytes <= SMALL_BYTES)

    async def _generate_stream(self, call: GrpcCall) -> None:
        asked = await self._read(call, pb.GenerateStreamRequest)
        request = asked.request
        with await asked.model.frontend.start(request, call.account) as generation:
            async for chunk in generation:
                build = functools.partial(write_chunk, chunk, request)
                await call.build_and_write(build, is_small(chunk))

    async def _pool(self, call: GrpcCall, kind: type[PoolingMessage]) -> None:
        message = await self._receive(call, kind)
        requests = await self._parse(call, message, read_pooling_requests)
        frontend = self._model_of(requests[0]).frontend
        with ExitStack() as running:
            generations = await frontend.start_all(requests, call.account)
            for generation in generations:
                running.enter_context(generation)  # Leaving the block cancels what still runs.
            results = [await generation.result() for generation in generations]
        build = functools.partial(write_pooling_results, message, results)
        await call.build_and_write(build, is_quick=call.account.reply_bytes <= SMALL_BYTES)

    async def _tokenize(self, call: GrpcCall) -> None:
        asked = await self._read(call, pb.TokenizeRequest)
        tokens = await asked.model.frontend.tokenize(asked.request)
        call.account.hold_reply("prompt", TOKEN_BYTES * len(tokens))

        def build() -> Message:
            token_ids = tokens.tolist()
            response = pb.TokenizeResponse(token_ids=token_ids)
            if asked.message.return_token_bytes:
                response.token_bytes.extend(map(asked.model.tokenizer.token_bytes, token_ids))
            return response

        await call.build_and_write(build, is_quick=call.account.reply_bytes <= SMALL_BYTES)

    async def _get_model_info(self, call: GrpcCall) -> None:
        message = await call.read(pb.GetModelInfoRequest)
        info = self._catalog.find(message.model).frontend.info
        await call.write(encode(pb.GetModelInfoResponse, info))

    def _tenant_of(self, context: Context) -> str:
        with self._catalog.intake.noting_refusals():
            return self._keyring.tenant(authorization(context))

    async def _read(self, call: GrpcCall, kind: type[_P]) -> _ReadPrompt[_P]:
        message = await self._receive(call, kind)
        request = await self._parse(call, message, read_request)
        return _ReadPrompt(message, request, self._model_of(request))

    async def _receive(self, call: GrpcCall, kind: type[_M]) -> _M:
        with self._catalog.intake.noting_refusals(None, call.tenant):
            # A full queue or a rate refuses a call before its message is read.
            self._catalog.check_admission(call.tenant)
            if kind is not pb.TokenizeRequest:
                self._catalog.check_rates(call.tenant)
            return await call.read(kind)

    async def _parse(
        self, call: GrpcCall, message: _M, read: Callable[[_M, str, float | None, str | None], _T]
    ) -> _T:
        """Has `read` make requests of a message, with the call's tenant, deadline and trace."""
        timeout_s = call.context.time_remaining()
        traceparent = metadata_value(call.context, "traceparent")
        request_id = getattr(message, "request_id", None)
        with self._catalog.intake.noting_refusals(request_id, call.tenant):
            return await call.parse(lambda: read(message, call.tenant, timeout_s, traceparent))

    def _model_of(self, request: Request) -> CatalogEntry:
        with self._catalog.intake.noting_refusals(request.request_id, request.tenant):
            return self._catalog.find(request.model)


class AdminServicer:
    """Serves `Admin`, for callers with the admin key."""

    def __init__(self, catalog: Catalog, keyring: Keyring) -> None:
        self._catalog = catalog
        self._keyring = keyring

    def service(self) -> Service:
        """Returns the service, for a server to register."""
        methods = {
            "GetStatus": self._get_status,
            "Scale": self._scale,
            "ResetCache": self._reset_cache,
            "UpdateWeights": self._update_weights,
            "LoadLoraAdapter": self._load_adapter,
            "UnloadLoraAdapter": self._unload_adapter,
            "ListAllPins": self._list_all_pins,
            "ListRequests": self._list_requests,
            "Reload": self._reload,
        }
        return Service(ADMIN, self._tenant_of, methods, is_strict=True)

    async def _get_status(self, call: GrpcCall) -> None:
        message = await call.read(pb.GetStatusRequest)
        status = await admin_across.status(self._catalog, message.model)
        await call.write(encode(pb.GetStatusResponse, status))

    async def _scale(self, call: GrpcCall) -> None:
        message = await _read_change(call, "scale", pb.ScaleRequest)
        await self._admin_of(message.model).scale(_caller_of(call), message.workers)
        await call.write(pb.ScaleResponse())

    async def _reset_cache(self, call: GrpcCall) -> None:
        message = await _read_change(call, "reset_cache", pb.ResetCacheRequest)
        await admin_across.reset_cache(self._catalog, _caller_of(call), message.model)
        await call.write(pb.ResetCacheResponse())

    async def _update_weights(self, call: GrpcCall) -> None:
        message = await _read_change(call, "update_weights", pb.UpdateWeightsRequest)
        revision = optional(message, "revision") or None
        admin = self._admin_of(message.served_model)
        version = await admin.update_weights(_caller_of(call), message.model, revision)
        await call.write(pb.UpdateWeightsResponse(weights_version=version))

    async def _load_adapter(self, call: GrpcCall) -> None:
        message = await _read_change(call, "load_adapter", pb.LoadLoraAdapterRequest)
        adapter = await self._admin_of(message.model).load_adapter(
            _caller_of(call), message.lora_name, message.lora_path, message.load_inplace
        )
        response = pb.LoadLoraAdapterResponse()
        encode_into(response.adapter, adapter)
        await call.write(response)

    async def _unload_adapter(self, call: GrpcCall) -> None:
        message = await _read_change(call, "unload_adapter", pb.UnloadLoraAdapterRequest)
        await admin_across.unload_adapter(self._catalog, _caller_of(call), message.lora_name)
        await call.write(pb.UnloadLoraAdapterResponse())

    async def _list_all_pins(self, call: GrpcCall) -> None:
        await call.read(pb.ListAllPinsRequest)
        pins = await admin_across.pins(self._catalog, None)
        await call.write(pb.ListAllPinsResponse(pins=[encode(pb.Pin, pin) for pin in pins]))

    async def _list_requests(self, call: GrpcCall) -> None:
        message = await call.read(pb.ListRequestsRequest)
        query = decode(RequestQuery, message)
        timelines = await admin_across.requests(self._catalog, query, message.model)
        listed = [encode(pb.Timeline, timeline) for timeline in timelines]
        await call.write(pb.ListRequestsResponse(requests=listed))

    async def _reload(self, call: GrpcCall) -> None:
        await _read_change(call, "reload", pb.ReloadRequest)
        report = await admin_across.reload(self._catalog, _caller_of(call))
        await call.write(encode(pb.ReloadResponse, report))

    def _admin_of(self, model: str) -> Admin[FleetControl]:
        return self._catalog.fleet_of(model).admin

    def _tenant_of(self, context: Context) -> str:
        return self._keyring.check_admin(authorization(context))


class CacheServicer:
    """Serves `Cache`. A tenant may forget its own, and the admin key any."""

    def __init__(self, catalog: Catalog, keyring: Keyring) -> None:
        self._catalog = catalog
        self._keyring = keyring

    def service(self) -> Service:
        """Returns the service, for a server to register."""
        return Service(CACHE, self._tenant_of, {"Forget": self._forget}, is_strict=True)

    async def _forget(self, call: GrpcCall) -> None:
        message = await _read_change(call, "forget", pb.ForgetRequest)
        tenant = self._keyring.resolve(message.tenant) if message.HasField("tenant") else None
        salt = optional(message, "cache_salt")
        counts = await admin_across.forget(self._catalog, _caller_of(call), tenant, salt)
        await call.write(pb.ForgetResponse(counts=counts))

    def _tenant_of(self, context: Context) -> str:
        return self._keyring.tenant_or_admin(authorization(context))


class PinsServicer:
    """Serves `Pins`. A pin belongs to a tenant, so these calls need an API key."""

    def __init__(self, catalog: Catalog, keyring: Keyring) -> None:
        self._catalog = catalog
        self._keyring = keyring

    def service(self) -> Service:
        """Returns the service, for a server to register."""
        methods = {"CreatePin": self._create, "DeletePin": self._delete, "ListPins": self._list}
        return Service(PINS, self._tenant_of, methods, is_strict=True)

    async def _create(self, call: GrpcCall) -> None:
        message = await _read_change(call, "pin", pb.CreatePinRequest)
        read = functools.partial(read_request, tenant=call.tenant, timeout_s=None)
        model = message.prompts[0].model if message.prompts else ""
        admin = self._catalog.fleet_of(model if model in self._catalog else None).admin
        pin = await admin.pin(_caller_of(call), message.prompts, read, call.account)
        response = pb.CreatePinResponse()
        encode_into(response.pin, pin)
        await call.write(response)

    async def _delete(self, call: GrpcCall) -> None:
        message = await _read_change(call, "unpin", pb.DeletePinRequest)
        await admin_across.unpin(self._catalog, _caller_of(call), message.id)
        await call.write(pb.DeletePinResponse())

    async def _list(self, call: GrpcCall) -> None:
        await call.read(pb.ListPinsRequest)
        pins = await admin_across.pins(self._catalog, call.tenant)
        await call.write(pb.ListPinsResponse(pins=[encode(pb.Pin, pin) for pin in pins]))

    def _tenant_of(self, context: Context) -> str:
        return self._keyring.tenant(authorization(context))


async def _read_change(call: GrpcCall, action: AdminAction, kind: type[_M]) -> _M:
    """Reads the message of a call that changes the fleet, which is logged even if that fails."""
    with reading_call(action, _caller_of(call)):
        return await call.read(kind)


def _caller_of(call: GrpcCall) -> Caller:
    # gRPC writes a peer as a URI, such as `ipv6:%5B::1%5D:5000`.
    _, _, address = call.context.peer().partition(":")
    return Caller(call.tenant, "grpc", unquote(address))
