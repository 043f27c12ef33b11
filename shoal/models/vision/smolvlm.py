"""SmolVLM's encoder: SigLIP on a square tile, and a projection of each token's patches together."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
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
from shoal.models.vision.encoder import Patches, VisionEncoder
from shoal.models.vision.vit import VitLayer


@dataclass(frozen=True, kw_only=True)
class SmolVlmConfig(VisionConfig):
    """SmolVLM's, and Idefics3's."""

    table_side: int  # of the square of learned positions
    tile_size: int  # in pixels

    @property
    def largest_size(self) -> tuple[int, int]:
        return self.tile_size, self.tile_size


def read_smolvlm(outer: Keys, processor: Keys, text: ModelConfig) -> SmolVlmConfig:
    keys = outer.within("vision_config")
    keys.choose("num_channels", (3,), 3)
    width = keys.read("hidden_size", PositiveInt, 1152)
    heads = keys.read("num_attention_heads", PositiveInt, 16)
    patch = keys.read("patch_size", PositiveInt, 32)
    merge = outer.read("scale_factor", PositiveInt, 2)
    tile = processor.within("max_image_size").read("longest_edge", PositiveInt, 364)
    if tile < patch or tile // patch % merge:
        raise outer.error(
            "scale_factor", f"must divide the {tile // patch} patches of a tile's side"
        )
    return SmolVlmConfig(
        width=width,
        mlp_width=keys.read("intermediate_size", PositiveInt, 3072),
        layers=keys.read("num_hidden_layers", PositiveInt, 12),
        heads=heads,
        head_dim=width // heads,
        epsilon=keys.read("layer_norm_eps", PositiveFloat, 1e-6),
        activation=read_activation(keys, "hidden_act"),
        patch_size=patch,
        merge_size=merge,
        most_tokens=(tile // patch // merge) ** 2,
        normalisation=Normalisation.read(processor, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
        output_width=text.hidden_size,
        decoder_weights=decoder_weights(text),
        table_side=keys.read("image_size", PositiveInt, 224) // patch,
        tile_size=tile,
    )


class SmolVlmEncoder(VisionEncoder):
    """Encodes one tile."""

    def __init__(self, config: SmolVlmConfig, decoder: LayerBuilder) -> None:
        super().__init__(config, build := VisionBuilder(decoder, {}))
        root, width, size = "model.vision_model", config.width, config.patch_size
        self._side = config.table_side
        self._embed = build.convolution(
            f"{root}.embeddings.patch_embedding", width, (3, size, size)
        )
        self._positions = build.matrices.embedding(
            f"{root}.embeddings.position_embedding", Shard.of(self._side**2), width
        )
        self._layers = [
            VitLayer(config, build, f"{root}.encoder.layers.{i}") for i in range(config.layers)
        ]
        self._norm = build.layer_norm(f"{root}.post_layernorm", width, config.epsilon)
        projection = {"model.connector.modality_projection.proj": config.output_width}
        self._project = build.linear(width * config.merge_size**2, projection)

    def _encode(self, patches: Patches) -> Tensor:
        down, across = map(self._table_places, patches.grid)
        places = down[patches.rows] * self._side + across[patches.columns]
        residual = self.kernels.embed(self._indices(places), self._positions)
        update = self._embed(patches.pixels.permute(0, 3, 1, 2).flatten(1).to(self.kernels.dtype))
        for layer in self._layers:
            update = layer(residual, update)
        return self._project(self._norm(residual, update).view(-1, self._project.weight.inputs))

    def _table_places(self, count: int) -> Tensor:
        """Where each of a side's patches falls in the table, with transformers' fp32 rounding."""
        shares = torch.arange(count).float() * (1 / torch.tensor(count))
        return torch.bucketize(shares, torch.arange(1 / self._side, 1, 1 / self._side), right=True)
