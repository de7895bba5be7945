import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from support.collector import CALLER_SPAN_ID, TRACE_ID, Collector, attributes, traceparent
from support.timelines import ended_request
from warmfleet.core.errors import ConfigError
from warmfleet.gateway.metrics import spans
from warmfleet.gateway.metrics.spans import SpanWriter
from warmfleet.gateway.metrics.tracing import TracesEndpoint, read_traces_endpoint, trace_id_of

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr(spans, "CLOSING_S", 60)
    with Collector() as collector:
        yield collector


def export(collector, timeline, header, protocol="grpc"):
    writer = SpanWriter(read_traces_endpoint(collector.endpoints[protocol]))
    trace_id = writer.write(timeline, header)
    writer.close()
    return trace_id


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_timeline_arrives_as_spans_below_the_callers(collector, protocol):
    timeline = ended_request().timeline()
    assert export(collector, timeline, traceparent(), protocol) == TRACE_ID

    by_name = collector.trace(TRACE_ID)
    request = by_name.pop("llm_request")
    assert request.parent_span_id.hex() == CALLER_SPAN_ID
    assert request.start_time_unix_nano == timeline.arrived_unix_s * 1e9
    assert list(by_name) == [phase.name for phase in timeline.phases]
    for phase, span in zip(timeline.phases, by_name.values(), strict=True):
        assert span.parent_span_id == request.span_id
        start_ns = span.start_time_unix_nano - request.start_time_unix_nano
        length_ns = span.end_time_unix_nano - span.start_time_unix_nano
        assert (start_ns / 1e9, length_ns / 1e9) == pytest.approx((phase.start_s, phase.duration_s))
    facts = attributes(request)
    assert (facts["gen_ai.request.id"], facts["warmfleet.tenant"]) == ("r", "search")
    assert (facts["gen_ai.usage.prompt_tokens"], facts["warmfleet.cache.hit_peer"]) == (100, 64)
    assert facts["gen_ai.latency.time_in_queue"] == pytest.approx(0.11)
    assert "pull" in attributes(by_name["placement"])["warmfleet.detail"]
    assert collector.resources[0]["service.name"] == "warmfleet"


@pytest.mark.parametrize("header", [None, "", "nonsense", traceparent("0" * 32)])
def test_a_request_with_no_usable_traceparent_starts_its_own_trace(collector, header):
    trace_id = export(collector, ended_request(outcome="failed").timeline(), header)
    request = collector.trace(trace_id)["llm_request"]
    assert request.parent_span_id == b"" and request.status.code == Status.STATUS_CODE_ERROR
    assert trace_id_of(header or "") == ""


def test_a_trace_that_the_caller_does_not_sample_gets_no_spans(collector):
    assert export(collector, ended_request().timeline(), traceparent(is_sampled=False)) == TRACE_ID
    assert collector.spans == []


@pytest.mark.parametrize(
    ("option", "protocol", "url", "is_grpc"),
    [
        ("grpc://localhost:4317", None, "http://localhost:4317", True),
        ("localhost:4317", None, "http://localhost:4317", True),
        ("https://localhost:4317", None, "https://localhost:4317", True),
        ("http://localhost:4318/v1/traces", None, "http://localhost:4318/v1/traces", False),
        ("http://localhost:4318", "http/protobuf", "http://localhost:4318/v1/traces", False),
    ],
)
def test_the_endpoint_is_read_as_vllm_reads_it(monkeypatch, option, protocol, url, is_grpc):
    monkeypatch.setenv(PROTOCOL, protocol or "")
    assert read_traces_endpoint(option) == TracesEndpoint(url, is_grpc)


@pytest.mark.parametrize("option", ["", "ftp://localhost", "localhost:port", "http://", "[::1"])
def test_an_unusable_endpoint_is_refused_by_the_options_name(option):
    with pytest.raises(ConfigError, match="--otlp-traces-endpoint"):
        read_traces_endpoint(option)
