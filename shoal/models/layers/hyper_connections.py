"""Qwen4's residual of several streams."""

from typing import Any

import torch
from torch import Tensor

from shoal.kernels import Activation, Kernels
from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.decoder_layer import ChannelMixer, DecoderLayer, Entry, Exit, LayerSpec
from shoal.models.layers.ngram_embedding import NgramEmbedding


def repeat_into_streams(kernels: Kernels, count: int) -> Entry:
    def repeat(embeddings: Tensor, context: ForwardContext) -> tuple[Tensor, ForwardContext]:
        streams = kernels.empty(torch.float32, len(embeddings), count, embeddings.shape[1])
        return kernels.activate(embeddings[:, None], out=streams).flatten(1), context

    return repeat


class StreamMixer:
    """Makes one branch's input of the streams, and weighs its output for each of them."""

    def __init__(
        self, config: ModelConfig, build: LayerBuilder, name: str, *, has_branch: bool = True
    ) -> None:
        assert config.streams
        self.kernels, self._epsilon, self._count = (
            build.kernels,
            config.rms_norm_eps,
            config.streams.count,
        )
        width, rank = self._count * config.hidden_size, config.streams.rank
        norm = build.vector([f"{name}.hc_norm.weight"], width, config.norm_offset)
        self._norm = norm.view(self._count, -1)
        self._down = build.linear(width, {f"{name}.input_mix_weight_down": rank}, precise=True)
        self._up = build.linear(rank, {f"{name}.input_mix_weight_up": width}, precise=True)
        if has_branch:
            weights = {f"{name}.block_inject_weight": self._count}
            self._inject = build.linear(width, weights, precise=True)

    def __call__(self, streams: Tensor, update: Tensor | None) -> Tensor:
        return self._mix(self._normalise(streams, update))

    def around(self, branch: ChannelMixer, streams: Tensor, update: Tensor | None) -> Tensor:
        """Run a branch, and return the next update. Both updates are as wide as all the streams."""
        normed = self._normalise(streams, update)
        out, weights = branch(self._mix(normed))[:, None], self._inject(normed)[..., None]
        activate, share = self.kernels.activate, 1 / self._count
        return activate(weights, Activation.SIGMOID, times=out, inner=share, outer=2).flatten(1)

    def _normalise(self, streams: Tensor, update: Tensor | None) -> Tensor:
        rows = streams.view(-1, self._norm.shape[1])
        update = None if update is None else update.view_as(rows)
        return self.kernels.add_rms_norm(rows, update, self._norm, self._epsilon).view_as(streams)

    def _mix(self, normed: Tensor) -> Tensor:
        activate, share = self.kernels.activate, 1 / self._count
        gates, mean = self._up(activate(self._down(normed), Activation.SILU, inner=share)), None
        for gate, stream in zip(
            gates.chunk(self._count, 1), normed.chunk(self._count, 1), strict=True
        ):
            mean = activate(gate, Activation.SIGMOID, times=stream, plus=mean, outer=share)
        assert mean is not None
        return mean


class HyperConnectedLayer(DecoderLayer):
    """A layer whose residual is several streams side by side. `StreamMixer`s replace its norms."""

    def __init__(
        self, spec: LayerSpec, config: ModelConfig, build: LayerBuilder, index: int
    ) -> None:
        super().__init__(spec, config, build, index)
        has_ngrams = (
            config.streams and config.streams.ngrams and index in config.streams.ngrams.layers
        )
        self._ngrams = NgramEmbedding(config, build, index) if has_ngrams else None

    def cached_layers(self) -> dict[int, Any]:
        return super().cached_layers() | (
            {self._ngrams.index: self._ngrams} if self._ngrams else {}
        )

    @staticmethod
    def entry(config: ModelConfig, build: LayerBuilder) -> Entry:
        assert config.streams
        return repeat_into_streams(build.kernels, config.streams.count)

    @staticmethod
    def exit(config: ModelConfig, build: LayerBuilder) -> Exit:
        return StreamMixer(config, build, "model.hyper_connection_mixer", has_branch=False)

    def _branches(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> Tensor:
        tokens, channels = self.token_mixer, self.channel_mixer
        assert tokens
        assert channels
        if self._ngrams:
            if update is not None:
                self.kernels.activate(update, plus=residual, out=residual)
            update = self._ngrams(residual, context)
        update = self.token_norm.around(
            lambda x: self.after_token_mixer(tokens(x, context)), residual, update
        )
        last: Tensor = self.channel_norm.around(
            lambda x: self.after_channel_mixer(channels(x)), residual, update
        )
        return last

    def _input(self, config: ModelConfig, build: LayerBuilder, norm: str) -> StreamMixer:
        return StreamMixer(config, build, f"{self.name}.{norm}")
