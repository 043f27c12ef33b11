"""Checks the collectives. That also makes their library connect, which it does on first use."""

from functools import partial

import torch
from torch import Tensor

from shoal.distributed import Collectives, ParallelRank
from shoal.distributed.symmetric_memory import ONE_SHOT_BYTES, SymmetricMemory
from shoal.distributed.torch_collectives import DistributedCollectives, all_to_all
from shoal.engine.engine_spec import EngineSpec
from shoal.errors import ShoalError
from shoal.kernels import Kernels


def check_collectives(spec: EngineSpec, collectives: Collectives) -> None:
    """All workers call it together. A library's algorithm follows the size, so there are two."""
    parallel, hidden = spec.parallel, spec.model.hidden_size
    ranks, workers = range(parallel.tp), range(parallel.members)

    def values(worker: int, rows: int) -> Tensor:
        """Small enough that any type holds their sum exactly."""
        numbers = torch.arange(rows * hidden, device=spec.platform.device).view(rows, hidden)
        return (numbers // (worker + 1) % 3).to(spec.kernels.dtype)

    def expect(name: str, found: Tensor, right: Tensor) -> None:
        if not torch.equal(found, right):
            library = spec.platform.collectives
            raise ShoalError(f"{library}'s {name} gave a wrong result at start-up")

    collectives.broadcast(own := values(parallel.index, 1))
    expect("broadcast", own, values(0, 1))
    ones = [1] * len(workers)
    received = all_to_all(values(parallel.worker, 1).repeat(len(workers), 1), ones, ones)
    expect("all-to-all", received, torch.cat([values(worker, 1) for worker in workers]))
    if not parallel.is_rank or parallel.tp == 1:
        return
    symmetric = collectives.symmetric if isinstance(collectives, DistributedCollectives) else None
    if symmetric and symmetric.is_open:
        for dtype in dict.fromkeys([spec.kernels.dtype, torch.float32]):  # the embedding's is fp32
            check_symmetric_memory(symmetric, spec.kernels, parallel, dtype)
    joined = collectives.join_columns(values(parallel.index, 1), [hidden] * parallel.tp)
    expect("all-gather", joined, torch.cat([values(rank, 1) for rank in ranks], dim=1))
    for rows in (1, spec.step_tokens):
        collectives.all_reduce(total := values(parallel.index, rows))
        expect(
            "all-reduce", total, sum((values(rank, rows) for rank in ranks[1:]), values(0, rows))
        )


def check_symmetric_memory(
    memory: SymmetricMemory, kernels: Kernels, parallel: ParallelRank, dtype: torch.dtype
) -> None:
    """All ranks call it together. It closes on all of them if a sum is wrong on any.

    Each kernel runs eagerly, and then from a graph on new values. A sum must have the bits of
    adding in order of rank, which exact kernels rely on.
    """
    summed_in = memory.summed_in(dtype)

    def check(size: int, *, in_graph: bool) -> None:
        generator = torch.Generator().manual_seed(size + in_graph)
        parts = torch.randn(parallel.tp, 1, size // summed_in.itemsize, generator=generator)
        first, *others = parts.to(dtype).to(summed_in)
        x = torch.zeros_like(first, dtype=dtype, device=kernels.device)

        def step() -> Tensor:
            memory.all_reduce(x)
            return x

        run = kernels.record(step) if in_graph else step
        x.copy_(parts[parallel.index])
        if not torch.equal(run().cpu(), sum(others, start=first).to(dtype)):
            raise ShoalError(f"a sum of {size} bytes was wrong{' in a graph' * in_graph}")

    for size in sorted({ONE_SHOT_BYTES, memory.most_bytes}):
        for in_graph in sorted({False, kernels.captures_graphs}):
            if memory.is_open:
                memory.attempt(partial(check, size, in_graph=in_graph))
