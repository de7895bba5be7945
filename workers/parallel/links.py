"""The TCP connections between rank 0 of a tensor-parallel worker and each of its other ranks.

Unlike a collective, a socket can wait for days at no cost, and knows at once when its peer dies.
Each rank has two connections to rank 0. The *step link* carries the votes of start-up and then the
steps, and is read by the thread that runs the model. The *background link* carries whatever must go
on while that thread is busy, such as copies of blocks, and is read by an event loop.

Workers that share a model's experts are linked in the same way, with their ids as ranks.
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
from typing import Any, NamedTuple

from warmfleet.core.errors import RunnerBrokenError, StartupError, UnavailableError

JOIN_TIMEOUT_S = 300.0
LENGTH_BYTES = 8  # Each message follows its length, a little-endian number of this size.

_STEP_LINK = 0
_BACKGROUND_LINK = 1
_HELLO_TIMEOUT_S = 5.0
_HELLO_BYTES = 2 + hashlib.sha256().digest_size
# A node that vanishes sends nothing, so the kernel probes: 10 s idle, then 4 probes 5 s apart.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class RankLostError(UnavailableError, RunnerBrokenError):
    """A rank of this worker died or failed. All its ranks must start again."""

    def __init__(self, message: str = "A rank of this tensor-parallel worker has stopped.") -> None:
        super().__init__(message)


@dataclass(frozen=True, slots=True)
class RankGroup:
    """Says which rank of a tensor-parallel worker this is, and where the ranks meet."""

    rank: int
    size: int
    host: str  # this rank's node; nothing else is bound
    port: int  # where rank 0 listens
    leader_host: str | None = None  # rank 0's node. Unset: `host`.
    secret: str = field(default="", repr=False)  # equal on all ranks

    @property
    def leader(self) -> str:
        """The address of rank 0's node."""
        return self.leader_host or self.host


class ExpertsMeeting(NamedTuple):
    """Says where worker 0 listens for the workers that share a model's experts."""

    host: str
    port: int
    num_lost: int = 0  # workers so far. A node that vanishes hangs up on nobody, so this tells.
    is_whole: bool = False  # Every worker is up, and the supervisor would notice if one failed.


class _LinkId(NamedTuple):
    """Names one connection to rank 0."""

    rank: int
    kind: int  # `_STEP_LINK` or `_BACKGROUND_LINK`


class Links:
    """Holds one rank's connections: to all other ranks on rank 0, and to rank 0 elsewhere.

    Making it blocks until every rank has joined. With no group it is a worker of one rank.
    """

    def __init__(self, group: RankGroup | None = None, timeout_s: float = JOIN_TIMEOUT_S) -> None:
        self.group = group
        self.rank = group.rank if group else 0
        self.size = group.size if group else 1
        self._closing = False
        self._cleanups: list[Callable[[], None]] = []
        self._cleanup_lock = threading.Lock()
        self._has_ended = False

        joined = _join(group, deadline_s=time.monotonic() + timeout_s)
        for link in joined.values():
            _configure(link)
        # Both lists are in rank order.
        self._step_links = [joined[id_] for id_ in sorted(joined) if id_.kind == _STEP_LINK]
        self.background_links = [joined[id_] for id_ in sorted(joined) if id_.kind != _STEP_LINK]

        if self._step_links:
            copies = [link.dup() for link in self._step_links]  # A copy outlives `close`.
            threading.Thread(
                target=self._watch, args=(copies,), name="rank-watch", daemon=True
            ).start()

    def on_leaving(self, cleanup: Callable[[], None]) -> None:
        """Has `cleanup` called once, from any thread, when the group ends. The last goes first."""
        self._cleanups.append(cleanup)
        if self._has_ended:
            self._run_cleanups()

    def share(self, value: Any) -> list[Any]:
        """Returns every rank's value (as JSON carries it), in rank order. All must call it."""
        if self.rank:
            self.send(json.dumps(value).encode())
            return list(json.loads(self.receive()))
        values = [value, *(json.loads(_receive(link)) for link in self._step_links)]
        self.send(json.dumps(values).encode())
        return values

    def send(self, message: bytes) -> None:
        """Sends on the step links: from rank 0 to all others, or from another rank to rank 0."""
        framed = frame(message)
        try:
            for link in self._step_links:
                link.sendall(framed)
        except OSError as error:
            raise RankLostError from error

    def receive(self) -> bytearray:
        """Waits for rank 0's next message on the step link."""
        return _receive(self._step_links[0])

    def has_message(self, timeout_s: float) -> bool:
        """Waits until reading a step link would not block, as it does not once the group ends."""
        readable = select.poll()
        try:
            for link in self._step_links:
                readable.register(link, select.POLLIN)
        except ValueError:  # The link is closed.
            return True
        return bool(readable.poll(timeout_s * 1000))

    def close(self, farewell: bytes | None = None) -> None:
        """Ends the group, after sending `farewell` as the last message if there is one."""
        self._closing = True
        if farewell is not None:
            with contextlib.suppress(RankLostError):
                self.send(farewell)
        for link in (*self._step_links, *self.background_links):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            link.close()
        self._run_cleanups()

    def _watch(self, links: list[socket.socket]) -> None:
        """Waits for a rank to hang up, and frees this one from any collective that it waits in."""
        hang_ups = select.poll()
        for link in links:
            hang_ups.register(link, select.POLLRDHUP)
        hang_ups.poll()
        for link in links:
            link.close()
        if self.rank:
            self._run_cleanups()  # Its link stays open, for a farewell that it has yet to read.
        elif not self._closing:  # Else the first to leave would cut off the others' farewell.
            self.close()  # This passes the death on to the other ranks.

    def _run_cleanups(self) -> None:
        self._has_ended = True
        with self._cleanup_lock:
            while self._cleanups:
                cleanup = self._cleanups.pop()
                cleanup()


def frame(message: bytes) -> bytes:
    """Returns the message as it travels on a link, behind its length."""
    return len(message).to_bytes(LENGTH_BYTES, "little") + message


def listen(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on this one address, or raises `StartupError`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise StartupError(f"Rank 0 cannot listen on {host}:{port}: {error.strerror}.") from None


def _join(group: RankGroup | None, deadline_s: float) -> dict[_LinkId, socket.socket]:
    """Returns all of this rank's connections, once they are made."""
    if group is None or group.size == 1:
        return {}
    if group.rank == 0:
        return _accept_all(group, deadline_s)
    return {id_: _connect(group, id_, deadline_s) for id_ in _links_of(group.rank)}


def _links_of(rank: int) -> list[_LinkId]:
    return [_LinkId(rank, _STEP_LINK), _LinkId(rank, _BACKGROUND_LINK)]


def _hello(group: RankGroup, id_: _LinkId) -> bytes:
    """Returns a connection's first bytes, which name it and prove that it knows the secret."""
    claim = f"link {id_.kind} of rank {id_.rank} of {group.size} at {group.port}".encode()
    return bytes(id_) + hmac.digest(group.secret.encode(), claim, "sha256")


def _accept_all(group: RankGroup, deadline_s: float) -> dict[_LinkId, socket.socket]:
    """Waits on rank 0 for both connections of every other rank, and hangs up on strangers."""
    missing = {id_ for rank in range(1, group.size) for id_ in _links_of(rank)}
    joined: dict[_LinkId, socket.socket] = {}
    with listen(group.host, group.port) as server, contextlib.ExitStack() as on_failure:
        while missing:
            server.settimeout(max(1e-3, deadline_s - time.monotonic()))
            try:
                link, _ = server.accept()
            except TimeoutError:
                late = sorted({id_.rank for id_ in missing})
                raise StartupError(f"Tensor-parallel ranks {late} did not join in time.") from None
            on_failure.enter_context(link)
            id_ = _identify(group, link)
            if id_ is not None and id_ in missing:
                missing.remove(id_)
                joined[id_] = link
            else:
                link.close()
        on_failure.pop_all()
    return joined


def _identify(group: RankGroup, link: socket.socket) -> _LinkId | None:
    """Reads a new connection's hello. Returns None if it is late or lacks the secret."""
    link.settimeout(_HELLO_TIMEOUT_S)
    try:
        hello = _read(link, _HELLO_BYTES)
    except RankLostError:
        return None
    id_ = _LinkId(rank=hello[0], kind=hello[1])
    return id_ if hmac.compare_digest(hello, _hello(group, id_)) else None


def _connect(group: RankGroup, id_: _LinkId, deadline_s: float) -> socket.socket:
    """Connects to rank 0, trying until the deadline since it may not be listening yet."""
    while True:
        try:
            link = socket.create_connection((group.leader, group.port), _HELLO_TIMEOUT_S)
            link.sendall(_hello(group, id_))
            return link
        except OSError as error:
            if time.monotonic() > deadline_s:
                raise StartupError(
                    f"Rank 0 cannot be reached at {group.leader}:{group.port}: {error}."
                ) from None
            time.sleep(0.05)


def _configure(link: socket.socket) -> None:
    """Makes a link wait without limit, send at once, and notice a node that has vanished."""
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _receive(link: socket.socket) -> bytearray:
    length = int.from_bytes(_read(link, LENGTH_BYTES), "little")
    return _read(link, length)


def _read(link: socket.socket, num_bytes: int) -> bytearray:
    """Reads exactly `num_bytes`, or raises `RankLostError`."""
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
