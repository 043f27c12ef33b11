"""Tells a frozen worker from a busy one, by the messages that a thread of each sends rank 0."""

import time
from collections.abc import Iterable
from typing import NamedTuple

HEARTBEAT_SECONDS = 0.25


class Heartbeat(NamedTuple):
    """Says only that the process runs."""

    begins_call: bool = False  # one that may hold the GIL, as loading does. Its reply ends it


class HeartbeatMonitor:
    """Times each worker's silence. The thread that reads their messages writes it."""

    def __init__(self, workers: Iterable[int]) -> None:
        self._silences = dict.fromkeys(workers, 0.0)  # in seconds
        self._in_calls: set[int] = set()
        self._ticked = time.monotonic()

    def tick(self, heard: Iterable[int]) -> None:
        """After each wait for messages. A pause of this process counts as one heartbeat's time."""
        now = time.monotonic()
        passed, self._ticked = min(now - self._ticked, HEARTBEAT_SECONDS), now
        later = {worker: seconds + passed for worker, seconds in self._silences.items()}
        self._silences = later | dict.fromkeys(heard, 0.0)

    def note(self, worker: int, message: object) -> None:
        if not isinstance(message, Heartbeat):
            self._in_calls.discard(worker)
        elif message.begins_call:
            self._in_calls.add(worker)

    def silent_for(self, seconds: float, *, excuses_calls: bool = False) -> int | None:
        """The worker that has been silent longest, if for longer than that."""
        excused = set(self._in_calls) if excuses_calls else set()
        silences = {worker: s for worker, s in self._silences.items() if worker not in excused}
        worker = max(silences, key=silences.__getitem__, default=None)
        return worker if worker is not None and silences[worker] > seconds else None
