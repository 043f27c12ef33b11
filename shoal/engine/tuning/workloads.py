"""What tuning times: one kernel at one size, on random inputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.engine.checks.kernel_cases import KernelCases
from shoal.engine.checks.kernel_checks import Check
from shoal.kernels import AttentionPattern, Batch
from shoal.kernels.triton.kernels import TritonKernels
from shoal.kernels.triton.tile_search import attention_neighbours, matmul_neighbours
from shoal.kernels.triton.tile_table import (
    AttentionTile,
    MatmulTile,
    Tile,
    attention_name,
    matmul_name,
)
from shoal.kernels.triton.tiles import attention_tiles, matmul_tile, prefers_vendor

Call = Callable[[TritonKernels], Tensor]

# The checks whose kernels are tuned.
MATMULS, ATTENTIONS = ("linear", "logits", "experts"), ("attention", "latent attention")

_CACHE_BYTES = 128 << 20  # copies of a weight take turns, so that none is still in the L2 cache
_MOST_COPIES = 8
_ABSORBED_TOKENS = 48  # a much longer chunk of latent attention is expanded instead
_FEW_ROWS = 64  # with more, no tile is likely to beat torch if the usual one doesn't
_LONG_CONTEXT = 12  # times a check's


class Workload(ABC):
    """Calls of a kernel that all take the tile of one name."""

    name: str
    usual: Tile  # without tuning
    calls: Sequence[Call]

    @abstractmethod
    def neighbours(self, tile: Tile) -> Sequence[Tile]:
        """Those that tuning may try next."""


class MatmulWorkload(Workload):
    """A linear layer, the LM head or a layer's experts, for so many tokens."""

    def __init__(self, kernels: TritonKernels, check: Check, tokens: int, routed: int) -> None:
        sizes, options = check.sizes, check.options
        count, rows = options.get("count", 1), tokens * options.get("chosen", 1)
        cases = KernelCases(kernels, kernels.dtype, sizes, kernels.dtype)
        weight = cases.weight(sizes.intermediate, options["packing"], count)
        x = torch.randn(rows, sizes.hidden, dtype=kernels.dtype, device=kernels.device)

        def call(kernels: TritonKernels, data: Tensor, starts: Tensor, held: int) -> Tensor:
            own = replace(weight, data=data)
            if check.name == "experts":
                return kernels.grouped_linear(x, own, starts)[:held]
            return kernels.logits(x, own) if check.name == "logits" else kernels.linear(x, own)

        def call_on(data: Tensor) -> Call:
            """This worker has the first experts, and at least one row."""
            choices = torch.rand(tokens, max(routed, count)).topk(rows // tokens).indices.flatten()
            ends = (choices - choices.min()).bincount(minlength=count)[:count].cumsum(0)
            starts = F.pad(ends, (1, 0)).int().to(x.device)
            return partial(call, data=data, starts=starts, held=int(ends[-1]))

        copies = min(math.ceil(_CACHE_BYTES / weight.data.nbytes), _MOST_COPIES)
        datas = [weight.data] + [weight.data.clone() for _ in range(copies - 1)]
        self.calls = list(map(call_on, datas * 2))
        self.name, exact = matmul_name(weight, rows), kernels.is_exact
        product = (kernels.chip, weight, rows, kernels.dtype)
        self._own = matmul_tile(*product, may_split=not exact)
        self._near = partial(matmul_neighbours, *product, exact=exact)
        self._has_vendor = not (exact or weight.packing or check.name == "experts")
        self.usual = None if self._has_vendor and prefers_vendor(*product) else self._own

    def neighbours(self, tile: Tile) -> Sequence[Tile]:
        if isinstance(tile, MatmulTile):
            return [*self._near(tile), *[None] * self._has_vendor]
        return [self._own, *(self._near(self._own) if self._own.rows <= _FEW_ROWS else [])]


class AttentionWorkload(Workload):
    """A long context and several short ones, in a prefill or a decode."""

    def __init__(self, kernels: TritonKernels, check: Check, tokens: int) -> None:
        sizes, device, page_size = check.sizes, kernels.device, check.sizes.page_size
        longest = _LONG_CONTEXT * sizes.context
        if check.name != "attention" and kernels.expansion_bytes:
            tokens = min(tokens, _ABSORBED_TOKENS)
        if is_prefill := tokens > 1:  # sequences, the tokens of each, and their context
            steps = [
                (1, min(tokens, longest // 4), longest),
                (4, min(tokens, sizes.context), sizes.context),
            ]
        else:
            steps = [(1, 1, longest), (min(sizes.rows, 64), 1, sizes.context)]
        count = max(sequences * math.ceil(context / page_size) for sequences, _, context in steps)

        kernels.kv_dtype = check.kv_dtype or kernels.kv_dtype
        if check.name == "attention":
            pages = kernels.new_pages(count, sizes.kv_heads, page_size, sizes.head_dim)
        else:
            pages = kernels.new_latent_pages(count, page_size, sizes.latent, sizes.rotary or 0)
        _, kv_heads, _, width = pages.keys.shape
        for part in pages.parts:  # 8-bit codes this small suit either type
            part.uniform_(-1, 1) if part.is_floating_point() else part.random_(64)
        kv_head_of = [head * kv_heads // sizes.heads for head in range(sizes.heads)]
        pattern = AttentionPattern.of(kv_head_of, 1 / width, device)

        def call_for(sequences: int, tokens: int, context: int) -> Call:
            positions = torch.arange(context - tokens, context).repeat(sequences)
            table = torch.randperm(count)[: sequences * math.ceil(context / page_size)]
            starts = torch.arange(sequences + 1) * tokens
            places, starts, table = (each.int().to(device) for each in (positions, starts, table))
            decodes = 0 if is_prefill else sequences
            batch = Batch(places, places, places, starts, table.view(sequences, -1), decodes)
            queries = torch.randn(len(positions), sizes.heads, width, device=device).half()
            return lambda kernels: kernels.attention(queries, pages, pattern, batch)

        self.calls = [call_for(*step) for step in steps] * (1 if is_prefill else 4)
        group, exact = pattern.largest_group, kernels.is_exact
        self.name = attention_name(pages, group, exact=exact, is_prefill=is_prefill)
        self.usual = attention_tiles(kernels.chip, pages, group, exact=exact)[is_prefill]
        self._near = partial(attention_neighbours, kernels.chip, exact=exact, is_prefill=is_prefill)

    def neighbours(self, tile: Tile) -> Sequence[Tile]:
        assert isinstance(tile, AttentionTile)
        return self._near(tile)
