"""Gemma 4's encoder: layers like its decoder's, and the mean of each token's patches."""

from dataclasses import dataclass
from functools import partial

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from shoal.models.config import ModelConfig
from shoal.models.keys import Keys
from shoal.models.layers.builder import LayerBuilder
from shoal.models.sharding import Shard
from shoal.models.vision.builder import VisionBuilder
from shoal.models.vision.config import (
    Normalisation,
    VisionConfig,
    decoder_weights,
    read_activation,
)
from shoal.models.vision.encoder import Patches, VisionEncoder, one_sequence, rotate
from shoal.models.wrappers import BOUNDS


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(VisionConfig):
    """Gemma 4's."""

    positions: int  # learned ones, along each axis
    theta: float
    is_clipped: bool  # whether each matmul's inputs and outputs have bounds
    standardises: bool  # its output, by a stored bias and scale


def read_gemma(outer: Keys, processor: Keys, text: ModelConfig) -> GemmaConfig:
    keys, text_keys = outer.within("vision_config"), outer.within("text_config")
    heads = keys.read("num_attention_heads", PositiveInt, 12)
    keys.choose("num_key_value_heads", (heads,), 12)
    if (head_dim := keys.read("head_dim", PositiveInt, 64)) % 4:
        raise keys.error("head_dim", "must be a multiple of 4")
    return GemmaConfig(
        width=keys.read("hidden_size", PositiveInt, 768),
        mlp_width=keys.read("intermediate_size", PositiveInt, 3072),
        layers=keys.read("num_hidden_layers", PositiveInt, 16),
        heads=heads,
        head_dim=head_dim,
        epsilon=keys.read("rms_norm_eps", PositiveFloat, 1e-6),
        activation=read_activation(keys, "hidden_activation"),
        patch_size=keys.read("patch_size", PositiveInt, 16),
        merge_size=keys.read("pooling_kernel_size", PositiveInt, 3),
        most_tokens=processor.read("max_soft_tokens", PositiveInt, 280),
        normalisation=Normalisation.read(processor, (0, 0, 0), (1, 1, 1), usually=False),
        output_width=text.hidden_size,
        decoder_weights=decoder_weights(text),
        is_gated=True,
        is_bidirectional=text_keys.raw.get("use_bidirectional_attention") == "vision",
        token_id=text_keys.read("pad_token_id", NonNegativeInt, 0),
        positions=keys.read("position_embedding_size", PositiveInt, 10_240),
        theta=keys.within("rope_parameters").read("rope_theta", PositiveFloat, 100),
        is_clipped=keys.read("use_clipped_linears", bool, False),
        standardises=keys.read("standardize", bool, False),
    )


class ClippedLinear:
    """A matmul whose inputs and outputs may be held within stored bounds."""

    def __init__(
        self,
        config: GemmaConfig,
        build: VisionBuilder,
        name: str,
        inputs: int | Shard,
        outputs: int | Shard,
    ) -> None:
        self._linear = build.linear(inputs, {f"{name}.linear": outputs})
        self._bounds = [build.scalar(f"{name}.{end}") for end in BOUNDS if config.is_clipped]

    def __call__(self, x: Tensor) -> Tensor:
        if not self._bounds:
            return self._linear(x)
        return self._linear(x.clamp(*self._bounds[:2])).clamp_(*self._bounds[2:])


class GemmaLayer:
    """Attention and a gated MLP, each between two RMSNorms."""

    def __init__(self, config: GemmaConfig, build: VisionBuilder, name: str) -> None:
        self.kernels, self.config, width = build.kernels, config, config.width
        heads, inner = build.heads(config.heads) * config.head_dim, build.share(config.mlp_width)
        linear = partial(ClippedLinear, config, build)
        self.qkv = [linear(f"{name}.self_attn.{part}_proj", width, heads) for part in "qkv"]
        self.output = linear(f"{name}.self_attn.o_proj", heads, width)
        self.gate, self.up = (linear(f"{name}.mlp.{p}_proj", width, inner) for p in ("gate", "up"))
        self.down = linear(f"{name}.mlp.down_proj", inner, width)
        self.head_gains = [
            *(build.vector([f"{name}.self_attn.{p}_norm.weight"], config.head_dim) for p in "qk"),
            torch.ones(config.head_dim, device=build.kernels.device),
        ]
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            build.add_norm(f"{name}.{place}_layernorm", width, config.epsilon)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def __call__(self, residual: Tensor, update: Tensor, angles: list[Tensor]) -> Tensor:
        """Adds `update` to `residual` in place, and returns the next update."""
        update = self.after_attention(self._attend(self.before_attention(residual, update), angles))
        x = self.before_mlp(residual, update)
        gated = self.kernels.activate(self.gate(x), self.config.activation, times=self.up(x))
        return self.after_mlp(self.down(gated))

    def _attend(self, x: Tensor, angles: list[Tensor]) -> Tensor:
        kernels, size, epsilon = self.kernels, self.config.head_dim, self.config.epsilon
        normed = (
            kernels.add_rms_norm(project(x).view(-1, size), None, gains, epsilon)
            for project, gains in zip(self.qkv, self.head_gains, strict=True)
        )
        qkv = torch.stack([heads.view(len(x), -1, size) for heads in normed], dim=1)
        for half, own in zip(qkv[:, :2].flatten(1, 2).chunk(2, dim=2), angles, strict=True):
            rotate(kernels, half, own)
        return self.output(kernels.encoder_attention(qkv, one_sequence(x), 1))


class GemmaEncoder(VisionEncoder):
    """Encodes a whole picture."""

    config: GemmaConfig

    def __init__(self, config: GemmaConfig, decoder: LayerBuilder) -> None:
        super().__init__(config, build := VisionBuilder(decoder, {}))
        root, width = "model.vision_tower", config.width
        name = f"{root}.patch_embedder"
        self._embed = build.linear(3 * config.patch_size**2, {f"{name}.input_proj": width})
        shape = (2, config.positions, width)  # by column, and then by row
        self._positions = build.flattened(f"{name}.position_embedding_table", shape, width)
        self._layers = [
            GemmaLayer(config, build, f"{root}.encoder.layers.{i}") for i in range(config.layers)
        ]
        if config.standardises:
            names = [f"{root}.std_bias", f"{root}.std_scale"]
            self._standard = build.vector(names, width).view(2, width)
        self._no_gains = torch.ones(width, device=build.kernels.device)
        projection = {"model.embed_vision.embedding_projection": config.output_width}
        self._project = build.linear(width, projection)

    def _encode(self, patches: Patches) -> Tensor:
        kernels, config = self.kernels, self.config
        residual = kernels.embed(self._indices(patches.columns), self._positions)
        residual += kernels.embed(self._indices(config.positions + patches.rows), self._positions)
        update = self._embed((2 * patches.pixels.flatten(1) - 1).to(kernels.dtype))
        angles = self._angles(config.theta, patches.columns, patches.rows)
        for layer in self._layers:
            update = layer(residual, update, angles)
        kernels.activate(update, plus=residual, out=residual)

        # Added one by one, since the order of torch's sum may depend on its threads.
        first, *others = residual.view(-1, config.merge_size**2, config.width).unbind(1)
        pooled = sum(others, first) * (config.width**0.5 / config.merge_size**2)
        if config.standardises:
            pooled = (pooled - self._standard[0]) * self._standard[1]
        return self._project(kernels.add_rms_norm(pooled, None, self._no_gains, config.epsilon))
