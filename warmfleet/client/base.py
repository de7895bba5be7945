"""What the two clients share: settings, messages and errors."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import grpc

from warmfleet.core.errors import ConfigError, InvalidRequestError, UnavailableError
from warmfleet.frontend import checks
from warmfleet.frontend.arguments import (
    Conversation,
    PromptArgument,
    at_position,
    chat_of,
    prompt_request,
)
from warmfleet.frontend.limits import MAX_MESSAGE_BYTES
from warmfleet.frontend.params import SamplingParams
from warmfleet.frontend.request import Request
from warmfleet.gateway.grpc_status import from_status
from warmfleet.gateway.wire.requests import PromptMessage, write_prompt, write_request
from warmfleet.proto import warmfleet_pb2 as pb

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
