"""Attention's online softmax: over a span of positions, and from span to span.

Its state is, for each row: the `peak` score, the `total` of the weights 2^(score - peak), and the
values `mixed` by those weights. A span that a row can't see leaves that row's bits as they are.

When exact, a context is split at fixed positions, into spans of 256, 512, 768, ... So a short
context has short spans to spread over the chip, and a long one has few to merge.
"""

import triton
import triton.language as tl

from shoal.kernels.triton.chip import dot
from shoal.kernels.triton.elementwise import tanh
from shoal.kernels.triton.narrow_floats import decode_e4m3, saturate

_FIRST_SPAN = tl.constexpr(256)
State = tuple[tl.tensor, tl.tensor, tl.tensor]  # quoted below, or Triton would try to call it


@triton.jit
def window_start(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)


@triton.jit
def split_start(split: tl.tensor) -> tl.tensor:
    return split * (split + 1) // 2 * _FIRST_SPAN


@triton.jit
def split_of(position: tl.tensor) -> tl.tensor:
    # With 4 in place of the exact 1, the root is far enough from an integer to round safely.
    return (tl.sqrt((position // _FIRST_SPAN * 8 + 4).to(tl.float32)).to(tl.int32) - 1) // 2


@triton.jit
def empty_state(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> "State":
    # The peak is finite, since the difference of two infinities is NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def merge(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    later_peak: tl.tensor,
    later_total: tl.tensor,
    later_mixed: tl.tensor,
) -> "State":
    new_peak = tl.maximum(peak, later_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(later_peak - new_peak)
    mixed = mixed * old[:, None] + later_mixed * new[:, None]
    return new_peak, total * old + later_total * new, mixed


@triton.jit
def keep(
    cells: tl.tensor, is_real: tl.tensor, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> None:
    """A partial result's row is its mixed values, then its peak and its total."""
    tl.store(cells[:, None] + tl.arange(0, mixed.shape[1]), mixed, is_real[:, None])
    tl.store(cells + mixed.shape[1], peak, is_real)
    tl.store(cells + mixed.shape[1] + 1, total, is_real)


@triton.jit
def mean(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * 1.44269504 - peak)
    return mixed / total[:, None]


@triton.jit
def read_cache(cells: tl.tensor, scales: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In fp16, from a cache of any type."""
    x = tl.load(cells, mask, other=0)
    if scales is not None:
        levels = x if cells.dtype.element_ty == tl.int8 else decode_e4m3(x)
        units = tl.load(scales + row, tl.max(mask.to(tl.int32), 1, keep_dims=True) > 0, other=0.0)
        x = saturate(levels.to(tl.float32) * units).to(tl.float16)
    return x


@triton.jit
def _locate(
    page_ids: tl.tensor,
    blocks: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For a block of positions from `first`: each one's page, and its row within that."""
    place = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
    is_cached = place < end
    if blocks is not None:
        chosen = tl.load(blocks + place // SPARSE_BLOCK, is_cached, other=0)
        place = chosen * SPARSE_BLOCK + place % SPARSE_BLOCK
    place = place.to(tl.uint32)  # which divides in fewer instructions
    page = tl.load(page_ids + place // PAGE, is_cached, other=0)
    return page, kv_head * PAGE + (place % PAGE).to(tl.int32)


@triton.jit
def _sum_exactly(weights: tl.tensor) -> tl.tensor:
    """Of each row of up to 128 weights, in integers, so that no tile's order of adding shows."""
    # The bits of 1 + w count w in units of 2^-23. What the ones add wraps round, and is taken off.
    units = tl.sum((weights + 1).to(tl.uint32, bitcast=True), axis=1)
    return (units - weights.shape[1] * 0x3F800000 % 2**32).to(tl.float32) * 2**-23


@triton.jit
def attend_span(
    query: tl.tensor,  # [rows, padded head_dim]
    query_tail: tl.tensor,  # [rows, padded TAIL], for a latent cache; else None
    position: tl.tensor,  # [rows, 1]
    last: tl.tensor,  # [rows, 1]: the last position that each sees
    earliest: tl.tensor,  # of the rows' own positions
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    kv_head: tl.tensor,
    page_ids: tl.tensor,
    blocks: tl.tensor,  # if not None, positions count through these blocks alone
    start: tl.tensor,  # a multiple of BLOCK, so that blocks lie at absolute positions
    end: tl.tensor,
    scale: tl.tensor,  # times log2(e)
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,  # a latent key's rotary part, which follows its value
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
    CAP: tl.constexpr,  # times log2(e)
    IS_EXACT: tl.constexpr,
) -> "State":
    peak, total, mixed = empty_state(query.shape[0], query.shape[1])
    dim = tl.arange(0, query.shape[1])[None, :]
    ahead = _locate(page_ids, blocks, kv_head, start, end, PAGE, BLOCK, SPARSE_BLOCK)
    for block in range(start, end, BLOCK):
        # Triton would wait for these if they were read in the turn that prefetches their pages.
        page, within = ahead[0].to(tl.int64), ahead[1]
        ahead = _locate(page_ids, blocks, kv_head, block + BLOCK, end, PAGE, BLOCK, SPARSE_BLOCK)
        seen = block + tl.arange(0, BLOCK)
        row = (page * SCALES_STRIDE + within)[:, None]
        offsets = (page * PAGE_STRIDE + within * (DIM + TAIL))[:, None]
        is_cached = (seen < end)[:, None] & (dim < DIM)
        if WINDOW is not None:  # a page behind every row's window may be another sequence's by now
            is_cached &= (seen > earliest - WINDOW)[:, None]
        key = read_cache(keys + offsets + dim, key_scales, row, is_cached)
        scores = dot(query, tl.trans(key), tl.zeros((query.shape[0], BLOCK), tl.float32), None)
        if TAIL:
            tail = tl.arange(0, query_tail.shape[1])[None, :]
            has_tail = (seen < end)[:, None] & (tail < TAIL)
            key_tail = read_cache(keys + offsets + DIM + tail, key_scales, row, has_tail)
            scores, value = dot(query_tail, tl.trans(key_tail), scores, None), key
        else:
            value = read_cache(values + offsets + dim, value_scales, row, is_cached)

        if CAP is not None:
            scores = tanh(scores * (scale / CAP))
        if WINDOW is not None:
            is_near = seen[None, :] > position - WINDOW
            scores = tl.where(is_near & (seen[None, :] <= last), scores, float("-inf"))
        elif block + BLOCK > earliest:
            scores = tl.where(seen[None, :] <= last, scores, float("-inf"))
        gain = scale if CAP is None else tl.full((), CAP, tl.float32)
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * gain)
        weights, decay = tl.exp2(tl.fma(scores, gain, -new_peak[:, None])), tl.exp2(peak - new_peak)
        total = tl.fma(total, decay, _sum_exactly(weights) if IS_EXACT else tl.sum(weights, axis=1))
        mixed = dot(weights.to(tl.float16), value, mixed * decay[:, None], None)
        peak = new_peak
    return peak, total, mixed
