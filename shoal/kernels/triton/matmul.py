"""A matmul for one matrix or a stack, in floats or quantised codes.

It computes weight @ x.T, so that weights are the operand that tensor cores take from registers,
and a tile can have as few as 16 rows of x. An output is one chain of the same matrix instruction,
in order of k, whatever the tile. So it is batch-invariant, unless the tile splits that chain.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shoal.kernels.triton import activations, gguf
from shoal.kernels.triton.chip import (
    Chip,
    dot,
    early_launch,
    is_last_of,
    is_nvidia,
    wait_for_inputs,
)
from shoal.kernels.triton.dequantise import dequantise, scale_of
from shoal.kernels.triton.tile_table import MatmulTile
from shoal.kernels.weights import Weight

_LONGEST_GROUP = 1 << 24


def matmul(
    x: Tensor,
    weight: Weight,
    dtype: torch.dtype,
    chip: Chip,
    tile: MatmulTile,
    counters: Tensor,
    *,
    bias: Tensor | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    """x @ weight.T + bias, as `dtype`.

    With `starts`, matrix m takes the rows from starts[m] up to starts[m + 1]. Without, row r takes
    matrix r % count.
    """
    packing, data, row_scales, per_word = weight.packing, weight.data, None, 1
    if weight.order is not None:
        x = activations.reorder(x, weight.order, starts)
    if packing and packing.is_widened:
        data, per_word = data.view(torch.int32), 32 // packing.low_bits
    elif packing:
        data = data.view(torch.float8_e4m3fn if packing.fp8_activations else torch.int8)
        x, row_scales = activations.round_rows(x, data.dtype)

    rows, count = len(x) // weight.count, weight.count
    # Uneven groups leave each matrix at most one tile that isn't full.
    uneven = (len(x) + min(count, len(x)) * (tile.rows - 1)) // tile.rows
    down = triton.cdiv(rows, tile.rows) if starts is None else uneven
    programs = down * triton.cdiv(weight.outputs, tile.outputs)
    out, partials = x.new_empty(len(x), weight.outputs, dtype=dtype), None
    if tile.splits > 1:
        partials = x.new_empty(programs, tile.splits, tile.outputs, tile.rows, dtype=torch.float32)

    operands: list[Any] = [x, data]
    is_aligned = not any((each.data_ptr() | each[0].nbytes) % 16 for each in operands)
    are_rows_adjacent = count == 1 or starts is not None
    if has_descriptors := tile.has_descriptors and is_aligned and are_rows_adjacent:
        blocks = ([tile.rows, tile.inputs], [tile.outputs, tile.inputs // per_word])
        operands = list(map(TensorDescriptor.from_tensor, operands, blocks))
    group = _inputs_of_a_scale_word(weight)
    _matmul[programs, count if starts is None else 1, tile.splits](
        *(*operands, weight.scales, weight.row_scales, row_scales, bias, starts, out),
        *(partials, counters, rows, down),
        **gguf.arguments(weight),
        OUTPUTS=weight.outputs,
        INPUTS=weight.inputs,
        ROW_WIDTH=data.shape[1],
        X_WIDTH=x.shape[1],
        COUNT=count,
        PADDED_COUNT=triton.next_power_of_2(count),
        KIND=packing.kind if packing else "float",
        PER_WORD=per_word,
        GROUP=group,
        RUN=math.gcd(tile.inputs, group or tile.inputs),
        HEIGHT=tile.rows,
        WIDTH=tile.outputs,
        STEP=tile.inputs,
        STAGES=chip.options(tile.warps, tile.stages)["num_stages"],
        HAS_DESCRIPTORS=has_descriptors,
        PRECISION=chip.precision(x.dtype),
        **chip.options(tile.warps, tile.stages),
        **early_launch(),
    )
    return out


def _inputs_of_a_scale_word(weight: Weight) -> int | None:
    """None if there is no scale that can't wait until the sum is done."""
    if not (packing := weight.packing):
        return None
    if packing.gguf:
        return gguf.inputs_of_a_scale_word(packing)
    group = packing.group if packing.groups(weight.inputs) > 1 else None
    if packing.bits == 8:
        return group
    # A lone group is taken to be longer than any step, and a word has the scales of four in fp4.
    return (group or _LONGEST_GROUP) * (4 if packing.is_fp4 else 1)


