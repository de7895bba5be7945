"""What every public method does around its work: keys, parsing, and errors as statuses."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from warmfleet.core.errors import InvalidRequestError, WarmfleetError
from warmfleet.gateway.grpc_status import to_status

_log = logging.getLogger(__name__)
_M = TypeVar("_M", bound=Message)

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
# Methods get and give bytes. So a refusal costs no parsing, and a message that cannot be parsed is
# the caller's error, where gRPC would call it ours.
Method: TypeAlias = Callable[[bytes, Context], Awaitable[bytes | None]]


def authorization(context: Context) -> str | None:
    for key, value in context.invocation_metadata() or ():
        if key == "authorization":
            return str(value)
    return None


def parse(kind: type[_M], data: bytes) -> _M:
    try:
        return kind.FromString(data)
    except DecodeError:
        problem = f"is not a {kind.DESCRIPTOR.name}, or has a string that is not valid UTF-8."
        raise InvalidRequestError("request", problem) from None


def unary(method: Method) -> Any:
    return grpc.unary_unary_rpc_method_handler(_with_statuses(method))


def streaming(method: Method) -> Any:
    """`method` sends with `context.write`. A generator would miss a cancellation at a `yield`."""
    return grpc.unary_stream_rpc_method_handler(_with_statuses(method))


def _with_statuses(method: Method) -> Method:
    @functools.wraps(method)
    async def handle(data: bytes, context: Context) -> bytes | None:
        try:
            return await method(data, context)
        except WarmfleetError as error:
            code, details, trailers = to_status(error)
        except (grpc.aio.InternalError, asyncio.InvalidStateError):
            return None  # A write found the caller gone.
        except Exception:
            _log.exception("A gRPC call failed.", extra={"method": method.__name__})
            code, details, trailers = grpc.StatusCode.INTERNAL, "See the gateway's log.", ()
        context.set_code(code)
        context.set_details(details)
        context.set_trailing_metadata(trailers)
        return None

    return handle
