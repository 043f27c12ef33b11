"""The scheduler's state for one request."""

import time
from dataclasses import dataclass, field

from shoal.engine.messages import Request, Timing
from shoal.kvstore.page_table import PageTable


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """A request's tokens so far, and how many of them are in the KV cache."""

    request: Request
    tokens: list[int]  # the prompt, then the answer so far
    table: PageTable
    group: str  # the client's request that it belongs to
    priority: int = 0  # its request's, until ageing lowers it
    deadline: tuple[int, int] = (0, 0)  # its place in the `RequestQueue`, within its priority
    row: int | None = None  # of the workers' page tables, while it runs
    awaited: int = 0  # tokens that follow `tokens`, planned but not yet committed
    placeholder: int = -1  # the id that stands for the last of those
    computed: int = 0
    furthest: int = 0  # the most that `computed` has been; it survives preemption
    cached_tokens: int = 0  # of the prompt, at first admission
    arrived: float = field(default_factory=time.monotonic)
    admitted: float | None = None  # likewise, for the first time. None again once it is reported
    is_private: bool = False  # if so, it neither uses nor fills the prefix cache

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    def take_timing(self) -> Timing | None:
        """Only at the first call, which is for its first token."""
        admitted, self.admitted = self.admitted, None
        if admitted is None:
            return None
        return Timing(queue=admitted - self.arrived, prefill=time.monotonic() - admitted)
