"""Health checks and reflection, which need no key, under the bounds of every other call."""

from collections.abc import AsyncIterator
from typing import Any

from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from warmfleet.gateway.grpc_methods import Context, GrpcCall, Service


def standard_services(checker: health.aio.HealthServicer, others: list[str]) -> list[Service]:
    names = [*others, health.SERVICE_NAME, reflection.SERVICE_NAME]
    # Their stubs ask for a whole context, of which they use only what they are given here.
    checks: Any = checker
    reflector: Any = reflection.aio.ReflectionServicer(names)

    async def check(call: GrpcCall) -> None:
        request = await call.read(health_pb2.HealthCheckRequest)
        await call.write(await checks.Check(request, call.context))

    async def watch(call: GrpcCall) -> None:
        await checks.Watch(await call.read(health_pb2.HealthCheckRequest), call)

    async def reflect(call: GrpcCall) -> None:
        async def requests() -> AsyncIterator[object]:
            while True:
                yield await call.read(reflection_pb2.ServerReflectionRequest)

        async for response in reflector.ServerReflectionInfo(requests(), None):
            await call.write(response)

    return [
        Service(health.SERVICE_NAME, _host_of, {"Check": check, "Watch": watch}),
        Service(reflection.SERVICE_NAME, _host_of, {"ServerReflectionInfo": reflect}),
    ]


def _host_of(context: Context) -> str:
    """In place of a tenant, so that one stranger cannot use up what a balancer's probes need."""
    return context.peer().rpartition(":")[0]
