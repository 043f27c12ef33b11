"""Collectives among CPU processes on one host: native calls, like the kernels around them."""

import math
from collections.abc import Sequence
from itertools import cycle

import torch
from torch import Tensor

from shoal.distributed.base import Collectives, ParallelRank
from shoal.distributed.shm_segment import Segment
from shoal.kernels.cpu._native import Channel
from shoal.kernels.cpu.kernels import CpuKernels


class SharedMemoryCollectives(Collectives):
    """Collectives through shared memory, which can be part of a recorded CPU step."""

    def __init__(
        self,
        parallel: ParallelRank,
        kernels: CpuKernels,
        segment: Segment,
        most_values: int,
        timeout_seconds: float,
    ) -> None:
        """`most_values` bounds the size of any tensor but those of `all_reduce`."""
        super().__init__(parallel)
        self._kernels, self._segment, self._most_values = kernels, segment, most_values
        self._channels: list[Channel] = []

        def open_channel(senders: Sequence[int], receivers: Sequence[int]) -> int:
            slot_bytes = 4 * most_values + 64
            self._channels.append(segment.open(senders, receivers, slot_bytes, timeout_seconds))
            return self._channels[-1].address

        by_stage = []
        for workers in parallel.stages:
            ranks, pool = workers[: parallel.tp], workers[parallel.tp :]
            routes = [
                (ranks, ranks),
                (workers[:1], workers[1:]),
                (ranks, pool),
                (pool or ranks, ranks),
            ]
            by_stage.append([open_channel(*route) for route in routes])
        own = by_stage[parallel.stage]
        self._among_ranks, self._from_first, self._to_pool, self._from_holders = own
        for sender, receiver in parallel.links:
            # A channel holds two messages. All the steps in flight may wait for the first stage.
            count = math.ceil(parallel.pp / 2) if receiver < parallel.tp else 1
            link = cycle([open_channel([sender], [receiver]) for _ in range(count)])
            if parallel.worker == sender:
                self._to_next_stage = link
            elif parallel.worker == receiver:
                self._from_stage_before = link

    @property
    def name(self) -> str:
        return "shared memory"

    def all_reduce(self, x: Tensor) -> None:
        for part in x.view(-1).split(self._most_values):  # an image's patches may be more
            self._kernels.call("all_reduce", self._among_ranks, part, part.numel())

    def join_columns(self, x: Tensor, widths: Sequence[int], *, everywhere: bool = True) -> Tensor:
        is_wanted = everywhere or not self.parallel.index
        out = self._kernels.empty(x.dtype, len(x), sum(widths)) if is_wanted else None
        self._kernels.call("join", self._among_ranks, x, out, *x.shape, sum(widths))
        return x if out is None else out

    def join_rows(self, own: Tensor, tokens: int) -> Tensor:
        out = self._kernels.empty(own.dtype, tokens, own.shape[1])
        self._kernels.call("join", self._among_ranks, own, out, 1, own.numel(), out.numel())
        return out

    def broadcast(self, x: Tensor) -> None:
        self._kernels.call("broadcast", self._from_first, x, x.numel())

    def send_to_next_stage(self, x: Tensor) -> None:
        self._kernels.call("post", next(self._to_next_stage), x, x.numel())

    def receive_from_stage_before(self, out: Tensor) -> None:
        self._kernels.call("broadcast", next(self._from_stage_before), out, out.numel())

    def send_tokens(self, x: Tensor, holders: Tensor) -> None:
        own = x[self.parallel.blocks(len(x))[self.parallel.index]]
        self._kernels.call("post", self._to_pool, own, own.numel())

    def receive_tokens(self, holders: Tensor, width: int) -> Tensor:
        tokens, chosen = holders.shape
        out = self._kernels.empty(torch.float32, tokens, width)
        block = self.parallel.blocks(tokens)[0]
        sizes = (tokens, width, chosen, block.stop)
        self._kernels.call("receive_tokens", self._to_pool, holders, out, *sizes)
        return out

    def send_results(self, rows: Tensor, places: Tensor, holders: Tensor) -> None:
        self._kernels.call("send_results", self._from_holders, rows, places, holders, *rows.shape)

    def receive_results(self, holders: Tensor, width: int) -> tuple[Tensor, Tensor]:
        own, chosen = self.parallel.blocks(len(holders))[self.parallel.index], holders.shape[1]
        places = self._kernels.empty(torch.int32, own.stop - own.start, chosen)
        rows = self._kernels.empty(torch.float32, places.numel(), width)
        sizes = (own.start * chosen, own.stop * chosen, width)
        self._kernels.call("receive_results", self._from_holders, holders, rows, places, *sizes)
        return rows, places

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
