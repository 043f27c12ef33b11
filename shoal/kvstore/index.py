"""Which replica holds which page, as far as the replicas have said."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

_VACANT = ""


@dataclass(frozen=True)
class PrefixLocations:
    """Where a prefix is cached. Both are counted in pages, from its start."""

    resident: dict[str, int] = field(default_factory=dict)  # in each replica's pool
    reach: int = 0  # to be had from any of them, and from the cold tier


class PageIndex:
    """Finds the replicas that hold a page. They are the bits of one integer, for quick look-ups."""

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._pages: dict[str, set[bytes]] = {}  # by replica
        self._replicas: list[str] = []  # by bit

    def __len__(self) -> int:
        return len(self._holders)

    def update(self, replica: str, stored: Iterable[bytes], removed: Iterable[bytes] = ()) -> None:
        if replica not in self._pages:
            self._pages[replica] = set()
            if _VACANT not in self._replicas:
                self._replicas.append(_VACANT)
            self._replicas[self._replicas.index(_VACANT)] = replica
        bit, pages = 1 << self._replicas.index(replica), self._pages[replica]
        for page_hash in stored:
            pages.add(page_hash)
            others = self._holders.get(page_hash, 0)
            self._holders[page_hash] = others | bit if others else bit  # most share that one object
        for page_hash in removed:
            pages.discard(page_hash)
            if others := self._holders.pop(page_hash, 0) & ~bit:
                self._holders[page_hash] = others

    def forget(self, replica: str) -> None:
        self.update(replica, (), list(self._pages.get(replica, ())))
        del self._pages[replica]
        self._replicas[self._replicas.index(replica)] = _VACANT

    def prefixes(self, hashes: Sequence[bytes]) -> dict[str, int]:
        """For each replica that has the first of these pages, how many it has in a row."""
        holders = self._holders.get(hashes[0], 0) if hashes else 0
        lengths: dict[str, int] = {}
        for length, page_hash in enumerate(hashes):
            if not holders:
                break
            if (staying := holders & self._holders.get(page_hash, 0)) != holders:
                lengths |= dict.fromkeys(self._named(holders ^ staying), length)
                holders = staying
        return lengths | dict.fromkeys(self._named(holders), len(hashes))

    def holds(self, replica: str, key: bytes) -> bool:
        return key in self._pages.get(replica, ())

    def _named(self, holders: int) -> Iterable[str]:
        lowest_first = bin(holders)[:1:-1]
        return compress(self._replicas, map("1".__eq__, lowest_first))
