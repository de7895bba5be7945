"""Reads `--otlp-traces-endpoint` and `traceparent`. Only `spans.py` loads OpenTelemetry's SDK."""

import os
import re
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from warmfleet.core.errors import ConfigError
from warmfleet.wire.timeline import Timeline

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_HTTP_PATH = "/v1/traces"
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class TimelineExporter(Protocol):
    """Sends timelines to a collector of traces."""

    def write(self, timeline: Timeline, traceparent: str | None) -> str:
        """Queues a request's spans. Returns their trace's id, or "" if there is none to find."""

    def close(self) -> None:
        """Sends what is queued, if the collector takes it quickly, and stops."""


@dataclass(frozen=True, slots=True)
class TracesEndpoint:
    """Says where a collector listens, and how to talk to it."""

    url: str  # starts with `http://` or `https://`, also for gRPC
    is_grpc: bool


def read_traces_endpoint(endpoint: str) -> TracesEndpoint:
    """Reads the option as vLLM does: gRPC, unless OpenTelemetry's variable names HTTP.

    With no such variable, a URL that ends in `/v1/traces` means HTTP too.
    """
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        is_valid = bool(url.hostname) and url.port != 0 and url.scheme in ("grpc", "http", "https")
    except ValueError:  # The port is no number.
        is_valid = False
    if not is_valid:
        raise ConfigError(
            "--otlp-traces-endpoint must be like grpc://HOST:4317 or http://HOST:4318/v1/traces."
        )
    default = "http/protobuf" if url.path.endswith(_HTTP_PATH) else "grpc"
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), default)
    if protocol not in ("grpc", "http/protobuf"):
        raise ConfigError(f"{_PROTOCOL_VARIABLES[0]} must be grpc or http/protobuf.")
    if url.scheme == "grpc":
        url = url._replace(scheme="http")
    if protocol != "grpc" and url.path in ("", "/"):
        url = url._replace(path=_HTTP_PATH)
    return TracesEndpoint(url.geturl(), is_grpc=protocol == "grpc")


def check_traces_endpoint(endpoint: str | None) -> None:
    """Raises `ConfigError` if the option is set and cannot be used."""
    if endpoint is not None:
        read_traces_endpoint(endpoint)


def trace_id_of(traceparent: str) -> str:
    """Returns the trace's id in a W3C `traceparent`, or "" if that is malformed."""
    found = _TRACEPARENT.match(traceparent)
    return found[1] if found else ""
