"""Sends each prompt to the best replica, waiting for one if there is none."""

import asyncio
from collections.abc import Sequence

from shoal.actors.wire import Fetch, ReplicaInput, with_images
from shoal.engine.messages import Request
from shoal.protocols.errors import HttpError
from shoal.router.config import RoutingConfig
from shoal.router.routing.policy import Policy, Prompt
from shoal.router.routing.prefix_lookup import PrefixLookup
from shoal.router.routing.replica_client import ReplicaClient
from shoal.router.routing.replica_set import ReplicaSet


class OutdatedWeightsError(HttpError):
    """No replica has the version of the weights that a request is bound to, and none will."""

    def __init__(self, version: int) -> None:
        message = f"this answer began on version {version} of the weights, which has been replaced"
        super().__init__(503, f"{message}; send the request again", "weights_changed")
        self.version = version


class RequestRouter:
    """Chooses a request's replica, and the pages that it should fetch first."""

    def __init__(self, config: RoutingConfig, replicas: ReplicaSet, lookup: PrefixLookup) -> None:
        self.config, self._replicas, self._lookup = config, replicas, lookup
        self._policy = Policy(config.policy)
        replicas.on_departure = self._forget

    @property
    def weight_version(self) -> int:
        return self._replicas.weight_version

    async def route(
        self, requests: Sequence[Request], fingerprint: bytes | None, preferred: str = ""
    ) -> tuple[ReplicaClient, ReplicaInput]:
        """For one prompt's requests. `fingerprint` is that of the replica which began them.

        The `preferred` replica may still have their answers' tokens.
        Send the message before awaiting anything, so that the next choice counts them.
        """
        first, newest = requests[0], self._replicas.newest
        hashes, pages = await self._lookup.locate(newest, first)
        ready = await self._able_replicas(first)
        ready = [replica for replica in ready if not replica.is_suspect] or ready
        ready = [replica for replica in ready if replica.id == preferred] or ready
        ready = [replica for replica in ready if replica.info.fingerprint == fingerprint] or ready
        if first.lora:  # a replica that started later may have found other files in its folder
            ready = [each for each in ready if first.lora in each.info.limits.loras] or ready

        length = len(first.prompt) + len(first.answered)
        prompt = Prompt(length, newest.page_size, pages, first.lora_digest, first.priority)
        replica = self._policy.choose(prompt, ready)
        fetch, resident = None, pages.resident.get(replica.id, 0)
        if pages.reach > resident and replica.info.fingerprint == newest.fingerprint:
            holders = [name for name in pages.resident if name in self._replicas.ready]
            peer = max(holders, key=pages.resident.__getitem__, default=None)
            fetch = Fetch(hashes[: pages.reach], resident, None if peer == replica.id else peer)
        work = (round(prompt.work_on(replica)), *(len(each.answered) for each in requests[1:]))
        return replica, ReplicaInput(with_images(requests), work, fetch)

    async def _able_replicas(self, request: Request) -> list[ReplicaClient]:
        seconds = self.config.failover_timeout
        try:
            async with asyncio.timeout(seconds):
                while not (able := self._able_now(request)):
                    await self._replicas.arrival.wait()
                return able
        except TimeoutError:
            message = f"no replica became ready for this request within {seconds:g} s"
            raise HttpError(503, message, "no_replica") from None

    def _able_now(self, request: Request) -> list[ReplicaClient]:
        """Raises if there are none, and waiting wouldn't help."""
        ready, version = list(self._replicas.ready.values()), request.weight_version or 0
        current = [each for each in ready if each.weight_version == version]
        if able := [each for each in current if each.info.limits.allow(request)]:
            return able
        if version != self.weight_version:
            raise OutdatedWeightsError(version)
        if ready and not self._replicas.usable:
            message = f"replica {ready[0].id} takes no requests, since {ready[0].weights_error}"
            raise HttpError(503, message, "no_replica")
        return []

    def _forget(self, replica: ReplicaClient) -> None:
        self._policy.forget(replica.id)
        self._replicas.spawn(self._lookup.forget(replica.info))
