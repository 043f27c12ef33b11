"""Softmax attention over keys and values for each head."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels import Activation, AttentionPattern, Batch, HeadNorm, KVPages
from shoal.kvstore.cache_spec import CacheSpec, SlidingWindowSpec
from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.rope import Rope
from shoal.models.sharding import Shard


class Attention:
    """Softmax attention: multi-head, grouped or multi-query, and perhaps in a sliding window."""

    projects = "qkv"
    cache: CacheSpec | None

    def __init__(
        self,
        config: ModelConfig,
        build: LayerBuilder,
        index: int,
        window: int | None = None,
        rope: Rope | None = None,  # by default, the model's
        has_gate: bool = False,  # on each head's output. q_proj has it, after that head's query
        has_sinks: bool = False,
    ) -> None:
        self.kernels, self.index, self.has_gate = build.kernels, index, has_gate
        self.prefix = name = f"model.layers.{index}.self_attn"
        group, rope = config.num_attention_heads // config.num_key_value_heads, rope or config.rope
        heads = build.heads(config.num_attention_heads)
        kv_heads = heads.grouped(group)
        self.kv_heads, self.head_dim = kv_heads.size, config.head_dim
        shape = (2, self.kv_heads, self.head_dim)
        self.cache = SlidingWindowSpec(shape, window) if window else CacheSpec(shape)
        self.rope = build.rope_table(rope, rope.width(self.head_dim))
        self.rope_axes = rope.axes(self.rope.shape[1]).to(self.kernels.device)
        self.query_gains = build.query_gains(rope)
        self._add_projections(config, build, heads * self.head_dim, kv_heads * self.head_dim)
        self.norm = self._head_norm(config, build)
        self.points = AttentionPoints(build, name)
        pattern = AttentionPattern.of(
            [head // group - kv_heads.own.start for head in heads.own],
            config.attention_scale or self.head_dim**-0.5,
            self.kernels.device,
            window,
        )
        sinks = build.parameter({name: heads}, "sinks")[0] if has_sinks else None
        self.pattern = replace(pattern, sinks=sinks, soft_cap=config.attention_soft_cap)
        output = {f"{name}.o_proj": config.hidden_size}
        self.output = build.linear(heads * self.head_dim, output, bias=config.output_bias)

    def new_pages(self, pages: int, page_size: int) -> KVPages:
        return self.kernels.new_pages(pages, self.kv_heads, page_size, self.head_dim)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, (pages, batch) = self.kernels, context.caches[self.index]
        queries, *others = self._project(x)
        if self.has_gate:
            queries, gates = queries[:, ::2], queries[:, 1::2]
        rope, rotated = self._rope_for(batch, context.rope_positions)
        queries = kernels.rotate_and_store(
            [queries, *others], rope, pages, rotated, self.norm, self.query_gains
        )
        self.points.after_rope(queries, pages, batch)
        mixed = kernels.attention(
            queries, pages, self.pattern, batch, self._select(x, pages, batch)
        )
        if self.has_gate:
            mixed = kernels.activate(gates, Activation.SIGMOID, times=mixed.view_as(gates)).flatten(
                1
            )
        return self.output(self.points.heads(mixed))

    def _rope_for(self, batch: Batch, positions: Tensor | None) -> tuple[Tensor, Batch]:
        """A table, and a batch whose positions are its rows."""
        if positions is None:
            return self.rope, batch
        if positions.ndim == 1:
            return self.rope, replace(batch, positions=positions)

        def gather(table: Tensor, rows: Tensor) -> None:
            torch.gather(self.rope, 0, positions[self.rope_axes].T.long(), out=table)
            torch.arange(len(rows), out=rows)

        tokens = positions.shape[1]
        table = self.kernels.empty(torch.float32, tokens, self.rope.shape[1])
        self.kernels.on_host(gather, table, rows := self.kernels.empty(torch.int32, tokens))
        return table, replace(batch, positions=rows)

    def _add_projections(
        self, config: ModelConfig, build: LayerBuilder, queries: Shard, keys: Shard
    ) -> None:
        widths = dict(zip(self.projects, (queries * (1 + self.has_gate), keys, keys), strict=False))
        bias = config.qkv_bias
        if config.trusts_tensors:
            bias = build.has(f"{self.prefix}.q_proj.bias", usually=bias)
        named = {f"{self.prefix}.{part}_proj": width for part, width in widths.items()}
        self.qkv = build.linear(config.hidden_size, named, bias=bias)
        self._counts = [width.size // self.head_dim for width in widths.values()]

    def _head_norm(self, config: ModelConfig, build: LayerBuilder) -> HeadNorm | None:
        if not config.has_qk_norm:
            return None
        names = [f"{self.prefix}.{part}_norm.weight" for part in "qk"]
        weights = build.vector(names, self.head_dim, config.norm_offset)
        return HeadNorm(weights.view(2, -1), config.rms_norm_eps)

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        """As `Kernels.rotate_and_store` takes them."""
        return self.qkv(x).view(len(x), -1, self.head_dim).split_with_sizes(self._counts, dim=1)

    def _select(self, x: Tensor, pages: KVPages, batch: Batch) -> Tensor | None:
        """The blocks to attend to, if not all."""
        return None


class WideNormAttention(Attention):
    """MiniMax's, whose norms span all of a token's queries, and all of its keys."""

    def _add_projections(
        self, config: ModelConfig, build: LayerBuilder, queries: Shard, keys: Shard
    ) -> None:
        # Ranks' shards of the keys may overlap, so each computes them all.
        widths = {"q": queries, "k": Shard.of(keys.whole), "v": keys}
        self._queries, self._keys, self._collectives = queries, keys, build.collectives
        self._q, self._k, self._v = (
            build.linear(config.hidden_size, {f"{self.prefix}.{part}_proj": width})
            for part, width in widths.items()
        )
        self._q_norm, self._k_norm = (
            build.add_norm(f"{self.prefix}.{part}_norm", widths[part].whole, config.rms_norm_eps)
            for part in "qk"
        )

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        queries, keys = self._q(x), self._k(x)
        if self._queries.is_split:
            queries = self._collectives.join_columns(queries, self._queries.sizes)
        queries = self._q_norm(queries)[:, self._queries.own.start : self._queries.own.stop]
        keys = self._k_norm(keys)[:, self._keys.own.start : self._keys.own.stop]
        return [part.unflatten(1, (-1, self.head_dim)) for part in (queries, keys, self._v(x))]


class AttentionPoints:
    """The hook points within an attention layer."""

    def __init__(self, build: LayerBuilder, name: str) -> None:
        self.queries, self.keys, self.heads = (
            build.hooks.point(f"{name}.{part}")
            for part in ("q_after_rope", "k_after_rope", "heads")
        )

    def after_rope(self, queries: Tensor, pages: KVPages, batch: Batch) -> None:
        self.queries(queries)
        if self.keys:
            keys = pages.read(batch.slots).to(
                pages.keys.dtype if pages.key_scales is None else None
            )
            if not torch.equal(keys, changed := self.keys(keys.clone())):
                pages.write(batch.slots, changed.float())
