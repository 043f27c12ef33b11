"""An encoder's attention, in which each token sees all of its own sequence. It needs no cache.

A program takes a tile of one head's queries. Tiles and blocks are counted from their sequence's
start, so the other sequences change no bit.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.chip import Chip, dot
from shoal.kernels.triton.softmax import empty_state

_ROWS = 64


def encoder_attention(qkv: Tensor, starts: Tensor, scale: float, chip: Chip) -> Tensor:
    (tokens, _, heads, dim), sequences = qkv.shape, len(starts) - 1
    out, is_wide = qkv.new_empty(tokens, heads * dim), qkv.dtype == torch.float32
    _attend_to_all[tokens // _ROWS + sequences, heads](
        *(qkv, starts, out, sequences, scale * math.log2(math.e)),
        HEADS=heads,
        DIM=dim,
        PADDED_DIM=max(16, triton.next_power_of_2(dim)),
        ROWS=_ROWS,
        BLOCK=32 if is_wide else 64,
        PRECISION=chip.precision(qkv.dtype),
        **chip.options(4, 2),
    )
    return out


@triton.jit
def _find_tile(
    starts: tl.tensor, sequences: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence, and which of that sequence's tiles it takes.

    Sequence s numbers its tiles from starts[s] // ROWS + s, which leaves each enough and needs no
    table.
    """
    sequence = -1
    for first in range(0, sequences, 256):
        each = first + tl.arange(0, 256)
        first_tiles = tl.load(starts + each, each < sequences, other=0) // ROWS + each
        sequence += tl.sum(((each < sequences) & (first_tiles <= tl.program_id(0))).to(tl.int32))
    return sequence, tl.program_id(0) - (tl.load(starts + sequence) // ROWS + sequence)


@triton.jit(do_not_specialize=["sequences"])
def _attend_to_all(
    qkv: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,  # times log2(e)
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sequence, tile = _find_tile(starts, sequences, ROWS)
    first = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - first
    if tile * ROWS >= length:
        return
    WIDTH: tl.constexpr = HEADS * DIM
    row, dim = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    qkv += first.to(tl.int64) * 3 * WIDTH + tl.program_id(1) * DIM
    inside = (row < length) & (dim < DIM)
    query = tl.load(qkv + row * 3 * WIDTH + dim, inside, other=0.0)

    peak, total, mixed = empty_state(ROWS, PADDED_DIM)
    for block in range(0, length, BLOCK):
        seen = block + tl.arange(0, BLOCK)
        cells, is_there = (
            qkv + seen[:, None] * 3 * WIDTH + dim,
            (seen < length)[:, None] & (dim < DIM),
        )
        key = tl.load(cells + WIDTH, is_there, other=0.0)
        value = tl.load(cells + 2 * WIDTH, is_there, other=0.0)
        scores = dot(query, tl.trans(key), tl.zeros((ROWS, BLOCK), tl.float32), PRECISION) * scale
        scores = tl.where(seen[None, :] < length, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        mixed = dot(weights.to(value.dtype), value, mixed * decay[:, None], PRECISION)
        peak = new_peak
    out += first.to(tl.int64) * WIDTH + tl.program_id(1) * DIM
    tl.store(out + row * WIDTH + dim, mixed / total[:, None], inside)
