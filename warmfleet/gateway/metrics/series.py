"""Builds metric families from plain numbers, at scrape time, so that counting takes no lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

_PREFIX = "warmfleet_"

# One value, or one for each combination of the labels' values.
Values = float | Mapping[tuple[str, ...], float]


@dataclass(frozen=True, slots=True)
class Histogram:
    """Holds a count for each upper bound and one for the rest, and the sum of all values."""

    bounds: Sequence[float]
    counts: Sequence[int]
    total: float


class Scrape:
    """Collects the families of one scrape, and labels each series with the fleet's name."""

    def __init__(self, fleet_name: str) -> None:
        self._fleet_name = fleet_name
        self._families: list[Metric] = []

    def collect(self) -> list[Metric]:
        """Returns the families, as `prometheus_client` asks of a collector."""
        return self._families

    def counter(self, name: str, text: str, values: Values, *labels: str) -> None:
        """Adds a counter, whose help is `text`."""
        self._add(CounterMetricFamily(_PREFIX + name, text, labels=["fleet", *labels]), values)

    def gauge(self, name: str, text: str, values: Values, *labels: str) -> None:
        """Adds a gauge, whose help is `text`."""
        self._add(GaugeMetricFamily(_PREFIX + name, text, labels=["fleet", *labels]), values)

    def histogram(
        self,
        name: str,
        text: str,
        values: Histogram | Mapping[tuple[str, ...], Histogram],
        *labels: str,
    ) -> None:
        """Adds a histogram, whose help is `text`."""
        family = HistogramMetricFamily(_PREFIX + name, text, labels=["fleet", *labels])
        by_labels = values if isinstance(values, Mapping) else {(): values}
        for key, value in by_labels.items():
            bounds = [*map(floatToGoString, value.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(value.counts), strict=True))
            family.add_metric([self._fleet_name, *key], buckets, value.total)
        self._families.append(family)

    def _add(self, family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> None:
        by_labels = values if isinstance(values, Mapping) else {(): values}
        for key, value in by_labels.items():
            family.add_metric([self._fleet_name, *key], value)
        self._families.append(family)
