"""TCP connections within a fleet, for bytes that are too many to copy in and out of gRPC."""

import asyncio
import contextlib
import functools
import hmac
import logging
import socket
import ssl
import struct
import time
from collections.abc import Callable
from concurrent.futures import Future

from warmfleet.core.arrays import Bytes
from warmfleet.core.tasks import Tasks, in_daemon_thread
from warmfleet.wire.channels import TLS_NAME, Credentials, join_address

TIMEOUT_S = 5.0  # to connect, and for each send or receive
MAX_CALLERS = 64  # Further ones wait to be accepted.

_ACCEPT_PAUSE_S = 0.1

_log = logging.getLogger(__name__)


class BulkConnection:
    """Sends and receives whole buffers. A call blocks its thread, and may raise `OSError`.

    Without TLS, a call gives up the GIL only once.
    """

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._flags = 0
        if not isinstance(connected, ssl.SSLSocket):
            # With Python's own timeout, each call would return what little is there. So the socket
            # blocks until it has all, and the kernel keeps the time.
            self._flags = socket.MSG_WAITALL
            connected.setblocking(True)
            seconds, microseconds = divmod(int(TIMEOUT_S * 1e6), 10**6)
            limit = struct.pack("ll", seconds, microseconds)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connected.setsockopt(socket.SOL_SOCKET, option, limit)

    def send(self, data: Bytes | bytes) -> None:
        """Sends all of `data`."""
        self._repeat(self._socket.send, data)

    def receive_into(self, memory: Bytes | bytearray) -> None:
        """Fills all of `memory`."""
        self._repeat(lambda rest: self._socket.recv_into(rest, 0, self._flags), memory)

    def receive(self, num_bytes: int) -> bytearray:
        """Returns exactly so many bytes."""
        data = bytearray(num_bytes)
        self.receive_into(data)
        return data

    @staticmethod
    def _repeat(move: Callable[[memoryview], int], memory: Bytes | bytes | bytearray) -> None:
        """Calls `move`, which returns a count of bytes, until all have moved or time is up."""
        rest = memoryview(memory).cast("B")  # type: ignore[arg-type]
        deadline_s = time.monotonic() + TIMEOUT_S
        while rest:
            if time.monotonic() >= deadline_s:
                raise TimeoutError(f"the peer took more than {TIMEOUT_S:g} s")
            with contextlib.suppress(BlockingIOError):  # The kernel's timeout.
                count = move(rest)
                if not count:
                    raise ConnectionError("the peer hung up")
                rest = rest[count:]


# One side of what is said over a connection. It runs on a thread of its own.
Dialogue = Callable[[BulkConnection], None]


class BulkPort:
    """Answers callers that know the fleet's secret, and calls other such ports."""

    def __init__(self, credentials: Credentials, host: str, answer: Dialogue) -> None:
        self._tls = credentials.tls_contexts()
        self._proof = credentials.proof
        self._answer = answer
        self._listener = socket.create_server((host, 0), family=_family_of(host), backlog=1024)
        self._listener.setblocking(False)
        self.address = join_address(host, self._listener.getsockname()[1])
        self._tasks = Tasks()

    def start(self) -> None:
        """Begins to accept callers, and has `answer` talk to each."""
        self._tasks.start(self._accept())

    async def close(self) -> None:
        """Cuts the connections that it has accepted, and stops listening."""
        await self._tasks.close()
        self._listener.close()

    async def call(self, address: str, talk: Dialogue) -> None:
        """Connects to another port and has `talk` speak to it, or raises `OSError`.

        Even if this is cancelled, `talk` has ended by the time it returns.
        """
        host, _, port = address.rpartition(":")
        with socket.socket(_family_of(host)) as raw:
            raw.setblocking(False)
            async with asyncio.timeout(TIMEOUT_S):
                await asyncio.get_running_loop().sock_connect(raw, (host.strip("[]"), int(port)))
            talking = asyncio.wrap_future(self._converse(raw, talk, is_caller=True))
            try:
                await asyncio.shield(talking)
            finally:
                _cut(raw)
                await asyncio.gather(talking, return_exceptions=True)

    async def _accept(self) -> None:
        room = asyncio.Semaphore(MAX_CALLERS)
        while True:
            await room.acquire()
            try:
                raw, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                _log.warning("Cannot accept a connection.", extra={"cause": str(error)})
                room.release()
                await asyncio.sleep(_ACCEPT_PAUSE_S)
            else:
                serving = self._tasks.start(self._serve(raw))
                serving.add_done_callback(lambda _: room.release())

    async def _serve(self, raw: socket.socket) -> None:
        with raw, contextlib.suppress(OSError):  # The caller is the one who can tell what it cost.
            try:
                await asyncio.wrap_future(self._converse(raw, self._answer, is_caller=False))
            finally:
                _cut(raw)

    def _converse(self, raw: socket.socket, talk: Dialogue, is_caller: bool) -> Future[None]:
        """Runs `talk` on a thread.

        The thread gets a descriptor of its own, so that `raw` can be cut and closed at any time.
        """
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        own = socket.fromfd(raw.fileno(), raw.family, socket.SOCK_STREAM)
        own.settimeout(TIMEOUT_S)
        return in_daemon_thread(functools.partial(self._greet, own, talk, is_caller))

    def _greet(self, own: socket.socket, talk: Dialogue, is_caller: bool) -> None:
        """Runs `talk` once the caller has shown that it knows the fleet's secret."""
        with own, self._secure(own, is_caller) as secured:
            connection = BulkConnection(secured)
            if is_caller:
                connection.send(self._proof)
            elif not hmac.compare_digest(connection.receive(len(self._proof)), self._proof):
                return
            talk(connection)

    def _secure(self, own: socket.socket, is_caller: bool) -> socket.socket:
        if self._tls is None:
            return own
        client, server = self._tls
        if is_caller:
            return client.wrap_socket(own, server_hostname=TLS_NAME)
        return server.wrap_socket(own, server_side=True)


def _family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _cut(raw: socket.socket) -> None:
    """Wakes the thread that waits on a socket. What has been sent still arrives."""
    with contextlib.suppress(OSError):
        raw.shutdown(socket.SHUT_RDWR)
