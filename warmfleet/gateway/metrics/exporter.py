"""What a gateway answers at `/metrics`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest

from warmfleet.core.errors import WarmfleetError
from warmfleet.gateway.metrics.fleet import add_fleet
from warmfleet.gateway.metrics.requests import Cells, RequestMetrics
from warmfleet.gateway.metrics.series import Scrape
from warmfleet.wire.advice import Cause, MissCause, PromptPart
from warmfleet.wire.status import FleetStatus

# The series of cache advice. A fleet has one ranking, so every gateway shows the same.

_LABELS = tuple(product(get_args(Cause), get_args(PromptPart)))


def add_miss_causes(scrape: Scrape, causes: Sequence[MissCause]) -> None:
    for name, field, text in (
        ("advice_lost_tokens", "lost_tokens", "Known prompt tokens that a change kept from reuse."),
        ("advice_requests", "requests", "Prompts that lost reuse to a change."),
    ):
        counts: dict[tuple[str, ...], float] = dict.fromkeys(_LABELS, 0)
        counts |= {(each.cause, each.part): getattr(each, field) for each in causes}
        scrape.counter(name, text, counts, "cause", "part")


# What a gateway answers at `/metrics`.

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
