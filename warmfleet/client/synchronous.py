"""The client for scripts without an event loop."""

import functools
import os
import queue
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import grpc

from warmfleet.client.base import (
    BaseClient,
    load_message,
    one_request,
    tokenize_message,
    with_model,
    within_limit,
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
from warmfleet.frontend.params import SamplingParams
from warmfleet.frontend.progress import progress_bar
from warmfleet.frontend.request import Request
from warmfleet.frontend.results import Chunk, ModelInfo, RequestOutput
from warmfleet.gateway.wire.records import read_record
from warmfleet.gateway.wire.results import read_chunk, read_output
from warmfleet.messages.adapters import AdapterInfo
from warmfleet.messages.pins import Pin
from warmfleet.messages.status import FleetStatus
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.proto.warmfleet_pb2_grpc import AdminStub, InferenceStub, PinsStub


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
