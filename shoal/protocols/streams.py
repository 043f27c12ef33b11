"""A call's server-sent events, as the bytes to write."""

from collections.abc import Iterator

from shoal.errors import ShoalError
from shoal.frontend.output_state import Delta
from shoal.protocols.base import ApiCall
from shoal.protocols.fields import Json

KEEP_ALIVE = b": keep-alive\n\n"


class EventStream:
    """Frames a call's events as its output comes."""

    def __init__(self, call: ApiCall) -> None:
        self._call = call

    def advance(self, deltas: dict[int, Delta]) -> Iterator[bytes]:
        """Others may run between two pieces."""
        yield self._frames(self._call.events(deltas))

    def idle(self) -> bytes:
        return self._frames(self._call.idle_events()) + KEEP_ALIVE

    def end(self) -> bytes:
        return self._frames(self._call.last_events()) + self._call.ending

    def fail(self, error: ShoalError) -> bytes:
        return self._frames(self._call.error_events(error)) + self._call.ending

    def _frames(self, events: list[Json]) -> bytes:
        return b"".join(map(self._call.frame, events))
