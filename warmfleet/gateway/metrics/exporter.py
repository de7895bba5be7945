"""Puts together what a gateway answers at `/metrics`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from prometheus_client import CollectorRegistry, generate_latest

from warmfleet.core.errors import WarmfleetError
from warmfleet.gateway.metrics.fleet import add_fleet
from warmfleet.gateway.metrics.requests import Cells, RequestMetrics
from warmfleet.gateway.metrics.series import Scrape
from warmfleet.wire.status import FleetStatus

STATUS_TIMEOUT_S = 3.0  # well within a scrape's timeout, so the gateway's own series get through

_log = logging.getLogger(__name__)


class Metrics(RequestMetrics):
    """Counts this gateway's requests, and reads the rest of the fleet at each scrape."""

    def __init__(
        self,
        fleet_name: str,
        read_status: Callable[[], Awaitable[FleetStatus]],
        rows: Sequence[Cells] = (),
        own_row: int = 0,
    ) -> None:
        super().__init__(rows, own_row)
        self._fleet_name = fleet_name
        self._read_status = read_status

    async def render(self) -> bytes:
        """Returns every series, in Prometheus's text format."""
        status = await self._status()
        scrape = Scrape(self._fleet_name)
        self.add_to(scrape)
        scrape.gauge("status_up", "Whether this scrape could read the fleet.", status is not None)
        # A large fleet has thousands of series, and streams must not wait for them.
        return await asyncio.to_thread(_as_text, scrape, status)

    async def _status(self) -> FleetStatus | None:
        """Returns the fleet's status, or None if it cannot be read in time."""
        try:
            async with asyncio.timeout(STATUS_TIMEOUT_S):
                return await self._read_status()
        except (WarmfleetError, TimeoutError) as error:
            _log.warning("A scrape could not read the fleet.", extra={"cause": repr(error)})
            return None


def _as_text(scrape: Scrape, status: FleetStatus | None) -> bytes:
    if status is not None:
        add_fleet(scrape, status)
    registry = CollectorRegistry()
    registry.register(scrape)
    return generate_latest(registry)
