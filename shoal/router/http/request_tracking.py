"""Gives each request an id, and at its end a line in the log, its metrics and a trace."""

import time
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.errors import RequestError, ShoalError
from shoal.frontend.output_state import Delta
from shoal.protocols import PROTOCOLS, ApiCall
from shoal.protocols.errors import code_of, status_of
from shoal.protocols.fields import Json
from shoal.router.http.request_log import RequestLog
from shoal.router.http.transport import route_of
from shoal.router.metrics.traffic import GatewayMetrics
from shoal.router.routing.failover import ResumableRequest
from shoal.router.tracing import Tracing

_CLIENT_LEFT = 499  # as nginx has it
_MOST_QUOTED = 128  # characters of a client's own text


@dataclass
class RequestRecord:
    """Collects what the log and the metrics will say of one request."""

    id: str
    began: float = field(default_factory=time.monotonic)
    model: str = ""
    lora: str | None = None
    body: Json | None = None  # only if prompts are logged
    call: ApiCall | None = None
    resumable: ResumableRequest | None = None
    first_token_seconds: float | None = None

    async def timed(
        self, progress: AsyncIterator[dict[int, Delta]], traffic: GatewayMetrics
    ) -> AsyncIterator[dict[int, Delta]]:
        """Tokens that come together share the gap before them."""
        assert self.call
        meters, last_seen = traffic.meters[self.model], dict[int, float]()
        async for deltas in progress:
            now = time.monotonic()
            if not last_seen:
                self.first_token_seconds = round(now - self.began, 3)
                meters.first_token.observe(now - self.began)
            for index, delta in deltas.items():
                answer, count = self.call.answers[index], len(delta.token_ids)
                meters.completion_tokens.inc(count)
                if index in last_seen:
                    for _ in range(count):
                        meters.inter_token.observe((now - last_seen[index]) / count)
                elif not answer.request.sampling.choice:
                    meters.prompt_tokens.inc(len(answer.request.prompt))
                    meters.cached_tokens.inc(answer.cached_tokens)
                last_seen[index] = now
            yield deltas


class RequestTrackingMiddleware:
    """Logs and counts each POST. Probes, scrapes and the page's polling would drown them."""

    def __init__(
        self, app: ASGIApp, log: RequestLog, traffic: GatewayMetrics, tracing: Tracing | None
    ) -> None:
        self._app, self._log, self._traffic, self._tracing = app, log, traffic, tracing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        protocol = PROTOCOLS.get(route_of(scope), ApiCall)
        record = scope["record"] = RequestRecord(protocol.new_id())
        begun_as, status = 500, _CLIENT_LEFT

        async def send_and_note(message: Message) -> None:
            nonlocal begun_as, status
            if message["type"] == "http.response.start":
                begun_as, headers = message["status"], MutableHeaders(scope=message)
                headers["x-request-id"] = headers["request-id"] = record.id  # each client reads one
            elif not message.get("more_body"):
                status = begun_as
            await send(message)

        try:
            return await self._app(scope, receive, send_and_note)
        except Exception:
            status = 500
            raise
        finally:
            self._finish(record, scope, status)

    def _finish(self, record: RequestRecord, scope: Scope, status: int) -> None:
        """An error's message may quote a prompt, so only its code or its field is logged."""
        error: ShoalError | None = scope.get("error")
        if error:  # its frames hold the request's body, in a cycle that might last for long
            error.__traceback__ = error.__context__ = None
        status, seconds = status_of(error) if error else status, time.monotonic() - record.began
        failovers = record.resumable.failovers if record.resumable else 0
        if route_of(scope) in PROTOCOLS:
            self._traffic.count(record.model, route_of(scope), status, seconds, failovers)
        headers, call = Headers(scope=scope), record.call
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": record.id,
            "client_id": headers.get("x-request-id", "")[:_MOST_QUOTED] or None,
            "route": route_of(scope)[:_MOST_QUOTED],
            "model": record.model or None,
            "lora": record.lora,
            "priority": (record.resumable and record.resumable.priority) or None,
            "resumes": call.id if call and call.id != record.id else None,
            "status": status,
            "code": code_of(error) if error else None,
            "param": error.field if isinstance(error, RequestError) else None,
            "seconds": round(seconds, 3),
            "first_token_seconds": record.first_token_seconds,
            **(asdict(call.usage()) if call else {}),
            "failovers": failovers or None,
            "body": record.body,
        }
        line = {key: value for key, value in line.items() if value is not None}
        self._log.write(line)
        if self._tracing:
            attempts = record.resumable.attempts if record.resumable else []
            self._tracing.write(line, headers, record.began, attempts)
