"""Scaling a matrix's columns before it is rounded, with no calibration data.

Training leaves small weights on the inputs whose activations are large. Beside the others that
share its scale, such a weight loses most of its digits, and its activation multiplies that error.
So each small column is scaled up to the usual size, and its activations are scaled down to match.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shoal.models.sharding import Shard
from shoal.models.weight_slots import Slot, Spec

_SAMPLED_ROWS = 256  # of each module
# A float's bits, as an integer, are nearly its logarithm. Their sums are exact, so every device and
# rank finds the same scales. These keep the exponent and seven bits of the fraction.
_DROPPED_BITS, _OCTAVE, _ONE = 16, 1 << 7, 127 << 7
_MOST_OCTAVES, _STEP = 4, _OCTAVE // 4  # a scale is at most 16, and has two bits of fraction


def sampled_rows(outputs: int) -> range:
    """The step is odd, or it might meet only one place in each head."""
    return range(0, outputs, (outputs // _SAMPLED_ROWS) | 1)


def column_scales(samples: Sequence[Tensor]) -> Tensor:
    """For each column, what brings its geometric mean up to the median one. Zeros don't count."""
    sizes = torch.cat([rows.abs().float() for rows in samples]).view(torch.int32) >> _DROPPED_BITS
    counts = sizes.clamp(max=1).sum(dim=0, dtype=torch.int32)
    means = sizes.sum(dim=0, dtype=torch.int32) // counts.clamp(min=1)
    usual = means.sort().values[len(means) // 2]
    deficits = torch.where(counts > 0, usual - means, 0).clamp(0, _MOST_OCTAVES * _OCTAVE)
    return ((_ONE + deficits // _STEP * _STEP) << _DROPPED_BITS).view(torch.float32)


class InputScales:
    """One matmul's. They come from its modules' whole rows, however those are sharded."""

    def __init__(self, inputs: Shard, dtype: torch.dtype, device: torch.device) -> None:
        self._inputs, self._dtype = inputs, dtype
        self.of_weights: Tensor | None = None  # [all inputs], once its slot is filled
        self.of_activations = torch.ones(1, inputs.size, dtype=torch.float32, device=device)

    def slot(self, outputs: Mapping[str, int]) -> Slot:
        """For modules with so many outputs. It must be made before their own."""
        width = self._inputs.whole
        specs = {
            f"{name}.weight": Spec((size, width), part=(sampled_rows(size), range(width)))
            for name, size in outputs.items()
        }
        return Slot(specs, self._choose, is_divisible=False)

    def _choose(self, _: int, *samples: Tensor) -> None:
        self.of_weights = column_scales([rows.to(self._dtype) for rows in samples])
        self.of_activations[0] = 1 / self.of_weights[self._inputs.own.start : self._inputs.own.stop]
