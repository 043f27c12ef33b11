"""DeepSeek's sparse and compressed attention, its streams, and its routers."""

import math
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import Check
from shoal.kernels import (
    KV_DTYPES,
    AttendedRows,
    Batch,
    Rotation,
    Routing,
    RowPages,
    StatePages,
    StreamRule,
)
from shoal.kvstore.cache_spec import Rows
from tests.kernels.emulator import EmulatedKernels

PAGE_SIZE, PAGES_EACH = 4, 10
TABLE = torch.randperm(2 * PAGES_EACH, generator=torch.Generator().manual_seed(1)).view(2, -1).int()
WHOLE, LAST = {0: range(37), 1: range(6)}, {1: range(5, 6), 0: range(34, 37)}


def batch_of(spans, table=TABLE):
    """`spans` maps each sequence in the step to its range of positions."""
    pairs = [(sequence, p) for sequence, span in spans.items() for p in span]
    slots = [int(TABLE[s, p // PAGE_SIZE]) * PAGE_SIZE + p % PAGE_SIZE for s, p in pairs]
    starts = list(accumulate(map(len, spans.values()), initial=0))
    columns = ([0] * len(pairs), [p for _, p in pairs], slots, starts)
    return Batch(*(torch.tensor(column).int() for column in columns), table[list(spans)])


def in_halves(*shape):
    return torch.randn(shape).half().float()


def cached(kernels, rows, ratio=1):
    """The rows of `WHOLE`, in the middle of a buffer that is otherwise NaN."""
    shape = Rows(rows.shape[1], ratio)
    buffer = kernels.new_row_pages(TABLE.numel(), PAGE_SIZE, 3 * shape.token_values)
    buffer.memory.view(torch.float16).fill_(torch.nan)
    pages = buffer.rows_within(shape.token_values, shape.token_values, *shape)
    kernels.store_rows(rows, pages, batch_of(WHOLE))
    return pages


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_interleaved": True, "biases": torch.linspace(-1, 1, 37), "gains": torch.ones(37)},
        {"first": 31, "is_interleaved": True, "lag": 3, "gains": torch.linspace(1, 2, 37)},
        {"first": 31, "is_interleaved": True, "is_inverse": True},
    ],
)
def test_rotate(kernels, reference, options):
    heads, positions = (torch.randn(5, 4, 40) + 1)[:, 1:, :37], torch.tensor([0, 2, 3, 4, 8]).int()
    arguments = (heads, Rotation(torch.randn(9, 6), epsilon=0.1, **options), positions)
    assert_close(kernels.rotate(*arguments), reference.rotate(*arguments))


@pytest.mark.parametrize("ratio", [1, 3, 4])
def test_a_row_is_stored_by_the_last_token_of_its_run(kernels, ratio):
    rows = in_halves(43, 21)
    pages = cached(kernels, rows, ratio)
    assert torch.equal(
        pages.read(TABLE[0], torch.arange(37 // ratio)), rows[ratio - 1 : 37 : ratio]
    )
    assert pages.rows.isfinite().sum() == (37 // ratio + 6 // ratio) * 21


@pytest.mark.parametrize(("heads", "ratio", "count"), [(1, 1, 30), (67, 4, 3)])
def test_the_best_rows_are_selected_and_the_earliest_wins_a_tie(
    kernels, reference, heads, ratio, count
):
    """Small integers make every sum exact, and many scores equal."""
    keys = cached(kernels, torch.randint(-1, 2, (43, 3)).float(), ratio)
    for spans, tokens in ((WHOLE, 43), (LAST, 4)):
        queries, weights = (torch.randint(-1, 2, (tokens, heads, n)).float() for n in (3, 1))
        arguments = (queries, weights[..., 0].contiguous(), keys, batch_of(spans), count)
        assert torch.equal(kernels.select_rows(*arguments), reference.select_rows(*arguments))


def test_scores_that_are_nan_still_select_rows_that_can_be_seen(kernels):
    rows = in_halves(43, 5).index_fill(0, torch.arange(0, 43, 2), torch.nan)
    queries = torch.randn(4, 2, 5).index_fill(0, torch.tensor(3), torch.nan)
    found = kernels.select_rows(
        queries, torch.ones(4, 2), cached(kernels, rows), batch_of(LAST), 30
    )
    for own, seen in zip(found.tolist(), (6, 35, 36, 37), strict=True):
        assert len(set(own) & set(range(seen))) == min(seen, 30)


def attend(kernels, queries, spans, window, compressed, selected, sinks):
    batch = batch_of(spans)
    caches = [AttendedRows(window, batch, window=5), AttendedRows(compressed, batch, selected)]
    return kernels.sparse_attention(queries, caches, queries.shape[2], 0.2, sinks)


@pytest.mark.parametrize(("heads", "width", "is_sparse"), [(3, 21, True), (66, 80, False)])
def test_attention_to_a_window_and_compressed_rows(kernels, reference, heads, width, is_sparse):
    caches = [cached(kernels, in_halves(43, width), ratio) for ratio in (1, 12 - 8 * is_sparse)]
    queries, sinks, last = in_halves(43, heads, width), torch.randn(heads), [42, 34, 35, 36]
    scored = (queries, torch.randn(43, heads), caches[1], batch_of(WHOLE), 4)
    selected = reference.select_rows(*scored) if is_sparse else None
    ours, theirs = (
        attend(k, queries, WHOLE, *caches, selected, sinks) for k in (kernels, reference)
    )
    assert_close(ours, theirs, atol=2e-3, rtol=2e-3)
    caches[0].rows[TABLE[0, :7].long()] = torch.nan  # the pages behind the window
    selected = selected[last] if is_sparse else None
    assert torch.equal(attend(kernels, queries[last], LAST, *caches, selected, sinks), ours[last])


@pytest.mark.parametrize("dtype", KV_DTYPES)
def test_attention_to_selected_latents(kernels, reference, monkeypatch, dtype):
    monkeypatch.setattr(kernels, "kv_dtype", KV_DTYPES[dtype])
    pages = kernels.new_latent_pages(TABLE.numel(), PAGE_SIZE, 26, 6)
    pages.write(batch_of(WHOLE).slots, torch.randn(43, 1, 32))
    queries, batch = in_halves(4, 5, 32), batch_of(LAST)
    selected = reference.select_rows(queries, torch.ones(4, 5), pages.latent_rows, batch, 17)
    arguments = (queries, [AttendedRows(pages.latent_rows, batch, selected)], 26, 0.2)
    expected = reference.sparse_attention(*arguments)
    assert_close(kernels.sparse_attention(*arguments), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("ratio", "series"), [(4, 2), (7, 1)])
def test_compress_pools_each_run_to_the_same_bits_in_any_chunks(kernels, ratio, series):
    projected, bias = torch.randn(23, 2, series, 37), torch.randn(ratio, series, 37)
    projected[:, 1] = projected[:, 1] * 30 - 200  # so far from 0 that each needs its peak
    pages = math.ceil(3 * series * 37 / 50) + 1
    state = StatePages(torch.full((1, pages, 50), torch.nan), offset=9)
    table = torch.tensor([[2, 2, *range(pages)]]).int()

    def run(*spans):
        steps = ((projected[s.start : s.stop], bias, state, batch_of({0: s}, table)) for s in spans)
        return torch.cat([kernels.compress(*step) for step in steps])

    whole, expected = run(range(23)), torch.zeros(23, 37)
    for end in range(ratio, 24, ratio):
        runs = [(end - ratio, series - 1), *[(end - 2 * ratio, 0)] * (series == 2 and end > ratio)]
        values = torch.cat([projected[first : first + ratio, 0, s] for first, s in runs])
        gates = torch.cat(
            [projected[first : first + ratio, 1, s] + bias[:, s] for first, s in runs]
        )
        expected[end - 1] = (gates.softmax(dim=0) * values).sum(dim=0)
    assert_close(whole, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(run(range(2), range(2, 3), range(3, 4), range(4, 14), range(14, 23)), whole)


@pytest.mark.parametrize(("count", "mixes"), [(4, 24), (3, 15), (3, 3)])
def test_streams(kernels, reference, count, mixes):
    streams, scales = torch.randn(5, count, 37), torch.rand(3 if mixes > count else 1) + 0.5
    rule = StreamRule(torch.randn(mixes, count * 37) / 9, scales, torch.randn(mixes), 0.1, 0.01, 3)
    ours, theirs = (each.collapse_streams(streams, rule) for each in (kernels, reference))
    assert_close(ours, theirs)
    assert torch.equal(kernels.collapse_streams(streams[3:4], rule)[0], ours[0][3:4])
    if mixes > count:
        update, expected = torch.randn(5, 37), streams.clone()
        kernels.expand_streams(streams, update, ours[1])
        reference.expand_streams(expected, update, ours[1])
        assert_close(streams, expected)


def test_limited_swiglu(kernels, reference):
    gate_up = torch.randn(3, 74) * 2
    assert_close(kernels.limited_swiglu(gate_up, 1.5), reference.limited_swiglu(gate_up, 1.5))


def test_routing_by_root_softplus_and_by_token(kernels, reference):
    logits, routing = torch.randn(6, 21) * 9, Routing(3, scale=1.5, is_root_softplus=True)
    table, tokens = torch.randint(21, (9, 3)).sort().values.int(), torch.randint(9, [6]).int()

    def run(each):
        chosen, totals = (
            each.route(logits, replace(routing, bias=logits[0] / 9)),
            torch.zeros(2, 21),
        )
        each.tally(logits, chosen[0], routing, torch.tensor([5]).int(), totals)
        return chosen, totals, each.route_by_token(logits, routing, tokens, table)

    assert_close(run(kernels), run(reference))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("attention to rows", {"window": 40, "ratio": 2, "count": None}),
        ("attention to rows", {"window": None, "ratio": 1, "count": 300}),
        ("streams", {}),
    ],
)
def test_a_token_has_the_same_bits_in_decode_and_in_any_chunk(kernels, name, options):
    """Triton shares a decode's rows among programs, and gives a longer chunk's to one."""
    sizes = Sizes(heads=2, head_dim=16, rows=3, context=500)
    finding = Check(f"{name}, exactness", sizes, options).run(kernels, torch.float32)
    assert finding.verdict == "ok", finding.detail


def test_rows_in_pages_past_two_billion_elements(kernels):
    if isinstance(kernels, EmulatedKernels):
        pytest.skip("the emulator would copy the whole pool")
    rows, queries, results = in_halves(7, 16), in_halves(7, 2, 16), []
    for first in (0, 1 << 25):
        pool = torch.empty(first + TABLE.numel(), PAGE_SIZE, 16, dtype=torch.float16)  # untouched
        pages, near = RowPages(pool, PAGE_SIZE), batch_of({0: range(7)})
        batch = replace(near, slots=near.slots + first * PAGE_SIZE, page_table=TABLE[:1] + first)
        kernels.store_rows(rows, pages, batch)
        selected = kernels.select_rows(queries, torch.ones(7, 2), pages, batch, 3)
        caches = [AttendedRows(pages, batch, selected)]
        results.append(kernels.sparse_attention(queries, caches, 16, 0.2))
    assert torch.equal(*results)
