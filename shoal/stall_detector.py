"""Tells a hang from slow progress. Engines, executors, gateways and batch jobs all watch by it."""

import time


class StallDetector:
    """Times how long something has stood still. Look at least once in `longest_gap` seconds.

    A longer gap counts only as that, so that a pause of the watcher condemns nobody.
    """

    def __init__(self, longest_gap: float = 1) -> None:
        self.seconds, self._longest_gap = 0.0, longest_gap
        self._progress: object = None
        self._looked = time.monotonic()

    def is_stalled(self, progress: object, timeout: float) -> bool:
        """`progress` is any value that changes as work gets done, or None while there is none."""
        now, is_still = time.monotonic(), progress is not None and progress == self._progress
        self.seconds = self.seconds + min(now - self._looked, self._longest_gap) if is_still else 0
        self._progress, self._looked = progress, now
        return self.seconds > timeout
