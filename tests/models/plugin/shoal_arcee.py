"""A family from another package. Arcee is Llama with no gate in its MLP, and a squared ReLU."""

from shoal.models.decoder import Family
from shoal.models.families import llama


class SquaredReluMLP:
    def __init__(self, config, build, index):
        name, hidden, width = (
            f"model.layers.{index}.mlp",
            config.hidden_size,
            config.intermediate_size,
        )
        self.up = build.linear(hidden, {f"{name}.up_proj": width}, bias=config.mlp_bias)
        self.down = build.linear(width, {f"{name}.down_proj": hidden}, bias=config.mlp_bias)

    def __call__(self, x):
        return self.down(self.up(x).relu().square())


FAMILY = Family(llama, feed_forward=SquaredReluMLP, activations=("relu2",))
