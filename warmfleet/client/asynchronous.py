"""The client for asyncio."""

import functools
import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import grpc

from warmfleet.client.base import (
    BaseClient,
    load_message,
    one_request,
    tokenize_message,
    with_model,
)
from warmfleet.frontend import checks
from warmfleet.frontend.arguments import (
    ChatSettings,
    Conversation,
    ParamsArgument,
    PromptArgument,
    PromptsArgument,
    StreamSettings,
    TokenIdsArgument,
    chat_of,
    chat_requests,
    prompt_requests,
)
from warmfleet.frontend.many import run_many
from warmfleet.frontend.params import SamplingParams
from warmfleet.frontend.progress import progress_bar
from warmfleet.frontend.request import Request
from warmfleet.frontend.results import Chunk, ModelInfo, RequestOutput
from warmfleet.gateway.wire.records import read_record
from warmfleet.gateway.wire.results import read_chunk, read_output
from warmfleet.messages.adapters import AdapterInfo
from warmfleet.messages.status import FleetStatus
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.proto.warmfleet_pb2_grpc import AdminStub, InferenceStub


class AsyncClient(BaseClient):
    """`Client`, with every method a coroutine. It belongs to the loop that first uses it."""

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        if self._credentials is None:
            return grpc.aio.insecure_channel(self.address, self._options)
        return grpc.aio.secure_channel(self.address, self._credentials, self._options)

    @functools.cached_property
    def _inference(self) -> Any:
        return InferenceStub(self._channel)

    @functools.cached_property
    def _admin(self) -> Any:
        return AdminStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def generate(
        self,
        prompts: PromptsArgument | None = None,
        sampling_params: ParamsArgument = None,
        prompt_token_ids: TokenIdsArgument = None,
        use_tqdm: bool = False,
        *,
        model: str | None = None,
    ) -> list[RequestOutput]:
        requests = prompt_requests(prompts, sampling_params, prompt_token_ids)
        return await self._run_all(with_model(requests, model), use_tqdm)

    async def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: ParamsArgument = None,
        use_tqdm: bool = False,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        model: str | None = None,
        **settings: Unpack[ChatSettings],
    ) -> list[RequestOutput]:
        chat = chat_of(
            settings,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        return await self._run_all(
            with_model(chat_requests(messages, sampling_params, chat), model), use_tqdm
        )

    async def stream(
        self,
        prompt: PromptArgument | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        **settings: Unpack[StreamSettings],
    ) -> AsyncGenerator[Chunk, None]:
        [request] = with_model([one_request(prompt, sampling_params, settings)], model)
        message = self._message(pb.GenerateStreamRequest, request)
        call = self._inference.GenerateStream(message, **self._call_options())
        try:
            with self._typed_errors():
                async for response in call:
                    yield read_chunk(response, request)
        finally:
            call.cancel()

    async def tokenize(self, prompt: PromptArgument | Conversation) -> list[int]:
        response = await self._call(self._inference.Tokenize, tokenize_message(prompt, False))
        return list(response.token_ids)

    async def model_info(self) -> ModelInfo:
        response = await self._call(self._inference.GetModelInfo, pb.GetModelInfoRequest())
        return read_record(ModelInfo, response)

    async def status(self) -> FleetStatus:
        response = await self._call(self._admin.GetStatus, pb.GetStatusRequest())
        return read_record(FleetStatus, response)

    async def scale(self, workers: int) -> None:
        message = pb.ScaleRequest(workers=checks.integer("workers", workers, 1))
        await self._call(self._admin.Scale, message)

    async def reset_cache(self) -> None:
        await self._call(self._admin.ResetCache, pb.ResetCacheRequest())

    async def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], load_inplace: bool = False
    ) -> AdapterInfo:
        message = load_message(lora_name, lora_path, load_inplace)
        response = await self._call(self._admin.LoadLoraAdapter, message)
        return read_record(AdapterInfo, response.adapter)

    async def unload_lora_adapter(self, lora_name: str) -> None:
        message = pb.UnloadLoraAdapterRequest(lora_name=checks.text("lora_name", lora_name))
        await self._call(self._admin.UnloadLoraAdapter, message)

    async def update_weights(
        self, model: str | os.PathLike[str], revision: str | None = None
    ) -> str:
        message = pb.UpdateWeightsRequest(model=os.fspath(model), revision=revision)
        return str((await self._call(self._admin.UpdateWeights, message)).weights_version)

    async def run(self, request: Request) -> RequestOutput:
        """For warmfleet's own use: `Frontend.generate` at a distance."""
        message = self._message(pb.GenerateRequest, request)
        with self._typed_errors():
            response = await self._inference.Generate(message, **self._call_options(request))
        return read_output(response, request)

    async def token_bytes(self, token_ids: list[int]) -> list[bytes]:
        """For warmfleet's own use: what each token spells."""
        response = await self._call(self._inference.Tokenize, tokenize_message(token_ids, True))
        return list(response.token_bytes)

    async def _call(self, method: Any, message: object) -> Any:
        with self._typed_errors():
            return await method(message, **self._call_options())

    async def _run_all(self, requests: Sequence[Request], show: bool) -> list[RequestOutput]:
        messages = self._messages(requests)

        async def run(index: int) -> RequestOutput:
            response = await self._call(self._inference.Generate, messages[index])
            return read_output(response, requests[index])

        with progress_bar(len(requests), show) as advance:
            return await run_many(run, len(requests), self._max_concurrency, advance)
