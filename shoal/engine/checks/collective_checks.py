"""Checks the collectives. That also makes their library connect, which it does on first use."""

import torch
from torch import Tensor

from shoal.distributed import Collectives
from shoal.distributed.torch_collectives import all_to_all
from shoal.engine.engine_spec import EngineSpec
from shoal.errors import ShoalError


def check_collectives(spec: EngineSpec, collectives: Collectives) -> None:
    """All workers call it together. A library's algorithm follows the size, so there are two."""
    parallel, hidden = spec.parallel, spec.model.hidden_size
    ranks, workers = range(parallel.tp), range(parallel.world_size)

    def values(worker: int, rows: int) -> Tensor:
        """Small enough that any type holds their sum exactly."""
        numbers = torch.arange(rows * hidden, device=spec.platform.device).view(rows, hidden)
        return (numbers // (worker + 1) % 3).to(spec.kernels.dtype)

    def expect(name: str, found: Tensor, right: Tensor) -> None:
        if not torch.equal(found, right):
            raise ShoalError(f"{collectives.name}'s {name} gave a wrong result at start-up")

    collectives.broadcast(own := values(parallel.index, 1))
    expect("broadcast", own, values(0, 1))
    ones = [1] * len(workers)
    received = all_to_all(values(parallel.index, 1).repeat(len(workers), 1), ones, ones)()
    expect("all-to-all", received, torch.cat([values(worker, 1) for worker in workers]))
    if not parallel.is_rank or parallel.tp == 1:
        return
    joined = collectives.join_columns(values(parallel.index, 1), [hidden] * parallel.tp)
    expect("all-gather", joined, torch.cat([values(rank, 1) for rank in ranks], dim=1))
    for rows in (1, spec.step_tokens):
        collectives.all_reduce(total := values(parallel.index, rows))
        expect(
            "all-reduce", total, sum((values(rank, rows) for rank in ranks[1:]), values(0, rows))
        )
