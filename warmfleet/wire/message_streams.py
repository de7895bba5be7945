"""Streams of protobuf messages over plain TCP, for the traffic that each request and token causes.

A message of `grpc.aio` passes through a second thread at both ends, which costs more than all that
a gateway or the controller then does with it. So the three busy streams go around it:

    caller                                   server
    LocateStreams, over gRPC          ->     the port of its `StreamPort`
    the fleet's proof, a `StreamKind` ->
    length, message, length, ...     <->     length, message, length, ...
"""

import asyncio
import contextlib
import functools
import hmac
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from enum import IntEnum
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from warmfleet.core.tasks import Tasks
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto import internal_pb2_grpc as services
from warmfleet.wire.channels import TLS_NAME, Credentials

# What opening or using a stream raises when its peer is gone.
PEER_ERRORS = (OSError, asyncio.IncompleteReadError, grpc.aio.AioRpcError)

_LENGTH = struct.Struct("<I")
_GREETING_S = 5.0  # for a caller to show that it knows the fleet's secret
_IDLE_S = 20  # Then the kernel asks whether the peer's machine is still there.
_UNACKNOWLEDGED_MS = 60_000  # Then it gives the connection up.

_tls_contexts = functools.lru_cache(8)(Credentials.tls_contexts)  # They are slow to make.

_M = TypeVar("_M", bound=Message)


class StreamKind(IntEnum):
    """Names a stream. `proto/internal.proto` has its messages, such as `ReportRequest`."""

    REPORT = 1  # from a worker to the controller
    PLACE = 2  # from a gateway to the controller
    GENERATE = 3  # from a gateway to a worker


class MessageStream:
    """Is one end of a stream. Its calls raise one of `PEER_ERRORS` once the other end has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._check_open()
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)

    async def write(self, message: Message) -> None:
        """Sends a message. It waits only while the peer is far behind."""
        self._check_open()
        data = message.SerializeToString()
        self._writer.write(_LENGTH.pack(len(data)) + data)
        await self._writer.drain()

    async def read(self, kind: type[_M]) -> _M:
        """Waits for the next message."""
        [length] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        return kind.FromString(await self._reader.readexactly(length))

    def _check_open(self) -> None:
        """Raises one error for a closed connection, where each kind of event loop has its own."""
        if self._writer.is_closing():
            raise ConnectionResetError("the peer hung up")


StreamHandler: TypeAlias = Callable[[MessageStream], Awaitable[None]]


class StreamPort(services.StreamServiceServicer):
    """Accepts streams from callers that know the fleet's secret, beside a gRPC server."""

    def __init__(self, credentials: Credentials, host: str, server: grpc.aio.Server) -> None:
        """Call it before `server` starts, which then tells callers of this port."""
        self._credentials = credentials
        self._host = host
        self._handlers: Mapping[StreamKind, StreamHandler] = {}
        self._listener: asyncio.Server | None = None
        self._serving = Tasks()
        services.add_StreamServiceServicer_to_server(self, server)

    async def start(self, handlers: Mapping[StreamKind, StreamHandler]) -> None:
        """Begins to give each stream to the handler of its kind, which a peer's error may end."""
        self._handlers = handlers
        tls = _tls_contexts(self._credentials)
        self._listener = await asyncio.start_server(
            self._accept, self._host, 0, ssl=tls[1] if tls else None, backlog=1024
        )

    async def stop(self) -> None:
        """Stops listening, and hangs up on every caller."""
        if self._listener is not None:
            self._listener.close()
            self._listener = None
        await self._serving.close()

    async def LocateStreams(
        self, request: pb.LocateStreamsRequest, context: Any
    ) -> pb.LocateStreamsResponse:
        """Returns the port."""
        if self._listener is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "This process is stopping.")
        assert self._listener is not None
        return pb.LocateStreamsResponse(port=self._listener.sockets[0].getsockname()[1])

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._listener is None:  # Its handshake was under way when the port stopped.
            writer.transport.abort()
            return
        serving = self._serving.start(self._serve(reader, writer))
        serving.add_done_callback(lambda _: writer.transport.abort())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        proof = self._credentials.proof
        with contextlib.suppress(*PEER_ERRORS):
            async with asyncio.timeout(_GREETING_S):
                greeting = await reader.readexactly(len(proof) + 1)
            if hmac.compare_digest(greeting[:-1], proof):
                await self._handlers[StreamKind(greeting[-1])](MessageStream(reader, writer))


@contextlib.asynccontextmanager
async def open_stream(
    credentials: Credentials, address: str, kind: StreamKind
) -> AsyncIterator[MessageStream]:
    """Opens a stream, for the block, to the process whose gRPC server is at `address`.

    It has no timeout of its own, since each caller watches for silence.
    """
    async with credentials.connect(address) as channel:
        locate = services.StreamServiceStub(channel).LocateStreams
        located = await locate(pb.LocateStreamsRequest(), metadata=credentials.metadata)
    host = address.rpartition(":")[0].strip("[]")
    tls = _tls_contexts(credentials)
    reader, writer = await asyncio.open_connection(
        host, located.port, ssl=tls[0] if tls else None, server_hostname=TLS_NAME if tls else None
    )
    try:
        stream = MessageStream(reader, writer)
        writer.write(credentials.proof + bytes([kind]))
        yield stream
    finally:
        writer.transport.abort()
