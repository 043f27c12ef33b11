"""Rounding a matrix to codes, at load or in `shoal convert`."""

import torch
import torch.nn.functional as F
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


def quantise(rows: Tensor, packing: Packing) -> Quantised:
    """To the nearest code. Scales are rounded to the rows' own type, in which files keep them."""
    inputs, size = rows.shape[1], packing.group_size(rows.shape[1])
    groups = F.pad(rows.float(), (0, -inputs % size)).unflatten(1, (-1, size))

    def scales_for(span: Tensor, steps: Tensor | int) -> Tensor:
        return (span / steps).clamp(min=_LEAST_SCALE).to(rows.dtype).float()

    zeros = None
    if packing.kind == "int4":
        low, high = groups.amin(dim=2).clamp(max=0), groups.amax(dim=2).clamp(min=0)
        zeros = (15 * low / (low - high)).nan_to_num().round().to(torch.uint8)
        # The largest weight matters most, so it falls on a code. The other end may be clipped.
        scales = scales_for(torch.maximum(high, -low), torch.maximum(zeros, 15 - zeros))
        codes = (
            ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).to(torch.uint8)
        )
    else:
        largest = 448 if packing.kind == "fp8" else 127
        scales = scales_for(groups.abs().amax(dim=2), largest)
        levels = (groups / scales[..., None]).clamp(-largest, largest)
        codes = levels.to(torch.float8_e4m3fn) if packing.kind == "fp8" else levels.round().char()
    return Quantised(packing, codes.view(torch.uint8).flatten(1)[:, :inputs], scales, zeros)
