"""The KV cache as kernels see it: a layer's keys and values, or its recurrent state."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

# By `kv_cache_dtype`. fp8 is e4m3, held as bytes since most GPUs can't convert it.
KV_DTYPES = {"float16": torch.float16, "fp8": torch.uint8, "int8": torch.int8}
KV_DTYPE = KV_DTYPES["float16"]
INTEGER_KV_DTYPE = torch.int16  # what `auto` may give the C++ kernels
# As in csrc/cache.h. They keep attention's sums within int32.
_MOST_KEY, _MOST_KEY_NORM, _MOST_VALUE = 32767, 46300, 16383


@dataclass(frozen=True)
class RowPages:
    """A cache of one row for each `ratio` positions, which all heads share.

    Row r is written by position p = (r + 1) * ratio - 1, and only tokens from there on see it. It
    lies in that position's page, at place p % page_size // ratio. Other places may hold anything.
    """

    rows: Tensor  # [pages, places, width], with any stride between pages
    page_size: int  # in positions
    ratio: int = 1
    scales: Tensor | None = None  # [pages, places] in fp32, if the rows are fp8 or int8, not fp16

    def locate(self, page_ids: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The pages and places of these rows of one sequence."""
        positions = (numbers + 1) * self.ratio - 1
        return page_ids[positions // self.page_size], positions % self.page_size // self.ratio

    def read(self, page_ids: Tensor, numbers: Tensor) -> Tensor:
        """As [rows, width] in fp32."""
        where = self.locate(page_ids, numbers)
        return _decode(self.rows[where], None if self.scales is None else self.scales[where])


@dataclass(frozen=True)
class KVPages:
    """One layer's cache. Both are [pages, kv_heads, page_size, head_dim], with any strides.

    A latent cache has one head, whose value is a view of the first part of its key. Where
    int16 keys are transposed, each two values stay together, which only `read` and `write` know.
    """

    keys: Tensor
    values: Tensor
    # But for fp16, [pages, kv_heads, page_size] in fp32. A latent cache's two are one tensor.
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    memory: Tensor | None = None  # of keys and values, as [2, pages, the rest], or 1 if latent
    index_keys: Tensor | None = None  # [pages, page_size, width] in fp16, for sparse attention

    @property
    def is_latent(self) -> bool:
        return self.values.shape[-1] < self.keys.shape[-1]

    @property
    def parts(self) -> list[Tensor]:
        """Views of all its memory, with a row for each page."""
        own = [self.keys, self.key_scales, self.index_keys]
        own += [] if self.is_latent else [self.values, self.value_scales]
        in_order = (x if x.is_contiguous() else x.mT for x in own if x is not None)
        return [part.view(len(part), -1) for part in in_order]

    def within(self, offset: int, first_head: int, kv_heads: int, head_dim: int) -> "KVPages":
        """A smaller layer's cache in this one's memory, from `offset` among each token's values."""
        assert self.memory is not None
        pages, _, page_size, _ = self.keys.shape
        own = self.memory[..., offset * page_size : (offset + kv_heads * head_dim) * page_size]
        keys, values = own.view(2, pages, kv_heads, page_size, head_dim)
        if not self.keys.is_contiguous():  # they are transposed within a page
            keys = own[0].view(pages, kv_heads, head_dim, page_size).mT
        heads = slice(first_head, first_head + kv_heads)
        scales = (x if x is None else x[:, heads] for x in (self.key_scales, self.value_scales))
        return KVPages(keys, values, *scales)

    def rows_within(self, offset: int, values: int, width: int, ratio: int) -> RowPages:
        """A cache of rows in this one's memory, with `values` of each token's from `offset`."""
        assert self.memory is not None
        page_size = self.keys.shape[2]
        own = self.memory[0, :, offset * page_size :][:, : values * page_size // width * width]
        return RowPages(own.view(KV_DTYPE).unflatten(1, (-1, width)), page_size, ratio)

    @property
    def latent_rows(self) -> RowPages:
        scales = None if self.key_scales is None else self.key_scales[:, 0]
        return RowPages(self.keys[:, 0], self.keys.shape[2], scales=scales)

    @property
    def index_rows(self) -> RowPages:
        assert self.index_keys is not None
        return RowPages(self.index_keys, self.keys.shape[2])

    @property
    def page_strides(self) -> tuple[int, int]:
        """Of keys and values, and of scales."""
        return self.values.stride(0), 0 if self.key_scales is None else self.key_scales.stride(0)

    def read(self, slots: Tensor, *, values: bool = False) -> Tensor:
        """The keys, or else the values, as [slots, kv_heads, width] in fp32."""
        cache, scales, where = self._locate(slots, values)
        return _decode(cache[where].flatten(2), None if scales is None else scales[where])

    def write(self, slots: Tensor, heads: Tensor, *, values: bool = False) -> None:
        cache, scales, where = self._locate(slots, values)
        if scales is None:
            cache[where] = saturate(heads)
            return
        units = scales[where] = _units(heads, cache.dtype, values)
        levels = (heads / units[..., None]).unflatten(2, cache.shape[3:])
        is_fp8 = cache.dtype == torch.uint8
        codes = levels.to(torch.float8_e4m3fn) if is_fp8 else levels.round().to(cache.dtype)
        cache[where] = codes.view(cache.dtype)

    def _locate(
        self, slots: Tensor, values: bool
    ) -> tuple[Tensor, Tensor | None, tuple[Tensor, slice, Tensor]]:
        cache, scales = (self.values, self.value_scales) if values else (self.keys, self.key_scales)
        pages, kv_heads, page_size, _ = cache.shape
        if cache.dtype == INTEGER_KV_DTYPE and cache.stride(3) != 1:  # transposed two at a time
            cache = cache.mT.view(pages, kv_heads, -1, page_size, 2).transpose(2, 3)
        return cache, scales, (slots // page_size, slice(None), slots % page_size)


@dataclass(frozen=True)
class StatePages:
    """Where a recurrent layer keeps each sequence's state: in pages of an attention layer's buffer.

    The state's value i lies in chunk c = (offset + i) // chunk, which is part c % parts of the
    sequence's page number c // parts. A row of the page table begins with two columns' numbers.
    The pages to read are listed from the first, and those to write from the second, unless that is
    negative. A sequence at position 0 reads zeros instead.
    """

    memory: Tensor  # [parts, pages, chunk] in fp32
    offset: int = 0

    def after(self, values: int) -> Self:
        return replace(self, offset=self.offset + values)


def _decode(codes: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return codes.float()
    levels = codes.view(torch.float8_e4m3fn) if codes.dtype == torch.uint8 else codes
    return levels.float() * scales[..., None]


def _units(heads: Tensor, dtype: torch.dtype, are_values: bool) -> Tensor:
    """What a code of 1 is worth, for each head."""
    sizes = heads.abs().amax(dim=2).clamp(min=1e-30)
    if dtype != INTEGER_KV_DTYPE:
        return sizes / (127 if dtype == torch.int8 else 448)
    if are_values:
        return sizes / _MOST_VALUE
    return torch.maximum(sizes / _MOST_KEY, torch.linalg.vector_norm(heads, dim=2) / _MOST_KEY_NORM)


def saturate(x: Tensor) -> Tensor:
    """To fp16. An infinite value would turn a masked position's zero weight into NaN."""
    limit = torch.finfo(KV_DTYPE).max
    return x.clamp(-limit, limit).to(KV_DTYPE)
