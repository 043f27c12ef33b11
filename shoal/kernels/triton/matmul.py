"""A batch-invariant matmul.

cuBLAS splits the sum in a way that follows the batch size. Here an output is always one chain of
the same matrix instruction, in order of k.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.chip import Chip, dot

# (rows, columns, warps, stages). A few rows are bound by memory, and need many programs with deep
# prefetch. No tile has under 64 rows, since Hopper would then take another instruction.
_NARROW_TILE, _WIDE_TILE = (64, 32, 4, 6), (128, 128, 8, 3)
_NARROW_UP_TO_ROWS = 128
_STEP_BYTES = 128  # of a row, along k


def matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, chip: Chip
) -> Tensor:
    """x @ weight.T + bias, as `dtype`."""
    rows, (outputs, inputs) = len(x), weight.shape
    height, width, warps, stages = _NARROW_TILE if rows <= _NARROW_UP_TO_ROWS else _WIDE_TILE
    out = x.new_empty(rows, outputs, dtype=dtype)
    # NVIDIA's matrix units have no fp32, and three TF32 products come close.
    splits_fp32 = chip.backend == "cuda" and x.dtype == torch.float32
    _matmul[(triton.cdiv(rows, height) * triton.cdiv(outputs, width),)](
        *(x, weight, bias, out, rows),
        OUTPUTS=outputs,
        INPUTS=inputs,
        HEIGHT=height,
        WIDTH=width,
        STEP=_STEP_BYTES // x.itemsize,
        PRECISION="tf32x3" if splits_fp32 else "ieee",
        **chip.options(warps, stages),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Programs run down a band of eight tiles before they move across, to share the L2 cache.
    band_programs = 8 * tl.cdiv(OUTPUTS, WIDTH)
    band_top, place = tl.program_id(0) // band_programs * 8, tl.program_id(0) % band_programs
    band_height = tl.minimum(tl.cdiv(rows, HEIGHT) - band_top, 8)
    row = ((band_top + place % band_height) * HEIGHT + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
    column = (place // band_height * WIDTH + tl.arange(0, WIDTH)[None, :]).to(tl.int64)
    across, down = tl.arange(0, STEP)[None, :], tl.arange(0, STEP)[:, None]
    left, right = x + row * INPUTS + across, weight + column * INPUTS + down

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for k in range(0, INPUTS, STEP):
        remaining = STEP if INPUTS % STEP == 0 else INPUTS - k
        a = tl.load(left + k, (row < rows) & (across < remaining), other=0.0)
        b = tl.load(right + k, (column < OUTPUTS) & (down < remaining), other=0.0)
        total = dot(a, b, total, PRECISION)
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, total, (row < rows) & (column < OUTPUTS))
