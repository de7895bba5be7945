"""A TCP connection from each rank of a worker to rank 0, for start-up votes and step plans.

Unlike a collective, a socket can wait for days at no cost, and knows at once when its peer dies.
"""

import contextlib
import hashlib
import hmac
import json
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmfleet.core.errors import StartupError, UnavailableError
from warmfleet.workers.runner.base import RunnerBrokenError

JOIN_TIMEOUT_S = 300.0
_HELLO_TIMEOUT_S = 5.0
_HELLO_BYTES = 1 + hashlib.sha256().digest_size
# A node that vanishes sends nothing, so the kernel probes: 10 s idle, then 4 probes 5 s apart.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class RankLostError(UnavailableError, RunnerBrokenError):
    """A rank of this worker died or failed. All its ranks must start again."""

    def __init__(self, message: str = "A rank of this tensor-parallel worker has stopped.") -> None:
        super().__init__(message)


@dataclass(frozen=True, slots=True)
class RankGroup:
    """One rank's place in a tensor-parallel worker."""

    rank: int
    size: int
    host: str  # this rank's node; nothing else is bound
    port: int  # where rank 0 listens
    leader_host: str | None = None  # rank 0's node. Unset: `host`.
    secret: str = field(default="", repr=False)  # equal on all ranks

    @property
    def leader(self) -> str:
        return self.leader_host or self.host


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise StartupError(f"Rank 0 cannot listen on {host}:{port}: {error.strerror}.") from None


class Links:
    """Blocks until every rank has joined. With no group it is a worker of one rank."""

    def __init__(self, group: RankGroup | None = None, timeout_s: float = JOIN_TIMEOUT_S) -> None:
        self.group = group
        self.rank, self.size = (group.rank, group.size) if group else (0, 1)
        self._sockets: list[socket.socket] = []
        self._closing = False
        self._leavers: list[Callable[[], None]] = []
        self._leaving = threading.Lock()
        if group and group.size > 1:
            join = _connect if group.rank else _accept
            self._sockets = join(group, time.monotonic() + timeout_s)
        for link in self._sockets:
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if self._sockets:
            copies = [link.dup() for link in self._sockets]  # A copy outlives `close`.
            threading.Thread(
                target=self._watch, args=(copies,), name="rank-watch", daemon=True
            ).start()

    def on_leaving(self, leave: Callable[[], None]) -> None:
        """Calls it once, from any thread, when the group ends. The last one given goes first."""
        self._leavers.append(leave)

    def share(self, value: Any) -> list[Any]:
        """Every rank's value (as JSON carries it), in rank order. All ranks must call it."""
        if self.rank:
            self.send(json.dumps(value).encode())
            return list(json.loads(self.receive()))
        values = [value, *(json.loads(_receive(link)) for link in self._sockets)]
        self.send(json.dumps(values).encode())
        return values

    def send(self, message: bytes) -> None:
        """From rank 0 to all others, or from another rank to rank 0."""
        frame = len(message).to_bytes(8, "little") + message
        try:
            for link in self._sockets:
                link.sendall(frame)
        except OSError as error:
            raise RankLostError from error

    def receive(self) -> bytearray:
        """The next message from rank 0."""
        return _receive(self._sockets[0])

    def close(self, farewell: bytes | None = None) -> None:
        self._closing = True
        if farewell is not None:
            with contextlib.suppress(RankLostError):
                self.send(farewell)
        for link in self._sockets:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            link.close()
        self._leave()

    def _watch(self, links: list[socket.socket]) -> None:
        """Frees this rank from any collective that a lost one will never join."""
        hang_ups = select.poll()
        for link in links:
            hang_ups.register(link, select.POLLRDHUP)
        hang_ups.poll()
        for link in links:
            link.close()
        if self.rank:
            self._leave()  # Its link stays open, for a farewell that it has yet to read.
        elif not self._closing:  # Else the first to leave would cut off the others' farewell.
            self.close()  # which passes the death on

    def _leave(self) -> None:
        with self._leaving:
            while self._leavers:
                self._leavers.pop()()


def _hello(group: RankGroup, rank: int) -> bytes:
    place = f"rank {rank} of {group.size} at {group.port}".encode()
    return bytes([rank]) + hmac.digest(group.secret.encode(), place, "sha256")


def _accept(group: RankGroup, deadline: float) -> list[socket.socket]:
    joined: dict[int, socket.socket] = {}
    with listen(group.host, group.port) as server, contextlib.ExitStack() as on_failure:
        while len(joined) < group.size - 1:
            server.settimeout(max(1e-3, deadline - time.monotonic()))
            try:
                link = on_failure.enter_context(server.accept()[0])
            except TimeoutError:
                missing = sorted(set(range(1, group.size)) - set(joined))
                raise StartupError(
                    f"Tensor-parallel ranks {missing} did not join in time."
                ) from None
            link.settimeout(_HELLO_TIMEOUT_S)
            with contextlib.suppress(RankLostError):
                hello = _read(link, _HELLO_BYTES)
                rank = hello[0]
                if hmac.compare_digest(hello, _hello(group, rank)) and rank not in joined:
                    joined[rank] = link
                    continue
            link.close()
        on_failure.pop_all()
    return [joined[rank] for rank in sorted(joined)]


def _connect(group: RankGroup, deadline: float) -> list[socket.socket]:
    while True:
        try:
            link = socket.create_connection((group.leader, group.port), _HELLO_TIMEOUT_S)
            link.sendall(_hello(group, group.rank))
            return [link]
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"Rank 0 cannot be reached at {group.leader}:{group.port}: {error}."
                ) from None
            time.sleep(0.05)


def _receive(link: socket.socket) -> bytearray:
    return _read(link, int.from_bytes(_read(link, 8), "little"))


def _read(link: socket.socket, num_bytes: int) -> bytearray:
    data = bytearray(num_bytes)
    rest = memoryview(data)
    while rest:
        try:
            count = link.recv_into(rest)
        except OSError as error:
            raise RankLostError from error
        if not count:
            raise RankLostError
        rest = rest[count:]
    return data
