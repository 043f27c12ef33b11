"""The KV block store: an index of every replica's pages, and the cold tier.

It holds references to page bytes, never the bytes. Nothing waits on it for long, and all that it
knows can be lost: replicas then register again.
"""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any

from shoal.kvstore.cold_tier import ColdTier, PageBundle
from shoal.kvstore.index import PageIndex, PrefixLocations

_POLL_SECONDS = 5
_ABSENCE_SECONDS = 15  # after which a replica is taken for dead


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


class KVStore:
    """The actor that knows where each page is. Its methods' names are under `registry.VERSION`."""

    def __init__(self, cold_bytes: int) -> None:
        self._index, self._tier = PageIndex(), ColdTier[Any](cold_bytes)
        self._replicas: dict[str, _Replica] = {}
        self._awaited: dict[int, list[bytes]] = {}  # what each open export may still bring
        self._last_export = 0
        self._changed = asyncio.Event()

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
        self._tier.forget(replica)  # Ray frees an object with the process that made it

    async def drop_cold(self, replica: str) -> None:
        """The pages that it sent, whose weights it has replaced."""
        self._tier.forget(replica)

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
        if bundle.replica in self._replicas:
            self._tier.add(bundle)
            self._notify()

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
                    while not all(each in self._tier for each in self._awaited[export_id]):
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

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _forget_absent(self) -> None:
        since = time.monotonic() - _ABSENCE_SECONDS
        for replica in [name for name, known in self._replicas.items() if known.seen < since]:
            await self.forget(replica)
