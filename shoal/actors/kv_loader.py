"""Brings a new request's pages into a replica's cache, from wherever is quicker than computing."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoal.actors.remote_prefill import PrefillContext, RemotePrefill
from shoal.actors.wire import Fetch, PrefillOffer
from shoal.engine.messages import Request, Timing, Update


@dataclass(frozen=True)
class Loading:
    """What was done for a prompt before the engine got it."""

    timing: Timing
    most_cached: int | None = None  # of its tokens. Later ones were prefilled for it, elsewhere

    def apply(self, update: Update) -> None:
        if self.most_cached is not None:
            update.cached_tokens = min(update.cached_tokens, self.most_cached)
        if own := update.timing:
            update.timing = replace(self.timing, queue=own.queue, prefill=own.prefill)


class KVLoader:
    """Fetches a prefix and resumed answers' backups, and has a prefill replica do the rest."""

    def __init__(self, context: PrefillContext) -> None:
        self._context, self._pages = context, context.pages
        self.remote_prefills = self.fallbacks = 0  # since the start

    async def load(
        self, requests: Sequence[Request], fetch: Fetch | None, offer: PrefillOffer | None
    ) -> Loading:
        """For the requests of one prompt."""
        began, first = time.monotonic(), requests[0]
        fetched = [await self._fetch(fetch)] if fetch else []
        if resumed := [each for each in requests if each.answered]:
            fetched.append(await self._fetch_backup(resumed[0]))  # with the prompt that all share
            fetched += await asyncio.gather(*map(self._fetch_backup, resumed[1:]))
        timing = Timing(transfer=time.monotonic() - began if any(fetched) else 0)
        return await self._prefill(first, offer, timing) if offer else Loading(timing)

    async def _fetch(self, fetch: Fetch) -> bool:
        if fetching := self._pages.fetch(fetch):
            await asyncio.wait([fetching])  # which others may share, so it is never cancelled
        return bool(fetching)

    async def _fetch_backup(self, request: Request) -> bool:
        """The gateway looks up only a prompt's first answer, and only pages that go unbroken."""
        if not self._pages.can_fetch:
            return False
        prefix = await asyncio.to_thread(self._pages.connector.prefix, request)
        return await self._fetch(Fetch(prefix.hashes, prefix.cached, None))

    async def _prefill(self, request: Request, offer: PrefillOffer, timing: Timing) -> Loading:
        began, connector = time.monotonic(), self._pages.connector
        prefix = await asyncio.to_thread(connector.prefix, request)
        cached = prefix.cached * connector.cache.page_size
        uncached = len(request.prompt) + len(request.answered) - cached
        if uncached < offer.least_tokens or prefix.cached == len(prefix.hashes):
            return Loading(timing)
        remote = RemotePrefill(self._context, offer, request, prefix)
        is_whole, now = await remote.run(), time.monotonic()
        self.remote_prefills += is_whole
        self.fallbacks += not is_whole
        computed = remote.computed_at or now
        timing = Timing(computed - began, timing.transfer + now - computed)
        timing = replace(timing, prefill_replica=offer.replica)
        return Loading(timing, max(cached, remote.cached_tokens))
