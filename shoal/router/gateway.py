"""The Serve deployment that faces clients."""

import asyncio
import contextlib
import gc
from collections.abc import Iterator
from functools import partial

import uvicorn
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from shoal.actors.replica import Replica
from shoal.actors.startup import StartupBoard
from shoal.actors.wire import Card
from shoal.config import ServeConfig
from shoal.engine.frontend import Frontend
from shoal.engine.tokenizer import Tokenizer
from shoal.host import listen_on
from shoal.models.hub import find_model
from shoal.router.api import Api
from shoal.router.fleet import Fleet

_CARD_SECONDS = 5
_KEEP_ALIVE_SECONDS = 90  # longer than clients keep an idle connection, so they close it first


@serve.ingress()
class Gateway:
    """Answers through Serve's proxy or, with `listen`, on a socket of its own."""

    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, replicas: DeploymentHandle[Replica], *, listen: bool
    ) -> None:
        fleet = Fleet(config.replicas, partial(_find_cards, replicas))
        self._tasks = [asyncio.create_task(fleet.maintain())]
        with StartupBoard(serve.get_replica_context().app_name).reporting_errors():
            folder = await asyncio.to_thread(find_model, config.model, weights=False)
            tokenizer = await asyncio.to_thread(Tokenizer.load, folder, config.trust_remote_code)
            frontend = Frontend(folder, tokenizer, await fleet.limits())
            self._app = Api(config, frontend, fleet).asgi_app()
            if listen:
                serving = _HttpServer(self._app).serve([listen_on(config.host, config.port)])
                self._tasks.append(asyncio.create_task(serving))
        gc.freeze()  # a full collection of the libraries' objects would stall every stream

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app


class _HttpServer(uvicorn.Server):
    def __init__(self, app: Starlette) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process's signals belong to Ray


async def _find_cards(replicas: DeploymentHandle[Replica]) -> list[Card]:
    try:
        async with asyncio.timeout(_CARD_SECONDS):
            replies = await replicas.broadcast("card").results_async(return_exceptions=True)
    except (TimeoutError, RayServeException):
        return []
    return [reply for reply in replies if isinstance(reply, Card)]
