"""What dividing a model among actors costs and gains on one host's CPU. See docs/parallelism.md."""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from typing import Any

import torch

from shoal.distributed import ParallelRank
from shoal.distributed.process_group import Rendezvous, RendezvousInfo, connect
from shoal.host import usable_cores
from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
from shoal.tools.bench import WORKLOADS, measure
from shoal.tools.local_server import local_server

HOST, HIDDEN, SUMS_IN_A_STEP = "127.0.0.1", 1024, 100
CORES = sorted(os.sched_getaffinity(0))
Shapes = dict[str, tuple[dict[str, Any], list[int]]]  # options, and the server's and client's cores
SAME_CORES: Shapes = {
    "tp=1": ({"threads": usable_cores()}, CORES),
    "tp=2": ({"tp": 2, "threads": usable_cores() // 2}, CORES),
    "ep=2": ({"ep": 2}, CORES),
}
CORE_FOR_EACH_STAGE: Shapes = {
    "one core": ({"threads": 1}, CORES[:1]),
    "pp=2": ({"pp": 2, "threads": 1}, CORES[:2]),
}


def sum_seconds(rendezvous: RendezvousInfo, rank: int) -> float:
    """The median time of one token's all-reduce between two ranks, within a recorded step."""
    kernels, x = CpuKernels(instruction_sets()[0], threads=1), torch.zeros(1, HIDDEN)
    group = connect(
        rendezvous, ParallelRank(tp=2, index=rank), kernels, HOST, HIDDEN, timeout_seconds=60
    )

    def step() -> torch.Tensor:
        for _ in range(SUMS_IN_A_STEP):
            group.all_reduce(x)
        return x

    replay, seconds = kernels.record(step), []
    for _ in range(1000 if rendezvous.segment_path else 30):
        began = time.perf_counter()
        replay()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) / SUMS_IN_A_STEP


def time_all_reduce() -> None:
    for name, is_shared in (("shared memory", True), ("Gloo", False)):
        place = Rendezvous(HOST, is_shared)
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            seconds = pool.starmap(sum_seconds, [(place.rendezvous, rank) for rank in (0, 1)])
        print(f"One token's all-reduce through {name}: {max(seconds) * 1e6:.1f} microseconds")


def time_shapes(model: str, shapes: Shapes, workloads: list[str], rounds: int) -> None:
    """Prints the first shape's time, and the others' speeds beside it."""
    base, *others = shapes
    seconds: dict[tuple[str, str], list[float]] = {(w, s): [] for w in workloads for s in shapes}
    for index in range(rounds):
        for shape in list(shapes)[:: -1 if index % 2 else 1]:
            options, cores = shapes[shape]
            os.sched_setaffinity(0, cores)
            with local_server({"model": model} | options) as server:
                for workload in workloads:
                    taken = measure(server.url, WORKLOADS[workload], seed=index).seconds
                    seconds[workload, shape].append(taken)
                    print(f"{workload} {shape}: {taken:.2f} s", file=sys.stderr)

    print(f"\n| Workload | {' | '.join(shapes)} |\n|{'---|' * (len(shapes) + 1)}")
    for workload in workloads:
        cells = [f"{statistics.median(seconds[workload, base]):.1f} s"]
        for shape in others:
            pairs = zip(seconds[workload, base], seconds[workload, shape], strict=True)
            speeds = [one / several for one, several in pairs]
            cells.append(
                f"{statistics.median(speeds):.0%} ({min(speeds):.0%} to {max(speeds):.0%})"
            )
        print(f"| `{workload}` | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3, help="with 0, only the all-reduce")
    parser.add_argument("--pipeline", action="store_true", help="two stages against one core")
    options = parser.parse_args()
    if not options.pipeline:
        time_all_reduce()
    if options.rounds:
        shapes = CORE_FOR_EACH_STAGE if options.pipeline else SAME_CORES
        time_shapes(options.model, shapes, options.workload or ["single", "crowd"], options.rounds)


if __name__ == "__main__":
    main()
