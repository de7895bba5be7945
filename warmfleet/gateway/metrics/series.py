"""Builds metric families from plain numbers, at scrape time, so that counting takes no lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

PREFIX = "warmfleet_"

# One value, or one for each combination of the labels' values.
Values = float | Mapping[tuple[str, ...], float]


@dataclass(frozen=True, slots=True)
class Histogram:
    """Counts for each upper bound, then for the rest."""

    bounds: Sequence[float]
    counts: Sequence[int]
    total: float


class Scrape:
    """The families of one scrape. It gives each the prefix, and each series the fleet's name."""

    def __init__(self, fleet_name: str) -> None:
        self._fleet_name = fleet_name
        self._families: list[Metric] = []

    def collect(self) -> list[Metric]:
        return self._families

    def counter(self, name: str, text: str, values: Values, *labels: str) -> None:
        self._add(CounterMetricFamily(PREFIX + name, text, labels=["fleet", *labels]), values)

    def gauge(self, name: str, text: str, values: Values, *labels: str) -> None:
        self._add(GaugeMetricFamily(PREFIX + name, text, labels=["fleet", *labels]), values)

    def histogram(
        self,
        name: str,
        text: str,
        values: Histogram | Mapping[tuple[str, ...], Histogram],
        *labels: str,
    ) -> None:
        family = HistogramMetricFamily(PREFIX + name, text, labels=["fleet", *labels])
        for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            bounds = [*map(floatToGoString, value.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(value.counts), strict=True))
            family.add_metric([self._fleet_name, *key], buckets, value.total)
        self._families.append(family)

    def _add(self, family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> None:
        for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_metric([self._fleet_name, *key], value)
        self._families.append(family)
