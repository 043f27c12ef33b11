"""Gives sequences their pages, whatever kinds of cache a model's layers have."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from shoal.kvstore.cache_spec import CacheSpec
from shoal.kvstore.page_table import PageRun, PageTable
from shoal.kvstore.pool import PagePool
from shoal.kvstore.prefix_hashing import extend_hashes, root_hash
from shoal.kvstore.state_cache import StateCache


class KVCacheManager:
    """Answers the scheduler: what can be reused, and whether there is room. Counts are in tokens.

    All the groups of layers draw on one pool. A page is cached under a key, which is its prefix's
    hash in the first group, and that hash with the group's number in any other. A model with
    recurrent layers also takes `state_pages` for each state.
    """

    def __init__(
        self,
        pool: PagePool,
        groups: Sequence[CacheSpec],
        page_size: int,
        step_tokens: int,
        fingerprint: bytes = b"",
        state_pages: int = 0,
    ) -> None:
        self.pool, self.groups, self.page_size = pool, groups, page_size
        self._step_tokens, self._fingerprint = step_tokens, fingerprint
        self.has_state, self.weight_version = state_pages > 0, 0
        self._states = StateCache(pool, state_pages, len(groups), page_size)

    def new_table(
        self, salt: str, origin: str, images: Mapping[int, bytes] | None = None, lora: str = ""
    ) -> PageTable:
        salt = salt if self.pool.shares_between_requests else origin
        root = root_hash(self._fingerprint, salt, self.weight_version, lora)
        return PageTable(root, [[] for _ in self.groups], [0] * len(self.groups), images)

    def change_weights(self, version: int) -> None:
        """Drop every cached page, and hash later ones apart. No sequence may be open."""
        self.pool.withdraw_all()
        self.weight_version = version

    def longest_prefix(self, table: PageTable, tokens: list[int], most: int, start: int = 0) -> int:
        """Up to `most`, the furthest position from which cached pages let a sequence go on.

        It has its own pages up to `start`.
        """
        self._extend_hashes(table, tokens)
        return self._longest(table.hashes, most, start, self.has_state)

    def is_worth_waiting(self, table: PageTable, tokens: list[int], most: int) -> bool:
        """Whether a running sequence is about to leave a snapshot in its first `most` tokens."""
        self._extend_hashes(table, tokens)
        return self._states.is_coming(table.hashes, min(most // self.page_size, len(table.hashes)))

    def reuse(self, table: PageTable, tokens: list[int], most: int) -> int:
        """Take the longest prefix from the cache. Returns its length, or 0 if it adds nothing."""
        start = table.published
        end = self.longest_prefix(table, tokens, most, start * self.page_size) // self.page_size
        if end <= start:
            return 0
        for group, pages in enumerate(table.pages):
            needed = self._first_page(group, end * self.page_size)
            first = max(needed, start)
            found = self.pool.match(_keys(group, table.hashes, first, end))
            self.pool.fork(found, 0)
            self._free_before(table, group, needed)
            self.pool.drop(pages[first:end])
            pages += [0] * (first - len(pages))
            pages[first:end] = found
            table.changes += (PageRun(group, first, found),)
        if self.has_state:
            self._states.restore(table, end * self.page_size)
        table.published = end
        return end * self.page_size

    def allocate(self, table: PageTable, computed: int, length: int, longest: int = 0) -> bool:
        """Free what a step from `computed` won't read, and take what it may write, if that is free.

        The sequence has `length` tokens now, and may have `longest` in the end.
        """
        wanted = []
        for group, kind in enumerate(self.groups):
            needed = self._first_page(group, computed)
            if self.has_state and needed > table.first[group]:
                self._withdraw_unusable(table, group, needed)
            self._free_before(table, group, needed)
            now = self._pages_for(kind.tokens_to_reserve(length, computed, self._step_tokens))
            total = self.pool.pages_to_hold(now, self._pages_for(max(longest, length)))
            wanted.append(max(total - len(table.pages[group]), 0))
        state_pages = self._states.size - len(table.state.live)
        if (taken := self.pool.fork([], sum(wanted) + state_pages)) is None:
            return False
        rest = iter(taken)
        for group, pages in enumerate(table.pages):
            if new := list(islice(rest, wanted[group])):
                table.changes += (PageRun(group, len(pages), new),)
                pages += new
        if state_pages:
            self._states.set_live(table, list(rest))
        table.capacity = min(map(len, table.pages), default=length) * self.page_size
        return True

    def plan_snapshots(self, table: PageTable, computed: int, length: int, fork: int = 0) -> None:
        """For a sequence that starts to run, and will share what it computes.

        Later prompts are likely to part from it at `fork`.
        """
        if self.has_state:
            shared = self._longest(table.hashes, length, computed, needs_state=False)
            self._states.plan(table, computed, {shared, fork - fork % self.page_size}, length)

    def advance_state(self, table: PageTable, start: int, end: int, is_private: bool) -> int:
        """If it `has_state`, before each step. Returns the step's end, which may come sooner."""
        return self._states.advance(table, start, end, is_private)

    def publish(self, table: PageTable, tokens: list[int], end: int) -> None:
        """Let others find its full pages before `end`, as far as their tokens are known."""
        self._extend_hashes(table, tokens)
        last = min(end // self.page_size, len(table.hashes))
        for group, pages in enumerate(table.pages):
            first = max(table.published, table.first[group])
            for index, key in enumerate(_keys(group, table.hashes, first, last), first):
                self.pool.publish(pages[index], key)
        table.published = last

    def withdraw(self, table: PageTable, first_bad: int) -> None:
        """Take its pages from that position on out of the cache."""
        for group in range(len(self.groups)):
            for key in _keys(group, table.hashes, first_bad // self.page_size, len(table.hashes)):
                self.pool.withdraw(key)
        self._states.withdraw(table, first_bad)

    def free(self, table: PageTable) -> None:
        if self.has_state:  # first, since a snapshot is useless once its prefix has been evicted
            self._states.free(table)
        for group, pages in enumerate(table.pages):
            self.pool.drop(pages[table.first[group] :])
            table.pages[group], table.first[group] = [], 0
        table.capacity, table.published, table.changes = 0, 0, ()

    def keys_to_reuse(self, hashes: list[bytes]) -> list[bytes]:
        """Of the pages that going on from the end of this prefix needs, earliest first."""
        groups = range(len(self.groups))
        firsts = [self._first_page(group, len(hashes) * self.page_size) for group in groups]
        keys = [_key(g, each) for i, each in enumerate(hashes) for g in groups if i >= firsts[g]]
        return [*keys, *self._states.keys(hashes[-1])]

    def snapshot_keys(self, hashes: list[bytes]) -> list[bytes]:
        """If it `has_state`: for each page, a key that is cached if a snapshot there is."""
        return [next(self._states.keys(each)) for each in hashes]

    def checkpoint(self, table: PageTable) -> tuple[int, dict[bytes, int]]:
        """The most pages of a running sequence after which another engine could go on with it.

        Also, by key, any pages that this takes from outside the prefix cache. A step may
        overwrite those.
        """
        return self._states.checkpoint(table) if self.has_state else (table.published, {})

    def _extend_hashes(self, table: PageTable, tokens: list[int]) -> None:
        extend_hashes(table.hashes, tokens, self.page_size, table.root, table.images)

    def _longest(self, hashes: list[bytes], most: int, start: int, needs_state: bool) -> int:
        size = self.page_size
        end, last_end = min(most // size, len(hashes)), None
        while start // size < end != last_end:  # one group's miss moves what the others need
            last_end = end
            for group in range(len(self.groups)):
                if self.has_state and not needs_state and self._first_page(group, end * size):
                    continue  # a window is cached only before a snapshot
                first = max(self._first_page(group, end * size), start // size)
                end = min(end, first + len(self.pool.match(_keys(group, hashes, first, end))))
            if needs_state:
                end = self._states.latest(hashes, start // size, end)
        return end * size

    def _first_page(self, group: int, position: int) -> int:
        return self.groups[group].first_needed(position) // self.page_size

    def _withdraw_unusable(self, table: PageTable, group: int, needed: int) -> None:
        """Of the pages that leave a window, uncache those that no snapshot could go on from.

        They would evict useful ones. The latest stays, as the next snapshot may begin there.
        """
        size, count = self.page_size, len(table.hashes)
        first, end = max(table.first[group] - 1, 0), min(needed - 1, count)
        unusable, stop = set(range(first, end)), first + 1
        while stop <= count and (start := self._first_page(group, stop * size)) < end:
            if stop * size == table.state.snapshot or self._states.is_cached(
                table.hashes[stop - 1]
            ):
                unusable.difference_update(range(start, stop))
            stop += 1
        for index in unusable:
            self.pool.withdraw(_key(group, table.hashes[index]))

    def _free_before(self, table: PageTable, group: int, index: int) -> None:
        if index > table.first[group]:
            self.pool.drop(table.pages[group][table.first[group] : index])
            table.first[group] = index

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


def _key(group: int, page_hash: bytes) -> bytes:
    return page_hash + bytes([group]) if group else page_hash


def _keys(group: int, hashes: list[bytes], first: int, end: int) -> Iterator[bytes]:
    return (_key(group, hashes[index]) for index in range(first, end))
