"""Prometheus metrics and recorded traces."""

from warmfleet.metrics.exporter import Metrics

__all__ = ["Metrics"]
