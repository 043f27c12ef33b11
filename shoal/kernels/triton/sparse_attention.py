"""Attention over rows that each token has to itself: a selection, a window, or all that it sees.

A program takes a tile of one token's heads, which share one read of each row. It counts through
the first cache's rows in blocks, and then through the second's. Products are fp16, and sums fp32.

In a step with few tokens, a tile's blocks are split into spans for several programs, its lanes, of
which the last to finish merges their results. When exact, spans have a fixed length, and are merged
in the same order by one lane or by many.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import AttendedRows
from shoal.kernels.triton.chip import Chip, dot, early_launch, is_last_of, wait_for_inputs
from shoal.kernels.triton.indexer import sequence_of
from shoal.kernels.triton.narrow_floats import saturate
from shoal.kernels.triton.row_cache import most_rows, offsets_of, slots_of
from shoal.kernels.triton.softmax import State, empty_state, keep, mean, merge, read_cache
from shoal.kernels.triton.tiles import sparse_attention_tile

_LEAST_SPAN, _EXACT_SPAN = 128, 256  # in rows
_MOST_LANES = 16  # unless exact, since one program merges them all


def sparse_attention(
    queries: Tensor,
    caches: Sequence[AttendedRows],
    scale: float,
    sinks: Tensor | None,
    out: Tensor,
    chip: Chip,
    counters: Tensor,
    *,
    exact: bool,
) -> None:
    (tokens, heads, value_dim), (first, *others) = out.shape, caches
    tail, padded_dim = queries.shape[2] - value_dim, max(16, triton.next_power_of_2(value_dim))
    tile = sparse_attention_tile(chip, first.pages, heads, is_latent=tail > 0, exact=exact)
    tiles = tokens * triton.cdiv(heads, tile.rows)
    span = (_EXACT_SPAN if exact else _LEAST_SPAN) // tile.positions
    blocks = sum(triton.cdiv(_most_attended(cache), tile.positions) for cache in caches)
    spans = triton.cdiv(blocks, span) if exact else min(triton.cdiv(blocks, span), _MOST_LANES)
    lanes = max(min(tile.occupancy * chip.multiprocessors // tiles, spans), 1)
    room = spans if exact else lanes
    shape = (tiles * room if lanes > 1 else 1, tile.rows, padded_dim + 4)
    [second] = map(_arguments, others) if others else [(None, None, None, None, 0, 0, 0, 1, 1, 0)]
    _attend_to_rows[tiles, lanes](
        *(queries, sinks, out, out.new_empty(shape, dtype=torch.float32), counters, room),
        *(first.batch.positions, first.batch.query_starts, len(first.batch.page_table)),
        *(scale * math.log2(math.e), *_arguments(first), *second),
        HEADS=heads,
        DIM=value_dim,
        PADDED_DIM=padded_dim,
        TAIL=tail,
        PADDED_TAIL=max(16, triton.next_power_of_2(tail)),
        ROWS=tile.rows,
        BLOCK=tile.positions,
        SPAN=span,
        IS_EXACT=exact,
        enable_fp_fusion=not exact,
        **chip.options(tile.warps, tile.stages),
        **early_launch(),
    )


def _limit(cache: AttendedRows) -> int:
    """On a token's rows, or 0."""
    return cache.window or 0 if cache.selected is None else cache.selected.shape[1]


def _most_attended(cache: AttendedRows) -> int:
    return _limit(cache) or most_rows(cache.pages, cache.batch)


def _arguments(cache: AttendedRows) -> tuple[Tensor | int | None, ...]:
    pages, table = cache.pages, cache.batch.page_table
    strides = (pages.rows.stride(0), 0 if pages.scales is None else pages.scales.stride(0))
    sizes = (table.shape[1], *strides, pages.page_size, pages.ratio, _limit(cache))
    return pages.rows, pages.scales, cache.selected, table, *sizes


