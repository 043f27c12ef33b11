"""What passes from one pipeline stage to the next, and what a stage needs to stand alone."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels import Kernels, KVPages
from shoal.kvstore.cache_spec import CacheLayout
from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.hooks import Point

_UNIT = 16  # of a head's width, which suits every kernel set's pages


class StageEnd(Point):
    """The point after a stage's last layer. It is always true, so that layer leaves no update."""

    def __bool__(self) -> bool:
        return True


class HandOver:
    """A row in fp32 for each token: the residual stream, and then any per-layer embeddings."""

    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        self._kernels, self._layers = kernels, config.num_hidden_layers
        streams = config.streams.count if config.streams else 1
        streams = config.manifold.streams if config.manifold else streams
        self._stream = streams * config.hidden_size
        inputs = self._layers * config.layer_inputs[1] if config.layer_inputs else 0
        self.width = self._stream + inputs

    def pack(self, residual: Tensor, context: ForwardContext) -> Tensor:
        if context.layer_inputs is None:
            return residual
        rows = self._kernels.empty(torch.float32, len(residual), self.width)
        self._kernels.activate(residual, out=rows[:, : self._stream])
        self._kernels.activate(context.layer_inputs.flatten(1), out=rows[:, self._stream :])
        return rows

    def unpack(self, rows: Tensor, context: ForwardContext) -> tuple[Tensor, ForwardContext]:
        """Into copies, since layers change the stream in place."""
        residual = self._kernels.empty(torch.float32, len(rows), self._stream)
        self._kernels.activate(rows[:, : self._stream], out=residual)
        if self.width == self._stream:
            return residual, context
        inputs = self._kernels.activate(rows[:, self._stream :])
        return residual, replace(context, layer_inputs=inputs.unflatten(1, (self._layers, -1)))


class SparePages:
    """Declares pages for a stage that has no attention layer. Recurrent states are kept in them."""

    def __init__(self, kernels: Kernels, whole: CacheLayout, state_values: int) -> None:
        """They are so wide that the stage's states fill about as many as the `whole` model's."""
        token_values = whole.token_values / len(whole.groups)
        share = state_values / max(sum(whole.state_values), 1)
        self._kernels = kernels
        self._width = max(math.ceil(token_values * share / 2 / _UNIT), 1) * _UNIT
        self.cache = replace(whole.groups[0], shape=(2, 1, self._width))

    def new_pages(self, pages: int, page_size: int) -> KVPages:
        """In integers, since no token overwrites what a state left, and that may look like NaN."""
        plain = self._kernels.new_pages(pages, 1, page_size, self._width)
        assert plain.memory is not None
        word = {1: torch.int8, 2: torch.int16}[plain.keys.itemsize]
        keys, values, memory = (x.view(word) for x in (plain.keys, plain.values, plain.memory))
        return replace(plain, keys=keys, values=values, memory=memory)
