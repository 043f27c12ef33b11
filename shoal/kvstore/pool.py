"""Who holds which KV page, and which pages can be found again by their hash."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is held by some sequences, or cached (unheld, but findable), or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        # A stack, so that memory already touched is used again before any that isn't resident.
        self._blank = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently released first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._cached)

    @property
    def held(self) -> int:
        return self.size - self.available

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_of:
                break
            pages.append(self._page_of[page_hash])
        return pages

    def acquire(self, shared: list[int], new: int) -> list[int] | None:
        """Hold the `shared` pages and `new` more, or nothing if the pool is too full."""
        if new + sum(page in self._cached for page in shared) > self.available:
            return None
        for page in shared:
            self._cached.pop(page, None)
        pages = shared + [self._blank.pop() if self._blank else self._evict() for _ in range(new)]
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix's tail is useless without its head, so it's evicted sooner.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_of:
                    self._cached[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Make a held, full page findable, unless another with the same content already is."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def withdraw(self, page_hash: bytes) -> None:
        """Undo `publish`, for content that may be wrong."""
        if (page := self._page_of.pop(page_hash, None)) is not None:
            del self._hash_of[page]
            if page in self._cached:
                del self._cached[page]
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
