"""DeepSeek Sparse Attention (DSA): latent attention over the positions that an indexer selects."""

from dataclasses import replace

from torch import Tensor

from shoal.kernels import AttendedRows, Batch, KVPages, Rotation, RowPages
from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.latent_attention import LatentAttention
from shoal.models.sharding import Shard

_KEY_EPSILON = 1e-6


class RowSelector:
    """An indexer's queries, and their choice among its keys. Every rank has it whole."""

    def __init__(
        self,
        config: ModelConfig,
        build: LayerBuilder,
        names: tuple[str, str],  # of the projections to the queries, and to their weights
        query_rank: int,
        rotation: Rotation,
    ) -> None:
        assert config.indexer
        self.kernels, self.sizes, self.rotation = build.kernels, config.indexer, rotation
        self.queries = build.linear(query_rank, {names[0]: self.sizes.heads * self.sizes.width})
        # The published scales of these weights and of the products would change no choice.
        self.weights = build.matrix(names[1], self.sizes.heads, config.hidden_size)
        self._lora = build.lora(
            Shard.of(config.hidden_size), {names[1]: Shard.of(self.sizes.heads)}
        )

    def __call__(self, x: Tensor, query_latent: Tensor, keys: RowPages, batch: Batch) -> Tensor:
        kernels, heads = self.kernels, self.queries(query_latent).view(len(x), self.sizes.heads, -1)
        queries = kernels.rotate(heads, self.rotation, batch.positions)
        weights = kernels.logits(x, self.weights)
        if self._lora:
            self._lora(x, weights)
        return kernels.select_rows(queries, weights, keys, batch, self.sizes.count)


class IndexedLatentAttention(LatentAttention):
    """Caches an index key beside each latent, unless it shares an earlier layer's selection."""

    def __init__(self, config: ModelConfig, build: LayerBuilder, index: int) -> None:
        super().__init__(config, build, index)
        assert config.indexer
        assert self.sizes.query_rank
        self.selector: RowSelector | None = None
        if index in config.indexer.shared_layers:
            return
        name, width = f"model.layers.{index}.self_attn.indexer", config.indexer.width
        rotation = Rotation(self.layer.rope, is_interleaved=config.indexer.is_interleaved)
        names = (f"{name}.wq_b", f"{name}.weights_proj")
        self.selector = RowSelector(config, build, names, self.sizes.query_rank, rotation)
        self._index_key = build.linear(config.hidden_size, {f"{name}.wk": width})
        gains, biases = (build.vector([f"{name}.k_norm.{n}"], width) for n in ("weight", "bias"))
        self._key_rotation = replace(rotation, gains=gains, biases=biases, epsilon=_KEY_EPSILON)
        self.cache = replace(self.cache, index_width=width)

    def new_pages(self, pages: int, page_size: int) -> KVPages:
        latents, width = super().new_pages(pages, page_size), self.cache.index_width
        return self.kernels.with_index_keys(latents, width) if width else latents

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, (pages, batch) = self.kernels, context.caches[self.index]
        down, norm, up = self.query_steps
        query_latent = norm(down(x))
        if self.selector:
            keys = kernels.rotate(self._index_key(x)[:, None], self._key_rotation, batch.positions)
            kernels.store_rows(keys[:, 0], pages.index_rows, batch)
            context.selected_rows[:] = [self.selector(x, query_latent, pages.index_rows, batch)]
        rows = AttendedRows(pages.latent_rows, batch, context.selected_rows[0])

        def attend(queries: Tensor) -> Tensor:
            scale = self.layer.pattern.scale
            return kernels.sparse_attention(queries, [rows], self.sizes.rank, scale)

        projected = up(query_latent).unflatten(1, (self.heads, -1))
        mixed = self._absorbed(projected, self.compress(x), pages, batch, attend)
        return self.output(self.points.heads(mixed))
