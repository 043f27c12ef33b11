"""How big the KV pool is."""

import logging
import math
import socket
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoal.engine.engine_spec import EngineSpec
from shoal.errors import ShoalError, first_line
from shoal.host import available_memory_bytes

logger = logging.getLogger(__name__)

GIB = 1 << 30
LEAST_WORKING_BYTES = 256 << 20  # activations, logits, and a piece of a weight file
_CPU_POOL_BYTES = 2 * GIB
_LEAST_CONTEXT_TOKENS = 256
_UNTOUCHED_SHARE = 0.02  # of a device's memory, for its allocator's rounding
_RELEASE_SECONDS, _POLL_SECONDS = 30, 0.25


@dataclass(frozen=True)
class MemoryBudget:
    """A memory, and what one worker takes of it. Workers whose budgets have one name share it."""

    name: str
    limit_bytes: int
    weight_bytes: int
    token_bytes: int  # of the KV cache
    working_bytes: int = LEAST_WORKING_BYTES


@dataclass(frozen=True)
class PoolSize:
    """The size of the KV cache, which is the same on every rank."""

    pages: int  # for each cache group, though the groups share them all
    page_bytes: int  # over all ranks and groups
    max_model_len: int  # never more than the pool holds

    @property
    def bytes(self) -> int:
        return self.pages * self.page_bytes


class MemoryProfiler:
    """Measures the memory that a worker may use. Make it before any worker loads its weights."""

    def __init__(self, spec: EngineSpec, *, waits: bool = False) -> None:
        """If it `waits`, a replica that is ending has time to free the device."""
        self._module, parallel = spec.platform.module, spec.parallel
        if spec.platform.is_accelerator:
            self._module.empty_cache()
            free, total = _once_released(spec) if waits else self._module.mem_get_info()
            self._free_at_first: int = free
            allowed = spec.config.gpu_memory_utilization * total
            available = int(min(allowed, free - _UNTOUCHED_SHARE * total))
            name = f"the device of {parallel.name}" if parallel.members > 1 else "the device"
        else:
            name, available = socket.gethostname(), available_memory_bytes()
        self.budget = MemoryBudget(name, max(0, available), spec.weight_bytes, spec.token_bytes)

    def budget_in_place_of(self, trial_tokens: int) -> MemoryBudget:
        """All that the device now holds, but for weights and a trial pool, is working memory."""
        free, _ = self._module.mem_get_info()
        taken = self.budget.weight_bytes + trial_tokens * self.budget.token_bytes
        working = self._free_at_first - free - taken
        return replace(self.budget, working_bytes=max(working, LEAST_WORKING_BYTES))


def size_pool(spec: EngineSpec, budgets: Sequence[MemoryBudget]) -> PoolSize:
    """The one size for every rank's pool, given each worker's budget."""
    config = spec.config
    length = config.max_model_len or spec.usual_length
    merged = _merged(budgets)
    wanted = (_wanted_pages(spec, budget, length) for budget in merged if budget.token_bytes)
    pages = min(wanted, default=0)  # an encoder has no cache
    tokens = pages * config.page_size
    for budget in merged:
        if tokens * budget.token_bytes > _spare_bytes(budget):
            raise _shortage(spec, budget, tokens * budget.token_bytes)
    longest = bisect_right(range(1, length + 1), pages, key=spec.pages_to_run)
    if spec.state_pages and longest < 2:
        needed = spec.pages_to_run(2) * config.page_size
        raise ShoalError(f"kv_cache_tokens must be at least {needed}, to hold this model's state")
    if config.max_model_len and length > longest:
        raise ShoalError(f"max_model_len is {length}, but kv_cache_tokens holds only {longest}")
    page_bytes = config.page_size * sum(budget.token_bytes for budget in budgets)
    return PoolSize(pages, page_bytes, longest)


def out_of_memory(error: BaseException) -> str:
    return (
        "the device ran out of memory; lower max_num_batched_tokens, max_num_seqs or "
        f"gpu_memory_utilization ({first_line(error)})"
    )


def _once_released(spec: EngineSpec) -> tuple[int, int]:
    """The device's free and total memory, after a wait if other processes hold most of it."""
    module, deadline = spec.platform.module, time.monotonic() + _RELEASE_SECONDS
    own = module.memory_reserved() if hasattr(module, "memory_reserved") else 0
    free, total = module.mem_get_info()
    wanted = min(spec.config.gpu_memory_utilization, 0.9) * total  # a driver keeps some
    is_held = free + own < wanted / 2
    while is_held and free + own < wanted:
        if time.monotonic() > deadline:
            logger.warning(
                "Other processes leave only %.1f of the device's %.1f GiB, so the KV cache will "
                "be small. If they are meant to, lower gpu_memory_utilization to skip this wait",
                free / GIB,
                total / GIB,
            )
            break
        time.sleep(_POLL_SECONDS)
        free, _ = module.mem_get_info()
    return free, total


def _merged(budgets: Sequence[MemoryBudget]) -> list[MemoryBudget]:
    by_name = defaultdict(list)
    for budget in budgets:
        by_name[budget.name].append(budget)
    return [
        MemoryBudget(
            name,
            min(budget.limit_bytes for budget in shared),
            sum(budget.weight_bytes for budget in shared),
            sum(budget.token_bytes for budget in shared),
            sum(budget.working_bytes for budget in shared),
        )
        for name, shared in by_name.items()
    ]


def _spare_bytes(budget: MemoryBudget) -> int:
    return budget.limit_bytes - budget.weight_bytes - budget.working_bytes


def _wanted_pages(spec: EngineSpec, budget: MemoryBudget, length: int) -> int:
    config, context = spec.config, spec.pages_to_run(length)
    if config.kv_cache_tokens:
        return math.ceil(config.kv_cache_tokens / config.page_size)
    page_bytes = config.page_size * budget.token_bytes
    fitting = _spare_bytes(budget) // page_bytes
    # Beside its own two states, a sequence leaves snapshots of its prompt.
    each = math.ceil(length / config.page_size) + 4 * spec.state_pages
    wanted = min(fitting, each * spec.max_sequences)
    if not spec.platform.is_accelerator:  # other programs share this memory
        wanted = min(wanted, fitting // 2, max(context, _CPU_POOL_BYTES // page_bytes))
    least = min(context, math.ceil(_LEAST_CONTEXT_TOKENS / config.page_size) + 2 * spec.state_pages)
    return max(wanted, context if config.max_model_len else least)


def _shortage(spec: EngineSpec, budget: MemoryBudget, pool_bytes: int) -> ShoalError:
    config = spec.config
    share = f", at gpu_memory_utilization {config.gpu_memory_utilization}"
    return ShoalError(
        f"not enough memory for {config.model}: it needs {budget.weight_bytes / GIB:.1f} GiB for "
        f"weights, {pool_bytes / GIB:.1f} GiB for the KV cache and "
        f"{budget.working_bytes / GIB:.1f} GiB to work in, and {budget.limit_bytes / GIB:.1f} GiB "
        f"is available on {budget.name}{share * spec.platform.is_accelerator}"
    )
