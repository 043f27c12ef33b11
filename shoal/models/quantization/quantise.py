"""Rounding a matrix to codes, at load or in `shoal convert`."""

import torch
from torch import Tensor

from shoal.kernels import Packing, Quantised

PACKINGS = {
    "int8": Packing("int8"),
    "int4": Packing("int4", group=32),
    "fp8": Packing("fp8"),
    "w8a8": Packing("w8a8"),
}
HEAD_PACKING = Packing("int8", group=128)  # under int8_compute
_LEAST_SCALE = 1e-7  # fp16 still holds it


def quantise(rows: Tensor, packing: Packing, column_scales: Tensor | None = None) -> Quantised:
    """To the nearest code. Scales are rounded to the rows' own type, in which files keep them."""
    inputs, size = rows.shape[1], packing.group_size(rows.shape[1])
    # One copy, which is then changed in place: fresh memory costs more than the arithmetic.
    groups = rows.new_empty(len(rows), packing.groups(inputs), size, dtype=torch.float32)
    groups.flatten(1)[:, :inputs], groups.flatten(1)[:, inputs:] = rows, 0
    if column_scales is not None:
        groups.flatten(1)[:, :inputs] *= column_scales
    low, high = groups.amin(dim=2).clamp(max=0), groups.amax(dim=2).clamp(min=0)

    zeros, is_fp8 = None, packing.kind == "fp8"
    steps: Tensor | int = (largest := 448 if is_fp8 else 127)
    if packing.kind == "int4":
        zeros = (15 * low / (low - high)).nan_to_num().round().to(torch.uint8)
        # The largest weight matters most, so it falls on a code. The other end may be clipped.
        steps = torch.maximum(zeros, 15 - zeros)
    scales = (torch.maximum(high, -low) / steps).clamp(min=_LEAST_SCALE).to(rows.dtype).float()
    levels = groups.div_(scales[..., None])
    if zeros is not None:
        codes = levels.round_().add_(zeros[..., None].float()).clamp_(0, 15).char()
    else:
        levels.clamp_(-largest, largest)
        codes = levels.to(torch.float8_e4m3fn) if is_fp8 else levels.round_().char()
    return Quantised(packing, codes.view(torch.uint8).flatten(1)[:, :inputs], scales, zeros)
