"""The Serve deployment that faces clients."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace

import uvicorn
from ray import serve
from starlette.applications import Starlette

from shoal.actors.malloc_trim import keep_heap_trimmed
from shoal.actors.registry import SharedMetrics
from shoal.actors.startup import StartupStatus
from shoal.actors.startup_gc import finish_startup
from shoal.config import key_from_environment
from shoal.frontend.chat.chat import UNKNOWN_CALL_FORMAT
from shoal.host import listen_on
from shoal.router.config import HttpConfig, ServedModelConfig
from shoal.router.http.routes import Api
from shoal.router.served_model import ServedModel

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 90  # longer than clients keep an idle connection, so they close it first
_REUSED_BYTES = 2 << 20  # more than a usual request needs


@serve.ingress()
class Gateway:
    """Answers through Serve's proxy or, with `listen`, on a socket of its own."""

    async def __init__(  # type: ignore[misc]
        self, config: HttpConfig, models: list[ServedModelConfig], *replicas: object, listen: bool
    ) -> None:
        """`replicas` only binds them into the application. The registry says where they are."""
        if not listen:
            config = _with_this_nodes_key(config)
        application = serve.get_replica_context().app_name
        startup = StartupStatus(application)
        with startup.reporting_errors():
            served = [await ServedModel.load(each, application) for each in models]
            self._api = Api(config, served, application)
            self._app = self._api.asgi_app()
            tasks = [keep_heap_trimmed(_REUSED_BYTES), self._api.responses.keep_swept()]
            if listen:
                listener = listen_on(config.host, config.port, is_shared=config.gateways > 1)
                tasks.append(HttpServer(self._app).serve([listener]))
        if unparsed := [model.name for model in served if not model.chat.call_format]:
            startup.warn(f"For {', '.join(unparsed)}, {UNKNOWN_CALL_FORMAT}")
        if config.enable_admin and not config.api_key:
            logger.warning("There is no API key: any client may replace the weights")
        if config.gateways > 1:
            tasks.append(self._api.traffic.share(SharedMetrics(application), config.gateways))
        self._tasks = list(map(asyncio.create_task, tasks))
        finish_startup()

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def close(self, seconds: float) -> None:
        await self._api.close(seconds)


def _with_this_nodes_key(config: HttpConfig) -> HttpConfig:
    """Serve runs the builder on any node, and that one may not have been given the key."""
    if not (key := config.api_key or key_from_environment()):
        logger.warning("There is no API key: anyone who can reach Serve's proxy may use the model")
    return replace(config, api_key=key)


class HttpServer(uvicorn.Server):
    """Serves the API on a gateway's own socket, in place of Serve's proxy."""

    def __init__(self, app: Starlette) -> None:
        config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False)
        config.timeout_keep_alive = _KEEP_ALIVE_SECONDS
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process's signals belong to Ray
