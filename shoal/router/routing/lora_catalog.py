"""The LoRA adapters that clients can name, which all gateways of a model agree on."""

import asyncio
import uuid

from shoal.actors.registry import LoraChange
from shoal.actors.wire import HEARTBEAT_SECONDS, WeightCommand
from shoal.engine.messages import LoraRequest
from shoal.errors import RequestError
from shoal.protocols.errors import HttpError
from shoal.router.config import RoutingConfig
from shoal.router.routing.replica_set import ReplicaSet, ask_ray
from shoal.router.routing.weight_update import ask_all

MOST_LORAS = 1024  # that the admin routes may load


class LoraCatalog:
    """Lists the adapters of `lora_modules`, as the admin routes have changed them since.

    A request carries its adapter's path and digest. So a replica that lacks the adapter, as a new
    one does, reads it when the request comes.
    """

    def __init__(self, replicas: ReplicaSet, config: RoutingConfig) -> None:
        self._replicas, self._registry, self._config = replicas, replicas.registry, config
        self._changes: list[LoraChange] = []
        self._lock = asyncio.Lock()  # or a slow read could undo a later change
        self._reads = 0

    @property
    def adapters(self) -> dict[str, LoraRequest]:
        """By name."""
        limits = self._replicas.limits
        paths = {lora.name: lora.path for lora in limits.loras}
        changed = {c.name: c.lora for c in self._changes if c.configured_path == paths.get(c.name)}
        named = {lora.name: lora for lora in limits.loras} | changed
        return {name: lora for name, lora in named.items() if lora and limits.max_loras}

    async def follow(self) -> None:
        """Keep up with the changes that other gateways make."""
        while self._config.enable_admin:
            await self.refresh()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def refresh(self) -> None:
        """Callers that wait together share one read, since Ray's head may be slow or away."""
        if not (self._config.enable_admin and self._replicas.limits.max_loras):
            return
        reads = self._reads
        async with self._lock:
            if reads == self._reads:
                self._reads += 1
                changes = await ask_ray(self._registry.lora_changes, self._config.revision)
                self._changes = self._changes if changes is None else changes

    async def load(self, name: str, path: str) -> LoraRequest:
        """Returns once every replica that is ready has read it, and found that it fits."""
        if name not in self.adapters and len(self.adapters) >= MOST_LORAS:
            raise RequestError("lora_name", f"{MOST_LORAS:,} adapters are loaded; unload one")
        if not (ready := list(self._replicas.connected.values())):
            raise HttpError(503, "no replica is ready to check the adapter", "no_replica")
        command = WeightCommand(uuid.uuid4().hex, "load_lora", path, lora_name=name)
        lora = LoraRequest(name, path, await ask_all(ready, command, "lora_path"))
        await self._record(name, lora)
        return lora

    async def unload(self, name: str) -> None:
        """Its open requests run to their ends."""
        await self._record(name, None)

    async def _record(self, name: str, lora: LoraRequest | None) -> None:
        path = next((each.path for each in self._replicas.limits.loras if each.name == name), None)
        change, revision = LoraChange(name, lora, path), self._config.revision
        async with self._lock:
            changes = await ask_ray(self._registry.record_lora_change, revision, change)
            if changes is None:
                message = "Ray's head didn't confirm the change; /v1/models shows if it took effect"
                raise HttpError(503, message, "update_unconfirmed")
            self._changes = changes
