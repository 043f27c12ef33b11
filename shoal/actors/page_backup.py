"""Keeps a copy of long running sequences' pages in the cold tier. It runs on the event loop."""

import asyncio
import math
import time
from functools import partial

from shoal.actors.engine_thread import EngineThread
from shoal.actors.fetch_costs import FetchCosts
from shoal.actors.store_handle import StoreHandle
from shoal.engine.kv_transfer.backup import BackupPlan, SequenceBackup

ROUND_SECONDS = 0.5
_CHECK_SECONDS = 2  # between two looks at whether the tier still has copies that haven't grown
_TRANSIT_SECONDS = 2  # for which a page that has been sent counts as being in the tier
_LEAST_SAVED_SECONDS = 0.5  # that a copy must take off a failover
_LEAST_GROWTH_SECONDS = 0.1  # of computing, between one copy and the next
_GROWTH_PER_SNAPSHOT = 10  # likewise, in times that a snapshot takes to fetch
_PAUSE_SECONDS = 0.005  # between two pieces, in which a step begins


class PageBackup:
    """Decides when copies are worth making, and has the engine send what the store lacks."""

    def __init__(
        self, backup: SequenceBackup, costs: FetchCosts, store: StoreHandle, thread: EngineThread
    ) -> None:
        self._backup, self._costs, self._store, self._thread = backup, costs, store, thread
        self._in_transit: dict[bytes, float] = {}  # by key, until when

    async def run(self, replica: str, room: int) -> None:
        """`room` is in bytes, until the store says how much it has. Raises `StoreError`."""
        checked, key_bytes = 0.0, self._costs.key_bytes
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            if not self._thread.progress or (least := self._least_pages()) == math.inf:
                continue
            sizes = (least, self._least_growth(), room // key_bytes)
            plan = await self._thread.do(partial(self._backup.plan, *sizes))
            if not plan or not (plan.has_grown or time.monotonic() > checked + _CHECK_SECONDS):
                continue
            checked, keys = time.monotonic(), plan.all_keys
            self._in_transit = {key: due for key, due in self._in_transit.items() if due > checked}
            room, lacking = await self._store.call("protect", replica, keys, len(keys) * key_bytes)
            if missing := set(lacking or ()) - self._in_transit.keys():
                await self._send(plan, missing)

    async def _send(self, plan: BackupPlan, missing: set[bytes]) -> None:
        needy = [name for name, keys in plan.keys.items() if not missing.isdisjoint(keys)]
        held = set(plan.all_keys) - missing
        while needy and (sent := await self._thread.do(partial(self._backup.send, needy, held))):
            held.update(sent)
            self._in_transit |= dict.fromkeys(sent, time.monotonic() + _TRANSIT_SECONDS)
            await asyncio.sleep(_PAUSE_SECONDS)

    def _least_pages(self) -> float:
        """Of a sequence that is worth copying. The copy is taken to cost as much as its fetch."""
        costs = self._costs
        if costs.always_fetches:
            return 1
        saved = costs.computing(1) * (1 - 2 * costs.share)
        return (_LEAST_SAVED_SECONDS + 2 * costs.fetching(0)) / saved if saved > 0 else math.inf

    def _least_growth(self) -> float:
        costs = self._costs
        seconds = max(_LEAST_GROWTH_SECONDS, _GROWTH_PER_SNAPSHOT * costs.snapshot_seconds)
        return 1 if costs.always_fetches else seconds / costs.computing(1)
