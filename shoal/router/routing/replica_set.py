"""The replicas that a gateway can use, as they come and go."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from shoal.actors.failures import Failure
from shoal.actors.registry import Registry
from shoal.actors.wire import HEARTBEAT_SECONDS, LOOK_SECONDS, ReplicaInfo, WeightVersion
from shoal.engine.messages import Limits
from shoal.errors import first_line
from shoal.protocols.errors import HttpError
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
        self.ready: dict[str, ReplicaClient] = {}  # those that decode
        self.prefill: dict[str, ReplicaClient] = {}  # those that only prefill
        self.departed: dict[str, ReplicaClient] = {}  # lately
        self.on_departure: Callable[[ReplicaClient], None] = lambda _: None
        self._config, self.registry = config, registry
        self._connecting: set[str] = set()
        self.arrival = asyncio.Event()  # set for a moment as the replicas or their weights change
        self._recorded_version = 0  # of the weights, as the registry last had it
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def connected(self) -> dict[str, ReplicaClient]:
        """Of both roles."""
        return self.ready | self.prefill

    @property
    def weight_version(self) -> int:
        """The newest, which new requests take. A replica may tell of it before the registry."""
        return max([self._recorded_version, *(r.weight_version for r in self.connected.values())])

    @property
    def usable(self) -> list[ReplicaClient]:
        """Those that are ready, less any that can't load the newest weights."""
        return [replica for replica in self.ready.values() if not replica.weights_error]

    async def start(self) -> None:
        """Start looking for replicas. Returns when all are here, or one has been for a while.

        In an outage it goes by the last that there was, so that other models can be served.
        """
        self.spawn(self._discover())
        self.spawn(self._check_heartbeats())
        while not self.ready:
            await self._wait_for(1)
            if not self.ready and (departed := await ask_ray(self.registry.latest)):
                return self._update_limits(departed)
        return await self._wait_for(self._config.min_replicas, self._config.min_prefill_replicas)

    async def failures(self) -> list[Failure]:
        return await ask_ray(self.registry.failures) or []

    async def record_weights(self, path: str, digest: str, drain_seconds: float) -> WeightVersion:
        """Commit an update that the replicas have staged, under the next number that is free."""
        await self._read_weight_version()
        for number in count(self.weight_version + 1):
            version = WeightVersion(number, path, digest, drain_seconds)
            is_recorded = await ask_ray(
                self.registry.record_weights, self._config.revision, version
            )
            if is_recorded is None:
                message = "Ray's head didn't confirm the update; /status shows if it took effect"
                raise HttpError(503, message, "update_unconfirmed")
            if is_recorded:
                break
        self._hear_of(version.number)
        return version

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _wait_for(self, replicas: int, prefill_replicas: int = 0) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                while len(self.ready) < replicas or len(self.prefill) < prefill_replicas:
                    await self.arrival.wait()

    async def _discover(self) -> None:
        foreign: set[str] = set()  # in an update, those that hold other weights
        while True:
            if self._config.enable_admin:
                await self._read_weight_version()
            known = foreign | self._connecting | self.connected.keys()
            for info in await ask_ray(self.registry.discover, known) or []:
                if info.revision != self._config.revision:
                    foreign.add(info.id)
                    continue
                self._connecting.add(info.id)
                self.spawn(self._connect(info))
            await asyncio.sleep(HEARTBEAT_SECONDS if self.ready else _EAGER_SECONDS)

    async def _check_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            for replica in self.connected.values():
                replica.end_if_silent(self._config.heartbeat_timeout)

    async def _connect(self, info: ReplicaInfo) -> None:
        try:
            replica = await ReplicaClient.connect(info, self._remove)
        except OSError as error:
            logger.info("Can't reach replica %s: %s", info.id, first_line(error))
            await ask_ray(self.registry.deregister, info.id)
        else:
            self._pool_of(replica)[replica.id], replica.on_weights = replica, self._offer
            self.departed.pop(replica.id, None)  # it may have been given up wrongly
            self._update_limits()
            self._offer(replica)
        finally:
            self._connecting.remove(info.id)

    def _pool_of(self, replica: ReplicaClient) -> dict[str, ReplicaClient]:
        return self.prefill if replica.info.role == "prefill" else self.ready

    def _offer(self, replica: ReplicaClient) -> None:
        """A replica is new, or has new weights. Requests that wait for those may go to it."""
        for other in self._pool_of(replica).values():
            if other is not replica and other.weight_version == replica.weight_version:
                other.reroute_waiting()
        self._wake_waiters()

    async def _read_weight_version(self) -> None:
        newest = await ask_ray(self.registry.newest_weights, self._config.revision)
        if newest and newest.number > self._recorded_version:
            self._hear_of(newest.number)

    def _hear_of(self, version: int) -> None:
        self._recorded_version = max(self._recorded_version, version)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self.arrival.set()
        self.arrival.clear()

    def _remove(self, replica: ReplicaClient, failure: Failure | None) -> None:
        name = replica.id
        self.departed[name] = self._pool_of(replica).pop(name)
        asyncio.get_running_loop().call_later(_DEPARTED_SECONDS, self.departed.pop, name, None)
        self._update_limits()
        self._wake_waiters()
        self.on_departure(replica)
        if failure:
            logger.error("Lost replica %s: %s. Its log is %s", name, failure.cause, failure.log)
            self.spawn(ask_ray(self.registry.record, failure))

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
