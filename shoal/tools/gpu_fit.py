"""Whether a model fits on nodes of H100s or H200s, and with which layouts. All is calculated."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from shoal.engine.checks.findings import Finding
from shoal.engine.engine_spec import _ACCELERATOR_STEP
from shoal.engine.kv_cache_size import GIB
from shoal.engine.parallel_plan import Footprint, ParallelPlan
from shoal.errors import ShoalError
from shoal.kvstore.cache_spec import CacheSpec, pages_to_run

_GPU_BYTES = {"H100": 79 * GIB, "H200": 139 * GIB}
_GPUS_IN_A_NODE, _MOST_NODES = 8, 16
_WORKING_BYTES = 4 * GIB  # an estimate: a replica measures its activations and graphs as it starts
_USUAL_CONTEXT = 1 << 17
_LAYOUT_OPTIONS = {"tp": 1, "pp": 1, "ep": 0, "dp_attention": False}


@dataclass(frozen=True)
class LayoutSize:
    """What a layout's workers would hold, with a GPU for each."""

    plan: ParallelPlan
    parts: list[Footprint]  # of every worker, or only of those that hold the most
    groups: list[CacheSpec]

    @classmethod
    def of(cls, plan: ParallelPlan, *, only_fullest: bool = False) -> Self:
        """A stage's last rank and its last expert actor take the remainder of any uneven split."""
        plan = replace(plan, source=replace(plan.source, is_for_sizing=True))
        last = (plan.config.tp - 1, plan.config.tp + plan.config.ep - 1)
        workers = (each for each in plan.workers if each.index in last or not only_fullest)
        parts = [plan.footprint(each, 8 * plan.source.dtype.itemsize) for each in workers]
        groups = plan.meta_model(plan.workers[0]).cache.groups
        keeps_all = plan.config.kv_cache == "static"
        return cls(plan, parts, [CacheSpec(())] * len(groups) if keeps_all else groups)

    @property
    def context(self) -> int:
        config, longest = self.plan.config, self.plan.architecture.config.max_positions
        usual = min(longest, _USUAL_CONTEXT)
        return config.max_model_len or min(usual, config.kv_cache_tokens or usual)

    @property
    def state_pages(self) -> int:
        return max(part.state_pages for part in self.parts)

    def pool_tokens(self, length: int) -> int:
        """The room that one sequence takes. It is less than its length if layers have windows."""
        config = self.plan.config
        sizes = (length, config.page_size, config.max_num_batched_tokens or _ACCELERATOR_STEP[1])
        return config.page_size * pages_to_run(self.groups, self.state_pages, *sizes)

    def lacking_bytes(self, gpu: str) -> int:
        """On the fullest GPU, with `kv_cache_tokens` or else one sequence. Negative if it fits."""
        tokens = self.plan.config.kv_cache_tokens or self.pool_tokens(self.context)
        return max(tokens * part.token_bytes - self._spare_bytes(part, gpu) for part in self.parts)

    def describe(self, gpu: str) -> str:
        config, caching = self.plan.config, [part for part in self.parts if part.token_bytes]
        nodes = math.ceil(config.members / _GPUS_IN_A_NODE)
        size = f"{_counted(config.members, 'GPU')} in {_counted(nodes, 'node')}"
        if (lacking := self.lacking_bytes(gpu)) > 0:
            return f"doesn't fit on {size}: the fullest lacks {lacking / GIB:,.1f} GiB"
        if not caching:
            return f"fits on {size}"
        fitting = min(self._spare_bytes(part, gpu) // part.token_bytes for part in caching)
        sequences = (config.kv_cache_tokens or fitting) // self.pool_tokens(self.context)
        if not sequences and config.max_model_len:
            return "can't start, since kv_cache_tokens doesn't hold a sequence of max_model_len"
        sequences *= config.tp if config.dp_attention else 1
        return f"fits on {size}, with cache for {_counted(sequences, 'sequence')}"

    def _spare_bytes(self, part: Footprint, gpu: str) -> int:
        allowed = int(self.plan.config.gpu_memory_utilization * _GPU_BYTES[gpu])
        return allowed - _WORKING_BYTES - part.weight_bytes


def describe_fit(given: LayoutSize) -> Iterator[Finding]:
    """On each kind of GPU: the given layout, and if that doesn't fit, the smallest that do."""
    detail = f"sequences of {given.context:,} tokens, and {_WORKING_BYTES // GIB} GiB to work in"
    config = given.plan.config
    omitted = ", without the draft model" if config.draft_model else ""
    option = "kv_cache_tokens" if config.kv_cache_tokens else "max_model_len"
    yield Finding("Sized for", "", f"{detail} on each GPU{omitted}")
    for gpu in _GPU_BYTES:
        yield Finding(f"On {gpu}s", "", given.describe(gpu))
        if given.lacking_bytes(gpu) > 0:
            found = [f"{_flags(each)} {each.describe(gpu)}" for each in _smallest(given, gpu)]
            for line in found or [f"no layout fits on {_MOST_NODES} nodes: lower {option}"]:
                yield Finding("", "", line)


def _smallest(given: LayoutSize, gpu: str) -> Iterator[LayoutSize]:
    """Of each kind of layout, the one with the fewest GPUs. A `tp` group stays within a node."""
    node, nodes = _GPUS_IN_A_NODE, range(1, _MOST_NODES)
    ranks = [{"tp": tp} for tp in (1, 2, 4, node)] + [{"tp": node, "pp": n + 1} for n in nodes]
    [whole] = LayoutSize.of(_with_layout(given.plan, {})).parts
    least = whole.weight_bytes / (given.plan.config.gpu_memory_utilization * _GPU_BYTES[gpu])
    kinds = [ranks, [each | {"dp_attention": True} for each in ranks[1:]]]
    if least > node / 2:  # expert actors take nodes of their own, which a smaller model would waste
        kinds.append([{"tp": node, "ep": node * n, "dp_attention": True} for n in nodes])
    for layouts in kinds:
        plans = (_with_layout(given.plan, layout) for layout in layouts)
        sizes = _possible(plan for plan in plans if plan.config.members > least)
        if fitting := next((size for size in sizes if size.lacking_bytes(gpu) <= 0), None):
            yield fitting


def _with_layout(plan: ParallelPlan, layout: dict[str, int]) -> ParallelPlan:
    changes = _LAYOUT_OPTIONS | {"pp_layers": None, "redundant_experts": 0} | layout
    return replace(plan, config=plan.config.model_copy(update=changes))


def _possible(plans: Iterable[ParallelPlan]) -> Iterator[LayoutSize]:
    """Those that the model can have."""
    for plan in plans:
        try:
            plan.check(plan.config, plan.architecture)
            yield LayoutSize.of(plan, only_fullest=True)
        except ShoalError:
            continue


def _flags(size: LayoutSize) -> str:
    config = size.plan.config
    chosen = (name for name, usual in _LAYOUT_OPTIONS.items() if getattr(config, name) != usual)
    flags = (f"--{name.replace('_', '-')} {getattr(config, name)}" for name in chosen)
    return " ".join(flag.removesuffix(" True") for flag in flags) or "--tp 1"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
