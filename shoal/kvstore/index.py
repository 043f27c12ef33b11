"""Which replica holds which page, as far as the replicas have said."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count


@dataclass(frozen=True)
class Whereabouts:
    """Of a prefix. Both are counted in pages, from its start."""

    resident: dict[str, int] = field(default_factory=dict)  # in each replica's pool
    reach: int = 0  # to be had from any of them, and from the cold tier


class PageIndex:
    """A page's holders are the bits of one integer, so a look-up is one `&` for each page."""

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._pages: dict[str, set[bytes]] = {}  # by replica
        self._bit_of: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def update(self, replica: str, stored: Iterable[bytes], removed: Iterable[bytes] = ()) -> None:
        if replica not in self._bit_of:
            taken = set(self._bit_of.values())
            self._bit_of[replica] = next(1 << n for n in count() if 1 << n not in taken)
        bit, pages = self._bit_of[replica], self._pages.setdefault(replica, set())
        for page_hash in stored:
            pages.add(page_hash)
            self._holders[page_hash] = self._holders.get(page_hash, 0) | bit
        for page_hash in removed:
            pages.discard(page_hash)
            if others := self._holders.pop(page_hash, 0) & ~bit:
                self._holders[page_hash] = others

    def forget(self, replica: str) -> None:
        self.update(replica, (), list(self._pages.get(replica, ())))
        del self._pages[replica], self._bit_of[replica]

    def prefixes(self, hashes: Sequence[bytes]) -> dict[str, int]:
        """For each replica that has the first of these pages, how many it has in a row."""
        holders = self._holders.get(hashes[0], 0) if hashes else 0
        left_at: dict[int, int] = {}  # the replicas whose prefix has each length
        for length, page_hash in enumerate(hashes):
            staying = holders & self._holders.get(page_hash, 0)
            if staying != holders:
                left_at[length], holders = holders ^ staying, staying
            if not holders:
                break
        left_at[len(hashes)] = holders
        return {
            replica: length
            for length, replicas in left_at.items()
            if replicas
            for replica, bit in self._bit_of.items()
            if replicas & bit
        }
