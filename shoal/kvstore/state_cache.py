"""Recurrent layers' state, kept in pages of the one pool, and its snapshots in the prefix cache.

A state can't be cut back to an earlier token, so a prefix can be reused only where there is a
snapshot. Taking one copies nothing: a step reads the state from one half of the sequence's pages,
and writes it to the other.
"""

from collections.abc import Iterator

from shoal.kvstore.page_table import PageRun, PageTable, StateTable
from shoal.kvstore.pool import PagePool

HEADER_COLUMNS = 2  # of the workers' table, as `StatePages` reads it. Both halves follow
_LEAST_GAIN_PAGES = 2  # that a snapshot where two prompts part must save


class StateCache:
    """The `KVCacheManager`'s part for recurrent state. A state takes `size` pages."""

    def __init__(self, pool: PagePool, size: int, group: int, page_size: int) -> None:
        self.size, self._pool, self._group, self._page_size = size, pool, group, page_size
        self._prefilling: set[PageTable] = set()  # those that have stops ahead

    def keys(self, page_hash: bytes) -> Iterator[bytes]:
        """Of the snapshot at the end of that page."""
        return (page_hash + b"s" + index.to_bytes(3) for index in range(self.size))

    def is_cached(self, page_hash: bytes) -> bool:
        return len(self._pool.match(self.keys(page_hash))) == self.size

    def latest(self, hashes: list[bytes], first: int, end: int) -> int:
        """The most pages, up to `end`, after which there is a snapshot. Failing that, `first`."""
        for count in range(end, first, -1):
            if self.is_cached(hashes[count - 1]):
                return count
        return min(first, end)

    def restore(self, table: PageTable, position: int) -> None:
        """Hold the cached snapshot at that position, for the next step to start from."""
        found, state = self._pool.match(self._keys_at(table, position)), table.state
        self._pool.fork(found, 0)
        self._pool.drop(state.other)
        state.other, state.snapshot, state.is_published, state.position = found, position, True, 0
        self._send(table, 1 - state.live_half, found)
        self._pass_stops(table, position)

    def set_live(self, table: PageTable, pages: list[int]) -> None:
        table.state.live = pages
        self._send(table, table.state.live_half, pages)

    def plan(self, table: PageTable, start: int, forks: set[int], length: int) -> None:
        """Choose where a prompt of `length` stops for snapshots. Others may part at `forks`."""
        size = self._page_size
        # A chat template may end a prompt with a few tokens that the next turn's prompt lacks.
        end = (length - max(size // 2, 1)) // size * size
        parts = [fork for fork in forks if start + _LEAST_GAIN_PAGES * size <= fork < end]
        if end > start:
            table.state.stops = [end, *sorted(parts, reverse=True)]
            self._prefilling.add(table)

    def is_coming(self, hashes: list[bytes], most: int) -> bool:
        """Whether a running prompt will leave a snapshot within the first `most` of these pages."""
        for other in self._prefilling:
            for count in (stop // self._page_size for stop in other.state.stops):
                if count <= most and hashes[count - 1] == other.hashes[count - 1]:
                    return True
        return False

    def advance(self, table: PageTable, start: int, end: int, is_private: bool) -> int:
        """Get ready for a step over these positions. Returns where the step must end."""
        state = table.state
        state.is_private = is_private
        is_stop = bool(state.stops) and state.stops[-1] == start
        reads_other = start > state.position
        if start and not (reads_other or is_private or start % self._page_size):
            reads_other = self._swap(table)
            if reads_other and is_stop:
                self._publish(table, state.other, start)
                state.is_published = True
        if is_stop:
            self._pass_stops(table, start)
        if (header := (state.live_half ^ reads_other, state.live_half)) != state.header:
            state.header = header
            table.changes += (PageRun(self._group, 0, list(map(self._column, header))),)
        state.position = min(end, state.stops[-1]) if state.stops else end
        return state.position

    def checkpoint(self, table: PageTable) -> tuple[int, dict[bytes, int]]:
        """How many pages precede its latest snapshot, and that snapshot's pages by their keys."""
        state = table.state
        if not 0 < (count := state.snapshot // self._page_size) <= table.published:
            return 0, {}
        return count, dict(zip(self._keys_at(table, state.snapshot), state.other, strict=True))

    def withdraw(self, table: PageTable, first_bad: int) -> None:
        for position in table.snapshots:
            for key in self._keys_at(table, position) if position > first_bad else ():
                self._pool.withdraw(key)

    def free(self, table: PageTable) -> None:
        """Its last snapshot stays cached, for the next turn or for its return from preemption."""
        state, cached = table.state, table.published * self._page_size
        if not state.is_private:
            if 0 < state.position <= cached and not state.position % self._page_size:
                self._publish(table, state.live, state.position)
            elif 0 < state.snapshot <= cached and not state.is_published:
                self._publish(table, state.other, state.snapshot)
        self._pool.drop(state.live + state.other)
        self._prefilling.discard(table)
        table.state = StateTable()

    def _swap(self, table: PageTable) -> bool:
        """Make the live half the snapshot. Without room for another, there is no snapshot."""
        state = table.state
        if state.is_published:
            self._pool.drop(state.other)
            state.other, state.snapshot, state.is_published = [], 0, False
        if not state.other:
            if not (pages := self._pool.fork([], self.size)):
                return False
            state.other = pages
            self._send(table, 1 - state.live_half, pages)
        state.live, state.other, state.live_half = state.other, state.live, 1 - state.live_half
        state.snapshot = state.position
        return True

    def _publish(self, table: PageTable, pages: list[int], position: int) -> None:
        for page, key in zip(pages, self._keys_at(table, position), strict=True):
            self._pool.publish(page, key)
        table.snapshots.append(position)

    def _pass_stops(self, table: PageTable, position: int) -> None:
        table.state.stops = [stop for stop in table.state.stops if stop > position]
        if not table.state.stops:
            self._prefilling.discard(table)

    def _keys_at(self, table: PageTable, position: int) -> Iterator[bytes]:
        return self.keys(table.hashes[position // self._page_size - 1])

    def _send(self, table: PageTable, half: int, pages: list[int]) -> None:
        table.changes += (PageRun(self._group, self._column(half), pages),)

    def _column(self, half: int) -> int:
        return HEADER_COLUMNS + half * self.size


def is_state_key(key: bytes) -> bool:
    """Whether it is the key of a state's page. Those of tokens have a hash and at most a byte."""
    return len(key) > 33
