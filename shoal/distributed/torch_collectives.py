"""Collectives over `torch.distributed`: NCCL or its like on accelerators, and Gloo between hosts.

Nearly all are one all-to-all. Each ends on the device before the next begins, so a worker never has
two communicators in flight, which could deadlock. The exception is a send to the next pipeline
stage, which has its own communicator and goes on beside the next step.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.distributed.all_to_all import DenseExchange, SparseExchange
from shoal.distributed.base import Collectives, ParallelRank
from shoal.distributed.symmetric_memory import SymmetricMemory
from shoal.kernels.base import Kernels

_MOST_GATHERED_VALUES = 1 << 18  # past this, a sum takes two exchanges, which move less


def all_to_all(
    rows: Tensor,
    sent: Sequence[int],
    expected: Sequence[int],
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Send `sent[m]` of the rows to worker m, and receive `expected[m]` from it."""
    received = rows.new_empty(sum(expected), *rows.shape[1:])
    dist.all_to_all_single(received, rows, list(expected), list(sent), group)
    return received


class DistributedCollectives(Collectives):
    """Collectives on NCCL or Gloo. A public method only allocates, as a CPU replays the rest."""

    def __init__(
        self, parallel: ParallelRank, kernels: Kernels, timeout_seconds: timedelta
    ) -> None:
        super().__init__(parallel)
        self._kernels, platform = kernels, kernels.platform
        self._plan = (DenseExchange if platform.is_accelerator else SparseExchange)(parallel)

        def groups(members: Iterable[Sequence[int]]) -> list[Any]:
            """Every worker must help to make each group, even one that it isn't in."""
            return [dist.new_group(list(each), timeout_seconds) for each in members]

        self._stage = self._ranks = dist.group.WORLD
        if parallel.pp > 1:
            self._stage = self._ranks = groups(parallel.stages)[parallel.stage]
        if parallel.ep:
            self._ranks = groups(each[: parallel.tp] for each in parallel.stages)[parallel.stage]
        self._links = groups(parallel.links)
        self._sending = deque[dist.Work]()
        self._results: Tensor | None = None  # between `send_results` and `receive_results`
        self.symmetric: SymmetricMemory | None = None
        if platform.has_symmetric_memory and parallel.is_rank and parallel.tp > 1:
            assert self._ranks
            self.symmetric = SymmetricMemory(self._ranks, kernels)
            self.symmetric.open()

    @property
    def name(self) -> str:
        is_symmetric = bool(self.symmetric and self.symmetric.is_open)
        return self._kernels.platform.collectives + " and symmetric memory" * is_symmetric

    def all_reduce(self, x: Tensor) -> None:
        add_up: Callable[[Tensor], object] = partial(dist.all_reduce, group=self._ranks)
        if self.symmetric and self.symmetric.takes(x):
            add_up = self.symmetric.all_reduce
        elif self._kernels.is_exact:
            add_up = self._add_in_order
        self._kernels.on_host(add_up, x)

    def join_columns(self, x: Tensor, widths: Sequence[int], *, everywhere: bool = True) -> Tensor:
        takers = self.parallel.tp if everywhere else 1
        is_taker = self.parallel.index < takers
        sent = [x.numel() * (rank < takers) for rank in range(self.parallel.tp)]
        expected = [len(x) * width * is_taker for width in widths]

        def join(x: Tensor, out: Tensor) -> None:
            parts = all_to_all(x.flatten().repeat(takers), sent, expected, self._ranks)
            if is_taker:
                torch.cat([part.view(len(x), -1) for part in parts.split(expected)], 1, out=out)

        out = self._kernels.empty(x.dtype, len(x), sum(widths)) if is_taker else x
        self._kernels.on_host(join, x, out)
        return out

    def join_rows(self, own: Tensor, tokens: int) -> Tensor:
        out = self._kernels.empty(own.dtype, tokens, own.shape[1])
        self._kernels.on_host(self._join_rows, own, out)
        return out

    def broadcast(self, x: Tensor) -> None:
        self._kernels.on_host(partial(dist.broadcast, group=self._stage, group_src=0), x)

    def send_to_next_stage(self, x: Tensor) -> None:
        """Each rank sends only its own block, since the link between stages may be slow."""
        worker = self.parallel.worker
        if len(self._sending) > self.parallel.pp:  # so it has arrived, as its step has ended
            self._sending.popleft().wait()
        if len(own := self._own(x)):
            work = dist.isend(own.clone(), self.parallel.links[worker][1], self._links[worker])
            assert work
            self._sending.append(work)

    def receive_from_stage_before(self, out: Tensor) -> None:
        sender = self.parallel.stages[self.parallel.stage - 1][self.parallel.index]
        if len(own := self._own(out)):
            dist.recv(own, sender, self._links[sender])
        if self.parallel.tp > 1:
            self._join_rows(own, out)

    def send_routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._kernels.on_host(self._send_routed, x, ids, weights)

    def receive_routed(self, tokens: int, width: int, chosen: int) -> tuple[Tensor, Tensor, Tensor]:
        empty = self._kernels.empty
        x = empty(self._kernels.dtype, tokens, width)
        ids, weights = empty(torch.int32, tokens, chosen), empty(torch.float32, tokens, chosen)
        self._kernels.on_host(self._receive_routed, x, ids, weights)
        return x, ids, weights

    def send_sums(self, sums: Tensor) -> None:
        self._kernels.on_host(self._send_sums, sums)

    def receive_sums(self, tokens: int, width: int, shared: Tensor | None) -> Tensor:
        kernels, parallel = self._kernels, self.parallel
        adds_all = self._ranks_add_all(tokens * width)
        own = slice(0, tokens) if adds_all else parallel.blocks(tokens)[parallel.index]
        places = kernels.empty(torch.int32, own.stop - own.start, parallel.ep)
        ones = kernels.empty(torch.float32, *places.shape)
        rows = kernels.empty(kernels.dtype, places.numel(), width)
        kernels.on_host(self._receive_sums, rows, places, ones)
        total = kernels.combine(rows, places, ones, None if shared is None else shared[own])
        return total if adds_all else self.join_rows(total, tokens)

    def send_tokens(self, x: Tensor, holders: Tensor) -> None:
        self._kernels.on_host(self._send_tokens, x, holders)

    def receive_tokens(self, holders: Tensor, width: int) -> Tensor:
        out = self._kernels.empty(self._kernels.dtype, len(holders), width)
        self._kernels.on_host(self._receive_tokens, holders, out)
        return out

    def send_results(self, rows: Tensor, places: Tensor, holders: Tensor) -> None:
        self._kernels.on_host(self._send_results, rows, places, holders)

    def receive_results(self, holders: Tensor, width: int) -> tuple[Tensor, Tensor]:
        places = self._kernels.empty(torch.int32, *self._own(holders).shape)
        rows = self._kernels.empty(self._kernels.dtype, places.numel(), width)
        self._kernels.on_host(self._receive_results, holders, rows, places)
        return rows, places

    def _add_in_order(self, x: Tensor) -> None:
        """The library's own order of adding varies with the message's size."""
        tp = self.parallel.tp
        if is_small := x.numel() * tp <= _MOST_GATHERED_VALUES:
            rows, sent = x.repeat(tp, 1), [len(x)] * tp
        else:
            rows, sent = x, self.parallel.block_sizes(len(x))
        own = sent[self.parallel.index]
        first, *others = all_to_all(rows, sent, [own] * tp, self._ranks).view(tp, own, x.shape[1])
        total = sum(others, start=first.float())
        if is_small:
            x.copy_(total)
        else:
            self._join_rows(total.to(x.dtype), x)

    def _join_rows(self, own: Tensor, out: Tensor) -> None:
        tp, sizes = self.parallel.tp, self.parallel.block_sizes(len(out))
        dist.all_to_all_single(out, own.repeat(tp, 1), sizes, [len(own)] * tp, self._ranks)

    def _send_routed(self, *parts: Tensor) -> None:
        """In one message, with each token's parts side by side as bytes."""
        ep, own = self.parallel.ep, [self._own(part.view(torch.uint8)) for part in parts]
        rows = torch.cat([part.expand(ep, -1, -1) for part in own], dim=2)
        self._send_across(rows.flatten(0, 1), [len(own[0])] * ep)

    def _receive_routed(self, *parts: Tensor) -> None:
        octets = [part.view(torch.uint8) for part in parts]
        tokens, widths = len(parts[0]), [part.shape[1] for part in octets]
        rows = octets[0].new_empty(tokens, sum(widths))
        self._receive_across(rows, self.parallel.block_sizes(tokens))
        for part, received in zip(octets, rows.split(widths, dim=1), strict=True):
            part.copy_(received)

    def _ranks_add_all(self, values: int) -> bool:
        """Whether every rank gets all the tokens' sums, which spares a small step the gather."""
        return self.parallel.tp == 1 or values * self.parallel.ep <= _MOST_GATHERED_VALUES

    def _send_sums(self, sums: Tensor) -> None:
        tp = self.parallel.tp
        if tp > 1 and self._ranks_add_all(sums.numel()):
            self._send_across(sums.repeat(tp, 1), [len(sums)] * tp)
        else:
            self._send_across(sums, self.parallel.block_sizes(len(sums)))

    def _receive_sums(self, rows: Tensor, places: Tensor, ones: Tensor) -> None:
        """The last two are for `Kernels.combine`, and are filled while the actors still work."""
        tokens, ep = places.shape
        places.copy_(torch.arange(tokens * ep, device=rows.device).view(ep, tokens).T)
        ones.fill_(1)
        self._receive_across(rows, [tokens] * ep)

    def _send_tokens(self, x: Tensor, holders: Tensor) -> None:
        self._send_across(*self._plan.tokens_out(self._own(x), self._own(holders)))

    def _receive_tokens(self, holders: Tensor, out: Tensor) -> None:
        wanted, expected = self._plan.tokens_in(holders)
        out[wanted] = self._receive_across(out.new_empty(sum(expected), out.shape[1]), expected)

    def _send_results(self, rows: Tensor, places: Tensor, holders: Tensor) -> None:
        mine, sent = self._plan.results_out(holders)
        rows = rows.index_select(0, places[mine].flatten())
        if self.parallel.ep:
            self._send_across(rows, sent)
        else:
            expected = self._plan.results_in(self._own(holders))
            self._results = all_to_all(rows, sent, expected, self._ranks)

    def _receive_results(self, holders: Tensor, rows: Tensor, places: Tensor) -> None:
        results, self._results, own = self._results, None, self._own(holders)
        if results is None:
            expected = self._plan.results_in(own)
            results = self._receive_across(rows.new_empty(sum(expected), rows.shape[1]), expected)
        torch.index_select(results, 0, self._plan.result_rows(own), out=rows)
        torch.arange(places.numel(), out=places.view(-1))

    def _send_across(self, rows: Tensor, sent: list[int]) -> None:
        """From a rank to each expert actor, or from an expert actor to each rank."""
        nothing, none = rows.new_empty(0, rows.shape[1]), [0] * self.parallel.world_size
        dist.all_to_all_single(nothing, rows, none, self._across(sent), self._stage)

    def _receive_across(self, out: Tensor, expected: list[int]) -> Tensor:
        nothing, none = out.new_empty(0, out.shape[1]), [0] * self.parallel.world_size
        dist.all_to_all_single(out, nothing, self._across(expected), none, self._stage)
        return out

    def _across(self, counts: list[int]) -> list[int]:
        """Counts for the workers of the other kind, as counts for all."""
        none = [0] * (self.parallel.world_size - len(counts))
        return none + counts if self.parallel.is_rank else counts + none

    def _own(self, rows: Tensor) -> Tensor:
        return rows[self.parallel.blocks(len(rows))[self.parallel.index]]
