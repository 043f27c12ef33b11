"""The KV block store: an index of every replica's pages, and the cold tier.

Page bytes are in Ray's object store. Ray frees an object with the process that made it, so this
actor makes its own copy of any that must outlive their replica, as far as its node has room.
Nothing waits on it for long, and all that it knows can be lost: replicas then register again.
"""

import asyncio
import math
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, count
from typing import Any

import ray

from shoal.kvstore.cold_tier import ColdTier, PageBundle
from shoal.kvstore.index import PageIndex, PrefixLocations

_POLL_SECONDS = 5
_ABSENCE_SECONDS = 15  # after which a replica is taken for dead
_CLAIM_SECONDS = 5  # for which a replica's backups keep their share of the tier
_MOST_COPIES = 2  # at once
_COPY_SECONDS = 5


@dataclass(frozen=True)
class StoreStatus:
    """What `/status` says of the store."""

    pid: int | None = None
    pages: int = 0  # different ones, in the replicas' pools
    cold_pages: int = 0
    cold_bytes: int = 0


@dataclass(eq=False)
class _Replica:
    """A registered replica: when it last polled, and the exports that it is asked for."""

    seen: float
    exports: asyncio.Queue[tuple[int, list[bytes]]] = field(default_factory=asyncio.Queue)
    backup_bytes: int = 0
    claimed: float = 0  # when it last said so


class KVStore:
    """The actor that knows where each page is. Its methods' names are under `registry.VERSION`."""

    def __init__(self, cold_bytes: int) -> None:
        room = _object_store_bytes()
        durable_bytes = cold_bytes if cold_bytes < room else int(room) // 2
        self._index, self._tier = PageIndex(), ColdTier[Any](cold_bytes, durable_bytes)
        self._replicas: dict[str, _Replica] = {}
        self._awaited: dict[int, list[bytes]] = {}  # what each open export may still bring
        self._last_export = 0
        self._changed = asyncio.Event()
        self._copies, self._weight_version = asyncio.Semaphore(_MOST_COPIES), 0

    async def status(self) -> StoreStatus:
        await self._forget_absent()
        return StoreStatus(os.getpid(), len(self._index), len(self._tier), self._tier.bytes)

    async def enrol(self, replica: str, pages: list[bytes]) -> None:
        """Register a replica, with all the pages that it has."""
        self._index.forget(replica)
        self._index.update(replica, pages)
        self._replicas[replica] = _Replica(time.monotonic())

    async def publish(self, replica: str, stored: list[bytes], removed: list[bytes]) -> None:
        if replica in self._replicas:
            self._index.update(replica, stored, removed)

    async def forget(self, replica: str) -> None:
        self._replicas.pop(replica, None)
        self._index.forget(replica)
        self._tier.forget(replica)
        self._notify()

    async def drop_cold(self, replica: str, version: int) -> None:
        """The pages that it sent, whose weights it has replaced with this version.

        The first to have the version drops everyone's, since a dead replica can't drop its own.
        """
        is_first = version > self._weight_version
        self._weight_version = max(version, self._weight_version)
        self._tier.drop(lambda bundle: is_first or bundle.replica == replica)

    async def locate(self, hashes: list[bytes]) -> PrefixLocations:
        resident = self._index.prefixes(hashes)
        longest = max(resident.values(), default=0)
        # A pool evicts a prefix from its tail, so the tier may continue what a replica begins.
        return PrefixLocations(resident, longest + self._tier.run_length(hashes[longest:]))

    async def last_held(self, keys: list[bytes], peer: str | None) -> int:
        """How many keys there are up to the last that `peer` or the cold tier has."""
        is_held = [key in self._tier or self._index.holds(peer or "", key) for key in keys]
        return max(compress(count(1), is_held), default=0)

    async def shelve(self, bundle: PageBundle[Any]) -> None:
        """Put pages in the cold tier."""
        holds_all = self._tier.most_durable_bytes == self._tier.most_bytes
        if bundle.reason == "backup" or (bundle.reason == "eviction" and holds_all):
            async with self._copies:
                contents = await asyncio.to_thread(_own, bundle.contents)
            bundle = replace(bundle, contents=contents, is_durable=True)
        if bundle.is_durable or bundle.replica in self._replicas:
            self._tier.add(bundle)
            self._notify()

    async def protect(
        self, replica: str, keys: list[bytes], size: int
    ) -> tuple[int, list[bytes] | None]:
        """Keep the backups of a replica's running sequences, which take `size` bytes.

        Returns the bytes that it may have, and the keys to send, or None if they don't fit. All
        backups together get half the room for copies, so that they never evict one another.
        """
        own, now = self._replicas[replica], time.monotonic()
        own.backup_bytes, own.claimed = 0, now
        recent = (each for each in self._replicas.values() if each.claimed > now - _CLAIM_SECONDS)
        room = self._tier.most_durable_bytes // 2 - sum(each.backup_bytes for each in recent)
        if size > room:
            return room, None
        own.backup_bytes = size
        self._tier.keep(keys)
        return room, [key for key in keys if not self._tier.is_durable(key)]

    async def find(self, hashes: list[bytes], rank: int) -> list[tuple[Any, list[int]]]:
        return self._tier.find(hashes, rank)

    async def gather(self, hashes: list[bytes], peer: str | None, seconds: float) -> int:
        """Have `peer` send what the tier lacks. Returns how many pages it then has in a row."""
        self._tier.keep(hashes)
        lacking = [each for each in hashes if each not in self._tier]
        if lacking and peer in self._replicas:
            export_id = self._last_export = self._last_export + 1
            self._awaited[export_id] = lacking
            self._replicas[peer].exports.put_nowait((export_id, lacking))
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while peer in self._replicas and self._lacks(self._awaited[export_id]):
                        await self._changed.wait()
            del self._awaited[export_id]
        return self._tier.run_length(hashes)

    async def next_wish(self, replica: str) -> tuple[int, list[bytes]] | None:
        """A replica's long poll for pages to export. A LookupError tells it to register."""
        await self._forget_absent()
        known = self._replicas[replica]
        known.seen = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                while (export := await known.exports.get())[0] not in self._awaited:
                    pass  # its requester has given up
                return export
        return None

    async def fall_short(self, export_id: int, pages: int) -> None:
        """Say that an export brings only the first `pages` of its pages."""
        if export_id in self._awaited:
            self._awaited[export_id] = self._awaited[export_id][:pages]
            self._notify()

    def _lacks(self, hashes: list[bytes]) -> bool:
        return not all(each in self._tier for each in hashes)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _forget_absent(self) -> None:
        since = time.monotonic() - _ABSENCE_SECONDS
        for replica in [name for name, known in self._replicas.items() if known.seen < since]:
            await self.forget(replica)


def _object_store_bytes() -> float:
    """On this node. Past them, Ray would spill to its disk."""
    from shoal.ray_compat import total_resources_per_node  # Serve pickles this module's globals

    if not ray.is_initialized():
        return math.inf
    resources = total_resources_per_node()[ray.get_runtime_context().get_node_id()]
    return resources["object_store_memory"]


def _own(reference: Any) -> Any:
    """A copy that belongs to this process, and lies on its node."""
    return ray.put(ray.get(reference, timeout=_COPY_SECONDS))
