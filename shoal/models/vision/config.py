"""What is known of a vision encoder before it is loaded."""

import math
from dataclasses import dataclass
from typing import Self

from pydantic import PositiveFloat

from shoal.kernels import Activation
from shoal.models.config import ModelConfig
from shoal.models.keys import Keys

Channels = tuple[float, float, float]

_ACTIVATIONS = {"gelu_pytorch_tanh": Activation.GELU, "gelu": Activation.ERF_GELU}


@dataclass(frozen=True)
class Normalisation:
    """A pixel's byte becomes (byte * scale - mean) / std."""

    scale: float
    mean: Channels
    std: Channels

    @classmethod
    def read(cls, processor: Keys, mean: Channels, std: Channels, *, usually: bool = True) -> Self:
        """The other arguments are the defaults of its class in transformers."""
        scale = processor.read("rescale_factor", PositiveFloat, 1 / 255)
        scale = scale if processor.read("do_rescale", bool, True) else 1
        if not processor.read("do_normalize", bool, usually):
            return cls(scale, (0, 0, 0), (1, 1, 1))
        mean, std = (
            (value,) * 3 if isinstance(value, float) else value
            for value in (
                processor.read("image_mean", Channels | float, mean),
                processor.read("image_std", Channels | float, std),
            )
        )
        return cls(scale, mean, std)


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """A vision transformer's sizes. Each kind of encoder adds its own in a subclass."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    head_dim: int
    epsilon: float
    activation: Activation
    patch_size: int  # in pixels
    merge_size: int  # a token stands for a square of patches, with this many along a side
    most_tokens: int  # of one image. Qwen's rounding may give a few more
    normalisation: Normalisation
    output_width: int  # the decoder's hidden size
    decoder_weights: int  # that one of the decoder's tokens is multiplied by
    is_gated: bool = False  # whether its MLPs have a third matrix
    is_bidirectional: bool = False  # whether an image's tokens see one another in the decoder
    has_mrope: bool = False
    token_id: int | None = None  # that the decoder's layers see in place of an image's own

    @property
    def token_size(self) -> int:
        """The pixels along a side of the square that a token stands for."""
        return self.patch_size * self.merge_size

    @property
    def largest_size(self) -> tuple[int, int]:
        """The height and width of an image that has `most_tokens`."""
        tokens = self.most_tokens
        rows = next(n for n in range(math.isqrt(tokens), 0, -1) if not tokens % n)
        return rows * self.token_size, tokens // rows * self.token_size

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of an image's tokens."""
        return height // self.token_size, width // self.token_size

    def cost(self, height: int, width: int) -> float:
        """The arithmetic of encoding an image, in units of one decoder token's."""
        patches = math.prod(self.grid(height, width)) * self.merge_size**2
        attended = self.heads * self.head_dim
        weights = self.width * (4 * attended + (2 + self.is_gated) * self.mlp_width)
        return self.layers * patches * (weights + 2 * patches * attended) / self.decoder_weights


def decoder_weights(text: ModelConfig) -> int:
    """Roughly: a recurrent layer counts as attention, and only chosen experts count."""
    mlp_width = text.intermediate_size
    if experts := text.experts:
        mlp_width = experts.routing.chosen * experts.width + experts.shared_width
    attended = text.head_dim * (text.num_attention_heads + text.num_key_value_heads)
    return text.num_hidden_layers * text.hidden_size * (2 * attended + 3 * mlp_width)


def read_activation(keys: Keys, name: str) -> Activation:
    return _ACTIVATIONS[keys.choose(name, tuple(_ACTIVATIONS), "gelu_pytorch_tanh")]
