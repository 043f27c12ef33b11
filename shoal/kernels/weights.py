"""Weights, as floats or as quantised codes."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels.gguf_types import GGUF_TYPES, GgufKind, GgufType

GROUP_MULTIPLE = 16  # a group is a multiple of this, or else the whole row
BYTE_BLOCK = 32
INT8_COMPUTE_KINDS = ("int4", "int8")
_ZERO_POINT_MASK = 31
_LEAST_SHORT_EXPONENT = 127 - 24  # as in csrc/bytes.h. `quantise` gives no smaller scale
_E2M1_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def join_nibbles(codes: Tensor) -> Tensor:
    """Each row's 4-bit codes, two to a byte, the first in the low half."""
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, ::2] | codes[:, 1::2] << 4


def split_nibbles(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def _interleave(codes: Tensor, bits: int) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[1] % (128 // bits)))
    codes = codes.unflatten(1, (-1, 16 // bits, 8)).mT.flatten(1)
    return join_nibbles(codes) if bits == 4 else codes


def _deinterleave(octets: Tensor, bits: int, inputs: int) -> Tensor:
    codes = split_nibbles(octets) if bits == 4 else octets
    return codes.reshape(len(codes), -1, 8, 16 // bits).mT.flatten(1)[:, :inputs]


def _plane_bytes(inputs: int, bits: int) -> int:
    """In whole blocks."""
    return math.ceil(inputs * bits / 128) * 16


@dataclass(frozen=True)
class Packing:
    """A quantised format: a weight is a code's value times a scale, which `group` inputs share.

    int4 codes are unsigned, and lose their group's zero point first. fp8 is e4m3. w8a8 is int8
    with one group, and multiplies in integers: each row of activations is rounded to int8 too.
    mxfp4 and nvfp4 codes are e2m1, and their scales are bytes: an exponent, and e4m3. nvfp4 also
    has a scale for each row. GGUF's kinds are described by their `GgufType`.
    """

    kind: Literal["int4", "int8", "w8a8", "fp8", "mxfp4", "nvfp4"] | GgufKind
    group: int | None = None  # None for the whole row
    is_reordered: bool = False  # whether the inputs have been sorted into their groups
    int8_activations: bool = False  # whether they are rounded to int8, in blocks of BYTE_BLOCK
    # With those, for int4 whose scales are bf16: the C++ kernels hold `Quantised.short_words`.
    has_short_scales: bool = False
    fp8_activations: bool = False  # for fp8: whether each row of them is rounded to e4m3 too
    # The inputs in a K-quant's super-block. Page hashes take in the repr, which mustn't change.
    super_block: int | None = field(default=None, repr=False)

    @property
    def gguf(self) -> GgufType | None:
        return GGUF_TYPES.get(self.kind)

    @property
    def bits(self) -> int:
        if self.gguf:
            return self.gguf.bits
        return 4 if self.kind == "int4" or self.is_fp4 else 8

    @property
    def low_bits(self) -> int:
        """Those of a code that `pack` keeps together. Any others lie at the end of the row."""
        return 8 if self.bits == 8 else 4

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def is_fp4(self) -> bool:
        return self.kind in ("mxfp4", "nvfp4")

    @property
    def is_widened(self) -> bool:
        """Whether a GPU turns the codes into 16-bit floats, or else multiplies them as they are."""
        return not (self.kind == "w8a8" or self.fp8_activations)

    @property
    def scale_dtype(self) -> torch.dtype:
        """Of `Quantised.scale_words`."""
        if self.gguf:
            return self.gguf.scale_dtype
        return torch.uint8 if self.is_fp4 else torch.int32

    def group_size(self, inputs: int) -> int:
        return min(self.group or inputs, inputs)

    def groups(self, inputs: int) -> int:
        return math.ceil(inputs / self.group_size(inputs))

    def super_blocks(self, inputs: int) -> int:
        return math.ceil(inputs / self.super_block) if self.super_block else 0

    def with_int8_activations(self, inputs: int) -> Self:
        """The same, with them if it can: it must be int4 or int8, in whole blocks."""
        fits = not (inputs % BYTE_BLOCK or self.group_size(inputs) % BYTE_BLOCK)
        return replace(self, int8_activations=fits and self.kind in INT8_COMPUTE_KINDS)

    def pack(self, codes: Tensor) -> Tensor:
        """Rows of codes as bytes. Those to be widened are padded, and interleaved in blocks.

        A block is four 32-bit words. Word w has the inputs 8 * i + 2 * w in its low half, and those
        that follow them in its high half: what one thread of a tensor core takes, pair by pair.
        Any high bits follow in blocks of the same form, where two or four blocks share each nibble.
        """
        if not self.is_widened:
            return codes
        if not (width := self.high_bits):
            return _interleave(codes, self.bits)
        high = _interleave(F.pad(codes >> 4, (0, -codes.shape[1] % (128 // width))), 4)
        shifts = torch.arange(0, 4, width, dtype=torch.uint8, device=codes.device)[:, None]
        shared = (high.unflatten(1, (-1, len(shifts), 16)) << shifts).sum(2, dtype=torch.uint8)
        return torch.cat([_interleave(codes & 15, 4), shared.flatten(1)], dim=1)

    def unpack(self, octets: Tensor, inputs: int) -> Tensor:
        if not self.is_widened:
            return octets
        if not (width := self.high_bits):
            return _deinterleave(octets, self.bits, inputs)
        low, shared = octets.tensor_split([self.low_bytes(inputs)], dim=1)
        shifts = torch.arange(0, 4, width, dtype=torch.uint8, device=octets.device)[:, None]
        high = shared.unflatten(1, (-1, 1, 16)) >> shifts & (2**width - 1) * 0x11
        return _deinterleave(low, 4, inputs) | _deinterleave(high.flatten(1), 4, inputs) << 4

    def low_bytes(self, inputs: int) -> int:
        """Of a packed row, before any high bits."""
        return _plane_bytes(inputs, self.low_bits) if self.is_widened else inputs

    def packed_bytes(self, inputs: int) -> int:
        return self.low_bytes(inputs) + _plane_bytes(inputs, self.high_bits)

    def row_bytes(self, inputs: int) -> int:
        word = 2 if self.has_short_scales else self.scale_dtype.itemsize
        scales = word * self.groups(inputs) + 4 * (self.kind == "nvfp4")
        if self.gguf:
            scales += self.super_blocks(inputs) * self.gguf.super_scale_dtype.itemsize
        return math.ceil(inputs * self.bits / 8) + scales


Format = torch.dtype | Packing
MXFP4, NVFP4 = Packing("mxfp4", group=32), Packing("nvfp4", group=16)


@dataclass(frozen=True)
class Quantised:
    """Rows of a matrix, on their way between a checkpoint's layout and a kernel set's."""

    packing: Packing
    codes: Tensor  # [rows, inputs] in uint8, one to a byte
    scales: Tensor  # [rows, groups] in fp32, or for fp4 and GGUF's kinds as `scale_words`
    zeros: Tensor | None = None  # [rows, groups], for int4
    order: Tensor | None = None  # [inputs]: the input that each column of codes belongs to
    row_scales: Tensor | None = None  # [rows] in fp32, for nvfp4
    super_scales: Tensor | None = None  # [rows, super-blocks], in words of fp16 fields

    @classmethod
    def from_words(
        cls, packing: Packing, codes: Tensor, words: Tensor, super_scales: Tensor | None = None
    ) -> Self:
        if packing.gguf:
            scales = words.contiguous().flatten().view(packing.scale_dtype).view(len(words), -1)
            groups = packing.groups(codes.shape[1])
            return cls(packing, codes, scales[:, :groups], super_scales=super_scales)
        if packing.is_fp4:
            return cls(
                packing, codes, words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
            )
        if packing.kind != "int4":
            return cls(packing, codes, words.view(torch.float32))
        scales = (words & ~_ZERO_POINT_MASK).view(torch.float32)
        return cls(packing, codes, scales, words & _ZERO_POINT_MASK)

    def to(self, device: torch.device) -> Self:
        tensors = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return type(self)(self.packing, **tensors)

    def crop(self, rows: slice, columns: slice, packing: Packing) -> Self:
        """A part, in a packing whose groups each lie within one of ours, and take its scale."""
        codes = self.codes[rows, columns]
        step = packing.group_size(codes.shape[1])
        group = self.packing.group_size(self.codes.shape[1])
        groups = torch.arange(columns.start, columns.stop, step, device=codes.device) // group
        zeros = None if self.zeros is None else self.zeros[rows, groups]
        row_scales = None if self.row_scales is None else self.row_scales[rows]
        part = type(self)(packing, codes, self.scales[rows, groups], zeros, self.order, row_scales)
        if self.super_scales is None or not packing.super_block or not self.packing.super_block:
            return part
        starts = torch.arange(columns.start, columns.stop, packing.super_block, device=codes.device)
        supers = self.super_scales[rows, starts // self.packing.super_block]
        return replace(part, super_scales=supers)

    def scale_words(self) -> Tensor:
        """As integers, with any zero point in the last five bits. No 16-bit scale uses those."""
        words = self.scales.contiguous().view(self.packing.scale_dtype)
        return words if self.zeros is None else words & ~_ZERO_POINT_MASK | self.zeros.int()

    def short_words(self) -> Tensor:
        """The same in 16 bits: five of a bf16 scale's exponent, its fraction, and a zero point."""
        assert self.zeros is not None
        if not (self.scales < 2**8).all():
            raise ShoalError("a weight is too large for int4 with int8_compute, or isn't finite")
        scales = (self.scales.contiguous().view(torch.int32) >> 16) - (_LEAST_SHORT_EXPONENT << 7)
        return (scales << 4 | self.zeros).to(torch.int16)

    def values(self) -> Tensor:
        """The matrix in fp32, with its inputs in their own order."""
        inputs = self.codes.shape[1]
        group_of = torch.arange(inputs, device=self.codes.device) // self.packing.group_size(inputs)
        if self.packing.is_fp4:
            return self._fp4_values(group_of)
        if gguf := self.packing.gguf:
            scales, *offsets = (each[:, group_of] for each in self.gguf_factors())
            values = sum(offsets, (self.codes.view(torch.int8) - (gguf.zero or 0)) * scales)
        elif self.zeros is None:
            levels = self.codes.view(
                torch.float8_e4m3fn if self.packing.kind == "fp8" else torch.int8
            )
            values = levels.float() * self.scales[:, group_of]
        else:
            values = (self.codes.int() - self.zeros[:, group_of]).float() * self.scales[:, group_of]
        return values if self.order is None else values[:, self.order.argsort()]

    def gguf_factors(self) -> tuple[Tensor, ...]:
        """The groups' scales, and then any offsets, as [rows, groups]. fp32 holds them exactly."""
        packing, gguf = self.packing, self.packing.gguf
        assert gguf
        assert packing.group

        def fields(words: Tensor, dtype: torch.dtype) -> Tensor:
            return words.contiguous().flatten().view(dtype).view(*words.shape, -1).float()

        factors = fields(self.scales, gguf.field_dtype)
        if self.super_scales is not None and packing.super_block:
            starts = torch.arange(factors.shape[1], device=factors.device) * packing.group
            factors *= fields(self.super_scales, torch.float16)[:, starts // packing.super_block]
        return factors.unbind(2)

    def _fp4_values(self, group_of: Tensor) -> Tensor:
        sizes = torch.tensor(_E2M1_SIZES, device=self.codes.device)
        if self.packing.kind == "nvfp4":
            scales = self.scales.view(torch.float8_e4m3fn).float()
        else:
            scales = (self.scales.int() << 23).view(torch.float32)
        values = torch.cat([sizes, -sizes])[self.codes.int()] * scales[:, group_of]
        return values if self.row_scales is None else values * self.row_scales[:, None]


@dataclass(frozen=True)
class Weight:
    """`count` matrices of [outputs, inputs]. The layouts are their kernel set's own business."""

    data: Tensor
    outputs: int
    inputs: int
    count: int = 1
    packing: Packing | None = None
    scales: Tensor | None = None  # as `Quantised.scale_words`
    order: Tensor | None = None  # [count, inputs] in int32, as `Quantised.order`
    row_scales: Tensor | None = None  # as `Quantised.row_scales`
    super_scales: Tensor | None = None  # as `Quantised.super_scales`
