"""A model built on the meta device, which gives its tensors' names and sizes at no cost."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from shoal.kernels import Weight
from shoal.kernels.platforms import CPU
from shoal.kernels.reference import ReferenceKernels
from shoal.models.builder import LayerBuilder, Slot, Source
from shoal.models.decoder import Decoder
from shoal.models.families import Architecture


@dataclass(frozen=True)
class Outline:
    slots: list[Slot]
    weights: list[Weight]
    quantisable: dict[str, int]  # as in `LayerBuilder`
    cached_values: int  # for each token

    @classmethod
    def of(cls, architecture: Architecture, source: Source) -> Self:
        build = LayerBuilder(ReferenceKernels(replace(CPU, device_type="meta")), source)
        model = Decoder(architecture.family, architecture.config, build, max_model_len=1)
        return cls(build.slots, build.weights, build.quantisable, model.cached_values)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Of the matrices, with those that aren't quantised held as `dtype`."""
        return sum(
            w.count
            * w.outputs
            * (w.packing.row_bytes(w.inputs) if w.packing else w.inputs * dtype.itemsize)
            for w in self.weights
        )
