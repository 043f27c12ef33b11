"""Paged attention, for prefill and decode.

A row is one query head of one token. A program takes a tile of rows that share a sequence and a
KV head, so that a group's heads share one read of the cache. Products are fp16, and sums fp32.

The schedule may split a tile's context among several programs, of which the last to finish merges
their results. When exact, all programs split in the same places and merge in the same order, with
tiles that sum alike, so all give the same bits. In sparse attention, every token has its own tiles,
and none is split.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import AttentionPattern, Batch
from shoal.kernels.pages import KVPages
from shoal.kernels.triton.attention_schedule import Share, read_item
from shoal.kernels.triton.chip import Chip, early_launch, is_last_of, wait_for_inputs
from shoal.kernels.triton.indexer import sequence_of
from shoal.kernels.triton.softmax import (
    attend_span,
    empty_state,
    keep,
    mean,
    merge,
    split_of,
    split_start,
    window_start,
)
from shoal.kernels.triton.tile_table import AttentionTile
from shoal.kernels.triton.tiles import attention_tiles

_EXACT_PARTIALS = 4  # for each program, since exact splits are more than the programs need
_MERGED_VALUES = 256  # of a partial result, in the time that one position takes


def attention(
    queries: Tensor,
    pages: KVPages,
    pattern: AttentionPattern,
    batch: Batch,
    blocks: Tensor | None,
    out: Tensor,
    chip: Chip,
    counters: Tensor,
    schedule: Callable[[Batch, Share], Tensor],
    *,
    exact: bool,
) -> None:
    tokens, heads, key_dim = queries.shape
    _, kv_heads, page_size, head_dim = pages.values.shape
    group, padded_dim = pattern.largest_group, max(16, triton.next_power_of_2(head_dim))

    def launch(tile: AttentionTile, count: int, items: Tensor | None, room: int) -> None:
        shape = (room, kv_heads, tile.rows, padded_dim + 4)
        _attend[(count * kv_heads,)](
            *(queries, pages.keys, pages.values, pages.key_scales, pages.value_scales),
            *(pattern.kv_head_of, pattern.sinks, blocks, batch.positions, batch.last_seen),
            *(batch.query_starts, batch.page_table, out, items),
            *(out.new_empty(shape, dtype=torch.float32) if room else None, counters),
            *(*batch.page_table.shape, pattern.scale * math.log2(math.e)),
            HEADS=heads,
            DIM=head_dim,
            PADDED_DIM=padded_dim,
            WINDOW=pattern.window,
            TAIL=key_dim - head_dim,
            PADDED_TAIL=max(16, triton.next_power_of_2(key_dim - head_dim)),
            PADDED_HEADS=triton.next_power_of_2(heads),
            KV_HEADS=kv_heads,
            GROUP=group,
            PAGE=page_size,
            PAGE_STRIDE=pages.page_strides[0],
            SCALES_STRIDE=pages.page_strides[1],
            ROWS=tile.rows,
            BLOCK=tile.positions,
            IS_EXACT=exact and blocks is None,
            SPARSE_BLOCK=pattern.block_size,
            SPARSE_COUNT=0 if blocks is None else blocks.shape[1],
            CAP=pattern.soft_cap and pattern.soft_cap * math.log2(math.e),
            enable_fp_fusion=not exact,
            **chip.options(tile.warps, tile.stages),
            **early_launch(),
        )

    def launch_for(tile: AttentionTile, fewest_rows: int, most_rows: int) -> None:
        programs = triton.cdiv(tile.occupancy * chip.multiprocessors, kv_heads)
        room = programs * (_EXACT_PARTIALS if exact else 1)
        spans = (max(2 * tile.rows, 64), max(tile.rows * padded_dim // _MERGED_VALUES, 1))
        sizes = (group, fewest_rows, most_rows, tile.rows, pattern.window, *spans)
        items = schedule(batch, Share(*sizes, programs, room, exact))
        launch(tile, len(items), items, room)

    if blocks is not None:  # one tile for every step, so it is exact as it is
        few, _ = attention_tiles(chip, pages, 1, exact=False)
        return launch(few, tokens * triton.cdiv(group, few.rows), None, 0)
    few, many = attention_tiles(chip, pages, group, exact=exact)
    few_rows = 1 << 30 if few == many else max(few.rows, group)
    launch_for(few, group, few_rows)
    if few != many and batch.decodes < len(batch.page_table):
        launch_for(many, few_rows + 1, 1 << 30)
    return None


@triton.jit(do_not_specialize=["sequences", "table_width"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    kv_head_of: tl.tensor,
    sinks: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    last_seen: tl.tensor,
    query_starts: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    partials: tl.tensor,  # [any, KV_HEADS, ROWS, PADDED_DIM + 4]
    counters: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    TAIL: tl.constexpr,
    PADDED_TAIL: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_EXACT: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
    SPARSE_COUNT: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    every_head = tl.arange(0, PADDED_HEADS)
    owners = tl.load(kv_head_of + every_head, every_head < HEADS, other=KV_HEADS)
    first_head, members = (
        tl.sum((owners < kv_head).to(tl.int32)),
        tl.sum((owners == kv_head).to(tl.int32)),
    )
    wait_for_inputs()
    if blocks is None:
        own = read_item(items, item)
        sequence, first_token, tokens, first_position, tile, lane, lanes, first_partial = own
        if tokens == 0:
            return
    else:
        first_token, tile = item // tl.cdiv(GROUP, ROWS), item % tl.cdiv(GROUP, ROWS)
        sequence, tokens, lane, lanes = sequence_of(first_token, query_starts, sequences), 1, 0, 1
        blocks += first_token.to(tl.int64) * SPARSE_COUNT
        first_position = tl.load(positions + first_token)
        skipped = tl.maximum((first_position + 1) // SPARSE_BLOCK - (SPARSE_COUNT - 1), 0)
        first_position -= skipped * SPARSE_BLOCK

    row, dim = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    token, head = row // GROUP, first_head + row % GROUP
    is_real = (token < tokens) & (row % GROUP < members)
    index = (first_token + token).to(tl.int64) * HEADS + head
    queries += index[:, None] * (DIM + TAIL)
    inside = is_real[:, None] & (dim < DIM)
    query = tl.load(queries + dim, inside, other=0.0)
    query_tail = None
    if TAIL:
        tail = tl.arange(0, PADDED_TAIL)[None, :]
        query_tail = tl.load(queries + DIM + tail, is_real[:, None] & (tail < TAIL), other=0.0)

    position, earliest = first_position + token[:, None], first_position + tile * ROWS // GROUP
    start = window_start(earliest, WINDOW) // BLOCK * BLOCK
    end = first_position + tl.minimum((tile * ROWS + ROWS - 1) // GROUP + 1, tokens)
    last = position
    if last_seen is not None:
        last = tl.load(last_seen + first_token + token, token < tokens, other=0)[:, None]
        end = tl.max(last) + 1
    page_ids = page_table + sequence.to(tl.int64) * table_width
    PARTIAL: tl.constexpr = KV_HEADS * ROWS * (PADDED_DIM + 4)
    if partials is not None:
        partials += first_partial * PARTIAL + (kv_head * ROWS + tl.arange(0, ROWS)) * (
            PADDED_DIM + 4
        )

    # fmt: off
    if IS_EXACT:
        peak, total, mixed = empty_state(ROWS, PADDED_DIM)
        first_split = split_of(start)
        splits = split_of(end - 1) + 1 - first_split
        for split in range(lane, splits, lanes):
            low = tl.maximum(start, split_start(first_split + split))
            high = tl.minimum(end, split_start(first_split + split + 1))
            span_peak, span_total, span_mixed = attend_span(
                query, query_tail, position, last, earliest, keys, values, key_scales,
                value_scales, kv_head, page_ids, blocks, low, high, scale,
                PAGE_STRIDE, SCALES_STRIDE, DIM, TAIL, PAGE, WINDOW, BLOCK, SPARSE_BLOCK, CAP,
                IS_EXACT,
            )
            if lanes > 1:
                keep(partials + split * PARTIAL, is_real, span_peak, span_total, span_mixed)
            else:
                peak, total, mixed = merge(peak, total, mixed, span_peak, span_total, span_mixed)
    else:
        count, splits = tl.cdiv(end - start, BLOCK), lanes
        low = start + count * lane // lanes * BLOCK
        high = tl.minimum(end, start + count * (lane + 1) // lanes * BLOCK)
        peak, total, mixed = attend_span(
            query, query_tail, position, last, earliest, keys, values, key_scales, value_scales,
            kv_head, page_ids, blocks, low, high, scale,
            PAGE_STRIDE, SCALES_STRIDE, DIM, TAIL, PAGE, WINDOW, BLOCK, SPARSE_BLOCK, CAP,
            IS_EXACT,
        )
    # fmt: on
    if partials is not None and lanes > 1:
        if not IS_EXACT:
            keep(partials + lane * PARTIAL, is_real, peak, total, mixed)
        if not is_last_of(counters + first_partial * KV_HEADS + kv_head, lanes):
            return
        peak, total, mixed = empty_state(ROWS, PADDED_DIM)
        for part in tl.range(splits, loop_unroll_factor=4 if ROWS * PADDED_DIM <= 2048 else 1):
            cells = partials + part * PARTIAL
            part_peak = tl.load(cells + PADDED_DIM, is_real, other=0.0)
            part_total = tl.load(cells + PADDED_DIM + 1, is_real, other=0.0)
            part_mixed = tl.load(cells[:, None] + dim, is_real[:, None], other=0.0)
            peak, total, mixed = merge(peak, total, mixed, part_peak, part_total, part_mixed)
    result = mean(peak, tl.where(is_real, total, 1.0), mixed, sinks, tl.where(is_real, head, 0))
    tl.store(out + index[:, None] * DIM + dim, result, inside)