@triton.jit
def _count(position: tl.tensor, RATIO: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Of the rows that a token attends to."""
    count = (position + 1) // RATIO
    if LIMIT:
        count = tl.minimum(count, LIMIT)
    return count


@triton.jit
def _locate(
    page_ids: tl.tensor,
    selected: tl.tensor,
    skipped: tl.tensor,  # the rows before a window
    place: tl.tensor,  # among the token's rows
    end: tl.tensor,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
) -> tl.tensor:
    """The rows' slots. The last row repeats past the end, so that reading them needs no mask."""
    place = tl.minimum(place, end - 1)
    rows = skipped + place if selected is None else tl.load(selected + place, end > 0, other=0)
    return slots_of(page_ids, rows, end > 0, PAGE, RATIO)


@triton.jit
def _attend_blocks(
    state: "State",
    query: tl.tensor,  # [heads, padded DIM]
    query_tail: tl.tensor,  # [heads, padded TAIL], or None
    scale: tl.tensor,  # times log2(e)
    token: tl.tensor,
    position: tl.tensor,
    low: tl.tensor,  # of this cache's blocks. Either may lie outside them
    high: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    selected: tl.tensor,
    page_ids: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    LIMIT: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> "State":
    peak, total, mixed = state
    count, dim = _count(position, RATIO, LIMIT), tl.arange(0, query.shape[1])[None, :]
    start, end = tl.maximum(low, 0) * BLOCK, tl.minimum(high * BLOCK, count)
    skipped, down = (position + 1) // RATIO - count, tl.arange(0, BLOCK)
    if selected is not None:
        selected += token * LIMIT
    ahead = _locate(page_ids, selected, skipped, start + down, end, PAGE, RATIO)
    for first in range(start, end, BLOCK):
        # As in `attend_span`, a block is located in the turn before it is read.
        row = offsets_of(ahead, SCALES_STRIDE, 1, PAGE, RATIO)[:, None]
        cells = cache + offsets_of(ahead, PAGE_STRIDE, DIM + TAIL, PAGE, RATIO)[:, None]
        ahead = _locate(page_ids, selected, skipped, first + BLOCK + down, end, PAGE, RATIO)
        value = read_cache(cells + dim, scales, row, dim < DIM)
        scores = dot(query, tl.trans(value), tl.zeros((query.shape[0], BLOCK), tl.float32), None)
        if TAIL:
            tail = tl.arange(0, query_tail.shape[1])[None, :]
            key_tail = read_cache(cells + DIM + tail, scales, row, tail < TAIL)
            scores = dot(query_tail, tl.trans(key_tail), scores, None)
        if first + BLOCK > end:
            scores = tl.where((first + down < end)[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        total = tl.fma(total, decay, tl.sum(weights, axis=1))
        mixed = dot(weights.to(tl.float16), value, mixed * decay[:, None], None)
        peak = new_peak
    return peak, total, mixed


@triton.jit
def _load_query(cells: tl.tensor, mask: tl.tensor) -> tl.tensor:
    query = tl.load(cells, mask, other=0.0)
    if cells.dtype.element_ty != tl.float16:
        query = saturate(query.to(tl.float32)).to(tl.float16)
    return query


@triton.jit(do_not_specialize=["room", "sequences", "table_width", "other_table_width"])
def _attend_to_rows(
    queries: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # [tiles, room, ROWS, PADDED_DIM + 4], if there are several lanes
    counters: tl.tensor,
    room: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    selected: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    LIMIT: tl.constexpr,
    other_cache: tl.tensor,  # or None
    other_scales: tl.tensor,
    other_selected: tl.tensor,
    other_table: tl.tensor,
    other_table_width: tl.tensor,
    OTHER_PAGE_STRIDE: tl.constexpr,
    OTHER_SCALES_STRIDE: tl.constexpr,
    OTHER_PAGE: tl.constexpr,
    OTHER_RATIO: tl.constexpr,
    OTHER_LIMIT: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TAIL: tl.constexpr,  # the part of a row that follows its value
    PADDED_TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,  # in blocks. Unless exact, it is the least
    IS_EXACT: tl.constexpr,
) -> None:
    wait_for_inputs()
    tile, lane = tl.program_id(0), tl.program_id(1)
    token = (tile // tl.cdiv(HEADS, ROWS)).to(tl.int64)
    position = tl.load(positions + token)
    first_blocks = tl.cdiv(_count(position, RATIO, LIMIT), BLOCK)
    blocks = first_blocks
    if other_cache is not None:
        blocks += tl.cdiv(_count(position, OTHER_RATIO, OTHER_LIMIT), BLOCK)
    length = SPAN if IS_EXACT else tl.maximum(tl.cdiv(blocks, tl.num_programs(1)), SPAN)
    spans = tl.cdiv(blocks, length)
    lanes = tl.minimum(tl.num_programs(1), spans)
    if lane >= lanes:
        return

    sequence = sequence_of(token, query_starts, sequences).to(tl.int64)
    head = tile % tl.cdiv(HEADS, ROWS) * ROWS + tl.arange(0, ROWS)
    is_real, dim = head < HEADS, tl.arange(0, PADDED_DIM)[None, :]
    index, inside = (token * HEADS + head)[:, None], is_real[:, None] & (dim < DIM)
    queries += index * (DIM + TAIL)
    query, query_tail = _load_query(queries + dim, inside), None
    if TAIL:
        tail = tl.arange(0, PADDED_TAIL)[None, :]
        query_tail = _load_query(queries + DIM + tail, is_real[:, None] & (tail < TAIL))
    PARTIAL: tl.constexpr = ROWS * (PADDED_DIM + 4)
    partials += tile.to(tl.int64) * room * PARTIAL + tl.arange(0, ROWS) * (PADDED_DIM + 4)

    peak, total, mixed = empty_state(ROWS, PADDED_DIM)
    # Unless exact, a lane has one span, and so needs no second set of sums.
    for turn in range(tl.cdiv(spans - lane, lanes) if IS_EXACT else 1):
        span = lane + turn * lanes
        low, high = span * length, (span + 1) * length
        # fmt: off
        own = _attend_blocks(
            empty_state(ROWS, PADDED_DIM), query, query_tail, scale, token, position, low, high,
            cache, scales, selected, table + sequence * table_width,
            PAGE_STRIDE, SCALES_STRIDE, PAGE, RATIO, LIMIT, DIM, TAIL, BLOCK,
        )
        if other_cache is not None:
            own = _attend_blocks(
                own, query, query_tail, scale, token, position,
                low - first_blocks, high - first_blocks,
                other_cache, other_scales, other_selected,
                other_table + sequence * other_table_width,
                OTHER_PAGE_STRIDE, OTHER_SCALES_STRIDE, OTHER_PAGE, OTHER_RATIO, OTHER_LIMIT,
                DIM, TAIL, BLOCK,
            )
        # fmt: on
        if lanes > 1:
            keep(partials + span * PARTIAL, is_real, own[0], own[1], own[2])
        if not IS_EXACT:
            peak, total, mixed = own
        elif lanes == 1:
            peak, total, mixed = merge(peak, total, mixed, own[0], own[1], own[2])

    if lanes > 1:
        if not is_last_of(counters + tile, lanes):
            return
        peak, total, mixed = empty_state(ROWS, PADDED_DIM)
        for part in range(spans):
            cells = partials + part * PARTIAL
            part_peak = tl.load(cells + PADDED_DIM, is_real, other=0.0)
            part_total = tl.load(cells + PADDED_DIM + 1, is_real, other=0.0)
            part_mixed = tl.load(cells[:, None] + dim, is_real[:, None], other=0.0)
            peak, total, mixed = merge(peak, total, mixed, part_peak, part_total, part_mixed)
    result = mean(peak, tl.where(is_real, total, 1.0), mixed, sinks, tl.where(is_real, head, 0))
    tl.store(out + index * DIM + dim, result, inside)
