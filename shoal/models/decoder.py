"""The decoder-only transformer, which every family shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from shoal.kernels import Batch, KVPages
from shoal.models.attention import Attention, LatentAttention
from shoal.models.builder import LayerBuilder
from shoal.models.config import ModelConfig
from shoal.models.feed_forward import MLP, MixtureOfExperts
from shoal.models.keys import Keys

FeedForward = Callable[[Tensor], Tensor]


class AttentionLayer(Protocol):
    cached_values: int  # for each token

    def new_pages(self, pages: int, page_size: int) -> KVPages: ...

    def __call__(self, x: Tensor, rope: Tensor, pages: KVPages, batch: Batch) -> Tensor: ...


def usual_attention(config: ModelConfig, build: LayerBuilder, index: int) -> AttentionLayer:
    kind = LatentAttention if config.latent else Attention
    return kind(config, build, f"model.layers.{index}.self_attn", index)


def usual_feed_forward(config: ModelConfig, build: LayerBuilder, index: int) -> FeedForward:
    if config.experts and index in config.experts.layers:
        return MixtureOfExperts(config, build, f"model.layers.{index}")
    return MLP(config, build, f"model.layers.{index}.mlp")


@dataclass(frozen=True)
class Family:
    """`describe` reads the family's own keys, and returns the shared config with its changes."""

    describe: Callable[[Keys, ModelConfig], ModelConfig]
    attention: Callable[[ModelConfig, LayerBuilder, int], AttentionLayer] = usual_attention
    feed_forward: Callable[[ModelConfig, LayerBuilder, int], FeedForward] = usual_feed_forward
    activations: tuple[str, ...] = ("silu", "swish")  # the values of hidden_act that it computes
    # A promise that layers of its own only call kernels and take views, so a step can be recorded.
    only_calls_kernels: bool = False

    @property
    def has_own_layers(self) -> bool:
        return (self.attention, self.feed_forward) != (usual_attention, usual_feed_forward)


class Block:
    def __init__(
        self, family: Family, config: ModelConfig, build: LayerBuilder, index: int
    ) -> None:
        name, self.scale = f"model.layers.{index}", config.residual_scale
        norm = partial(
            build.add_norm,
            width=config.hidden_size,
            epsilon=config.rms_norm_eps,
            update_scale=self.scale,
        )
        self.attention_norm = norm(f"{name}.input_layernorm")
        self.attention = family.attention(config, build, index)
        self.after_attention = build.hooks.point(f"{name}.self_attn")
        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        self.mlp = family.feed_forward(config, build, index)
        self.after_mlp, self.after_block = build.hooks.point(f"{name}.mlp"), build.hooks.point(name)

    def __call__(
        self, residual: Tensor, update: Tensor | None, rope: Tensor, pages: KVPages, batch: Batch
    ) -> Tensor | None:
        """Returns what the next norm must add to the residual stream."""
        update = self.attention(self.attention_norm(residual, update), rope, pages, batch)
        update = self.after_mlp(self.mlp(self.mlp_norm(residual, self.after_attention(update))))
        if not self.after_block:
            return update
        self.attention_norm.add(residual, update)
        self.after_block(residual)
        return None


class Decoder:
    def __init__(
        self, family: Family, config: ModelConfig, build: LayerBuilder, max_model_len: int
    ) -> None:
        hidden, vocabulary = config.hidden_size, config.vocab_size
        self.config, self.kernels, self.hooks = config, build.kernels, build.hooks
        self._can_record = family.only_calls_kernels or not family.has_own_layers
        self.rope = config.rope.table(config.rotary_dim, max_model_len).to(self.kernels.device)
        # Of a tied pair, some quantisers keep only the head.
        has_own = (
            build.has("model.embed_tokens.weight", usually=True) or not config.tie_word_embeddings
        )
        self.embedding = build.embedding(
            "model.embed_tokens" if has_own else "lm_head", vocabulary, hidden
        )
        self.after_embedding = build.hooks.point("model.embed_tokens")
        self.blocks = [Block(family, config, build, i) for i in range(config.num_hidden_layers)]
        self.norm = build.add_norm(
            "model.norm",
            hidden,
            config.rms_norm_eps,
            update_scale=config.residual_scale,
            gain=config.logit_scale,
        )
        has_head = not config.tie_word_embeddings
        if config.trusts_tensors and has_own:
            has_head = build.has("lm_head.weight", usually=has_head)
        self.head = build.matrix("lm_head", vocabulary, hidden) if has_head else self.embedding
        self.after_head = build.hooks.point("lm_head")

    @property
    def can_record(self) -> bool:
        return self._can_record and not self.hooks

    @property
    def cached_values(self) -> int:
        """For each token, over all layers."""
        return sum(block.attention.cached_values for block in self.blocks)

    def new_cache(self, pages: int, page_size: int) -> list[KVPages]:
        return [block.attention.new_pages(pages, page_size) for block in self.blocks]

    def __call__(self, batch: Batch, cache: list[KVPages]) -> Tensor:
        """Final hidden states, [tokens, hidden]. Pass the wanted rows on to `logits`."""
        residual = self.kernels.embed(batch.token_ids, self.embedding, self.config.embedding_scale)
        self.after_embedding(residual)
        update = None
        for block, pages in zip(self.blocks, cache, strict=True):
            update = block(residual, update, self.rope, pages, batch)
        return self.norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.after_head(self.kernels.logits(hidden, self.head))
