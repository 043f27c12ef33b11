"""The operations that a kernel set provides, and the data they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

KV_DTYPE = torch.float16


@dataclass(frozen=True)
class Batch:
    """One step's tokens, sequence after sequence. All tensors are int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]; a token attends to positions 0 to its own
    slots: Tensor  # [tokens]: page * page_size + place, where its key and value go
    query_starts: Tensor  # [sequences + 1]: each sequence's first token, then the total
    page_table: Tensor  # [sequences, pages]; a row's unused tail is never read


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs]. The layout of `data` is its kernel set's own business."""

    data: Tensor
    outputs: int
    inputs: int


@dataclass(frozen=True)
class KVPages:
    """One layer's cache. Both are [pages, kv_heads, page_size, head_dim], with any strides."""

    keys: Tensor
    values: Tensor


class SamplingRow(NamedTuple):
    """The columns of `Kernels.sample`'s settings."""

    temperature: float  # 0 for greedy
    top_k: int  # 0 for all
    top_p: float
    min_p: float
    uniform: float  # the draw, in [0, 1)


class Kernels(ABC):
    """Activations are contiguous fp32 tensors with one row for each token."""

    name: str
    device: torch.device

    @abstractmethod
    def resident_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which weights of `dtype` occupy memory."""

    @abstractmethod
    def new_weight(self, outputs: int, inputs: int, dtype: torch.dtype) -> Weight: ...

    @abstractmethod
    def write_weight(self, weight: Weight, first_row: int, rows: Tensor) -> None:
        """weight[first_row : first_row + len(rows)] = rows."""

    @abstractmethod
    def new_pages(self, pages: int, kv_heads: int, page_size: int, head_dim: int) -> KVPages: ...

    @abstractmethod
    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        """weight[token_ids]."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias."""

    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the sum normalised."""

    @abstractmethod
    def rope_and_store(self, qkv: Tensor, rope: Tensor, pages: KVPages, batch: Batch) -> Tensor:
        """Rotate queries and keys, cache keys and values, and return the queries.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], and the result is
        [tokens, heads, head_dim]. `rope` is [positions, head_dim]: cosines, then sines.
        """

    @abstractmethod
    def attention(
        self, queries: Tensor, pages: KVPages, kv_head_of: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        """Causal attention, as [tokens, heads * head_dim]. Head h reads KV head kv_head_of[h]."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, from the two halves of each row."""

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One token for each row, or -1 if the row has a NaN or no finite maximum.

        `settings` is float64, with a `SamplingRow` for each row. Temperature, top-k, top-p and
        min-p apply in that order, and a token tied with a survivor survives. The draw picks a
        point in the survivors' probabilities, laid end to end in order of id.
        """

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a cheaper way to run `step` again and again, on inputs changed in place.

        `step` may only call kernels and take views. A replay's result is good until the next
        replay of any recording.
        """
        return step
