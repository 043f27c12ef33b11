"""Everything that can be known, and refused, before any weight is read."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from shoal.config import EngineConfig
from shoal.engine.messages import Limits
from shoal.errors import ShoalError
from shoal.host import available_memory_bytes
from shoal.kernels import Kernels, choose_kernels
from shoal.kernels.base import KV_DTYPE
from shoal.kernels.reference import ReferenceKernels
from shoal.models.checkpoint import Checkpoint
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder
from shoal.models.hub import find_model
from shoal.models.layers import LayerBuilder

_GIB = 1 << 30
_WORKING_BYTES = 256 << 20  # activations, logits, and a piece of a weight file
_DEFAULT_POOL_BYTES = 2 * _GIB


@dataclass(frozen=True)
class Blueprint:
    config: EngineConfig
    folder: Path
    model: ModelConfig
    checkpoint: Checkpoint
    kernels: Kernels
    dtype: torch.dtype
    pages: int
    limits: Limits
    weight_bytes: int
    pool_bytes: int

    @classmethod
    def draw(cls, config: EngineConfig, memory_bytes: int | None = None) -> Self:
        """Find and check the model, and size its KV pool to `memory_bytes` or what is free."""
        folder = find_model(config.model)
        model, checkpoint = ModelConfig.read(folder), Checkpoint(folder)
        dtype = checkpoint.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        dry_run = LayerBuilder(ReferenceKernels("meta"), dtype)
        Decoder(model, dry_run, max_model_len=1)
        checkpoint.check(dry_run.slots)

        kernels = choose_kernels(config)
        parameters = sum(math.prod(slot.shape) for slot in dry_run.slots.values())
        weight_bytes = parameters * kernels.resident_dtype(dtype).itemsize
        token_values = 2 * model.num_hidden_layers * model.num_key_value_heads * model.head_dim
        page_bytes = config.page_size * token_values * KV_DTYPE.itemsize
        memory_bytes = available_memory_bytes() if memory_bytes is None else memory_bytes

        length = config.max_model_len or model.max_position_embeddings
        if length > model.max_position_embeddings:
            raise ShoalError(
                f"max_model_len is {length}, but the model has only "
                f"{model.max_position_embeddings} positions"
            )
        pages = _pool_pages(config, length, page_bytes, memory_bytes - weight_bytes)
        pool_bytes = pages * page_bytes
        if weight_bytes + pool_bytes + _WORKING_BYTES > memory_bytes:
            raise ShoalError(
                f"not enough memory for {config.model}: it needs {weight_bytes / _GIB:.1f} GiB "
                f"for weights, {pool_bytes / _GIB:.1f} GiB for the KV cache and "
                f"{_WORKING_BYTES / _GIB:.1f} GiB to work in, and {memory_bytes / _GIB:.1f} GiB "
                "is available"
            )
        pool_tokens = pages * config.page_size
        if config.max_model_len and config.max_model_len > pool_tokens:
            raise ShoalError(
                f"max_model_len is {length}, but kv_cache_tokens holds only {pool_tokens}"
            )
        limits = Limits(model.vocab_size, min(length, pool_tokens))
        sizes = (pages, limits, weight_bytes, pool_bytes)
        return cls(config, folder, model, checkpoint, kernels, dtype, *sizes)


def _pool_pages(config: EngineConfig, length: int, page_bytes: int, spare_bytes: int) -> int:
    """By default 2 GiB or one full context, whichever is more, within half the spare memory."""
    if config.kv_cache_tokens:
        return math.ceil(config.kv_cache_tokens / config.page_size)
    context = math.ceil(length / config.page_size)
    wanted = min(max(context, _DEFAULT_POOL_BYTES // page_bytes), context * config.max_num_seqs)
    affordable = (spare_bytes - _WORKING_BYTES) // 2 // page_bytes
    least = context if config.max_model_len else min(context, math.ceil(256 / config.page_size))
    return max(least, min(wanted, affordable))
