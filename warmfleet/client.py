"""`Client` and `AsyncClient`, which talk to a gateway over gRPC.

Each call is described once, as an `_Rpc`: its method, its message, and how its response is read.
The two clients differ only in how they send one.
"""

import contextlib
import functools
import ipaddress
import os
import queue
import re
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar, Unpack

import grpc
from google.protobuf.message import Message

from warmfleet.api import checks
from warmfleet.api.arguments import (
    ChatSettings,
    MessagesArgument,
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
from warmfleet.api.grpc_pooling import read_pooling_results, write_pooling_requests
from warmfleet.api.grpc_requests import write_prompt, write_request
from warmfleet.api.grpc_results import read_chunk, read_output
from warmfleet.api.grpc_status import from_status
from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.api.params import PoolingParams, SamplingParams
from warmfleet.api.pooling import (
    EmbeddingRequestOutput,
    ScoringRequestOutput,
    TextsArgument,
    as_embedding,
    as_score,
    embed_requests,
    pooling_request,
    score_requests,
)
from warmfleet.api.progress import progress_bar, run_many
from warmfleet.api.request import Request
from warmfleet.api.results import Chunk, ModelInfo, RequestOutput
from warmfleet.core.errors import ConfigError, InvalidRequestError, UnavailableError
from warmfleet.core.ownership import ForgottenCounts
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.proto.warmfleet_pb2_grpc import AdminStub, CacheStub, InferenceStub, PinsStub
from warmfleet.wire.codec import decode
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.status import FleetStatus, Pin, ReloadReport
from warmfleet.wire.timeline import Timeline

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)
_G = TypeVar("_G", pb.GenerateRequest, pb.GenerateStreamRequest)

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),  # A new client inherits no reconnection backoff.
)


@dataclass(frozen=True, slots=True)
class _Rpc(Generic[_T]):
    """Describes one call, whose arguments have been checked and which has not been sent."""

    method: str
    message: Message
    read: Callable[[Any], _T]  # makes the result of a response
    timeout_s: float | None = None  # in place of the client's


def _tokenize(prompt: PromptArgument | MessagesArgument, model: str | None) -> _Rpc[list[int]]:
    fields = write_prompt(_one_request(prompt, None, {}))
    message = pb.TokenizeRequest(**fields, model=_model_field(model))
    return _Rpc("Tokenize", _within_limit(message), lambda response: list(response.token_ids))


def _token_bytes(token_ids: list[int], model: str | None) -> _Rpc[list[bytes]]:
    fields = write_prompt(prompt_request(token_ids, None))
    message = pb.TokenizeRequest(**fields, return_token_bytes=True, model=_model_field(model))
    return _Rpc("Tokenize", _within_limit(message), lambda response: list(response.token_bytes))


def _model_info(model: str | None) -> _Rpc[ModelInfo]:
    message = pb.GetModelInfoRequest(model=_model_field(model))
    return _Rpc("GetModelInfo", message, functools.partial(decode, ModelInfo))


def _status(model: str | None) -> _Rpc[FleetStatus]:
    message = pb.GetStatusRequest(model=_model_field(model))
    return _Rpc("GetStatus", message, functools.partial(decode, FleetStatus))


def _requests(
    request_id: str, tenant: str | None, limit: int, slowest: bool, model: str | None
) -> _Rpc[tuple[Timeline, ...]]:
    message = pb.ListRequestsRequest(
        request_id=checks.text("request_id", request_id),
        tenant=_text_or_none("tenant", tenant),
        limit=checks.integer("limit", limit, 1),
        slowest=checks.flag("slowest", slowest),
        model=_model_field(model),
    )

    def read(response: pb.ListRequestsResponse) -> tuple[Timeline, ...]:
        return tuple(decode(Timeline, each) for each in response.requests)

    return _Rpc("ListRequests", message, read)


def _scale(workers: int, model: str | None) -> _Rpc[None]:
    message = pb.ScaleRequest(
        workers=checks.integer("workers", workers, 1), model=_model_field(model)
    )
    return _Rpc("Scale", message, _no_result)


def _reset_cache(model: str | None) -> _Rpc[None]:
    return _Rpc("ResetCache", pb.ResetCacheRequest(model=_model_field(model)), _no_result)


def _forget(tenant: str | None, cache_salt: str | None) -> _Rpc[ForgottenCounts]:
    message = pb.ForgetRequest(
        tenant=_text_or_none("tenant", tenant), cache_salt=_text_or_none("cache_salt", cache_salt)
    )
    return _Rpc("Forget", message, lambda response: dict(sorted(response.counts.items())))


