"""Makes the weights of a quantised GGUF model, in which each tensor has a type of its own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from shoal.kernels import Format, Kernels, Packing, Quantised, Weight
from shoal.models.loading.matrices import Fused, Matrices, Source, Target
from shoal.models.quantization.gguf_blocks import decode, stored_bytes
from shoal.models.quantization.schemes import GgufScheme
from shoal.models.sharding import Shard
from shoal.models.weight_slots import Slot, Spec


class GgufMatrices(Matrices):
    """Each weight is held as it is stored, or for int8_compute as plain int4 or int8."""

    def __init__(self, kernels: Kernels, source: Source, scheme: GgufScheme) -> None:
        super().__init__(kernels, source)
        self._scheme = scheme

    def packing_of(self, modules: Sequence[str], precise: bool = False) -> Packing | None:
        form = self._scheme.format_of(f"{modules[0]}.weight")
        return form if isinstance(form, Packing) else None

    def matmuls(self, fused: Fused) -> list[Fused]:
        def form(module: str) -> Format:
            return self._scheme.format_of(f"{self._source.spell(module)}.weight")

        return [{name: fused[name] for name in run} for _, run in groupby(fused, form)]

    def embedding(self, name: str, tokens: Shard, width: int, pieces: int | None = None) -> Weight:
        name, inputs = f"{self._source.spell(name)}.weight", Shard.of(width)
        form = self._held_form(name, inputs)
        if isinstance(form, Packing) and form.kind in ("int4", "mxfp4"):  # no kernel looks these up
            form = self._source.dtype if form.is_fp4 else self._scheme.format_of(name)
        weight = self._new(tokens.size, width, form)
        self._add_rows(name, tokens, inputs, Target(weight, 0, 0))
        return weight

    def rounded_head(self, name: str, tokens: Shard, width: int) -> Weight | None:
        is_quantised = self.packing_of([self._source.spell(name)])
        return None if is_quantised else super().rounded_head(name, tokens, width)

    def stored_stack(
        self,
        name: str,
        shape: tuple[int, int, int],
        held: range,
        capacity: int,
        is_transposed: bool = False,
    ) -> Weight:
        """GGUF transposes no stack."""
        (count, outputs, width), name = shape, self._source.spell(name)
        inputs = Shard.of(width)
        weight = self._new(outputs, width, self._held_form(name, inputs), capacity)
        row = self._spec(name, Shard.of(outputs), inputs)

        def write(first: int, matrices: Tensor) -> None:
            for index, rows in enumerate(matrices, first):
                self._write(name, inputs, Target(weight, index, 0), 0, rows)

        spec = Spec((count, *row.shape), row.dtypes, (held, *row.window))
        self.slots.append(Slot({name: spec}, write))
        return weight

    def _stack_form(self, modules: Sequence[str], inputs: Shard, precise: bool) -> Format:
        return self._held_form(f"{modules[0]}.weight", inputs)

    def _add_to_stack(
        self, module: str, outputs: Shard, inputs: Shard, form: Format, at: Target, precise: bool
    ) -> None:
        self._add_rows(f"{module}.weight", outputs, inputs, at)

    def _held_form(self, name: str, inputs: Shard) -> Format:
        form, source = self._scheme.format_of(name), self._source
        if not isinstance(form, Packing):
            return torch.float32 if source.dtype == torch.float32 else form
        packing = _cut(form, inputs)
        if not (gguf := packing.gguf):
            return packing
        plain = Packing("int4" if gguf.bits == 4 else "int8", packing.group, packing.is_reordered)
        takes_bytes = plain.with_int8_activations(inputs.size).int8_activations
        is_as_narrow = packing.kind in ("q4_0", "q8_0")
        return plain if source.int8_compute and takes_bytes and is_as_narrow else packing

    def _spec(self, name: str, outputs: Shard, inputs: Shard) -> Spec:
        """Quantised rows are read whole, since a rank's share may cut a block."""
        if not isinstance(form := self._scheme.format_of(name), Packing):
            return Spec((outputs.whole, inputs.whole), part=(outputs.own, inputs.own))
        size = stored_bytes(form, inputs.whole)
        return Spec((outputs.whole, size), (torch.uint8,), (outputs.own, range(size)))

    def _add_rows(self, name: str, outputs: Shard, inputs: Shard, at: Target) -> None:
        write = partial(self._write, name, inputs, at)
        self.slots.append(Slot({name: self._spec(name, outputs, inputs)}, write))

    def _write(self, name: str, inputs: Shard, at: Target, first: int, stored: Tensor) -> None:
        weight, matrix, offset, _ = at
        if not isinstance(form := self._scheme.format_of(name), Packing):
            return self._kernels.write_weight(weight, offset + first, stored, matrix)
        rows = decode(form, stored)
        if inputs.is_split:
            columns = slice(inputs.own.start, inputs.own.stop)
            rows = rows.crop(slice(None), columns, _cut(form, inputs))
        if tiling := self._scheme.tiled_inputs.get(name):
            order = torch.arange(inputs.whole, dtype=torch.int32, device=stored.device)
            rows = replace(rows, order=order.view(tiling).transpose(0, 1).flatten())
        if not weight.packing:
            return self._kernels.write_weight(weight, offset + first, rows.values(), matrix)
        if weight.packing.kind != form.kind:
            rows = _widened(rows, weight.packing)
        return self._place(weight, matrix, offset, first, rows)


def _cut(packing: Packing, inputs: Shard) -> Packing:
    """For a share that may begin within a group or a super-block, which then become smaller."""
    start, super_block = inputs.own.start, packing.super_block
    group = math.gcd(packing.group or 0, start)
    return replace(packing, group=group, super_block=super_block and math.gcd(super_block, start))


def _widened(rows: Quantised, packing: Packing) -> Quantised:
    """A type that has no offsets, as int4 or int8 with the same values."""
    [scales], gguf = rows.gguf_factors(), rows.packing.gguf
    assert gguf
    assert gguf.zero is not None
    if packing.kind == "int8":
        return Quantised(packing, rows.codes - gguf.zero, scales, order=rows.order)
    zeros = torch.full_like(scales, gguf.zero, dtype=torch.uint8)
    return Quantised(packing, rows.codes, scales, zeros, rows.order)
