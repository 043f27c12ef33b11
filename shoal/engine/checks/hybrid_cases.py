"""Test cases for the kernels of recurrent, sparse and gated layers, and of 8-bit caches."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shoal.engine.checks.kernel_cases import KernelCases, Spans
from shoal.kernels import Activation, Batch, HeadNorm, NgramHash, Recurrence, StatePages

_HEADS, _KEY_HEADS, _TAPS, _LENGTH = 3, 2, 4, 21
_PLACE = 5, 52  # a state's offset, and the values in a page's part, which its rows then straddle
_STEPS: list[Spans] = [
    {0: range(2), 1: range(1)},
    {1: range(1, 2), 0: range(2, 20)},
    {0: range(20, 21)},
]
# A GPU takes a long prefill in chunks of 64 tokens.
LONG_STEPS: list[Spans] = [*_STEPS, {1: range(2, 3), 0: range(_LENGTH, _LENGTH + 150)}]
_DECODES: list[Spans] = [{0: range(18)}, *({0: range(n, n + 1)} for n in range(18, _LENGTH))]

Stateful = Callable[[Tensor, StatePages, Batch], Tensor]  # takes the numbers of some rows of input


class HybridCases(KernelCases):
    """More of `KernelCases`. A recurrent one moves its state to other pages in each step."""

    def activate(self) -> Tensor:
        rows, width = self.sizes.rows, self.sizes.intermediate
        x, others = self._activations(2 * width)[:, width:], self._activations(3 * width)
        results = [self.kernels.activate(x, each, inner=1.5, outer=0.7) for each in Activation]
        times, plus = others.view(rows, 3, width), self._random(width)
        by_head = self.kernels.activate(x[:, :3, None], Activation.SIGMOID, times=times, plus=plus)
        return torch.cat([*results, by_head.flatten(1)], dim=1)

    def clamped_swiglu(self) -> Tensor:
        return self.kernels.clamped_swiglu(
            self._activations(2 * self.sizes.intermediate), 1.7, 1.25
        )

    def grouped_norm(self) -> Tensor:
        weights, x = self._random(3, self.sizes.hidden), self._activations(self.sizes.hidden, 9)
        return self.kernels.add_rms_norm(x, None, weights, 0.1)

    def short_conv(
        self, steps: list[Spans] = _STEPS, channels: int = 530, taps: int = _TAPS
    ) -> Tensor:
        x, weight = self._activations(channels + 3, 2 * _LENGTH), self._random(taps + 1, channels)

        def run(rows: Tensor, state: StatePages, batch: Batch) -> Tensor:
            return self.kernels.short_conv(x[rows][:, 3:], weight[1:], weight[0], state, batch)

        return self._run(run, (taps - 1) * channels, steps)

    def scan(
        self,
        form: str,
        steps: list[Spans] = _STEPS,
        counts: tuple[int, int] = (_HEADS, _KEY_HEADS),
        value_dim: int | None = None,
        place: tuple[int, int] = _PLACE,
    ) -> Tensor:
        """`form` is "delta", "mamba", or "kimi" for a step in each dimension."""
        (count, key_heads), dim = counts, self.sizes.head_dim
        value_dim, rates = value_dim or dim + 37, dim if form == "kimi" else 1
        shapes = [(key_heads, dim)] * 2 + [(count, width) for width in (value_dim, rates, 1)]
        widths = list(map(math.prod, shapes))
        x = self._activations(sum(widths), 2 * _LENGTH)
        owners = (torch.arange(count) * key_heads // count).int().to(x.device)
        skips = self._random(count) if form == "mamba" else None
        rule = Recurrence(owners, self._random(count) - 2, self._random(count * rates), skips)

        def run(rows: Tensor, state: StatePages, batch: Batch) -> Tensor:
            parts = zip(x[rows].split_with_sizes(widths, dim=1), shapes, strict=True)
            *heads, sizes, strengths = (part.unflatten(1, shape) for part, shape in parts)
            gates = (sizes, None if form == "mamba" else strengths)
            return self.kernels.scan(heads, *gates, rule, state, batch).flatten(1)

        return self._run(run, count * dim * value_dim, steps, place)

    def hash_ngrams(self) -> Tensor:
        ids = (self._random(2 * _LENGTH).abs() * 4).int()
        multipliers = (self._random(3).abs().double() * 2**55).long() | 1
        starts = torch.tensor([0, 11, 24, 41, 60, 83, 112], device=ids.device)

        def run(rows: Tensor, state: StatePages, batch: Batch) -> Tensor:
            return self.kernels.hash_ngrams(
                ids[rows], NgramHash(multipliers, starts, 1), state, batch
            )

        return self._run(run, 2, _STEPS)

    def chunkings(self, of: Callable[..., Tensor], **options: Any) -> list[Tensor]:
        """One sequence's last token: after a prefill, after decoding, and beside another."""
        results = []
        for steps in ([{0: range(_LENGTH)}], _DECODES, _STEPS):
            self.generator.manual_seed(0)
            results.append(of(self, steps=steps, **options)[-1])
        return results

    def recurrent_batchings(self) -> list[Tensor]:
        scans = (self.chunkings(HybridCases.scan, form=form) for form in ("kimi", "mamba"))
        runs = zip(self.chunkings(HybridCases.short_conv), *scans, strict=True)
        return [torch.cat(parts) for parts in runs]

    def attention_with_sinks(self) -> Tensor:
        """With a soft cap too, and RoPE on half of each head."""
        pattern = replace(
            self._pattern(None), sinks=self._random(self.sizes.heads) * 2, soft_cap=1.5
        )
        pages, store = self._cache(sequences=2, rotary=self.sizes.head_dim // 4 * 2)
        last, results = self.sizes.context - 1, []
        for spans in ({0: range(3), 1: range(last)}, {0: range(3, 4), 1: range(last, last + 1)}):
            queries, batch = store(spans, None)
            results.append(self.kernels.attention(queries, pages, pattern, batch))
        return torch.cat(results)

    def in_cache_of(self, dtype: torch.dtype, case: Callable[..., Any], **options: Any) -> Any:
        usual, self.kernels.kv_dtype = self.kernels.kv_dtype, dtype
        try:
            return case(self, **options)
        finally:
            self.kernels.kv_dtype = usual

    def sparse_attention(self) -> Tensor:
        """With each token's blocks. The queries are small whole numbers, and some are all zero."""
        kernels, block, count, width, length = self.kernels, 3, 2, 12, min(self.sizes.context, 20)
        pages, store = self._cache(sequences=2)
        pages, results = kernels.with_index_keys(pages, width), []
        pattern = replace(self._pattern(None), block_size=block)
        norm, angles = HeadNorm(self._random(2, width), 0.1), self._random(length, 2)
        rope = torch.cat([angles.cos(), angles.sin()], dim=1)
        for spans in (
            {0: range(4), 1: range(length - 1)},
            {0: range(4, 5), 1: range(length - 1, length)},
        ):
            queries, batch = store(spans, None)
            index = self._activations(3 * width, len(queries)).view(-1, 3, width)
            kernels.store_index_keys(index[:, 2:], norm, rope, pages, batch, block)
            asking = (index[:, :2].round() * (batch.positions % 5 > 0)[:, None, None]).to(
                queries.dtype
            )
            blocks = kernels.select_blocks(asking, pages, batch, block, count)
            mixed = kernels.attention(queries, pages, pattern, batch, blocks)
            results.append(torch.cat([mixed.float(), blocks], dim=1))
        return torch.cat(results)

    def _run(
        self, kernel: Stateful, values: int, steps: list[Spans], place: tuple[int, int] = _PLACE
    ) -> Tensor:
        """Before each step comes one that writes no state, on other inputs."""
        (offset, chunk), device = place, self.kernels.device
        size = math.ceil((offset + values) / (2 * chunk))
        state = StatePages(torch.full((2, 4 * size, chunk), torch.nan, device=device), offset)
        pages, halves, results = torch.arange(4 * size).flip(0).view(-1, 2).T, [0, 0], []
        for spans in steps:
            owners, positions = torch.tensor([(s, p) for s, span in spans.items() for p in span]).T
            starts = torch.tensor(list(accumulate(map(len, spans.values()), initial=0)))
            headers = torch.tensor(
                [[2 + size * halves[s], 2 + size * (1 - halves[s])] for s in spans]
            )
            table, rows = (
                torch.cat([headers, pages[list(spans)]], dim=1),
                (owners * _LENGTH + positions) % (2 * _LENGTH),
            )
            for own_table, own_rows in (
                (table.index_fill(1, torch.tensor(1), -1), rows - 1),
                (table, rows),
            ):
                columns = (owners, positions, positions, starts, own_table)
                ids, places, slots, firsts, listed = (c.int().to(device) for c in columns)
                out = kernel(own_rows.to(device), state, Batch(ids, places, slots, firsts, listed))
            results.append(out)
            halves = [half ^ (sequence in spans) for sequence, half in enumerate(halves)]
        return torch.cat(results)
