"""Where a layer's experts are: all on this rank, or spread over the ranks or the expert pool."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from shoal.distributed.torch_collectives import all_to_all
from shoal.errors import ShoalError
from shoal.kernels.arguments import Dispatch
from shoal.models.config import Experts, ModelConfig
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.expert_exchange import ActorExchange, choose_exchange
from shoal.models.layers.expert_map import ExpertMap
from shoal.models.lora.bank import ExpertsLora
from shoal.models.sharding import Shard


class ExpertHost(Protocol):
    """Runs a layer's experts. Between the two calls, tokens may be away on other devices."""

    adds_partial_sums: bool  # if so, `combine` takes each rank's own part of `shared`

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """Send each token to its experts, and return what `combine` needs."""

    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        """`shared`, plus each token's results by their weights."""


def as_stored(config: ModelConfig, build: LayerBuilder, index: int) -> tuple[Experts, str]:
    """A layer's experts, and their block's name. transformers can also save its names in memory."""
    assert config.experts
    experts, layer = config.experts, f"model.layers.{index}"
    for block, router in (("mlp", "gate"), ("block_sparse_moe", "router")):
        is_other = (block, router) != (experts.block, experts.router)
        if is_other and build.has(f"{layer}.{block}.{router}.weight", usually=False):
            experts = replace(experts, block=block, router=router, stacked=Experts.stacked)
    return experts, f"{layer}.{experts.block}"


def _add_lora(
    config: ModelConfig, build: LayerBuilder, index: int, held: range, capacity: int
) -> ExpertsLora | None:
    experts, name = as_stored(config, build, index)
    if not ((adapters := build.adapters_for(name)) and adapters.sizes.has_experts):
        return None
    if build.spare_experts:
        raise ShoalError("redundant_experts can't be used with adapters of routed experts")
    module, hidden = build.spell(f"{name}.experts"), experts.latent_width or config.hidden_size
    return adapters.add_experts(module, experts, hidden, held, capacity)


class ExpertBank:
    """`capacity` slots for experts' weights. The first are loaded with the `held` ones."""

    def __init__(
        self, config: ModelConfig, build: LayerBuilder, index: int, held: range, capacity: int
    ) -> None:
        experts, name = as_stored(config, build, index)
        count, width, hidden = (
            experts.count,
            experts.width,
            experts.latent_width or config.hidden_size,
        )
        self.kernels, self.capacity, matrices = build.kernels, capacity, build.matrices
        self.activation = build.activation(config.activation)
        self.lora = _add_lora(config, build, index, held, capacity)
        # The projections into an expert run as one matmul.
        shapes = [(count, (len(experts.projections) - 1) * width, hidden), (count, hidden, width)]
        stacks = {
            f"{name}.{part}": shape for part, shape in zip(experts.stacked, shapes, strict=True)
        }
        self.biases = [
            build.stacked_bias(f"{stack}_bias", shape[:2], held, capacity)
            if experts.has_biases
            else None
            for stack, shape in stacks.items()
        ]
        if experts.is_transposed or build.has(next(iter(stacks)), usually=experts.is_stacked):
            self.weights = [
                matrices.stored_stack(stack, shape, held, capacity, experts.is_transposed)
                for stack, shape in stacks.items()
            ]
            return
        names = [[f"{name}.experts.{e}.{p}" for p in experts.projections] for e in range(count)]
        inner, outer = Shard.of(width), Shard.of(hidden)
        self.weights = [
            matrices.stack(
                outer, [dict.fromkeys(own[:-1], inner) for own in names], held, capacity
            ),
            matrices.stack(inner, [{own[-1]: outer} for own in names], held, capacity),
        ]
        for *into, down in (names[expert] for expert in held):
            for module, size in (dict.fromkeys(into, width) | {down: hidden}).items():
                matrices.allow_zero_bias(module, size)

    def __call__(self, x: Tensor, slots: Tensor) -> Dispatch:
        """A result for each choice of a slot here."""
        sent = self.kernels.dispatch(x, slots, self.capacity)
        adapters = self.lora.row_slots(slots, sent.places) if self.lora else None

        def multiply(index: int, rows: Tensor) -> Tensor:
            weight, bias = self.weights[index], self.biases[index]
            out = self.kernels.grouped_linear(rows, weight, sent.starts, bias)
            if self.lora and adapters is not None:
                self.lora.add(index, rows, adapters, out)
            return out

        return sent._replace(rows=multiply(1, self.activation(multiply(0, sent.rows))))

    def memory(self, slot: int) -> list[Tensor]:
        parts = [part for each in self.weights for part in self.kernels.matrix_memory(each, slot)]
        return parts + [bias[slot] for bias in self.biases if bias is not None]


