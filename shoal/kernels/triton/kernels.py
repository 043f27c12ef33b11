"""The Triton kernels as a kernel set."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.base import (
    AttentionPattern,
    Batch,
    HeadNorm,
    Kernels,
    KVPages,
    SamplingRow,
    Weight,
)
from shoal.kernels.graphs import GraphRecorder
from shoal.kernels.platforms import Platform
from shoal.kernels.transfers import upload
from shoal.kernels.triton import attention, cache, matmul, rowwise, sample
from shoal.kernels.triton import logits as over_logits
from shoal.kernels.triton.chip import Chip


class TritonKernels(Kernels):
    """Each only queues its work, and never waits for the device."""

    def __init__(
        self, platform: Platform, chip: Chip, dtype: torch.dtype, *, exact: bool, graphs: bool
    ) -> None:
        super().__init__(platform, dtype)
        traits = [f"{chip.backend} {chip.arch}".strip(), str(dtype).removeprefix("torch.")]
        self.name = f"triton ({', '.join(traits + ['exact'] * exact)})"
        self.captures_graphs = graphs and GraphRecorder.is_supported(platform)
        self._chip = chip
        self.is_exact = exact
        self._graphs = GraphRecorder(platform)

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        return rowwise.embed(token_ids, weight.data)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if self.is_exact:
            return matmul.matmul(x, weight.data, bias, self.dtype, self._chip)
        return F.linear(x, weight.data, bias)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        if self.dtype == torch.float32:
            return self.linear(x, weight)
        # Rounded to 16 bits, the likeliest logits would often tie. Only cuBLAS can be told not to.
        if self.platform.name == "nvidia" and not self.is_exact:
            return torch.mm(x, weight.data.T, out_dtype=torch.float32)
        return matmul.matmul(x, weight.data, None, torch.float32, self._chip)

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        return rowwise.add_rms_norm(residual, update, weight, epsilon, self.dtype)

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor, pages: KVPages, batch: Batch, norm: HeadNorm | None = None
    ) -> Tensor:
        return cache.rope_and_store(qkv, rope, pages, batch, norm)

    def attention(
        self, queries: Tensor, pages: KVPages, pattern: AttentionPattern, batch: Batch
    ) -> Tensor:
        out = torch.empty_like(queries, dtype=self.dtype)
        attention.attention(queries, pages, pattern, batch, out, self._chip, exact=self.is_exact)
        return out.flatten(1)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return rowwise.swiglu(gate_up)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return over_logits.log_softmax(logits)

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return over_logits.top_k(logits, count)

    def penalise(self, logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
        over_logits.penalise(logits, tallies, places, penalties)

    def sample(self, logits: Tensor, settings: Sequence[SamplingRow]) -> Tensor:
        return sample.sample(logits, upload(self.platform, settings, np.float64))

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._graphs.record(step) if self.captures_graphs else step
