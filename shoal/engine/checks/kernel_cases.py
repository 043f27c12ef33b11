"""A test case for each kernel, on random inputs that are the same for every backend."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from shoal.kernels import (
    AttentionPattern,
    Batch,
    HeadNorm,
    Kernels,
    KVPages,
    LatentKeys,
    LatentLayer,
    Packing,
    Quantised,
    Routing,
    SamplingRow,
    Weight,
)
from shoal.kernels.arguments import Dispatch
from shoal.kernels.pages import KV_DTYPE
from shoal.models.config import ModelConfig
from shoal.models.quantization.gguf_blocks import random_rows
from shoal.models.quantization.quantise import quantise

_WRITTEN_ROWS = 4096  # of a weight at a time, to bound memory
_FILTERS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1, 0, 0.9, 0), (1.3, 50, 0.8, 0.05)]

Spans = dict[int, range]  # the positions that each sequence has in a step
Rowwise = Callable[[Tensor], Tensor]  # takes the numbers of some rows of input

_EXPANDED_LENGTH = 300
_EXPANDED_STEPS: list[Spans] = [
    {0: range(70), 1: range(2), 2: range(65)},
    {1: range(2, 3), 0: range(70, _EXPANDED_LENGTH), 2: range(65, 95)},
]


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
    page_size: int = 16
    batches: tuple[int, ...] = ()  # a matmul's numbers of rows, which repeat after `rows`
    period: int = 257  # outputs after which a weight repeats, so that a large one is quick to check
    # Of attention.
    rotary: int | None = None
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    has_head_norm: bool = False

    @property
    def crowd(self) -> int:
        """Enough decoding sequences that a GPU splits no context, if there are so many rows."""
        return min(self.rows, max(40, 320 // self.kv_heads))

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

    def __init__(
        self,
        kernels: Kernels,
        dtype: torch.dtype,
        sizes: Sizes,
        x_dtype: torch.dtype,
        *,
        is_reference: bool = False,  # if so, it holds and computes repeats only once
    ) -> None:
        self.kernels, self.dtype, self.sizes, self.x_dtype = kernels, dtype, sizes, x_dtype
        self.generator = torch.Generator().manual_seed(0)
        self.first_page, self._is_reference = 0, is_reference

    def embed(self, rows: int = 900, packing: Packing | None = None) -> Tensor:
        ids = torch.arange(rows - 1, -1, -(rows // 7 + 1), dtype=torch.int32)
        if self._is_reference:
            ids, rows = ids % self._period(rows), self._period(rows)
        return self.kernels.embed(ids.to(self.kernels.device), self.weight(rows, packing))

    def linear(self, packing: Packing | None = None, has_bias: bool = True) -> Tensor:
        return self._in_batches(self._linear(packing, has_bias))

    def linear_batchings(
        self, packing: Packing | None = None, has_bias: bool = False
    ) -> list[Tensor]:
        return self._batchings(self._linear(packing, has_bias))

    def lora(self, **options: Any) -> Tensor:
        run = self._lora(**options)
        whole = torch.cat([run(self._last_rows(n)).cpu() for n in (1, 2 * self.sizes.rows)])
        return whole if whole.shape[1] >= 16 else whole.view(1, -1)  # as in `_in_batches`

    def lora_batchings(self, **options: Any) -> list[Tensor]:
        return self._batchings(self._lora(**options))

    def logits(self, packing: Packing | None = None) -> Tensor:
        return self._in_batches(self._head(packing))

    def logits_batchings(self, packing: Packing | None = None) -> list[Tensor]:
        return self._batchings(self._head(packing))

    def replay(self) -> Tensor:
        """A recorded step, on another input than it was recorded with."""
        kernels, sizes = self.kernels, self.sizes
        x, weight = self._activations(sizes.hidden), self.weight(sizes.intermediate)
        gains = self._random(sizes.intermediate)
        step = kernels.record(
            lambda: kernels.add_rms_norm(kernels.linear(x, weight), None, gains, 0.1)
        )
        x.copy_(self._activations(sizes.hidden))
        return step()

    def add_rms_norm(self) -> Tensor:
        hidden = self.sizes.hidden
        residual, update = self._random(self.sizes.rows, hidden), self._activations(hidden)
        norm = partial(self.kernels.add_rms_norm, weight=self._random(hidden), epsilon=0.1)
        normed = (norm(residual, update), norm(residual, None), norm(update, None))
        return torch.cat([residual, *(each.float() for each in normed)])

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
        page, offset = batch.slots // self.sizes.page_size, batch.slots % self.sizes.page_size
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
        count, context = self.sizes.crowd, self.sizes.context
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
        rest = dict.fromkeys(range(1, self.sizes.crowd), range(1))
        results = []
        for cut, others in ((0, {}), (end - 19, {}), (end - 1, {}), (end - 1, rest)):
            self.generator.set_state(state)
            steps = [{0: range(cut)}] * bool(cut) + [others | {0: range(cut, end)}]
            results.append(self._attend(steps, None)[-1][-1])
        return results

    def attention_far_pages(self) -> list[Tensor]:
        sizes, results = self.sizes, []
        page_elements = sizes.kv_heads * sizes.page_size * sizes.head_dim
        for elements in (0, 1 << 31):
            self.generator.manual_seed(0)
            self.first_page = math.ceil(elements / page_elements)
            results.append(torch.cat(self._attend([{0: range(20)}, {0: range(20, 21)}], None)))
        return results

    def latent_attention(
        self,
        value_dim: int | None = None,
        last: int = 1,
        attend: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """Absorbing, caching and attending: a prefill, and then a step of the `last` tokens."""
        kernels, sizes, device = self.kernels, self.sizes, self.kernels.device
        heads, latent, tokens = sizes.heads, sizes.latent, sizes.rows
        rotary = sizes.rotary or 2 * math.ceil(latent / 16)
        projected = self._activations(heads * (sizes.head_dim + rotary)).unflatten(1, (heads, -1))
        weight = self.weight(latent, None, heads, sizes.head_dim)
        value_up = self.weight(value_dim, None, heads, latent) if value_dim else None
        compressed, rope = self._activations(latent + rotary), self._random(tokens, rotary).sin()
        keys = LatentKeys(self._random(latent), 0.1, is_interleaved=True)
        pattern = AttentionPattern.of([0] * heads, latent**-0.5, device)
        pages = kernels.new_latent_pages(tokens, sizes.page_size, latent, rotary)
        every, results = torch.arange(tokens, dtype=torch.int32, device=device), []
        for span in (slice(tokens - last), slice(tokens - last, tokens)):
            own = every[span].clone()
            starts = own.new_tensor([0, len(own)])
            batch = Batch(own, own, own, starts, every[None], int(len(own) == 1))
            asking = projected[span].clone()
            parts = (asking, kernels.linear_by_head(asking, weight), compressed[span].clone())
            queries = kernels.store_latent(*parts, keys, rope, pages, batch)
            mixed = (attend or kernels.attention)(queries, pages, pattern, batch)
            if value_up:
                mixed = kernels.linear_by_head(mixed.unflatten(1, (heads, -1)), value_up)
            results.append(mixed.flatten(1))
        return torch.cat(results)

    def latent_prefill(self, value_dim: int | None = None) -> Tensor:
        """Steps that a GPU expands: new prompts, then a chunk in two rounds beside short turns."""
        kernels, sizes, device = self.kernels, self.sizes, self.kernels.device
        heads, latent, plain, length = sizes.heads, sizes.latent, sizes.head_dim, _EXPANDED_LENGTH
        rotary, value_dim = sizes.rotary or 8 * math.ceil(latent / 64), value_dim or plain
        projected = self._activations(heads * (plain + rotary), length).unflatten(1, (heads, -1))
        compressed = self._activations(latent + rotary, length)
        layer = LatentLayer(
            self.weight(latent, None, heads, plain),
            self.weight(value_dim, None, heads, latent),
            LatentKeys(self._random(latent), 0.1, is_interleaved=True),
            self._random(length, rotary).sin(),
            AttentionPattern.of([0] * heads, (plain + rotary) ** -0.5, device),
        )
        count = 3 * math.ceil(length / sizes.page_size)
        table = torch.randperm(count, generator=self.generator).view(3, -1)
        pages = kernels.new_latent_pages(count, sizes.page_size, latent, rotary)
        (pages.keys if pages.key_scales is None else pages.key_scales).fill_(torch.nan)
        usual, results = kernels.expansion_bytes, []
        two_blocks = 256 * heads * (plain + rotary + value_dim) * KV_DTYPE.itemsize
        kernels.expansion_bytes = min(usual, two_blocks)
        try:
            for spans in _EXPANDED_STEPS:
                batch = self._batch(spans, table)
                rows = (batch.positions + 7 * batch.token_ids) % length
                inputs = (projected[rows], compressed[rows], layer, pages, batch)
                results.append(kernels.latent_attention(*inputs))
        finally:
            kernels.expansion_bytes = usual
        return torch.cat(results)

    def latent_batchings(self, value_dim: int | None = None) -> list[Tensor]:
        """The last token by decode, by a short chunk and by a long one."""
        results = []
        for last in (1, 3, self.sizes.rows - 1):
            self.generator.manual_seed(0)
            results.append(self.latent_attention(value_dim, last)[-1])
        return results

    def route(self) -> Tensor:
        """As Qwen3-MoE does, and as DeepSeek-V3 and V4 do."""
        plain = Routing(chosen=8)
        grouped = replace(plain, is_sigmoid=True, groups=8, kept_groups=4, judges=2)
        biased = (grouped, replace(plain, is_root_softplus=True))
        return torch.cat([self.route_by(plain), *(self.route_by(r, has_bias=True) for r in biased)])

    def route_by(
        self, rule: Routing, experts: int = 256, has_bias: bool = False, has_gains: bool = False
    ) -> Tensor:
        logits, (bias, gains) = self._random(self.sizes.rows, experts), self._random(2, experts) / 4
        bias, gains = bias.clone(), gains.exp()  # aligned, as a model's are
        rule = replace(rule, bias=bias if has_bias else None, gains=gains if has_gains else None)
        return torch.cat([part.float() for part in self.kernels.route(logits, rule)])

    def tally(self, rule: Routing | None = None, experts: int = 40) -> Tensor:
        logits, rule = self._random(self.sizes.rows, experts), rule or Routing(chosen=3)
        ids, totals = logits.topk(rule.chosen).indices.int(), torch.zeros_like(logits[:2])
        self.kernels.tally(logits, ids, rule, ids.new_tensor([len(ids) - 1]), totals)
        table = (self._random(experts, 2) * 9).int()
        return torch.cat([totals.flatten(), self.kernels.look_up(ids, table).flatten()])[None]

    def experts(self, **options: Any) -> Tensor:
        return self._in_batches(self._experts(**options))

    def experts_batchings(self, **options: Any) -> list[Tensor]:
        return self._batchings(self._experts(**options))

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

    def _linear(self, packing: Packing | None, has_bias: bool) -> Rowwise:
        x, weight = self._activations(self.sizes.hidden), self.weight(self._outputs, packing)
        bias = self._by_output(1)[0] if has_bias else None
        return lambda rows: self.kernels.linear(x[rows], weight, bias)

    def _lora(
        self,
        widths: tuple[int, ...] = (136, 24, 5),
        slots: int = 3,
        rank: int = 21,
        is_by_head: bool = False,  # if so, each part has its own inputs
    ) -> Rowwise:
        """Up to three adapters, of different ranks. The second leaves the first part as it is."""
        kernels, inputs, parts = self.kernels, self.sizes.hidden, len(widths)
        stack = kernels.new_lora(slots, rank, inputs, widths, kernels.lora_dtype(self.dtype))
        ranks = (rank, math.ceil(rank / 2), 1)[:slots]
        for slot, own in enumerate(ranks):
            for part in range(slot == 1 and parts > 1, parts):
                shapes = ((1, own, inputs), (own, widths[part]))
                a, b = (with_few_digits(self._random(*shape)) for shape in shapes)
                stack.write(
                    slot, slice(part, part + 1), a, b, (1 + part % 3) / (own * inputs) ** 0.5
                )
        x, base = map(self._activations, (inputs * (parts if is_by_head else 1), sum(widths)))
        chosen = (torch.arange(len(x), 0, -1) % (len(ranks) + 1) - 1).int().to(kernels.device)

        def run(rows: Tensor) -> Tensor:
            out, own = base[rows], x[rows].view(len(rows), -1, inputs)
            kernels.add_lora(own.expand(-1, parts, -1), stack, chosen[rows], out)
            return out

        return run

    def _head(self, packing: Packing | None) -> Rowwise:
        x, weight = self._activations(self.sizes.hidden), self.weight(self._outputs, packing)
        return lambda rows: self.kernels.logits(x[rows], weight)

    def _experts(
        self,
        packing: Packing | None = None,
        has_bias: bool = False,
        count: int = 5,
        chosen: int = 2,
        is_shard: bool = False,  # if so, some choices are of no expert here
    ) -> Rowwise:
        kernels, x = self.kernels, self._activations(self.sizes.hidden)
        shares = torch.rand(len(x), count + is_shard, generator=self.generator)
        ids, shares = (t[:, :chosen].to(kernels.device) for t in (shares.argsort().int(), shares))
        weight, shared = self.weight(self._outputs, packing, count), self._by_output(len(x))
        bias = self._by_output(count) if has_bias else None

        def run(rows: Tensor) -> Tensor:
            sent, starts, places = kernels.dispatch(x[rows], ids[rows].contiguous(), count)
            results = kernels.grouped_linear(sent, weight, starts, bias)
            rest = (shares[rows].contiguous(), shared[rows])
            if is_shard:
                return kernels.combine_held(Dispatch(results, starts, places), *rest)
            return kernels.combine(results, places, *rest)

        return run

    def _in_batches(self, run: Rowwise) -> Tensor:
        """Of a large batch, only rows at even intervals."""
        sizes, results = self.sizes, []
        if self._is_reference:
            distinct = run(self._last_rows(sizes.rows))
            run = distinct[:, torch.arange(sizes.intermediate) % self._outputs].__getitem__
        for count in sizes.batches or (1, sizes.rows):
            stride = count // sizes.rows | 1
            results.append(run(self._last_rows(count))[(count - 1) % stride :: stride].cpu())
        whole = torch.cat(results)
        # A few outputs may all be near zero, which would magnify their relative error.
        return whole if sizes.intermediate >= 16 else whole.view(1, -1)

    def _batchings(self, run: Rowwise) -> list[Tensor]:
        counts = self.sizes.batches or (1, 2, 17, 128, 300)
        return [run(self._last_rows(count))[-1].clone() for count in counts]

    def _last_rows(self, count: int) -> Tensor:
        return (torch.arange(-count, 0) % self.sizes.rows).to(self.kernels.device)

    @property
    def _outputs(self) -> int:
        """That a matmul computes."""
        outputs = self.sizes.intermediate
        return self._period(outputs) if self._is_reference else outputs

    def _period(self, outputs: int) -> int:
        return min(self.sizes.period, outputs)

    def _by_output(self, rows: int) -> Tensor:
        distinct = self._activations(self._period(self._outputs), rows)
        columns = torch.arange(self._outputs, device=distinct.device) % distinct.shape[1]
        return distinct.index_select(1, columns)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.kernels.device)

    def _activations(self, width: int, rows: int | None = None) -> Tensor:
        values = with_few_digits(self._random(rows or self.sizes.rows, width))
        return values.to(self.x_dtype).to(self.kernels.dtype)

    def _logits(self) -> Tensor:
        return self._random(len(_FILTERS), self.sizes.vocabulary) * 4

    def weight(
        self, outputs: int, packing: Packing | None = None, count: int = 1, inputs: int = 0
    ) -> Weight:
        inputs = inputs or self.sizes.hidden
        weight = self.kernels.new_weight(outputs, inputs, packing or self.dtype, count)
        period, device = self._period(outputs), self.kernels.device
        values = torch.randn(period, inputs, generator=self.generator) / inputs**0.5
        values = with_few_digits(values).to(self.dtype)
        rows = (self._codes(values, packing) if packing else values).to(device)
        for matrix in range(count):  # each has the same rows, in another order
            numbers = (torch.arange(outputs, device=device) + matrix) % period
            for first in range(0, outputs, _WRITTEN_ROWS):
                part = _select(rows, numbers[first : first + _WRITTEN_ROWS])
                self.kernels.write_weight(weight, first, part, matrix)
            if weight.order is not None:
                weight.order[matrix] = torch.randperm(inputs, generator=self.generator)
        return weight

    def _codes(self, values: Tensor, packing: Packing) -> Quantised:
        """On the host, so that every device gets the same. Nothing rounds to 4-bit floats."""
        if packing.gguf:
            return random_rows(packing, len(values), values.shape[1], self.generator)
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
        scale, window = sizes.head_dim**-0.5, window or sizes.window
        pattern = AttentionPattern.of(kv_head_of, scale, self.kernels.device, window)
        sinks = self._random(sizes.heads) * 2 if sizes.has_sinks else None
        return replace(pattern, sinks=sinks, soft_cap=sizes.soft_cap)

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
        rotary, page_size = rotary or sizes.rotary or sizes.head_dim, sizes.page_size
        angles = torch.rand(sizes.context, rotary // 2, generator=self.generator) * 7
        usual = HeadNorm(self._random(2, sizes.head_dim), 0.1) if sizes.has_head_norm else None
        rope = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)
        count = sequences * math.ceil(sizes.context / page_size)
        first = self.first_page
        table = first + torch.randperm(count, generator=self.generator).view(sequences, -1)
        pages = kernels.new_pages(first + count, sizes.kv_heads, page_size, sizes.head_dim)
        if pages.key_scales is None or pages.value_scales is None:
            pages.keys[first:] = pages.values[first:] = torch.nan
        else:
            pages.key_scales[first:] = pages.value_scales[first:] = torch.nan

        def store(spans: Spans, norm: HeadNorm | None) -> tuple[Tensor, Batch]:
            batch = self._batch(spans, table)
            own = qkv[(batch.positions + 7 * batch.token_ids) % sizes.context]
            return kernels.rope_and_store(own, rope, pages, batch, norm or usual), batch

        return pages, store

    def _batch(self, spans: Spans, table: Tensor) -> Batch:
        """A token's id is its sequence's number, by which each sequence can have other content."""
        page_size = self.sizes.page_size
        owners, positions = torch.tensor([(s, p) for s, span in spans.items() for p in span]).T
        slots = table[owners, positions // page_size] * page_size + positions % page_size
        starts = torch.tensor(list(accumulate(map(len, spans.values()), initial=0)))
        decodes = int((starts.diff() == 1).int().cumprod(0).sum())
        columns = (owners, positions, slots, starts, table[list(spans)])
        ids, positions, slots, starts, rows = (c.int().to(self.kernels.device) for c in columns)
        return Batch(ids, positions, slots, starts, rows, decodes)


def _select(rows: Tensor | Quantised, numbers: Tensor) -> Tensor | Quantised:
    if isinstance(rows, Tensor):
        return rows[numbers]
    parts = {name: part[numbers] for name, part in vars(rows).items() if isinstance(part, Tensor)}
    return Quantised(rows.packing, **parts)
