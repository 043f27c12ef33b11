"""Whether the gateway takes another request: not past the queue's bound, nor while it closes."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from shoal.protocols.errors import HttpError
from shoal.protocols.limits import MAX_ANSWERS
from shoal.router.routing.failover import ResumableRequest
from shoal.router.routing.replica_set import ReplicaSet

_GRACE_SECONDS = 1  # for error events to reach their clients
MOST_IMAGE_BYTES = 2 << 30  # of resized pixels, which an open request keeps for a failover


class Admission:
    """Bounds one model's open requests, and drains them when the gateway closes."""

    def __init__(self, replicas: ReplicaSet, max_queue: int) -> None:
        self._replicas, self._max_queue = replicas, max_queue
        self._requests: set[ResumableRequest] = set()
        self._is_closing = False
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        self.refused = 0  # with a 429, since the start

    def check_open(self) -> None:
        if self._is_closing:
            raise HttpError(503, "the server is shutting down", "shutting_down")

    def check_room(self, priority: int) -> None:
        """Less urgent requests don't keep one out, until there are twice as many as may be."""
        self.check_open()
        ready = self._replicas.ready.values()
        room = sum(
            replica.max_num_seqs + self._max_queue - replica.others_open for replica in ready
        )
        if not ready:  # they can wait for a replacement
            room = self._replicas.newest.max_num_seqs + self._max_queue
        total = _sequences(self._requests)
        ahead = (each for each in self._requests if each.priority <= priority)
        if total >= 2 * room or (total >= room and _sequences(ahead) >= room):
            raise self._full("the queue is full")

    @contextmanager
    def admitting(self, request: ResumableRequest) -> Iterator[None]:
        self.check_room(request.priority)
        if request.image_bytes:
            held = sum(each.image_bytes for each in self._requests)
            if held and held + request.image_bytes > MOST_IMAGE_BYTES:
                raise self._full("the queue is full of images")
        self._requests.add(request)
        self._is_empty.clear()
        try:
            yield
        finally:
            request.close()
            self._requests.remove(request)
            if not self._requests:
                self._is_empty.set()

    async def close(self, seconds: float) -> None:
        """Take no more requests. Those that don't finish in time get an error."""
        self._is_closing = True
        await self._emptied(seconds)
        for request in self._requests:
            request.receive(HttpError(503, "the server shut down", "shutting_down"))
        await self._emptied(_GRACE_SECONDS)

    def _full(self, cause: str) -> HttpError:
        self.refused += 1
        return HttpError(429, f"{cause}; try again shortly", "queue_full")

    async def _emptied(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), seconds)


def _sequences(requests: Iterable[ResumableRequest]) -> int:
    """A request to embed may have more inputs than it counts for, so as not to fill the queue."""
    return sum(min(request.unfinished, MAX_ANSWERS) for request in requests)
