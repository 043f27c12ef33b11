"""Traces, as a collector receives them over OTLP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from shoal.config import ServeConfig
from shoal.errors import ShoalError
from tests.cluster.helpers import eventually
from tests.router.routing.test_failover import BODY

TRACE, CALLER = "ab" * 16, "cd" * 8


@contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.shutdown()


@contextmanager
def grpc_collector(exports):
    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0)


@pytest.fixture(autouse=True)
def _quick_exports(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")


def spans_of(exports, roots=1):
    """In order of their starts, once the requests' own have come, which are written last."""

    def received():
        scopes = (s for each in exports for r in each.resource_spans for s in r.scope_spans)
        spans = [span for scope in scopes for span in scope.spans]
        return sum(span.name.startswith("POST") for span in spans) >= roots and spans

    return sorted(eventually(received, 20), key=lambda span: span.start_time_unix_nano)


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def post(cluster, sampled="01", **changes):
    headers = {"traceparent": f"00-{TRACE}-{CALLER}-{sampled}"}
    return cluster.http.post("/v1/completions", json=BODY | changes, headers=headers)


@pytest.mark.parametrize("collector", [http_collector, grpc_collector])
def test_one_trace_shows_a_failover_under_the_callers_span(cluster, collector):
    with collector(exports := []) as endpoint:
        first, second = cluster.start(2, otlp_traces_endpoint=endpoint, routing="least_loaded")
        first.die_at(50)
        reply = post(cluster, priority=-3).json()
        spans = spans_of(exports)

    by_id = {span.span_id: span for span in spans}
    [top] = [span for span in spans if span.parent_span_id.hex() == CALLER]
    tree = [(by_id[s.parent_span_id].name, s.name) for s in spans if s is not top]
    phases = [("replica", name) for name in ("queue", "prefill", "decode")]
    assert [each for each in tree if each[0] == "replica"] == phases * 2
    names = [name for parent, name in tree if parent == top.name == "POST /v1/completions"]
    assert names == ["tokenize", "route", "replica", "failover", "route", "replica"]
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    for span in spans:
        parent, slack = by_id.get(span.parent_span_id, span), 1_000_000
        assert parent.start_time_unix_nano - slack <= span.start_time_unix_nano
        assert span.start_time_unix_nano <= span.end_time_unix_nano + slack
        assert span.end_time_unix_nano <= parent.end_time_unix_nano + slack

    stays = [span for span in spans if span.name == "replica"]
    assert [attributes(span)["shoal.replica"] for span in stays] == [first.name, second.name]
    assert ["died" in span.status.message for span in stays] == [True, False]
    decoded = [attributes(s)["gen_ai.usage.output_tokens"] for s in spans if s.name == "decode"]
    assert sum(decoded) == 60
    wanted = {"gen_ai.response.id": reply["id"], "gen_ai.usage.input_tokens": 30}
    assert attributes(top).items() >= (wanted | {"shoal.priority": -3}).items()
    assert attributes(exports[0].resource_spans[0].resource)["service.name"] == "shoal"


def test_the_callers_sampling_is_followed_and_a_bad_header_ignored(cluster):
    with http_collector(exports := []) as endpoint:
        cluster.start(1, otlp_traces_endpoint=endpoint)
        assert post(cluster, sampled="00").status_code == 200
        assert post(cluster, sampled="zz", prompt="a secret", max_tokens=-1).status_code == 400
        [refused] = spans_of(exports)
    assert (refused.trace_id.hex() != TRACE, refused.parent_span_id) == (True, b"")
    assert attributes(refused)["http.response.status_code"] == 400
    assert "secret" not in str(exports)


def test_a_collector_that_is_away_fails_no_request(cluster, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.1")
    with http_collector([]) as endpoint:
        pass
    cluster.start(1, otlp_traces_endpoint=endpoint)
    assert [post(cluster).status_code for _ in range(3)] == [200] * 3


@pytest.mark.parametrize("given", ["", "ftp://host", "http://", "host:port", "http://[::1"])
def test_a_bad_endpoint_is_refused(given):
    with pytest.raises(ShoalError, match="otlp_traces_endpoint: must be a URL such as"):
        ServeConfig.parse({"model": "m", "otlp_traces_endpoint": given})
