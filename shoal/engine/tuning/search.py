"""The search for one kernel's fastest tile at one size. It runs in a check's child process."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shoal.engine.checks.findings import Finding, Verdict
from shoal.engine.checks.kernel_checks import Check
from shoal.engine.tuning.workloads import MATMULS, AttentionWorkload, MatmulWorkload, Workload
from shoal.kernels import Kernels
from shoal.kernels.triton.kernels import TritonKernels
from shoal.kernels.triton.tile_table import Tile

_LEAST_GAIN = 1.03  # a smaller one may be noise
_MOST_MOVES = 3
_ROUNDS, _ROUND_SECONDS = 5, 5e-4
# Of a row's error against the usual tile. The start-up check then judges the winner more strictly.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class TileSearch:
    """Climbs from the usual tile to ever faster neighbours, and gives the kernels the last."""

    check: Check  # whose kernel and sizes are meant
    tokens: int
    routed: int = 1  # the experts that tokens choose among, on all workers

    @property
    def name(self) -> str:
        return f"{self.check.label}, {self.tokens} tokens"

    def run(self, kernels: Kernels, _dtype: torch.dtype) -> Finding:
        assert isinstance(kernels, TritonKernels)
        return Finding.of(self.name, partial(self._climb, kernels))

    def workload(self, kernels: TritonKernels) -> Workload:
        if self.check.name in MATMULS:
            return MatmulWorkload(kernels, self.check, self.tokens, self.routed)
        return AttentionWorkload(kernels, self.check, self.tokens)

    def _climb(self, kernels: TritonKernels) -> tuple[Verdict, str]:
        workload = self.workload(kernels)
        best, gain, tried = workload.usual, 1.0, {workload.usual}
        expected = [call(kernels) for call in workload.calls[:2]]
        is_right = partial(_is_right, kernels, workload, expected)
        for _ in range(_MOST_MOVES):
            fresh = [tile for tile in workload.neighbours(best) if tile not in tried]
            tried.update(fresh)
            # Threads compile side by side. The interpreter allows only one.
            threads = 1 if kernels.chip.is_interpreter else min(torch.get_num_threads(), 8)
            with ThreadPoolExecutor(threads) as pool:
                verdicts = list(pool.map(is_right, fresh))
            rivals = [tile for tile, is_sound in zip(fresh, verdicts, strict=True) if is_sound]
            if not rivals:
                break
            to_beat, *times = _seconds(kernels, workload, [best, *rivals])
            if min(times) * _LEAST_GAIN > to_beat:
                break
            best, gain = rivals[times.index(min(times))], gain * to_beat / min(times)
        if best != workload.usual:
            kernels.tuned_tiles[workload.name] = best
        return "ok", f"{best or 'torch'} is the fastest of {len(tried)}, by {gain:.2f} times"


def _is_right(
    kernels: TritonKernels, workload: Workload, expected: list[Tensor], tile: Tile
) -> bool:
    trial = kernels.with_tiles({workload.name: tile})
    kernels.platform.module.synchronize()  # which gives this thread the device's context
    for call, usual in zip(workload.calls, expected, strict=False):
        try:
            result = call(trial)
        except Exception:  # it didn't compile, or needs more shared memory than there is
            return False
        error = (result - usual).norm(dim=1, dtype=torch.float32)
        allowed = 0 if kernels.is_exact else _TOLERANCE * usual.norm(dim=1, dtype=torch.float32)
        if not (error <= allowed).all():
            return False
    return True


def _seconds(kernels: TritonKernels, workload: Workload, tiles: Sequence[Tile]) -> list[float]:
    """The tiles take turns, since the chip's clock drifts."""

    def recorded(tile: Tile) -> Callable[[], Tensor]:
        trial, (*others, last) = kernels.with_tiles({workload.name: tile}), workload.calls

        def step() -> Tensor:
            for call in others:
                call(trial)
            return last(trial)

        return trial.record(step)

    def timed(replay: Callable[[], Tensor], repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            replay()
        kernels.platform.module.synchronize()
        return time.perf_counter() - began

    replays = list(map(recorded, tiles))
    repeats = int(_ROUND_SECONDS / min([timed(replay, 1) for replay in replays])) + 1
    rounds = [[timed(replay, repeats) for replay in replays] for _ in range(_ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))