def _reload() -> _Rpc[ReloadReport]:
    return _Rpc("Reload", pb.ReloadRequest(), functools.partial(decode, ReloadReport))


def _load_adapter(
    name: str, path: str | os.PathLike[str], load_inplace: bool, model: str | None
) -> _Rpc[AdapterInfo]:
    message = pb.LoadLoraAdapterRequest(
        lora_name=checks.text("lora_name", name),
        lora_path=checks.text("lora_path", os.fspath(path)),
        load_inplace=checks.flag("load_inplace", load_inplace),
        model=_model_field(model),
    )
    return _Rpc("LoadLoraAdapter", message, lambda response: decode(AdapterInfo, response.adapter))


def _unload_adapter(name: str) -> _Rpc[None]:
    message = pb.UnloadLoraAdapterRequest(lora_name=checks.text("lora_name", name))
    return _Rpc("UnloadLoraAdapter", message, _no_result)


def _update_weights(
    model: str | os.PathLike[str], revision: str | None, served_model: str | None
) -> _Rpc[str]:
    message = pb.UpdateWeightsRequest(
        model=os.fspath(model),
        revision=revision,
        served_model=_model_field(served_model),
    )
    return _Rpc("UpdateWeights", message, lambda response: str(response.weights_version))


def _model_field(model: str | None) -> str:
    return "" if model is None else checks.text("model", model)


def _text_or_none(field: str, value: str | None) -> str | None:
    return None if value is None else checks.text(field, value)


def _no_result(response: object) -> None:
    """Reads a response that says only that the call succeeded."""


class BaseClient:
    """Holds a client's settings, and describes the calls that depend on them."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        timeout: float | None = None,
        priority: Literal["online", "batch"] = "online",
        max_concurrency: int = 256,
    ) -> None:
        """Checks the settings. The connection is made by the first call.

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
        may_use_proxy = not _is_loopback(address)
        self._options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(may_use_proxy))]

    @functools.cached_property
    def _channel(self) -> Any:
        library: Any = grpc.aio if isinstance(self, AsyncClient) else grpc
        if self._credentials is None:
            return library.insecure_channel(self.address, self._options)
        return library.secure_channel(self.address, self._credentials, self._options)

    @functools.cached_property
    def _methods(self) -> dict[str, Any]:
        """Returns the methods of all the services, by their names, which do not overlap."""
        methods: dict[str, Any] = {}
        for stub in (InferenceStub, AdminStub, CacheStub, PinsStub):
            methods.update(vars(stub(self._channel)))
        return methods

    def _start(self, rpc: _Rpc[Any], as_future: bool = False) -> Any:
        """Calls gRPC, which returns a response, an awaitable or a stream, as the method has it."""
        method = self._methods[rpc.method]
        send = method.future if as_future else method
        timeout_s = self._timeout_s if rpc.timeout_s is None else rpc.timeout_s
        return send(rpc.message, metadata=self._metadata, timeout=timeout_s)

    def _generate(self, request: Request) -> _Rpc[RequestOutput]:
        message = self._generate_message(pb.GenerateRequest, request)
        read = functools.partial(read_output, request=request)
        return _Rpc("Generate", message, read, request.timeout_s)

    def _generate_each(
        self, requests: Sequence[Request], model: str | None = None
    ) -> list[_Rpc[RequestOutput]]:
        """Describes all calls before any is sent, so that nothing runs if one request is wrong."""
        rpcs = []
        for index, request in enumerate(requests):
            try:
                rpcs.append(self._generate(_with_model(request, model)))
            except InvalidRequestError as error:
                raise at_position(error, index, len(requests)) from None
        return rpcs

    def _generate_stream(self, request: Request, model: str | None) -> _Rpc[Chunk]:
        request = _with_model(request, model)
        message = self._generate_message(pb.GenerateStreamRequest, request)
        return _Rpc("GenerateStream", message, lambda response: read_chunk(response, request))

    def _pool(self, requests: Sequence[Request], model: str | None) -> _Rpc[list[RequestOutput]]:
        message = write_pooling_requests(requests, _model_field(model) or requests[0].model)
        if self._is_batch:
            message.priority = pb.PRIORITY_BATCH
        method = "Score" if isinstance(message, pb.ScoreRequest) else "Embed"
        return _Rpc(method, _within_limit(message), read_pooling_results, requests[0].timeout_s)

    def _generate_message(self, kind: type[_G], request: Request) -> _G:
        message = kind(**write_request(request))
        if self._is_batch:
            message.priority = pb.PRIORITY_BATCH
        return _within_limit(message)

    @contextlib.contextmanager
    def _typed_errors(self, index: int = 0, total: int = 1) -> Iterator[None]:
        """Turns a gRPC status into its `WarmfleetError`, for prompt `index` of `total`."""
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


