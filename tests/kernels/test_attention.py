"""RoPE, the KV write and paged attention."""

import math
from dataclasses import replace
from itertools import accumulate, takewhile

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shoal.kernels import AttentionPattern, Batch, HeadNorm
from tests.kernels.conftest import HOPPER, interpreted


def exhaustive(*cases):
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


class Scene:
    """Sequences of random projections, on shuffled pages that start out full of NaN."""

    def __init__(self, kv_head_of, head_dim, lengths, window=None, has_norm=False):
        self.pattern = AttentionPattern.of(kv_head_of, head_dim**-0.5, "cpu", window)
        self.norm = HeadNorm(torch.rand(2, head_dim) + 0.5, 0.1) if has_norm else None
        self.gains = torch.linspace(1, 2, max(lengths)) if has_norm else None
        self.kv_heads, self.head_dim = max(kv_head_of) + 1, head_dim
        width = (len(kv_head_of) + 2 * self.kv_heads) * head_dim
        self.qkv = [torch.randn(length, width).bfloat16().float() for length in lengths]
        angles = torch.rand(max(lengths), head_dim // 2) * 7
        self.rope = torch.cat([angles.cos(), angles.sin()], dim=1)

    def new_cache(self, kernels, page_size):
        per_sequence = math.ceil(len(self.rope) / page_size)
        count = len(self.qkv) * per_sequence
        order = torch.randperm(count, generator=torch.Generator().manual_seed(1))
        self.table = order.view(len(self.qkv), -1).int()
        pages = self.empty_pages(kernels, count, page_size)
        if pages.key_scales is None:
            pages.keys.fill_(torch.nan)
            pages.values.fill_(torch.nan)
        else:
            for part, rubbish in zip(pages.parts, [32767, torch.nan] * 2, strict=True):
                part.fill_(rubbish)
        return pages

    def store(self, kernels, pages, spans):
        """`spans` maps each sequence in the step to its range of positions."""
        size = pages.keys.shape[2]
        pairs = [(sequence, p) for sequence, span in spans.items() for p in span]
        slots = [int(self.table[sequence, p // size]) * size + p % size for sequence, p in pairs]
        starts = list(accumulate(map(len, spans.values()), initial=0))
        columns = ([0] * len(pairs), [p for _, p in pairs], slots, starts)
        decodes = len(list(takewhile(lambda span: len(span) == 1, spans.values())))
        batch = Batch(*(torch.tensor(c).int() for c in columns), self.table[list(spans)], decodes)
        qkv = torch.stack([self.qkv[sequence][p] for sequence, p in pairs])
        return self.write(kernels, qkv.to(kernels.dtype), pages, batch), batch

    def empty_pages(self, kernels, count, page_size):
        return kernels.new_pages(count, self.kv_heads, page_size, self.head_dim)

    def write(self, kernels, qkv, pages, batch):
        return kernels.rope_and_store(qkv, self.rope, pages, batch, self.norm, self.gains)

    def step(self, kernels, pages, spans):
        queries, batch = self.store(kernels, pages, spans)
        return kernels.attention(queries, pages, self.pattern, batch)


def compare_with_reference(kernels, reference, scene, page_size, steps):
    ours, theirs = (scene.new_cache(each, page_size) for each in (kernels, reference))
    for spans in steps:
        queries, batch = scene.store(kernels, ours, spans)
        assert_close(queries, scene.store(reference, theirs, spans)[0].to(queries.dtype))
        assert_close(ours.keys, theirs.keys, equal_nan=True)
        assert_close(ours.values, theirs.values, equal_nan=True, atol=0, rtol=0)
        arguments = (queries, ours, scene.pattern, batch)
        mixed, expected = kernels.attention(*arguments), reference.attention(*arguments)
        # With fp16 queries, attention's weights are rounded to fp16 too.
        slack = {"atol": 1e-3, "rtol": max(1e-3, 2 * torch.finfo(mixed.dtype).eps)}
        assert_close(mixed.float(), expected, **slack if queries.dtype == torch.float16 else {})


RAGGED_STEPS = [
    {0: range(37), 1: range(1), 2: range(33)},
    {2: range(33, 34), 0: range(37, 70), 1: range(1, 2)},
    {0: range(70, 71), 1: range(2, 3)},
]
SHAPES = [
    ([0, 1, 2], 64, 16, {}),  # MHA
    ([0, 0, 0, 1, 1, 1], 32, 32, {"has_norm": True}),  # GQA
    ([0] * 7, 128, 16, {}),  # MQA
    ([0, 1, 1, 1, 2, 2], 6, 5, {"window": 11}),  # an uneven shard
    ([0, 0], 2, 1, {"window": 1}),
    ([0, 0, 0, 0], 82, 23, {"has_norm": True, "window": 40}),
]


@pytest.mark.parametrize(("kv_head_of", "head_dim", "page_size", "traits"), SHAPES)
def test_ragged_batches_match_the_reference(
    kernels, reference, kv_head_of, head_dim, page_size, traits
):
    scene = Scene(kv_head_of, head_dim, [71, 3, 34], **traits)
    compare_with_reference(kernels, reference, scene, page_size, RAGGED_STEPS)


@pytest.mark.parametrize("window", [None, 11])
def test_a_run_of_tokens_may_see_to_its_end(kernels, reference, window):
    scene = Scene([0, 0, 1], 10, [70, 9], window)
    pages = scene.new_cache(kernels, 5)
    scene.store(kernels, pages, {0: range(20)})
    queries, causal = scene.store(kernels, pages, {1: range(9), 0: range(20, 70)})
    last_seen = causal.positions.clone()
    last_seen[:4], last_seen[12:56] = 3, 66
    batch = replace(causal, last_seen=last_seen)
    mixed, plain = (kernels.attention(queries, pages, scene.pattern, b) for b in (batch, causal))
    expected = reference.attention(queries, pages, scene.pattern, batch)
    assert_close(mixed, expected, atol=1e-3, rtol=1e-3)
    assert torch.equal((mixed != plain).any(dim=1), last_seen > causal.positions)


@pytest.mark.parametrize(
    ("kv_head_of", "head_dim", "page_size", "traits", "dtype"),
    [
        *[(*SHAPES[1], torch.bfloat16), (*SHAPES[3], torch.bfloat16), (*SHAPES[0], torch.float16)],
        *exhaustive(
            (*SHAPES[2], torch.float16), (*SHAPES[4], torch.float16), (*SHAPES[5], torch.bfloat16)
        ),
        ([0] * 9, 96, 16, {}, torch.float32),
        ([0, 0], 256, 16, {}, torch.float16),
    ],
)
def test_tritons_faster_tiles(reference, kv_head_of, head_dim, page_size, traits, dtype):
    scene = Scene(kv_head_of, head_dim, [71, 3, 34], **traits)
    compare_with_reference(
        interpreted(dtype, exact=False), reference, scene, page_size, RAGGED_STEPS
    )


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("chip", [{"multiprocessors": 8}, HOPPER | {"multiprocessors": 8}])
def test_long_contexts_are_split_for_decodes_and_short_prefills(
    reference, monkeypatch, chip, window
):
    kernels, scene = interpreted(exact=False, **chip), Scene([0] * 4, 72, [640, 3, 640], window)
    from shoal.kernels.triton.attention_schedule import schedule

    pages, lanes = scene.new_cache(kernels, 16), []

    def note(*arguments):
        items = schedule(*arguments)
        lanes.append(int(items[:, 6].max()))
        return items

    monkeypatch.setattr("shoal.kernels.triton.kernels.schedule", note)
    for sequence, length in enumerate([639, 2, 600]):
        scene.store(reference, pages, {sequence: range(length)})
    spans = {0: range(639, 640), 1: range(2, 3), 2: range(600, 640)}
    queries, batch = scene.store(reference, pages, spans)
    expected = reference.attention(queries.half(), pages, scene.pattern, batch)
    for _ in range(2):  # the second finds the counters as the first left them
        mixed = kernels.attention(queries.half(), pages, scene.pattern, batch)
        assert_close(mixed, expected, atol=1e-3, rtol=1e-3)
    assert [count > 1 for count in lanes] == [True, window is None] * 2


@pytest.mark.parametrize(("merge_span", "lanes"), [(1, 64), (8, 22), (32, 11), (4097, 1)])
def test_a_context_gets_no_more_lanes_than_are_worth_merging(merge_span, lanes):
    pytest.importorskip("triton")
    from shoal.kernels.triton.attention_schedule import Share, schedule

    last, starts = torch.tensor([4095], dtype=torch.int32), torch.arange(2, dtype=torch.int32)
    batch = Batch(last, last, last, starts, last[None], decodes=1)
    items = schedule(batch, Share(4, 4, 16, 16, None, 64, merge_span, 70, 70, is_exact=False))
    assert items[:, 2].sum() == items[0, 6] == lanes


@pytest.mark.parametrize("exact", [False, True])
def test_empty_sequences_that_pad_a_graph_change_no_bit(exact):
    kernels, scene = interpreted(exact=exact), Scene([0, 0], 8, [30, 1])
    pages = scene.new_cache(kernels, 16)
    queries, batch = scene.store(kernels, pages, {1: range(1), 0: range(30)})
    padded = replace(  # more than the schedule reads at once, and with no pages
        batch,
        query_starts=F.pad(batch.query_starts, (0, 300), value=31),
        page_table=F.pad(batch.page_table, (0, 0, 0, 300), value=1 << 30),
        decodes=0,
    )
    results = (kernels.attention(queries, pages, scene.pattern, each) for each in (batch, padded))
    assert torch.equal(*results)


def test_a_group_of_more_heads_than_a_tile_has_rows(kernels, reference):
    scene, steps = (
        Scene([0] * 71, 16, [4, 3]),
        [{0: range(3), 1: range(2)}, {0: range(3, 4), 1: range(2, 3)}],
    )
    compare_with_reference(kernels, reference, scene, 16, steps)


def test_pages_behind_the_window_are_never_read(kernels, reference):
    scene, results = Scene([0, 0], 8, lengths=[40], window=7), []
    for each, is_spoilt in ((kernels, False), (kernels, True), (reference, True)):
        pages = scene.new_cache(each, 4)
        scene.store(each, pages, {0: range(30)})
        for half in (pages.keys, pages.values) if is_spoilt else ():
            half[scene.table[0, :6].long()] = torch.nan
        steps = (range(30, 39), range(39, 40))
        results.append(torch.cat([scene.step(each, pages, {0: span}) for span in steps]))
    assert torch.equal(results[0], results[1])
    assert results[2].isfinite().all()


def test_the_window_is_that_of_the_definition(reference):
    scene = Scene([0], 8, lengths=[30], window=7)
    pages = scene.new_cache(reference, 32)
    queries, batch = scene.store(reference, pages, {0: range(30)})
    keys, values = (half[0, 0, 23:30].float() for half in (pages.keys, pages.values))
    expected = (keys @ queries[-1, 0] / 8**0.5).softmax(dim=0) @ values
    assert_close(reference.attention(queries, pages, scene.pattern, batch)[-1], expected)


@pytest.mark.parametrize(
    ("chunk", "page_size", "window"),
    [
        *[(1, 16, 21), (7, 16, None), (20, 5, 21)],
        *exhaustive((1, 16, None), (7, 16, 21), (20, 5, None)),
    ],
)
def test_bits_depend_on_neither_chunks_nor_pages(kernels, chunk, page_size, window):
    scene = Scene([0, 0, 0, 1, 1, 1], 24, [75, 9], window)
    whole = scene.step(kernels, scene.new_cache(kernels, 16), {1: range(9), 0: range(75)})[9:]
    pages = scene.new_cache(kernels, page_size)
    spans = [range(54), *(range(75)[start : start + chunk] for start in range(54, 75, chunk))]
    assert torch.equal(torch.cat([scene.step(kernels, pages, {0: span}) for span in spans]), whole)


@pytest.mark.parametrize("window", [None, 500])
def test_a_long_context_has_the_same_bits_however_its_splits_are_shared_out(
    kernels, reference, window
):
    scene = Scene([0, 0], 16, [900] + [1] * 8, window)
    pages = scene.new_cache(kernels, 16)
    scene.store(kernels, pages, {0: range(770)})
    by_prefill = scene.step(kernels, pages, {0: range(770, 900)})[-1]  # too many tiles to split
    for others in (0, 8):  # Triton has a program for each of its splits
        spans = {sequence + 1: range(1) for sequence in range(others)} | {0: range(899, 900)}
        assert torch.equal(scene.step(kernels, pages, spans)[-1], by_prefill)
    assert_close(by_prefill, scene.step(reference, pages, spans)[-1], atol=2e-4, rtol=0)


def test_a_value_beyond_fp16_spoils_no_earlier_token(kernels):
    scene = Scene([0], 8, lengths=[4])
    scene.qkv[0][3, -1] = 1e9
    assert scene.step(kernels, scene.new_cache(kernels, 16), {0: range(4)}).isfinite().all()
