"""Each operation in plain PyTorch: the definition that the fast kernels are tested against."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.base import KV_DTYPE, Batch, Kernels, KVPages, SamplingRow, Weight


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device(device)

    def resident_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def new_weight(self, outputs: int, inputs: int, dtype: torch.dtype) -> Weight:
        data = torch.empty(outputs, inputs, dtype=torch.float32, device=self.device)
        return Weight(data, outputs, inputs)

    def write_weight(self, weight: Weight, first_row: int, rows: Tensor) -> None:
        weight.data[first_row : first_row + len(rows)] = rows

    def new_pages(self, pages: int, kv_heads: int, page_size: int, head_dim: int) -> KVPages:
        shape = (2, pages, kv_heads, page_size, head_dim)
        return KVPages(*torch.empty(shape, dtype=KV_DTYPE, device=self.device))

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        return F.embedding(token_ids, weight.data)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.data, bias)

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        if update is not None:
            residual += update
        return F.rms_norm(residual, weight.shape, weight, epsilon)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, pages: KVPages, batch: Batch) -> Tensor:
        _, kv_heads, page_size, head_dim = pages.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
        a, b = heads[:, :-kv_heads].chunk(2, dim=-1)
        rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

        page, place = batch.slots // page_size, batch.slots % page_size
        limit = torch.finfo(KV_DTYPE).max
        for cache, new in ((pages.keys, rotated), (pages.values, heads)):
            cache[page, :, place] = new[:, -kv_heads:].clamp(-limit, limit).to(KV_DTYPE)
        return rotated[:, :-kv_heads].contiguous()

    def attention(
        self, queries: Tensor, pages: KVPages, kv_head_of: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        page_size = pages.keys.shape[2]
        out = torch.empty_like(queries)
        for sequence, (start, end) in enumerate(pairwise(batch.query_starts.tolist())):
            positions = batch.positions[start:end]
            seen = torch.arange(int(positions[-1]) + 1, device=self.device)
            page, place = batch.page_table[sequence, seen // page_size], seen % page_size
            keys, values = (
                cache[page, :, place][:, kv_head_of].float()  # [seen, heads, head_dim]
                for cache in (pages.keys, pages.values)
            )
            scores = torch.einsum("qhd,khd->hqk", queries[start:end], keys) * scale
            scores.masked_fill_(seen > positions[:, None], -torch.inf)
            out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values)
        return out.flatten(1)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=-1)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        rows = zip(logits, settings.tolist(), strict=True)
        return torch.tensor([_sample_row(row, SamplingRow(*values)) for row, values in rows])


def _sample_row(logits: Tensor, row: SamplingRow) -> int:
    peak, likeliest = logits.max(dim=0)
    if not peak.isfinite():
        return -1
    if row.temperature == 0:
        return int(likeliest)

    weights = ((logits - peak) / row.temperature).exp().double()  # the likeliest token weighs 1
    if 0 < row.top_k < len(weights):
        weights[weights < weights.topk(int(row.top_k), sorted=False).values.min()] = 0
    if row.top_p < 1:
        # Tokens this light can't add up to the mass that is dropped, so only the rest are sorted.
        light = (1 - row.top_p) * weights.sum() / len(weights)
        heavy = weights[weights >= light.clamp(max=1)].sort(descending=True).values
        needed = int((heavy.cumsum(dim=0) < row.top_p * weights.sum()).sum())
        weights[weights < heavy[min(needed, len(heavy) - 1)]] = 0
    weights[weights < row.min_p] = 0

    mass = weights.cumsum(dim=0)
    return int(torch.searchsorted(mass, row.uniform * mass[-1], right=True))
