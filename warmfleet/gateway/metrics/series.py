"""Builds metric families from plain numbers, at scrape time, so that counting takes no lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

_PREFIX = "warmfleet_"
_LABELS = ("fleet", "model_name")  # of every series; the second is vLLM's

# One value, or one for each combination of the labels' values.
Values = float | Mapping[tuple[str, ...], float]


@dataclass(frozen=True, slots=True)
class Histogram:
    """Holds a count for each upper bound and one for the rest, and the sum of all values."""

    bounds: Sequence[float]
    counts: Sequence[int]
    total: float


class Scrape:
    """Collects one fleet's families, and labels each series with the fleet and its model."""

    def __init__(self, fleet_name: str, model_name: str, shows_tenants: bool) -> None:
        self.shows_tenants = shows_tenants  # Else no series may have the label `tenant`.
        self.families: list[Metric] = []
        self._names = (fleet_name, model_name)

    def counter(self, name: str, text: str, values: Values, *labels: str) -> None:
        """Adds a counter, whose help is `text`."""
        self._add(CounterMetricFamily(_PREFIX + name, text, labels=[*_LABELS, *labels]), values)

    def gauge(self, name: str, text: str, values: Values, *labels: str) -> None:
        """Adds a gauge, whose help is `text`."""
        self._add(GaugeMetricFamily(_PREFIX + name, text, labels=[*_LABELS, *labels]), values)

    def histogram(
        self,
        name: str,
        text: str,
        values: Histogram | Mapping[tuple[str, ...], Histogram],
        *labels: str,
    ) -> None:
        """Adds a histogram, whose help is `text`."""
        family = HistogramMetricFamily(_PREFIX + name, text, labels=[*_LABELS, *labels])
        by_labels = values if isinstance(values, Mapping) else {(): values}
        for key, value in by_labels.items():
            bounds = [*map(floatToGoString, value.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(value.counts), strict=True))
            family.add_metric([*self._names, *key], buckets, value.total)
        self.families.append(family)

    def _add(self, family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> None:
        by_labels = values if isinstance(values, Mapping) else {(): values}
        for key, value in by_labels.items():
            family.add_metric([*self._names, *key], value)
        self.families.append(family)


class _JoinedScrapes:
    """Joins several fleets' families, since Prometheus's format lists each name only once."""

    def __init__(self, scrapes: Sequence[Scrape]) -> None:
        self._scrapes = scrapes

    def collect(self) -> list[Metric]:
        """Returns the families, as `prometheus_client` asks of a collector."""
        joined: dict[str, Metric] = {}
        for scrape in self._scrapes:
            for family in scrape.families:
                empty = Metric(family.name, family.documentation, family.type)
                joined.setdefault(family.name, empty).samples.extend(family.samples)
        return list(joined.values())


def as_text(scrapes: Sequence[Scrape]) -> bytes:
    """Returns the series of all the fleets, in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_JoinedScrapes(scrapes))
    return generate_latest(registry)
