"""The public `Inference` service."""

import functools
from collections.abc import Callable

from google.protobuf.message import Message

from warmfleet.api.grpc_requests import PromptMessage, read_request
from warmfleet.api.grpc_results import write_chunk, write_output
from warmfleet.api.limits import SMALL_BYTES
from warmfleet.api.request import Request
from warmfleet.api.results import is_small
from warmfleet.frontend.budget import TOKEN_BYTES
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.grpc_methods import Context, GrpcCall, Service, authorization
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.codec import write_record

INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name


class InferenceServicer:
    def __init__(self, frontend: Frontend, keyring: Keyring) -> None:
        self._frontend = frontend
        self._keyring = keyring

    def service(self) -> Service:
        methods = {
            "Generate": self.generate,
            "GenerateStream": self.generate_stream,
            "Tokenize": self.tokenize,
            "GetModelInfo": self.get_model_info,
        }
        return Service(INFERENCE, self._tenant_of, methods)

    async def generate(self, call: GrpcCall) -> None:
        _, request = await self._read(call, pb.GenerateRequest)
        output = await self._frontend.generate(request, call.account)
        is_quick = call.account.reply_bytes <= SMALL_BYTES
        await self._write(call, is_quick, lambda: write_output(output, request))

    async def generate_stream(self, call: GrpcCall) -> None:
        _, request = await self._read(call, pb.GenerateStreamRequest)
        with await self._frontend.start(request, call.account) as generation:
            async for chunk in generation:
                shape = functools.partial(write_chunk, chunk, request)
                await self._write(call, is_small(chunk), shape)

    async def tokenize(self, call: GrpcCall) -> None:
        message, request = await self._read(call, pb.TokenizeRequest)
        assert isinstance(message, pb.TokenizeRequest)
        tokens = await self._frontend.tokenize(request)
        call.account.hold_reply("prompt", TOKEN_BYTES * len(tokens))
        spell = self._frontend.preparer.tokenizer.token_bytes

        def shape() -> Message:
            ids = tokens.tolist()
            spelled = map(spell, ids) if message.return_token_bytes else ()
            return pb.TokenizeResponse(token_ids=ids, token_bytes=spelled)

        await self._write(call, call.account.reply_bytes <= SMALL_BYTES, shape)

    async def get_model_info(self, call: GrpcCall) -> None:
        await call.read(pb.GetModelInfoRequest)
        await call.write(write_record(pb.GetModelInfoResponse(), self._frontend.info))

    def _tenant_of(self, context: Context) -> str:
        with self._frontend.noting_refusals():
            return self._keyring.tenant(authorization(context))

    async def _read(
        self, call: GrpcCall, kind: type[PromptMessage]
    ) -> tuple[PromptMessage, Request]:
        frontend, tenant = self._frontend, call.account.tenant
        with frontend.noting_refusals(None, tenant):
            frontend.check_admission()
            message = await call.read(kind)
        read = functools.partial(read_request, message, tenant, call.context.time_remaining())
        with frontend.noting_refusals(getattr(message, "request_id", None), tenant):
            return message, await frontend.lanes.run(tenant, "parse", call.is_small, read)

    async def _write(self, call: GrpcCall, is_quick: bool, shape: Callable[[], Message]) -> None:
        lanes, tenant = self._frontend.lanes, call.account.tenant
        await call.write(await lanes.run(tenant, "reply", is_quick, shape))
