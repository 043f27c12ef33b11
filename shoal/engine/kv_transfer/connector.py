"""Rank 0's side of sharing pages with other replicas. Every method is for between two steps."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.uniproc import UniProcExecutor
from shoal.engine.messages import Request
from shoal.engine.tcp_connections import Address
from shoal.engine.worker.page_transfer import PIECE_BYTES, SPARE_BYTES, PageStorage, PageTransfer
from shoal.engine.worker.worker import Worker
from shoal.kvstore.kv_cache_manager import KVCacheManager
from shoal.kvstore.page_table import PageTable

_CPU_PIECE_BYTES = 8 << 20  # there, streams wait while a piece is copied


@dataclass(frozen=True)
class PageFetch:
    """The pages that a prefix needs. Those from `first` on are being fetched, by each rank."""

    ticket: int
    keys: list[bytes]
    first: int


class Prefix(NamedTuple):
    """What of a request could come from a cache."""

    hashes: list[bytes]  # of its pages, short of its last token
    cached: int  # how many of those this engine could skip now
    table: PageTable


class KVConnector:
    """Reports the pool's pages, sends those evicted or asked for, and caches fetched ones."""

    def __init__(
        self,
        spec: EngineSpec,
        executor: UniProcExecutor,
        cache: KVCacheManager,
        storage: PageStorage | None,
    ) -> None:
        """Without a `storage`, it only reports what the pool has."""
        self._ranks = spec.page_holders
        page_bytes = spec.config.page_size * spec.token_bytes // len(cache.groups)
        self.cache, self._executor, self._pool = cache, executor, cache.pool
        self.sends_evicted = storage is not None
        piece_bytes = PIECE_BYTES if spec.platform.is_accelerator else _CPU_PIECE_BYTES
        self.piece_pages = max(1, piece_bytes // page_bytes)
        self.fetched = 0  # pages, since the start
        self.tickets = itertools.count()  # which name a transfer to the workers
        self._spare_pages, self._credit = SPARE_BYTES // page_bytes, 0
        self._pool.keep_journal()
        if storage is not None:
            with executor.guard():
                executor.collective_rpc(Worker.init_transfer, storage)

    def tell(self, method: Callable[..., None], *args: object) -> None:
        """Have every rank call a method of its `PageTransfer`."""
        with self._executor.guard():
            self._executor.broadcast(Worker.transfer_pages, method, *args)

    def changes(self) -> tuple[list[bytes], list[bytes]]:
        """The pages stored, and those removed, since this or `inventory` was last called."""
        return self._pool.take_changes()

    def inventory(self) -> list[bytes]:
        self._pool.take_changes()
        return self._pool.hashes()

    def send_evicted(self) -> None:
        """Before anything is written to the pages that the pool has just handed out."""
        if (evicted := self._pool.take_evicted()) and self.sends_evicted:
            evicted.reverse()  # heads before tails, in case there isn't room for all
            keys, pages = [each for each, _ in evicted], [page for _, page in evicted]
            self.tell(PageTransfer.send, keys, pages, "eviction")

    def reserve(self, pages: int) -> bool:
        """Whether the ranks have room to send so many. Asking makes all wait, so that is rare."""
        if self._credit < pages:
            with self._executor.guard():
                behind = self._executor.collective_rpc(
                    Worker.transfer_pages, PageTransfer.is_behind
                )
            if any(behind):
                return False
            self._credit = self._spare_pages
        self._credit -= pages
        return True

    def export(self, keys: list[bytes]) -> int | None:
        """Send as many as are here in a row, up to a piece. None asks for patience."""
        if pages := self._pool.match(keys[: self.piece_pages]):
            if not self.reserve(len(pages)):
                return None
            self.tell(PageTransfer.send, keys[: len(pages)], pages, "export")
        return len(pages)

    def last_keys(self, hashes: list[bytes]) -> list[bytes]:
        """A prefix is of use only up to a page whose key here is cached."""
        return self.cache.snapshot_keys(hashes) if self.cache.has_state else hashes

    def prefix(self, request: Request) -> Prefix:
        """Any thread may call this one and the next two, since a stale answer only wastes time."""
        origin, tokens = request.origin or request.id, request.prompt + request.answered
        table = self.cache.new_table(
            request.salt, origin, request.image_digests, request.lora_digest
        )
        size, most = self.cache.page_size, len(tokens) - 1
        cached = self.cache.longest_prefix(table, tokens, most) // size
        return Prefix(table.hashes[: most // size], cached, table)

    def holds(self, keys: list[bytes]) -> bool:
        return len(self._pool.match(keys)) == len(keys)

    def plan_fetch(self, ticket: int, hashes: list[bytes]) -> PageFetch:
        keys = self.cache.keys_to_reuse(hashes)
        here = {key: None for key in keys if self._pool.match([key])}
        return PageFetch(ticket, [*here, *(key for key in keys if key not in here)], len(here))

    def fetch(self, fetch: PageFetch) -> None:
        self.tell(PageTransfer.fetch, fetch.ticket, fetch.keys[fetch.first :])

    def listen(self, ticket: int, find_host: Callable[[], str]) -> list[Address]:
        """Where each rank awaits its part of some pages. Each calls `find_host` for its own."""
        with self._executor.guard():
            addresses = self._executor.collective_rpc(
                Worker.transfer_pages, PageTransfer.listen, ticket, find_host
            )
        return [address for address in addresses if address]

    def land(self, fetch: PageFetch) -> bool:
        """Cache a piece of what has arrived. Returns whether to call again."""
        with self._executor.guard():
            counts = self._executor.collective_rpc(
                Worker.transfer_pages, PageTransfer.arrived, fetch.ticket
            )[: self._ranks]
        if None in counts:
            return True
        keys = fetch.keys[: fetch.first + min(count or 0 for count in counts)]
        known = self._pool.match(keys)
        new = min(len(keys) - len(known), self.piece_pages)
        # Holding the known ones keeps the new from evicting their own prefix.
        if len(known) < fetch.first or not new or not (pages := self._pool.fork(known, new)):
            return False
        self.send_evicted()
        self.tell(PageTransfer.land, fetch.ticket, len(known) - fetch.first, pages[-new:])
        for index in range(len(known), len(pages)):
            self._pool.publish(pages[index], keys[index])
        self._pool.drop(pages)
        self.fetched += new
        return len(pages) < len(keys)

    def discard(self, ticket: int) -> None:
        self.tell(PageTransfer.discard, ticket)
