"""The gateway's questions to the KV block store. If that is away, nothing is known to be cached."""

import asyncio
import time
from typing import Any

from shoal.actors.kv_store import StoreStatus
from shoal.actors.store_handle import StoreError, StoreHandle
from shoal.actors.wire import ReplicaInfo
from shoal.engine.messages import Request
from shoal.kvstore.index import PrefixLocations
from shoal.kvstore.prefix_hashing import extend_hashes, root_hash

_LEAST_TOKENS = 64  # a shorter prompt is computed in less time than asking takes
_LONG_TOKENS = 4096  # a longer one is hashed off the event loop
_ANSWER_SECONDS = 0.8
_REST_SECONDS = 2  # after a failure, so that a hung store doesn't delay every request


class PrefixLookup:
    """Finds which replicas have a prompt's prefix cached."""

    def __init__(self) -> None:
        self._store = StoreHandle("")
        self._rests_until = 0.0

    async def locate(
        self, info: ReplicaInfo, request: Request
    ) -> tuple[list[bytes], PrefixLocations]:
        """The hashes of the pages that a replica like this could reuse, and where those are."""
        hashes: list[bytes] = []
        tokens = (request.prompt + request.answered)[:-1]  # the last is always computed
        can_reuse = info.shares_pages and request.prompt_logprobs is None
        if not info.store or not can_reuse or len(tokens) < max(_LEAST_TOKENS, info.page_size):
            return hashes, PrefixLocations()
        version = request.weight_version or 0
        root = root_hash(info.fingerprint, request.salt, version, request.lora_digest)
        arguments = (hashes, tokens, info.page_size, root, request.image_digests)
        if len(tokens) > _LONG_TOKENS:
            await asyncio.to_thread(extend_hashes, *arguments)
        else:
            extend_hashes(*arguments)
        return hashes, await self._ask(info, "locate", hashes) or PrefixLocations()

    async def status(self, info: ReplicaInfo) -> StoreStatus:
        return await self._ask(info, "status") or StoreStatus()

    async def forget(self, info: ReplicaInfo) -> None:
        await self._ask(info, "forget", info.id)

    async def _ask(self, info: ReplicaInfo, method: str, *arguments: object) -> Any:
        if not info.store or time.monotonic() < self._rests_until:
            return None
        if self._store.name != info.store:  # an update brings its own
            self._store = StoreHandle(info.store)
        try:
            return await self._store.call(method, *arguments, seconds=_ANSWER_SECONDS)
        except StoreError:
            self._rests_until = time.monotonic() + _REST_SECONDS
            return None
