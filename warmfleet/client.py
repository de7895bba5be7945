"""The client for scripts without an event loop."""

import contextlib
import functools
import ipaddress
import os
import queue
import re
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, Unpack

import grpc

from warmfleet.api import checks
from warmfleet.api.arguments import (
    ChatSettings,
    Conversation,
    ParamsArgument,
    PromptArgument,
    PromptsArgument,
    StreamSettings,
    TokenIdsArgument,
    at_position,
    chat_of,
    chat_requests,
    prompt_request,
    prompt_requests,
)
from warmfleet.api.grpc_requests import PromptMessage, write_prompt, write_request
from warmfleet.api.grpc_results import read_chunk, read_output
from warmfleet.api.grpc_status import from_status
from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.api.params import SamplingParams
from warmfleet.api.progress import progress_bar, run_many
from warmfleet.api.request import Request
from warmfleet.api.results import Chunk, ModelInfo, RequestOutput
from warmfleet.core.errors import ConfigError, InvalidRequestError, UnavailableError
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.proto.warmfleet_pb2_grpc import AdminStub, InferenceStub, PinsStub
from warmfleet.wire.codec import read_record
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.status import FleetStatus, Pin

# What the two clients share: settings, messages and errors.

_M = TypeVar("_M", bound=PromptMessage | pb.CreatePinRequest)
_G = TypeVar("_G", pb.GenerateRequest, pb.GenerateStreamRequest)

DEFAULT_ADDRESS = "127.0.0.1:50051"

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),  # A new client inherits no reconnection backoff.
)


class BaseClient:
    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        timeout: float | None = None,
        priority: Literal["online", "batch"] = "online",
        max_concurrency: int = 256,
    ) -> None:
        """
        `tls` is true to trust the system's authorities, or a PEM file of those to trust. `timeout`
        is in seconds, for each request. `max_concurrency` bounds how many prompts of one list are
        in flight.
        """
        if not address or re.match(r"https?://", address):
            raise ConfigError(f"The address {address!r} must be HOST:GRPC_PORT.")
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise ConfigError("The key must be visible ASCII characters.")
        if priority not in ("online", "batch"):
            raise ConfigError("The priority must be 'online' or 'batch'.")
        self.address = address
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._timeout_s = None if timeout is None else checks.number("timeout", timeout, 0, 1e8)
        self._is_batch = priority == "batch"
        self._max_concurrency = checks.integer("max_concurrency", max_concurrency, 1)
        self._credentials = _credentials(tls)
        self._options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not _is_loopback(address)))]

    def _call_options(self, request: Request | None = None) -> dict[str, Any]:
        own_s = None if request is None else request.timeout_s
        return {"metadata": self._metadata, "timeout": self._timeout_s if own_s is None else own_s}

    def _message(self, kind: type[_G], request: Request) -> _G:
        message = kind(**write_request(request))
        if self._is_batch:
            message.priority = pb.PRIORITY_BATCH
        return within_limit(message)

    def _messages(self, requests: Sequence[Request]) -> list[pb.GenerateRequest]:
        """All of them first, so that a wrong one is found before any has run."""
        messages: list[pb.GenerateRequest] = []
        try:
            for request in requests:
                messages.append(self._message(pb.GenerateRequest, request))
        except InvalidRequestError as error:
            raise at_position(error, len(messages), len(requests)) from None
        return messages

    @contextlib.contextmanager
    def _typed_errors(self, index: int = 0, total: int = 1) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as status:
            trailers: Any = status.trailing_metadata() or ()
            error = from_status(status.code(), status.details() or "", dict(tuple(trailers)))
            if isinstance(error, InvalidRequestError):
                error = at_position(error, index, total)
            elif isinstance(error, UnavailableError):
                error = UnavailableError(f"The fleet at {self.address} is unavailable: {error}")
            raise error from None


