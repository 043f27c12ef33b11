"""The gateway's routes."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from shoal.errors import RequestError, ShoalError
from shoal.frontend.chat.chat import Chat
from shoal.frontend.images.media_domains import MediaDomains
from shoal.frontend.output_state import Delta, with_lora
from shoal.protocols import PROTOCOLS, ApiCall, tokens
from shoal.protocols.errors import HttpError
from shoal.protocols.fields import Json, read_priority
from shoal.protocols.response_input import not_stored
from shoal.protocols.responses import ModelResponse
from shoal.protocols.resumable import EventId, ResumableStream, open_stream
from shoal.protocols.streams import EventStream
from shoal.router.config import HttpConfig
from shoal.router.http import transport
from shoal.router.http.admin_routes import AdminRoutes
from shoal.router.http.auth import AuthMiddleware, cors
from shoal.router.http.model_table import ModelTable, Target
from shoal.router.http.request_log import RequestLog
from shoal.router.http.request_threads import RequestThreads
from shoal.router.http.request_tracking import RequestRecord, RequestTrackingMiddleware
from shoal.router.http.transport import error_response, json_response
from shoal.router.metrics.collector import ClusterMetrics
from shoal.router.metrics.traffic import GatewayMetrics
from shoal.router.page import page_routes
from shoal.router.response_store import SharedResponseStore
from shoal.router.routing.failover import ResumableRequest
from shoal.router.served_model import ServedModel
from shoal.router.tracing import Tracing

_LAST_LINES_SECONDS = 1


class Api:
    """Handles every HTTP route, for all of the endpoint's models."""

    def __init__(self, config: HttpConfig, models: Sequence[ServedModel], application: str) -> None:
        self.responses = SharedResponseStore(config, application)
        self._table = ModelTable(config, models)
        self.models = self._table.models
        self.traffic = GatewayMetrics(list(self.models))
        self._config, self._log = config, RequestLog(config.request_log)
        self._threads = RequestThreads(MediaDomains(config.allowed_media_domains))
        endpoint = config.otlp_traces_endpoint
        self._tracing = Tracing(endpoint) if endpoint else None
        self._started = int(time.time())

    def asgi_app(self) -> Starlette:
        post = partial(Route, methods=["POST"])
        protocols = PROTOCOLS | {"/v1/responses": partial(ModelResponse, store=self.responses)}
        routes = [
            *(post(path, partial(self.generate, protocol)) for path, protocol in protocols.items()),
            Route("/v1/responses/{id}", self.stored_response, methods=["GET", "DELETE"]),
            post("/v1/messages/count_tokens", partial(self.on_gateway, tokens.count_tokens)),
            post("/tokenize", partial(self.on_gateway, tokens.tokenize)),
            post("/detokenize", partial(self.on_gateway, tokens.detokenize)),
            Route("/tokenizer_info", self.tokenizer_info),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{model:path}", self.show_model),
            Route("/health", self.health),
            Route("/status", self.status),
            Route("/metrics", self.metrics),
            post("/replicas/{id}/drain", self.drain),
            *AdminRoutes(self._table, is_enabled=self._config.enable_admin).routes(),
            *page_routes(),
        ]
        # Plain ASGI middleware: Starlette's own kind hides that a client has left.
        middleware = [
            Middleware(transport.DiscardUnread),
            *cors(self._config),
            Middleware(RequestTrackingMiddleware, self._log, self.traffic, self._tracing),
            Middleware(AuthMiddleware, self._config),
        ]
        handlers = dict.fromkeys((ShoalError, HTTPException, ClientDisconnect), _refuse)
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def close(self, seconds: float) -> None:
        """Take no more requests. Those that don't finish in time get an error."""
        await asyncio.gather(*(model.admission.close(seconds) for model in self.models.values()))
        await asyncio.to_thread(self._log.flush, _LAST_LINES_SECONDS)
        if self._tracing:
            await self._tracing.flush()

    async def generate(self, protocol: Callable[..., ApiCall], request: Request) -> Response:
        record: RequestRecord = request.scope["record"]
        target, fields = await self._table.read(request)
        model = target.model
        model.admission.check_room(read_priority(fields))  # before any more work is spent on it
        after = EventId.of(request.headers)

        def read(chat: Chat) -> tuple[ApiCall, EventStream | None]:
            call = protocol(
                fields, chat, target.name, after.call_id(record.id) if after else record.id
            )
            with_lora(call.answers, target.lora)
            return call, open_stream(call, fields, after)

        # Tokenising, or compiling a grammar, takes long enough to hold up other streams.
        call, stream = await self._threads.run(read, model.chat)
        return transport.WhileConnected(partial(self._respond, model, call, stream))

    async def stored_response(self, request: Request) -> Response:
        name, store = request.path_params["id"], self.responses
        if request.method == "DELETE":
            if await asyncio.to_thread(store.delete, name):
                return json_response({"id": name, "object": "response", "deleted": True})
        elif request.query_params.get("stream", "false").lower() != "false":
            raise RequestError("stream", "a stored response can't be streamed")
        elif response := await asyncio.to_thread(store.response, name):
            return json_response(response)
        raise not_stored(name)

    async def on_gateway(self, answer: Callable[[Json, Chat], Json], request: Request) -> Response:
        (model, _), fields = await self._table.read(request)
        return await self._threads.run(lambda chat: json_response(answer(fields, chat)), model.chat)

    async def tokenizer_info(self, request: Request) -> Response:
        model, _ = await self._table.choose(request.query_params)
        return json_response(tokens.tokenizer_info(model.chat))

    async def list_models(self, request: Request) -> Response:
        entries = list(map(self._model_entry, (await self._table.targets()).values()))
        return json_response({"object": "list", "data": entries, "has_more": False})

    async def show_model(self, request: Request) -> Response:
        return json_response(self._model_entry(await self._table.choose(request.path_params)))

    async def health(self, request: Request) -> Response:
        """One model's outage mustn't take the others out of a load balancer."""
        for model in self.models.values():
            model.admission.check_open()
        if not any(model.replicas.usable for model in self.models.values()):
            raise HttpError(503, "no replica is ready; try again shortly", "no_replica")
        return json_response({"status": "ok"})

    async def status(self, request: Request) -> Response:
        models = await asyncio.gather(*(model.status() for model in self.models.values()))
        failures = [failure for model in models for failure in model.pop("failures")]
        refused = sum(model.admission.refused for model in self.models.values())
        state = {
            "model": models[0]["name"],
            "kv_store": models[0]["kv_store"],
            "replicas": [replica for model in models for replica in model.pop("replicas")],
            "failures": sorted(failures, key=lambda failure: failure["time"]),
            "models": [model | {"traffic": self.traffic.totals(model["name"])} for model in models],
            "gateway": {"pid": os.getpid(), "refused": refused},
        }
        return json_response(state)

    async def metrics(self, request: Request) -> Response:
        lists_experts = "experts" in request.query_params
        collector = ClusterMetrics(list(self.models.values()), self.traffic, lists_experts)
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def drain(self, request: Request) -> Response:
        if "origin" in request.headers:  # not even from a page that may use the models
            raise HttpError(403, "a replica can't be drained from a browser")
        models = self.models.values()
        ready = {each.id: each for model in models for each in model.replicas.connected.values()}
        if not (replica := ready.get(name := request.path_params["id"])):
            known = ", ".join(ready) or "none"
            raise HttpError(404, f"no replica is called {name[:100]!r}; those ready are: {known}")
        replica.drain()
        return json_response({"id": name, "state": "draining"}, 202)

    async def _respond(
        self,
        model: ServedModel,
        call: ApiCall,
        stream: EventStream | None,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        record: RequestRecord = scope["record"]
        resumable = ResumableRequest(record.id, call.answers, model.router)
        if isinstance(stream, ResumableStream):
            stream.replica = lambda: resumable.last_replica
            if stream.after:
                resumable.continue_from(stream.after.weight_version, stream.after.replica)
        with model.admission.admitting(resumable):
            record.call, record.resumable = call, resumable
            progress = record.timed(resumable.progress(), self.traffic)
            if isinstance(call, ModelResponse) and call.is_stored:
                progress = _then_saving(progress, call)
            if stream:
                return await transport.send_events(scope, send, stream, progress)
            async for _ in progress:
                pass
            response = await asyncio.to_thread(lambda: json_response(call.whole()))
            return await response(scope, receive, send)

    def _model_entry(self, target: Target) -> Json:
        """With the keys of OpenAI's form and of Anthropic's, and vLLM's `parent`."""
        model = target.model
        return {
            "id": target.name,
            "parent": model.name if target.lora else None,
            "object": "model",
            "created": self._started,
            "owned_by": "shoal",
            "max_model_len": model.replicas.limits.max_model_len,
            "tasks": model.replicas.limits.tasks,
            "takes_images": model.replicas.limits.takes_images,
            "type": "model",
            "lifecycle": "active",
            "display_name": target.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
        }


async def _then_saving(
    progress: AsyncIterator[dict[int, Delta]], call: ModelResponse
) -> AsyncIterator[dict[int, Delta]]:
    """Before the client is told that it is complete, since its next request may refer to it."""
    async for deltas in progress:
        yield deltas
    await asyncio.to_thread(call.save)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if not isinstance(error, ShoalError):
        error = HttpError(499, "the client left before it had sent its request")
    return error_response(request, error)
