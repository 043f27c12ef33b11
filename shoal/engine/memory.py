"""How big the KV pool is."""

import math
from dataclasses import dataclass

from shoal.engine.blueprint import Blueprint
from shoal.errors import ShoalError
from shoal.host import available_memory_bytes
from shoal.kernels.base import KV_DTYPE

_GIB = 1 << 30
_LEAST_WORKING_BYTES = 256 << 20  # activations, logits, and a piece of a weight file
_CPU_POOL_BYTES = 2 * _GIB
_LEAST_CONTEXT_TOKENS = 256
_UNTOUCHED_SHARE = 0.02  # of a device's memory, for its allocator's rounding


@dataclass(frozen=True)
class PoolSize:
    pages: int
    page_bytes: int
    max_model_len: int  # never more than the pool holds

    @property
    def bytes(self) -> int:
        return self.pages * self.page_bytes


class MemoryBudget:
    """What one engine may use. Make it before the weights are loaded."""

    def __init__(self, blueprint: Blueprint, limit_bytes: int | None = None) -> None:
        self._blueprint = blueprint
        if blueprint.platform.is_accelerator:
            blueprint.platform.module.empty_cache()
            self._free_at_first, total = blueprint.platform.module.mem_get_info()
            allowed = blueprint.config.gpu_memory_utilization * total
            available = int(min(allowed, self._free_at_first - _UNTOUCHED_SHARE * total))
        else:
            available = available_memory_bytes()
        self._limit_bytes = max(0, available) if limit_bytes is None else limit_bytes

    def estimate_pool(self) -> PoolSize:
        return self._fit(_LEAST_WORKING_BYTES)

    def measure_pool(self, trial: PoolSize) -> PoolSize:
        """The pool that fits beside all that the device holds now, in place of `trial`."""
        free, _ = self._blueprint.platform.module.mem_get_info()
        working = self._free_at_first - free - self._blueprint.weight_bytes - trial.bytes
        return self._fit(max(working, _LEAST_WORKING_BYTES))

    def _fit(self, working_bytes: int) -> PoolSize:
        blueprint = self._blueprint
        config, model = blueprint.config, blueprint.model
        page_bytes = config.page_size * blueprint.outline.cached_values * KV_DTYPE.itemsize
        room = (self._limit_bytes - blueprint.weight_bytes - working_bytes) // page_bytes
        length = config.max_model_len or model.max_positions
        pages = self._wanted_pages(math.ceil(length / config.page_size), room, page_bytes)
        if pages > room:
            raise self._shortage(pages * page_bytes, working_bytes)
        tokens = pages * config.page_size
        if config.max_model_len and config.max_model_len > tokens:
            raise ShoalError(f"max_model_len is {length}, but kv_cache_tokens holds only {tokens}")
        return PoolSize(pages, page_bytes, min(length, tokens))

    def _wanted_pages(self, context: int, room: int, page_bytes: int) -> int:
        """`context` and `room` are in pages too."""
        config = self._blueprint.config
        if config.kv_cache_tokens:
            return math.ceil(config.kv_cache_tokens / config.page_size)
        wanted = min(room, context * self._blueprint.max_sequences)
        if not self._blueprint.platform.is_accelerator:  # other programs share this memory
            wanted = min(wanted, room // 2, max(context, _CPU_POOL_BYTES // page_bytes))
        least = min(context, math.ceil(_LEAST_CONTEXT_TOKENS / config.page_size))
        return max(wanted, context if config.max_model_len else least)

    def _shortage(self, pool_bytes: int, working_bytes: int) -> ShoalError:
        blueprint = self._blueprint
        share = (
            f" on the device, at gpu_memory_utilization {blueprint.config.gpu_memory_utilization}"
        )
        return ShoalError(
            f"not enough memory for {blueprint.config.model}: it needs "
            f"{blueprint.weight_bytes / _GIB:.1f} GiB for weights, {pool_bytes / _GIB:.1f} GiB for "
            f"the KV cache and {working_bytes / _GIB:.1f} GiB to work in, and "
            f"{self._limit_bytes / _GIB:.1f} GiB is available"
            + share
            * blueprint.platform.is_accelerator
        )
