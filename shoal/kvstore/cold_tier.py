"""The cold tier's accounts: which bundle has each rank's part of a page, within a budget."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Generic, Literal, TypeVar

T = TypeVar("T")

# Why pages go to the tier. An export is for a replica that waits, and needn't outlive its sender.
Reason = Literal["eviction", "export", "backup"]


@dataclass(eq=False, frozen=True)
class PageBundle(Generic[T]):
    """One rank's part of some pages, with a row for each. `contents` refers to the bytes."""

    contents: T
    size: int  # in bytes
    hashes: Sequence[bytes]
    replica: str  # that sent it
    rank: int
    ranks: int
    reason: Reason = "export"
    is_durable: bool = False  # whether its bytes outlive that replica


class ColdTier(Generic[T]):
    """Tracks the pages that wait in host memory. The bundle used least recently goes first."""

    def __init__(self, most_bytes: int, most_durable_bytes: int) -> None:
        self.most_bytes, self.bytes = most_bytes, 0
        self.most_durable_bytes, self._durable_bytes = most_durable_bytes, 0
        self._bundles: OrderedDict[PageBundle[T], None] = OrderedDict()
        self._parts: dict[bytes, dict[int, tuple[PageBundle[T], int]]] = {}  # by hash, then by rank

    def __len__(self) -> int:
        return sum(map(self.__contains__, self._parts))

    def __contains__(self, page_hash: bytes) -> bool:
        """Whether every rank's part of that page is here."""
        parts = self._parts.get(page_hash)
        return parts is not None and len(parts) == next(iter(parts.values()))[0].ranks

    def add(self, bundle: PageBundle[T]) -> None:
        is_new = any(self._gains(each, bundle) for each in bundle.hashes)
        if not is_new or bundle.size > self.most_bytes:
            return
        self._bundles[bundle] = None
        self.bytes += bundle.size
        self._durable_bytes += bundle.size * bundle.is_durable
        for row, page_hash in enumerate(bundle.hashes):
            if bundle.is_durable or not self._is_durable(page_hash, bundle.rank):
                self._parts.setdefault(page_hash, {})[bundle.rank] = (bundle, row)
        while self._durable_bytes > self.most_durable_bytes:
            self._remove(next(each for each in self._bundles if each.is_durable))
        while self.bytes > self.most_bytes:
            self._remove(next(iter(self._bundles)))

    def is_durable(self, page_hash: bytes) -> bool:
        """Whether every part is here, and would outlive its sender."""
        parts = self._parts.get(page_hash, {}).values()
        return page_hash in self and all(bundle.is_durable for bundle, _ in parts)

    def run_length(self, hashes: Iterable[bytes]) -> int:
        return len(list(takewhile(self.__contains__, hashes)))

    def keep(self, hashes: Iterable[bytes]) -> None:
        """Count these pages as just used."""
        for page_hash in hashes:
            for bundle, _ in self._parts.get(page_hash, {}).values():
                self._bundles.move_to_end(bundle)

    def find(self, hashes: Sequence[bytes], rank: int) -> list[tuple[T, list[int]]]:
        """Contents and their rows, in order, for as many of these pages as are here in a row."""
        places = [self._parts[each][rank] for each in hashes[: self.run_length(hashes)]]
        runs = groupby(places, key=lambda place: place[0])
        return [(bundle.contents, [row for _, row in run]) for bundle, run in runs]

    def forget(self, replica: str) -> None:
        """What went with that replica."""
        self.drop(lambda bundle: bundle.replica == replica and not bundle.is_durable)

    def drop(self, is_useless: Callable[[PageBundle[T]], bool]) -> None:
        for bundle in list(filter(is_useless, self._bundles)):
            self._remove(bundle)

    def _is_durable(self, page_hash: bytes, rank: int) -> bool:
        part = self._parts.get(page_hash, {}).get(rank)
        return part is not None and part[0].is_durable

    def _gains(self, page_hash: bytes, bundle: PageBundle[T]) -> bool:
        if bundle.is_durable:
            return not self._is_durable(page_hash, bundle.rank)
        return bundle.rank not in self._parts.get(page_hash, ())

    def _remove(self, bundle: PageBundle[T]) -> None:
        del self._bundles[bundle]
        self.bytes -= bundle.size
        self._durable_bytes -= bundle.size * bundle.is_durable
        for page_hash in bundle.hashes:
            parts = self._parts.get(page_hash, {})
            if bundle.rank in parts and parts[bundle.rank][0] is bundle:
                del parts[bundle.rank]
                if not parts:
                    del self._parts[page_hash]
