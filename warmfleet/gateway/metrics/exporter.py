"""Puts together what a gateway answers at `/metrics`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from warmfleet.core.errors import WarmfleetError
from warmfleet.gateway.metrics.counters import Counters
from warmfleet.gateway.metrics.fleet import add_fleet
from warmfleet.gateway.metrics.requests import RequestMetrics
from warmfleet.gateway.metrics.series import Scrape, as_text
from warmfleet.wire.status import FleetStatus

STATUS_TIMEOUT_S = 3.0  # well within a scrape's timeout, so the gateway's own series get through

_log = logging.getLogger(__name__)


class Metrics(RequestMetrics):
    """Counts this gateway's requests to a fleet, and reads the rest of the fleet at each scrape."""

    def __init__(
        self,
        fleet_name: str,
        read_status: Callable[[], Awaitable[FleetStatus]],
        counters: Counters | None = None,
        model_name: str = "",
    ) -> None:
        super().__init__(fleet_name, counters)
        self._model_name = model_name
        self._read_status = read_status

    async def scrape(self, shows_tenants: bool) -> Scrape:
        """Returns this fleet's series, with or without those that have the label `tenant`."""
        status = await self._status()
        scrape = Scrape(self._fleet_name, self._model_name, shows_tenants)
        tenant_names = self.add_to(scrape)
        scrape.gauge("status_up", "Whether this scrape could read the fleet.", status is not None)
        if status is not None:
            # A large fleet has thousands of series, and streams must not wait for them.
            await asyncio.to_thread(add_fleet, scrape, status, tenant_names)
        return scrape

    async def _status(self) -> FleetStatus | None:
        """Returns the fleet's status, or None if it cannot be read in time."""
        try:
            async with asyncio.timeout(STATUS_TIMEOUT_S):
                return await self._read_status()
        except (WarmfleetError, TimeoutError) as error:
            _log.warning("A scrape could not read the fleet.", extra={"cause": repr(error)})
            return None


async def render_metrics(fleets: Iterable[Metrics], shows_tenants: bool = True) -> bytes:
    """Returns the series of every fleet, in Prometheus's text format."""
    scrapes = await asyncio.gather(*(metrics.scrape(shows_tenants) for metrics in fleets))
    return await asyncio.to_thread(as_text, scrapes)
