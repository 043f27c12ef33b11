"""Sends each prompt to the best replica, waiting for one if there is none."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from shoal.actors.wire import Fetch, PrefillOffer, ReplicaInput, with_images
from shoal.engine.messages import Request
from shoal.protocols.errors import HttpError
from shoal.router.config import RoutingConfig
from shoal.router.routing.policy import Policy, Prompt
from shoal.router.routing.prefix_lookup import PrefixLookup
from shoal.router.routing.replica_client import ReplicaClient
from shoal.router.routing.replica_set import ReplicaSet

# Beside streams a prompt goes more slowly, and slows them. So a prefill replica is passed over only
# if it has this many times as much to do.
_LOCAL_COST = 4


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
        if replica.info.fingerprint != newest.fingerprint:
            hashes = []
        own_work = round(prompt.work_on(replica))
        offer = self._prefill_offer(first, prompt, hashes, replica)
        if offer and own_work >= offer.least_tokens:
            self._replicas.prefill[offer.replica].expect(first, replica, offer.work)
            own_work = min(own_work, prompt.page_size)
        work = (own_work, *(len(each.answered) for each in requests[1:]))
        fetch = self._fetch(prompt, hashes, replica)
        return replica, ReplicaInput(with_images(requests), work, fetch, prefill=offer)

    def _fetch(self, prompt: Prompt, hashes: list[bytes], replica: ReplicaClient) -> Fetch | None:
        pages = prompt.pages
        if not hashes or pages.reach <= (resident := pages.resident.get(replica.id, 0)):
            return None
        connected = self._replicas.connected
        holders = [n for n in pages.resident if n in connected and not connected[n].is_suspect]
        peer = max(holders, key=pages.resident.__getitem__, default=None)
        return Fetch(hashes[: pages.reach], resident, None if peer == replica.id else peer)

    def _prefill_offer(
        self, request: Request, prompt: Prompt, hashes: list[bytes], decoding: ReplicaClient
    ) -> PrefillOffer | None:
        """The decoding replica decides, since only it knows what it lacks after its fetch."""
        if request.pools or request.prompt_logprobs is not None:
            return None
        able = [each for each in self._replicas.prefill.values() if _can(each, request, decoding)]
        if not able or prompt.tokens < self.config.prefill_threshold:
            return None
        replica = self._policy.choose(prompt, able)
        work, info = round(prompt.work_on(replica)), replica.info
        there, here = (r.backlog - r.less_urgent(request.priority)[1] for r in (replica, decoding))
        least = max(self.config.prefill_threshold, (there + work) // _LOCAL_COST - here)
        fetch = self._fetch(prompt, hashes, replica)
        return PrefillOffer(info.id, info.host, info.port, info.secret, least, work, fetch)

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
        info = replica.info
        if info.role == "prefill" and self._replicas.ready:  # it has used their store
            info = replace(info, store=self._replicas.newest.store)
        self._replicas.spawn(self._lookup.forget(info))


def _can(replica: ReplicaClient, request: Request, decoding: ReplicaClient) -> bool:
    """Whether a prefill replica would give that decoding replica the very pages that it needs."""
    info, own = replica.info, decoding.info
    is_alike = info.fingerprint == own.fingerprint and len(info.ranks) == len(own.ranks)
    is_current = replica.weight_version == decoding.weight_version
    is_able = info.shares_pages and own.shares_pages and info.limits.allow(request)
    return is_alike and is_current and is_able and not replica.is_suspect
