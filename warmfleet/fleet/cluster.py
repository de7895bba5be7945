"""Connects this process to Ray: a cluster that the user named, or one embedded on loopback."""

import asyncio
import atexit
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray._private import ray_constants, ray_logging, services

from warmfleet.core.errors import StartupError
from warmfleet.core.tasks import in_daemon_thread

# Starts and stops the process that holds an embedded Ray cluster.

START_ATTEMPTS = 2  # On a busy machine, Ray can give up waiting for its own processes.
START_TIMEOUT_S = 90.0

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what makes every process of Ray's listen on loopback alone.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class EmbeddedCluster:
    """It ends with `close`, or with this process, however that ends."""

    address: str

    def __init__(self) -> None:
        for _ in range(START_ATTEMPTS):
            if (failure := self._start()) is None:
                return
            self.close()
        raise StartupError(f"Ray did not start in {START_ATTEMPTS} attempts: {failure}.")

    def close(self) -> None:
        self._process.communicate()

    def _start(self) -> str | None:
        """Returns why it failed."""
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("head.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | _ENVIRONMENT,
            process_group=0,  # A terminal's Ctrl-C is for us, and we drain first.
        )
        assert process.stdout is not None
        limit = threading.Timer(START_TIMEOUT_S, os.killpg, (process.pid, signal.SIGKILL))
        limit.daemon = True
        limit.start()
        cause, logs = "it was killed, or took too long", ""
        try:
            for line in filter(None, map(str.strip, process.stdout)):
                word, _, value = line.partition(" ")
                if word == "address":
                    self.address = value
                    return None
                if word == "logs":
                    logs = f"; its logs are in {value}"
                else:
                    cause = line.rstrip(".")
        finally:
            limit.cancel()
        return cause + logs


# Connects this process to Ray: a cluster that the user named, or one embedded on loopback.

_T = TypeVar("_T")

ANSWER_TIMEOUT_S = 30.0
LEAVE_TIMEOUT_S = 5.0


@dataclass(slots=True)
class _RayConnection:
    """Ray allows one connection a process, so fleets in one process share it."""

    wanted: str | None = None  # as the user named it
    address: str = ""
    embedded: EmbeddedCluster | None = None
    users: int = 0
    calls: set[Future[Any]] = field(default_factory=set)  # those that have not returned
    lock: threading.Lock = field(default_factory=threading.Lock)


_connection = _RayConnection()


def named_address(ray_address: str | None) -> str | None:
    address = ray_address or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


@contextlib.asynccontextmanager
async def connect(ray_address: str | None) -> AsyncIterator[bool]:
    """Yields whether the cluster is embedded. A connection that the caller made is left alone."""
    if ray.is_initialized() and not _connection.users:
        _connection.address = ray.get_runtime_context().gcs_address or ""
        yield False
        return
    wanted = named_address(ray_address)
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
    """For commands that look for fleets, which a new embedded cluster would not have."""
    return connect(named_address(ray_address) or "auto")


async def ask(question: Callable[[], _T], timeout_s: float | None = None) -> _T:
    """For Ray's calls that wait for its head, which they do for minutes and deaf to signals."""
    _connection.calls.add(answer := in_daemon_thread(question))
    answer.add_done_callback(_connection.calls.discard)
    return await _wait(answer, timeout_s or ANSWER_TIMEOUT_S)


def no_answer(who: str, timeout_s: float) -> StartupError:
    return StartupError(f"{who} at {_connection.address} did not answer in {timeout_s:g} s.")


async def _wait(outcome: Future[_T], timeout_s: float | None) -> _T:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), timeout_s)
    except TimeoutError:
        raise no_answer("The Ray cluster", timeout_s or 0) from None
    finally:
        if not outcome.done():  # Ray's farewell would wait behind the call that we leave.
            atexit.unregister(ray.shutdown)


def _open(wanted: str | None) -> None:
    with _connection.lock:
        if not _connection.users:
            _connection.wanted = wanted
            _connection.embedded = embedded = None if wanted else EmbeddedCluster()
            try:
                _join(embedded.address if embedded else str(wanted))
            except StartupError:
                _leave()
                raise
        elif wanted != _connection.wanted:
            raise StartupError("This process is already connected to another Ray cluster.")
        _connection.users += 1


def _close(opened: Future[None]) -> None:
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
    was_enabled, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        _connection.address = address
        if address == "auto":
            _connection.address = address = services.get_ray_address_from_environment(address, None)
        host, _, port = address.rpartition(":")
        if host and port.isdigit():  # Ray itself would go on trying.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(f"Cannot join the Ray cluster at {address}: {cause}.") from None
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled
