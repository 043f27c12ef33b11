"""Everything that can be known, and refused, before a weight is read or a device is opened."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from shoal.config import EngineConfig
from shoal.errors import ShoalError
from shoal.kernels import Kernels, choose_kernels
from shoal.kernels.platforms import CPU, Platform, choose_platform
from shoal.kernels.reference import ReferenceKernels
from shoal.models.checkpoint import Checkpoint, Progress
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder
from shoal.models.hub import find_model
from shoal.models.layers import LayerBuilder
from shoal.models.random_weights import RandomWeights

# (sequences, tokens) in a step. A CPU is busy at sizes that would leave an accelerator idle.
_CPU_STEP, _ACCELERATOR_STEP = (64, 256), (256, 4096)


@dataclass(frozen=True)
class Blueprint:
    config: EngineConfig
    platform: Platform
    folder: Path
    model: ModelConfig
    weights: Checkpoint | RandomWeights
    dtype: torch.dtype
    parameters: int
    max_sequences: int
    step_tokens: int

    @classmethod
    def draw(cls, config: EngineConfig) -> Self:
        platform = choose_platform(config.device, config.kernels)
        folder = find_model(config.model, weights=config.has_weights)
        model = ModelConfig.read(folder)
        if (config.max_model_len or 0) > model.max_position_embeddings:
            raise ShoalError(
                f"max_model_len is {config.max_model_len}, but the model has only "
                f"{model.max_position_embeddings} positions"
            )
        weights = Checkpoint(folder) if config.has_weights else RandomWeights(folder)
        dtype = weights.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        dry_run = LayerBuilder(ReferenceKernels(replace(CPU, device_type="meta")), dtype)
        Decoder(model, dry_run, max_model_len=1)
        weights.check(dry_run.slots)

        parameters = sum(slot.elements for slot in dry_run.slots.values())
        sequences, tokens = _ACCELERATOR_STEP if platform.is_accelerator else _CPU_STEP
        sequences, tokens = (
            config.max_num_seqs or sequences,
            config.max_num_batched_tokens or tokens,
        )
        step = min(sequences, tokens), tokens  # each running sequence has a token in each step
        return cls(config, platform, folder, model, weights, dtype, parameters, *step)

    @cached_property
    def kernels(self) -> Kernels:
        """Choosing them may open the device."""
        return choose_kernels(self.config, self.platform, self.dtype)

    @property
    def weight_bytes(self) -> int:
        return self.parameters * self.kernels.resident_dtype(self.dtype).itemsize

    def load_model(self, max_model_len: int, progress: Progress) -> Decoder:
        build = LayerBuilder(self.kernels, self.dtype)
        model = Decoder(self.model, build, max_model_len)
        self.weights.load(build.slots, self.platform, progress)
        return model
