"""BERT's layers: attention in both directions, and a LayerNorm after each branch."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.decoder_layer import DecoderLayer, Entry, Exit
from shoal.models.sharding import Shard


class EncoderAttention:
    """Attention to all of a sequence, which must therefore lie within one step."""

    cache = None

    def __init__(self, config: ModelConfig, build: LayerBuilder, index: int) -> None:
        name, hidden = f"model.layers.{index}.self_attn", config.hidden_size
        self.kernels, self.head_dim = build.kernels, config.head_dim
        width = build.heads(config.num_attention_heads) * config.head_dim
        self.qkv = build.linear(hidden, {f"{name}.{part}_proj": width for part in "qkv"}, bias=True)
        self.output = build.linear(width, {f"{name}.o_proj": hidden}, bias=True)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.batch
        qkv, starts = self.qkv(x).view(len(x), 3, -1, self.head_dim), context.batch.query_starts
        return self.output(self.kernels.encoder_attention(qkv, starts, self.head_dim**-0.5))


class PostNormLayer(DecoderLayer):
    """Normalises the residual stream itself after each branch. It returns that, not an update."""

    @staticmethod
    def entry(config: ModelConfig, build: LayerBuilder) -> Entry:
        assert config.encoder
        kernels, first, hidden = build.kernels, config.encoder.first_position, config.hidden_size
        rows = {"positions": config.max_position_embeddings, "types": config.encoder.token_types}
        positions, types = (
            build.matrices.embedding(f"model.embed_{name}", Shard.of(count), hidden)
            for name, count in rows.items()
        )
        norm = _layer_norm(config, build, "model.embed_norm")

        def enter(stream: Tensor, context: ForwardContext) -> tuple[Tensor, ForwardContext]:
            assert context.batch
            assert context.token_types is not None
            kernels.activate(kernels.embed(context.token_types, types), plus=stream, out=stream)
            norm(stream, kernels.embed(context.batch.positions, positions, first=-first))
            return stream, context

        return enter

    @staticmethod
    def exit(config: ModelConfig, build: LayerBuilder) -> Exit:
        return lambda residual, _: residual

    def __call__(
        self, residual: Tensor, update: Tensor | None, context: ForwardContext
    ) -> Tensor | None:
        assert self.token_mixer
        assert self.channel_mixer
        x = self.kernels.activate(residual) if update is None else update
        x = self.token_norm(residual, self.after_token_mixer(self.token_mixer(x, context)))
        x = self.channel_norm(residual, self.after_channel_mixer(self.channel_mixer(x)))
        self.after_block(residual)
        return None if self.after_block else x

    def _input(self, config: ModelConfig, build: LayerBuilder, norm: str) -> Callable[..., Tensor]:
        return _layer_norm(config, build, f"{self.name}.{norm}")


def _layer_norm(config: ModelConfig, build: LayerBuilder, name: str) -> Callable[..., Tensor]:
    weights = build.vector([f"{name}.weight", f"{name}.bias"], config.hidden_size).view(2, -1)
    return partial(build.kernels.add_layer_norm, weights=weights, epsilon=config.rms_norm_eps)
