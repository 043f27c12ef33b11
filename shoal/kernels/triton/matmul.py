"""A matmul for one matrix or a stack, in floats or quantised codes.

It computes weight @ x.T, so that weights are the operand that tensor cores take from registers,
and a tile can have as few as 16 rows of x. An output is one chain of the same matrix instruction,
in order of k, whatever the tile. So it is batch-invariant, unless the tile splits that chain.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shoal.kernels.triton import activations
from shoal.kernels.triton.chip import Chip, dot, early_launch, is_last_of, wait_for_inputs
from shoal.kernels.triton.dequantise import dequantise, scale_of
from shoal.kernels.triton.tiles import Tile
from shoal.kernels.weights import Weight


def matmul(
    x: Tensor,
    weight: Weight,
    dtype: torch.dtype,
    chip: Chip,
    tile: Tile,
    counters: Tensor,
    *,
    bias: Tensor | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    """x @ weight.T + bias, as `dtype`.

    With `starts`, matrix m takes the rows from starts[m] up to starts[m + 1]. Without, row r takes
    matrix r % count.
    """
    packing, data, row_scales = weight.packing, weight.data, None
    if weight.order is not None:
        x = activations.reorder(x, weight.order, starts)
    if packing and packing.is_widened:
        data = data.view(torch.int32)
    elif packing:
        data = data.view(torch.float8_e4m3fn if packing.fp8_activations else torch.int8)
        x, row_scales = activations.round_rows(x, data.dtype)

    rows, count = len(x) // weight.count, weight.count
    # Uneven groups leave each matrix at most one tile that isn't full.
    uneven = (len(x) + min(count, len(x)) * (tile.rows - 1)) // tile.rows
    down = triton.cdiv(rows, tile.rows) if starts is None else uneven
    programs = down * triton.cdiv(weight.outputs, tile.outputs)
    group, step = packing.group_size(weight.inputs) if packing else weight.inputs, tile.inputs
    if packing and packing.is_fp4:
        group = 4 * packing.group
    if group < weight.inputs and row_scales is not None:
        step = math.gcd(step, group)
    out, partials = x.new_empty(len(x), weight.outputs, dtype=dtype), None
    if tile.splits > 1:
        partials = x.new_empty(programs, tile.splits, tile.outputs, tile.rows, dtype=torch.float32)
    a, b = x, data
    if tile.tma:
        a = TensorDescriptor.from_tensor(x, [tile.rows, step])
        b = TensorDescriptor.from_tensor(
            data,
            [tile.outputs, step * packing.bits // 32 if packing and packing.is_widened else step],
        )
    # NVIDIA's matrix units have no fp32, and three TF32 products come close.
    splits_fp32 = chip.backend == "cuda" and x.dtype == torch.float32
    _matmul[programs, count if starts is None else 1, tile.splits](
        *(a, b, weight.scales, weight.row_scales, row_scales, bias, starts, out),
        *(partials, counters, rows, down),
        OUTPUTS=weight.outputs,
        INPUTS=weight.inputs,
        ROW_WIDTH=data.shape[1],
        X_WIDTH=x.shape[1],
        COUNT=count,
        PADDED_COUNT=triton.next_power_of_2(count),
        KIND=packing.kind if packing else "float",
        PER_WORD=32 // packing.bits if packing and packing.is_widened else 1,
        GROUP=group,
        RUN=step
        if group == weight.inputs and not (packing and packing.is_fp4)
        else math.gcd(step, group),
        HEIGHT=tile.rows,
        WIDTH=tile.outputs,
        STEP=step,
        PRECISION="tf32x3" if splits_fp32 else "ieee",
        STAGES=tile.stages,
        TMA=tile.tma,
        FLIP=tile.flip,
        **chip.options(tile.warps, tile.stages),
        **early_launch(),
    )
    return out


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
    firsts, ends = (
        tl.load(starts + each, each < COUNT, 0),
        tl.load(starts + each + 1, each < COUNT, 0),
    )
    tiles = tl.cdiv(ends - firsts, HEIGHT)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    # One sum finds all three, since one matrix at most has the tile.
    fields = each.to(tl.int64) << 48 | (firsts + within * HEIGHT).to(tl.int64) << 24 | ends
    found = tl.sum(tl.where((within >= 0) & (within < tiles), fields, 0))
    return (
        (found >> 48).to(tl.int32),
        (found >> 24 & 0xFFFFFF).to(tl.int32),
        (found & 0xFFFFFF).to(tl.int32),
    )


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
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    KIND: tl.constexpr,
    PER_WORD: tl.constexpr,  # the inputs in each element of `weight`
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # of inputs that lie in one step, and in one group
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
    FLIP: tl.constexpr,
) -> None:
    # Programs run down a band of tiles before they move across, to share the L2 cache.
    BAND: tl.constexpr = 8 if starts is None else 1 if HEIGHT < 64 else 4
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

    SCALES_EACH_STEP: tl.constexpr = GROUP < INPUTS or KIND == "int4" or PER_WORD == 8
    first, last = 0, INPUTS
    if partials is not None:
        share = tl.cdiv(tl.cdiv(INPUTS, STEP), tl.num_programs(2)) * STEP
        first = tl.multiple_of(tl.program_id(2) * share, STEP)
        last = tl.minimum(first + share, INPUTS)
    across, word = tl.arange(0, STEP)[None, :], tl.arange(0, STEP // PER_WORD)[None, :]
    total = tl.zeros(
        (HEIGHT, WIDTH) if FLIP else (WIDTH, HEIGHT), tl.int32 if KIND == "w8a8" else tl.float32
    )
    for step in tl.range(first // STEP, tl.cdiv(last, STEP), num_stages=STAGES):
        k = step * STEP
        remaining = STEP if INPUTS % STEP == 0 else INPUTS - k
        words_left = STEP if INPUTS % STEP == 0 else ROW_WIDTH - step * word.numel
        if TMA:
            a, b = x.load([top, k]), weight.load([matrix * OUTPUTS + left, step * word.numel])
        else:
            a = tl.load(
                x + row[:, None] * X_WIDTH + k + across,
                has_row[:, None] & (across < remaining),
                0.0,
            )
            b = tl.load(
                weight + output * ROW_WIDTH + step * word.numel + word,
                is_real & (word < words_left),
                0.0,
            )
        words = None
        if SCALES_EACH_STEP:
            run = tl.arange(0, STEP // RUN)[None, :] * RUN
            cells = scales + (k + run) // GROUP * (COUNT * OUTPUTS) + output
            words = tl.load(cells, is_real & (run < remaining), other=0)
        if KIND == "w8a8":
            total = tl.dot(b, tl.trans(a), total, out_dtype=tl.int32)
        elif PER_WORD > 1:
            b = dequantise(b.to(tl.uint32, bitcast=True), words, KIND, a.dtype)
            total = dot(b, tl.trans(a), total, PRECISION)
        elif SCALES_EACH_STEP:
            if FLIP:
                total += dot(a, tl.trans(b), tl.zeros_like(total), PRECISION) * tl.trans(
                    scale_of(words, KIND)
                )
            else:
                part = dot(b, tl.trans(a), tl.zeros_like(total), PRECISION)
                total = tl.fma(part, tl.broadcast_to(scale_of(words, KIND), part.shape), total)
        elif FLIP:
            total = dot(a, tl.trans(b), total, PRECISION)
        else:
            total = dot(b, tl.trans(a), total, PRECISION)
    if FLIP:
        total = tl.trans(total)

    result = total.to(tl.float32)
    if partials is not None:
        splits, within = (
            tl.num_programs(2),
            tl.arange(0, WIDTH)[:, None] * HEIGHT + tl.arange(0, HEIGHT),
        )
        partials += tl.program_id(0) * splits * (WIDTH * HEIGHT)
        tl.store(partials + tl.program_id(2) * (WIDTH * HEIGHT) + within, result)
        if not is_last_of(counters + tl.program_id(0), splits):
            return
        result = tl.zeros_like(result)
        for split in tl.range(splits, loop_unroll_factor=2):
            result += tl.load(partials + split * (WIDTH * HEIGHT) + within, cache_modifier=".cg")
    if KIND != "float" and not SCALES_EACH_STEP:
        result *= scale_of(tl.load(scales + output, is_real), KIND)
    if row_scales is not None:
        result *= tl.load(row_scales + row, has_row)
    if output_scales is not None:
        result *= tl.load(output_scales + output, is_real)
    if bias is not None:
        result += tl.load(bias + output, is_real).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, result, has_row & is_real)
