"""Who holds which KV page. A strategy says where pages come from, and which outlive a holder."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable


class PagePool(ABC):
    """Hands out pages and counts their holders. A sequence forks known pages."""

    shares_between_requests: bool  # else only among one request's choices

    def __init__(self, size: int) -> None:
        self.size = size
        self.held = 0
        self._holders = [0] * size
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] | None = None  # whether each is now here
        self._evicted: list[tuple[bytes, int]] = []

    @abstractmethod
    def pages_to_hold(self, needed: int, at_most: int) -> int:
        """For a sequence that needs so many pages now, and may need `at_most` in the end."""

    @abstractmethod
    def _take(self, shared: list[int], new: int) -> list[int] | None:
        """`new` pages that nobody holds, none of them in `shared`. None, if there are too few."""

    @abstractmethod
    def _put_back(self, page: int) -> None:
        """A page has lost its last holder."""

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for page_hash in hashes:
            if (page := self._page_of.get(page_hash)) is None:  # one look, as any thread may ask
                break
            pages.append(page)
        return pages

    def fork(self, shared: list[int], new: int) -> list[int] | None:
        """Hold the `shared` pages and `new` more, or nothing if the pool is too full."""
        if (taken := self._take(shared, new)) is None:
            return None
        for page in shared + taken:
            self.held += not self._holders[page]
            self._holders[page] += 1
        return shared + taken

    def drop(self, pages: list[int]) -> None:
        # Last page first: a prefix's tail is useless without its head, so it's evicted sooner.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self.held -= 1
                self._put_back(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Make a held, full page findable, unless another with the same content already is."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash
            self._note(page_hash, is_here=True)

    def withdraw(self, page_hash: bytes) -> None:
        """Undo `publish`."""
        if page_hash in self._page_of:
            del self._hash_of[self._page_of.pop(page_hash)]
            self._note(page_hash, is_here=False)

    def withdraw_all(self) -> None:
        for page_hash in self.hashes():
            self.withdraw(page_hash)

    def hashes(self) -> list[bytes]:
        return list(self._page_of)

    def keep_journal(self) -> None:
        """From now on, note changes and evictions until they are taken."""
        self._changes = {}

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes that have come, and those that have gone."""
        changes, self._changes = self._changes or {}, {}
        return [h for h in changes if changes[h]], [h for h in changes if not changes[h]]

    def take_evicted(self) -> list[tuple[bytes, int]]:
        """Each hash whose page was given away, with that page, which still has its contents."""
        evicted, self._evicted = self._evicted, []
        return evicted

    def _note(self, page_hash: bytes, *, is_here: bool) -> None:
        # A change and its reverse cancel, so the journal stays small however long it waits.
        if self._changes is None:
            return
        if page_hash in self._changes:
            del self._changes[page_hash]
        else:
            self._changes[page_hash] = is_here


class PagedPool(PagePool):
    """The paged strategy: pages come one at a time, and stay cached until their room is needed."""

    shares_between_requests = True

    def __init__(self, size: int) -> None:
        super().__init__(size)
        # A stack, so that memory already touched is used again before any that isn't resident.
        self._blank = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently dropped first

    def pages_to_hold(self, needed: int, at_most: int) -> int:
        return needed

    def withdraw(self, page_hash: bytes) -> None:
        if (page := self._page_of.get(page_hash, -1)) in self._cached:
            del self._cached[page]
            self._blank.append(page)
        super().withdraw(page_hash)

    def _take(self, shared: list[int], new: int) -> list[int] | None:
        if new + sum(page in self._cached for page in shared) > self.size - self.held:
            return None
        for page in shared:
            self._cached.pop(page, None)
        while len(self._blank) < new:
            stalest = next(iter(self._cached))
            if self._changes is not None:
                self._evicted.append((self._hash_of[stalest], stalest))
            self.withdraw(self._hash_of[stalest])
        return [self._blank.pop() for _ in range(new)]

    def _put_back(self, page: int) -> None:
        if page in self._hash_of:
            self._cached[page] = None
        else:
            self._blank.append(page)


class StaticPool(PagePool):
    """The static strategy: a sequence reserves one run of pages, and so is never preempted."""

    shares_between_requests = False

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._is_taken = bytearray(size)

    def pages_to_hold(self, needed: int, at_most: int) -> int:
        return at_most

    def _take(self, shared: list[int], new: int) -> list[int] | None:
        if (first := self._is_taken.find(bytes(new))) < 0:
            return None
        self._is_taken[first : first + new] = b"\1" * new
        return list(range(first, first + new))

    def _put_back(self, page: int) -> None:
        self._is_taken[page] = 0
        self.withdraw(self._hash_of.get(page, b""))


POOLS: dict[str, type[PagePool]] = {"paged": PagedPool, "static": StaticPool}