class Client(BaseClient):
    """Talks to a gateway over gRPC. Threads may share it. It raises `WarmfleetError`s."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection, and cancels whatever still runs."""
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
        """Returns one result for each prompt, in order. The first error cancels the rest."""
        requests = prompt_requests(prompts, sampling_params, prompt_token_ids)
        return self._send_all(self._generate_each(requests, model), use_tqdm)

    def chat(
        self,
        messages: MessagesArgument | Iterable[MessagesArgument],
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
        """Returns one result for each conversation, in order. The first error cancels the rest."""
        chat = chat_of(
            settings,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        requests = chat_requests(messages, sampling_params, chat)
        return self._send_all(self._generate_each(requests, model), use_tqdm)

    def stream(
        self,
        prompt: PromptArgument | MessagesArgument,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        **settings: Unpack[StreamSettings],
    ) -> Generator[Chunk, None, None]:
        """Yields the answer to one prompt or conversation. Closing it cancels the rest."""
        rpc = self._generate_stream(_one_request(prompt, sampling_params, settings), model)
        call = self._start(rpc)
        try:
            with self._typed_errors():
                for response in call:
                    yield rpc.read(response)
        finally:
            call.cancel()

    def embed(
        self,
        prompts: PromptsArgument,
        pooling_params: PoolingParams | None = None,
        *,
        model: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Returns the embedding of each text, in order. A call takes at most 2,048."""
        requests = embed_requests(prompts, pooling_request(pooling_params))
        results = self._send(self._pool(requests, model)) if requests else []
        return list(map(as_embedding, results))

    def score(
        self,
        queries: TextsArgument,
        documents: TextsArgument,
        pooling_params: PoolingParams | None = None,
        *,
        model: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Returns the score of each document, for the one query or for that in its place."""
        requests = score_requests(queries, documents, pooling_request(pooling_params))
        results = self._send(self._pool(requests, model)) if requests else []
        return list(map(as_score, results))

    def tokenize(
        self, prompt: PromptArgument | MessagesArgument, *, model: str | None = None
    ) -> list[int]:
        """Returns the token ids that the model would be given for a prompt or a conversation."""
        return self._send(_tokenize(prompt, model))

    def model_info(self, *, model: str | None = None) -> ModelInfo:
        """Describes one of the gateway's models, by default the first."""
        return self._send(_model_info(model))

    def status(self, *, model: str | None = None) -> FleetStatus:
        """Returns the state of the controller and of every worker."""
        return self._send(_status(model))

    def requests(
        self,
        request_id: str = "",
        *,
        tenant: str | None = None,
        limit: int = 20,
        slowest: bool = False,
        model: str | None = None,
    ) -> tuple[Timeline, ...]:
        """Returns the timelines of recent requests: the newest first, or the slowest."""
        return self._send(_requests(request_id, tenant, limit, slowest, model))

    def scale(self, workers: int, *, model: str | None = None) -> None:
        """Sets the wanted number of workers; `status` shows them come and go."""
        self._send(_scale(workers, model))

    def reset_cache(self, *, model: str | None = None) -> None:
        """Empties the prefix cache of every tenant, in every tier: of one model, or of all."""
        self._send(_reset_cache(model))

    def forget(
        self, *, tenant: str | None = None, cache_salt: str | None = None
    ) -> ForgottenCounts:
        """Deletes all that is held of this key's tenant, or of one salt, and counts it by place.

        The admin key may name any `tenant`.
        """
        return self._send(_forget(tenant, cache_salt))

    def reload(self) -> ReloadReport:
        """Has the gateway apply its config file again. After an error, nothing has changed."""
        return self._send(_reload())

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        load_inplace: bool = False,
        *,
        model: str | None = None,
    ) -> AdapterInfo:
        """Loads a LoRA adapter on every worker. With `load_inplace`, the name may be in use."""
        return self._send(_load_adapter(lora_name, lora_path, load_inplace, model))

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Unloads a LoRA adapter. Requests that have begun with it finish with it."""
        self._send(_unload_adapter(lora_name))

    def update_weights(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        *,
        served_model: str | None = None,
    ) -> str:
        """Swaps in weights of the same shape, and returns their version once they are served."""
        return self._send(_update_weights(model, revision, served_model))

    def pin_requests(self, requests: Sequence[Request]) -> Pin:
        """Computes the requests' prompts and keeps them cached. It is for warmfleet's own use."""
        prompts: list[Any] = [rpc.message for rpc in self._generate_each(requests)]
        message = _within_limit(pb.CreatePinRequest(prompts=prompts))
        return self._send(_Rpc("CreatePin", message, lambda response: decode(Pin, response.pin)))

    def unpin(self, pin_id: str) -> None:
        """Lets a pin's prompts be evicted again. It is for warmfleet's own use."""
        message = pb.DeletePinRequest(id=checks.text("id", pin_id))
        self._send(_Rpc("DeletePin", message, _no_result))

    def pins(self, of_all_tenants: bool = False) -> list[Pin]:
        """Returns the pins of this key's tenant, or all. It is for warmfleet's own use."""
        method = "ListAllPins" if of_all_tenants else "ListPins"
        message = pb.ListAllPinsRequest() if of_all_tenants else pb.ListPinsRequest()
        pins = self._send(_Rpc(method, message, lambda response: response.pins))
        return [decode(Pin, pin) for pin in pins]

    def _send(self, rpc: _Rpc[_T]) -> _T:
        with self._typed_errors():
            return rpc.read(self._start(rpc))

    def _send_all(self, rpcs: list[_Rpc[RequestOutput]], use_tqdm: bool) -> list[RequestOutput]:
        """Sends the calls, at most `max_concurrency` at a time, and returns results in order."""
        outputs: dict[int, RequestOutput] = {}
        in_flight: dict[int, Any] = {}  # gRPC's futures, by index
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()

        def note_finished(index: int, future: object) -> None:
            finished.put(index)

        with progress_bar(len(rpcs), use_tqdm) as advance:
            try:
                while len(outputs) < len(rpcs):
                    num_sent = len(outputs) + len(in_flight)
                    if num_sent < len(rpcs) and len(in_flight) < self._max_concurrency:
                        future = self._start(rpcs[num_sent], as_future=True)
                        in_flight[num_sent] = future
                        future.add_done_callback(functools.partial(note_finished, num_sent))
                        continue
                    index = finished.get()
                    with self._typed_errors(index, len(rpcs)):
                        outputs[index] = rpcs[index].read(in_flight.pop(index).result())
                    advance(outputs[index])
            finally:
                for future in in_flight.values():
                    future.cancel()
        return [outputs[index] for index in range(len(rpcs))]


class AsyncClient(BaseClient):
    """Offers `Client`'s calls as coroutines. It belongs to the event loop that first uses it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection, and cancels whatever still runs."""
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
        """Returns one result for each prompt, in order. The first error cancels the rest."""
        requests = prompt_requests(prompts, sampling_params, prompt_token_ids)
        return await self._send_all(self._generate_each(requests, model), use_tqdm)

    async def chat(
        self,
        messages: MessagesArgument | Iterable[MessagesArgument],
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
        """Returns one result for each conversation, in order. The first error cancels the rest."""
        chat = chat_of(
            settings,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        requests = chat_requests(messages, sampling_params, chat)
        return await self._send_all(self._generate_each(requests, model), use_tqdm)

    async def stream(
        self,
        prompt: PromptArgument | MessagesArgument,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        **settings: Unpack[StreamSettings],
    ) -> AsyncGenerator[Chunk, None]:
        """Yields the answer to one prompt or conversation. Closing it cancels the rest."""
        rpc = self._generate_stream(_one_request(prompt, sampling_params, settings), model)
        call = self._start(rpc)
        try:
            with self._typed_errors():
                async for response in call:
                    yield rpc.read(response)
        finally:
            call.cancel()

    async def embed(
        self,
        prompts: PromptsArgument,
        pooling_params: PoolingParams | None = None,
        *,
        model: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Returns the embedding of each text, in order. A call takes at most 2,048."""
        requests = embed_requests(prompts, pooling_request(pooling_params))
        results = await self._send(self._pool(requests, model)) if requests else []
        return list(map(as_embedding, results))

    async def score(
        self,
        queries: TextsArgument,
        documents: TextsArgument,
        pooling_params: PoolingParams | None = None,
        *,
        model: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Returns the score of each document, for the one query or for that in its place."""
        requests = score_requests(queries, documents, pooling_request(pooling_params))
        results = await self._send(self._pool(requests, model)) if requests else []
        return list(map(as_score, results))

    async def tokenize(
        self, prompt: PromptArgument | MessagesArgument, *, model: str | None = None
    ) -> list[int]:
        """Returns the token ids that the model would be given for a prompt or a conversation."""
        return await self._send(_tokenize(prompt, model))

    async def model_info(self, *, model: str | None = None) -> ModelInfo:
        """Describes one of the gateway's models, by default the first."""
        return await self._send(_model_info(model))

    async def status(self, *, model: str | None = None) -> FleetStatus:
        """Returns the state of the controller and of every worker."""
        return await self._send(_status(model))

    async def requests(
        self,
        request_id: str = "",
        *,
        tenant: str | None = None,
        limit: int = 20,
        slowest: bool = False,
        model: str | None = None,
    ) -> tuple[Timeline, ...]:
        """Returns the timelines of recent requests: the newest first, or the slowest."""
        return await self._send(_requests(request_id, tenant, limit, slowest, model))

    async def scale(self, workers: int, *, model: str | None = None) -> None:
        """Sets the wanted number of workers; `status` shows them come and go."""
        await self._send(_scale(workers, model))

    async def reset_cache(self, *, model: str | None = None) -> None:
        """Empties the prefix cache of every tenant, in every tier: of one model, or of all."""
        await self._send(_reset_cache(model))

    async def forget(
        self, *, tenant: str | None = None, cache_salt: str | None = None
    ) -> ForgottenCounts:
        """Deletes all that is held of this key's tenant, or of one salt, and counts it by place.

        The admin key may name any `tenant`.
        """
        return await self._send(_forget(tenant, cache_salt))

    async def reload(self) -> ReloadReport:
        """Has the gateway apply its config file again. After an error, nothing has changed."""
        return await self._send(_reload())

    async def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        load_inplace: bool = False,
        *,
        model: str | None = None,
    ) -> AdapterInfo:
        """Loads a LoRA adapter on every worker. With `load_inplace`, the name may be in use."""
        return await self._send(_load_adapter(lora_name, lora_path, load_inplace, model))

    async def unload_lora_adapter(self, lora_name: str) -> None:
        """Unloads a LoRA adapter. Requests that have begun with it finish with it."""
        await self._send(_unload_adapter(lora_name))

    async def update_weights(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        *,
        served_model: str | None = None,
    ) -> str:
        """Swaps in weights of the same shape, and returns their version once they are served."""
        return await self._send(_update_weights(model, revision, served_model))

    async def run(self, request: Request) -> RequestOutput:
        """Runs one request, as `Frontend.generate` would. It is for warmfleet's own use."""
        if request.pooling is None:
            return await self._send(self._generate(request))
        try:
            [result] = await self._send(self._pool([request], None))
        except InvalidRequestError as error:
            if not error.field.endswith("[0]"):
                raise
            # The gateway saw a list of one, but the text has its own place in the caller's.
            raise InvalidRequestError(request.pooling.field, error.problem) from None
        return result

    async def token_bytes(self, token_ids: list[int], model: str | None = None) -> list[bytes]:
        """Returns the bytes that each token stands for. It is for warmfleet's own use."""
        return await self._send(_token_bytes(token_ids, model))

    async def _send(self, rpc: _Rpc[_T]) -> _T:
        with self._typed_errors():
            return rpc.read(await self._start(rpc))

    async def _send_all(
        self, rpcs: list[_Rpc[RequestOutput]], use_tqdm: bool
    ) -> list[RequestOutput]:
        async def send(index: int) -> RequestOutput:
            return await self._send(rpcs[index])

        with progress_bar(len(rpcs), use_tqdm) as advance:
            return await run_many(send, len(rpcs), self._max_concurrency, advance)


def _one_request(
    prompt: PromptArgument | MessagesArgument,
    params: SamplingParams | None,
    settings: Mapping[str, Any],
) -> Request:
    """Returns the request for `stream` or `tokenize`, which take a prompt or a list of messages."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], dict):
        return prompt_request(replace(chat_of(settings), messages=prompt), params)
    if settings:
        raise InvalidRequestError(next(iter(settings)), "needs a conversation.")
    return prompt_request(prompt, params)


def _with_model(request: Request, model: str | None) -> Request:
    return replace(request, model=model) if model else request


def _within_limit(message: _M) -> _M:
    """Returns `message`, unless the gateway would refuse it for its size."""
    size = message.ByteSize()
    if size > MAX_MESSAGE_BYTES:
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
