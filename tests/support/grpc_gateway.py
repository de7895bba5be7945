"""A real gRPC gateway on a free loopback port, over any backend."""

import contextlib
from types import SimpleNamespace

import grpc

from support.scripted import Heard
from warmfleet.client import AsyncClient
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.catalog import Catalog, ServedFleet
from warmfleet.gateway.grpc_server import serve_grpc
from warmfleet.models import open_checkpoint
from warmfleet.proto.warmfleet_pb2_grpc import InferenceStub
from warmfleet.wire.status import ControllerStatus, FleetStatus, WorkerStatus


class ScriptedFleet:
    """Each look at its status finds one more of the wanted workers ready."""

    def __init__(self):
        self.wanted = self.ready = 1
        self.resets = 0

    async def status(self):
        states = ["ready" if i < self.ready else "starting" for i in range(self.wanted)]
        workers = tuple(WorkerStatus(i, state) for i, state in enumerate(states))
        self.ready = min(self.ready + 1, self.wanted)
        return FleetStatus("test", "tiny", 16, self.wanted, ControllerStatus("ready"), workers)

    async def scale(self, num_workers):
        self.wanted = num_workers

    async def reset_cache(self):
        self.resets += 1


@contextlib.asynccontextmanager
async def grpc_gateway(backend, model, **options):
    options = GatewayOptions.parse({"grpc_port": 0, **options})
    heard, fleet = Heard(), ScriptedFleet()
    frontend = Frontend(backend, open_checkpoint(model), options, [heard])
    server = await start_grpc(frontend, fleet, options)
    address = f"127.0.0.1:{server.port}"
    direct = [("grpc.enable_http_proxy", 0)]
    try:
        async with (
            AsyncClient(address) as client,
            grpc.aio.insecure_channel(address, direct) as raw,
        ):
            yield SimpleNamespace(
                address=address,
                backend=backend,
                channel=raw,
                client=client,
                fleet=fleet,
                frontend=frontend,
                heard=heard,
                server=server,
                stub=InferenceStub(raw),
            )
    finally:
        await server.stop()


async def start_grpc(frontend, control, options):
    """Serves the gRPC port for one fleet, with keys that are never reloaded."""
    catalog = Catalog([ServedFleet.of(frontend, control, options)])
    return await serve_grpc(catalog, options, GatewayAccess(options))
