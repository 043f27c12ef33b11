"""The Serve deployment that holds one copy of the model, and is its rank 0."""

import asyncio
import logging
import os
import threading
import time
from functools import partial

import ray
from ray import serve

from shoal.actors.autoscaling_policy import DEMAND
from shoal.actors.engine_server import EngineServer, ReplicaConfig
from shoal.actors.failures import Failure, backoff_seconds
from shoal.actors.malloc_trim import keep_heap_trimmed
from shoal.actors.ray_workers import start_executor
from shoal.actors.registry import VERSION, Registry
from shoal.actors.remote_prefill import check_can_split
from shoal.actors.startup import StartupStatus
from shoal.actors.startup_gc import finish_startup
from shoal.actors.wire import Shutdown
from shoal.engine.engine import Engine
from shoal.errors import GroupError, first_line
from shoal.host import error_log
from shoal.ray_compat import deployment_actor_name

logger = logging.getLogger(__name__)

STORE = f"kv_store_v{VERSION}"  # a replica of another version doesn't find it, and does without
_GRACE_SECONDS = 0.3  # for a shutdown notice to leave the socket
_KILL_SECONDS = 10
_REUSED_BYTES = 16 << 20  # enough for a step's logits on a CPU


class Replica:
    """Loads an engine, serves it, and keeps it in the registry until it shuts down."""

    async def __init__(self, config: ReplicaConfig) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._startup = StartupStatus(context.app_name)
        self._registry = Registry(context.app_name, config.pool)
        self._name, self._role = context.replica_id.unique_id, config.role
        self._server: EngineServer | None = None
        await self._back_off()
        try:
            with self._startup.reporting_errors():
                engine = await asyncio.to_thread(self._load, config)
        except Exception as error:
            await asyncio.to_thread(self._record_failed_start, first_line(error))
            raise
        finish_startup()

        store = deployment_actor_name(context, STORE) if config.role == "decode" else None
        server = EngineServer(config, self._name, engine, store, _node_address)
        self._info = await server.start(self._registry)
        self._server, self._ending = server, asyncio.create_task(self._end_after(server))
        self._trimming = asyncio.create_task(keep_heap_trimmed(_REUSED_BYTES))
        await self.check_health()

    async def check_health(self) -> None:
        """A sick replica ends itself, so Serve need only see that this one still answers.

        A gateway deregisters a replica that it can't reach, and this registers it again.
        """
        if self._server and not self._server.shutdown.done():
            await asyncio.to_thread(self._registry.register, self._info)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {DEMAND: self._server.demand if self._server else 0}

    async def __del__(self) -> None:
        """Serve calls it when it scales down, or updates."""
        if self._server:
            self._ending.cancel()
            self._server.shut_down(Shutdown("Serve is removing it", is_planned=True))
            await asyncio.to_thread(self._registry.deregister, self._info.id)
            await asyncio.sleep(_GRACE_SECONDS)

    async def _back_off(self) -> None:
        failures = await asyncio.to_thread(self._registry.failures)
        own = [failure for failure in failures if failure.role == self._role]
        if seconds := backoff_seconds(own, time.time()):
            logger.warning("Replicas keep failing, so this one waits %.0f s to start", seconds)
            await asyncio.sleep(seconds)

    def _load(self, config: ReplicaConfig) -> Engine:
        executor = start_executor(config.engine, self._on_loss)
        spec, progress = executor.resolve(config.engine), partial(self._startup.publish, "loaded")
        if config.splits_prefill:
            check_can_split(spec)
        transfers_pages = config.kv_store.memory_bytes > 0 or config.splits_prefill
        return Engine(spec, progress, executor, transfers_pages=transfers_pages)

    def _on_loss(self, failure: GroupError) -> None:
        if self._server:
            self._server.post_failure(failure)
        else:
            self._record_failed_start(str(failure))
            self._startup.fail_and_exit(failure)

    def _record_failed_start(self, cause: str) -> None:
        """No gateway knows of this replica yet, so none would."""
        failure = Failure(
            time=time.time(),
            replica=self._name,
            actor="rank 0",
            pid=os.getpid(),
            node=ray.get_runtime_context().get_node_id(),
            log=error_log(),
            cause=f"it failed to start: {cause}",
            requests=[],
            finished=0,
            role=self._role,
        )
        self._registry.record(failure)

    async def _end_after(self, server: EngineServer) -> None:
        """Serve then starts another replica, and that starts another group."""
        shutdown = await asyncio.shield(server.shutdown)
        await asyncio.sleep(_GRACE_SECONDS)
        if shutdown.is_planned:  # Ray reports an exit that it didn't order as a crash
            await asyncio.to_thread(self._ask_to_be_killed)
        os._exit(1)

    def _ask_to_be_killed(self) -> None:
        threading.Timer(_KILL_SECONDS, os._exit, [1]).start()  # Ray's head may be away
        ray.kill(ray.get_runtime_context().current_actor)
        threading.Event().wait()


def _node_address() -> str:
    return str(ray.util.get_node_ip_address())
