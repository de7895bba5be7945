"""Hands each request that ends to the fleet's table of timelines, and to OpenTelemetry."""

import time

from warmfleet.controller.store.timeline_prefixes import path_of
from warmfleet.controller.store.timelines import TimelineLink
from warmfleet.core.tenants import tenant_label
from warmfleet.frontend.observer import EndObserver, Refusal, RequestRecord
from warmfleet.gateway.metrics.tracing import TimelineExporter, trace_id_of
from warmfleet.wire.timeline import EndedRequest


class TimelineObserver(EndObserver):
    """Passes on the ends of one fleet's requests."""

    def __init__(
        self, link: TimelineLink, model_name: str, spans: TimelineExporter | None = None
    ) -> None:
        self._link = link
        self._model_name = model_name
        self._spans = spans

    def on_refused(self, reason: Refusal, tenant: str | None = None) -> None:
        """Counts a request that was turned away for load."""
        if tenant is not None and reason in ("rate_limited", "overloaded"):
            self._link.add_refusal(tenant, is_rate_limited=reason == "rate_limited")

    def on_finished(self, record: RequestRecord) -> None:
        """Queues the request for the table, and writes its spans."""
        ended = EndedRequest(
            request_id=record.request_id,
            model=record.model or self._model_name,
            tenant=tenant_label(record.tenant),
            owner=record.owner,
            outcome=record.outcome,
            arrived_unix_s=time.time() - record.duration_s,
            prompt_tokens=record.num_prompt_tokens,
            generated_tokens=record.num_generated_tokens,
            cache_report=record.report,
            marks=record.marks,
            keeps_nothing=record.keeps_nothing,
        )
        if self._spans is not None:
            ended.trace_id = self._spans.write(ended.timeline(), record.traceparent)
        elif record.traceparent:
            ended.trace_id = trace_id_of(record.traceparent)
        if record.keeps_nothing:
            # Only its counts leave this process.
            ended.request_id = ""
            ended.trace_id = ""
        else:
            ended.prefix_path = path_of(record.hashes)
        self._link.add(ended)
