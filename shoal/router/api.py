"""The gateway's routes."""

import asyncio
import hmac
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from shoal.config import ServeConfig
from shoal.engine.frontend import Frontend
from shoal.errors import ShoalError
from shoal.router.admission import Admission
from shoal.router.delivery import Delivery
from shoal.router.dispatcher import Dispatcher
from shoal.router.errors import HttpError
from shoal.router.fleet import Fleet
from shoal.router.link import Link
from shoal.router.locator import Locator
from shoal.router.openai_requests import Job, check_model_name, read_chat, read_completion
from shoal.router.openai_responses import ChatWriter, CompletionWriter, Writer
from shoal.router.transport import (
    WhileConnected,
    error_response,
    json_response,
    read_body,
    send_events,
)


class Api:
    def __init__(self, config: ServeConfig, frontend: Frontend, fleet: Fleet) -> None:
        self._config = config
        self._frontend = frontend
        self._fleet = fleet
        self._locator = Locator()
        self._dispatcher = Dispatcher(config, fleet, self._locator)
        self.admission = Admission(fleet, config.max_queue)
        self._started = int(time.time())

    def asgi_app(self) -> Starlette:
        routes = [
            Route("/v1/completions", self.completions, methods=["POST"]),
            Route("/v1/chat/completions", self.chat_completions, methods=["POST"]),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/health", self.health),
            Route("/status", self.status),
            Route("/replicas/{id}/drain", self.drain, methods=["POST"]),
        ]
        handlers = dict.fromkeys((ShoalError, HTTPException, ClientDisconnect), _refuse)
        return Starlette(routes=routes, exception_handlers=handlers)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, read_completion, CompletionWriter)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, read_chat, ChatWriter)

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return json_response({"object": "list", "data": [self._model_entry()]})

    async def model(self, request: Request) -> Response:
        self._check_key(request)
        check_model_name(request.path_params["name"], self._config.public_name)
        return json_response(self._model_entry())

    async def health(self, request: Request) -> Response:
        self.admission.check_open()
        if not self._fleet.links:
            raise HttpError(503, "no replica is ready; try again shortly", "no_replica")
        return json_response({"status": "ok"})

    async def status(self, request: Request) -> Response:
        self._check_key(request)
        fleet = self._fleet
        store, failures = await asyncio.gather(self._locator.status(fleet.newest), fleet.failures())
        state = {
            "model": self._config.public_name,
            "replicas": [_replica_status(link) for link in fleet.links.values()],
            "kv_store": store,
            "failures": failures,
            "gateway": {"pid": os.getpid(), "refused": self.admission.refused},
        }
        return json_response(state)

    async def drain(self, request: Request) -> Response:
        self._check_key(request)
        if "origin" in request.headers:  # any web page could send this to a server on loopback
            raise HttpError(403, "a replica can't be drained from a browser")
        if not (link := self._fleet.links.get(name := request.path_params["id"])):
            known = ", ".join(self._fleet.links) or "none"
            raise HttpError(404, f"no replica is called {name[:100]!r}; those ready are: {known}")
        link.drain()
        return json_response({"id": name, "state": "draining"}, 202)

    async def _generate(
        self, request: Request, read: Callable[[bytes, Frontend, str], Job], dialect: type[Writer]
    ) -> Response:
        self._check_key(request)
        self.admission.check_room()  # before any work is spent on it
        name, self._frontend.limits = self._config.public_name, self._fleet.limits
        # Parsing and tokenising a large body take long enough to hold up other streams.
        job = await asyncio.to_thread(read, await read_body(request), self._frontend, name)
        writer = dialect(job, self._frontend.tokenizer, name)
        return WhileConnected(partial(self._respond, job, writer))

    async def _respond(
        self, job: Job, writer: Writer, scope: Scope, receive: Receive, send: Send
    ) -> None:
        retries = self._config.max_retries
        delivery = Delivery(writer.request_id, job.answers, self._dispatcher, retries)
        with self.admission.admitting(delivery):
            if job.body.stream:
                return await send_events(send, writer.chunks(delivery.progress()))
            async for _ in delivery.progress():
                pass
            response = await asyncio.to_thread(lambda: json_response(writer.whole()))
            return await response(scope, receive, send)

    def _check_key(self, request: Request) -> None:
        if key := self._config.api_key:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(token.encode("latin-1"), key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise HttpError(401, "the API key is missing or wrong", "invalid_api_key")

    def _model_entry(self) -> dict[str, Any]:
        return {
            "id": self._config.public_name,
            "object": "model",
            "created": self._started,
            "owned_by": "shoal",
            "max_model_len": self._fleet.limits.max_model_len,
        }


def _replica_status(link: Link) -> dict[str, Any]:
    card = link.card
    return {
        "id": card.id,
        "state": "ready",
        **asdict(link.stats),
        "device": card.device,
        "kernels": card.ranks[0].kernels,
        "weight_bytes": sum(member.weight_bytes for member in card.ranks + card.experts),
        "kv_pool_bytes": sum(rank.kv_pool_bytes for rank in card.ranks),
        "ranks": list(map(asdict, card.ranks)),
        "experts": list(map(asdict, card.experts)),
        "expert_load": asdict(link.expert_load) if link.expert_load else None,
    }


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if not isinstance(error, ShoalError):
        error = HttpError(400, "the client left before it had sent its request")
    return error_response(error)
