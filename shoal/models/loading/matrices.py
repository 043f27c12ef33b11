"""Makes empty weights, with the slots that fill them from a checkpoint in any layout."""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import Format, Kernels, Packing, Quantised, Weight
from shoal.kernels.weights import GROUP_MULTIPLE, MXFP4, split_nibbles
from shoal.models.loading.spelling import Spelling
from shoal.models.quantization.input_scales import InputScales
from shoal.models.quantization.layouts import Layout
from shoal.models.quantization.quantise import HEAD_PACKING, quantise
from shoal.models.quantization.schemes import GgufScheme, Scheme
from shoal.models.sharding import Shard
from shoal.models.weight_slots import Slot, Spec

# The modules whose outputs lie side by side in one matrix: a shard of each, or some runs of rows.
Fused = Mapping[str, Shard | list[Shard]]
Place = Callable[[int, Tensor | Quantised], None]  # takes the first row's number, and some rows


class Target(NamedTuple):
    """Where a module's rows go."""

    weight: Weight
    matrix: int
    offset: int  # the first row's number in that matrix
    scales: InputScales | None = None  # to apply before rounding them


@dataclass(frozen=True)
class Source:
    """What is known of the weights before any is read."""

    dtype: torch.dtype  # to hold those that aren't quantised
    names: Container[str] | None = None  # None without a checkpoint: then it is taken as published
    scheme: Scheme | None = None
    packing: Packing | None = None  # to round to at load
    spell: Spelling = field(default_factory=Spelling)
    int8_compute: bool = False
    input_scales: bool = False  # whether dense matrices get `InputScales` as they are rounded
    is_for_sizing: bool = False  # then only a stack's first matrix gets slots, which is far quicker

    @property
    def kinds(self) -> set[str]:
        """Of quantisation, as stored or at load."""
        scheme = self.scheme or Scheme(None)
        layouts = (scheme.general, *scheme.variants, *(layout for _, layout in scheme.special))
        packings = (self.packing, *(layout.packing for layout in layouts if layout))
        return {packing.kind for packing in packings if packing}

    def stored(self, fused: Fused) -> list[tuple[str, Shard]]:
        """Each run of rows, by its module's name in the checkpoint, which modules may share."""
        placed, wholes = [], Counter[str]()
        for name, shards in zip(map(self.spell, fused), fused.values(), strict=True):
            runs = [shards] if isinstance(shards, Shard) else shards
            placed += [(name, run, wholes[name]) for run in runs]
            wholes[name] += runs[0].whole
        return [(name, run.within(wholes[name], start)) for name, run, start in placed]

    def has(self, name: str, *, usually: bool) -> bool:
        if self.names is None and isinstance(self.scheme, GgufScheme):
            return name in self.scheme.types
        return usually if self.names is None else name in self.names


def can_cut(packing: Packing | None, inputs: Shard) -> bool:
    """Whether ranks can each multiply a share of the inputs, and add up to the same result."""
    if packing is None:
        return True
    if packing.kind == "w8a8" or packing.is_reordered:
        return False  # a token's scale needs all its inputs, and a group's inputs are scattered
    is_one_group = packing.groups(inputs.whole) == 1 and not packing.gguf
    return is_one_group or not any(span.start % GROUP_MULTIPLE for span in inputs.spans)


