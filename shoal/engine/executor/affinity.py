"""Pins a tensor-parallel rank on a CPU to cores of its own, so that its memory is local to them."""

import os
import socket
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from shoal.host import Core, numa_nodes, usable_cores

T = TypeVar("T")

# In Linux's abstract namespace, where a name is free again as soon as its process ends.
_CLAIM = "\0shoal/cpu"


def divide_cores(nodes: Sequence[Sequence[Core]], count: int) -> list[Sequence[Core]]:
    """Into `count` shares. None crosses a node, if each node can have equally many."""
    each, rest = divmod(count, len(nodes))
    if not rest and each <= min(map(len, nodes)):
        return [share for node in nodes for share in _split(node, each)]
    return _split([core for node in nodes for core in node], count)


class CorePinning:
    """Claims cores against the host's other replicas, and confines this process to them."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root, self._undo = root, ExitStack()

    def pin(self, rank: int, ranks: int, threads: int | None) -> int:
        """For one of a replica's `ranks` on this host. Returns the threads that it should run.

        It stays unpinned if it is alone, has more threads than cores, or finds its cores taken.
        """
        self.release()
        usable = usable_cores(self._root)
        even_share = max(1, usable // ranks)
        replicas = usable // (ranks * (threads or even_share))  # that the host has room for
        is_allowed = sys.platform == "linux" and os.environ.get("SHOAL_PIN_CORES") != "0"
        if is_allowed and ranks > 1 and replicas:
            nodes = numa_nodes(self._root)
            shares = divide_cores(nodes, ranks * replicas)
            has_quota = usable < sum(map(len, nodes))
            for share in shares[rank * replicas : (rank + 1) * replicas]:
                if len(share) >= (threads or 1) and self._take(frozenset().union(*share)):
                    return threads or (min(even_share, len(share)) if has_quota else len(share))
        return threads or even_share

    def release(self) -> None:
        self._undo.close()

    def _take(self, cpus: Collection[int]) -> bool:
        try:
            for cpu in sorted(cpus):
                self._undo.enter_context(socket.socket(socket.AF_UNIX)).bind(f"{_CLAIM}{cpu}")
            before = os.sched_getaffinity(0)
            _set_affinity(cpus)
        except OSError:  # another replica has one of them, or a sandbox forbids this
            self.release()
            return False
        self._undo.callback(_set_affinity, before)
        return True


def _split(items: Sequence[T], count: int) -> list[Sequence[T]]:
    bounds = (len(items) * part // count for part in range(count + 1))
    return [items[start:end] for start, end in pairwise(bounds)]


def _set_affinity(cpus: Collection[int]) -> None:
    """Of every thread, since each has its own, and any of them may start the kernels' threads."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
