"""The public `Inference` service."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from warmfleet.core.errors import AuthenticationError, InvalidRequestError
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.request import Request
from warmfleet.frontend.results import Chunk
from warmfleet.gateway.auth import Keyring
from warmfleet.gateway.grpc_methods import Context, authorization, parse, streaming, unary
from warmfleet.gateway.wire.records import write_record
from warmfleet.gateway.wire.requests import PromptMessage, read_request
from warmfleet.gateway.wire.results import write_chunk, write_output
from warmfleet.proto import warmfleet_pb2 as pb

_T = TypeVar("_T")

# What takes about a millisecond to convert. More is done on a thread.
_QUICK_BYTES = 16 * 2**10
_QUICK_POSITIONS = 64


class InferenceServicer:
    def __init__(self, frontend: Frontend, keyring: Keyring) -> None:
        self._frontend = frontend
        self._keyring = keyring

    def handlers(self) -> dict[str, Any]:
        return {
            "Generate": unary(self.generate),
            "GenerateStream": streaming(self.generate_stream),
            "Tokenize": unary(self.tokenize),
            "GetModelInfo": unary(self.get_model_info),
        }

    async def generate(self, data: bytes, context: Context) -> bytes:
        _, request = await self._read(pb.GenerateRequest, data, context)
        output = await self._frontend.generate(request)
        positions = len(output.prompt_logprobs or ())
        positions += sum(len(choice.logprobs or ()) for choice in output.outputs)
        return await _run(
            positions <= _QUICK_POSITIONS, lambda: write_output(output, request).SerializeToString()
        )

    async def generate_stream(self, data: bytes, context: Context) -> None:
        _, request = await self._read(pb.GenerateStreamRequest, data, context)

        def encode(chunk: Chunk) -> bytes:
            return write_chunk(chunk, request).SerializeToString()

        with await self._frontend.start(request) as generation:
            async for chunk in generation:
                if len(chunk.prompt_logprobs or ()) + len(chunk.logprobs or ()) <= _QUICK_POSITIONS:
                    await context.write(encode(chunk))
                else:
                    await context.write(await asyncio.to_thread(encode, chunk))

    async def tokenize(self, data: bytes, context: Context) -> bytes:
        message, request = await self._read(pb.TokenizeRequest, data, context)
        assert isinstance(message, pb.TokenizeRequest)
        tokens = await self._frontend.tokenize(request)
        spell = self._frontend.preparer.tokenizer.token_bytes

        def encode() -> bytes:
            ids = tokens.tolist()
            spelled = map(spell, ids) if message.return_token_bytes else ()
            return pb.TokenizeResponse(token_ids=ids, token_bytes=spelled).SerializeToString()

        return await _run(tokens.nbytes <= _QUICK_BYTES, encode)

    async def get_model_info(self, data: bytes, context: Context) -> bytes:
        self._tenant(context)
        return write_record(pb.GetModelInfoResponse(), self._frontend.info).SerializeToString()

    def _tenant(self, context: Context) -> str:
        try:
            return self._keyring.tenant(authorization(context))
        except AuthenticationError:
            self._frontend.note_refusal("unauthenticated")
            raise

    async def _read(
        self, kind: type[PromptMessage], data: bytes, context: Context
    ) -> tuple[PromptMessage, Request]:
        tenant, timeout_s = self._tenant(context), context.time_remaining()
        self._frontend.check_admission()

        def read() -> tuple[PromptMessage, Request]:
            message = parse(kind, data)
            return message, read_request(message, tenant, timeout_s)

        try:
            return await _run(len(data) <= _QUICK_BYTES, read)
        except InvalidRequestError:
            self._frontend.note_refusal("invalid")
            raise


async def _run(is_quick: bool, work: Callable[[], _T]) -> _T:
    return work() if is_quick else await asyncio.to_thread(work)
