"""Copies running sequences' pages to the cold tier, for a replica that may have to resume them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from shoal.engine.kv_transfer.connector import KVConnector
from shoal.engine.sequence import Sequence
from shoal.engine.worker.page_transfer import PageTransfer


@dataclass
class BackupPlan:
    """The sequences that should have a copy in the cold tier."""

    keys: dict[str, list[bytes]] = field(default_factory=dict)  # of each one's pages, by its id
    has_grown: bool = False  # whether one is due for a later copy

    @property
    def all_keys(self) -> list[bytes]:
        return list(dict.fromkeys(key for keys in self.keys.values() for key in keys))


class SequenceBackup:
    """Chooses the sequences to copy, and sends their pages. Its methods are for between steps."""

    def __init__(self, connector: KVConnector, sequences: Mapping[str, Sequence]) -> None:
        self._connector, self._cache, self._sequences = connector, connector.cache, sequences
        self._copied = WeakKeyDictionary[Sequence, int]()  # the pages that each one's copy covers

    def plan(self, least: float, least_growth: float, room: int) -> BackupPlan | None:
        """Oldest first, as far as they fit in `room`. None if none is long enough. All in pages."""
        plan, taken = None, set[bytes]()
        for request_id, sequence in self._sequences.items():
            count, _ = self._cache.checkpoint(sequence.table)
            if count < least or sequence.request.pools:
                continue
            plan, copied = plan or BackupPlan(), self._copied.get(sequence, 0)
            if len(taken) + count > room:
                continue
            has_grown = not copied or count - copied >= least_growth
            hashes = sequence.table.hashes[: count if has_grown else copied]
            if len(taken) + len(keys := self._cache.keys_to_reuse(hashes)) <= room:
                taken.update(keys)
                plan.keys[request_id] = keys
                plan.has_grown |= has_grown
                self._copied[sequence] = len(hashes)
        return plan

    def send(self, request_ids: Collection[str], held: set[bytes]) -> list[bytes]:
        """About a piece of what those now need beyond `held`, if there is room. Gives its keys."""
        piece: dict[bytes, int] = {}
        for request_id in request_ids:
            if (sequence := self._sequences.get(request_id)) and not self._is_full(piece):
                self._add_pages(sequence, held, piece)
        if not piece or not self._connector.reserve(len(piece)):
            return []
        self._connector.tell(PageTransfer.send, list(piece), list(piece.values()), "backup")
        return list(piece)

    def _add_pages(self, sequence: Sequence, held: set[bytes], piece: dict[bytes, int]) -> None:
        count, passing = self._cache.checkpoint(sequence.table)
        if not (hashes := sequence.table.hashes[:count]):
            return
        # A replica that finds this key takes the copy to be whole, so it goes last.
        [last] = self._connector.last_keys(hashes[-1:])
        keys = [key for key in self._cache.keys_to_reuse(hashes) if key not in held]
        keys.sort(key=last.__eq__)
        for key in keys:
            if key in passing:  # the next step may overwrite these, so none is left for later
                piece[key] = passing[key]
            elif self._is_full(piece):
                return
            elif pages := self._cache.pool.match([key]):
                piece[key] = pages[0]
        if passing:
            self._copied[sequence] = count

    def _is_full(self, piece: Collection[bytes]) -> bool:
        return len(piece) >= self._connector.piece_pages
