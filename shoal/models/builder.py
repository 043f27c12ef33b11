"""Makes layers with empty weights, and notes which of a checkpoint's tensors must fill them."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import Format, Kernels, Packing, Quantised, Weight
from shoal.models.hooks import Hooks
from shoal.models.layers import AddNorm, Linear
from shoal.models.layouts import Layout, Spec
from shoal.models.quantise import quantise
from shoal.models.schemes import Scheme

Place = Callable[[int, Tensor | Quantised], None]  # takes the first row's number, and some rows

_PIECE_ELEMENTS = 8 << 20


@dataclass(frozen=True)
class Slot:
    """Tensors that load together, by `write(first_row, *tensors)`."""

    tensors: Mapping[str, Spec]
    write: Callable[..., None]
    is_divisible: bool = True

    @property
    def elements(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.tensors.values())

    def pieces(self) -> list[slice | None]:
        """The runs of rows to fill it by. None is the whole."""
        first = next(iter(self.tensors.values()))
        return [*row_pieces(first.shape)] if self.is_divisible else [None]


def row_pieces(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of rows so short that working through a tensor needs little memory."""
    rows, step = shape[0], max(1, _PIECE_ELEMENTS // math.prod(shape[1:]))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


@dataclass(frozen=True)
class Source:
    """What is known of the weights before any is read."""

    dtype: torch.dtype  # to hold those that aren't quantised
    names: Container[str] | None = None  # None without a checkpoint: then it is taken as published
    scheme: Scheme | None = None
    packing: Packing | None = None  # to round to at load


class LayerBuilder:
    def __init__(self, kernels: Kernels, source: Source) -> None:
        self.kernels = kernels
        self.hooks = Hooks()
        self.slots: list[Slot] = []
        self.weights: list[Weight] = []
        self.quantisable: dict[str, int] = {}  # the tensors that `packing` rounds, and their inputs
        self._source = source

    def has(self, name: str, *, usually: bool) -> bool:
        """Whether the checkpoint has this tensor."""
        return usually if self._source.names is None else name in self._source.names

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> Linear:
        """One matmul for all the named projections, whose results lie side by side."""
        weight = self._matrices(inputs, [outputs], precise=False)
        # Some quantisers write a bias for every module that they touch.
        stray = self._source.scheme and self.has(f"{next(iter(outputs))}.bias", usually=False)
        biases = self.vector([], weight.outputs, self.kernels.dtype) if bias or stray else None
        parts, offset = [], 0
        for name, size in outputs.items():
            columns = slice(offset, offset := offset + size)
            parts.append((self.hooks.point(name), columns))
            if biases is not None:
                self._add(f"{name}.bias", (size,), partial(_write_vector, biases[columns], 1))
        return Linear(self.kernels, weight, biases, parts)

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """A head or a router, which is quantised only if the checkpoint has it so."""
        self._allow_zero_bias(name, outputs)
        return self._matrices(inputs, [{name: outputs}], precise=True)

    def embedding(self, name: str, tokens: int, width: int) -> Weight:
        weight = self._new(tokens, width, self._source.dtype)
        self._add(f"{name}.weight", (tokens, width), partial(self._place, weight, 0, 0))
        return weight

    def stack(self, inputs: int, matrices: list[dict[str, int]]) -> Weight:
        """Matrices of one shape, each fused from its named projections. They have no bias."""
        for name, size in (part for outputs in matrices for part in outputs.items()):
            self._allow_zero_bias(name, size)
        return self._matrices(inputs, matrices, precise=False)

    def stored_stack(self, name: str, count: int, outputs: int, inputs: int) -> Weight:
        """Matrices that the checkpoint keeps in one tensor."""
        weight = self._new(outputs, inputs, self._source.packing or self._source.dtype, count)
        self.quantisable[name] = inputs

        def write(first: int, matrices: Tensor) -> None:
            for index, rows in enumerate(matrices, first):
                self._place(weight, index, 0, 0, rows)

        self._add(name, (count, outputs, inputs), write)
        return weight

    def absorbed(self, name: str, heads: int, widths: tuple[int, int], inputs: int) -> list[Weight]:
        """Each head's two up-projections as stacks, the first transposed, and never quantised."""
        shapes = [(inputs, widths[0]), (widths[1], inputs)]
        stacks = [self._new(*shape, self._source.dtype, heads) for shape in shapes]

        def place(_: int, rows: Tensor | Quantised) -> None:
            rows = rows.values() if isinstance(rows, Quantised) else rows
            for head, (keys, values) in enumerate(h.split(widths) for h in rows.chunk(heads)):
                self._place(stacks[0], head, 0, 0, keys.T)
                self._place(stacks[1], head, 0, 0, values)

        self._allow_zero_bias(name, heads * sum(widths))
        self._add_matrix(name, heads * sum(widths), inputs, self._layout(name, False), place)
        self.slots[-1] = replace(self.slots[-1], is_divisible=False)
        return stacks

    def add_norm(
        self, name: str, width: int, epsilon: float, *, update_scale: float = 1, gain: float = 1
    ) -> AddNorm:
        weight = self.vector([], width)
        self._add(f"{name}.weight", (width,), partial(_write_vector, weight, gain))
        return AddNorm(self.kernels, weight, epsilon, update_scale, self.hooks.point(name))

    def vector(self, names: list[str], size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The named tensors, each of `size` values, end to end. With no name, just room for one."""
        values = torch.empty(size * max(len(names), 1), dtype=dtype, device=self.kernels.device)
        for name, part in zip(names, values.split(size), strict=False):
            self._add(name, (size,), partial(_write_vector, part, 1))
        return values

    def _matrices(self, inputs: int, matrices: list[dict[str, int]], precise: bool) -> Weight:
        layouts = {name: self._layout(name, precise) for outputs in matrices for name in outputs}
        (first, layout), *others = layouts.items()
        for name, other in others:
            if (other and other.packing) != (layout and layout.packing):
                raise ShoalError(f"{first} and {name} run as one, so must be quantised alike")
        packing = layout.packing if layout else None if precise else self._source.packing
        weight = self._new(
            sum(matrices[0].values()), inputs, packing or self._source.dtype, len(matrices)
        )
        if weight.order is not None:
            weight.order.fill_(-1)
        for index, outputs in enumerate(matrices):
            offset = 0
            for name, size in outputs.items():
                place = partial(self._place, weight, index, offset)
                self._add_matrix(name, size, inputs, layouts[name], place)
                offset += size
        if not precise:
            self.quantisable |= {f"{module}.weight": inputs for module in layouts}
        return weight

    def _allow_zero_bias(self, module: str, size: int) -> None:
        if self._source.scheme and self.has(name := f"{module}.bias", usually=False):
            self._expect(
                name,
                Spec((size,)),
                lambda: torch.zeros(size),
                "is not zero, and only zero is supported there",
            )

    def _expect(self, name: str, spec: Spec, values: Callable[[], Tensor], problem: str) -> None:
        """A tensor that has no effect, provided that it has these values."""

        def check(_: int, stored: Tensor) -> None:
            if (stored.cpu() != values()).any():
                raise ShoalError(f"{name} {problem}")

        self.slots.append(Slot({name: spec}, check, is_divisible=False))

    def _layout(self, module: str, precise: bool) -> Layout | None:
        layout = self._source.scheme.layout_of(module) if self._source.scheme else None
        mark = layout and f"{module}.{next(iter(layout.tensors(1, 1)))}"
        return layout if mark and self.has(mark, usually=not precise) else None

    def _new(self, outputs: int, inputs: int, form: Format, count: int = 1) -> Weight:
        self.weights.append(self.kernels.new_weight(outputs, inputs, form, count))
        return self.weights[-1]

    def _add(self, name: str, shape: tuple[int, ...], write: Callable[[int, Tensor], None]) -> None:
        self.slots.append(Slot({name: Spec(shape)}, write))

    def _add_matrix(
        self, module: str, outputs: int, inputs: int, layout: Layout | None, place: Place
    ) -> None:
        if layout is None:
            return self._add(f"{module}.weight", (outputs, inputs), place)
        specs, group = layout.tensors(outputs, inputs), layout.packing.group_size(inputs)
        if "g_idx" not in specs and self.has(name := f"{module}.g_idx", usually=False):
            in_order = Spec((inputs,), (torch.int32,)), lambda: torch.arange(inputs) // group
            self._expect(name, *in_order, "is out of order, but the config doesn't say desc_act")

        def write(_: int, *tensors: Tensor) -> None:
            try:
                place(0, layout.decode(dict(zip(specs, tensors, strict=True)), outputs, inputs))
            except ShoalError as error:
                raise ShoalError(f"{module}: {error}") from None

        named = {f"{module}.{name}": spec for name, spec in specs.items()}
        return self.slots.append(Slot(named, write, is_divisible=False))

    def _place(
        self, weight: Weight, matrix: int, offset: int, first_row: int, rows: Tensor | Quantised
    ) -> None:
        if isinstance(rows, Tensor):
            rows = rows.to(self._source.dtype)
            rows = quantise(rows, weight.packing) if weight.packing else rows
        elif rows.order is not None and weight.order is not None:
            if weight.order[matrix, 0] >= 0 and not torch.equal(weight.order[matrix], rows.order):
                raise ShoalError("its g_idx differs from that of a projection that it runs with")
            weight.order[matrix] = rows.order
        self.kernels.write_weight(weight, offset + first_row, rows, matrix)


def _write_vector(vector: Tensor, gain: float, first: int, values: Tensor) -> None:
    vector[first : first + len(values)] = values.float() * gain
