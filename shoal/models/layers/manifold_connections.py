"""DeepSeek-V4's residual of several streams: manifold-constrained hyper-connections (mHC)."""

from typing import Any

from torch import Tensor

from shoal.kernels import StreamRule
from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.compressed_attention import CompressedAttention
from shoal.models.layers.decoder_layer import DecoderLayer, Entry, Exit, LayerSpec
from shoal.models.layers.feed_forward import MixtureOfExperts
from shoal.models.layers.hyper_connections import repeat_into_streams


class ManifoldLayer(DecoderLayer):
    """Each branch reads a mix of the streams, and adds to them all while they mix."""

    token_mixer: CompressedAttention
    channel_mixer: MixtureOfExperts

    def __init__(
        self, spec: LayerSpec, config: ModelConfig, build: LayerBuilder, index: int
    ) -> None:
        super().__init__(spec, config, build, index)
        self._hidden = config.hidden_size
        self.rules = [_rule(config, build, f"{self.name}.{part}_hc.") for part in ("attn", "ffn")]

    def cached_layers(self) -> dict[int, Any]:
        return self.token_mixer.cached_layers()

    @staticmethod
    def entry(config: ModelConfig, build: LayerBuilder) -> Entry:
        assert config.manifold
        return repeat_into_streams(build.kernels, config.manifold.streams)

    @staticmethod
    def exit(config: ModelConfig, build: LayerBuilder) -> Exit:
        kernels, rule = build.kernels, _rule(config, build, "model.hc_head.hc_", has_branch=False)
        norm = DecoderLayer.exit(config, build)

        def collapse(residual: Tensor, _: Tensor | None) -> Tensor:
            streams = residual.unflatten(1, (-1, config.hidden_size))
            return norm(kernels.collapse_streams(streams, rule)[0], None)

        return collapse

    def _branches(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> None:
        """It leaves no update for a later layer to add."""
        kernels, streams = self.kernels, residual.unflatten(1, (-1, self._hidden))
        x, mixes = kernels.collapse_streams(streams, self.rules[0])
        mixed = self.token_mixer(self.token_norm(x), context)
        kernels.expand_streams(streams, self.after_token_mixer(mixed), mixes)
        x, mixes = kernels.collapse_streams(streams, self.rules[1])
        mixed = self.channel_mixer(self.channel_norm(x), token_ids=context.token_ids)
        kernels.expand_streams(streams, self.after_channel_mixer(mixed), mixes)


def _rule(
    config: ModelConfig, build: LayerBuilder, prefix: str, *, has_branch: bool = True
) -> StreamRule:
    assert config.manifold
    count, floats = config.manifold.streams, build.matrices.floats
    mixes, kinds = (count * (2 + count), 3) if has_branch else (count, 1)
    return StreamRule(
        weight=floats(f"{prefix}fn", mixes, count * config.hidden_size),
        scales=floats(f"{prefix}scale", kinds),
        biases=floats(f"{prefix}base", mixes),
        norm_epsilon=config.rms_norm_eps,
        epsilon=config.manifold.epsilon,
        iterations=config.manifold.iterations,
    )
