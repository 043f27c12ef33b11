"""RoPE, the KV write and paged attention."""

import math
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from shoal.kernels import Batch


class Scene:
    """Sequences of random projections, on shuffled pages that start out full of NaN."""

    def __init__(self, kv_head_of, head_dim, lengths):
        self.kv_head_of = torch.tensor(kv_head_of, dtype=torch.int32)
        self.kv_heads, self.head_dim = max(kv_head_of) + 1, head_dim
        width = (len(kv_head_of) + 2 * self.kv_heads) * head_dim
        self.qkv = [torch.randn(length, width) for length in lengths]
        angles = torch.rand(max(lengths), head_dim // 2) * 7
        self.rope = torch.cat([angles.cos(), angles.sin()], dim=1)

    def new_cache(self, kernels, page_size):
        per_sequence = math.ceil(len(self.rope) / page_size)
        count = len(self.qkv) * per_sequence
        order = torch.randperm(count, generator=torch.Generator().manual_seed(1))
        self.table = order.view(len(self.qkv), -1).int()
        pages = kernels.new_pages(count, self.kv_heads, page_size, self.head_dim)
        pages.keys.fill_(torch.nan)
        pages.values.fill_(torch.nan)
        return pages

    def store(self, kernels, pages, spans):
        """`spans` maps each sequence in the step to its range of positions."""
        size = pages.keys.shape[2]
        pairs = [(sequence, p) for sequence, span in spans.items() for p in span]
        slots = [int(self.table[sequence, p // size]) * size + p % size for sequence, p in pairs]
        starts = list(accumulate(map(len, spans.values()), initial=0))
        columns = ([0] * len(pairs), [p for _, p in pairs], slots, starts)
        batch = Batch(*(torch.tensor(c).int() for c in columns), self.table[list(spans)])
        qkv = torch.stack([self.qkv[sequence][p] for sequence, p in pairs])
        return kernels.rope_and_store(qkv, self.rope, pages, batch), batch

    def step(self, kernels, pages, spans):
        queries, batch = self.store(kernels, pages, spans)
        return kernels.attention(queries, pages, self.kv_head_of, batch, self.head_dim**-0.5)


@pytest.mark.parametrize(
    ("kv_head_of", "head_dim", "page_size"),
    [
        ([0, 1, 2], 64, 16),  # MHA
        ([0, 0, 0, 1, 1, 1], 32, 32),  # GQA
        ([0] * 7, 128, 16),  # MQA
        ([0, 1, 1, 1, 2, 2], 6, 5),  # an uneven shard
        ([0, 0], 2, 1),
        ([0, 0, 0, 0], 82, 23),
    ],
)
def test_ragged_batches_match_the_reference(kernels, reference, kv_head_of, head_dim, page_size):
    scene = Scene(kv_head_of, head_dim, lengths=[71, 2, 34])
    ours, theirs = (scene.new_cache(each, page_size) for each in (kernels, reference))
    for spans in (
        {0: range(37), 1: range(1), 2: range(33)},
        {2: range(33, 34), 0: range(37, 71), 1: range(1, 2)},
    ):
        queries, batch = scene.store(kernels, ours, spans)
        assert_close(queries, scene.store(reference, theirs, spans)[0])
        assert_close(ours.keys, theirs.keys, equal_nan=True)
        assert_close(ours.values, theirs.values, equal_nan=True, atol=0, rtol=0)
        arguments = (queries, ours, scene.kv_head_of, batch, 0.3)
        assert_close(kernels.attention(*arguments), reference.attention(*arguments))


@pytest.mark.parametrize(("chunk", "page_size"), [(1, 16), (7, 16), (20, 5)])
def test_bits_depend_on_neither_chunks_nor_pages(kernels, chunk, page_size):
    scene = Scene([0, 0, 0, 1, 1, 1], 24, lengths=[75, 9])
    whole = scene.step(kernels, scene.new_cache(kernels, 16), {1: range(9), 0: range(75)})[9:]
    pages = scene.new_cache(kernels, page_size)
    spans = [range(75)[start : start + chunk] for start in range(0, 75, chunk)]
    assert torch.equal(torch.cat([scene.step(kernels, pages, {0: span}) for span in spans]), whole)


def test_a_value_beyond_fp16_spoils_no_earlier_token(kernels):
    scene = Scene([0], 8, lengths=[4])
    scene.qkv[0][3, -1] = 1e9
    assert scene.step(kernels, scene.new_cache(kernels, 16), {0: range(4)}).isfinite().all()
