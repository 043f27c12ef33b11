"""What defines a model family: its config keys, its layers, and its tensors' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from shoal.kvstore.cache_spec import CacheSpec
from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.keys import Keys
from shoal.models.layers.attention import Attention
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.decoder_layer import ChannelMixer, LayerSpec, TokenMixer
from shoal.models.layers.feed_forward import MLP, MixtureOfExperts
from shoal.models.layers.latent_attention import LatentAttention


def usual_layers(keys: Keys, config: ModelConfig) -> list[LayerSpec]:
    """Llama's, with any windows, latent attention and experts that the config has."""
    layers = range(config.num_hidden_layers)
    return [LayerSpec(_usual_attention(config, i), _usual_feed_forward(config, i)) for i in layers]


@dataclass(frozen=True)
class Family:
    """The models of one `model_type`, by how they differ from Llama."""

    # Reads the family's own keys, and returns the shared config with its changes.
    describe: Callable[[Keys, ModelConfig], ModelConfig]
    # Each takes the place of that mixer in every layer.
    attention: Callable[[ModelConfig, LayerBuilder, int], Any] | None = None
    feed_forward: Callable[[ModelConfig, LayerBuilder, int], ChannelMixer] | None = None
    activations: tuple[str, ...] = ("silu", "swish")  # the values of hidden_act that it computes
    # A promise that layers of its own only call kernels and take views, so a step can be recorded.
    only_calls_kernels: bool = False
    layers: Callable[[Keys, ModelConfig], list[LayerSpec]] = usual_layers
    # Parts of names in a checkpoint, by Llama's. Projections given one name are stored end to end.
    tensors: Mapping[str, str] = field(default_factory=dict, hash=False)
    # What absent keys mean in transformers, where that isn't as in Llama's config.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    root: str = "model"  # that the decoder's tensors are published under
    has_partial_rope: bool = False  # whether transformers heeds its partial_rotary_factor
    # In place of `tensors`, for checkpoints that aren't spelt as the published ones are.
    other_tensors: tuple[Mapping[str, str], ...] = field(default=(), hash=False)

    def layer_specs(self, keys: Keys, config: ModelConfig) -> list[LayerSpec]:
        own: dict[str, Any] = {"channel_mixer": self.feed_forward} if self.feed_forward else {}
        if self.attention:
            own["token_mixer"] = self._own_attention
        return [replace(layer, **own) for layer in self.layers(keys, config)]

    def _own_attention(self, config: ModelConfig, build: LayerBuilder, index: int) -> TokenMixer:
        layer = self.attention and self.attention(config, build, index)
        if isinstance(layer, Attention | LatentAttention):
            return layer
        return _OwnAttention(layer, build.rope_table(config.rope, config.rotary_dim), index)


def usual_attention(config: ModelConfig, build: LayerBuilder, index: int) -> TokenMixer:
    """For a plug-in's `attention` to return, in the layers that it leaves alone."""
    return _usual_attention(config, index)(config, build, index)


def usual_feed_forward(config: ModelConfig, build: LayerBuilder, index: int) -> ChannelMixer:
    return _usual_feed_forward(config, index)(config, build, index)


def _usual_attention(config: ModelConfig, index: int) -> Callable[..., TokenMixer]:
    return (
        LatentAttention if config.latent else partial(Attention, window=config.windows.get(index))
    )


def _usual_feed_forward(config: ModelConfig, index: int) -> Callable[..., ChannelMixer]:
    return MixtureOfExperts if config.experts and index in config.experts.layers else MLP


class _OwnAttention:
    """Makes a token mixer of a `Family.attention` layer, which takes `(x, rope, pages, batch)`."""

    def __init__(self, layer: Any, rope: Tensor, index: int) -> None:
        self._layer, self._rope, self._index = layer, rope, index
        self.cache, self.new_pages = CacheSpec((layer.cached_values,)), layer.new_pages

    def __call__(self, x: Tensor, context: ForwardContext) -> Any:
        return self._layer(x, self._rope, *context.caches[self._index])
