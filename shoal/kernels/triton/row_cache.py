"""Caches of rows that all heads share: rotating a row, storing it, and finding it again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch, Rotation
from shoal.kernels.pages import RowPages
from shoal.kernels.triton.chip import early_launch, wait_for_inputs
from shoal.kernels.triton.elementwise import with_strides
from shoal.kernels.triton.narrow_floats import saturate

_ROTATED_VALUES = 2048  # by one program


def rotate(heads: Tensor, rotation: Rotation, positions: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, count, width), out = heads.shape, heads.new_empty(heads.shape, dtype=dtype)
    padded = triton.next_power_of_2(width)
    block = min(triton.next_power_of_2(count), max(_ROTATED_VALUES // padded, 1))
    _rotate[tokens, triton.cdiv(count, block)](
        *(*with_strides(heads), positions, rotation.rope, rotation.gains, rotation.biases, out),
        float(rotation.epsilon),
        HEADS=count,
        WIDTH=width,
        FIRST=rotation.first,
        ROTARY=rotation.rope.shape[1],
        LAG=rotation.lag,
        IS_INTERLEAVED=rotation.is_interleaved,
        IS_INVERSE=rotation.is_inverse,
        BLOCK_HEADS=block,
        PADDED_WIDTH=padded,
        **early_launch(),
    )
    return out


def store_rows(rows: Tensor, pages: RowPages, batch: Batch) -> None:
    tokens, width = rows.shape
    _store_rows[(tokens,)](
        *(rows, batch.positions, batch.slots, pages.rows, pages.rows.stride(0)),
        *(pages.page_size, pages.ratio, width, triton.next_power_of_2(width)),
        num_warps=1,
        **early_launch(),
    )


def most_rows(pages: RowPages, batch: Batch) -> int:
    """That any token could see, from the page table's shape alone."""
    return max(batch.page_table.shape[1] * pages.page_size // pages.ratio, 1)


@triton.jit
def slots_of(
    page_ids: tl.tensor, rows: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr, RATIO: tl.constexpr
) -> tl.tensor:
    """Of the positions that write these rows of one sequence."""
    position = (rows * RATIO + (RATIO - 1)).to(tl.uint32)  # which divides in fewer instructions
    return tl.load(page_ids + position // PAGE, mask, other=0) * PAGE + position % PAGE


@triton.jit
def offsets_of(
    slots: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
) -> tl.tensor:
    """Where the rows of these slots begin in a cache, in 64 bits."""
    slots = slots.to(tl.uint32)
    return (slots // PAGE).to(tl.int64) * PAGE_STRIDE + (slots % PAGE // RATIO).to(tl.int32) * WIDTH


@triton.jit
def _rotate(
    heads: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    positions: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    ROTARY: tl.constexpr,
    LAG: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    IS_INVERSE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_WIDTH)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    inside, turns = (head < HEADS) & (dim < WIDTH), (dim >= FIRST) & (dim < FIRST + ROTARY)
    place = tl.where(turns, dim - FIRST, 0)
    if IS_INTERLEAVED:
        pair, is_first, partner = place // 2, place % 2 == 0, FIRST + (place ^ 1)
    else:
        pair, is_first = place % (ROTARY // 2), place < ROTARY // 2
        partner = FIRST + (place + ROTARY // 2) % ROTARY

    own = heads + token * TOKEN_STRIDE + head * HEAD_STRIDE
    x = tl.load(own + dim, inside, other=0.0).to(tl.float32)
    y = tl.load(own + partner, inside & turns, other=0.0).to(tl.float32)
    if biases is not None:
        centre = tl.sum(x, 1, keep_dims=True) / WIDTH
        x, y = tl.where(inside, x - centre, 0.0), y - centre
    if gains is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
        x = x * scale * tl.load(gains + dim, dim < WIDTH, other=0.0)
        y = y * scale * tl.load(gains + partner)
    if biases is not None:
        x += tl.load(biases + dim, dim < WIDTH, other=0.0)
        y += tl.load(biases + partner)

    angles = rope + tl.maximum(tl.load(positions + token) - LAG, 0).to(tl.int64) * ROTARY + pair
    cos, sin = tl.load(angles), tl.load(angles + ROTARY // 2)
    if IS_INVERSE:
        sin = -sin
    x = tl.where(turns, x * cos + tl.where(is_first, -y, y) * sin, x)
    tl.store(out + (token * HEADS + head) * WIDTH + dim, x, inside)


@triton.jit
def _store_rows(
    rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_WIDTH)
    if (tl.load(positions + token) + 1) % RATIO == 0:
        row = tl.load(rows + token * WIDTH + dim, dim < WIDTH, other=0.0).to(tl.float32)
        cells = cache + offsets_of(tl.load(slots + token), PAGE_STRIDE, WIDTH, PAGE, RATIO) + dim
        tl.store(cells, saturate(row), dim < WIDTH)
