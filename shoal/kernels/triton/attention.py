"""Paged attention, for prefill and decode.

A row is one query head of one token. A program takes a tile of rows that share a sequence and a
KV head, so that a group's heads share one read of the cache. Products are fp16, and sums fp32.

When too few sequences decode to fill the chip, or one is far longer than the rest, a context's
splits are dealt out to several programs, and a second kernel merges them. When exact, every other
program splits in the same places, and merges in the same order, with the same tile. So all give
the same bits. In sparse attention, every token has its own tiles, and none is split.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import AttentionPattern, Batch
from shoal.kernels.pages import KVPages
from shoal.kernels.triton.chip import Chip
from shoal.kernels.triton.indexer import sequence_of
from shoal.kernels.triton.softmax import (
    attend_span,
    count_splits,
    empty_state,
    mean,
    merge,
    split_of,
    split_start,
)

_PROGRAMS_PER_MULTIPROCESSOR = 2


def attention(
    queries: Tensor,
    pages: KVPages,
    pattern: AttentionPattern,
    batch: Batch,
    blocks: Tensor | None,
    out: Tensor,
    chip: Chip,
    *,
    exact: bool,
) -> None:
    tokens, heads, key_dim = queries.shape
    _, kv_heads, page_size, head_dim = pages.values.shape
    (sequences, table_width), decodes = batch.page_table.shape, batch.decodes
    group, padded_dim = pattern.largest_group, max(16, triton.next_power_of_2(head_dim))
    middling = 64 if padded_dim <= 256 else 32  # rows in a tile, whose sums must fit in registers
    block = 64 if padded_dim <= 128 else 32  # positions at a time, which must fit in shared memory
    if padded_dim > 256 and not (pages.is_latent and pages.key_scales is None):
        block = 16
    max_splits = count_splits(table_width * page_size)
    sizes = {"HEADS": heads, "DIM": head_dim, "PADDED_DIM": padded_dim, "WINDOW": pattern.window}

    def launch(
        tiles: int, rows: int, lanes: int, is_decode: bool, parts: tuple[Tensor | None, ...]
    ) -> None:
        # Page ids take half the stages, so to fetch a block while using another takes five.
        is_roomy = chip.shared_bytes >= 160 << 10 or (rows == 16 and padded_dim <= 256)
        warps, stages = 8 if rows * padded_dim > 64 * 128 else 4, 5 if is_roomy else 3
        _attend[tiles, kv_heads, lanes](
            *(queries, pages.keys, pages.values, pages.key_scales, pages.value_scales),
            *(pattern.kv_head_of, pattern.sinks, blocks, batch.positions),
            *(batch.query_starts, batch.page_table, out, *parts),
            *(sequences, table_width, max_splits, pattern.scale * math.log2(math.e)),
            **sizes,
            TAIL=key_dim - head_dim,
            PADDED_TAIL=max(16, triton.next_power_of_2(key_dim - head_dim)),
            PADDED_HEADS=triton.next_power_of_2(heads),
            KV_HEADS=kv_heads,
            GROUP=group,
            PAGE=page_size,
            PAGE_STRIDE=pages.page_strides[0],
            SCALES_STRIDE=pages.page_strides[1],
            ROWS=rows,
            BLOCK=block,
            IS_DECODE=is_decode,
            SPLITS=blocks is None and (exact or lanes > 1),
            SPARSE_BLOCK=pattern.block_size,
            SPARSE_COUNT=0 if blocks is None else blocks.shape[1],
            CAP=pattern.soft_cap and pattern.soft_cap * math.log2(math.e),
            enable_fp_fusion=not exact,
            **chip.options(warps, stages),
        )

    if blocks is not None:
        launch(tokens * triton.cdiv(group, 16), 16, 1, True, (None, None))
        return
    if decodes:
        rows = middling if exact or group > 16 else 16
        tiles = decodes * triton.cdiv(group, rows)
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * chip.multiprocessors * batch.skew
        lanes = min(math.ceil(wanted / (tiles * kv_heads)), max_splits)
        if lanes == 1:
            launch(tiles, rows, lanes, True, (None, None))
        else:
            sums, mixes = (
                out.new_empty(decodes, heads, max_splits, width, dtype=torch.float32)
                for width in (2, padded_dim)
            )
            launch(tiles, rows, lanes, True, (sums, mixes))
            inputs = (batch.positions, pattern.sinks, sums, mixes, out, max_splits)
            _merge_splits[decodes, heads](*inputs, **sizes, num_warps=1, enable_fp_fusion=False)
    if decodes < sequences:
        rows = middling if exact or padded_dim > 128 else 128
        tiles = tokens * group // rows - decodes * group // rows + sequences - decodes
        launch(tiles, rows, 1, False, (None, None))


@triton.jit
def find_tile(
    query_starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence, and which of that sequence's tiles it takes.

    Sequence s numbers its tiles from query_starts[s] * GROUP // ROWS + s, which leaves each enough
    and needs no table. Programs count down from the end, so that long contexts start first, and
    the grid can stop short of the decoding sequences.
    """
    tile = tl.load(query_starts + sequences) * GROUP // ROWS + sequences - 1 - tl.program_id(0)
    sequence = -1
    for first in range(0, sequences, 256):
        each = first + tl.arange(0, 256)
        starts = tl.load(query_starts + each, each < sequences, other=0)
        sequence += tl.sum(
            ((each < sequences) & (starts * GROUP // ROWS + each <= tile)).to(tl.int32)
        )
    return sequence, tile - (tl.load(query_starts + sequence) * GROUP // ROWS + sequence)


@triton.jit
def _window_start(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)


@triton.jit(do_not_specialize=["sequences", "table_width", "max_splits"])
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
    query_starts: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    split_sums: tl.tensor,  # [tokens, HEADS, max_splits, (peak, total)]; None to merge here
    split_mixes: tl.tensor,  # [tokens, HEADS, max_splits, PADDED_DIM]
    sequences: tl.tensor,
    table_width: tl.tensor,
    max_splits: tl.tensor,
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
    IS_DECODE: tl.constexpr,
    SPLITS: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
    SPARSE_COUNT: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    if IS_DECODE:
        tiles = tl.cdiv(GROUP, ROWS)
        first_token, tile, tokens = tl.program_id(0) // tiles, tl.program_id(0) % tiles, 1
        sequence = (
            first_token if blocks is None else sequence_of(first_token, query_starts, sequences)
        )
    else:
        sequence, tile = find_tile(query_starts, sequences, GROUP, ROWS)
        first_token = tl.load(query_starts + sequence)
        tokens = tl.load(query_starts + sequence + 1) - first_token
        if tile * ROWS >= tokens * GROUP:
            return

    kv_head, every_head = tl.program_id(1), tl.arange(0, PADDED_HEADS)
    owners = tl.load(kv_head_of + every_head, every_head < HEADS, other=KV_HEADS)
    row, dim = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    token, member = row // GROUP, row % GROUP
    is_real = (token < tokens) & (member < tl.sum((owners == kv_head).to(tl.int32)))
    head = tl.sum((owners < kv_head).to(tl.int32)) + member
    index = (first_token + token).to(tl.int64) * HEADS + head
    queries += index[:, None] * (DIM + TAIL)
    inside = is_real[:, None] & (dim < DIM)
    query = tl.load(queries + dim, inside, other=0.0)
    query_tail = None
    if TAIL:
        tail = tl.arange(0, PADDED_TAIL)[None, :]
        query_tail = tl.load(queries + DIM + tail, is_real[:, None] & (tail < TAIL), other=0.0)

    first_position = tl.load(positions + first_token)
    if blocks is not None:
        blocks += first_token.to(tl.int64) * SPARSE_COUNT
        skipped = tl.maximum((first_position + 1) // SPARSE_BLOCK - (SPARSE_COUNT - 1), 0)
        first_position -= skipped * SPARSE_BLOCK
    position = first_position + token[:, None]
    start = _window_start(first_position + tile * ROWS // GROUP, WINDOW) // BLOCK * BLOCK
    end = first_position + tl.minimum((tile * ROWS + ROWS - 1) // GROUP + 1, tokens)
    page_ids = page_table + sequence.to(tl.int64) * table_width

    # fmt: off
    if SPLITS:
        peak, total, mixed = empty_state(ROWS, PADDED_DIM)
        lane, lanes = tl.program_id(2), tl.num_programs(2)
        for split in range(split_of(start) + lane, split_of(end - 1) + 1, lanes):
            low = tl.maximum(start, split_start(split))
            high = tl.minimum(end, split_start(split + 1))
            span_peak, span_total, span_mixed = attend_span(
                query, query_tail, position, keys, values, key_scales, value_scales, kv_head,
                page_ids, blocks, low, high, scale,
                PAGE_STRIDE, SCALES_STRIDE, DIM, TAIL, PAGE, WINDOW, BLOCK, SPARSE_BLOCK, CAP,
            )
            if split_sums is None:
                peak, total, mixed = merge(peak, total, mixed, span_peak, span_total, span_mixed)
            else:
                part = index * max_splits + split
                tl.store(split_sums + part * 2, span_peak, is_real)
                tl.store(split_sums + part * 2 + 1, span_total, is_real)
                cells = part[:, None] * PADDED_DIM + dim
                tl.store(split_mixes + cells, span_mixed, is_real[:, None])
    else:
        peak, total, mixed = attend_span(
            query, query_tail, position, keys, values, key_scales, value_scales, kv_head,
            page_ids, blocks, start, end, scale,
            PAGE_STRIDE, SCALES_STRIDE, DIM, TAIL, PAGE, WINDOW, BLOCK, SPARSE_BLOCK, CAP,
        )
    # fmt: on
    if split_sums is None:
        result = mean(peak, tl.where(is_real, total, 1.0), mixed, sinks, tl.where(is_real, head, 0))
        tl.store(out + index[:, None] * DIM + dim, result, inside)


@triton.jit(do_not_specialize=["max_splits"])
def _merge_splits(
    positions: tl.tensor,
    sinks: tl.tensor,
    split_sums: tl.tensor,
    split_mixes: tl.tensor,
    out: tl.tensor,
    max_splits: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    position, dim = tl.load(positions + tl.program_id(0)), tl.arange(0, PADDED_DIM)[None, :]
    index = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1) + tl.arange(0, 1)
    peak, total, mixed = empty_state(1, PADDED_DIM)
    first = split_of(_window_start(position, WINDOW))
    for split in tl.range(first, split_of(position) + 1, num_stages=4):
        part = index * max_splits + split
        span_peak, span_total = tl.load(split_sums + part * 2), tl.load(split_sums + part * 2 + 1)
        span_mixed = tl.load(split_mixes + part[:, None] * PADDED_DIM + dim)
        peak, total, mixed = merge(peak, total, mixed, span_peak, span_total, span_mixed)
    result = mean(peak, total, mixed, sinks, tl.program_id(1))
    tl.store(out + index[:, None] * DIM + dim, result, dim < DIM)
