"""Does what every public gRPC method needs: checks the key, reads within bounds, maps errors."""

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
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.catalog import Catalog

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Method: TypeAlias = Callable[["GrpcCall"], Awaitable[None]]

_M = TypeVar("_M", bound=Message)
_T = TypeVar("_T")
_log = logging.getLogger(__name__)

# gRPC does not say how much of a message has come. So a connection has only a few on their way,
# and one that takes long counts as the largest that it could be.
_READS_AT_ONCE = 8
_SLOW_READ_S = 1.0

# protobuf's wire format. A field starts with a tag: its number, and then three bits of wire type.
_WIRE_TYPE_BITS = 3
_WIRE_TYPE_MASK = 0b111
_FIELD_NUMBER_MASK = 2**29 - 1
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_MAX_VARINT_BYTES = 10
_MIN_FIELD_BYTES = 2


@dataclass(frozen=True, slots=True)
class Service:
    """Describes a gRPC service: its methods, and whose calls they take."""

    name: str
    tenant_of: Callable[[Context], str]  # checks the key, before any method reads anything
    methods: Mapping[str, Method]
    is_strict: bool = False  # whether a request with an unknown field is refused


def authorization(context: Context) -> str | None:
    """Returns the call's `authorization` header, if it has one."""
    return metadata_value(context, "authorization")


def metadata_value(context: Context, name: str) -> str | None:
    """Returns the call's first header of this name, if it has one."""
    for key, value in context.invocation_metadata() or ():
        if key == name:
            return str(value)
    return None


class GrpcCall:
    """Reads and writes the messages of one admitted call, and charges them to its `account`."""

    def __init__(
        self,
        context: Context,
        account: Account,
        intake: Frontend,
        *,
        reads: asyncio.Semaphore,
        is_strict: bool,
    ) -> None:
        self.context = context
        self.account = account
        self.tenant = account.tenant
        self._intake = intake
        self._reads = reads  # shared by the calls of a connection
        self._is_strict = is_strict
        self._is_small = True  # the last message that was read

    async def read(self, kind: type[_M]) -> _M:
        """Returns the next message. Raises `EOFError`, which ends the call, if there is none."""
        async with self._reads:
            data = await self._receive()
        if not isinstance(data, bytes):
            raise EOFError
        self.account.hold(len(data))
        self._is_small = len(data) <= limits.SMALL_BYTES

        def decode() -> _M:
            message = _parse(kind, data)
            if self._is_strict:
                _refuse_unknown_fields(message)
            return message

        return await self.parse(decode)

    async def parse(self, work: Callable[[], _T]) -> _T:
        """Runs work that grows with the last message, off the event loop if that was large."""
        return await self._intake.work_queues.run(self.tenant, "parse", self._is_small, work)

    async def write(self, message: Message) -> None:
        """Sends a message to the client."""
        await self.context.write(message.SerializeToString())

    async def build_and_write(self, build: Callable[[], Message], is_quick: bool) -> None:
        """Sends the message that `build` returns, which runs off the event loop unless quick."""
        await self.write(await self._intake.work_queues.run(self.tenant, "reply", is_quick, build))

    async def _receive(self) -> object:
        # The read is never cancelled, since gRPC would not free a message that came after all.
        reading = asyncio.create_task(self.context.read())
        reading.add_done_callback(_retrieve_error)
        await asyncio.wait([reading], timeout=_SLOW_READ_S)
        if not reading.done():
            self.account.hold(limits.MAX_MESSAGE_BYTES)
            await asyncio.wait([reading], timeout=limits.CLIENT_TIMEOUT_S - _SLOW_READ_S)
            self.account.hold(-limits.MAX_MESSAGE_BYTES)
        if not reading.done():
            raise DeadlineExceededError(f"No request came within {limits.CLIENT_TIMEOUT_S:g} s.")
        return reading.result()


def _retrieve_error(task: asyncio.Task[Any]) -> None:
    """Keeps asyncio from logging the error of a task that nobody waits for any more."""
    if not task.cancelled():
        task.exception()


