"""Times one operation beside another way to do it, and beside the device's measured ceilings."""

import statistics
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from shoal.engine.checks.findings import Verdict
from shoal.kernels import Kernels
from shoal.tools.ceilings import arithmetic_rate, memory_bandwidth

Work = Callable[[], Tensor]


def seconds_in_a_graph(kernels: Kernels, works: Sequence[Work]) -> float:
    """For each of them, on average."""
    return seconds(kernels, kernels.record(lambda: [work() for work in works][-1])) / len(works)


def seconds(kernels: Kernels, work: Work) -> float:
    """The median of five rounds, after one that warms up."""
    rounds, repeats = [], 1 if kernels.platform.device_type == "cpu" else 8
    for _ in range(2 if repeats == 1 else 6):
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        kernels.platform.module.synchronize()
        rounds.append((time.perf_counter() - began) / repeats)
    return statistics.median(rounds[1:])


class Ceilings:
    """The device's rates, which say how near a time is to the least that is possible."""

    def __init__(self, kernels: Kernels) -> None:
        self._bandwidth = memory_bandwidth(kernels.platform)
        self._rate = arithmetic_rate(kernels.platform, kernels.dtype)

    def describe(
        self, ours: float, others: dict[str, float], read: float, operations: float
    ) -> tuple[Verdict, str]:
        """The times are in seconds, and `read` is in bytes."""
        floors = {
            "memory bandwidth": read / self._bandwidth,
            "the bf16 matmul rate": operations / self._rate,
        }
        limit = max(floors, key=floors.__getitem__)
        ratios = [f"{theirs / ours:.2f} times as fast as {name}" for name, theirs in others.items()]
        share = f"{floors[limit] / ours:.0%} of {limit}"
        return "", ", ".join([f"{ours * 1e6:8.0f} µs", *ratios, share])
