"""Both ends of the call in which a gateway draws on a tenant's rates, which the store counts."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import grpc

from warmfleet.controller.store.advice import StoreChannels
from warmfleet.controller.store.rates_table import Grant, RateDemand, RateTable
from warmfleet.core.errors import UnavailableError
from warmfleet.proto import rates_pb2 as pb
from warmfleet.proto import rates_pb2_grpc as services
from warmfleet.wire.channels import Credentials
from warmfleet.wire.codec import decode, encode

DRAW_TIMEOUT_S = 1.0  # the longest that a request waits for the store


class _RatesServicer(services.RatesServiceServicer):
    def __init__(self) -> None:
        self._table = RateTable()

    async def Draw(self, request: pb.DrawRequest, context: Any) -> pb.DrawResponse:
        demands = [decode(RateDemand, demand) for demand in request.demands]
        grants = self._table.draw(request.tenant, demands, time.monotonic())
        return pb.DrawResponse(grants=[encode(pb.Grant, grant) for grant in grants])


def serve_rates(server: grpc.aio.Server) -> None:
    """Adds the buckets that all gateways share to the store's server. They start full."""
    services.add_RatesServiceServicer_to_server(_RatesServicer(), server)


class RatesLink:
    """Draws on the store's buckets, for a gateway."""

    def __init__(self, store: StoreChannels, credentials: Credentials) -> None:
        self._store = store
        self._metadata = credentials.metadata

    async def draw(self, tenant: str, demands: Sequence[RateDemand]) -> list[Grant] | None:
        """Does as `RateTable.draw`, or returns None if the store does not answer in time."""
        request = pb.DrawRequest(tenant=tenant, demands=[encode(pb.Demand, d) for d in demands])
        channel = None
        try:
            async with asyncio.timeout(DRAW_TIMEOUT_S):
                channel = await self._store.connect()
                stub = services.RatesServiceStub(channel)
                response = await stub.Draw(request, metadata=self._metadata)
        except (TimeoutError, UnavailableError, grpc.aio.AioRpcError):
            if channel is not None:
                self._store.drop(channel)
            return None
        return [decode(Grant, grant) for grant in response.grants]