@triton.jit
def _find_group(
    starts: tl.tensor,
    tile: tl.tensor,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's matrix, its first row, and the end of that matrix's rows. A spare tile has none."""
    each = tl.arange(0, PADDED_COUNT)
    firsts = tl.load(starts + each, each < COUNT, other=0)
    ends = tl.load(starts + each + 1, each < COUNT, other=0)
    tiles = tl.cdiv(ends - firsts, HEIGHT)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    # One sum finds all three, since one matrix at most has the tile. Rows are under 2^25.
    fields = each.to(tl.int64) << 50 | (firsts + within * HEIGHT).to(tl.int64) << 25 | ends
    found = tl.sum(tl.where((within >= 0) & (within < tiles), fields, 0))
    top, end = (found >> 25) & (2**25 - 1), found & (2**25 - 1)
    return (found >> 50).to(tl.int32), top.to(tl.int32), end.to(tl.int32)


@triton.jit
def _settle(total: tl.tensor) -> tl.tensor:
    """Has Hopper finish a product whose weights are in registers, before the loop goes on.

    Triton would let the next step write over those while they are still being read.
    """
    if is_nvidia(9):
        total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit(do_not_specialize=["rows", "tiles"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # each split's sums, or None
    counters: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    high_bits: tl.tensor,  # this and the next three are for GGUF's kinds, and otherwise None
    super_scales: tl.tensor,
    GGUF: tl.constexpr,
    SUPER_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    KIND: tl.constexpr,
    PER_WORD: tl.constexpr,  # the inputs in each element of `weight`
    GROUP: tl.constexpr,  # those that share an element of `scales`
    RUN: tl.constexpr,  # those that lie in one step, and in one group
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    HAS_DESCRIPTORS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Programs run down a band of tiles before they move across, to share the L2 cache.
    BAND: tl.constexpr = 16 if starts is None else 1 if HEIGHT < 64 else 4
    band_programs = BAND * tl.cdiv(OUTPUTS, WIDTH)
    band_top, place = tl.program_id(0) // band_programs * BAND, tl.program_id(0) % band_programs
    band_height = tl.minimum(tiles - band_top, BAND)
    tile, left = band_top + place % band_height, place // band_height * WIDTH
    wait_for_inputs()
    if starts is None:
        matrix, top, end = tl.program_id(1), tile * HEIGHT, rows
    else:
        matrix, top, end = _find_group(starts, tile, COUNT, PADDED_COUNT, HEIGHT)
        if top >= end:
            return
    row, column = top + tl.arange(0, HEIGHT), left + tl.arange(0, WIDTH)[:, None]
    has_row, is_real = row < end, column < OUTPUTS
    row = row.to(tl.int64) * COUNT + matrix if starts is None else row.to(tl.int64)
    output = matrix.to(tl.int64) * OUTPUTS + column

    WORDS: tl.constexpr = STEP // PER_WORD
    first, last = 0, tl.cdiv(INPUTS, STEP)
    if partials is not None:
        split, splits = tl.program_id(2), tl.num_programs(2)
        first, last = last * split // splits, last * (split + 1) // splits
    total = tl.zeros((WIDTH, HEIGHT), tl.int32 if KIND == "w8a8" else tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        k, words = step * STEP, None
        inputs_left = STEP if INPUTS % STEP == 0 else INPUTS - k
        if HAS_DESCRIPTORS:
            a, b = x.load([top, k]), weight.load([matrix * OUTPUTS + left, step * WORDS])
        else:
            across, word = tl.arange(0, STEP), tl.arange(0, WORDS)
            words_left = WORDS if INPUTS % STEP == 0 else ROW_WIDTH - step * WORDS
            has_input = has_row[:, None] & (across < inputs_left)
            a = tl.load(x + row[:, None] * X_WIDTH + k + across, has_input, other=0.0)
            cells = weight + output * ROW_WIDTH + step * WORDS + word
            b = tl.load(cells, is_real & (word < words_left), other=0.0)
        if GROUP is not None:
            run = tl.arange(0, STEP // RUN)[None, :] * RUN
            own = scales + (k + run) // GROUP * (COUNT * OUTPUTS) + output
            words = tl.load(own, is_real & (run < inputs_left), other=0)

        if KIND == "w8a8":
            total = tl.dot(b, tl.trans(a), total, out_dtype=tl.int32)
        elif GGUF is not None:
            held = (high_bits, super_scales, output, is_real, k, inputs_left)
            b = gguf.widen(b, words, *held, GGUF, SUPER_BLOCK, INPUTS, ROW_WIDTH, a.dtype)
            total = _settle(dot(b, tl.trans(a), total, PRECISION))
        elif PER_WORD > 1:
            b = dequantise(b.to(tl.uint32, bitcast=True), words, KIND, a.dtype)
            total = _settle(dot(b, tl.trans(a), total, PRECISION))
        elif GROUP is not None:  # a step lies within one group, whose scales apply to the product
            part = dot(b, tl.trans(a), tl.zeros_like(total), PRECISION)
            total = tl.fma(part, tl.broadcast_to(scale_of(words, KIND), part.shape), total)
        else:
            total = dot(b, tl.trans(a), total, PRECISION)

    result = total.to(tl.float32)
    if partials is not None:
        partials += tl.program_id(0) * splits * result.numel
        partials += tl.arange(0, WIDTH)[:, None] * HEIGHT + tl.arange(0, HEIGHT)
        tl.store(partials + split * result.numel, result)
        if not is_last_of(counters + tl.program_id(0), splits):
            return
        result = tl.zeros_like(result)
        for each in tl.range(splits, loop_unroll_factor=2):
            result += tl.load(partials + each * result.numel, cache_modifier=".cg")
    if scales is not None and GROUP is None:
        result *= scale_of(tl.load(scales + output, is_real), KIND)
    if row_scales is not None:
        result *= tl.load(row_scales + row, has_row)
    if output_scales is not None:
        result *= tl.load(output_scales + output, is_real)
    if bias is not None:
        result += tl.load(bias + output, is_real).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, result, has_row & is_real)
