"""Which of the endpoint's models, or which adapter, a request is for."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from starlette.requests import Request

from shoal.engine.messages import LoraRequest
from shoal.errors import RequestError
from shoal.protocols import PROTOCOLS, ApiCall
from shoal.protocols.errors import HttpError
from shoal.protocols.fields import Json, read_fields
from shoal.router.config import HttpConfig
from shoal.router.http import transport
from shoal.router.http.request_tracking import RequestRecord
from shoal.router.served_model import ServedModel

_SMALL_BODY_BYTES = 64 << 10  # parsed in less time than handing it to a thread takes
_MOST_SUGGESTED = 20


class Target(NamedTuple):
    """What a request's `model` names: a model, or one of its adapters."""

    model: ServedModel
    lora: LoraRequest | None = None

    @property
    def name(self) -> str:
        return self.lora.name if self.lora else self.model.name


class ModelTable:
    """Finds a request's target by its name."""

    def __init__(self, config: HttpConfig, models: Sequence[ServedModel]) -> None:
        self._config, self.models = config, {model.name: model for model in models}

    async def targets(self) -> dict[str, Target]:
        """By name, with what other gateways have only just loaded or unloaded."""
        await asyncio.gather(*(model.loras.refresh() for model in self.models.values()))
        models = self.models.values()
        adapted = (Target(each, lora) for each in models for lora in each.loras.adapters.values())
        return {target.name: target for target in (*map(Target, models), *adapted)}

    async def read(self, request: Request) -> tuple[Target, Json]:
        """Its target, and its body."""
        record: RequestRecord = request.scope["record"]
        takes_images = any(each.replicas.limits.takes_images for each in self.models.values())
        most = transport.MAX_BODY_BYTES_WITH_IMAGES if takes_images else transport.MAX_BODY_BYTES
        raw = await transport.read_body(request, most)
        is_small = len(raw) <= _SMALL_BODY_BYTES
        fields = read_fields(raw) if is_small else await asyncio.to_thread(read_fields, raw)
        record.body = fields if self._config.log_prompts else None
        protocol = PROTOCOLS.get(transport.route_of(request.scope), ApiCall)
        target = await self.choose(fields, protocol.task)
        record.model, record.lora = target.model.name, target.name if target.lora else None
        return target, fields

    async def choose(self, fields: Mapping[str, object], task: str = "generate") -> Target:
        """A request that names no model is for the first that can do its task."""
        able = (name for name, each in self.models.items() if task in each.replicas.limits.tasks)
        name = fields.get("model") or next(able, next(iter(self.models)))
        if not isinstance(name, str):
            raise RequestError("model", "must be text")
        if name in self.models:
            return Target(self.models[name])
        for model in self.models.values():
            if lora := model.loras.adapters.get(name):
                return Target(model, lora)
        if name not in (targets := await self.targets()):
            known = ", ".join(map(repr, list(targets)[:_MOST_SUGGESTED]))
            more = ", or another in /v1/models" * (len(targets) > _MOST_SUGGESTED)
            message = f"model: {name[:200]!r} is not served here; use {known}{more}"
            raise HttpError(404, message, "model_not_found")
        return targets[name]
