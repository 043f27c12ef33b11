"""Single operations at Llama's sizes, beside torch's own and the device's measured ceilings."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from gpu.shapes import Setup
from shoal.engine.checks.findings import Finding, Verdict
from shoal.kernels import AttentionPattern, Batch, Format, SamplingRow, Weight, choose_kernels
from shoal.kernels.weights import MXFP4, NVFP4, Packing
from shoal.models.quantization.quantise import PACKINGS
from shoal.tools.ceilings import arithmetic_rate, memory_bandwidth

_COPIES = 4  # of a weight, which take turns, so that none is read from the L2 cache
_PAGE_SIZE = 16
_PACKINGS = PACKINGS | {"fp8 in blocks": Packing("fp8", 128), "mxfp4": MXFP4, "nvfp4": NVFP4}

Work = Callable[[], Tensor]


def measure(setup: Setup) -> Iterator[Finding]:
    timer, shape = Timer(setup), setup.shape
    rows: dict[str, Callable[[], tuple[Verdict, str]]] = {}
    for name, form in ({"bf16": timer.kernels.dtype} | _PACKINGS).items():
        for tokens in (1, shape.prefill_tokens):
            rows[f"linear, {tokens} rows: {name}"] = partial(timer.linear, form, tokens)
    for sequences, tokens, context in (
        (max(shape.batches), 1, shape.context_tokens),
        (1, 1, shape.long_tokens),
        (1, shape.context_tokens // 8 + 1, shape.long_tokens),
        (1, shape.prefill_tokens, shape.prefill_tokens),
    ):
        name = f"attention: {sequences} x {tokens} tokens, of {context}"
        rows[name] = partial(timer.attention, sequences, tokens, context)
    for tokens in (1, max(shape.batches)):
        rows[f"sample, top-k and top-p: {tokens} rows"] = partial(timer.sample, tokens)
    yield from (Finding.of(name, row) for name, row in rows.items())


class Timer:
    """Times an operation in a graph, and then what torch would do for it with 16-bit floats."""

    def __init__(self, setup: Setup) -> None:
        self._platform, self._model = setup.platform, setup.shape.model
        self.kernels = choose_kernels(setup.config(), setup.platform, torch.bfloat16)
        self._bandwidth = memory_bandwidth(setup.platform)
        self._rate = arithmetic_rate(setup.platform, self.kernels.dtype)

    def linear(self, form: Format, tokens: int) -> tuple[Verdict, str]:
        """An MLP's fused gate and up projections."""
        x = self._random(tokens, self._model["hidden_size"])
        weights, floats = self._weights(form), self._weights(self.kernels.dtype)
        ours = [partial(self.kernels.linear, x, weight) for weight in weights]
        theirs = [partial(F.linear, x, weight.data) for weight in floats]
        read = sum(part.nbytes for part in self.kernels.matrix_memory(weights[0], 0))
        return self._compare(ours, theirs, read, 2 * tokens * floats[0].data.numel())

    def attention(self, sequences: int, tokens: int, context: int) -> tuple[Verdict, str]:
        """The last `tokens` of each sequence's context. Torch's cache has no pages."""
        heads, kv_heads = self._model["num_attention_heads"], self._model["num_key_value_heads"]
        width, device, each = (
            self._model["head_dim"],
            self.kernels.device,
            math.ceil(context / _PAGE_SIZE),
        )
        pages = self.kernels.new_pages(sequences * each, kv_heads, _PAGE_SIZE, width)
        pages.memory.normal_()
        positions = torch.arange(context - tokens, context).repeat(sequences)
        table = torch.randperm(sequences * each).view(sequences, each)
        columns = (*[positions] * 3, torch.arange(sequences + 1) * tokens, table)
        batch = Batch(*(column.int().to(device) for column in columns), sequences * (tokens == 1))
        pattern = AttentionPattern.of(
            [h * kv_heads // heads for h in range(heads)], width**-0.5, device
        )
        queries = self._random(sequences * tokens, heads, width).half()
        ours = partial(self.kernels.attention, queries, pages, pattern, batch)

        cache = self._random(2, sequences, kv_heads, context, width).half()
        inputs = (queries.view(sequences, tokens, heads, width).transpose(1, 2), *cache)
        mask = causal_lower_right(tokens, context) if tokens > 1 else None
        theirs = partial(F.scaled_dot_product_attention, *inputs, mask, enable_gqa=True)
        operations = 4 * queries.numel() * (context - tokens / 2)
        return self._compare([ours] * _COPIES, [theirs] * _COPIES, cache.nbytes, operations)

    def sample(self, tokens: int) -> tuple[Verdict, str]:
        """Neither is in a graph, as in the engine."""
        logits = self._random(tokens, self._model["vocab_size"]).float() * 3
        settings = [SamplingRow(1, 50, 0.9, 0, 0.5)] * tokens

        def theirs() -> Tensor:
            values, ids = logits.topk(50)
            shares = values.softmax(dim=1)
            return ids.gather(
                1, shares.masked_fill(shares.cumsum(1) - shares > 0.9, 0).multinomial(1)
            )

        works = (partial(self.kernels.sample, logits, settings), theirs)
        return self._describe(*map(self._seconds, works), logits.nbytes, 0)

    def _compare(
        self, ours: Sequence[Work], theirs: Sequence[Work], read: int, operations: float
    ) -> tuple[Verdict, str]:
        def seconds(works: Sequence[Work]) -> float:
            replay = self.kernels.record(lambda: [work() for work in works][-1])
            return self._seconds(replay) / len(works)

        return self._describe(seconds(ours), seconds(theirs), read, operations)

    def _describe(
        self, ours: float, theirs: float, read: int, operations: float
    ) -> tuple[Verdict, str]:
        floors = {
            "memory bandwidth": read / self._bandwidth,
            "the bf16 matmul rate": operations / self._rate,
        }
        limit = max(floors, key=floors.__getitem__)
        share = f"{floors[limit] / ours:.0%} of {limit}"
        return "", f"{ours * 1e6:8.0f} µs, {theirs / ours:.2f} times as fast as torch, {share}"

    def _seconds(self, work: Work) -> float:
        """The median of five rounds, after one that warms up."""
        rounds, repeats = [], 1 if self._platform.device_type == "cpu" else 8
        for _ in range(2 if repeats == 1 else 6):
            began = time.perf_counter()
            for _ in range(repeats):
                work()
            self._platform.module.synchronize()
            rounds.append((time.perf_counter() - began) / repeats)
        return sorted(rounds[1:])[len(rounds[1:]) // 2]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.kernels.dtype, device=self.kernels.device)

    def _weights(self, form: Format) -> list[Weight]:
        """On zeros, a GPU would run misleadingly fast."""
        shape = (2 * self._model["intermediate_size"], self._model["hidden_size"])
        weights = [self.kernels.new_weight(*shape, form) for _ in range(_COPIES)]
        for weight in weights:
            if weight.scales is None:
                weight.data.normal_()
                continue
            weight.data.random_(255)
            weight.data.masked_fill_(weight.data == 127, 0)  # which is NaN in e4m3
            weight.scales.fill_(0x38383838)  # a small scale, in every format
            if weight.row_scales is not None:
                weight.row_scales.fill_(1)
        return weights