def one_request(
    prompt: PromptArgument | Conversation,
    params: SamplingParams | None,
    settings: Mapping[str, Any],
) -> Request:
    """`stream` and `tokenize` take a list of messages where they take a prompt."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], dict):
        return prompt_request(replace(chat_of(settings), messages=prompt), params)
    for name in settings:
        raise InvalidRequestError(name, "needs a conversation.")
    return prompt_request(prompt, params)


def with_model(requests: Sequence[Request], model: str | None) -> Sequence[Request]:
    return [replace(request, model=model) for request in requests] if model else requests


def load_message(
    name: str, path: str | os.PathLike[str], replaces: bool
) -> pb.LoadLoraAdapterRequest:
    return pb.LoadLoraAdapterRequest(
        lora_name=checks.text("lora_name", name),
        lora_path=checks.text("lora_path", os.fspath(path)),
        load_inplace=checks.flag("load_inplace", replaces),
    )


def tokenize_message(prompt: PromptArgument | Conversation, spell: bool) -> pb.TokenizeRequest:
    values = write_prompt(one_request(prompt, None, {}))
    return within_limit(pb.TokenizeRequest(**values, return_token_bytes=spell))


def within_limit(message: _M) -> _M:
    if (size := message.ByteSize()) > MAX_MESSAGE_BYTES:
        problem = f"makes a message of {size} bytes; the limit is {MAX_MESSAGE_BYTES}."
        raise InvalidRequestError("prompt", problem)
    return message


def _credentials(tls: bool | str | os.PathLike[str]) -> grpc.ChannelCredentials | None:
    if not tls:
        return None
    try:
        return grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read the certificates in {tls}: {error.strerror}.") from None


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


# The client for asyncio.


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


# The client for scripts without an event loop.


class Client(BaseClient):
    """Talks to a gateway over gRPC. Threads may share it. It raises `WarmfleetError`s."""

    @functools.cached_property
    def _channel(self) -> grpc.Channel:
        if self._credentials is None:
            return grpc.insecure_channel(self.address, self._options)
        return grpc.secure_channel(self.address, self._credentials, self._options)

    @functools.cached_property
    def _inference(self) -> InferenceStub:
        return InferenceStub(self._channel)

    @functools.cached_property
    def _admin(self) -> AdminStub:
        return AdminStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels whatever still runs."""
        self._channel.close()

    def generate(
        self,
        prompts: PromptsArgument | None = None,
        sampling_params: ParamsArgument = None,
        prompt_token_ids: TokenIdsArgument = None,
        use_tqdm: bool = False,
        *,
        model: str | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. The first error cancels the rest."""
        requests = prompt_requests(prompts, sampling_params, prompt_token_ids)
        return self._run(with_model(requests, model), use_tqdm)

    def chat(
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
        """One result for each conversation, in order."""
        chat = chat_of(
            settings,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._run(
            with_model(chat_requests(messages, sampling_params, chat), model), use_tqdm
        )

    def stream(
        self,
        prompt: PromptArgument | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        **settings: Unpack[StreamSettings],
    ) -> Generator[Chunk, None, None]:
        """The answer to one prompt or conversation, as it comes. Closing it cancels the rest."""
        [request] = with_model([one_request(prompt, sampling_params, settings)], model)
        message = self._message(pb.GenerateStreamRequest, request)
        call = self._inference.GenerateStream(message, **self._call_options())
        try:
            with self._typed_errors():
                for response in call:
                    yield read_chunk(response, request)
        finally:
            call.cancel()

    def tokenize(self, prompt: PromptArgument | Conversation) -> list[int]:
        return list(self._call(self._inference.Tokenize, tokenize_message(prompt, False)).token_ids)

    def model_info(self) -> ModelInfo:
        response = self._call(self._inference.GetModelInfo, pb.GetModelInfoRequest())
        return read_record(ModelInfo, response)

    def status(self) -> FleetStatus:
        return read_record(FleetStatus, self._call(self._admin.GetStatus, pb.GetStatusRequest()))

    def scale(self, workers: int) -> None:
        """Sets the wanted number of workers; `status` shows them come and go."""
        self._call(
            self._admin.Scale, pb.ScaleRequest(workers=checks.integer("workers", workers, 1))
        )

    def reset_cache(self) -> None:
        self._call(self._admin.ResetCache, pb.ResetCacheRequest())

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], load_inplace: bool = False
    ) -> AdapterInfo:
        message = load_message(lora_name, lora_path, load_inplace)
        response = self._call(self._admin.LoadLoraAdapter, message)
        return read_record(AdapterInfo, response.adapter)

    def unload_lora_adapter(self, lora_name: str) -> None:
        message = pb.UnloadLoraAdapterRequest(lora_name=checks.text("lora_name", lora_name))
        self._call(self._admin.UnloadLoraAdapter, message)

    def update_weights(self, model: str | os.PathLike[str], revision: str | None = None) -> str:
        """Swaps in weights of the same shape, and returns their version once they are served."""
        message = pb.UpdateWeightsRequest(model=os.fspath(model), revision=revision)
        return str(self._call(self._admin.UpdateWeights, message).weights_version)

    def pin_requests(self, requests: Sequence[Request]) -> Pin:
        """For warmfleet's own use, as are `unpin` and `pins`."""
        message = within_limit(pb.CreatePinRequest(prompts=self._messages(requests)))
        return read_record(Pin, self._call(PinsStub(self._channel).CreatePin, message).pin)

    def unpin(self, pin_id: str) -> None:
        message = pb.DeletePinRequest(id=checks.text("id", pin_id))
        self._call(PinsStub(self._channel).DeletePin, message)

    def pins(self) -> list[Pin]:
        response = self._call(PinsStub(self._channel).ListPins, pb.ListPinsRequest())
        return [read_record(Pin, each) for each in response.pins]

    def _call(self, method: Any, message: object) -> Any:
        with self._typed_errors():
            return method(message, **self._call_options())

    def _run(self, requests: Sequence[Request], show: bool) -> list[RequestOutput]:
        messages = self._messages(requests)
        outputs: dict[int, RequestOutput] = {}
        calls: dict[int, Any] = {}
        done: queue.SimpleQueue[int] = queue.SimpleQueue()

        def note_done(index: int, call: object) -> None:
            done.put(index)

        with progress_bar(len(requests), show) as advance:
            try:
                while len(outputs) < len(requests):
                    index = len(outputs) + len(calls)
                    if index < len(requests) and len(calls) < self._max_concurrency:
                        send = self._inference.Generate.future
                        calls[index] = send(messages[index], **self._call_options())
                        calls[index].add_done_callback(functools.partial(note_done, index))
                        continue
                    index = done.get()
                    with self._typed_errors(index, len(requests)):
                        outputs[index] = read_output(calls.pop(index).result(), requests[index])
                    advance(outputs[index])
            finally:
                for call in calls.values():
                    call.cancel()
        return [outputs[index] for index in range(len(requests))]
