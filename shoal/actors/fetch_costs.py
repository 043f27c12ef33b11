"""What it takes to get pages from the cold tier, beside what it takes to compute them."""

from shoal.engine.engine import Engine

# What a fetch is taken to cost, beside waiting for steps: Ray calls, and five copies of each byte.
_FETCH_SECONDS, _BYTES_PER_SECOND = 0.03, 3e8


class FetchCosts:
    """Estimates both, in seconds, from the engine's measured speed."""

    def __init__(self, engine: Engine, always_fetches: bool) -> None:
        spec = engine.spec
        self.always_fetches = always_fetches  # even if computing the pages would be quicker
        self._timer, self._page_size = engine.timer, spec.config.page_size
        self.page_bytes = engine.pool.page_bytes  # over all ranks and groups
        self.key_bytes = self.page_bytes // len(spec.cache_groups)  # of one group's page
        self.snapshot_bytes = spec.state_pages * self.key_bytes  # that come with any prefix
        self.snapshot_seconds = self.snapshot_bytes / _BYTES_PER_SECOND

    @property
    def share(self) -> float:
        """What fetching a token costs, over computing it. At 1, none is fetched."""
        return min(1, self.page_bytes / _BYTES_PER_SECOND / self.computing(1))

    def computing(self, pages: int) -> float:
        return pages * self._page_size * self._timer.token_seconds

    def fetching(self, pages: int, *, is_busy: bool = False) -> float:
        waiting = 2 * self._timer.step_seconds if is_busy else 0
        return _FETCH_SECONDS + waiting + self.snapshot_seconds + self.computing(pages) * self.share
