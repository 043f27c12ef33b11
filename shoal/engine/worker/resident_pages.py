"""A CPU's KV cache takes memory as it fills."""

from collections.abc import Callable

from shoal.engine.engine_spec import EngineSpec
from shoal.kernels import KVPages

_PAGES_AHEAD = 8  # so that few decode steps have any to populate


class ResidentPages:
    """Populates KV pages before the step that first writes them, which is quicker than faulting."""

    def __init__(self, spec: EngineSpec, cache: list[KVPages]) -> None:
        self._populate: Callable[[int, int], None] | None = None
        self._end = 0
        # Only the paged pool takes blank pages in order, and no sooner than they are needed.
        if spec.kernels.populates and spec.config.kv_cache == "paged" and cache:
            parts = [part for buffer in cache for part in buffer.parts]
            self._populate, self._size = spec.kernels.populator(parts), len(parts[0])

    def include(self, new_pages: list[tuple[int, ...]]) -> None:
        """As `StepPlan.new_pages`."""
        if not (self._populate and new_pages):
            return
        last = max((page for run in new_pages for page in run[3:]), default=-1)
        if last >= self._end:
            first, self._end = self._end, min(last + _PAGES_AHEAD, self._size)
            self._populate(first, self._end)
