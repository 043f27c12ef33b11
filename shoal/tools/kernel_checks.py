"""Each kernel, where it really runs, against the reference in fp32 on the CPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from shoal.kernels import AttentionPattern, Batch, HeadNorm, Kernels, KVPages, SamplingRow, Weight
from shoal.kernels.reference import ReferenceKernels
from shoal.models.config import ModelConfig
from shoal.tools.findings import Finding, Verdict, verdict

# Of a row's relative L2 error: a few roundings in the narrowest type that the kernel uses.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_PAGE_SIZE = 16
_FILTERS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1, 0, 0.9, 0), (1.3, 50, 0.8, 0.05)]

Spans = dict[int, range]  # the positions that each sequence has in a step


@dataclass(frozen=True)
class Sizes:
    """By default small, and no multiple of a tile."""

    hidden: int = 200
    intermediate: int = 136
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 32
    vocabulary: int = 1003
    rows: int = 7  # of activations
    context: int = 75
    has_far_pages: bool = False  # also try pages past 2^31 elements, in a pool of 8 GiB

    @classmethod
    def of(cls, model: ModelConfig, rows: int = 150, context: int = 700) -> Self:
        heads = (model.num_attention_heads, model.num_key_value_heads, model.head_dim)
        widths = (model.hidden_size, model.intermediate_size)
        return cls(*widths, *heads, model.vocab_size, rows, context)


def check_kernels(kernels: Kernels, dtype: torch.dtype, sizes: Sizes) -> Iterator[Finding]:
    """`dtype` is the weights' type."""
    scene = partial(_Scene, dtype=kernels.resident_dtype(dtype), sizes=sizes, like=kernels.dtype)
    through_cache = max(_TOLERANCES[kernels.dtype], _TOLERANCES[torch.float16])
    narrow, wide = _TOLERANCES[kernels.dtype], _TOLERANCES[torch.float32]
    checks: dict[str, tuple[Callable[[_Scene], Tensor], float]] = {
        "embed": (_Scene.embed, 0),
        "linear": (_Scene.linear, narrow),
        "logits": (_Scene.logits, narrow if kernels.name == "reference" else 1e-4),
        "add_rms_norm": (_Scene.add_rms_norm, narrow),
        "swiglu": (_Scene.swiglu, narrow),
        "rope_and_store": (_Scene.rope_and_store, through_cache),
        "attention": (_Scene.attention, through_cache),
        "attention, window": (partial(_Scene.attention, window=sizes.context // 3), through_cache),
        "attention, crowd": (_Scene.attention_in_a_crowd, through_cache),
        "log_softmax": (_Scene.log_softmax, wide),
        "top_k": (_Scene.top_k, 0),
        "penalise": (_Scene.penalise, wide),
        "sample": (_Scene.sample, 0),
    }

    def compare(run: Callable[[_Scene], Tensor], tolerance: float) -> tuple[Verdict, str]:
        ours, theirs = (run(scene(each)).cpu().double() for each in (kernels, ReferenceKernels()))
        error = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-9)).max())
        return verdict(error <= tolerance), f"error {error:.1e}, allowed {tolerance:g}"

    def repeat(run: Callable[[_Scene], list[Tensor]]) -> tuple[Verdict, str]:
        first, *others = run(scene(kernels))
        same = sum(torch.equal(first, other) for other in others)
        return verdict(same == len(others)), f"the same bits in {same} of {len(others)} other runs"

    for name, (run, tolerance) in checks.items():
        yield Finding.of(name, partial(compare, run, tolerance))
    if sizes.has_far_pages:
        yield Finding.of("attention, far pages", partial(repeat, _Scene.attention_near_and_far))
    if kernels.is_exact:
        yield Finding.of("linear, exactness", partial(repeat, _Scene.linear_batchings))
        yield Finding.of("attention, exactness", partial(repeat, _Scene.attention_batchings))


