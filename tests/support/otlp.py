"""OTLP receivers on loopback."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

SERVICES = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}


class Received:
    def __init__(self):
        self.endpoint = None
        self.spans, self.metrics, self.resource = [], [], {}

    def add(self, signal, body):
        if signal == "traces":
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.spans += [span for scope in batch.scope_spans for span in scope.spans]
                self.resource = {a.key: a.value for a in batch.resource.attributes}
        else:
            for batch in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.metrics += [
                    metric for scope in batch.scope_metrics for metric in scope.metrics
                ]
        return b""


@contextlib.contextmanager
def grpc_receiver():
    received = Received()

    def handler(signal):
        export = grpc.unary_unary_rpc_method_handler(lambda body, _: received.add(signal, body))
        return grpc.method_handlers_generic_handler(SERVICES[signal], {"Export": export})

    server = grpc.server(ThreadPoolExecutor(2), [handler(signal) for signal in SERVICES])
    received.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield received
    finally:
        server.stop(None)


@contextlib.contextmanager
def http_receiver():
    received = Received()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.add(self.path.removeprefix("/v1/"), body)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        received.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield received
        finally:
            server.shutdown()
