"""What every public method does around its work: keys, bounded reading, and errors as statuses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from warmfleet.api import limits
from warmfleet.api.grpc_status import to_status
from warmfleet.api.limits import MAX_PROTOBUF_FIELDS
from warmfleet.core.errors import DeadlineExceededError, InvalidRequestError, WarmfleetError
from warmfleet.frontend.budget import Account
from warmfleet.frontend.fairness import Lanes
from warmfleet.frontend.frontend import Frontend

# Parses a message from a client, and refuses first one of too many fields.
#
# Two bytes on the wire can become 64 in memory, and parsing holds the interpreter's lock.

_M = TypeVar("_M", bound=Message)

_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def parse(kind: type[_M], data: bytes) -> _M:
    try:
        if len(data) > 2 * MAX_PROTOBUF_FIELDS:
            _check_count(kind.DESCRIPTOR, data)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        problem = f"is not a {kind.DESCRIPTOR.name}, or has a string that is not valid UTF-8."
        raise InvalidRequestError("request", problem) from None


def refuse_unknown_fields(message: Message, path: str = "") -> None:
    """Raises `InvalidRequestError` for a field that this release's proto lacks, at any depth.

    protobuf would skip it, though a later release's client may mean it to narrow the call. Only
    the field's number is sent, so that is its name here.
    """
    if len(unknown := UnknownFieldSet(message)):
        problem = f"{message.DESCRIPTOR.name} has no such field in this release; nothing was done."
        raise InvalidRequestError(f"{path}field {unknown[0].field_number}", problem)
    for field, value in message.ListFields():
        if isinstance(value, Message):
            refuse_unknown_fields(value, f"{path}{field.name}.")
        elif field.message_type is not None:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            for place, item in items:
                if isinstance(item, Message):
                    refuse_unknown_fields(item, f"{path}{field.name}[{place}].")


def _check_count(descriptor: Any, data: bytes) -> None:
    pending, count = [(descriptor, 0, len(data))], 0
    while pending:
        descriptor, at, end = pending.pop()
        while at < end:
            if (count := count + 1) > MAX_PROTOBUF_FIELDS:
                raise InvalidRequestError("request", f"has more than {count - 1} fields.")
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 == _WITH_LENGTH:
                size, start = _varint(data, at)
                at = start + size
                field = descriptor.fields_by_number.get(tag >> 3 & 2**29 - 1)
                if field is not None and field.message_type is not None:
                    pending.append((field.message_type, start, at))
            else:
                at += _FIXED_BYTES.get(tag & 7, 0)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError


# What every public method does around its work: keys, bounded reading, and errors as statuses.

_log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Method: TypeAlias = Callable[["GrpcCall"], Awaitable[None]]

# gRPC does not say how much of a message has come. So a connection has only a few on their way,
# and one that takes long counts as the largest that it could be.
_READS_AT_ONCE = 8
_SLOW_READ_S = 1.0


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    tenant_of: Callable[[Context], str]  # checks the key, before any method reads anything
    methods: Mapping[str, Method]
    is_strict: bool = False  # whether a request with an unknown field is refused


def authorization(context: Context) -> str | None:
    for key, value in context.invocation_metadata() or ():
        if key == "authorization":
            return str(value)
    return None


class GrpcCall:
    def __init__(
        self,
        context: Context,
        account: Account,
        lanes: Lanes,
        reads: asyncio.Semaphore,
        is_strict: bool,
    ) -> None:
        self.context = context
        self.account = account
        self.is_small = True  # the last message that was read
        self._lanes = lanes
        self._reads = reads
        self._is_strict = is_strict

    async def read(self, kind: type[_M]) -> _M:
        """Raises `EOFError`, which ends the call, if the client has no more to send."""
        async with self._reads:
            data = await self._receive()
        if not isinstance(data, bytes):
            raise EOFError
        self.account.hold(len(data))
        self.is_small = len(data) <= limits.SMALL_BYTES

        def decode() -> _M:
            message = parse(kind, data)
            if self._is_strict:
                refuse_unknown_fields(message)
            return message

        return await self._lanes.run(self.account.tenant, "parse", self.is_small, decode)

    async def write(self, message: Message) -> None:
        await self.context.write(message.SerializeToString())

    async def _receive(self) -> object:
        # Never cancelled, since gRPC would not free a message that came after all.
        reading = asyncio.create_task(self.context.read())
        reading.add_done_callback(lambda _: reading.cancelled() or reading.exception())
        await asyncio.wait([reading], timeout=_SLOW_READ_S)
        if not reading.done():
            self.account.hold(limits.MAX_MESSAGE_BYTES)
            await asyncio.wait([reading], timeout=limits.CLIENT_TIMEOUT_S - _SLOW_READ_S)
            self.account.hold(-limits.MAX_MESSAGE_BYTES)
        if not reading.done():
            raise DeadlineExceededError(f"No request came within {limits.CLIENT_TIMEOUT_S:g} s.")
        return reading.result()


class GrpcCalls:
    """Serves each method as a stream of bytes both ways, which on the wire is the same.

    Otherwise gRPC would take in a whole message before the key is checked, wait for it for ever,
    and call one that cannot be parsed our error.
    """

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._reads: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def handler(self, service: Service) -> Any:
        handlers = {name: self._method_handler(service, name) for name in service.methods}
        return grpc.method_handlers_generic_handler(service.name, handlers)

    def _method_handler(self, service: Service, name: str) -> Any:
        async def handle(_: object, context: Context) -> None:
            try:
                await self._serve(service, name, context)
                return
            except WarmfleetError as error:
                code, details, trailers = to_status(error)
            except (EOFError, grpc.aio.BaseError, asyncio.InvalidStateError):
                return  # The caller is done or gone, or has its status.
            except Exception:
                _log.exception("A gRPC call failed.", extra={"method": name})
                code, details, trailers = grpc.StatusCode.INTERNAL, "See the gateway's log.", ()
            context.set_code(code)
            context.set_details(details)
            context.set_trailing_metadata(trailers)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _serve(self, service: Service, name: str, context: Context) -> None:
        tenant = service.tenant_of(context)
        with self._frontend.noting_refusals(None, tenant):
            account = self._frontend.budget.open(tenant)
        with account:
            reads = self._reads.setdefault(context.peer(), asyncio.Semaphore(_READS_AT_ONCE))
            call = GrpcCall(context, account, self._frontend.lanes, reads, service.is_strict)
            await service.methods[name](call)
