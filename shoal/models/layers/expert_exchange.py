"""How tokens reach experts on other workers, and how their results are added up."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from shoal.kernels.arguments import Dispatch
from shoal.models.layers.builder import LayerBuilder

Bank = Callable[[Tensor, Tensor], Dispatch]  # from tokens and their slots here, to results


class ExpertExchange(ABC):
    """One layer's. Every rank has all the step's tokens, and has routed them."""

    adds_partial_sums = False  # if so, `combine` takes each rank's own part of `shared`

    def __init__(
        self, build: LayerBuilder, bank: Bank | None, tables: Tensor, width: int, chosen: int
    ) -> None:
        """`tables` are for `Kernels.look_up`: each choice's holder, and its slot here."""
        self.kernels, self.collectives = build.kernels, build.collectives
        self.parallel, self.width, self.chosen = build.parallel, width, chosen
        self._bank, self._tables = bank, tables

    @abstractmethod
    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """As `ExpertHost.dispatch`."""

    @abstractmethod
    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        """As `ExpertHost.combine`."""

    def _holders(self, ids: Tensor) -> Tensor:
        return self.kernels.look_up(ids, self._tables[0])

    def _compute(self, x: Tensor, ids: Tensor) -> Dispatch:
        assert self._bank
        return self._bank(x, self.kernels.look_up(ids, self._tables[1]))


class ActorExchange(ExpertExchange):
    """One that expert actors can take part in."""

    @abstractmethod
    def serve(self, tokens: int) -> None:
        """An expert actor's answer to the ranks' `dispatch`."""


class SumOnRanks(ExpertExchange):
    """No token travels. Each rank adds up its own experts' results, and one all-reduce follows."""

    adds_partial_sums = True

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return self._compute(x, ids)

    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        total = self.kernels.combine_held(Dispatch(*sent), weights, shared)
        self.collectives.all_reduce(total)
        return total


class SumOnActors(ActorExchange):
    """Each expert actor gets every token once, and returns one row for it."""

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        self.collectives.send_routed(x, ids, weights)
        return ()

    def serve(self, tokens: int) -> None:
        x, ids, weights = self.collectives.receive_routed(tokens, self.width, self.chosen)
        self.collectives.send_sums(self.kernels.combine_held(self._compute(x, ids), weights))

    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        return self.collectives.receive_sums(len(weights), self.width, shared)


class SumOnOwners(ActorExchange):
    """Each choice's result returns on its own to the rank that owns its token.

    That moves the most, but where an expert is makes no difference to any bit.
    """

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        if has_actors := self.parallel.ep > 0:
            self.collectives.broadcast(ids)  # expert actors have no router
        holders = self._holders(ids)
        if has_actors:
            self.collectives.send_tokens(x, holders)
        else:
            self._answer(x, ids, holders)
        return (holders,)

    def serve(self, tokens: int) -> None:
        ids = self.kernels.empty(torch.int32, tokens, self.chosen)
        self.collectives.broadcast(ids)
        holders = self._holders(ids)
        self._answer(self.collectives.receive_tokens(holders, self.width), ids, holders)

    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        own = self.parallel.blocks(len(weights))[self.parallel.index]
        rows, places = self.collectives.receive_results(sent[0], self.width)
        total = self.kernels.combine(
            rows, places, weights[own], None if shared is None else shared[own]
        )
        return self.collectives.join_rows(total, len(weights)) if self.parallel.tp > 1 else total

    def _answer(self, x: Tensor, ids: Tensor, holders: Tensor) -> None:
        rows, _, places = self._compute(x, ids)
        self.collectives.send_results(rows, places, holders)


def choose_exchange(build: LayerBuilder) -> type[ExpertExchange]:
    """A holder's sum depends on which experts it has, so exact kernels allow it only if none moves.

    On a CPU, shared memory returns each choice, and Gloo must give the same bits.
    """
    kernels = build.kernels
    if kernels.is_exact and (build.spare_experts or not kernels.platform.is_accelerator):
        return SumOnOwners
    return SumOnActors if build.parallel.ep else SumOnRanks
