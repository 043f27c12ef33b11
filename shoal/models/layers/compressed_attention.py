"""DeepSeek-V4's attention: a sliding window, and before it a cache that is compressed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import AttendedRows, Batch, Rotation, StatePages
from shoal.kvstore.cache_spec import CacheSpec, Rows, SlidingWindowSpec, StateSpec
from shoal.models.config import Compression, ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.indexed_attention import RowSelector
from shoal.models.layers.recurrent import StatefulLayer


@dataclass(frozen=True)
class _CompressedCache:
    """Declares a compressor's rows, as the compressor itself declares its state."""

    index: int
    cache: CacheSpec


class Compressor(StatefulLayer):
    """Pools each run of positions into one cached row. Its state holds the unfinished runs."""

    def __init__(
        self,
        config: ModelConfig,
        build: LayerBuilder,
        name: str,
        numbers: Sequence[int],  # of its two caches
        compression: Compression,
        rotation: Rotation,  # whose dimensions end a row
    ) -> None:
        super().__init__(build, numbers[0])
        width, series = rotation.first + rotation.rope.shape[1], 1 + compression.is_sparse
        ratio, rows = compression.ratio, Rows(width, compression.ratio)
        widths = {f"{name}.{part}_proj": series * width for part in ("kv", "gate")}
        self._project = build.linear(config.hidden_size, widths, precise=True)
        bias = build.matrices.floats(f"{name}.position_bias", ratio, series * width)
        self.bias = bias.view(ratio, series, width)
        gains = build.vector([f"{name}.kv_norm.weight"], width)
        self.rotation = replace(rotation, lag=ratio - 1, gains=gains)
        self.cache = StateSpec(3 * series * width)
        self.rows = _CompressedCache(numbers[1], CacheSpec((rows.token_values,), rows=rows))

    def __call__(self, x: Tensor, context: ForwardContext) -> AttendedRows:
        self._keep(inputs := [self._project(x)], context)
        pooled = self._advance(inputs, *context.caches[self.index])
        pages, batch = context.caches[self.rows.index]
        rows = self.kernels.rotate(pooled[:, None], self.rotation, batch.positions)
        self.kernels.store_rows(rows[:, 0], pages, batch)
        return AttendedRows(pages, batch)

    def _advance(self, inputs: Sequence[Tensor], state: StatePages, batch: Batch) -> Tensor:
        projected = inputs[0].view(-1, 2, *self.bias.shape[1:])
        return self.kernels.compress(projected, self.bias, state, batch)


class CompressedAttention:
    """All heads share one cached row for their key and their value. Ranks split the heads."""

    def __init__(self, config: ModelConfig, build: LayerBuilder, index: int) -> None:
        assert config.compressed
        sizes, hidden, width = config.compressed, config.hidden_size, config.head_dim
        self.kernels, self.index, name = build.kernels, index, f"model.layers.{index}.self_attn"
        if build.adapters:
            raise ShoalError("LoRA adapters can't be used with DeepSeek-V4's layers")
        if (tp := build.parallel.tp) > sizes.output_groups:
            raise ShoalError(
                f"tp is {tp}, but the model has only {sizes.output_groups} groups of heads"
            )
        self.groups = build.heads(sizes.output_groups)
        self.heads = self.groups * (config.num_attention_heads // sizes.output_groups)
        self.window, self.width, epsilon = sizes.window, width, config.rms_norm_eps
        self.cache = SlidingWindowSpec((width,), sizes.window, rows=Rows(width))

        compression = sizes.layers.get(index)
        rope = build.rope_table(sizes.rope if compression else config.rope, config.rotary_dim)
        rotation = Rotation(rope, width - config.rotary_dim, is_interleaved=True, epsilon=epsilon)
        self._query_down = build.linear(hidden, {f"{name}.q_a_proj": sizes.query_rank})
        self._query_norm = build.add_norm(f"{name}.q_a_norm", sizes.query_rank, epsilon)
        self._query_up = build.linear(sizes.query_rank, {f"{name}.q_b_proj": self.heads * width})
        self.query_rotation = replace(rotation, gains=torch.ones(width, device=rope.device))
        self._key = build.linear(hidden, {f"{name}.kv_proj": width})
        gains = build.vector([f"{name}.kv_norm.weight"], width)
        self._key_rotation = replace(rotation, gains=gains)
        self._output_rotation = replace(rotation, is_inverse=True)  # the values were turned too
        sinks = build.matrices.floats(f"{name}.sinks", self.heads.whole)
        self.sinks = sinks[self.heads.own.start : self.heads.own.stop]
        self._queries_point, self._heads_point = (
            build.hooks.point(f"{name}.{part}") for part in ("q_after_rope", "heads")
        )
        group = (sizes.output_rank, self.heads.whole // self.groups.whole * width)
        self.output_down = build.matrices.block_diagonal(f"{name}.o_a_proj", self.groups, *group)
        self.output = build.linear(self.groups * sizes.output_rank, {f"{name}.o_b_proj": hidden})

        self.compressors: list[Compressor] = []  # its own, and then any indexer's
        self.selector: RowSelector | None = None
        if compression:
            self._add_compressors(config, build, f"{name}.compressor", compression, rotation)

    def cached_layers(self) -> dict[int, Any]:
        parts: list[Any] = [self, *self.compressors, *(each.rows for each in self.compressors)]
        return {part.index: part for part in parts}

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, (pages, batch), tokens = self.kernels, context.caches[self.index], len(x)
        keys = kernels.rotate(self._key(x)[:, None], self._key_rotation, batch.positions)
        kernels.store_rows(keys[:, 0], pages, batch)
        query_latent = self._query_norm(self._query_down(x))
        caches = [AttendedRows(pages, batch, window=self.window)]
        caches += [compressor(x, context) for compressor in self.compressors]
        if self.selector:
            index_keys = caches.pop()
            selected = self.selector(x, query_latent, index_keys.pages, index_keys.batch)
            caches[1] = caches[1]._replace(selected=selected)
        heads = self._query_up(query_latent).view(tokens, -1, self.width)
        queries = self._queries_point(kernels.rotate(heads, self.query_rotation, batch.positions))
        mixed = kernels.sparse_attention(queries, caches, self.width, self.width**-0.5, self.sinks)
        mixed = kernels.rotate(mixed, self._output_rotation, batch.positions).flatten(1)
        groups = self._heads_point(mixed).view(tokens, self.groups.size, -1)
        return self.output(kernels.linear_by_head(groups, self.output_down).flatten(1))

    def _add_compressors(
        self,
        config: ModelConfig,
        build: LayerBuilder,
        name: str,
        compression: Compression,
        rotation: Rotation,
    ) -> None:
        numbers = [~(4 * self.index + part) for part in range(4)]  # no layer has these
        self.compressors.append(Compressor(config, build, name, numbers[:2], compression, rotation))
        if not compression.is_sparse:
            return
        assert config.indexer
        assert config.compressed
        name = f"{name}.indexer"
        rotation = replace(rotation, first=config.indexer.width - config.rotary_dim)
        self.compressors.append(Compressor(config, build, name, numbers[2:], compression, rotation))
        names = (f"{name}.q_b_proj", f"{name}.scorer.weights_proj")
        self.selector = RowSelector(config, build, names, config.compressed.query_rank, rotation)
