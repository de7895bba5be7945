"""What every public method does around its work: keys, bounded reading, and errors as statuses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import grpc
from google.protobuf.message import Message

from warmfleet.core.errors import DeadlineExceededError, WarmfleetError
from warmfleet.frontend import limits
from warmfleet.frontend.budget import Account
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.lanes import Lanes
from warmfleet.gateway.grpc_status import to_status
from warmfleet.gateway.wire.parsing import parse, refuse_unknown_fields

_log = logging.getLogger(__name__)
_M = TypeVar("_M", bound=Message)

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
