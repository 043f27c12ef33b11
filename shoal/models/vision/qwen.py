"""Qwen3.5's encoder: any size of image, with interpolated positions and RoPE along both axes."""

import math
from dataclasses import dataclass
from itertools import product

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from shoal.kernels import Activation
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
from shoal.models.vision.encoder import Patches, VisionEncoder
from shoal.models.vision.vit import VitLayer

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_TENSORS = {
    **{f"self_attn.{part}_proj": "attn.qkv" for part in "qkv"},
    **{f"layer_norm{number}": f"norm{number}" for number in (1, 2)},
    **{f"fc{number}": f"linear_fc{number}" for number in (1, 2)},
    "self_attn.out_proj": "attn.proj",
}


@dataclass(frozen=True, kw_only=True)
class QwenConfig(VisionConfig):
    """Qwen3.5's, dense or with experts."""

    frames: int  # in a patch. An image fills them all
    positions: int  # learned ones, which lie in a square
    theta: float


def read_qwen(outer: Keys, processor: Keys, text: ModelConfig) -> QwenConfig:
    keys = outer.within("vision_config")
    keys.choose("in_channels", (3,), 3)
    keys.choose("deepstack_visual_indexes", ([],), [])
    keys.choose("out_hidden_size", (text.hidden_size,), 3584)
    width = keys.read("hidden_size", PositiveInt, 1152)
    heads = keys.read("num_heads", PositiveInt, 16)
    if width % (4 * heads):
        raise keys.error("hidden_size", "must be a multiple of 4 times num_heads")
    patch = keys.read("patch_size", PositiveInt, 16)
    merge = keys.read("spatial_merge_size", PositiveInt, 2)
    size = processor.within("size")
    least, most = (
        processor.read(name, PositiveInt, size.read(edge, PositiveInt, usual))
        for name, edge, usual in (
            ("min_pixels", "shortest_edge", 1),
            ("max_pixels", "longest_edge", 28 * 28 * 1280),
        )
    )
    return QwenConfig(
        width=width,
        mlp_width=keys.read("intermediate_size", PositiveInt, 4304),
        layers=keys.read("depth", PositiveInt, 27),
        heads=heads,
        head_dim=width // heads,
        epsilon=1e-6,
        activation=read_activation(keys, "hidden_act"),
        patch_size=patch,
        merge_size=merge,
        most_tokens=max(max(least, most) // (patch * merge) ** 2, 1),
        normalisation=Normalisation.read(processor, _CLIP_MEAN, _CLIP_STD),
        output_width=text.hidden_size,
        decoder_weights=decoder_weights(text),
        has_mrope=True,
        frames=keys.read("temporal_patch_size", PositiveInt, 2),
        positions=keys.read("num_position_embeddings", PositiveInt, 2304),
        theta=keys.within("rope_parameters").read("rope_theta", PositiveFloat, 1e4),
    )


class QwenEncoder(VisionEncoder):
    """Encodes a whole picture. An MLP merges each token's patches."""

    config: QwenConfig

    def __init__(self, config: QwenConfig, decoder: LayerBuilder) -> None:
        super().__init__(config, build := VisionBuilder(decoder, _TENSORS))
        root, width, size = "model.visual", config.width, config.patch_size
        kernel = (3, config.frames, size, size)
        self._embed = build.convolution(f"{root}.patch_embed.proj", width, kernel)
        self._positions = build.matrices.embedding(
            f"{root}.pos_embed", Shard.of(config.positions), width
        )
        self._layers = [VitLayer(config, build, f"{root}.blocks.{i}") for i in range(config.layers)]
        self._norm = build.layer_norm(f"{root}.merger.norm", width, config.epsilon)
        inner = build.share(width * config.merge_size**2)
        self._up = build.linear(inner.whole, {f"{root}.merger.fc1": inner}, bias=True)
        self._down = build.linear(inner, {f"{root}.merger.fc2": config.output_width}, bias=True)

    def _encode(self, patches: Patches) -> Tensor:
        kernels, config = self.kernels, self.config
        frame = patches.pixels.to(kernels.dtype).permute(0, 3, 1, 2)[:, :, None]
        update = self._embed(frame.expand(-1, -1, config.frames, -1, -1).contiguous().flatten(1))
        residual = self._interpolate_positions(patches)
        angles = torch.cat(self._angles(config.theta, patches.rows, patches.columns), dim=2)
        for layer in self._layers:
            update = layer(residual, update, angles)
        x = self._up(self._norm(residual, update).view(-1, self._up.weight.inputs))
        return self._down(kernels.activate(x, Activation.ERF_GELU, out=x))

    def _interpolate_positions(self, patches: Patches) -> Tensor:
        """Bilinearly, with the image's corners on the table's."""
        kernels, side = self.kernels, math.isqrt(self.config.positions)

        def neighbours(places: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
            exact = places.float() * (side - 1) / max(count - 1, 1)
            low, share = exact.long(), exact.frac()
            return [(low, 1 - share), ((low + 1).clamp(max=side - 1), share)]

        total = torch.zeros(len(patches.rows), self.config.width, device=kernels.device)
        axes = map(neighbours, (patches.rows, patches.columns), patches.grid)
        for (row, row_share), (column, column_share) in product(*axes):
            corner = kernels.embed(self._indices(row * side + column), self._positions)
            shares = (row_share * column_share).to(kernels.device)[:, None]
            kernels.activate(shares, times=corner, plus=total, out=total)
        return total
