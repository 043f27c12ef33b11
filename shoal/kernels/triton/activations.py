"""What some quantised weights need done to their activations first."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.chip import early_launch, wait_for_inputs
from shoal.kernels.triton.narrow_floats import encode_e4m3

_BLOCK = 1024


def reorder(x: Tensor, order: Tensor, starts: Tensor | None) -> Tensor:
    """x[r, order[m]], where m is the matrix that `starts` gives row r, or else 0."""
    (count, width), out = order.shape, torch.empty_like(x)
    sizes = (width, count, triton.next_power_of_2(count), _BLOCK)
    _reorder[len(x), triton.cdiv(width, _BLOCK)](x, order, starts, out, *sizes)
    return out


def round_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row in int8 or e4m3, and its scale."""
    rows, width = x.shape
    out, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(rows, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    options = {"num_warps": min(max(block // 512, 1), 16), **early_launch()}
    _round_rows[(rows,)](x, out, scales, width, block, dtype != torch.int8, **options)
    return out.view(dtype), scales


@triton.jit
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if starts is not None:
        each = tl.arange(0, PADDED_COUNT)
        is_past = (each < COUNT - 1) & (tl.load(starts + each + 1, each < COUNT) <= row)
        order += tl.sum(is_past.to(tl.int32)) * WIDTH
    sources = tl.load(order + columns, columns < WIDTH, other=0)
    sources = tl.maximum(sources, 0)  # an empty slot for an expert has an order of -1
    tl.store(out + row * WIDTH + columns, tl.load(x + row * WIDTH + sources), columns < WIDTH)


@triton.jit
def _round_rows(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_FP8: tl.constexpr,
) -> None:
    wait_for_inputs()
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + offsets, columns < WIDTH, other=0.0).to(tl.float32)
    size = tl.maximum(tl.max(tl.where(values == values, tl.abs(values), float("inf"))), 1e-30)
    scale = size / (448 if IS_FP8 else 127)
    if IS_FP8:
        codes = encode_e4m3(values * tl.div_rn(448.0, size))
    else:
        # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
        codes = (values / scale + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)
    tl.store(out + offsets, codes, columns < WIDTH)
    tl.store(scales + tl.program_id(0), scale + size * 0)  # NaN, if any isn't finite
