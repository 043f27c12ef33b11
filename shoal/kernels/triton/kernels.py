"""The Triton kernels as a kernel set."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.arguments import (
    Activation,
    AttendedRows,
    AttentionPattern,
    Batch,
    Dispatch,
    HeadNorm,
    LatentKeys,
    LatentLayer,
    LoraStack,
    NgramHash,
    Recurrence,
    Rotation,
    Routing,
    SamplingRow,
    StreamRule,
)
from shoal.kernels.base import Kernels
from shoal.kernels.graphs import GraphRecorder
from shoal.kernels.pages import KVPages, RowPages, StatePages
from shoal.kernels.platforms import Platform
from shoal.kernels.transfers import upload
from shoal.kernels.triton import (
    attention,
    cache,
    elementwise,
    gguf,
    indexer,
    moe,
    ngrams,
    row_cache,
    rowwise,
    sample,
)
from shoal.kernels.triton import logits as over_logits
from shoal.kernels.triton.attention_schedule import Share, schedule
from shoal.kernels.triton.chip import Chip
from shoal.kernels.triton.compressor import compress
from shoal.kernels.triton.encoder_attention import encoder_attention
from shoal.kernels.triton.expanded_attention import expanded_attention, is_worth_expanding
from shoal.kernels.triton.expansion_plan import Plan, Rounds, plan_expansion
from shoal.kernels.triton.lora import add_lora
from shoal.kernels.triton.matmul import matmul
from shoal.kernels.triton.row_selection import select_rows
from shoal.kernels.triton.scan import scan
from shoal.kernels.triton.short_conv import short_conv
from shoal.kernels.triton.sparse_attention import sparse_attention
from shoal.kernels.triton.streams import collapse_streams, expand_streams
from shoal.kernels.triton.tile_table import TileTable
from shoal.kernels.triton.tiles import matmul_tile, prefers_vendor
from shoal.kernels.weights import Packing, Weight

_COUNTERS = 1 << 14
_EXPANSION_BYTES = 256 << 20
_Made = TypeVar("_Made")


class TritonKernels(Kernels):
    """The kernels for GPUs. Each only queues its work, and never waits for the device."""

    def __init__(
        self, platform: Platform, chip: Chip, dtype: torch.dtype, *, exact: bool, graphs: bool
    ) -> None:
        super().__init__(platform, dtype)
        traits = [f"{chip.backend} {chip.arch}".strip(), str(dtype).removeprefix("torch.")]
        self.name = f"triton ({', '.join(traits + ['exact'] * exact)})"
        self.captures_graphs = graphs and GraphRecorder.is_supported(platform)
        self.chip = chip
        self.is_exact, self.tuned_tiles = exact, chip.tuned_tiles
        self.expansion_bytes = 0 if exact or dtype == torch.float32 else _EXPANSION_BYTES
        self._graphs = GraphRecorder(platform)
        self._schedules: dict[Hashable, tuple[Batch, Any]] | None = None

    def with_tiles(self, tiles: TileTable) -> "TritonKernels":
        """Another set, with these for its tuned tiles."""
        options = {"exact": self.is_exact, "graphs": self.captures_graphs}
        other = TritonKernels(
            self.platform, replace(self.chip, tuned_tiles=tiles), self.dtype, **options
        )
        other._graphs = self._graphs
        return other

    @cached_property
    def _counters(self) -> Tensor:
        """For `is_last_of` and queues of work. Every kernel leaves them at zero."""
        return torch.zeros(_COUNTERS, dtype=torch.int32, device=self.device)

    def held_as(self, packing: Packing, inputs: int) -> Packing:
        # An FP8 tensor core takes 32 inputs at a time, which must share a scale.
        fits = packing.groups(inputs) == 1 or packing.group_size(inputs) % 32 == 0
        is_fp8 = packing.kind == "fp8" and self.chip.has_fp8 and self.dtype != torch.float32
        return replace(packing, fp8_activations=True) if is_fp8 and fits else packing

    def embed(self, token_ids: Tensor, weight: Weight, scale: float = 1, first: int = 0) -> Tensor:
        if weight.packing:
            return gguf.embed(token_ids, weight, scale, first)
        return rowwise.embed(token_ids, weight.data, scale, first)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not self._suits_vendor(x, weight):
            return self._matmul(x, weight, self.dtype, bias)
        return F.linear(x, weight.data, bias)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        if self.dtype == torch.float32:
            return self.linear(x, weight)
        # Rounded to 16 bits, the likeliest logits would often tie. Only cuBLAS can be told not to.
        if self.platform.name == "nvidia" and self._suits_vendor(x, weight):
            return torch.mm(x, weight.data.T, out_dtype=torch.float32)
        return self._matmul(x, weight, torch.float32)

    def _suits_vendor(self, x: Tensor, weight: Weight) -> bool:
        may_use = not (self.is_exact or weight.packing)
        return may_use and prefers_vendor(self.chip, weight, len(x), self.dtype)

    def grouped_linear(
        self, x: Tensor, weight: Weight, starts: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return self._matmul(x, weight, self.dtype, bias, starts)

    def linear_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        return self._matmul(x.flatten(0, 1), weight, self.dtype).view(*x.shape[:2], -1)

    def _matmul(
        self,
        x: Tensor,
        weight: Weight,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        starts: Tensor | None = None,
    ) -> Tensor:
        tile = matmul_tile(self.chip, weight, len(x), self.dtype, may_split=not self.is_exact)
        return matmul(x, weight, dtype, self.chip, tile, self._counters, bias=bias, starts=starts)

    def add_lora(self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor) -> None:
        add_lora(x, stack, slots, out, self.chip)

    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        epsilon: float,
        scale: float = 1,
    ) -> Tensor:
        return rowwise.add_rms_norm(residual, update, weight, epsilon, scale, self.dtype)

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weights: Tensor, epsilon: float
    ) -> Tensor:
        return rowwise.add_layer_norm(residual, update, weights, epsilon, self.dtype)

    def encoder_attention(self, qkv: Tensor, starts: Tensor, scale: float) -> Tensor:
        return encoder_attention(qkv, starts, scale, self.chip)

    def store_latent(
        self,
        projected: Tensor,
        absorbed: Tensor,
        compressed: Tensor,
        keys: LatentKeys,
        rope: Tensor,
        pages: KVPages,
        batch: Batch,
    ) -> Tensor:
        return cache.store_latent(projected, absorbed, compressed, keys, rope, pages, batch)

    def rotate_and_store(
        self,
        heads: Sequence[Tensor],
        rope: Tensor,
        pages: KVPages,
        batch: Batch,
        norm: HeadNorm | None = None,
        query_gains: Tensor | None = None,
    ) -> Tensor:
        return cache.rotate_and_store(heads, rope, pages, batch, norm, query_gains)

    def attention(
        self,
        queries: Tensor,
        pages: KVPages,
        pattern: AttentionPattern,
        batch: Batch,
        blocks: Tensor | None = None,
    ) -> Tensor:
        return self._attend(queries, pages, pattern, batch, blocks, None).flatten(1)

    def latent_attention(
        self,
        projected: Tensor,
        compressed: Tensor,
        layer: LatentLayer,
        pages: KVPages,
        batch: Batch,
        after_rope: Callable[[Tensor, KVPages, Batch], None] | None = None,
    ) -> Tensor:
        if after_rope or not (self.expansion_bytes and is_worth_expanding(projected, layer, batch)):
            return super().latent_attention(projected, compressed, layer, pages, batch, after_rope)

        def attend_absorbed(queries: Tensor, rounds: Rounds) -> Tensor:
            return self._attend(queries, pages, layer.pattern, batch, None, rounds)

        inputs = (projected, compressed, layer, pages, batch, self.chip, self.expansion_bytes)
        return expanded_attention(*inputs, self._counters, self._expansion_plan, attend_absorbed)

    def _attend(
        self,
        queries: Tensor,
        pages: KVPages,
        pattern: AttentionPattern,
        batch: Batch,
        blocks: Tensor | None,
        rounds: Rounds | None,  # if given, the sequences that they expand are left out
    ) -> Tensor:
        def items(batch: Batch, share: Share) -> Tensor:
            lengths = self._expansion_plan(batch, rounds).lengths if rounds else None
            return self._once(batch, (share, rounds), partial(schedule, batch, share, lengths))

        out = queries.new_empty(*queries.shape[:2], pages.values.shape[3], dtype=self.dtype)
        inputs = (queries, pages, pattern, batch, blocks, out, self.chip, self._counters)
        attention.attention(*inputs, items, exact=self.is_exact)
        return out

    def _expansion_plan(self, batch: Batch, rounds: Rounds) -> Plan:
        return self._once(batch, rounds, partial(plan_expansion, batch, rounds))

    def _once(self, batch: Batch, kind: Hashable, make: Callable[[], _Made]) -> _Made:
        """A step's first layer makes it for the rest. Outside a step, each call makes its own."""
        if self._schedules is None:
            return make()
        if (key := (id(batch), kind)) not in self._schedules:
            self._schedules[key] = batch, make()  # the batch then keeps its id
        made: _Made = self._schedules[key][1]
        return made

    def store_index_keys(
        self, keys: Tensor, norm: HeadNorm, rope: Tensor, pages: KVPages, batch: Batch, block: int
    ) -> None:
        indexer.store_index_keys(keys, norm, rope, pages, batch, block)

    def select_blocks(
        self, queries: Tensor, pages: KVPages, batch: Batch, block: int, count: int
    ) -> Tensor:
        return indexer.select_blocks(queries, pages, batch, block, count)

    def rotate(self, heads: Tensor, rotation: Rotation, positions: Tensor) -> Tensor:
        return row_cache.rotate(heads, rotation, positions, self.dtype)

    def store_rows(self, rows: Tensor, pages: RowPages, batch: Batch) -> None:
        row_cache.store_rows(rows, pages, batch)

    def select_rows(
        self, queries: Tensor, weights: Tensor, keys: RowPages, batch: Batch, count: int
    ) -> Tensor:
        return select_rows(queries, weights, keys, batch, count, self.chip)

    def sparse_attention(
        self,
        queries: Tensor,
        caches: Sequence[AttendedRows],
        value_dim: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty(*queries.shape[:2], value_dim, dtype=self.dtype)
        inputs = (queries, caches, scale, sinks, out, self.chip, self._counters)
        sparse_attention(*inputs, exact=self.is_exact)
        return out

    def compress(self, projected: Tensor, bias: Tensor, state: StatePages, batch: Batch) -> Tensor:
        return compress(projected, bias, state, batch)

    def collapse_streams(self, streams: Tensor, rule: StreamRule) -> tuple[Tensor, Tensor]:
        return collapse_streams(streams, rule, self.chip)

    def expand_streams(self, streams: Tensor, update: Tensor, mixes: Tensor) -> None:
        expand_streams(streams, update, mixes)

    def short_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StatePages, batch: Batch
    ) -> Tensor:
        return short_conv(x, weight, bias, state, batch)

    def scan(
        self,
        heads: Sequence[Tensor],
        steps: Tensor,
        strengths: Tensor | None,
        rule: Recurrence,
        state: StatePages,
        batch: Batch,
    ) -> Tensor:
        return scan(heads, steps, strengths, rule, state, batch, self.chip, exact=self.is_exact)

    def hash_ngrams(
        self, token_ids: Tensor, rule: NgramHash, state: StatePages, batch: Batch
    ) -> Tensor:
        return ngrams.hash_ngrams(token_ids, rule, state, batch)

    def _activate(
        self, views: Sequence[Any], function: Activation, inner: float, outer: float
    ) -> None:
        elementwise.activate(views, function, inner, outer)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return elementwise.gated(gate_up, Activation.SILU)

    def geglu(self, gate_up: Tensor) -> Tensor:
        return elementwise.gated(gate_up, Activation.GELU)

    def clamped_swiglu(self, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
        return elementwise.clamped_swiglu(gate_up, float(alpha), float(limit))

    def limited_swiglu(self, gate_up: Tensor, limit: float) -> Tensor:
        return elementwise.limited_swiglu(gate_up, float(limit))

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return moe.route(logits, routing)

    def route_by_token(
        self, logits: Tensor, routing: Routing, token_ids: Tensor, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        return moe.route_by_token(logits, routing, token_ids, table)

    def tally(
        self, logits: Tensor, ids: Tensor, routing: Routing, real_tokens: Tensor, totals: Tensor
    ) -> None:
        moe.tally(logits, ids, routing, real_tokens, totals)

    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        return moe.look_up(ids, table)

    def dispatch(self, x: Tensor, ids: Tensor, experts: int) -> Dispatch:
        return moe.dispatch(x, ids, experts)

    def combine(
        self, rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None = None
    ) -> Tensor:
        return moe.combine(rows, places, weights, shared)

    def combine_held(self, sent: Dispatch, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        return moe.combine(sent.rows, sent.places, weights, shared, sent.starts)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return over_logits.log_softmax(logits)

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return over_logits.top_k(logits, count)

    def penalise(self, logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
        over_logits.penalise(logits, tallies, places, penalties)

    def sample(self, logits: Tensor, settings: Sequence[SamplingRow]) -> Tensor:
        return sample.sample(logits, upload(self.platform, settings, np.float64))

    def run(self, step: Callable[[], Tensor]) -> Tensor:
        self._schedules = {}
        try:
            return step()
        finally:
            self._schedules = None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run = partial(self.run, step)
        return self._graphs.record(run) if self.captures_graphs else run
