"""Latent attention's up-projections, in a step that has both expanded and absorbed sequences.

They apply to an expanded sequence's cached latents, and to an absorbed one's queries and results.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch, LatentLayer
from shoal.kernels.pages import KVPages
from shoal.kernels.triton.chip import Chip, dot, early_launch, wait_for_inputs
from shoal.kernels.triton.expansion_plan import Plan, filled_rows
from shoal.kernels.triton.indexer import sequence_of
from shoal.kernels.triton.narrow_floats import saturate
from shoal.kernels.triton.softmax import read_cache
from shoal.kernels.weights import Weight

_STEP = tl.constexpr(64)  # inputs in each turn of a loop
_GATHERED_ROWS, _GATHER_OCCUPANCY = 16, 4


class _Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    occupancy: int = 2  # programs for each multiprocessor


def _expansion_tile(chip: Chip) -> _Tile:
    return _Tile(128, 128, 4, 3) if chip.is_hopper else _Tile(64, 128, 4, 3)


def project_absorbed(
    x: Tensor, weight: Weight, is_absorbed: Tensor, out: Tensor, chip: Chip
) -> None:
    """`Kernels.linear_by_head` for only some tokens, into the first columns of `out`."""
    (tokens, heads, width), tile = x.shape, _Tile(64, 128, 4, 3)
    _project_absorbed[triton.cdiv(tokens, tile.rows), heads](
        *(x, weight.data, is_absorbed, out, tokens),
        *(heads, width, out.shape[2], weight.inputs, weight.outputs, tile.rows, tile.outputs),
        **chip.options(tile.warps, tile.stages),
        **early_launch(),
    )


def expand(
    pages: KVPages,
    layer: LatentLayer,
    batch: Batch,
    plan: Plan,
    first_row: int,
    keys: Tensor,
    values: Tensor,
    chip: Chip,
) -> None:
    """Fill `keys` and `values`, [heads, rows, width], from the plan's `first_row` on."""
    tile, (heads, rows, key_dim) = _expansion_tile(chip), keys.shape
    latent, plain = layer.value_up.inputs, layer.key_up.inputs
    latents, sequences = layer.value_up.data.new_empty(rows, latent), len(batch.page_table)
    _gather_latents[(_GATHER_OCCUPANCY * chip.multiprocessors,)](
        *(pages.keys, pages.key_scales, plan.row_starts, plan.lengths, batch.page_table),
        *(latents, keys, sequences, batch.page_table.shape[1], first_row, rows, heads, latent),
        *(plain, key_dim - plain, *map(triton.next_power_of_2, (latent, key_dim - plain))),
        *(pages.keys.shape[2], *pages.page_strides, _GATHERED_ROWS),
        **early_launch(),
    )
    _expand[(tile.occupancy * chip.multiprocessors,)](
        *(latents, layer.key_up.data, layer.value_up.data, plan.row_starts, keys, values),
        *(sequences, first_row, rows, heads, latent, plain, key_dim, values.shape[2]),
        *(tile.rows, tile.outputs),
        **chip.options(tile.warps, tile.stages),
        **early_launch(),
    )


