"""Connects this process to Ray: a cluster that the user named, or one embedded on loopback."""

import asyncio
import contextlib
import logging
import os
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import node, ray_constants, ray_logging

from warmfleet.core.errors import StartupError

_OBJECT_STORE_BYTES = 80 * 2**20  # Ray's least. Nothing of ours goes through it.
_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what makes every process of Ray's listen on loopback alone.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@dataclass(slots=True)
class _Connection:
    """Ray allows one connection a process, so fleets in one process share it."""

    address: str | None = None
    users: int = 0
    processes: list[psutil.Process] = field(default_factory=list)  # of an embedded cluster
    lock: threading.Lock = field(default_factory=threading.Lock)


_connection = _Connection()
# Linux kills Ray's processes when the thread that started them ends, so that thread must last.
_ray_thread = ThreadPoolExecutor(1, "warmfleet-ray")


def named_address(ray_address: str | None) -> str | None:
    address = ray_address or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


@contextlib.asynccontextmanager
async def connect(ray_address: str | None) -> AsyncIterator[bool]:
    """Yields whether the cluster is embedded. A connection that the caller made is left alone."""
    if ray.is_initialized() and not _connection.users:
        yield False
        return
    address = named_address(ray_address)
    opened = _ray_thread.submit(_open, address)
    try:
        await asyncio.shield(asyncio.wrap_future(opened))
        yield address is None
    finally:
        await asyncio.to_thread(_close, opened)


def join(ray_address: str | None) -> contextlib.AbstractAsyncContextManager[bool]:
    """For commands that look for fleets, which an embedded cluster would not have."""
    return connect(named_address(ray_address) or "auto")


def _open(address: str | None) -> None:
    with _connection.lock:
        if not _connection.users:
            _connection.address = address
            # Our actors log whole lines of JSON, which Ray must not prefix or fold.
            ray_constants.RAY_DISABLE_WORKER_LOG_PREFIX = True
            ray_logging.RAY_DEDUP_LOGS = False  # type: ignore[attr-defined]
            # Ray's handler takes SIGTERM for a crash, and ends a draining process after 3 s.
            ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
            _start_embedded() if address is None else _join(address)
        elif address != _connection.address:
            raise StartupError("This process is already connected to another Ray cluster.")
        _connection.users += 1


def _close(opened: Any) -> None:
    if opened.exception() is not None:
        return
    with _connection.lock:
        _connection.users -= 1
        if _connection.users:
            return
        started = [member for root in _connection.processes for member in _family(root)]
        _connection.processes = []
        ray.shutdown()
        for process in started:  # Ray signals its own children, and does not wait for theirs.
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs([process for process in started if _is_alive(process)], timeout=1)


def _start_embedded() -> None:
    with (
        mock.patch.dict(os.environ, _EMBEDDED_ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, Ray starts the dashboard's process, which
        # asks cloud metadata addresses where it runs.
        mock.patch.object(node.Node, "start_api_server"),
        # Nor is there anything for the autoscaler to do.
        mock.patch.object(node.Node, "start_monitor"),
    ):
        ray.init(
            address="local",
            num_cpus=0,  # Workers divide the cores themselves, and Ray keeps no idle processes.
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _system_config={"enable_metrics_collection": False},
        )
    kinds = ray._private.worker._global_node.all_processes  # type: ignore[attr-defined]
    pids = [info.process.pid for infos in kinds.values() for info in infos]
    _connection.processes = [psutil.Process(pid) for pid in pids]


def _join(address: str) -> None:
    if "://" in address:
        raise StartupError(
            f"{address} is no address of a Ray cluster's head; give HOST:PORT or `auto` on one of "
            "its nodes, or use `ray job submit`."
        )
    try:
        host, _, port = address.rpartition(":")
        if host and port.isdigit():  # Ray itself would try for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        ray.shutdown()
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(f"Cannot join the Ray cluster at {address}: {cause}.") from None


def _family(root: psutil.Process) -> Iterator[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        yield from (root, *root.children(recursive=True))


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
