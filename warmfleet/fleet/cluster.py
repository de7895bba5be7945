"""Connects this process to Ray: a cluster that the user named, or one embedded on loopback."""

import asyncio
import atexit
import contextlib
import logging
import os
import socket
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray
from ray._private import ray_constants, ray_logging, services

from warmfleet.core.errors import StartupError
from warmfleet.core.tasks import in_daemon_thread
from warmfleet.fleet.embedded import EmbeddedCluster

_T = TypeVar("_T")

ANSWER_TIMEOUT_S = 30.0
LEAVE_TIMEOUT_S = 5.0


@dataclass(slots=True)
class _RayConnection:
    """Holds the process's one connection to Ray, which all its fleets share."""

    wanted: str | None = None  # as the user named it
    address: str = ""
    embedded: EmbeddedCluster | None = None
    users: int = 0
    calls: set[Future[Any]] = field(default_factory=set)  # those that have not returned
    lock: threading.Lock = field(default_factory=threading.Lock)


_connection = _RayConnection()


def named_address(ray_address: str | None) -> str | None:
    """Returns the cluster that an option or `RAY_ADDRESS` names, or None for an embedded one."""
    address = ray_address or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


@contextlib.asynccontextmanager
async def connect(ray_address: str | None) -> AsyncIterator[bool]:
    """Connects to Ray for the block, and yields whether the cluster is embedded.

    A connection that the caller's own program has made is used, and left open.
    """
    if ray.is_initialized() and not _connection.users:
        _connection.address = ray.get_runtime_context().gcs_address or ""
        yield False
        return
    wanted = named_address(ray_address)
    # Ray's calls can block for minutes, so each gets a thread that an exit does not wait for.
    opened = in_daemon_thread(lambda: _open(wanted))
    try:
        await _wait(opened, ANSWER_TIMEOUT_S if wanted else None)
        yield wanted is None
    finally:
        closed = in_daemon_thread(lambda: _close(opened))
        if opened.done():
            with contextlib.suppress(StartupError):
                await _wait(closed, LEAVE_TIMEOUT_S if wanted else ANSWER_TIMEOUT_S)


def join(ray_address: str | None) -> contextlib.AbstractAsyncContextManager[bool]:
    """Connects to a cluster that already runs. A new embedded one would have no fleet to find."""
    return connect(named_address(ray_address) or "auto")


async def ask(question: Callable[[], _T], timeout_s: float | None = None) -> _T:
    """Makes a call that waits for Ray's head, with a timeout.

    Such a call can take minutes and ignores signals, so it runs in a thread.
    """
    answer = in_daemon_thread(question)
    _connection.calls.add(answer)
    answer.add_done_callback(_connection.calls.discard)
    return await _wait(answer, timeout_s or ANSWER_TIMEOUT_S)


def no_answer(who: str, timeout_s: float) -> StartupError:
    """Returns the error for a part of the cluster that has stayed silent."""
    return StartupError(f"{who} at {_connection.address} did not answer in {timeout_s:g} s.")


async def _wait(outcome: Future[_T], timeout_s: float | None) -> _T:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), timeout_s)
    except TimeoutError:
        raise no_answer("The Ray cluster", timeout_s or 0) from None
    finally:
        if not outcome.done():  # Ray's shutdown at exit would wait for the abandoned call.
            atexit.unregister(ray.shutdown)


def _open(wanted: str | None) -> None:
    """Adds a user of the connection. The first one connects, and may start a cluster."""
    with _connection.lock:
        if not _connection.users:
            _connection.wanted = wanted
            embedded = None if wanted else EmbeddedCluster()
            _connection.embedded = embedded
            try:
                _join(embedded.address if embedded else str(wanted))
            except StartupError:
                _leave()
                raise
        elif wanted != _connection.wanted:
            raise StartupError("This process is already connected to another Ray cluster.")
        _connection.users += 1


def _close(opened: Future[None]) -> None:
    """Undoes `_open` once that has finished. The last user disconnects."""
    if opened.exception() is None:
        with _connection.lock:
            _connection.users -= 1
            if not _connection.users:
                _leave()


def _leave() -> None:
    wait(_connection.calls.copy())  # They use what `shutdown` frees.
    ray.shutdown()
    if _connection.embedded is not None:
        _connection.embedded.close()


def _join(address: str) -> None:
    """Calls `ray.init` with the settings that a fleet needs, and explains a failure."""
    if "://" in address:
        raise StartupError(
            f"{address} is no address of a Ray cluster's head; give HOST:PORT or `auto` on one of "
            "its nodes, or use `ray job submit`."
        )
    # Ray reads these from variables when it is imported, which a user's script may have done.
    # Our actors log whole lines of JSON, which Ray must not prefix or fold.
    ray_constants.RAY_DISABLE_WORKER_LOG_PREFIX = True
    ray_logging.RAY_DEDUP_LOGS = False
    # Ray's handler takes SIGTERM for a crash, and ends a draining process after 3 s.
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    # Or Ray would look for a head on loopback at this machine's outer address.
    was_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        _connection.address = address
        if address == "auto":
            address = services.get_ray_address_from_environment(address, None)
            _connection.address = address
        host, _, port = address.rpartition(":")
        if host and port.isdigit():  # Fail now if nobody listens: Ray would go on trying.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(f"Cannot join the Ray cluster at {address}: {cause}.") from None
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled
