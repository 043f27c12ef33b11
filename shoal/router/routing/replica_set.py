"""The replicas that a gateway can use, as they come and go."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from shoal.actors.failures import Failure
from shoal.actors.registry import Registry
from shoal.actors.wire import HEARTBEAT_SECONDS, ReplicaInfo
from shoal.engine.messages import Limits
from shoal.errors import first_line
from shoal.router.config import RoutingConfig
from shoal.router.routing.replica_client import ReplicaClient

logger = logging.getLogger(__name__)

T = TypeVar("T")

_EAGER_SECONDS = 0.1  # between two looks for replicas, while there is none
_STRAGGLER_SECONDS = 30
_REGISTRY_SECONDS = 5
_DEPARTED_SECONDS = 300  # for several scrapes to see a replica's last counts
_threads = ThreadPoolExecutor(2, "registry")  # if they block, no request waits for one


class ReplicaSet:
    """Discovers one model's replicas, connects to them, and drops those that fall silent."""

    limits: Limits  # what every replica accepts; it outlasts the last of them
    newest: ReplicaInfo

    def __init__(self, config: RoutingConfig, registry: Registry) -> None:
        self.ready: dict[str, ReplicaClient] = {}
        self.departed: dict[str, ReplicaClient] = {}  # lately
        self.on_departure: Callable[[ReplicaClient], None] = lambda _: None
        self._config, self._registry = config, registry
        self._connecting: set[str] = set()
        self.arrival = asyncio.Event()  # set for a moment as each replica becomes ready
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        """Start looking for replicas. Returns when all are here, or one has been for a while.

        In an outage it goes by the last that there was, so that other models can be served.
        """
        self.spawn(self._discover())
        self.spawn(self._check_heartbeats())
        while not self.ready:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.arrival.wait(), _STRAGGLER_SECONDS)
            if not self.ready and (departed := await ask_ray(self._registry.latest)):
                return self._update_limits(departed)
        with suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                while len(self.ready) < self._config.min_replicas:
                    await self.arrival.wait()
        return None

    async def failures(self) -> list[Failure]:
        return await ask_ray(self._registry.failures) or []

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _discover(self) -> None:
        foreign: set[str] = set()  # in an update, those that hold other weights
        while True:
            known = foreign | self._connecting | self.ready.keys()
            for info in await ask_ray(self._registry.discover, known) or []:
                if info.revision != self._config.revision:
                    foreign.add(info.id)
                    continue
                self._connecting.add(info.id)
                self.spawn(self._connect(info))
            await asyncio.sleep(HEARTBEAT_SECONDS if self.ready else _EAGER_SECONDS)

    async def _check_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for replica in list(self.ready.values()):
                replica.end_if_silent(self._config.stall_timeout)

    async def _connect(self, info: ReplicaInfo) -> None:
        try:
            replica = await ReplicaClient.connect(info, self._remove)
        except OSError as error:
            logger.info("Can't reach replica %s: %s", info.id, first_line(error))
            await ask_ray(self._registry.deregister, info.id)
        else:
            for older in self.ready.values():
                older.reroute_waiting()
            self.ready[replica.id] = replica
            self.departed.pop(replica.id, None)  # it may have been given up wrongly
            self._update_limits()
            self.arrival.set()
            self.arrival.clear()
        finally:
            self._connecting.remove(info.id)

    def _remove(self, replica: ReplicaClient, failure: Failure | None) -> None:
        name = replica.id
        self.departed[name] = self.ready.pop(name)
        asyncio.get_running_loop().call_later(_DEPARTED_SECONDS, self.departed.pop, name, None)
        self._update_limits()
        self.on_departure(replica)
        if failure:
            logger.error("Lost replica %s: %s. Its log is %s", name, failure.cause, failure.log)
            self.spawn(ask_ray(self._registry.record, failure))

    def _update_limits(self, departed: Sequence[ReplicaInfo] = ()) -> None:
        if infos := [replica.info for replica in self.ready.values()] or departed:
            self.limits = min((info.limits for info in infos), key=lambda each: each.max_model_len)
            self.newest = max(infos, key=lambda info: info.started)


async def ask_ray(call: Callable[..., T], *arguments: object) -> T | None:
    """Ray's head may be away. The replicas that we have go on serving."""
    try:
        async with asyncio.timeout(_REGISTRY_SECONDS):
            return await asyncio.wrap_future(_threads.submit(call, *arguments))
    except Exception as error:
        logger.warning("Can't reach Ray's key-value store: %s", first_line(error))
        return None
