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
    """Says where an actor runs, and which release of warmfleet it runs."""

    node_id: str
    hostname: str
    host: str
    pid: int
    version: str

    @property
    def node(self) -> str:
        """Returns the name of its machine, for messages."""
        return f"{self.hostname} ({self.host})"


class FleetActor:
    """Is the base of a fleet's actors. It sets up logging, and answers the supervisor's checks."""

    def __init__(
        self, options: FleetOptions, credentials: Credentials, log_context: dict[str, object]
    ) -> None:
        configure_logs(options.log_level, fleet=options.name, **log_context)
        self.options = options
        self.credentials = credentials
        self.host: str = ray.util.get_node_ip_address()

    async def locate(self) -> ActorLocation:
        """Returns where this actor runs."""
        return ActorLocation(
            node_id=ray.get_runtime_context().get_node_id(),
            hostname=socket.gethostname(),
            host=self.host,
            pid=os.getpid(),
            version=version("warmfleet"),
        )

    async def heartbeat(self, hold_s: float) -> None:
        """Returns after `hold_s`.

        The supervisor always has one such call open. So it hears of a death at once, as a failed
        call, however rarely it calls.
        """
        await asyncio.sleep(hold_s)


def start_actor(kind: type, *arguments: object, **options: Any) -> Any:
    """Starts a Ray actor of that class, with Ray's `options`, and returns its handle."""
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
