"""Memory that the processes on one host share, and the channels that run through it.

It is a file with no name, so it goes with its last process, however that ends. The size of
/dev/shm doesn't limit it, and only what is written takes room.
"""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from shoal.host import usable_cores

if TYPE_CHECKING:
    from shoal.kernels.cpu._native import Channel

# With a core each, workers spin through the usual wait for a peer's matmul. Else they soon sleep.
_SPIN_SECONDS, _CROWDED_SPIN_SECONDS = 2e-3, 5e-5
_NATIVE = "shoal.kernels.cpu._native"
_ALIGNMENT = mmap.ALLOCATIONGRANULARITY


def can_share_memory() -> bool:
    is_allowed = os.environ.get("SHOAL_SHARED_MEMORY") != "0"
    return is_allowed and hasattr(os, "memfd_create") and bool(find_spec(_NATIVE))


class Segment:
    """Shared memory that must outlive its channels. All workers open those in the same order."""

    def __init__(
        self, index: int, workers: int, path: str | None = None, cores: int | None = None
    ) -> None:
        """Without a `path`, a new one, which the others can open at its `path`.

        The workers have `cores` among them: by default, those that this one may use.
        """
        number = os.open(path, os.O_RDWR) if path else os.memfd_create("shoal")
        self._file = os.fdopen(number, "r+b")
        self.path = f"/proc/{os.getpid()}/fd/{number}"
        self._index = index
        is_crowded = workers > (cores or usable_cores())
        self._spin_seconds = _CROWDED_SPIN_SECONDS if is_crowded else _SPIN_SECONDS
        self._maps: list[mmap.mmap] = []

    def open(
        self,
        senders: Sequence[int],
        receivers: Sequence[int],
        slot_bytes: int,
        timeout_seconds: float,
    ) -> "Channel":
        """`timeout_seconds` bounds each wait."""
        from shoal.kernels.cpu._native import Channel

        sizes = (_aligned(slot_bytes), len(senders), len(receivers))
        offset, length = sum(map(len, self._maps)), _aligned(Channel.bytes_needed(*sizes))
        # A write to a spare page only ever lengthens the file, whichever worker is first.
        os.pwrite(self._file.fileno(), b"\0", offset + length + _ALIGNMENT - 1)
        self._maps.append(mmap.mmap(self._file.fileno(), length + _ALIGNMENT, offset=offset))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._maps[-1]))
        sender, receiver = (
            group.index(self._index) if self._index in group else -1
            for group in (senders, receivers)
        )
        return Channel(address, *sizes, sender, receiver, self._spin_seconds, timeout_seconds)


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
