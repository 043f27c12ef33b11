"""The blocks of bytes in which GGUF stores quantised rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from shoal.kernels import Packing, Quantised
from shoal.kernels.gguf_types import GGUF_TYPES, GgufKind, split_fields
from shoal.kernels.weights import MXFP4

GGUF_PACKINGS = {
    kind.upper(): Packing(cast(GgufKind, kind), own.group, super_block=own.super_block)
    for kind, own in GGUF_TYPES.items()
} | {"MXFP4": MXFP4}

# Each takes [rows, blocks, bytes], and gives the codes, the scales and any super-blocks' scales.
_Parts = tuple[Tensor, Tensor, Tensor | None]


def stored_bytes(packing: Packing, inputs: int) -> int:
    """Of a row."""
    return inputs // (packing.super_block or 32) * _BLOCKS[packing.kind][0]


def decode(packing: Packing, octets: Tensor) -> Quantised:
    """From [rows, bytes]. Bits only move: nothing is rounded."""
    size, read = _BLOCKS[packing.kind]
    codes, scales, supers = read(octets.unflatten(1, (-1, size)))

    def words(fields: Tensor, dtype: torch.dtype) -> Tensor:
        if not fields.shape[-1] % 2:  # pairs are quicker to copy
            fields = fields.view(torch.int16)
        return fields.flatten().clone().view(dtype).view(len(octets), -1)

    rows = Quantised(packing, codes.flatten(1), words(scales, packing.scale_dtype))
    if supers is None or not packing.gguf:
        return rows
    return replace(rows, super_scales=words(supers, packing.gguf.super_scale_dtype))


def random_rows(packing: Packing, rows: int, inputs: int, generator: torch.Generator) -> Quantised:
    """Of one of GGUF's own kinds, with weights of about 1 / sqrt(inputs)."""
    gguf = packing.gguf
    assert gguf

    def halves(count: int, size: float, word: torch.dtype) -> Tensor:
        values: Tensor = (
            torch.randn(rows, count, gguf.fields, generator=generator) * size / inputs**0.5
        )
        values[..., 1:] *= 2 ** (gguf.bits - 1)  # an offset is as large as a scaled code
        return values.half().flatten(1).view(word)

    def octets(below: int, count: int) -> Tensor:
        return torch.randint(below, (rows, count), dtype=torch.uint8, generator=generator)

    codes, groups, step = octets(2**gguf.bits, inputs), packing.groups(inputs), 2 ** (2 - gguf.bits)
    if not packing.super_block:
        return Quantised(packing, codes, halves(groups, step, gguf.scale_dtype))
    scales = octets(64 if gguf.zero is None else 256, groups * gguf.fields).view(gguf.scale_dtype)
    supers = halves(packing.super_blocks(inputs), step / 32, gguf.super_scale_dtype)
    return Quantised(packing, codes, scales, super_scales=supers)


def _four_bits(scale_bytes: int) -> Callable[[Tensor], _Parts]:
    return lambda block: (split_fields(block[..., scale_bytes:], 4), block[..., :scale_bytes], None)


def _five_bits(scale_bytes: int) -> Callable[[Tensor], _Parts]:
    def read(block: Tensor) -> _Parts:
        scales, high, low = block.split([scale_bytes, 4, 16], dim=2)
        return split_fields(low, 4) | split_fields(high[..., None], 1).flatten(2) << 4, scales, None

    return read


def _q4_k(block: Tensor) -> _Parts:
    """Twelve bytes hold eight scales and eight minimums, of six bits each."""
    supers, scales, minimums, shared = block[..., :16].split(4, dim=2)
    fields = [
        torch.cat([first & 63, shared >> shift & 15 | first >> 6 << 4], dim=2)
        for first, shift in ((scales, 0), (minimums, 4))
    ]
    codes = split_fields(block[..., -128:].unflatten(2, (4, 32)), 4).flatten(2)
    # A minimum is subtracted, and an offset added, so its fp16 changes sign.
    return codes, torch.stack(fields, dim=3), supers ^ supers.new_tensor([0, 0, 0, 128])


def _q5_k(block: Tensor) -> _Parts:
    low, scales, supers = _q4_k(block)
    return low | split_fields(block[..., 16:48], 1) << 4, scales, supers


def _q6_k(block: Tensor) -> _Parts:
    low, high, scales, supers = block.split([128, 64, 16, 2], dim=2)
    low, high = (part.unflatten(2, (2, -1)) for part in (low, high))  # each half on its own
    return split_fields(low, 4) | split_fields(high, 2) << 4, scales, supers


# By kind: a block's bytes, and its reader.
_BLOCKS: dict[str, tuple[int, Callable[[Tensor], _Parts]]] = {
    "mxfp4": (17, _four_bits(1)),
    "q4_0": (18, _four_bits(2)),
    "q4_1": (20, _four_bits(4)),
    "q5_0": (22, _five_bits(2)),
    "q5_1": (24, _five_bits(4)),
    "q8_0": (34, lambda block: (block[..., 2:], block[..., :2], None)),
    "q4_k": (144, _q4_k),
    "q5_k": (176, _q5_k),
    "q6_k": (210, _q6_k),
}
