"""A model built on the meta device, which gives its tensors' names and sizes at no cost."""

from dataclasses import dataclass, replace
from typing import Self

from shoal.distributed import Collectives, ParallelRank
from shoal.kernels import Weight
from shoal.kernels.platforms import CPU
from shoal.kernels.reference import ReferenceKernels
from shoal.kvstore.cache_spec import CacheLayout
from shoal.models.architecture import Architecture
from shoal.models.decoder import Model, build_model
from shoal.models.layers.builder import LayerBuilder
from shoal.models.loading.matrices import Source
from shoal.models.lora.bank import LoraSizes
from shoal.models.vision.config import VisionConfig
from shoal.models.vision.registry import build_encoder
from shoal.models.weight_slots import Slot


@dataclass(frozen=True)
class MetaModel:
    """The tensors and the cache that a model, or one worker's part of it, needs."""

    slots: list[Slot]  # these three leave out the vision encoder's
    weights: list[Weight]
    quantisable: dict[str, int]  # as in `Matrices`
    cache: CacheLayout
    model: Model

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        source: Source,
        parallel: ParallelRank | None = None,
        spare_experts: int = 0,
        lora: LoraSizes | None = None,
        whole: Model | None = None,
    ) -> Self:
        """Of the whole model, or of one worker's part. A pipeline stage's needs the `whole`."""
        source = replace(source, spell=architecture.spelling(source.names or ()))
        build = LayerBuilder(
            _meta_kernels(),
            source,
            Collectives(parallel or ParallelRank()),
            spare_experts,
            lora=lora,
        )
        model = build_model(architecture, build)
        if whole:
            model.join_pipeline(whole)
        made = build.matrices
        return cls(made.slots, made.weights, made.quantisable, model.cache_layout, model)

    def weight_bytes(self, bits: int) -> int:
        """Of the matrices, at `bits` for each weight that isn't quantised, and adapters' slots."""
        adapters = (
            self.model.adapters.nbytes * bits // 32 if self.model.adapters else 0
        )  # from fp32
        vision = self.model.vision.matrices.weights if self.model.vision else []
        return adapters + sum(
            w.count
            * w.outputs
            * (w.packing.row_bytes(w.inputs) if w.packing else w.inputs * bits // 8)
            for w in self.weights + vision
        )


def meta_vision_slots(config: VisionConfig, source: Source) -> list[Slot]:
    """Of the whole vision encoder, without building the decoder."""
    build = LayerBuilder(_meta_kernels(), source, Collectives(ParallelRank()))
    return build_encoder(config, build).matrices.slots


def _meta_kernels() -> ReferenceKernels:
    return ReferenceKernels(replace(CPU, device_type="meta"))
