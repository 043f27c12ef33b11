"""How fast a device can go, by plain PyTorch: what Shoal's own speed is measured against."""

import time
from collections.abc import Callable

import torch

from shoal.kernels.platforms import Platform


def memory_bandwidth(platform: Platform) -> float:
    """In bytes a second: the better of a read, and a copy's reads and writes together."""
    size = 1 << (26 if platform.device_type == "cpu" else 28)  # far more than any cache
    source, target = torch.empty(2, size, device=platform.device).uniform_()
    read, copy = _seconds(platform, source.sum), _seconds(platform, lambda: target.copy_(source))
    return size * 4 * max(1 / read, 2 / copy)


def arithmetic_rate(platform: Platform, dtype: torch.dtype) -> float:
    """In floating-point operations a second, on a large product of random matrices."""
    size = 1024 if platform.device_type == "cpu" else 8192
    a, b = torch.randn(2, size, size, dtype=dtype, device=platform.device)
    return 2 * size**3 / _seconds(platform, lambda: a @ b.T)


def _seconds(platform: Platform, work: Callable[[], object], repeats: int = 5) -> float:
    """For one call, in the best of several rounds."""
    rounds = []
    for _ in range(4):
        platform.module.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        platform.module.synchronize()
        rounds.append((time.perf_counter() - began) / repeats)
    return min(rounds)
