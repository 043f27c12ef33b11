"""Reduces a sequence's hidden states to its embedding, or to a cross-encoder's score."""

import numpy as np
import torch
from torch import Tensor

from shoal.kernels import Activation
from shoal.kernels.transfers import upload
from shoal.models.config import ModelConfig
from shoal.models.layers.builder import LayerBuilder
from shoal.models.pooling import Pooling


class Pooler:
    """Gives a row in fp32 for each sequence. The frontend normalises it."""

    def __init__(self, pooling: Pooling, config: ModelConfig, build: LayerBuilder) -> None:
        self._kernels, self._mode, hidden = build.kernels, pooling.mode, config.hidden_size
        widths = {"model.pooler.dense": hidden, "classifier": 1} if pooling.task == "score" else {}
        self._head = [
            build.linear(hidden, {name: width}, bias=True, precise=True)
            for name, width in widths.items()
        ]

    def __call__(self, hidden: Tensor, spans: list[tuple[int, int]]) -> Tensor:
        """A span is a sequence's rows. For a mean or a maximum, they cover all of `hidden`."""
        kernels, (starts, ends) = self._kernels, np.array(spans).T
        if self._mode in ("mean", "max"):  # each column is reduced in order, whatever the batch
            lengths = upload(kernels.platform, ends - starts, np.int64)
            return torch.segment_reduce(hidden.float(), self._mode, lengths=lengths, unsafe=True)
        rows = upload(kernels.platform, starts if self._mode == "cls" else ends - 1)
        pooled = hidden.index_select(0, rows)
        if self._head:
            dense, classifier = self._head
            pooled = classifier(kernels.activate(dense(pooled.to(kernels.dtype)), Activation.TANH))
        return pooled.float()