@triton.jit
def _project(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    is_real: tl.tensor,  # [ROWS, 1]
    left: tl.tensor,  # the first of the columns
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,  # if so, `matrix` has a row for each input
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    has_column = across < (COLUMNS if OUTPUTS % COLUMNS == 0 else OUTPUTS - left)
    matrix += left * (1 if IS_TRANSPOSED else INPUTS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, _STEP):
        k = first + tl.arange(0, _STEP)
        a = tl.load(x + (down * X_STRIDE + k[None, :]), (k < INPUTS)[None, :] & is_real, other=0.0)
        cells = k[:, None] * OUTPUTS + across if IS_TRANSPOSED else across * INPUTS + k[:, None]
        b = tl.load(matrix + cells, (k < INPUTS)[:, None] & has_column, other=0.0)
        total = dot(a, b, total, None)
    if out.dtype.element_ty == tl.float16:
        total = saturate(total)
    tl.store(out + left + (down * OUT_STRIDE + across), total, has_column & is_real)


@triton.jit(do_not_specialize=["tokens"])
def _project_absorbed(
    x: tl.tensor,
    weight: tl.tensor,
    is_absorbed: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wait_for_inputs()
    top, head = tl.program_id(0) * ROWS, tl.program_id(1)
    token = top + tl.arange(0, ROWS)[:, None]
    flags = tl.load(is_absorbed + token, token < tokens, other=0)
    if tl.sum(flags) > 0:
        row = top.to(tl.int64) * HEADS + head
        own, target = x + row * X_WIDTH, out + row * OUT_WIDTH
        matrix = weight + head * (INPUTS * OUTPUTS)
        for left in range(0, OUTPUTS, COLUMNS):
            _project(
                own, matrix, target, flags > 0, left,
                HEADS * X_WIDTH, HEADS * OUT_WIDTH, INPUTS, OUTPUTS, False, ROWS, COLUMNS,
            )  # fmt: skip


@triton.jit(do_not_specialize=["sequences", "table_width", "first_row", "rows"])
def _gather_latents(
    cache: tl.tensor,
    scales: tl.tensor,
    row_starts: tl.tensor,
    lengths: tl.tensor,
    page_table: tl.tensor,
    latents: tl.tensor,
    keys: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PLAIN: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Also ends each head's key with the rotary part. Rows past a context's end get zeros."""
    wait_for_inputs()
    dim, tail = tl.arange(0, PADDED_LATENT)[None, :], tl.arange(0, PADDED_ROTARY)[None, :]
    filled = filled_rows(row_starts, sequences, first_row, rows)
    for top in range(tl.program_id(0) * ROWS, filled, tl.num_programs(0) * ROWS):
        sequence = sequence_of(first_row + top, row_starts, sequences)
        row = top + tl.arange(0, ROWS)[:, None]
        position = first_row + row - tl.load(row_starts + sequence)
        is_real = position < tl.load(lengths + sequence)
        page_ids = page_table + sequence.to(tl.int64) * table_width
        page = tl.load(page_ids + position // PAGE, is_real, other=0).to(tl.int64)
        cells = cache + page * PAGE_STRIDE + position % PAGE * (LATENT + ROTARY)
        unit = page * SCALES_STRIDE + position % PAGE
        latent = read_cache(cells + dim, scales, unit, is_real & (dim < LATENT))
        rotated = read_cache(cells + LATENT + tail, scales, unit, is_real & (tail < ROTARY))
        tl.store(latents + row * LATENT + dim, latent.to(tl.float32), dim < LATENT)
        for head in range(HEADS):
            ends = keys + (head * rows + row) * (PLAIN + ROTARY) + PLAIN
            tl.store(ends + tail, rotated, tail < ROTARY)


@triton.jit(do_not_specialize=["sequences", "first_row", "rows"])
def _expand(
    latents: tl.tensor,
    key_up: tl.tensor,
    value_up: tl.tensor,
    row_starts: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sequences: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PLAIN: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile is some columns of one head's keys, or of its values, for a block of rows."""
    wait_for_inputs()
    tiles = filled_rows(row_starts, sequences, first_row, rows) // ROWS * HEADS
    key_parts, value_parts = tl.cdiv(PLAIN, COLUMNS), tl.cdiv(VALUE_DIM, COLUMNS)
    for number in range(tl.program_id(0), tiles * (key_parts + value_parts), tl.num_programs(0)):
        part, head = number // tiles, number % HEADS
        row = number % tiles // HEADS * ROWS
        x, target = latents + row * LATENT, head * rows + row
        if part < key_parts:
            matrix, out = key_up + head * (LATENT * PLAIN), keys + target * KEY_DIM
            left = part * COLUMNS
            _project(
                x, matrix, out, True, left, LATENT, KEY_DIM, LATENT, PLAIN, True, ROWS, COLUMNS
            )
        else:
            matrix, out = value_up + head * (LATENT * VALUE_DIM), values + target * VALUE_DIM
            left = (part - key_parts) * COLUMNS
            _project(
                x,
                matrix,
                out,
                True,
                left,
                LATENT,
                VALUE_DIM,
                LATENT,
                VALUE_DIM,
                False,
                ROWS,
                COLUMNS,
            )
