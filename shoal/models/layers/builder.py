"""Makes one worker's layers, with empty weights, and notes what must fill them."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor

from shoal.distributed import Collectives, ParallelRank
from shoal.kernels import Activation, Kernels, Weight
from shoal.models.config import Clamp, Limit, Nonlinearity
from shoal.models.hooks import Hooks, Point
from shoal.models.layers.linear import (
    AddNorm,
    ConcatenatedLinear,
    GatheringLinear,
    Linear,
    RowParallelLinear,
)
from shoal.models.loading.gguf_matrices import GgufMatrices
from shoal.models.loading.matrices import Fused, Matrices, Source, can_cut
from shoal.models.lora.bank import Lora, LoraBank, LoraSizes
from shoal.models.quantization.schemes import GgufScheme
from shoal.models.rope import Rope
from shoal.models.sharding import Shard
from shoal.models.weight_slots import Slot, Spec

UNGATED = {"relu2": Activation.RELU2, "erf_gelu": Activation.ERF_GELU}
_POOLED = ("model.pooler.dense", "classifier")  # their rows are sequences, not tokens


class LayerBuilder:
    """Makes a worker's weights. A size is a `Shard` to split it among the ranks, or else an int."""

    def __init__(
        self,
        kernels: Kernels,
        source: Source,
        collectives: Collectives,
        spare_experts: int = 0,
        max_model_len: int = 1,
        lora: LoraSizes | None = None,
    ) -> None:
        self.kernels, self.collectives, self.parallel = kernels, collectives, collectives.parallel
        self.spare_experts = spare_experts  # slots in each layer, for copies of the busiest
        self.hooks = self._decoders_hooks = Hooks()
        self.adapters: LoraBank | None = None
        if lora:
            self.adapters = LoraBank(kernels, lora, source.dtype, has_layers=self.parallel.is_rank)
        self.matrices = Matrices(kernels, source)
        if isinstance(source.scheme, GgufScheme):
            self.matrices = GgufMatrices(kernels, source, source.scheme)
        # By layer: the routers' totals, as for `Kernels.tally`, and the experts that can move.
        self.tallies: dict[int, Tensor] = {}
        self.spread: dict[int, Any] = {}  # of `ParallelExperts`, which this builds
        # How many of a step's tokens aren't padding.
        self.real_tokens = torch.full([1], 1 << 30, dtype=torch.int32, device=kernels.device)
        self._source, self._positions = source, max_model_len
        self.rope_table, self.query_gains = cache(self._rope_table), cache(self._query_gains)

    @property
    def slots(self) -> list[Slot]:
        return self.matrices.slots

    @property
    def is_bare(self) -> bool:
        return self._source.spell.is_bare

    def undivided(self) -> Self:
        """A builder for layers that every rank has whole."""
        whole = copy(self)
        whole.parallel = ParallelRank()
        whole.collectives = Collectives(whole.parallel)
        return whole

    def adapters_for(self, name: str) -> LoraBank | None:
        """The bank, if adapters can change this module."""
        # An MTP layer is built by a copy that has other hooks. It only drafts, and isn't adapted.
        is_decoders = self.hooks is self._decoders_hooks
        return self.adapters if is_decoders and name not in _POOLED else None

    def spell(self, name: str) -> str:
        """As the checkpoint does."""
        return self._source.spell(name)

    def has(self, name: str, *, usually: bool) -> bool:
        """Whether the checkpoint has this tensor."""
        return self._source.has(self._source.spell(name), usually=usually)

    def heads(self, count: int) -> Shard:
        return Shard.even(count, self.parallel.tp, self.parallel.index)

    def share(self, width: int) -> Shard:
        """A width that there is too little of to go round stays whole."""
        tp = self.parallel.tp
        return Shard.aligned(width, tp, self.parallel.index) if width >= tp else Shard.of(width)

    def linear(
        self,
        inputs: int | Shard,
        outputs: Mapping[str, int | Shard | list[Shard]],
        *,
        bias: bool = False,
        precise: bool = False,
    ) -> Linear:
        """One matmul for all the named projections, whose results lie side by side.

        If the inputs are shared out, there is one projection, and every rank gets its whole result.
        A list takes those runs of a projection's rows. A `precise` matmul isn't quantised at load.
        """
        inputs = Shard.of(inputs)
        shares = {name: Shard.of(n) if isinstance(n, int) else n for name, n in outputs.items()}
        (stored, first), *_ = self._source.stored(shares)
        # Some quantisers write a bias for every module that they touch.
        bias |= bool(self._source.scheme) and self._source.has(f"{stored}.bias", usually=False)
        parts, offset = [], 0
        for name, share in shares.items():
            size = share.size if isinstance(share, Shard) else sum(run.size for run in share)
            if isinstance(share, Shard):
                parts.append((self.hooks.point(name), slice(offset, offset + size)))
            offset += size
        if not inputs.is_split:
            runs = self.matrices.matmuls(shares)
            own, *rest = (self._operands(inputs, run, bias, precise) for run in runs)
            lora = self.lora(inputs, shares)
            if others := [Linear(self.kernels, *each, []) for each in rest]:
                return ConcatenatedLinear(self.kernels, *own, parts, others, lora=lora)
            return Linear(self.kernels, *own, parts, lora=lora)
        if can_cut(self.matrices.packing_of([stored], precise), inputs):
            own = self._operands(inputs, shares, bias and not self.parallel.index, precise)
            lora = self.lora(inputs, shares)
            return RowParallelLinear(self.kernels, *own, parts, self.collectives, lora=lora)
        rows = Shard.aligned(first.whole, self.parallel.tp, self.parallel.index)
        shape = (Shard.of(inputs.whole), dict.fromkeys(shares, rows))
        own, lora = self._operands(*shape, bias, precise), self.lora(*shape)
        return GatheringLinear(
            self.kernels, *own, parts, self.collectives, inputs.sizes, rows.sizes, lora=lora
        )

    def lora(self, inputs: Shard, outputs: Fused) -> Lora | None:
        """Room for adapters, in a matmul for these modules."""
        bank = self.adapters_for(next(iter(outputs)))
        return bank.add_linear(inputs, self._source.stored(outputs)) if bank else None

    def matrix(
        self, name: str, outputs: int | Shard, inputs: int, *, has_bias: bool = False
    ) -> Weight:
        """A head or a router, which is quantised only if the checkpoint has it so."""
        outputs = Shard.of(outputs)
        if not has_bias:
            self.matrices.allow_zero_bias(name, outputs.whole)
        return self.matrices.stack(Shard.of(inputs), [{name: outputs}], range(1), 1, precise=True)

    def head(self, name: str, tokens: Shard, width: int) -> Weight:
        """An LM head that isn't tied to the embedding."""
        if rounded := self.matrices.rounded_head(name, tokens, width):
            self.matrices.allow_zero_bias(name, tokens.whole)
        return rounded or self.matrix(name, tokens, width)

    def activation(self, kind: Nonlinearity) -> Callable[[Tensor], Tensor]:
        """What an MLP does between its two matmuls."""
        if isinstance(kind, Clamp):
            return partial(self.kernels.clamped_swiglu, alpha=kind.alpha, limit=kind.limit)
        if isinstance(kind, Limit):
            return partial(self.kernels.limited_swiglu, limit=kind.limit)
        if kind in UNGATED:
            return partial(self.kernels.activate, function=UNGATED[kind])
        return self.kernels.geglu if kind == "gelu" else self.kernels.swiglu

    def add_norm(
        self,
        name: str,
        width: int,
        epsilon: float,
        *,
        update_scale: float = 1,
        gain: float = 1,
        offset: float = 0,
        point: bool = True,  # for hooks, which expect a row for each token
    ) -> AddNorm:
        stored = self._source.spell(f"{name}.weight")
        weight = self._vector([(stored, Shard.of(width))], torch.float32, gain, offset)
        after = self.hooks.point(name) if point else Point(name)
        return AddNorm(self.kernels, weight, epsilon, update_scale, after)

    def vector(self, names: list[str], size: int, offset: float = 0) -> Tensor:
        """The named tensors, each of `size` values, end to end in fp32."""
        shares = [(self._source.spell(name), Shard.of(size)) for name in names]
        return self._vector(shares, torch.float32, 1, offset)

    def parameter(
        self, modules: Fused, tensor: str, shape: tuple[int, ...] = (-1,), dilation: int = 1
    ) -> Tensor:
        """These modules' `tensor` in fp32, as [the other axes, the axis of -1], which is sharded.

        With a `dilation`, rows of zeros lie between the rows.
        """
        shares, axis = self._source.stored(modules), shape.index(-1)
        sizes = [share.size for _, share in shares]
        rows = (-math.prod(shape) - 1) * dilation + 1
        values = torch.zeros(rows, sum(sizes), device=self.kernels.device)
        for (module, share), part in zip(
            shares, values[::dilation].split(sizes, dim=1), strict=True
        ):
            whole = (*shape[:axis], share.whole, *shape[axis + 1 :])
            window = tuple(share.own if at == axis else range(n) for at, n in enumerate(whole))
            specs = {f"{module}.{tensor}": Spec(whole, part=window)}
            self.slots.append(Slot(specs, partial(_write_parameter, part, axis), False))
        return values

    def integers(self, name: str, size: int) -> Tensor:
        values = torch.ones(size, dtype=torch.int64, device=self.kernels.device)
        specs = {self._source.spell(name): Spec((size,), (torch.int64,))}
        self.slots.append(Slot(specs, partial(_write_parameter, values, 0), False))
        return values

    def stacked_bias(self, name: str, shape: tuple[int, int], held: range, capacity: int) -> Tensor:
        """Room for `capacity` rows, of which the first are the `held` ones."""
        rows = torch.zeros(capacity, shape[1], dtype=self.kernels.dtype, device=self.kernels.device)
        specs = {self._source.spell(name): Spec(shape, part=(held, range(shape[1])))}
        self.slots.append(Slot(specs, partial(_write_vector, rows, 1, 0)))
        return rows

    def _rope_table(self, rope: Rope, dim: int) -> Tensor:
        return rope.table(dim, self._positions).to(self.kernels.device)

    def _query_gains(self, rope: Rope) -> Tensor | None:
        return rope.query_gains(self._positions).to(self.kernels.device) if rope.beta else None

    def _operands(
        self, inputs: Shard, outputs: Fused, bias: bool, precise: bool
    ) -> tuple[Weight, Tensor | None, Tensor | None]:
        """A `Linear`'s weight, bias and input scales."""
        weight, scales = self.matrices.dense(inputs, outputs, precise)
        biases = [(f"{name}.bias", share) for name, share in self._source.stored(outputs)]
        return weight, self._vector(biases, self.kernels.dtype) if bias else None, scales

    def _vector(
        self,
        shares: list[tuple[str, Shard]],
        dtype: torch.dtype,
        gain: float = 1,
        offset: float = 0,
    ) -> Tensor:
        sizes = [share.size for _, share in shares]
        values = torch.empty(sum(sizes), dtype=dtype, device=self.kernels.device)
        for (name, share), part in zip(shares, values.split(sizes), strict=True):
            spec = Spec((share.whole,), part=(share.own,))
            self.slots.append(Slot({name: spec}, partial(_write_vector, part, gain, offset)))
        return values


def _write_parameter(columns: Tensor, axis: int, _: int, values: Tensor) -> None:
    columns.copy_(values.movedim(axis, -1).reshape(columns.shape))


def _write_vector(vector: Tensor, gain: float, offset: float, first: int, values: Tensor) -> None:
    vector[first : first + len(values)] = (values.float() + offset) * gain
