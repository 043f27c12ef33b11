"""OpenTelemetry traces. A request's spans are written at its end, from the times that it noted."""

import asyncio
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from yarl import URL

from shoal import __version__
from shoal.protocols.fields import Json
from shoal.router.routing.attempt import Attempt

MOST_TRACED_ANSWERS = 8  # of one request
_HTTP_PORT = 4318
_FLUSH_SECONDS = 2
# The request log's keys, by OpenTelemetry's names where it has them.
_ATTRIBUTES = {
    "id": "gen_ai.response.id",
    "route": "url.path",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "code": "error.type",
    "lora": "shoal.lora",
    "priority": "shoal.priority",
    "resumes": "shoal.resumes",
    "failovers": "shoal.failovers",
}


class Tracing:
    """Sends a trace of each request to a collector, from a thread of its own."""

    def __init__(self, endpoint: str) -> None:
        named = Resource.create({"service.name": "shoal", "service.version": __version__})
        self._provider = TracerProvider(
            resource=named.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(URL(endpoint))))
        self._tracer = self._provider.get_tracer("shoal", __version__)

    def write(
        self, line: Json, headers: Mapping[str, str], began: float, attempts: list[Attempt]
    ) -> None:
        """`line` is the request log's. No text of a prompt or an answer is traced."""
        caller, now = TraceContextTextMapPropagator().extract(headers), time.monotonic()
        attributes = {name: line[key] for key, name in _ATTRIBUTES.items() if key in line}
        attributes["http.request.method"] = "POST"
        name = f"POST {line['route']}" if "model" in line else "POST"  # else it may be any path
        error = "the server failed" if line["status"] >= 500 else None
        with self._span(name, caller, began, now, attributes, error, SpanKind.SERVER) as top:
            if attempts:
                self._leaf("tokenize", top, began, attempts[0].began)
            for index in range(MOST_TRACED_ANSWERS):
                self._write_answer([each for each in attempts if each.index == index], top, now)

    async def flush(self) -> None:
        """The SDK's own time-out doesn't cover an exporter's retries, so a thread is left to it."""
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)

    def _write_answer(self, attempts: list[Attempt], parent: Context, now: float) -> None:
        for number, attempt in enumerate(attempts):
            ended = attempt.ended or now
            about: Json = {"shoal.answer": attempt.index}
            self._leaf("route", parent, attempt.began, attempt.sent or ended, about)
            if attempt.replica:
                about = about | {"shoal.replica": attempt.replica.id}
                with self._span("replica", parent, attempt.sent, ended, about, attempt.cause) as on:
                    self._write_phases(attempt, on)
            if attempt.cause:  # from its last sign of life, to the next token
                later = (each.first_token for each in attempts[number + 1 :] if each.first_token)
                began = attempt.last_token or attempt.sent
                about = about | {"shoal.cause": attempt.cause}
                self._leaf("failover", parent, began, next(later, now), about)

    def _write_phases(self, attempt: Attempt, parent: Context) -> None:
        """A replica reports only durations, so its clock needn't agree with the gateway's."""
        if timing := attempt.timing:
            began, remote = attempt.sent, {"shoal.replica": timing.prefill_replica}
            for name, seconds, attributes in (
                ("remote prefill", timing.remote_prefill, remote),
                ("transfer", timing.transfer, {}),
                ("queue", timing.queue, {}),
                ("prefill", timing.prefill, {}),
            ):
                if seconds:
                    self._leaf(name, parent, began, began + seconds, attributes)
                    began += seconds
        if attempt.tokens:
            tokens = {"gen_ai.usage.output_tokens": attempt.tokens}
            self._leaf("decode", parent, attempt.first_token, attempt.last_token, tokens)

    def _leaf(
        self, name: str, parent: Context, began: float, ended: float, attributes: Json | None = None
    ) -> None:
        with self._span(name, parent, began, ended, attributes):
            pass

    @contextmanager
    def _span(
        self,
        name: str,
        parent: Context,
        began: float,
        ended: float,
        attributes: Json | None,
        error: str | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Iterator[Context]:
        span = self._tracer.start_span(name, parent, kind, attributes, start_time=_epoch_ns(began))
        if error:
            span.set_status(StatusCode.ERROR, error)
        yield set_span_in_context(span, parent)
        span.end(_epoch_ns(ended))


def _epoch_ns(monotonic: float) -> int:
    return time.time_ns() - round((time.monotonic() - monotonic) * 1e9)


def _exporter(url: URL) -> SpanExporter:
    """OTLP over HTTP for a URL that has a path or HTTP's usual port, and else over gRPC."""
    if url.scheme != "grpc" and (url.path != "/" or url.port == _HTTP_PORT):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(str(url if url.path != "/" else url / "v1/traces"))
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    return grpc.OTLPSpanExporter(url.raw_authority, insecure=url.scheme != "https")
