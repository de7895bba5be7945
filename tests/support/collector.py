"""An OTLP receiver on loopback, over gRPC and over HTTP, which keeps the spans that it gets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
CALLER_SPAN_ID = "b7ad6b7169203331"


def traceparent(trace_id=TRACE_ID, is_sampled=True):
    return f"00-{trace_id}-{CALLER_SPAN_ID}-0{int(is_sampled)}"


def attributes(holder):
    """Those of a span or a resource, as a dict."""
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes
    }


class Collector(services.TraceServiceServicer):
    """A context manager. `endpoints` has the option's value for each protocol."""

    def __enter__(self):
        self.spans = []
        self.resources = []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    collector.Export(pb.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.end_headers()

        self._http = HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        services.add_TraceServiceServicer_to_server(self, self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        self.endpoints = {
            "grpc": f"grpc://127.0.0.1:{port}",
            "http": f"http://127.0.0.1:{self._http.server_port}/v1/traces",
        }
        return self

    def __exit__(self, *_):
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        for group in request.resource_spans:
            self.resources.append(attributes(group.resource))
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return pb.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """A trace's spans, by name."""
        return {span.name: span for span in self.spans if span.trace_id.hex() == trace_id}
