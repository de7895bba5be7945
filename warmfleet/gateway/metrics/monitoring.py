"""Connects a gateway process's metrics, timelines and spans to the fleets that it serves."""

import contextlib
from collections.abc import Iterator
from typing import Self

from warmfleet.core.options import GatewayOptions
from warmfleet.fleet.handle import Fleet
from warmfleet.frontend.observer import Observer
from warmfleet.gateway.metrics.counters import Counters, SharedCounts
from warmfleet.gateway.metrics.exporter import Metrics, render_metrics
from warmfleet.gateway.metrics.timelines import TimelineObserver
from warmfleet.gateway.metrics.tracing import TimelineExporter, read_traces_endpoint


class Monitoring:
    """Watches the fleets of one gateway process, which may come and go. Use it in a `with` block.

    Processes that share a port each pass the same `counts`, with their own `number`.
    """

    def __init__(
        self, options: GatewayOptions, counts: SharedCounts | None = None, number: int = 0
    ) -> None:
        self._counters = Counters.private() if counts is None else counts.open(number)
        self._spans = _open_spans(options.otlp_traces_endpoint)
        self._metrics: dict[str, Metrics] = {}  # by the fleet's name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._spans is not None:
            self._spans.close()

    @contextlib.contextmanager
    def watch(self, fleet: Fleet, model_name: str) -> Iterator[list[Observer]]:
        """Reports on a fleet during the block, and gives the observers for its frontend."""
        name = fleet.options.name
        metrics = Metrics(name, fleet.status, self._counters, model_name)
        fleet.router.dispatcher.on_placed = metrics.on_placed
        fleet.router.dispatcher.on_failover = metrics.on_failover
        self._metrics[name] = metrics
        try:
            yield [metrics, TimelineObserver(fleet.store.timelines, model_name, self._spans)]
        finally:
            if self._metrics.get(name) is metrics:  # Else the fleet has been started anew.
                del self._metrics[name]

    async def render(self, shows_tenants: bool = False) -> bytes:
        """Returns what the gateway answers at `/metrics`. Only an admin may be shown tenants."""
        return await render_metrics(self._metrics.values(), shows_tenants)


def _open_spans(endpoint: str | None) -> TimelineExporter | None:
    if endpoint is None:
        return None
    from warmfleet.gateway.metrics.spans import SpanWriter  # The SDK is slow to import.

    return SpanWriter(read_traces_endpoint(endpoint))