class _Scene:
    """Runs kernels on random inputs, which are the same for every kernel set."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, sizes: Sizes, like: torch.dtype):
        self.kernels, self.dtype, self.sizes, self.like = kernels, dtype, sizes, like
        self.generator = torch.Generator().manual_seed(0)
        self.first_page = 0

    def embed(self) -> Tensor:
        ids = torch.arange(0, 900, 131, dtype=torch.int32, device=self.kernels.device)
        return self.kernels.embed(ids, self._weight(900))

    def linear(self) -> Tensor:
        x, weight = self._activations(self.sizes.hidden), self._weight(self.sizes.intermediate)
        bias = self._activations(weight.outputs)[0]
        return torch.cat([self.kernels.linear(rows, weight, bias) for rows in (x[:1], x)])

    def linear_batchings(self) -> list[Tensor]:
        x, weight = self._activations(self.sizes.hidden, 300), self._weight(self.sizes.intermediate)
        return [self.kernels.linear(x[-rows:], weight)[-1] for rows in (1, 2, 17, 128, 300)]

    def logits(self) -> Tensor:
        return self.kernels.logits(self._activations(self.sizes.hidden), self._weight(1003))

    def add_rms_norm(self) -> Tensor:
        hidden = self.sizes.hidden
        residual, update = self._random(self.sizes.rows, hidden), self._activations(hidden)
        normed = self.kernels.add_rms_norm(residual, update, self._random(hidden), 0.1)
        return torch.cat([residual, normed.float()])

    def swiglu(self) -> Tensor:
        return self.kernels.swiglu(self._activations(2 * self.sizes.intermediate))

    def rope_and_store(self) -> Tensor:
        norm = HeadNorm(self._random(2, self.sizes.head_dim), 0.1)
        pages, store = self._cache(sequences=2)
        queries, batch = store({1: range(3, 4), 0: range(9, 20)}, norm)
        page, place = batch.slots // _PAGE_SIZE, batch.slots % _PAGE_SIZE
        cached = [half[page, :, place] for half in (pages.keys, pages.values)]
        return torch.cat([each.flatten(0, 1).float() for each in (queries, *cached)])

    def attention(self, window: int | None = None) -> Tensor:
        end = self.sizes.context
        steps: list[Spans] = [
            {0: range(end - 2), 1: range(1), 2: range(5)},
            {0: range(end - 2, end - 1), 1: range(1, 2), 2: range(5, 23)},
            {0: range(end - 1, end)},
        ]
        return torch.cat(self._attend(steps, window))

    def attention_in_a_crowd(self) -> Tensor:
        """Ragged contexts, in batches that a GPU shares out in two other ways."""
        count, context = min(self.sizes.rows, 40), self.sizes.context
        ends = [2 + (context - 2) * index**3 // count**3 for index in range(count)]
        pages, store = self._cache(count)
        store({index: range(end - 1) for index, end in enumerate(ends)}, None)
        results = []
        for step in (1, 2):
            spans = {index: range(ends[index] - 1, ends[index]) for index in range(0, count, step)}
            queries, batch = store(spans, None)
            results.append(self.kernels.attention(queries, pages, self._pattern(None), batch))
        return torch.cat(results)

    def attention_batchings(self) -> list[Tensor]:
        """The last token by prefill, by a chunk, by decode alone, and by decode in a crowd."""
        end, state = self.sizes.context, self.generator.get_state()
        crowd = dict.fromkeys(range(1, self.sizes.rows), range(1))
        results = []
        for cut, others in ((0, {}), (end - 19, {}), (end - 1, {}), (end - 1, crowd)):
            self.generator.set_state(state)
            steps = [{0: range(cut)}] * bool(cut) + [others | {0: range(cut, end)}]
            results.append(self._attend(steps, None)[-1][-1])
        return results

    def attention_near_and_far(self) -> list[Tensor]:
        results = []
        for elements in (0, 1 << 31):
            self.generator.manual_seed(0)
            self.first_page = -(
                -elements // (self.sizes.kv_heads * _PAGE_SIZE * self.sizes.head_dim)
            )
            results.append(torch.cat(self._attend([{0: range(20)}, {0: range(20, 21)}], None)))
        return results

    def log_softmax(self) -> Tensor:
        return self.kernels.log_softmax(self._logits())

    def top_k(self) -> Tensor:
        values, ids = self.kernels.top_k(self._logits(), min(5, self.sizes.vocabulary))
        return torch.cat([values, ids.float()])

    def penalise(self) -> Tensor:
        logits = self._logits()
        tallies = (self._logits().abs() // 2).int()
        places = torch.tensor([[0, 2], [3, 1]], dtype=torch.int32, device=logits.device)
        self.kernels.penalise(logits, tallies, places, self._random(2, 3).exp())
        return logits

    def sample(self) -> Tensor:
        draws = torch.rand(len(_FILTERS), generator=self.generator).tolist()
        settings = [SamplingRow(*row, draw) for row, draw in zip(_FILTERS, draws, strict=True)]
        return self.kernels.sample(self._logits(), settings)[:, None]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.kernels.device)

    def _activations(self, width: int, rows: int | None = None) -> Tensor:
        return self._random(rows or self.sizes.rows, width).to(self.like).to(self.kernels.dtype)

    def _logits(self) -> Tensor:
        return self._random(len(_FILTERS), self.sizes.vocabulary) * 4

    def _weight(self, outputs: int) -> Weight:
        hidden = self.sizes.hidden
        weight = self.kernels.new_weight(outputs, hidden, self.dtype)
        values = torch.randn(outputs, hidden, generator=self.generator) / hidden**0.5
        self.kernels.write_weight(weight, 0, values.to(self.dtype).to(self.kernels.device))
        return weight

    def _pattern(self, window: int | None) -> AttentionPattern:
        sizes = self.sizes
        kv_head_of = [head * sizes.kv_heads // sizes.heads for head in range(sizes.heads)]
        return AttentionPattern.of(kv_head_of, sizes.head_dim**-0.5, self.kernels.device, window)

    def _attend(self, steps: list[Spans], window: int | None) -> list[Tensor]:
        pattern, results = self._pattern(window), []
        pages, store = self._cache(sequences=max(max(spans) for spans in steps) + 1)
        for spans in steps:
            queries, batch = store(spans, None)
            results.append(self.kernels.attention(queries, pages, pattern, batch))
        return results

    def _cache(
        self, sequences: int
    ) -> tuple[KVPages, Callable[[Spans, HeadNorm | None], tuple[Tensor, Batch]]]:
        """Pages full of NaN, and a function that stores a step's tokens in them."""
        sizes, kernels = self.sizes, self.kernels
        qkv = self._activations((sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim, sizes.context)
        angles = torch.rand(sizes.context, sizes.head_dim // 2, generator=self.generator) * 7
        rope = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)
        count = sequences * math.ceil(sizes.context / _PAGE_SIZE)
        first = self.first_page
        table = first + torch.randperm(count, generator=self.generator).view(sequences, -1)
        pages = kernels.new_pages(first + count, sizes.kv_heads, _PAGE_SIZE, sizes.head_dim)
        pages.keys[first:] = pages.values[first:] = torch.nan

        def store(spans: Spans, norm: HeadNorm | None) -> tuple[Tensor, Batch]:
            owners, positions = torch.tensor([(s, p) for s, span in spans.items() for p in span]).T
            slots = table[owners, positions // _PAGE_SIZE] * _PAGE_SIZE + positions % _PAGE_SIZE
            starts = torch.tensor(list(accumulate(map(len, spans.values()), initial=0)))
            columns = (owners, positions, slots, starts, table[list(spans)])
            ids, positions, slots, starts, rows = (c.int().to(kernels.device) for c in columns)
            decodes = int((starts.diff() == 1).int().cumprod(0).sum())
            batch = Batch(ids, positions, slots, starts, rows, decodes)
            own = qkv[(positions + 7 * ids) % sizes.context]  # each sequence has other content
            return kernels.rope_and_store(own, rope, pages, batch, norm), batch

        return pages, store
