"""Slots that raise whatever loading would, and hold nothing."""

from dataclasses import replace

import torch
from torch import Tensor

from shoal.distributed import Collectives, ParallelRank
from shoal.errors import ShoalError
from shoal.kernels import Format, Quantised, Weight
from shoal.kernels.platforms import CPU
from shoal.kernels.reference import ReferenceKernels
from shoal.models.architecture import Architecture
from shoal.models.decoder import build_model
from shoal.models.layers.builder import LayerBuilder
from shoal.models.loading.matrices import Source
from shoal.models.vision.config import VisionConfig
from shoal.models.vision.registry import build_encoder
from shoal.models.weight_slots import Slot


class _CheckingKernels(ReferenceKernels):
    """Makes weights on the meta device, and checks rows in place of writing them."""

    def new_weight(self, outputs: int, inputs: int, form: Format, count: int = 1) -> Weight:
        weight = super().new_weight(outputs, inputs, form, count)
        if weight.order is None:
            return weight
        return replace(weight, order=torch.empty_like(weight.order, device="cpu"))  # it is read

    def write_weight(
        self, weight: Weight, first_row: int, rows: Tensor | Quantised, matrix: int = 0
    ) -> None:
        if isinstance(rows, Quantised) and weight.packing and weight.packing.has_short_scales:
            rows.short_words()
        if not is_finite(rows.values() if isinstance(rows, Quantised) else rows):
            raise ShoalError("a value is too large for the type in which the model holds it")


def dry_run_slots(
    architecture: Architecture, source: Source, parallel: ParallelRank, spare_experts: int
) -> list[Slot]:
    """One for each of that worker's real slots, in the same order."""
    kernels = _CheckingKernels(replace(CPU, device_type="meta"))
    build = LayerBuilder(kernels, source, Collectives(parallel), spare_experts)
    build_model(architecture, build)
    return build.slots


def dry_run_vision_slots(
    config: VisionConfig, source: Source, parallel: ParallelRank
) -> list[Slot]:
    """Likewise, for a rank's part of the vision encoder."""
    kernels = _CheckingKernels(replace(CPU, device_type="meta"))
    return build_encoder(
        config, LayerBuilder(kernels, source, Collectives(parallel))
    ).matrices.slots


def is_finite(values: Tensor) -> bool:
    if values.is_meta or not values.is_floating_point() or not values.numel():
        return True
    wide = values.float() if values.itemsize == 1 else values  # fp8 has no reductions
    return all(end.isfinite() for end in wide.aminmax())  # a NaN reaches both
