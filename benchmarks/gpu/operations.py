"""Single operations at real sizes, beside torch's own and the device's measured ceilings."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from gpu.shapes import Setup
from gpu.timer import Ceilings, Work, seconds, seconds_in_a_graph
from shoal.engine.checks.findings import Finding, Verdict
from shoal.kernels import (
    KV_DTYPES,
    AttentionPattern,
    Batch,
    Format,
    LatentKeys,
    LatentLayer,
    Recurrence,
    SamplingRow,
    StatePages,
    Weight,
    choose_kernels,
)
from shoal.kernels.weights import MXFP4, NVFP4, Packing
from shoal.models.quantization.quantise import PACKINGS

_COPIES = 4  # of a weight, which take turns, so that none is read from the L2 cache
_PAGE_SIZE = 16
_PACKINGS = PACKINGS | {"fp8 in blocks": Packing("fp8", 128), "mxfp4": MXFP4, "nvfp4": NVFP4}


def measure(setup: Setup) -> Iterator[Finding]:
    timed, shape = Operations(setup), setup.shape
    crowd, prefill, long = max(shape.batches), shape.prefill_tokens, shape.long_tokens
    rows: dict[str, Callable[[], tuple[Verdict, str]]] = {}
    for name, form in ({"bf16": timed.kernels.dtype} | _PACKINGS).items():
        for tokens in (1, prefill):
            rows[f"linear, {tokens} rows: {name}"] = partial(timed.linear, form, tokens)
    for tokens in (1, crowd, prefill):
        rows[f"experts: {tokens} tokens"] = partial(timed.experts, tokens)
    decodes = [(crowd, 1, shape.context_tokens), (1, 1, long)]
    steps = [*decodes, (1, shape.context_tokens // 8 + 1, long), (1, prefill, prefill)]
    for kind, own in (("float16", steps), ("fp8", decodes)):
        for step in own:
            name = "attention: {} x {} tokens, of {}, {} KV".format(*step, kind)
            rows[name] = partial(timed.attention, *step, kind)
    rows[f"latent attention: {prefill} tokens"] = partial(timed.latent_prefill, prefill)
    for form in ("delta", "kimi", "mamba"):
        rows[f"scan, {prefill} tokens: {form}"] = partial(timed.scan, form, prefill)
    for tokens in (1, crowd):
        rows[f"sample, top-k and top-p: {tokens} rows"] = partial(timed.sample, tokens)
    yield from (Finding.of(name, row) for name, row in rows.items())


class Operations:
    """Times each in a graph, with its usual tile, and then what torch would do with 16 bits."""

    def __init__(self, setup: Setup) -> None:
        self._model, self._mixture = setup.shape.model, setup.shape.others["Qwen3-30B-A3B"]
        self.kernels, self._exact = (
            choose_kernels(setup.config(exact=exact), setup.platform, torch.bfloat16)
            for exact in (False, True)
        )
        self._ceilings = Ceilings(self.kernels)

    def linear(self, form: Format, tokens: int) -> tuple[Verdict, str]:
        """An MLP's fused gate and up projections."""
        shape = (2 * self._model["intermediate_size"], self._model["hidden_size"])
        x = self._random(tokens, shape[1])
        weights = [self._weight(*shape, form) for _ in range(_COPIES)]
        ours = [partial(self.kernels.linear, x, weight) for weight in weights]
        others = {"torch": [partial(F.linear, x, self._random(*shape)) for _ in weights]}
        if weights[0].packing == Packing("fp8", fp8_activations=True):
            others["torch's FP8"] = [partial(_scaled_mm, x, weight) for weight in weights]
        read = sum(part.nbytes for part in self.kernels.matrix_memory(weights[0], 0))
        return self._compare(ours, others, read, 2 * tokens * math.prod(shape))

    def experts(self, tokens: int) -> tuple[Verdict, str]:
        """Qwen3-30B-A3B's gate and up projections."""
        model, kernels = self._mixture, self.kernels
        count, chosen = model["num_experts"], model["num_experts_per_tok"]
        shape = (2 * model["moe_intermediate_size"], model["hidden_size"])
        weight, x = (
            self._weight(*shape, kernels.dtype, count),
            self._random(tokens * chosen, shape[1]),
        )
        choices = torch.rand(_COPIES, tokens, count).topk(chosen).indices.flatten(1)
        sizes = F.one_hot(choices, count).sum(dim=1)
        routings = [F.pad(each.cumsum(0), (1, 0)).int().to(x.device) for each in sizes]
        ours = [partial(kernels.grouped_linear, x, weight, starts) for starts in routings]
        matrices, others = weight.data.view(count, *shape).mT, {}
        if kernels.name.startswith("triton (cuda 90"):  # elsewhere it may read the routing back
            others["torch"] = [partial(F.grouped_mm, x, matrices, offs=s[1:]) for s in routings]
        read = weight.data.nbytes * float((sizes > 0).float().mean())
        return self._compare(ours, others, read, 2 * len(x) * math.prod(shape))

    def attention(
        self, sequences: int, tokens: int, context: int, kind: str
    ) -> tuple[Verdict, str]:
        """The last `tokens` of each sequence's context. Torch's cache has no pages."""
        heads, kv_heads = self._model["num_attention_heads"], self._model["num_key_value_heads"]
        kernels, width = self.kernels, self._model["head_dim"]
        batch, kernels.kv_dtype = self._batch(sequences, tokens, context), KV_DTYPES[kind]
        pages = kernels.new_pages(batch.page_table.numel(), kv_heads, _PAGE_SIZE, width)
        for part in pages.parts:
            part.normal_() if part.is_floating_point() else part.random_(64)
        kv_head_of = [head * kv_heads // heads for head in range(heads)]
        pattern = AttentionPattern.of(kv_head_of, width**-0.5, kernels.device)
        queries = self._random(sequences * tokens, heads, width).half()
        ours = partial(kernels.attention, queries, pages, pattern, batch)

        cache = self._random(2, sequences, kv_heads, context, width).half()
        inputs = (queries.view(sequences, tokens, heads, width).transpose(1, 2), *cache)
        mask = causal_lower_right(tokens, context) if tokens > 1 else None
        theirs = partial(F.scaled_dot_product_attention, *inputs, mask, enable_gqa=True)
        read = sum(part.nbytes for part in pages.parts)
        operations = 4 * queries.numel() * (context - tokens / 2)
        return self._compare([ours] * _COPIES, {"torch": [theirs] * _COPIES}, read, operations)

    def latent_prefill(self, tokens: int) -> tuple[Verdict, str]:
        """A quarter of DeepSeek-V3's heads, with the up-projections. Torch gets expanded keys."""
        kernels, heads = self.kernels, self._model["num_attention_heads"]
        plain, batch = self._model["head_dim"], self._batch(1, tokens, tokens)
        latent, rotary, kernels.kv_dtype = 4 * plain, plain // 2, KV_DTYPES["float16"]
        layer = LatentLayer(
            self._weight(latent, plain, kernels.dtype, heads),
            self._weight(plain, latent, kernels.dtype, heads),
            LatentKeys(self._random(latent).float() / latent, 1e-6, is_interleaved=True),
            self._random(tokens, rotary).float().sin(),
            AttentionPattern.of([0] * heads, 1 / plain, kernels.device),
        )
        pages = kernels.new_latent_pages(batch.page_table.numel(), _PAGE_SIZE, latent, rotary)
        queries = self._random(tokens, heads, plain + rotary)
        inputs = (queries, self._random(tokens, latent + rotary), layer, pages, batch)
        expanded = [self._random(1, heads, tokens, plain + r) for r in (rotary, rotary, 0)]
        others = {
            "torch": [partial(F.scaled_dot_product_attention, *expanded, is_causal=True)],
            "the absorbed form": [partial(self._exact.latent_attention, *inputs)],
        }
        operations = heads * tokens * (tokens * (2 * plain + rotary) + 4 * plain * latent)
        return self._compare([partial(kernels.latent_attention, *inputs)], others, 0, operations)

    def scan(self, form: str, tokens: int) -> tuple[Verdict, str]:
        """A recurrent layer's prefill. Torch has no such operation."""
        heads, width = self._model["num_attention_heads"], self._model["head_dim"]
        device, rates = self.kernels.device, width if form == "kimi" else 1
        inputs = [self._random(tokens, heads, size) for size in (width, width, width, rates, 1)]
        bias, decay = self._random(heads * rates).float(), self._random(heads).float()
        owners = torch.arange(heads, dtype=torch.int32, device=device)
        rule = Recurrence(owners, decay - 2, bias, decay if form == "mamba" else None)
        state = StatePages(torch.zeros(2, 2, heads * width * width // 2, device=device), 0)
        batch = self._batch(1, tokens, tokens)
        # It reads no state, and writes one to the table's only page.
        batch = replace(batch, page_table=batch.positions.new_tensor([[2, 2, 0]]))
        gates = (inputs[3], None if form == "mamba" else inputs[4])
        ours, exact = (
            [partial(kernels.scan, inputs[:3], *gates, rule, state, batch)]
            for kernels in (self.kernels, self._exact)
        )
        moved = sum(each.nbytes for each in inputs) + inputs[2].nbytes
        return self._compare(ours, {"token by token": exact}, moved, 0)

    def sample(self, tokens: int) -> tuple[Verdict, str]:
        """Neither is in a graph, as in the engine."""
        logits = self._random(tokens, self._model["vocab_size"]).float() * 3
        settings = [SamplingRow(1, 50, 0.9, 0, 0.5)] * tokens

        def theirs() -> Tensor:
            values, ids = logits.topk(50)
            shares = values.softmax(dim=1)
            kept = shares.masked_fill(shares.cumsum(1) - shares > 0.9, 0)
            return ids.gather(1, kept.multinomial(1))

        ours = seconds(self.kernels, partial(self.kernels.sample, logits, settings))
        others = {"torch": seconds(self.kernels, theirs)}
        return self._ceilings.describe(ours, others, logits.nbytes, 0)

    def _compare(
        self,
        ours: Sequence[Work],
        others: Mapping[str, Sequence[Work]],
        read: float,
        operations: float,
    ) -> tuple[Verdict, str]:
        timed = partial(seconds_in_a_graph, self.kernels)
        times = {name: timed(works) for name, works in others.items()}
        return self._ceilings.describe(timed(ours), times, read, operations)

    def _batch(self, sequences: int, tokens: int, context: int) -> Batch:
        positions = torch.arange(context - tokens, context).repeat(sequences)
        table = torch.randperm(sequences * math.ceil(context / _PAGE_SIZE)).view(sequences, -1)
        owners = torch.arange(sequences).repeat_interleave(tokens)
        slots = table[owners, positions // _PAGE_SIZE] * _PAGE_SIZE + positions % _PAGE_SIZE
        columns = (owners, positions, slots, torch.arange(sequences + 1) * tokens, table)
        on_device = (column.int().to(self.kernels.device) for column in columns)
        return Batch(*on_device, sequences * (tokens == 1))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.kernels.dtype, device=self.kernels.device)

    def _weight(self, outputs: int, inputs: int, form: Format, count: int = 1) -> Weight:
        """On zeros, a GPU would run misleadingly fast."""
        weight = self.kernels.new_weight(outputs, inputs, form, count)
        if weight.scales is None:
            weight.data.normal_()
            return weight
        weight.data.random_(255)
        weight.data.masked_fill_(weight.data == 127, 0)  # which is NaN in e4m3
        weight.scales.fill_(0x38383838)  # a small scale, in every format
        if weight.row_scales is not None:
            weight.row_scales.fill_(1)
        return weight


def _scaled_mm(x: Tensor, weight: Weight) -> Tensor:
    """It gets its activations rounded by Shoal's kernel."""
    from shoal.kernels.triton.activations import round_rows

    codes, scales = round_rows(x, torch.float8_e4m3fn)
    columns = (weight.data.view(codes.dtype).T, scales[:, None], weight.scales.view(torch.float32))
    return torch._scaled_mm(codes, *columns, out_dtype=x.dtype, use_fast_accum=True)
