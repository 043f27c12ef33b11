"""A test case for each kernel, on random inputs that are the same for every backend."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from shoal.kernels import (
    AttentionPattern,
    Batch,
    HeadNorm,
    Kernels,
    KVPages,
    LatentKeys,
    Packing,
    Quantised,
    Routing,
    SamplingRow,
    Weight,
)
from shoal.models.config import ModelConfig
from shoal.models.quantization.quantise import quantise

_PAGE_SIZE = 16
_FILTERS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1, 0, 0.9, 0), (1.3, 50, 0.8, 0.05)]

Spans = dict[int, range]  # the positions that each sequence has in a step


@dataclass(frozen=True)
class Sizes:
    """The dimensions of the test inputs. By default they are small, and no multiple of a tile."""

    hidden: int = 200
    intermediate: int = 136
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 32
    vocabulary: int = 1003
    rows: int = 7  # of activations
    context: int = 75
    latent: int = 24  # latent attention's rotary part is an eighth of this, rounded up to a pair
    has_far_pages: bool = False  # also try pages past 2^31 elements, in a pool of 8 GiB

    @classmethod
    def of(cls, model: ModelConfig, rows: int = 150, context: int = 700) -> Self:
        heads = (model.num_attention_heads, model.num_key_value_heads, model.head_dim)
        widths = (model.hidden_size, model.intermediate_size)
        latent = model.latent.rank if model.latent else cls.latent
        return cls(*widths, *heads, model.vocab_size, rows, context, latent)


def with_few_digits(values: Tensor) -> Tensor:
    """Rounded to eight bits, so that a kernel which multiplies in int16 has nothing to round."""
    unit = 2.0 ** math.frexp(values.abs().max())[1] / 256
    return (values / unit).round() * unit


class KernelCases:
    """Runs each kernel on seeded inputs: weights in `dtype`, activations rounded to `x_dtype`."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, sizes: Sizes, x_dtype: torch.dtype):
        self.kernels, self.dtype, self.sizes, self.x_dtype = kernels, dtype, sizes, x_dtype
        self.generator = torch.Generator().manual_seed(0)
        self.first_page = 0

    def embed(self) -> Tensor:
        ids = torch.arange(0, 900, 131, dtype=torch.int32, device=self.kernels.device)
        return self.kernels.embed(ids, self._weight(900))

    def linear(self, packing: Packing | None = None) -> Tensor:
        x = self._activations(self.sizes.hidden)
        weight = self._weight(self.sizes.intermediate, packing)
        bias = self._activations(weight.outputs)[0]
        return torch.cat([self.kernels.linear(rows, weight, bias) for rows in (x[:1], x)])

    def linear_batchings(self, packing: Packing | None = None) -> list[Tensor]:
        x = self._activations(self.sizes.hidden, 300)
        weight = self._weight(self.sizes.intermediate, packing)
        return [self.kernels.linear(x[-rows:], weight)[-1] for rows in (1, 2, 17, 128, 300)]

    def logits(self) -> Tensor:
        return self.kernels.logits(self._activations(self.sizes.hidden), self._weight(1003))

    def add_rms_norm(self) -> Tensor:
        hidden = self.sizes.hidden
        residual, update = self._random(self.sizes.rows, hidden), self._activations(hidden)
        normed = self.kernels.add_rms_norm(residual, update, self._random(hidden), 0.1)
        return torch.cat([residual, normed.float()])

    def add_layer_norm(self) -> Tensor:
        hidden = self.sizes.hidden
        residual, update = self._random(self.sizes.rows, hidden) + 3, self._activations(hidden)
        normed = self.kernels.add_layer_norm(residual, update, self._random(2, hidden), 0.1)
        return torch.cat([residual, normed.float()])

    def encoder_attention(self) -> Tensor:
        heads, dim, lengths = self.sizes.heads, self.sizes.head_dim, (1, self.sizes.context, 7)
        qkv = self._activations(3 * heads * dim, sum(lengths)).view(-1, 3, heads, dim)
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=qkv.device)
        return self.kernels.encoder_attention(qkv, starts, dim**-0.5)

    def swiglu(self) -> Tensor:
        return self.kernels.swiglu(self._activations(2 * self.sizes.intermediate))

    def geglu(self) -> Tensor:
        return self.kernels.geglu(self._activations(2 * self.sizes.intermediate))

    def rope_and_store(self) -> Tensor:
        norm = HeadNorm(self._random(2, self.sizes.head_dim), 0.1)
        pages, store = self._cache(sequences=2)
        queries, batch = store({1: range(3, 4), 0: range(9, 20)}, norm)
        page, offset = batch.slots // _PAGE_SIZE, batch.slots % _PAGE_SIZE
        cached = [half[page, :, offset] for half in (pages.keys, pages.values)]
        return torch.cat([each.flatten(0, 1).float() for each in (queries, *cached)])

    def attention(self, window: int | None = None) -> Tensor:
        end = self.sizes.context
        steps: list[Spans] = [
            {0: range(end - 2), 1: range(1), 2: range(5)},
            {0: range(end - 2, end - 1), 1: range(1, 2), 2: range(5, 23)},
            {0: range(end - 1, end)},
        ]
        return torch.cat(self._attend(steps, window))

    def attention_ragged(self) -> Tensor:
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
        """The last token by prefill, by a chunk, by decode alone, and by decode in a batch."""
        end, state = self.sizes.context, self.generator.get_state()
        rest = dict.fromkeys(range(1, self.sizes.rows), range(1))
        results = []
        for cut, others in ((0, {}), (end - 19, {}), (end - 1, {}), (end - 1, rest)):
            self.generator.set_state(state)
            steps = [{0: range(cut)}] * bool(cut) + [others | {0: range(cut, end)}]
            results.append(self._attend(steps, None)[-1][-1])
        return results

    def attention_far_pages(self) -> list[Tensor]:
        results, page_elements = [], self.sizes.kv_heads * _PAGE_SIZE * self.sizes.head_dim
        for elements in (0, 1 << 31):
            self.generator.manual_seed(0)
            self.first_page = math.ceil(elements / page_elements)
            results.append(torch.cat(self._attend([{0: range(20)}, {0: range(20, 21)}], None)))
        return results

    def latent_attention(self) -> Tensor:
        """Absorbing, caching and attending: a prefill, and then a decode."""
        kernels, sizes, device = self.kernels, self.sizes, self.kernels.device
        heads, latent, tokens = sizes.heads, sizes.latent, sizes.rows
        rotary = 2 * math.ceil(latent / 16)
        projected = self._activations(heads * (sizes.head_dim + rotary)).unflatten(1, (heads, -1))
        weight = self._weight(latent, None, heads, sizes.head_dim)
        absorbed = kernels.linear_by_head(projected, weight)
        compressed, rope = self._activations(latent + rotary), self._random(tokens, rotary).sin()
        keys = LatentKeys(self._random(latent), 0.1, is_interleaved=True)
        pattern = AttentionPattern.of([0] * heads, latent**-0.5, device)
        pages = kernels.new_latent_pages(tokens, _PAGE_SIZE, latent, rotary)
        every, results = torch.arange(tokens, dtype=torch.int32, device=device), []
        for span in (slice(tokens - 1), slice(tokens - 1, tokens)):
            own = every[span].clone()
            starts = own.new_tensor([0, len(own)])
            batch = Batch(own, own, own, starts, every[None], int(len(own) == 1))
            parts = (projected[span].clone(), absorbed[span].clone(), compressed[span].clone())
            queries = kernels.store_latent(*parts, keys, rope, pages, batch)
            results.append(kernels.attention(queries, pages, pattern, batch))
        return torch.cat(results)

    def route(self) -> Tensor:
        """As Qwen3-MoE does, and as DeepSeek-V3 does."""
        logits, plain = self._random(self.sizes.rows, 256), Routing(chosen=8)
        bias = self._random(256) / 4
        grouped = replace(plain, is_sigmoid=True, bias=bias, groups=8, kept_groups=4, judges=2)
        results = (self.kernels.route(logits, rule) for rule in (plain, grouped))
        return torch.cat([part.float() for result in results for part in result])

    def tally(self) -> Tensor:
        logits, rule = self._random(self.sizes.rows, 40), Routing(chosen=3)
        ids, totals = logits.topk(3).indices.int(), torch.zeros_like(logits[:2])
        self.kernels.tally(logits, ids, rule, ids.new_tensor([len(ids) - 1]), totals)
        table = (self._random(40, 2) * 9).int()
        return torch.cat([totals.flatten(), self.kernels.look_up(ids, table).flatten()])[None]

    def experts(self, packing: Packing | None = None) -> Tensor:
        kernels, x, count = self.kernels, self._activations(self.sizes.hidden), 5
        shares = torch.rand(len(x), count, generator=self.generator).to(kernels.device)
        rows, starts, places = kernels.dispatch(x, shares.argsort()[:, :2].int(), count)
        weight = self._weight(self.sizes.head_dim, packing, count)
        results = kernels.grouped_linear(rows, weight, starts)
        shared = self._activations(self.sizes.head_dim)
        return kernels.combine(results, places, shares[:, :2].contiguous(), shared)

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
        values = with_few_digits(self._random(rows or self.sizes.rows, width))
        return values.to(self.x_dtype).to(self.kernels.dtype)

    def _logits(self) -> Tensor:
        return self._random(len(_FILTERS), self.sizes.vocabulary) * 4

    def _weight(
        self, outputs: int, packing: Packing | None = None, count: int = 1, inputs: int = 0
    ) -> Weight:
        inputs = inputs or self.sizes.hidden
        weight = self.kernels.new_weight(outputs, inputs, packing or self.dtype, count)
        for matrix in range(count):
            values = torch.randn(outputs, inputs, generator=self.generator) / inputs**0.5
            values = with_few_digits(values).to(self.dtype)
            rows = self._codes(values, packing) if packing else values
            self.kernels.write_weight(weight, 0, rows.to(self.kernels.device), matrix)
            if weight.order is not None:
                weight.order[matrix] = torch.randperm(inputs, generator=self.generator)
        return weight

    def _codes(self, values: Tensor, packing: Packing) -> Quantised:
        """On the host, so that every device gets the same. Nothing rounds to 4-bit floats."""
        if not packing.is_fp4:
            return quantise(values, packing)
        draw = partial(torch.randint, dtype=torch.uint8, generator=self.generator)
        shape = (len(values), packing.groups(values.shape[1]))
        if packing.kind == "mxfp4":
            return Quantised(packing, draw(16, values.shape), draw(120, 124, shape))
        return Quantised(
            packing, draw(16, values.shape), draw(60, shape), row_scales=values[:, 0].float()
        )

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
        self, sequences: int, rotary: int | None = None
    ) -> tuple[KVPages, Callable[[Spans, HeadNorm | None], tuple[Tensor, Batch]]]:
        """Pages full of NaN, and a function that stores a step's tokens in them."""
        sizes, kernels = self.sizes, self.kernels
        qkv = self._activations((sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim, sizes.context)
        angles = (
            torch.rand(sizes.context, (rotary or sizes.head_dim) // 2, generator=self.generator) * 7
        )
        rope = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)
        count = sequences * math.ceil(sizes.context / _PAGE_SIZE)
        first = self.first_page
        table = first + torch.randperm(count, generator=self.generator).view(sequences, -1)
        pages = kernels.new_pages(first + count, sizes.kv_heads, _PAGE_SIZE, sizes.head_dim)
        if pages.key_scales is None or pages.value_scales is None:
            pages.keys[first:] = pages.values[first:] = torch.nan
        else:
            pages.key_scales[first:] = pages.value_scales[first:] = torch.nan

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
