"""The layers that hold weights. `LayerBuilder` makes them."""

from dataclasses import dataclass, field

from torch import Tensor

from shoal.distributed import Collectives
from shoal.kernels import Kernels, Weight
from shoal.models.hooks import Point
from shoal.models.lora.bank import Lora


@dataclass(frozen=True)
class Linear:
    """One matmul, for one projection or several that are fused."""

    kernels: Kernels
    weight: Weight
    bias: Tensor | None
    input_scales: Tensor | None  # [1, inputs], if the weight's columns were scaled to round them
    parts: list[tuple[Point, slice]]  # each fused projection's hook point, and its columns
    lora: Lora | None = field(default=None, kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._multiply(x)
        for point, columns in self.parts:
            if point:
                point(out[:, columns])
        return out

    def _multiply(self, x: Tensor) -> Tensor:
        out = self._base_product(x)
        return self.lora(x, out) if self.lora else out

    def _base_product(self, x: Tensor) -> Tensor:
        if self.input_scales is not None:
            return self.kernels.scaled_linear(x, self.input_scales, self.weight, self.bias)
        return self.kernels.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class ConcatenatedLinear(Linear):
    """For projections whose types differ: a matmul for each type. Its own weight is the first."""

    others: list[Linear]

    def _base_product(self, x: Tensor) -> Tensor:
        widths = [each.weight.outputs for each in (self, *self.others)]
        out = self.kernels.empty(self.kernels.dtype, len(x), sum(widths))
        results = (super()._base_product(x), *(other(x) for other in self.others))
        for result, columns in zip(results, out.split(widths, dim=1), strict=True):
            self.kernels.activate(result, out=columns)
        return out


@dataclass(frozen=True)
class RowParallelLinear(Linear):
    """A matmul split by its inputs, and added up by an all-reduce. Only rank 0 has the bias."""

    collectives: Collectives

    @property
    def is_hooked(self) -> bool:
        return any(point for point, _ in self.parts)

    def partial_sum(self, x: Tensor) -> Tensor:
        """This rank's, before the all-reduce. No hook sees it."""
        return super()._multiply(x)

    def _multiply(self, x: Tensor) -> Tensor:
        out = self.partial_sum(x)
        self.collectives.all_reduce(out)
        return out


@dataclass(frozen=True)
class GatheringLinear(Linear):
    """For a weight whose inputs can't be cut: each rank takes them all, and has some outputs."""

    collectives: Collectives
    input_widths: list[int]
    output_widths: list[int]

    def _multiply(self, x: Tensor) -> Tensor:
        own = super()._multiply(self.collectives.join_columns(x, self.input_widths))
        return self.collectives.join_columns(own, self.output_widths)


@dataclass(frozen=True)
class AddNorm:
    """Adds a branch's output to the residual stream, in place, and returns the stream's RMSNorm."""

    kernels: Kernels
    weight: Tensor
    epsilon: float
    update_scale: float
    point: Point

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        settings = (self.weight, self.epsilon, self.update_scale)
        return self.point(self.kernels.add_rms_norm(residual, update, *settings))