class LocalExperts:
    """A layer's experts, all on this worker."""

    adds_partial_sums = False

    def __init__(self, config: ModelConfig, build: LayerBuilder, index: int) -> None:
        assert config.experts
        count = config.experts.count
        self.kernels = build.kernels
        self.bank = ExpertBank(config, build, index, range(count), count)

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return self.bank(x, ids)

    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        rows, _, places = sent
        return self.kernels.combine(rows, places, weights, shared)


class ParallelExperts:
    """A layer's experts, spread over workers, between which they can move."""

    def __init__(self, config: ModelConfig, build: LayerBuilder, index: int) -> None:
        assert config.experts
        self.kernels = build.kernels
        self.parallel = build.parallel
        count = config.experts.count
        holders = len(self.parallel.holders)
        holder = self.parallel.holder
        self.map = self._loaded_map = ExpertMap.in_order(count, holders, build.spare_experts)
        self.bank = None
        if holder is not None:
            # With fewer experts than holders, one without any keeps a slot that is never used.
            held = Shard.even(count, holders, holder).own
            capacity = len(self.map.slots[holder]) or 1
            self.bank = ExpertBank(config, build, index, held, capacity)
        else:
            _add_lora(config, build, index, range(0), 0)  # so that it can check an adapter's shapes
        self.tables = self._tables()
        sizes = (config.experts.latent_width or config.hidden_size, config.experts.routing.chosen)
        self._exchange = choose_exchange(build)(build, self.bank, self.tables, *sizes)
        self.adds_partial_sums = self._exchange.adds_partial_sums
        build.spread[index] = self

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return self._exchange.dispatch(x, ids, weights)

    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        return self._exchange.combine(sent, weights, shared)

    def serve(self, tokens: int) -> None:
        """An expert actor's answer to the ranks' `dispatch`."""
        assert isinstance(self._exchange, ActorExchange)
        self._exchange.serve(tokens)

    def move(self, new: ExpertMap) -> None:
        """All workers call it together, between steps. Recorded steps stay valid."""
        workers, me = self.parallel.holders, self.parallel.holder
        sent, expected = [0] * self.parallel.world_size, [0] * self.parallel.world_size
        leaving: list[Tensor] = []
        arriving: list[Tensor] = []
        for source, target in sorted(self.map.moves_to(new), key=lambda m: (m[0].holder, m[1])):
            if self.bank and source.holder == me:
                leaving += (parts := self.bank.memory(source.slot))
                sent[workers[target.holder]] += sum(part.nbytes for part in parts)
            if self.bank and target.holder == me:
                arriving += (parts := self.bank.memory(target.slot))
                expected[workers[source.holder]] += sum(part.nbytes for part in parts)
        nothing = torch.empty(0, dtype=torch.uint8, device=self.kernels.device)
        octets = torch.cat([nothing, *(part.flatten().view(torch.uint8) for part in leaving)])
        received = all_to_all(octets, sent, expected).split([part.nbytes for part in arriving])
        for part, octets in zip(arriving, received, strict=True):
            part.copy_(octets.clone().view(part.dtype).view_as(part))  # the clone is aligned
        self.map = new
        self.tables.copy_(self._tables())

    def reset_map(self) -> ExpertMap:
        """Before the weights are loaded again, to their first places. Returns the map till now."""
        old, self.map = self.map, self._loaded_map
        self.tables.copy_(self._tables())
        return old

    def _tables(self) -> Tensor:
        """For `Kernels.look_up`: each choice's holder, and its slot here, or else none."""
        holders, slots = torch.tensor(self.map.turns(), dtype=torch.int32).unbind(2)
        if self.bank and self.parallel.holder is not None:
            slots = slots.where(holders == self.parallel.holder, self.bank.capacity)
        return torch.stack([holders, slots]).to(self.kernels.device)
