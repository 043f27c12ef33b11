"""Multi-head latent attention (MLA)."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from shoal.kernels import AttentionPattern, Batch, KVPages, LatentKeys, LatentLayer
from shoal.kvstore.cache_spec import CacheSpec
from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.attention import AttentionPoints
from shoal.models.layers.builder import LayerBuilder

_LATENT_EPSILON = 1e-6  # DeepSeek's inner norms ignore rms_norm_eps


class LatentAttention:
    """All heads share one cached latent, from which up-projections give their keys and values."""

    def __init__(self, config: ModelConfig, build: LayerBuilder, index: int) -> None:
        assert config.latent
        self.index, name = index, f"model.layers.{index}.self_attn"
        self.kernels, self.sizes = build.kernels, config.latent
        hidden, sizes, bias = config.hidden_size, config.latent, config.qkv_bias
        heads = build.heads(config.num_attention_heads)
        self.heads = heads.size
        self.cache = CacheSpec((sizes.rank + sizes.rotary_dim,))  # whole on every rank
        rope = build.rope_table(config.rope, sizes.rotary_dim)

        width = heads * (sizes.plain_dim + sizes.rotary_dim)
        self.query_steps: list[Callable[[Tensor], Tensor]] = []
        if rank := sizes.query_rank:
            self.query_steps += [
                build.linear(hidden, {f"{name}.q_a_proj": rank}, bias=bias),
                build.add_norm(f"{name}.q_a_layernorm", rank, _LATENT_EPSILON),
                build.linear(rank, {f"{name}.q_b_proj": width}),
            ]
        else:
            self.query_steps.append(build.linear(hidden, {f"{name}.q_proj": width}))
        compressed = {f"{name}.kv_a_proj_with_mqa": sizes.rank + sizes.rotary_dim}
        self.compress = build.linear(hidden, compressed, bias=bias)
        norm_weight = build.vector([f"{name}.kv_a_layernorm.weight"], sizes.rank)
        keys = LatentKeys(norm_weight, _LATENT_EPSILON, sizes.is_interleaved)
        up = (f"{name}.kv_b_proj", heads, (sizes.plain_dim, sizes.value_dim), sizes.rank)
        key_up, value_up = build.matrices.absorbed(*up)
        bank = build.adapters_for(name)
        self.loras = bank.add_absorbed(*up) if bank else None
        self.points = AttentionPoints(build, name)
        scale = config.rope.score_gain * (sizes.plain_dim + sizes.rotary_dim) ** -0.5
        pattern = AttentionPattern.of([0] * heads.size, scale, self.kernels.device)
        self.layer = LatentLayer(key_up, value_up, keys, rope, pattern)
        output = {f"{name}.o_proj": hidden}
        self.output = build.linear(heads * sizes.value_dim, output, bias=config.output_bias)

    def new_pages(self, pages: int, page_size: int) -> KVPages:
        return self.kernels.new_latent_pages(
            pages, page_size, self.sizes.rank, self.sizes.rotary_dim
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        points, projected, (pages, batch) = self.points, x, context.caches[self.index]
        for step in self.query_steps:
            projected = step(projected)
        inputs = (projected.unflatten(1, (self.heads, -1)), self.compress(x), self.layer)
        if self.loras and self.loras[0].is_active:
            pattern = self.layer.pattern
            attend = partial(self.kernels.attention, pages=pages, pattern=pattern, batch=batch)
            mixed = self._absorbed(*inputs[:2], pages, batch, attend)
        else:
            after_rope = points.after_rope if points.queries or points.keys else None
            mixed = self.kernels.latent_attention(*inputs, pages, batch, after_rope)
        return self.output(points.heads(mixed))

    def _absorbed(
        self,
        projected: Tensor,
        compressed: Tensor,
        pages: KVPages,
        batch: Batch,
        attend: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """The absorbed form of `Kernels.latent_attention`, with any LoRA on the up-projections."""
        kernels, layer = self.kernels, self.layer
        absorbed = kernels.linear_by_head(projected, layer.key_up)
        if self.loras:
            absorbed = self.loras[0](projected[..., : self.sizes.plain_dim], absorbed)
        queries = kernels.store_latent(
            projected, absorbed, compressed, layer.keys, layer.rope, pages, batch
        )
        self.points.after_rope(queries, pages, batch)
        by_head = attend(queries).view(len(queries), self.heads, -1)
        values = kernels.linear_by_head(by_head, layer.value_up)
        return (self.loras[1](by_head, values) if self.loras else values).flatten(1)
