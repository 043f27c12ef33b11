"""DeepSeek-V4's compressor, which pools runs of positions into rows.

A row is a running softmax over its positions, in order: those of its own run, after those of the
run before if there are two series. The state has each unfinished row's peak, total and weighted
sum, in the series that the row's next position adds to.

One kernel finishes rows, all at once. Another then brings the state up to date. Both round alike,
so a row's bits don't depend on where a step began.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch
from shoal.kernels.pages import StatePages
from shoal.kernels.triton.indexer import sequence_of
from shoal.kernels.triton.states import cells, state_arguments

_CHANNELS = 128  # of a program


def compress(projected: Tensor, bias: Tensor, state: StatePages, batch: Batch) -> Tensor:
    tokens, sequences, width = len(projected), len(batch.page_table), bias.shape[2]
    out, across = bias.new_empty(tokens, width, dtype=torch.float32), triton.cdiv(width, _CHANNELS)
    inputs = (projected, bias, *state_arguments(state, batch), *bias.shape, _CHANNELS)
    _finish_rows[tokens, across](out, sequences, *inputs, enable_fp_fusion=False)
    _keep_unfinished_rows[sequences, across](*inputs, enable_fp_fusion=False)
    return out


@triton.jit
def _pool(
    projected: tl.tensor,  # of the sequence's first token in the step
    bias: tl.tensor,
    run: tl.tensor,  # that the row ends with
    start: tl.tensor,  # that token's position
    end: tl.tensor,  # the position to stop before
    page_ids: tl.tensor,
    memory: tl.tensor,
    offset: tl.tensor,
    PARTS: tl.constexpr,
    pages: tl.tensor,
    CHUNK: tl.constexpr,
    RATIO: tl.constexpr,
    SERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's peak, total and weighted sum. They are zeros until it has a position."""
    channel, first_run = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), run + 1 - SERIES
    inside, found = channel < WIDTH, tl.tuple([])
    has_past = inside & (start > tl.maximum(first_run * RATIO, 0))
    for part in tl.static_range(3):
        index = offset + (part * SERIES + tl.maximum(start // RATIO - first_run, 0)) * WIDTH
        old = cells(memory, index + channel, page_ids, has_past, pages, PARTS, CHUNK)
        found += (tl.load(old, has_past, other=0.0),)
    peak, total, weighted = found
    for position in range(tl.maximum(first_run * RATIO, start), end):
        column = (position // RATIO - first_run) * WIDTH + channel
        own = projected + tl.cast(position - start, tl.int64) * (2 * SERIES * WIDTH) + column
        value = tl.load(own, inside, other=0.0).to(tl.float32)
        gate = tl.load(own + SERIES * WIDTH, inside, other=0.0).to(tl.float32)
        gate += tl.load(bias + position % RATIO * (SERIES * WIDTH) + column, inside, other=0.0)
        before = tl.where(total == 0, gate, peak)
        peak = tl.maximum(before, gate)
        decay, weight = tl.exp(before - peak), tl.exp(gate - peak)
        total, weighted = total * decay + weight, weighted * decay + value * weight
    return peak, total, weighted


@triton.jit(do_not_specialize=["sequences", "table_width", "pages"])
def _finish_rows(
    out: tl.tensor,
    sequences: tl.tensor,
    projected: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    memory: tl.tensor,
    offset: tl.tensor,
    PARTS: tl.constexpr,
    pages: tl.tensor,
    CHUNK: tl.constexpr,
    RATIO: tl.constexpr,
    SERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    end, result = tl.load(positions + token) + 1, tl.zeros((BLOCK,), tl.float32)
    if end % RATIO == 0:
        sequence = sequence_of(token, query_starts, sequences)
        first, row = tl.load(query_starts + sequence).to(tl.int64), table + sequence * table_width
        # fmt: off
        pooled = _pool(
            projected + first * (2 * SERIES * WIDTH), bias, end // RATIO - 1,
            tl.load(positions + first), end, row + tl.load(row),
            memory, offset, PARTS, pages, CHUNK, RATIO, SERIES, WIDTH, BLOCK,
        )
        # fmt: on
        result = pooled[2] / pooled[1]
    tl.store(out + token * WIDTH + channel, result, channel < WIDTH)


@triton.jit(do_not_specialize=["table_width", "pages"])
def _keep_unfinished_rows(
    projected: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    memory: tl.tensor,
    offset: tl.tensor,
    PARTS: tl.constexpr,
    pages: tl.tensor,
    CHUNK: tl.constexpr,
    RATIO: tl.constexpr,
    SERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, row = tl.load(query_starts + sequence), table + sequence * table_width
    count, target = tl.load(query_starts + sequence + 1) - first, tl.load(row + 1)
    if (count == 0) | (target < 0):
        return
    start, rows = tl.load(positions + first), tl.tuple([])
    projected += first.to(tl.int64) * (2 * SERIES * WIDTH)
    for series in tl.static_range(SERIES):
        run = (start + count) // RATIO + (SERIES - 1 - series)
        # fmt: off
        rows += _pool(
            projected, bias, run, start, start + count, row + tl.load(row),
            memory, offset, PARTS, pages, CHUNK, RATIO, SERIES, WIDTH, BLOCK,
        )
        # fmt: on

    tl.debug_barrier()  # it may be written where it was read
    for each in tl.static_range(3 * SERIES):
        index = offset + (each % 3 * SERIES + each // 3) * WIDTH + channel
        new = cells(memory, index, row + target, channel < WIDTH, pages, PARTS, CHUNK)
        tl.store(new, rows[each], channel < WIDTH)
