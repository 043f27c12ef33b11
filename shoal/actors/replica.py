"""The Serve deployment that holds one copy of the model, and is its rank 0."""

import asyncio
import gc
from functools import partial

import ray
from ray import serve

from shoal.actors.engine_server import EngineServer
from shoal.actors.group import start_crew
from shoal.actors.startup import StartupBoard
from shoal.actors.wire import Card
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.errors import ShoalError


class Replica:
    async def __init__(self, config: EngineConfig) -> None:  # type: ignore[misc]
        board = StartupBoard(serve.get_replica_context().app_name)
        with board.reporting_errors():
            crew = await asyncio.to_thread(start_crew, config, board.leave)
            blueprint = await asyncio.to_thread(crew.draw, config)
            engine = await asyncio.to_thread(Engine, blueprint, partial(board.post, "loaded"), crew)
        gc.freeze()  # a full collection of torch's and Ray's objects would stall every stream
        self._server = EngineServer(engine)
        host = ray.util.get_node_ip_address()
        self._card = Card(
            id=serve.get_replica_context().replica_id.unique_id,
            host=host,
            port=await self._server.start(host),
            secret=self._server.secret,
            limits=engine.limits,
            device=blueprint.platform.name,
            ranks=engine.members[: config.tp],
            experts=engine.members[config.tp :],
        )

    async def card(self) -> Card:
        return self._card

    async def check_health(self) -> None:
        if self._server.has_failed:
            raise ShoalError("the engine failed; the cause is in this replica's log")
