"""Layers that hold weights, and the builder that notes where each weight comes from."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shoal.kernels import Kernels, Weight

_PIECE_ELEMENTS = 8 << 20


@dataclass(frozen=True)
class Linear:
    kernels: Kernels
    weight: Weight
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class AddNorm:
    """Adds a branch's output to the residual stream, in place, and returns the stream's RMSNorm."""

    kernels: Kernels
    weight: Tensor
    epsilon: float

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return self.kernels.add_rms_norm(residual, update, self.weight, self.epsilon)


@dataclass(frozen=True)
class Slot:
    """The place of one checkpoint tensor. `write(first_row, rows)` fills a part of it."""

    shape: tuple[int, ...]
    write: Callable[[int, Tensor], None]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def pieces(self) -> Iterator[slice]:
        """Runs of rows to fill it by, so that loading needs little extra memory."""
        rows, step = self.shape[0], max(1, _PIECE_ELEMENTS // math.prod(self.shape[1:]))
        return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


class LayerBuilder:
    """Makes layers with empty weights, and collects in `slots` the tensors that must fill them."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.slots: dict[str, Slot] = {}
        self._dtype = dtype

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> Linear:
        """One matmul for all the named projections, whose results lie side by side."""
        weight = self.kernels.new_weight(sum(outputs.values()), inputs, self._dtype)
        biases = self._vector(weight.outputs, self.kernels.dtype) if bias else None
        offset = 0
        for name, size in outputs.items():
            write = partial(self._write_matrix, weight, offset)
            self.slots[f"{name}.weight"] = Slot((size, inputs), write)
            if biases is not None:
                self.slots[f"{name}.bias"] = Slot((size,), partial(_write_vector, biases[offset:]))
            offset += size
        return Linear(self.kernels, weight, biases)

    def add_norm(self, name: str, width: int, epsilon: float) -> AddNorm:
        weight = self._vector(width, torch.float32)
        self.slots[f"{name}.weight"] = Slot((width,), partial(_write_vector, weight))
        return AddNorm(self.kernels, weight, epsilon)

    def _vector(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.kernels.device)

    def _write_matrix(self, weight: Weight, offset: int, first_row: int, rows: Tensor) -> None:
        self.kernels.write_weight(weight, offset + first_row, rows.to(self._dtype))


def _write_vector(vector: Tensor, first: int, values: Tensor) -> None:
    vector[first : first + len(values)] = values
