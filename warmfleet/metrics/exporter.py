"""What a gateway answers at `/metrics`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from prometheus_client import CollectorRegistry, generate_latest

from warmfleet.core.errors import WarmfleetError
from warmfleet.messages.status import FleetStatus
from warmfleet.metrics.fleet import add_fleet
from warmfleet.metrics.misses import add_miss_causes
from warmfleet.metrics.requests import Cells, RequestMetrics
from warmfleet.metrics.series import Scrape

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
        """Prometheus's text format."""
        status = await self._status()
        scrape = Scrape(self._fleet_name)
        self.add_to(scrape)
        scrape.gauge("status_up", "Whether this scrape could read the fleet.", status is not None)
        # A large fleet has thousands of series, and streams must not wait for them.
        return await asyncio.to_thread(_as_text, scrape, status)

    async def _status(self) -> FleetStatus | None:
        try:
            async with asyncio.timeout(STATUS_TIMEOUT_S):
                return await self._read_status()
        except (WarmfleetError, TimeoutError) as error:
            _log.warning("A scrape could not read the fleet.", extra={"cause": repr(error)})
            return None


def _as_text(scrape: Scrape, status: FleetStatus | None) -> bytes:
    if status is not None:
        add_fleet(scrape, status)
        add_miss_causes(scrape, status.miss_causes)
    registry = CollectorRegistry()
    registry.register(scrape)
    return generate_latest(registry)
