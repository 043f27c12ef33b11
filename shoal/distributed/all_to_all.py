"""Which rows travel between a token's owner and its experts' holders, and how many to each worker.

These are for exchanges that return a row for each choice.

Tokens go out in order of expert actor, then token. Results come back in order of holder, then
token, then choice. `holders` is the whole step's [tokens, chosen], and `own` a rank's block of it.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from shoal.distributed.base import ParallelRank

Selection = Tensor | slice


class ExchangePlan(ABC):
    """Says what each worker sends and receives in an expert layer's all-to-all."""

    def __init__(self, parallel: ParallelRank) -> None:
        self.parallel = parallel

    @abstractmethod
    def tokens_out(self, x: Tensor, own: Tensor) -> tuple[Tensor, list[int]]:
        """A rank's message, made of its own rows `x`, and the rows for each expert actor."""

    @abstractmethod
    def tokens_in(self, holders: Tensor) -> tuple[Selection, list[int]]:
        """The tokens that an expert actor gets, and how many from each rank."""

    @abstractmethod
    def results_out(self, holders: Tensor) -> tuple[Selection, list[int]]:
        """The choices that a holder answers, and how many to each rank."""

    @abstractmethod
    def results_in(self, own: Tensor) -> list[int]:
        """How many rows a rank gets from each holder."""

    @abstractmethod
    def result_rows(self, own: Tensor) -> Tensor:
        """Among those rows, the one for each of its choices."""


class SparseExchange(ExchangePlan):
    """For CPUs: an all-to-all of only the needed rows, which it reads the routing to count."""

    def tokens_out(self, x: Tensor, own: Tensor) -> tuple[Tensor, list[int]]:
        actors = torch.arange(self.parallel.ep)[:, None, None]
        is_wanted = (own == actors).any(dim=2)  # [actors, tokens]
        return x[is_wanted.nonzero()[:, 1]], is_wanted.sum(dim=1).tolist()

    def tokens_in(self, holders: Tensor) -> tuple[Selection, list[int]]:
        return self._counted(self._is_mine(holders).any(dim=1))

    def results_out(self, holders: Tensor) -> tuple[Selection, list[int]]:
        return self._counted(self._is_mine(holders))

    def results_in(self, own: Tensor) -> list[int]:
        return own.flatten().bincount(minlength=len(self.parallel.holders)).tolist()

    def result_rows(self, own: Tensor) -> Tensor:
        return own.flatten().argsort(stable=True).argsort()

    def _is_mine(self, holders: Tensor) -> Tensor:
        return holders == self.parallel.holders.index(self.parallel.index)

    def _counted(self, mask: Tensor) -> tuple[Tensor, list[int]]:
        return mask, [int(mask[block].numpy().sum()) for block in self.parallel.blocks(len(mask))]


class DenseExchange(ExchangePlan):
    """For accelerators: every row that might be needed, so that no size depends on the routing."""

    def tokens_out(self, x: Tensor, own: Tensor) -> tuple[Tensor, list[int]]:
        return x.repeat(self.parallel.ep, 1), [len(x)] * self.parallel.ep

    def tokens_in(self, holders: Tensor) -> tuple[Selection, list[int]]:
        return slice(None), self.parallel.block_sizes(len(holders))

    def results_out(self, holders: Tensor) -> tuple[Selection, list[int]]:
        tokens, chosen = holders.shape
        return slice(None), [size * chosen for size in self.parallel.block_sizes(tokens)]

    def results_in(self, own: Tensor) -> list[int]:
        return [own.numel()] * len(self.parallel.holders)

    def result_rows(self, own: Tensor) -> Tensor:
        choices = torch.arange(own.numel(), dtype=torch.int32, device=own.device)
        return own.flatten() * own.numel() + choices