class Matrices:
    """Makes weights and their slots. A `precise` one, like a router, isn't rounded at load."""

    def __init__(self, kernels: Kernels, source: Source) -> None:
        self.slots: list[Slot] = []
        self.weights: list[Weight] = []
        self.quantisable: dict[str, int] = {}  # the tensors that `packing` rounds, and their inputs
        self._kernels, self._source = kernels, source

    def packing_of(self, modules: Sequence[str], precise: bool = False) -> Packing | None:
        first, *others = modules
        stored = self._stored_packing(first, precise)
        for name in others:
            if self._stored_packing(name, precise) != stored:
                raise ShoalError(f"{first} and {name} run as one, so must be quantised alike")
        return stored or (None if precise else self._source.packing)

    def matmuls(self, fused: Fused) -> list[Fused]:
        """The runs of these modules that can each be one matrix."""
        return [fused]

    def dense(self, inputs: Shard, fused: Fused, precise: bool) -> tuple[Weight, Tensor | None]:
        """One matrix, and any factors [1, inputs] by which its inputs must first be multiplied."""
        if precise or not self._source.input_scales:
            return self.stack(inputs, [fused], range(1), 1, precise), None
        scales = InputScales(inputs, self._source.dtype, self._kernels.device)
        self.slots.append(scales.slot({n: share.whole for n, share in self._source.stored(fused)}))
        return self.stack(inputs, [fused], range(1), 1, scales=scales), scales.of_activations

    def stack(
        self,
        inputs: Shard,
        matrices: list[Fused],
        held: range,
        capacity: int,
        precise: bool = False,
        scales: InputScales | None = None,
    ) -> Weight:
        """Room for `capacity` matrices of one shape, of which the first are the `held` ones."""
        held = held[:1] if self._source.is_for_sizing else held
        own = [self._source.stored(matrices[index]) for index in held]
        first = self._source.stored(matrices[0])
        names = [name for fused in own or [first] for name, _ in fused]
        form = self._stack_form(names, inputs, precise)
        weight = self._new(sum(share.size for _, share in first), inputs.size, form, capacity)
        for index, fused in enumerate(own):
            offset = 0
            for name, share in fused:
                at = Target(weight, index, offset, scales)
                self._add_to_stack(name, share, inputs, form, at, precise)
                offset += share.size
        return weight

    def embedding(self, name: str, tokens: Shard, width: int, pieces: int | None = None) -> Weight:
        """The checkpoint may have it in `pieces`, which are runs of its rows."""
        weight, own = self._new(tokens.size, width, self._source.dtype), tokens.own
        step = math.ceil(tokens.whole / (pieces or 1))
        for number, start in enumerate(range(0, tokens.whole, step)):
            size = min(step, tokens.whole - start)
            if rows := range(max(own.start - start, 0), min(own.stop - start, size)):
                module = self._source.spell(f"{name}.shard_{number}" if pieces else name)
                place = partial(self._place, weight, 0, start + rows.start - own.start)
                self._add_matrix(module, Shard(size, (rows,)), Shard.of(width), None, None, place)
        return weight

    def rounded_head(self, name: str, tokens: Shard, width: int) -> Weight | None:
        """An LM head, tied or not, that is rounded at load. None if it is to stay as stored."""
        module = self._source.spell(name)
        if not self._source.int8_compute or self._layout(module, precise=True):
            return None
        weight = self._new(tokens.size, width, HEAD_PACKING)

        def place(first: int, rows: Tensor | Quantised) -> None:
            assert isinstance(rows, Tensor)
            self._place(weight, 0, 0, first, quantise(rows.to(self._source.dtype), HEAD_PACKING))

        self._add_matrix(module, tokens, Shard.of(width), None, None, place)
        return weight

    def stored_stack(
        self,
        name: str,
        shape: tuple[int, int, int],
        held: range,
        capacity: int,
        is_transposed: bool = False,
    ) -> Weight:
        """As `stack`, for matrices that the checkpoint keeps in one tensor."""
        (count, outputs, inputs), source, name = shape, self._source, self._source.spell(name)
        is_mxfp4 = bool(source.scheme and source.scheme.has_mxfp4_stacks)
        if is_mxfp4 and source.has(f"{name}_blocks", usually=True):
            return self._mxfp4_stack(name, shape, held, capacity)
        weight = self._new(outputs, inputs, source.packing or source.dtype, capacity)
        if is_transposed:  # no checkpoint format has a place for these, once they are rounded
            shape = (count, inputs, outputs)
        else:
            self.quantisable[name] = inputs

        def write(first: int, matrices: Tensor) -> None:
            for index, rows in enumerate(matrices.mT if is_transposed else matrices, first):
                self._place(weight, index, 0, 0, self._rounded(rows) if weight.packing else rows)

        self.slots.append(Slot({name: Spec(shape, part=(held, *map(range, shape[1:])))}, write))
        return weight

    def absorbed(
        self, name: str, heads: Shard, widths: tuple[int, int], inputs: int
    ) -> list[Weight]:
        """Each head's two up-projections as stacks, the first transposed, and never quantised."""
        shapes = [(inputs, widths[0]), (widths[1], inputs)]
        stacks = [self._new(*shape, self._source.dtype, heads.size) for shape in shapes]

        def place(rows: Tensor) -> None:
            for head, (keys, values) in enumerate(h.split(widths) for h in rows.chunk(heads.size)):
                self._place(stacks[0], head, 0, 0, keys.T)
                self._place(stacks[1], head, 0, 0, values)

        self._add_dequantised(name, heads * sum(widths), inputs, place)
        return stacks

    def block_diagonal(self, name: str, blocks: Shard, outputs: int, inputs: int) -> Weight:
        """A stack, from a matrix that has one block's rows after another's. It isn't quantised."""
        weight = self._new(outputs, inputs, self._source.dtype, blocks.size)

        def place(rows: Tensor) -> None:
            for index, block in enumerate(rows.chunk(blocks.size)):
                self._place(weight, index, 0, 0, block)

        self._add_dequantised(name, blocks * outputs, inputs, place)
        return weight

    def floats(self, name: str, *shape: int) -> Tensor:
        """A whole tensor, in fp32."""
        values = torch.zeros(shape, dtype=torch.float32, device=self._kernels.device)

        def write(_: int, stored: Tensor) -> None:
            values.copy_(stored)

        self.slots.append(Slot({self._source.spell(name): Spec(shape)}, write, is_divisible=False))
        return values

    def sorted_ids(self, name: str, shape: tuple[int, int], below: int) -> Tensor:
        """A whole table in int32, with each row in ascending order."""
        ids = torch.zeros(shape, dtype=torch.int32, device=self._kernels.device)
        specs = {self._source.spell(name): Spec(shape, (torch.int64, torch.int32), below=below)}

        def write(_: int, stored: Tensor) -> None:
            if stored.min() < 0 or stored.max() >= below:
                raise ShoalError(f"{next(iter(specs))} has an id that isn't from 0 to {below - 1}")
            ids.copy_(stored.sort().values)

        self.slots.append(Slot(specs, write, is_divisible=False))
        return ids

    def allow_zero_bias(self, module: str, size: int) -> None:
        """Some quantisers write a bias for every module that they touch."""
        name = self._source.spell(f"{module}.bias")
        if self._source.scheme and self._source.has(name, usually=False):
            problem = "is not zero, and only zero is supported there"
            self._expect(name, Spec((size,)), lambda: torch.zeros(size), problem)

    def _add_dequantised(
        self, name: str, outputs: Shard, inputs: int, place: Callable[[Tensor], None]
    ) -> None:
        """`place` gets all this rank's rows at once, as floats."""

        def decode(_: int, rows: Tensor | Quantised) -> None:
            place(rows.values() if isinstance(rows, Quantised) else rows)

        stored = self._source.spell(name)
        layout = self._layout(stored, precise=False)
        packing = layout.packing if layout else None
        self.allow_zero_bias(name, outputs.whole)
        self._add_matrix(
            stored, outputs, Shard.of(inputs), layout, packing, decode, is_divisible=False
        )

    def _stack_form(self, modules: Sequence[str], inputs: Shard, precise: bool) -> Format:
        """How this rank holds a stack of these modules."""
        if not (packing := self.packing_of(modules, precise)):
            return self._source.dtype
        return _regrouped(packing, inputs) if inputs.is_split else packing

    def _add_to_stack(
        self, module: str, outputs: Shard, inputs: Shard, form: Format, at: Target, precise: bool
    ) -> None:
        layout, packing = self._layout(module, precise), form if isinstance(form, Packing) else None
        place = partial(self._place, at.weight, at.matrix, at.offset)
        self._add_matrix(module, outputs, inputs, layout, packing, place, scales=at.scales)
        if not precise:
            self.quantisable[f"{module}.weight"] = inputs.whole

    def _mxfp4_stack(
        self, name: str, shape: tuple[int, int, int], held: range, capacity: int
    ) -> Weight:
        count, outputs, inputs = shape
        weight, groups = self._new(outputs, inputs, MXFP4, capacity), MXFP4.groups(inputs)
        shapes = {f"{name}_blocks": (outputs, groups, 16), f"{name}_scales": (outputs, groups)}

        def write(index: int, _: int, blocks: Tensor, scales: Tensor) -> None:
            codes = split_nibbles(blocks.view(outputs, -1))[:, :inputs]
            self._place(weight, index, 0, 0, Quantised(MXFP4, codes, scales[0]))

        for index, expert in enumerate(held):
            specs = {
                part: Spec(
                    (count, *own), (torch.uint8,), (range(expert, expert + 1), *map(range, own))
                )
                for part, own in shapes.items()
            }
            self.slots.append(Slot(specs, partial(write, index), is_divisible=False))
        return weight

    def _expect(self, name: str, spec: Spec, values: Callable[[], Tensor], problem: str) -> None:
        """A tensor that has no effect, provided that it has these values."""

        def check(_: int, stored: Tensor) -> None:
            if (stored.cpu() != values()).any():
                raise ShoalError(f"{name} {problem}")

        self.slots.append(Slot({name: spec}, check, is_divisible=False))

    def _layout(self, module: str, precise: bool) -> Layout | None:
        scheme = self._source.scheme
        if not scheme or (self._source.names is None and scheme.skips(module)):
            return None
        for layout in filter(None, (scheme.layout_of(module), *scheme.variants)):
            mark = f"{module}.{next(iter(layout.tensors(1, 1)))}"
            if self._source.has(mark, usually=not precise):
                return layout
        return None

    def _stored_packing(self, module: str, precise: bool) -> Packing | None:
        layout = self._layout(module, precise)
        return layout.packing if layout else None

    def _new(self, outputs: int, inputs: int, form: Format, count: int = 1) -> Weight:
        if isinstance(form, Packing) and self._source.int8_compute:
            form, source = form.with_int8_activations(inputs), self._source
            # Only of the scales that are made at load is it known that they fit.
            if form.int8_activations and form.kind == "int4" and source.packing:
                form = replace(form, has_short_scales=source.dtype == torch.bfloat16)
        self.weights.append(weight := self._kernels.new_weight(outputs, inputs, form, count))
        if weight.order is not None:
            weight.order.fill_(-1)
        return weight

    def _add_matrix(
        self,
        module: str,
        outputs: Shard,
        inputs: Shard,
        layout: Layout | None,
        packing: Packing | None,
        place: Place,
        *,
        is_divisible: bool = True,
        scales: InputScales | None = None,
    ) -> None:
        """`layout` is how it is stored, and `packing` how this rank holds its part."""
        if layout and packing:
            return self._add_quantised(module, outputs, inputs, layout, packing, place)

        def round_and_place(first: int, rows: Tensor) -> None:
            assert packing
            codes, columns = self._rounded(rows, scales), slice(inputs.own.start, inputs.own.stop)
            place(first, codes.crop(slice(None), columns, packing) if inputs.is_split else codes)

        # Rounding needs whole rows, to give the codes that one rank would.
        part = (outputs.own, range(inputs.whole) if packing else inputs.own)
        specs = {f"{module}.weight": Spec((outputs.whole, inputs.whole), part=part)}
        return self.slots.append(Slot(specs, round_and_place if packing else place, is_divisible))

    def _add_quantised(
        self,
        module: str,
        outputs: Shard,
        inputs: Shard,
        layout: Layout,
        packing: Packing,
        place: Place,
    ) -> None:
        rows, columns = layout.widen(outputs, inputs)
        specs = layout.parts((outputs.whole, inputs.whole), rows, columns)
        if "g_idx" not in specs and self._source.has(name := f"{module}.g_idx", usually=False):
            size, group = inputs.whole, layout.packing.group_size(inputs.whole)
            in_order = Spec((size,), (torch.int32,)), lambda: torch.arange(size) // group
            self._expect(name, *in_order, "is out of order, but the config doesn't say desc_act")

        def write(_: int, *tensors: Tensor) -> None:
            try:
                block = layout.decode(
                    dict(zip(specs, tensors, strict=True)), len(rows), len(columns)
                )
                place(
                    0, block.crop(_within(rows, outputs.own), _within(columns, inputs.own), packing)
                )
            except ShoalError as error:
                raise ShoalError(f"{module}: {error}") from None

        named = {f"{module}.{name}": spec for name, spec in specs.items()}
        self.slots.append(Slot(named, write, is_divisible=False))

    def _rounded(self, rows: Tensor, scales: InputScales | None = None) -> Quantised:
        assert self._source.packing
        factors = scales.of_weights if scales else None
        assert not scales or factors is not None, "their slot is filled first"
        return quantise(rows.to(self._source.dtype), self._source.packing, factors)

    def _place(
        self, weight: Weight, matrix: int, offset: int, first_row: int, rows: Tensor | Quantised
    ) -> None:
        if isinstance(rows, Tensor):
            rows = rows.to(self._source.dtype)
        elif rows.order is not None and weight.order is not None:
            if weight.order[matrix, 0] >= 0 and not torch.equal(weight.order[matrix], rows.order):
                raise ShoalError("its g_idx differs from that of a projection that it runs with")
            weight.order[matrix] = rows.order
        self._kernels.write_weight(weight, offset + first_row, rows, matrix)


def _regrouped(packing: Packing, inputs: Shard) -> Packing:
    """For a share that may begin within a group: smaller groups, which keep their scales."""
    if packing.groups(inputs.whole) == 1:
        return replace(packing, group=None)
    return replace(packing, group=math.gcd(packing.group or 0, inputs.own.start))


def _within(outer: range, inner: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
