"""The routes that `enable_admin` opens."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shoal.errors import RequestError
from shoal.frontend.sampling_params import validate
from shoal.models.hub import DIGEST_PREFIX
from shoal.protocols.admin import UnloadLoraBody, read_load_lora, read_update_weights
from shoal.protocols.errors import HttpError
from shoal.protocols.fields import Json
from shoal.router.http.model_table import ModelTable
from shoal.router.http.transport import json_response, route_of
from shoal.router.routing.weight_update import update_weights
from shoal.router.served_model import ServedModel


class AdminRoutes:
    """Changes the weights and the adapters that a server answers with."""

    def __init__(self, table: ModelTable, *, is_enabled: bool) -> None:
        self._table, self._is_enabled = table, is_enabled

    def routes(self) -> list[Route]:
        handlers = {
            "/update_weights": self.update_weights,
            "/v1/load_lora_adapter": self.load_lora,
            "/v1/unload_lora_adapter": self.unload_lora,
        }
        return [Route(path, handler, methods=["POST"]) for path, handler in handlers.items()]

    async def update_weights(self, request: Request) -> Response:
        model, fields = await self._read_for_a_model(request)
        body = read_update_weights(fields)
        seconds = model.config.drain_timeout if body.drain_timeout is None else body.drain_timeout
        version, replicas = await update_weights(model.replicas, body.path, seconds)
        reply = {"model": model.name, "weight_version": version.number, "replicas": replicas}
        return json_response(reply | {"digest": DIGEST_PREFIX + version.digest})

    async def load_lora(self, request: Request) -> Response:
        model, fields = await self._read_for_a_model(request)
        body = read_load_lora(fields)
        if not model.replicas.limits.max_loras:
            raise RequestError(None, "this model has no room for adapters; give it --max-loras")
        taken = (await self._table.targets()).get(body.lora_name)
        if taken and not (taken.lora and taken.model is model):
            raise RequestError("lora_name", "is a model's name, or another model's adapter's")
        if taken and not body.load_inplace:
            raise RequestError("lora_name", "is loaded already; set load_inplace to replace it")
        lora = await model.loras.load(body.lora_name, body.lora_path)
        reply = {"model": model.name, "lora_name": lora.name}
        return json_response(reply | {"digest": DIGEST_PREFIX + lora.digest})

    async def unload_lora(self, request: Request) -> Response:
        self._check_access(request)
        name = validate(UnloadLoraBody, (await self._table.read(request))[1]).lora_name
        target = (await self._table.targets()).get(name)
        if not (target and target.lora):
            raise HttpError(404, f"lora_name: no adapter is called {name!r}", "model_not_found")
        await target.model.loras.unload(name)
        return json_response({"model": target.model.name, "lora_name": name})

    def _check_access(self, request: Request) -> None:
        route = route_of(request.scope)
        if not self._is_enabled:
            raise HttpError(404, f"{route} is off; start the server with --enable-admin")
        if "origin" in request.headers:
            raise HttpError(403, f"{route} can't be called from a browser")

    async def _read_for_a_model(self, request: Request) -> tuple[ServedModel, Json]:
        self._check_access(request)
        (model, lora), fields = await self._table.read(request)
        if lora or (len(self._table.models) > 1 and not fields.get("model")):
            names = ", ".join(map(repr, self._table.models))
            raise RequestError("model", f"must say which: {names}")
        model.admission.check_open()
        return model, fields
