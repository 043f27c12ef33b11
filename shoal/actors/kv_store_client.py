"""A replica's use of the KV block store: publishing pages, sending them, fetching them.

It all runs on the event loop. The engine does only short calls, between its steps.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from shoal.actors.engine_thread import EngineThread
from shoal.actors.fetch_costs import FetchCosts
from shoal.actors.page_backup import PageBackup
from shoal.actors.store_handle import ObjectStorage, StoreError, StoreHandle
from shoal.actors.wire import Fetch
from shoal.engine.engine import Engine
from shoal.engine.kv_transfer.backup import SequenceBackup
from shoal.engine.kv_transfer.connector import PageFetch
from shoal.engine.worker.page_transfer import PageTransfer

POLL_SECONDS = 0.005
_BATCH_SECONDS, _UNHURRIED_SECONDS = 0.25, 2  # between two publications
_RETRY_SECONDS = 1
_MOST_FETCHES = 4
_LEAST_WAIT, _MOST_WAIT = 2, 20  # in seconds


@dataclass(frozen=True)
class KVStoreConfig:
    """How a replica uses the KV block store."""

    memory_bytes: int  # of the cold tier. With 0, no pages go through it
    always_fetches: bool  # even if computing the pages would be quicker
    backs_up: bool = False  # whether running sequences' pages are copied there


class KVStoreClient:
    """Shares a replica's pages with the others, through the store."""

    def __init__(
        self,
        config: KVStoreConfig,
        replica: str,
        store: str | None,
        engine: Engine,
        thread: EngineThread,
    ) -> None:
        """Make it before the thread starts. With no `store`, it sends no evicted page to any."""
        self._config, self._replica, self._engine, self._thread = config, replica, engine, thread
        self.store, self._store = store, StoreHandle(store or "")
        self._costs = FetchCosts(engine, config.always_fetches)
        self.connector = engine.start_connector(self._storage())
        self.connector.sends_evicted = self.can_fetch
        self._has_changed, self._published = asyncio.Event(), 0.0
        self._has_new_store = asyncio.Event()
        self._fetches: dict[bytes, asyncio.Task[None]] = {}  # by the last page's hash
        self._fetch_slots = asyncio.Semaphore(_MOST_FETCHES)

    @property
    def can_fetch(self) -> bool:
        return bool(self.store and self._config.memory_bytes)

    @property
    def fetch_share(self) -> float:
        """What fetching a token costs, over computing it. At 1, none is fetched."""
        return self._costs.share if self.can_fetch else 1

    def use_store(self, store: str) -> None:
        """A prefill replica has no store of its own. It uses that of the replicas which call it."""
        if store != self.store:
            self.store, self._store = store, StoreHandle(store)
            self._thread.post(partial(self.connector.tell, PageTransfer.use, self._storage()))
            self._has_new_store.set()

    def notify(self, is_urgent: bool) -> None:
        """The pool may have changed. No request can yet want the pages of an unfinished answer."""
        if is_urgent or time.monotonic() >= self._published + _UNHURRIED_SECONDS:
            self._has_changed.set()

    async def run(self) -> None:
        while True:
            self._has_new_store.clear()
            tasks = [asyncio.create_task(self._share())] if self.store else []
            try:
                await self._has_new_store.wait()
            finally:
                for task in tasks:
                    task.cancel()

    async def drop_cold(self, version: int) -> None:
        """After a weight update. No request could find those pages, so this only frees memory."""
        if self.store:
            with suppress(StoreError):
                await self._store.call("drop_cold", self._replica, version)

    def fetch(self, wanted: Fetch) -> asyncio.Task[None] | None:
        """Start bringing those pages into the pool, unless computing them is cheaper."""
        costs = self._costs
        # Half the tier at most, or a peer's last pages would push out its first.
        room = max(self._config.memory_bytes // 2 - costs.snapshot_bytes, 0) // costs.page_bytes
        hashes = wanted.hashes[: wanted.first + room] if wanted.peer else wanted.hashes
        if not self.can_fetch or (pages := len(hashes) - wanted.first) <= 0:
            return None
        computing = costs.computing(pages)
        if costs.always_fetches:
            wait: float = _MOST_WAIT
        elif costs.fetching(pages, is_busy=bool(self._thread.progress)) < computing:
            wait = min(max(computing, _LEAST_WAIT), _MOST_WAIT)
        else:
            return None
        if hashes[-1] not in self._fetches:
            task = asyncio.create_task(self._fetch(hashes, wanted.peer, wait))
            task.add_done_callback(lambda _: self._fetches.pop(hashes[-1]))
            self._fetches[hashes[-1]] = task
        return self._fetches[hashes[-1]]

    async def land(self, fetch: PageFetch) -> None:
        """Wait for those pages, and cache as many as come. Steps run between its pieces."""
        while await self._thread.do(partial(self.connector.land, fetch)):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)

    def _storage(self) -> ObjectStorage:
        ranks = self._engine.spec.page_holders
        return ObjectStorage(StoreHandle(self._store.name), self._replica, ranks)

    async def _share(self) -> None:
        while True:
            with suppress(StoreError):
                pages = await self._thread.do(self.connector.inventory)
                await self._store.call("enrol", self._replica, pages)
                work = [self._publish(), self._serve_exports()]
                if self._config.backs_up and self.can_fetch:
                    work.append(self._back_up())
                tasks = list(map(asyncio.create_task, work))
                try:
                    await asyncio.gather(*tasks)
                finally:
                    for task in tasks:
                        task.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _back_up(self) -> None:
        sequences = SequenceBackup(self.connector, self._engine.sequences)
        backup = PageBackup(sequences, self._costs, self._store, self._thread)
        await backup.run(self._replica, self._config.memory_bytes // 2)

    async def _fetch(self, hashes: list[bytes], peer: str | None, wait: float) -> None:
        connector = self.connector
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(wait), self._fetch_slots:
                if self._costs.snapshot_bytes or not peer:
                    keys = connector.last_keys(hashes)
                    if not (hashes := hashes[: await self._store.call("last_held", keys, peer)]):
                        return
                fetch = connector.plan_fetch(next(connector.tickets), hashes)
                arguments = (fetch.keys[fetch.first :], peer, wait)
                if count := await self._store.call("gather", *arguments, seconds=2 * wait):
                    fetch = replace(fetch, keys=fetch.keys[: fetch.first + count])
                    self._thread.post(partial(connector.fetch, fetch))
                    try:
                        await self.land(fetch)
                    finally:
                        self._thread.post(partial(connector.discard, fetch.ticket))

    async def _publish(self) -> None:
        while True:
            await self._has_changed.wait()
            self._has_changed.clear()
            self._published = time.monotonic()
            stored, removed = await self._thread.do(self.connector.changes)
            if stored or removed:
                await self._store.call("publish", self._replica, stored, removed)
            await asyncio.sleep(_BATCH_SECONDS)

    async def _serve_exports(self) -> None:
        while True:
            if export := await self._store.call("next_wish", self._replica):
                export_id, hashes = export
                if (count := await self._export(hashes)) < len(hashes):
                    await self._store.call("fall_short", export_id, count)

    async def _export(self, hashes: list[bytes]) -> int:
        sent = 0
        while sent < len(hashes):
            count = await self._thread.do(partial(self.connector.export, hashes[sent:]))
            if count == 0:
                break
            sent += count or 0
            await asyncio.sleep(POLL_SECONDS)  # a step may run between two pieces
        return sent
