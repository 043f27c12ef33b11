"""Test cases for the kernels of DeepSeek's indexed and compressed attention, and of its streams."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.engine.checks.hybrid_cases import HybridCases
from shoal.engine.checks.kernel_cases import Spans, with_few_digits
from shoal.kernels import (
    AttendedRows,
    AttentionPattern,
    Batch,
    KVPages,
    Rotation,
    Routing,
    RowPages,
    StatePages,
    StreamRule,
)
from shoal.kvstore.cache_spec import Rows

_DISTINCT_TOKENS = 43  # after which their inputs repeat


class SparseCases(HybridCases):
    """More of `HybridCases`. A cache is filled directly, so that a long context costs little."""

    def rotate(
        self,
        norm: Literal["rms", "layer"] | None = "layer",
        is_wide: bool = False,  # if so, the heads come in fp32
        **options: Any,  # of a `Rotation`
    ) -> Tensor:
        sizes, width = self.sizes, self.sizes.head_dim
        heads = (self._activations(sizes.heads * width) + 1).view(-1, sizes.heads, width)
        rope = self._random(3 * sizes.rows, sizes.rotary or width // 4 * 2).sin()
        gains, biases = self._random(width), self._random(width)
        options |= {"gains": norm and gains, "biases": biases if norm == "layer" else None}
        rotation = Rotation(rope, epsilon=0.1, **options)
        positions = 3 * torch.arange(sizes.rows, dtype=torch.int32, device=heads.device)
        turned = self.kernels.rotate(heads.float() if is_wide else heads, rotation, positions)
        return turned.flatten(0, 1)

    def store_rows(self, ratio: int = 3) -> Tensor:
        """The whole cache, after a step in which only some tokens end a run."""
        table, width = self._table(2 * ratio + 1), self.sizes.head_dim
        pages = self._row_pages(table, ratio)
        batch = self._batch({1: range(ratio), 0: range(ratio - 1, 2 * ratio + 1)}, table)
        self.kernels.store_rows(self._activations(width, len(batch.positions)), pages, batch)
        return pages.rows.nan_to_num(7).flatten(1)

    def select_rows(self, count: int = 5, ratio: int = 2) -> Tensor:
        """Small whole numbers make every sum exact, and many scores equal."""
        sizes, table, end = self.sizes, self._table(self.sizes.context), self.sizes.context
        keys = self._row_pages(table, ratio)
        self._fill(keys, table, lambda *shape: self._random(*shape).round())
        edge = min((count + 1) * ratio, end)  # where a token first has to choose
        results = []
        for spans in (
            {0: range(end - 1, end), 1: range(max(edge - 3, 0), edge)},
            {1: range(1), 0: range(max(end - sizes.rows, 0), end)},
        ):
            batch = self._batch(spans, table)
            shape = (len(batch.positions), sizes.heads)
            queries = self._random(*shape, sizes.head_dim).round().to(self.kernels.dtype)
            weights = self._random(*shape).round()
            results.append(self.kernels.select_rows(queries, weights, keys, batch, count))
        return torch.cat(results)

    def attention_to_rows(self, **options: Any) -> Tensor:
        """A long context's last token beside a new prompt, and then alone."""
        run, end = self._attention_to_rows(**options), self.sizes.context
        last = {0: range(end - 1, end)}
        return torch.cat([run(last | {1: range(min(self.sizes.rows, end))}), run(last)])

    def attention_to_rows_batchings(self, **options: Any) -> list[Tensor]:
        """The last token by decode, by a short chunk and by a long one."""
        run, end = self._attention_to_rows(**options), self.sizes.context
        return [run({0: range(max(end - n, 0), end)})[-1] for n in (1, 2, self.sizes.rows)]

    def indexed_attention(self, count: int, value_dim: int) -> Tensor:
        """`latent_attention`, over a selection."""
        select = self._selector(self.sizes.rows, count)

        def attend(queries: Tensor, pages: KVPages, rule: AttentionPattern, batch: Batch) -> Tensor:
            rows = AttendedRows(pages.latent_rows, batch, select(batch.positions + 1))
            mixed = self.kernels.sparse_attention(queries, [rows], self.sizes.latent, rule.scale)
            return mixed.flatten(1)

        return self.latent_attention(value_dim, attend=attend)

    def linear_by_head(self) -> Tensor:
        sizes = self.sizes
        x = self._activations(sizes.heads * sizes.hidden).unflatten(1, (sizes.heads, -1))
        weight = self.weight(sizes.intermediate, None, sizes.heads)
        return torch.cat([self.kernels.linear_by_head(own, weight) for own in (x[:1], x)]).flatten(
            1
        )

    def compress(self, ratio: int = 4, series: int = 2, cuts: tuple[int, ...] = (1,)) -> Tensor:
        """A sequence of two runs and a token, in steps that end at the `cuts`."""
        width = self.sizes.head_dim
        x = self._activations(2 * series * width, _DISTINCT_TOKENS).view(-1, 2, series, width)
        bias = self._random(ratio, series, width)

        def run(rows: Tensor, state: StatePages, batch: Batch) -> Tensor:
            return self.kernels.compress(x[rows], bias, state, batch)

        steps = [{0: range(*ends)} for ends in pairwise(sorted({0, *cuts, 2 * ratio + 1}))]
        return self._run(run, 3 * series * width, steps)

    def compress_batchings(self, ratio: int = 4, series: int = 2) -> list[Tensor]:
        results = []
        for cuts in ((), (ratio - 1, ratio), (1, ratio + 1, 2 * ratio - 1)):
            self.generator.manual_seed(0)
            results.append(self.compress(ratio, series, cuts))
        return results

    def streams(self, **options: Any) -> Tensor:
        parts = self._streams(**options)(self._last_rows(self.sizes.rows))
        width = max(part.shape[1] for part in parts)
        return torch.cat([F.pad(part, (0, width - part.shape[1])) for part in parts])

    def streams_batchings(self, **options: Any) -> list[Tensor]:
        run = self._streams(**options)
        return [torch.cat(run(self._last_rows(count)), dim=1)[-1] for count in (1, 2, 35)]

    def limited_swiglu(self) -> Tensor:
        return self.kernels.limited_swiglu(self._activations(2 * self.sizes.intermediate), 1.25)

    def route_by_token(self, rule: Routing | None = None, experts: int = 40) -> Tensor:
        rule = rule or Routing(chosen=3, scale=1.5, is_root_softplus=True)
        logits = self._random(self.sizes.rows, experts) * 4
        table = self._random(_DISTINCT_TOKENS, experts).topk(rule.chosen).indices.sort().values
        tokens = (self._random(len(logits)).abs() * 99).int() % len(table)
        found = self.kernels.route_by_token(logits, rule, tokens, table.int())
        return torch.cat([part.float() for part in found])

    def _attention_to_rows(
        self,
        window: int | None = 6,  # with none, there is only a latent cache
        ratio: int | None = 3,  # of a compressed cache, beside the window
        count: int | None = 5,  # of the rows that are selected
    ) -> Callable[[Spans], Tensor]:
        sizes, kernels, table = self.sizes, self.kernels, self._table(self.sizes.context)
        if window:
            value_dim = width = sizes.head_dim
            caches = [self._row_pages(table, each) for each in (1, ratio) if each]
            for pages in caches:
                self._fill(pages, table, lambda *shape: with_few_digits(self._random(*shape)))
        else:
            value_dim, width = sizes.latent, sizes.latent + (sizes.rotary or 8)
            caches = [self._latents(table, width).latent_rows]
        queries = self._activations(sizes.heads * width, _DISTINCT_TOKENS)
        queries = queries.view(-1, sizes.heads, width)
        if not window and kernels.dtype != torch.float32:
            queries = queries.half()  # as a GPU's `store_latent` gives them
        sinks = self._random(sizes.heads) * 2 if window else None
        select = self._selector(sizes.context // caches[-1].ratio, count) if count else None

        def run(spans: Spans) -> Tensor:
            batch = self._batch(spans, table)
            rows = [AttendedRows(caches[0], batch, window=window)] if window else []
            if ratio:
                selected = select((batch.positions + 1) // ratio) if select else None
                rows.append(AttendedRows(caches[-1], batch, selected))
            own = queries[batch.positions % _DISTINCT_TOKENS]
            return kernels.sparse_attention(own, rows, value_dim, width**-0.5, sinks).flatten(1)

        return run

    def _streams(
        self, count: int = 4, has_branch: bool = True, iterations: int = 3
    ) -> Callable[[Tensor], list[Tensor]]:
        """A branch's input, and if there is a branch, the mixes and the streams after it."""
        hidden, mixes = self.sizes.hidden, count * (2 + count) if has_branch else count
        weight = self._random(mixes, count * hidden) / (count * hidden) ** 0.5
        scales = self._random(3 if has_branch else 1).sigmoid() + 0.5
        rule = StreamRule(weight, scales, self._random(mixes), 0.1, 0.01, iterations)
        streams, updates = self._random(self.sizes.rows, count, hidden), self._activations(hidden)

        def run(rows: Tensor) -> list[Tensor]:
            collapsed, found = self.kernels.collapse_streams(own := streams[rows], rule)
            if not has_branch:
                return [collapsed]
            self.kernels.expand_streams(own, updates[rows], found)
            return [collapsed, found, own.flatten(1)]

        return run

    def _table(self, length: int) -> Tensor:
        """Of two sequences, whose pages are shuffled."""
        count = 2 * math.ceil(length / self.sizes.page_size)
        return torch.randperm(count, generator=self.generator).view(2, -1)

    def _row_pages(self, table: Tensor, ratio: int) -> RowPages:
        """Full of NaN."""
        shape = Rows(self.sizes.head_dim, ratio)
        pages = self.kernels.new_row_pages(table.numel(), self.sizes.page_size, shape.token_values)
        rows = pages.rows_within(0, shape.token_values, *shape)
        rows.rows.fill_(torch.nan)
        return rows

    def _fill(self, pages: RowPages, table: Tensor, draw: Callable[..., Tensor]) -> None:
        numbers = torch.arange(self.sizes.context // pages.ratio, device=self.kernels.device)
        for page_ids in table.to(numbers.device):
            rows = draw(len(numbers) + 1, pages.rows.shape[2])[1:]  # there may be none
            pages.rows[pages.locate(page_ids, numbers)] = rows.half()

    def _latents(self, table: Tensor, width: int) -> KVPages:
        size, latent = self.sizes.page_size, self.sizes.latent
        pages = self.kernels.new_latent_pages(table.numel(), size, latent, width - latent)
        slots = torch.arange(table.numel() * size, device=self.kernels.device)
        pages.write(slots, with_few_digits(self._random(len(slots), 1, width)))
        return pages

    def _selector(self, rows: int, count: int) -> Callable[[Tensor], Tensor]:
        """Takes how many rows each token sees, and gives a selection as `select_rows` would."""
        order = torch.randperm(rows, generator=self.generator).int()

        def select(seen: Tensor) -> Tensor:
            chosen = (order[order < each][:count].sort().values for each in seen.tolist())
            padded = [F.pad(own, (0, count - len(own)), value=-1) for own in chosen]
            return torch.stack(padded).to(seen.device)

        return select
