"""SigLIP's layers, which SmolVLM's and Qwen's encoders have."""

from torch import Tensor

from shoal.models.vision.builder import VisionBuilder
from shoal.models.vision.config import VisionConfig
from shoal.models.vision.encoder import one_sequence, rotate


class VitLayer:
    """Attention and an MLP, each with biases and a LayerNorm before it."""

    def __init__(self, config: VisionConfig, build: VisionBuilder, name: str) -> None:
        self.kernels, self.head_dim, self.activation = (
            build.kernels,
            config.head_dim,
            config.activation,
        )
        width, heads = config.width, build.heads(config.heads) * config.head_dim
        self.attention_norm, self.mlp_norm = (
            build.layer_norm(f"{name}.layer_norm{number}", width, config.epsilon)
            for number in (1, 2)
        )
        projections = {f"{name}.self_attn.{part}_proj": heads for part in "qkv"}
        self.qkv = build.linear(width, projections, bias=True)
        self.output = build.linear(heads, {f"{name}.self_attn.out_proj": width}, bias=True)
        inner = build.share(config.mlp_width)
        self.up = build.linear(width, {f"{name}.mlp.fc1": inner}, bias=True)
        self.down = build.linear(inner, {f"{name}.mlp.fc2": width}, bias=True)

    def __call__(self, residual: Tensor, update: Tensor, angles: Tensor | None = None) -> Tensor:
        """Adds `update` to `residual` in place, and returns the next update."""
        x = self.mlp_norm(residual, self._attend(self.attention_norm(residual, update), angles))
        x = self.up(x)
        return self.down(self.kernels.activate(x, self.activation, out=x))

    def _attend(self, x: Tensor, angles: Tensor | None) -> Tensor:
        qkv = self.qkv(x).view(len(x), 3, -1, self.head_dim)
        if angles is not None:
            rotate(self.kernels, qkv[:, :2].flatten(1, 2), angles)
        scale = self.head_dim**-0.5
        return self.output(self.kernels.encoder_attention(qkv, one_sequence(x), scale))
