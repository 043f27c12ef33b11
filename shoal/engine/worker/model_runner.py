"""Runs a plan through the model. It queues work on the device, and never waits for it."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.kv_cache_size import PoolSize
from shoal.engine.lora_slots import NO_LORA
from shoal.engine.step_plan import MOST_DRAFT_TOKENS, SCORED_ROWS, Mode, StepPlan
from shoal.engine.worker.draft_inputs import HiddenStates, TentativeTokens, with_next_tokens
from shoal.engine.worker.image_inputs import ImageEmbeddings, RopePositions
from shoal.engine.worker.input_batch import InputBatch
from shoal.engine.worker.own_requests import OwnRequests
from shoal.engine.worker.resident_pages import ResidentPages
from shoal.models.decoder import Model
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.data_parallel import DataParallelContext
from shoal.models.layers.recurrent import MOST_KEPT_TOKENS

_MOST_GRAPH_TOKENS = 2048  # a longer step outlasts the launching of its kernels
_SMALL_STEP_TOKENS = 24
_EMPTY = StepPlan([], [], [], [])


class _Pass(NamedTuple):
    """One run of the model, with any padding, once its inputs have been written."""

    plan: StepPlan
    own: StepPlan  # the part whose caches are here: all of it, but with `dp_attention`
    kept: Tensor | None  # as `ForwardContext.kept_tokens`


def graph_sizes(max_sequences: int) -> list[int]:
    """The batch sizes that get a graph: 1, 2, 4, 8, 16, 24, 32, then steps of a quarter or less."""
    sizes = [1]
    while sizes[-1] < max_sequences:
        last = sizes[-1]
        step = min(last, max(8, 1 << last.bit_length() >> 3))
        sizes.append(min(last + step, max_sequences))
    return sizes


def mixed_graph_sizes(most_tokens: int) -> list[int]:
    """The lengths that other steps are padded to. Their padding costs arithmetic, so is slight."""
    sizes = [
        8,
        16,
        32,
        48,
        64,
        96,
        *range(128, 1024, 64),
        *range(1024, _MOST_GRAPH_TOKENS + 1, 128),
    ]
    return [size for size in sizes if size <= most_tokens]


class ModelRunner:
    """Owns a worker's KV cache, and runs each step eagerly or from a recording or graph."""

    def __init__(self, model: Model, spec: EngineSpec, pool: PoolSize) -> None:
        self._model, self._platform, self._step_tokens = model, spec.platform, spec.step_tokens
        pages = pool.pages * len(spec.cache_groups)
        self.cache = model.new_cache(pages + 1, spec.config.page_size)
        if self._platform.is_accelerator and max(len(spec.cache_groups), spec.config.pp) > 1:
            for part in (part for buffer in self.cache for part in buffer.parts):
                part.zero_()  # a page is sent whole, though its group may not fill it
        self._layer_caches = model.layer_caches(self.cache)
        self._resident = ResidentPages(spec, self.cache)
        self._inputs = self._tokens = InputBatch(spec, pool.max_model_len, spare_page=pages)
        self._own_requests: OwnRequests | None = None
        if spec.parallel.dp_attention and spec.parallel.is_rank:
            self._tokens = InputBatch(spec, pool.max_model_len, spare_page=None)  # of all ranks
            self._own_requests = OwnRequests(spec, self._inputs)
        self._tentative = TentativeTokens(spec)
        self._hidden = HiddenStates(spec) if spec.architecture.mtp else None
        vision = spec.architecture.vision if spec.parallel.is_rank else None
        self.images = ImageEmbeddings(model.vision) if vision else None
        self._rope: RopePositions | None = None
        if vision and vision.has_mrope:
            self._rope = RopePositions(spec, vision, self._inputs.most_tokens)

        self._recordings: dict[Hashable, Callable[[], Tensor]] = {}
        self._most_drafts = MOST_DRAFT_TOKENS * bool(spec.config.speculate)
        self._replays_states = bool(self._most_drafts and spec.state_pages and model.mixers)
        self._sizes: list[int] = []  # of the graphs for decodes
        self._mixed_sizes: list[int] = []
        longest = min(spec.step_tokens, pool.max_model_len)
        if model.has_graphs:
            self._capture(spec, longest)
        if self._platform.is_accelerator:
            self._warm_up(spec, longest)

    @property
    def draft_limit(self) -> int:
        """The most tokens in a step that has drafts. Where there are graphs, it must fit one."""
        return max(self._mixed_sizes, default=0) if self._sizes else self._step_tokens

    def run(self, plan: StepPlan, sampled: Tensor | None) -> Tensor:
        """Hidden states for the plan's tokens, in order. They are good until the next run.

        On rank 0, `sampled` holds the tokens that the plan's placeholders stand for.
        """
        if not self._hidden or plan.mode == "replay":
            return self._run_pass(plan, sampled)
        if plan.mode == "draft":
            self._hidden.select(plan)
        elif (unfinished := self._hidden.unfinished(plan)).rows:
            self._hidden.select(unfinished)
            self._run_pass(unfinished, None)
        hidden = self._hidden.keep(plan, self._run_pass(plan, sampled))
        if plan.mode == "step":
            self._run_pass(with_next_tokens(plan), sampled)
        return hidden

    def _run_pass(self, plan: StepPlan, sampled: Tensor | None) -> Tensor:
        tokens, recorded = len(plan.token_ids), self._as_recorded(plan)
        if self._sizes and self._model.tallies:
            self._model.real_tokens.fill_(tokens)
        step = self._write(plan, recorded)
        if self._platform.is_accelerator and min(plan.token_ids) < 0:
            if sampled is not None:
                _replace_placeholders(self._tokens.token_ids(step.plan), sampled)
            self._model.collectives.broadcast(self._tokens.token_ids(step.plan))
        hidden = self._recording(step)() if recorded else self._run_once(step)
        return hidden[:tokens] if len(step.plan.token_ids) > tokens else hidden

    def _write(self, plan: StepPlan, recorded: StepPlan | None) -> _Pass:
        """Fill the input buffers."""
        whole = own = recorded or plan
        graph = recorded if self._sizes else None
        if self._own_requests:
            self._tokens.write(whole)
            plan, own = self._own_requests.select(plan, graph)
        if own.rows:
            self._resident.include(own.new_pages)
            self._inputs.write(own)
            if self._rope:
                self._rope.write(own)
        if not (self._replays_states and own.rows):  # an expert actor gets the same plans
            return _Pass(whole, own, None)
        if not graph:
            return _Pass(whole, own, self._tentative.write(plan))
        # Any graph for mixed steps may get draft tokens, so all keep their layers' inputs.
        keeps = plan.mode == "replay" or (plan.mode == "step" and not graph.only_decodes)
        kept = min(len(own.token_ids), MOST_KEPT_TOKENS) * keeps
        return _Pass(whole, own, self._tentative.write(plan, kept))

    def _capture(self, spec: EngineSpec, longest_chunk: int) -> None:
        """Every graph that a step can need."""
        self._sizes = graph_sizes(spec.max_sequences)
        self._mixed_sizes = mixed_graph_sizes(longest_chunk)
        shapes = [self._inputs.padded(_EMPTY, size) for size in self._sizes]
        shapes += [self._inputs.padded_to_tokens(_EMPTY, size) for size in self._mixed_sizes]
        # The smaller then fit in the memory of the largest.
        shapes.sort(key=lambda shape: -len(shape.token_ids))
        modes: list[Mode] = ["step", "draft"] if self._hidden else ["step"]
        plans = self._with_loras_too([replace(s, mode=mode) for s in shapes for mode in modes])
        if self._replays_states and self._mixed_sizes:  # last, as they read what those keep
            sizes = self._sizes[: bisect_left(self._sizes, MOST_DRAFT_TOKENS) + 1]
            plans += [self._inputs.padded(replace(_EMPTY, mode="replay"), n) for n in sizes[::-1]]
        for plan in plans:
            self._recording(self._write(replace(_EMPTY, mode=plan.mode), plan))

    def _warm_up(self, spec: EngineSpec, longest_chunk: int) -> None:
        """Meet every tile that no graph has, on this pool, for whose size AMD's are compiled."""
        plans = [self._inputs.padded(_EMPTY, spec.max_sequences)]
        for tokens in _one_for_each_power_of_two(self._inputs.most_tokens):
            each = min(tokens, longest_chunk)
            plans.append(self._inputs.padded(_EMPTY, min(tokens // each, spec.max_sequences), each))
        for plan in self._with_loras_too(plans):
            if not (self._sizes and self._as_recorded(plan)):
                self.run(plan, None)
        if "generate" in spec.tasks and spec.parallel.is_rank and not spec.parallel.stage:
            most = min(max(spec.max_sequences + self._most_drafts, SCORED_ROWS), spec.step_tokens)
            dtype, width = self._model.kernels.dtype, spec.model.hidden_size
            hidden = torch.zeros(most, width, dtype=dtype, device=self._platform.device)
            for rows in _one_for_each_power_of_two(most):
                self._model.logits(hidden[:rows])

    def _with_loras_too(self, plans: list[StepPlan]) -> list[StepPlan]:
        """A step in which no token has an adapter launches none of their kernels."""
        both = []
        for plan in plans:
            if self._model.adapters and plan.mode == "step":
                both.append(replace(plan, lora_slots=[NO_LORA] * len(plan.rows)))
            both.append(plan)
        return both

    def _as_recorded(self, plan: StepPlan) -> StepPlan | None:
        """The plan, with any padding that a graph needs. None if it is to run eagerly."""
        if not self._model.can_record or (plan.images and plan.has_image_tokens):
            return None
        tokens, only_decodes = len(plan.token_ids), plan.only_decodes
        if not self._sizes:
            # Decodes recur. So do steps with a few draft tokens, and a long prompt's full ones.
            recurs = tokens <= _SMALL_STEP_TOKENS or tokens == self._step_tokens
            recurs &= not self._own_requests  # a rank's part of them may have any shape
            return (
                plan if only_decodes or (recurs and self._model.kernels.records_any_step) else None
            )
        sizes = self._sizes if only_decodes else self._mixed_sizes
        if tokens > max(sizes, default=0) or (plan.mode == "replay" and not self._replays_states):
            return None
        pad = self._inputs.padded if only_decodes else self._inputs.padded_to_tokens
        return pad(plan, sizes[bisect_left(sizes, tokens)])

    def _run_once(self, step: _Pass) -> Tensor:
        forward = self._forward(step, is_recorded=False)
        return self._model.kernels.run(forward) if self._model.can_record else forward()

    def _recording(self, step: _Pass) -> Callable[[], Tensor]:
        plan, own, kept = step
        sizes = (len(plan.rows), len(plan.token_ids), len(own.rows), len(own.token_ids))
        shape = (plan.mode, plan.has_loras, *sizes, 0 if kept is None else len(kept))
        if shape not in self._recordings:
            self._recordings[shape] = self._model.kernels.record(self._forward(step))
        return self._recordings[shape]

    def _forward(self, step: _Pass, is_recorded: bool = True) -> Callable[[], Tensor]:
        plan, context = step.plan, self._context(step, is_recorded)
        if self._model.adapters:
            self._model.adapters.select(self._tokens.lora_slots(plan))
        if plan.mode == "replay":  # in which the ranks exchange nothing
            return (
                partial(self._model.replay, context) if step.own.rows else lambda: context.token_ids
            )
        if self._own_requests:
            context = DataParallelContext(
                self._tokens.token_ids(plan),
                {},
                images=self._images_of(plan),
                own=context if step.own.rows else None,
                own_rows=self._own_requests.places(step.own),
                own_lora_slots=self._inputs.lora_slots(step.own),
            )
        if self._hidden and plan.mode == "draft":
            return partial(self._model.draft, context, self._hidden.tensor[: len(plan.token_ids)])
        return partial(self._model, context)

    def _context(self, step: _Pass, is_recorded: bool) -> ForwardContext:
        """Of the sequences whose caches are here."""
        batches = self._inputs.batches(own := step.own, is_recorded=is_recorded)
        caches = {layer: (pages, batches[group]) for layer, pages, group in self._layer_caches}
        return ForwardContext(
            batches[0].token_ids,
            caches,
            step.kept,
            batch=batches[0],
            token_types=self._inputs.token_types(own),
            images=self._images_of(own),
            rope_positions=self._rope.of(own) if self._rope else None,
        )

    def _images_of(self, plan: StepPlan) -> list[tuple[int, Tensor]]:
        return self.images.of(plan) if self.images and plan.has_image_tokens else []


def _one_for_each_power_of_two(most: int) -> list[int]:
    return [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]


def _replace_placeholders(token_ids: Tensor, sampled: Tensor) -> None:
    meant = sampled.index_select(0, (~token_ids).clamp(min=0))
    # A sample that failed is -1. Its request is about to end, but needs a valid id until then.
    torch.maximum(token_ids, meant * (token_ids < 0), out=token_ids).clamp_(min=0)
