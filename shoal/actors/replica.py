"""The Serve deployment that holds one copy of the model."""

import asyncio
import gc
import os
from functools import partial

import ray
from ray import serve

from shoal.actors.engine_server import EngineServer
from shoal.actors.startup import StartupBoard
from shoal.actors.wire import Card
from shoal.config import EngineConfig
from shoal.engine.blueprint import Blueprint
from shoal.engine.engine import Engine
from shoal.errors import ShoalError
from shoal.kernels.platforms import candidates


class Replica:
    async def __init__(self, config: EngineConfig) -> None:  # type: ignore[misc]
        board = StartupBoard()
        with board.reporting_errors():
            _hide_other_devices(config)
            blueprint = await asyncio.to_thread(Blueprint.draw, config)
            engine = await asyncio.to_thread(Engine, blueprint, partial(board.post, "loaded"))
        gc.freeze()  # a full collection of torch's and Ray's objects would stall every stream
        self._server = EngineServer(engine)
        host = ray.util.get_node_ip_address()
        self._card = Card(
            id=serve.get_replica_context().replica_id.unique_id,
            pid=os.getpid(),
            node=ray.get_runtime_context().get_node_id(),
            host=host,
            port=await self._server.start(host),
            secret=self._server.secret,
            limits=engine.limits,
            device=blueprint.platform.name,
            kernels=blueprint.kernels.name,
            weight_bytes=blueprint.weight_bytes,
            kv_pool_bytes=engine.pool.bytes,
        )

    async def card(self) -> Card:
        return self._card

    async def check_health(self) -> None:
        if self._server.has_failed:
            raise ShoalError("the engine failed; the cause is in this replica's log")


def _hide_other_devices(config: EngineConfig) -> None:
    """Ray does this itself only for the vendors that it knows."""
    assigned = ray.get_runtime_context().get_accelerator_ids()
    for platform in candidates(config.device, config.kernels):
        platform.keep_only(assigned.get(str(platform.ray_resource), []))