class GrpcHandlers:
    """Serves each method as a stream of bytes both ways, which on the wire is the same.

    Otherwise gRPC would take in a whole message before the key is checked, wait for it for ever,
    and report one that cannot be parsed as our error.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._reads_by_peer: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def for_service(self, service: Service) -> Any:
        """Returns the handler that a gRPC server needs for `service`."""
        handlers = {name: self._for_method(service, name) for name in service.methods}
        return grpc.method_handlers_generic_handler(service.name, handlers)

    def _for_method(self, service: Service, name: str) -> Any:
        async def handle(_: object, context: Context) -> None:
            try:
                await self._serve(service, name, context)
            except WarmfleetError as error:
                _set_status(context, *to_status(error))
            except (EOFError, grpc.aio.BaseError, asyncio.InvalidStateError):
                pass  # The caller is done or gone, or has its status.
            except Exception:
                _log.exception("A gRPC call failed.", extra={"method": name})
                _set_status(context, grpc.StatusCode.INTERNAL, "See the gateway's log.", ())

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _serve(self, service: Service, name: str, context: Context) -> None:
        intake = self._catalog.intake
        tenant = service.tenant_of(context)
        with intake.noting_refusals(None, tenant):
            account = intake.budget.open(tenant)
        with account:
            peer = context.peer()
            reads = self._reads_by_peer.setdefault(peer, asyncio.Semaphore(_READS_AT_ONCE))
            call = GrpcCall(context, account, intake, reads=reads, is_strict=service.is_strict)
            await service.methods[name](call)


def _set_status(context: Context, code: grpc.StatusCode, details: str, trailers: Any) -> None:
    context.set_code(code)
    context.set_details(details)
    context.set_trailing_metadata(trailers)


def _parse(kind: type[_M], data: bytes) -> _M:
    """Parses a message from a client, unless it has too many fields.

    Two bytes on the wire can become 64 in memory, and parsing holds the interpreter's lock.
    """
    try:
        if len(data) > _MIN_FIELD_BYTES * MAX_PROTOBUF_FIELDS:
            _check_field_count(kind.DESCRIPTOR, data)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        problem = f"is not a {kind.DESCRIPTOR.name}, or has a string that is not valid UTF-8."
        raise InvalidRequestError("request", problem) from None


def _check_field_count(root: Any, data: bytes) -> None:
    """Counts the fields of a serialized message at every depth, without building any."""
    pending = [(root, 0, len(data))]  # a message's descriptor, its start and its end
    num_fields = 0
    while pending:
        descriptor, position, end = pending.pop()
        while position < end:
            num_fields += 1
            if num_fields > MAX_PROTOBUF_FIELDS:
                raise InvalidRequestError("request", f"has more than {MAX_PROTOBUF_FIELDS} fields.")
            tag, position = _read_varint(data, position)
            wire_type = tag & _WIRE_TYPE_MASK
            if wire_type == _VARINT:
                _, position = _read_varint(data, position)
            elif wire_type == _LENGTH_DELIMITED:
                size, start = _read_varint(data, position)
                position = start + size
                number = (tag >> _WIRE_TYPE_BITS) & _FIELD_NUMBER_MASK
                field = descriptor.fields_by_number.get(number)
                if field is not None and field.message_type is not None:
                    pending.append((field.message_type, start, position))
            else:
                position += _FIXED_BYTES.get(wire_type, 0)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the value of the varint at `start`, and where it ends."""
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        byte = data[start + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError


def _refuse_unknown_fields(message: Message, path: str = "") -> None:
    """Raises `InvalidRequestError` for a field that this release's proto lacks, at any depth.

    protobuf would skip it, though a later release's client may mean it to narrow the call. Only
    the field's number is sent, so that is its name here.
    """
    unknown = UnknownFieldSet(message)
    if len(unknown):
        problem = f"{message.DESCRIPTOR.name} has no such field in this release; nothing was done."
        raise InvalidRequestError(f"{path}field {unknown[0].field_number}", problem)
    for field, value in message.ListFields():
        if isinstance(value, Message):
            _refuse_unknown_fields(value, f"{path}{field.name}.")
        elif field.message_type is not None:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            for key, item in items:
                if isinstance(item, Message):
                    _refuse_unknown_fields(item, f"{path}{field.name}[{key}].")
