"""GGUF's quantised types, as the kernels hold them."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

GgufKind = Literal["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k"]


class GgufType(NamedTuple):
    """A weight is (code - `zero`) times its group's scale. Without a `zero`, it adds an offset.

    Scales and offsets are fp16. In a K-quant each is a byte instead, times its super-block's fp16.
    """

    bits: int
    zero: int | None
    group: int = 32
    super_block: int | None = None

    @property
    def fields(self) -> int:
        """That a group has: its scale, and any offset."""
        return 2 if self.zero is None else 1

    @property
    def field_dtype(self) -> torch.dtype:
        return torch.int8 if self.super_block else torch.float16

    @property
    def scale_dtype(self) -> torch.dtype:
        """Of a word that holds a group's fields."""
        return _WORDS[self.fields * self.field_dtype.itemsize]

    @property
    def super_scale_dtype(self) -> torch.dtype:
        return _WORDS[2 * self.fields]


_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
GGUF_TYPES: dict[str, GgufType] = {
    "q4_0": GgufType(4, zero=8),
    "q4_1": GgufType(4, zero=None),
    "q5_0": GgufType(5, zero=16),
    "q5_1": GgufType(5, zero=None),
    "q8_0": GgufType(8, zero=0),  # its codes are signed
    "q4_k": GgufType(4, zero=None, super_block=256),
    "q5_k": GgufType(5, zero=None, super_block=256),
    "q6_k": GgufType(6, zero=32, group=16, super_block=256),
}


def split_fields(octets: Tensor, width: int) -> Tensor:
    """The last axis's lowest fields of `width` bits, then its next ones, and so on.

    That axis is one byte, or a multiple of 8. Torch is slow along short axes of bytes, so these
    move in wider types.
    """
    shifts, mask = range(0, 8, width), (1 << width) - 1
    if octets.shape[-1] == 1:
        every = torch.arange(256, dtype=torch.uint8, device=octets.device)
        table = torch.stack([every >> shift & mask for shift in shifts], dim=1)
        words = table.view(_WORDS[len(shifts)]).flatten().index_select(0, octets.flatten().int())
        return words.view(torch.uint8).view(*octets.shape[:-1], -1)
    whole = octets.clone(memory_format=torch.contiguous_format)
    out = whole.new_empty(*whole.shape[:-1], len(shifts), whole.shape[-1])
    for part, shift in zip(out.view(torch.int64).unbind(-2), shifts, strict=True):
        part.copy_((whole >> shift & mask).view(torch.int64))
    return out.flatten(-2)
