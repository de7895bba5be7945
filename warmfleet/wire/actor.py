"""What all of a fleet's Ray actors have in common, and how to call one."""

import asyncio
import os
import socket
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayTaskError

from warmfleet.core.errors import WarmfleetError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import FleetOptions
from warmfleet.wire.channels import Credentials

# The head node lives as long as the cluster does, so what must outlast other nodes runs there.
ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


@dataclass(frozen=True, slots=True)
class ActorLocation:
    node_id: str
    hostname: str
    host: str
    pid: int
    version: str

    @property
    def node(self) -> str:
        return f"{self.hostname} ({self.host})"


class FleetActor:
    def __init__(
        self, options: FleetOptions, credentials: Credentials, log_context: dict[str, object]
    ) -> None:
        configure_logs(options.log_level, fleet=options.name, **log_context)
        self.options = options
        self.credentials = credentials
        self.host: str = ray.util.get_node_ip_address()

    async def locate(self) -> ActorLocation:
        node_id = ray.get_runtime_context().get_node_id()
        return ActorLocation(
            node_id, socket.gethostname(), self.host, os.getpid(), version("warmfleet")
        )

    async def heartbeat(self, hold_s: float) -> None:
        """The supervisor always has one open, so a death fails it at once however rare they are."""
        await asyncio.sleep(hold_s)


def start_actor(kind: type, *arguments: object, **options: Any) -> Any:
    # Ray's head would otherwise keep a record of every heartbeat.
    return ray.remote(kind).options(enable_task_events=False, **options).remote(*arguments)


async def call(method: Any, *arguments: object) -> Any:
    """Calls an actor's method. Our own errors arrive as they were raised, with no Ray trace."""
    try:
        return await method.remote(*arguments)
    except RayTaskError as error:
        if isinstance(error.cause, WarmfleetError):
            raise error.cause from None
        raise
