"""Each operation in plain PyTorch: the definition that the fast kernels are tested against."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.base import (
    KV_DTYPE,
    AttentionPattern,
    Batch,
    HeadNorm,
    Kernels,
    KVPages,
    SamplingRow,
    Weight,
)
from shoal.kernels.platforms import CPU, Platform

_MOST_SCORES = 1 << 26  # attention takes its queries in slabs, to bound memory


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, platform: Platform = CPU, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(platform, dtype)

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        return F.embedding(token_ids, weight.data).float()

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.data, bias)

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        if update is not None:
            residual += update
        return F.rms_norm(residual, weight.shape, weight, epsilon).to(self.dtype)

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor, pages: KVPages, batch: Batch, norm: HeadNorm | None = None
    ) -> Tensor:
        _, kv_heads, page_size, head_dim = pages.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim)).float()
        turning = heads[:, :-kv_heads]
        if norm:
            turning = F.rms_norm(turning, (head_dim,), eps=norm.epsilon)
            turning[:, :-kv_heads] *= norm.weights[0]
            turning[:, -kv_heads:] *= norm.weights[1]
        cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
        a, b = turning.chunk(2, dim=-1)
        rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

        page, place = batch.slots // page_size, batch.slots % page_size
        limit = torch.finfo(KV_DTYPE).max
        for cache, new in ((pages.keys, rotated), (pages.values, heads)):
            cache[page, :, place] = new[:, -kv_heads:].clamp(-limit, limit).to(KV_DTYPE)
        return rotated[:, :-kv_heads].contiguous()

    def attention(
        self, queries: Tensor, pages: KVPages, pattern: AttentionPattern, batch: Batch
    ) -> Tensor:
        heads, page_size = queries.shape[1], pages.keys.shape[2]
        out = torch.empty_like(queries, dtype=self.dtype)
        for sequence, (start, end) in enumerate(pairwise(batch.query_starts.tolist())):
            seen = torch.arange(int(batch.positions[end - 1]) + 1, device=self.device)
            page, place = batch.page_table[sequence, seen // page_size], seen % page_size
            keys, values = (
                cache[page, :, place][:, pattern.kv_head_of].float()  # [seen, heads, head_dim]
                for cache in (pages.keys, pages.values)
            )
            height = max(1, _MOST_SCORES // (heads * len(seen)))
            for first in range(start, end, height):
                slab = slice(first, min(first + height, end))
                age = batch.positions[slab, None] - seen
                scores = torch.einsum("qhd,khd->hqk", queries[slab].float(), keys) * pattern.scale
                scores.masked_fill_((age < 0) | (age >= (pattern.window or len(seen))), -torch.inf)
                out[slab] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values)
        return out.flatten(1)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(self.dtype)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=-1)

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, ids = logits.topk(count)
        return values, ids.int()

    def penalise(self, logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
        rows, tally = places[:, 0], tallies[places[:, 1]]
        repetition, frequency, presence = penalties.split(1, dim=1)
        old = logits[rows]
        new = torch.where(old > 0, old / repetition, old * repetition)
        new -= (tally > 1) * (tally // 2 * frequency + presence)
        logits[rows] = torch.where(tally > 0, new, old)

    def sample(self, logits: Tensor, settings: Sequence[SamplingRow]) -> Tensor:
        # On the host, since some accelerators have no fp64.
        tokens = [_sample_row(*pair) for pair in zip(logits.cpu(), settings, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)


def _sample_row(logits: Tensor, row: SamplingRow) -> int:
    peak, likeliest = logits.max(dim=0)
    if not peak.isfinite():
        return -1
    if row.temperature == 0:
        return int(likeliest)

    weights = ((logits - peak) / row.temperature).exp().double()  # the likeliest token weighs 1
    if 0 < row.top_k < len(weights):
        weights[weights < weights.topk(row.top_k, sorted=False).values.min()] = 0
    if row.top_p < 1:
        # Tokens this light can't add up to the mass that is dropped, so only the rest are sorted.
        light = (1 - row.top_p) * weights.sum() / len(weights)
        heavy = weights[weights >= light.clamp(max=1)].sort(descending=True).values
        needed = int((heavy.cumsum(dim=0) < row.top_p * weights.sum()).sum())
        weights[weights < heavy[min(needed, len(heavy) - 1)]] = 0
    weights[weights < row.min_p] = 0

    mass = weights.cumsum(dim=0)
    return int(torch.searchsorted(mass, row.uniform * mass[-1], right=True))
