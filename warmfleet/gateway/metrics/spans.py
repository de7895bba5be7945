"""Writes a request's timeline as OpenTelemetry spans: `llm_request`, and a child for each phase.

The spans are made when the request has ended, from the times that its timeline holds. Names that
vLLM's span has too are vLLM's. No attribute holds a prompt's or an answer's text.
"""

import dataclasses
import os
import threading
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmfleet.gateway.metrics.tracing import TracesEndpoint, trace_id_of
from warmfleet.wire.timeline import Phase, Timeline

CLOSING_S = 2.0  # the most that a gateway's end waits for its collector

_MAX_QUEUED_SPANS = 16384  # Later ones are dropped while the collector is slow or away.
_SEND_EVERY_MS = 1000
_LATENCIES = {  # vLLM's attributes, and the phases that add up to each
    "gen_ai.latency.time_in_queue": ("gateway_queue", "worker_queue"),
    "gen_ai.latency.time_in_model_prefill": ("prefill",),
    "gen_ai.latency.time_in_model_decode": ("decode",),
}

_Attributes = dict[str, str | int | float]


class SpanWriter:
    """Sends timelines to an OTLP collector, in batches and on a thread of the SDK's."""

    def __init__(self, endpoint: TracesEndpoint) -> None:
        resource = Resource.create()
        is_named = "OTEL_SERVICE_NAME" in os.environ or SERVICE_NAME in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        if not is_named:
            resource = resource.merge(Resource({SERVICE_NAME: "warmfleet"}))
        # It is not made the global provider, which belongs to whatever program we run in.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(_exporter_for(endpoint), _MAX_QUEUED_SPANS, _SEND_EVERY_MS)
        )
        self._tracer = self._provider.get_tracer("warmfleet", version("warmfleet"))
        self._propagator = TraceContextTextMapPropagator()

    def write(self, timeline: Timeline, traceparent: str | None) -> str:
        """Queues a request's spans. Returns their trace's id, or "" if there is none to find."""
        arrived_ns = int(timeline.arrived_unix_s * 1e9)

        def ns_at(offset_s: float) -> int:
            return arrived_ns + round(offset_s * 1e9)

        caller = self._propagator.extract({"traceparent": traceparent or ""})
        span = self._tracer.start_span(
            "llm_request", caller, trace.SpanKind.SERVER, start_time=arrived_ns
        )
        if not span.is_recording():  # The caller or the sampler has left this trace out.
            return trace_id_of(traceparent or "")
        span.set_attributes(_request_attributes(timeline))
        if timeline.outcome in ("failed", "deadline", "refused"):
            span.set_status(trace.StatusCode.ERROR, timeline.outcome)
        parent = trace.set_span_in_context(span, caller)
        for phase in timeline.phases:
            child = self._tracer.start_span(
                phase.name,
                parent,
                attributes=_phase_attributes(phase),
                start_time=ns_at(phase.start_s),
            )
            child.end(ns_at(phase.start_s + phase.duration_s))
        span.end(ns_at(timeline.duration_s))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Sends what is queued, if the collector takes it quickly, and stops."""
        # The SDK would go on trying an absent collector for half a minute.
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSING_S)


def _exporter_for(endpoint: TracesEndpoint) -> SpanExporter:
    if endpoint.is_grpc:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint.url, insecure=endpoint.url.startswith("http:"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(endpoint.url)


def _request_attributes(timeline: Timeline) -> _Attributes:
    attributes: _Attributes = {
        "gen_ai.request.id": timeline.request_id,
        "gen_ai.request.model": timeline.model,
        "gen_ai.usage.prompt_tokens": timeline.prompt_tokens,
        "gen_ai.usage.completion_tokens": timeline.generated_tokens,
        "gen_ai.latency.e2e": timeline.duration_s,
        "warmfleet.tenant": timeline.tenant,
        "warmfleet.outcome": timeline.outcome,
        "warmfleet.preemptions": timeline.num_preemptions,
        "warmfleet.failovers": timeline.num_failovers,
    }
    for name, phases in _LATENCIES.items():
        lengths_s = [phase.duration_s for phase in timeline.phases if phase.name in phases]
        attributes[name] = sum(lengths_s, 0.0)
    if timeline.ttft_s is not None:
        attributes["gen_ai.latency.time_to_first_token"] = timeline.ttft_s
    if timeline.cache_report is not None:
        for outcome, count in dataclasses.asdict(timeline.cache_report).items():
            attributes[f"warmfleet.cache.{outcome}"] = count
    return attributes


def _phase_attributes(phase: Phase) -> _Attributes:
    attributes: _Attributes = {}
    if phase.worker is not None:
        attributes["warmfleet.worker"] = phase.worker
    if phase.detail:
        attributes["warmfleet.detail"] = phase.detail
    return attributes
