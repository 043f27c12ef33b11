"""A replica's use of the KV block store: publishing pages, sending them, fetching them.

It all runs on the event loop. The engine does only short calls, between its steps.
"""

import asyncio
import itertools
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from shoal.actors.engine_thread import EngineThread
from shoal.actors.store_handle import ObjectStorage, StoreError, StoreHandle
from shoal.actors.wire import Fetch
from shoal.engine.engine import Engine
from shoal.engine.kv_transfer.connector import PageFetch

_BATCH_SECONDS, _UNHURRIED_SECONDS = 0.25, 2  # between two publications
_RETRY_SECONDS = 1
_POLL_SECONDS = 0.005
_MOST_FETCHES = 4
# What a fetch is taken to cost, beside waiting for steps: Ray calls, and five copies of each byte.
_FETCH_SECONDS, _BYTES_PER_SECOND = 0.03, 3e8
_LEAST_WAIT, _MOST_WAIT = 2, 20  # in seconds


@dataclass(frozen=True)
class KVStoreConfig:
    """How a replica uses the KV block store."""

    memory_bytes: int  # of the cold tier. With 0, no pages travel
    always_fetches: bool  # even if computing the pages would be quicker


class KVStoreClient:
    """Shares a replica's pages with the others, through the store."""

    def __init__(
        self, config: KVStoreConfig, replica: str, store: str, engine: Engine, thread: EngineThread
    ) -> None:
        """Make it before the thread starts."""
        self._config, self._replica, self._store = config, replica, StoreHandle(store)
        self._timer, self._thread, self._page_bytes = engine.timer, thread, engine.pool.page_bytes
        self._page_size = engine.spec.config.page_size
        storage = ObjectStorage(StoreHandle(store), replica, engine.spec.config.tp)
        self._connector = engine.start_connector(storage if config.memory_bytes else None)
        self._has_changed, self._published = asyncio.Event(), 0.0
        self._fetches: dict[bytes, asyncio.Task[None]] = {}  # by the last page's hash
        self._fetch_ids, self._fetch_slots = itertools.count(), asyncio.Semaphore(_MOST_FETCHES)

    @property
    def fetch_share(self) -> float:
        """What fetching a token costs, over computing it. At 1, none is fetched."""
        seconds = self._page_bytes / self._page_size / _BYTES_PER_SECOND
        return min(1, seconds / self._timer.token_seconds) if self._config.memory_bytes else 1

    def notify(self, is_urgent: bool) -> None:
        """The pool may have changed. No request can yet want the pages of an unfinished answer."""
        if is_urgent or time.monotonic() >= self._published + _UNHURRIED_SECONDS:
            self._has_changed.set()

    async def run(self) -> None:
        while True:
            with suppress(StoreError):
                pages = await self._thread.do(self._connector.inventory)
                await self._store.call("enrol", self._replica, pages)
                tasks = list(map(asyncio.create_task, (self._publish(), self._serve_exports())))
                try:
                    await asyncio.gather(*tasks)
                finally:
                    for task in tasks:
                        task.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    async def drop_cold(self) -> None:
        """After a weight update. No request could find those pages, so this only frees memory."""
        with suppress(StoreError):
            await self._store.call("drop_cold", self._replica)

    def fetch(self, wanted: Fetch) -> asyncio.Task[None] | None:
        """Start bringing those pages into the pool, unless computing them is cheaper."""
        # Half the tier at most, or its last pages would push out its first.
        room = max(self._config.memory_bytes // 2 - self._connector.state_bytes, 0)
        hashes = wanted.hashes[: wanted.first + room // self._page_bytes]
        if (pages := len(hashes) - wanted.first) <= 0:
            return None
        computing = pages * self._page_size * self._timer.token_seconds
        waiting = 2 * self._timer.step_seconds if self._thread.progress else 0
        fetching = _FETCH_SECONDS + waiting + computing * self.fetch_share
        fetching += self._connector.state_bytes / _BYTES_PER_SECOND
        if self._config.always_fetches:
            wait: float = _MOST_WAIT
        elif fetching < computing:
            wait = min(max(computing, _LEAST_WAIT), _MOST_WAIT)
        else:
            return None
        if hashes[-1] not in self._fetches:
            task = asyncio.create_task(self._fetch(hashes, wanted.peer, wait))
            task.add_done_callback(lambda _: self._fetches.pop(hashes[-1]))
            self._fetches[hashes[-1]] = task
        return self._fetches[hashes[-1]]

    async def _fetch(self, hashes: list[bytes], peer: str | None, wait: float) -> None:
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(wait), self._fetch_slots:
                if self._connector.state_bytes:
                    keys = self._connector.snapshot_keys(hashes)
                    if not (hashes := hashes[: await self._store.call("last_held", keys, peer)]):
                        return
                fetch = self._connector.plan_fetch(next(self._fetch_ids), hashes)
                arguments = (fetch.keys[fetch.first :], peer, wait)
                if count := await self._store.call("gather", *arguments, seconds=2 * wait):
                    await self._land(replace(fetch, keys=fetch.keys[: fetch.first + count]))

    async def _land(self, fetch: PageFetch) -> None:
        self._thread.post(partial(self._connector.fetch, fetch))
        try:
            while await self._thread.do(partial(self._connector.land, fetch)):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._thread.post(partial(self._connector.discard, fetch))

    async def _publish(self) -> None:
        while True:
            await self._has_changed.wait()
            self._has_changed.clear()
            self._published = time.monotonic()
            stored, removed = await self._thread.do(self._connector.changes)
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
            count = await self._thread.do(partial(self._connector.export, hashes[sent:]))
            if count == 0:
                break
            sent += count or 0
            await asyncio.sleep(_POLL_SECONDS)  # a step may run between two pieces
        return sent
