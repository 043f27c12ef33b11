"""How Triton shares out sparse attention: rounds and slabs of selection, tiles, and padding."""

import importlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import Check
from shoal.kernels import KV_DTYPES, AttendedRows, Batch, RowPages, StatePages
from tests.kernels.conftest import HOPPER, interpreted
from tests.kernels.test_sparse import LAST, batch_of, cached, in_halves

pytest.importorskip("triton")
row_selection = importlib.import_module("shoal.kernels.triton.row_selection")


class Launches:
    """Stands in for a kernel, and notes its grids."""

    def __init__(self):
        self.grids = []

    def __getitem__(self, grid):
        self.grids.append(grid)
        return lambda *_, **__: None


@pytest.mark.parametrize("prefill_context", [None, 300])
def test_selection_in_rounds_and_slabs(reference, monkeypatch, prefill_context):
    """Three rounds for the first token, two for the last two, and none for the second."""
    monkeypatch.setattr(row_selection, "_MOST_BLOCK", 128)
    monkeypatch.setattr(row_selection, "_SCRATCH_WORDS", 3500)  # two tokens at the full context
    positions, starts = torch.tensor([699, 20, 298, 299]).int(), torch.tensor([0, 1, 2, 4]).int()
    table = torch.stack([torch.randperm(44) for _ in range(3)]).int()
    batch = Batch(positions, positions, positions, starts, table, 2, prefill_context)
    keys = RowPages(torch.randint(-2, 3, (44, 16, 3)).half(), 16)
    queries, weights = torch.randint(-2, 3, (4, 2, 3)).float(), torch.tensor([[1.0, -2]] * 4)
    arguments = (queries, weights, keys, batch, 40)
    assert torch.equal(interpreted().select_rows(*arguments), reference.select_rows(*arguments))


def test_a_full_step_with_room_for_a_million_positions(monkeypatch):
    """Its scratch memory is bounded and the same at any context. A short prompt is one slab."""
    kernels, scoring, sizes = interpreted(**HOPPER), Launches(), []
    monkeypatch.setattr(row_selection, "_score_rows", scoring)
    monkeypatch.setattr(row_selection, "_keep_best_rows", Launches())
    new_empty = torch.Tensor.new_empty

    def noted(*arguments, **options):
        sizes.append((tensor := new_empty(*arguments, **options)).nbytes)
        return tensor

    def meta(*shape):
        return torch.empty(shape, device="meta")

    monkeypatch.setattr(torch.Tensor, "new_empty", noted)
    inputs, slabs = (meta(8192, 64, 128), meta(8192, 64), RowPages(meta(9, 16, 128), 16)), []
    for context in (8192, 1 << 20):
        scoring.grids.clear()
        batch = Batch(*[meta(8192)] * 3, meta(2), meta(1, 1 << 16), prefill_context=context)
        kernels.select_rows(*inputs, batch, 2048)
        assert sum(tokens for tokens, _ in scoring.grids) == 8192
        slabs.append(len(scoring.grids))
    assert sizes == [8192 * 2048 * 4, 320 << 20] * 2
    assert slabs[0] == 1 < slabs[1]


@pytest.mark.parametrize(
    ("heads", "window", "kv_dtype"),
    [(2, 40, "float16"), (33, 40, "float16"), (65, None, "float16"), (2, None, "fp8")],
)
def test_the_faster_tiles_split_a_context(heads, window, kv_dtype):
    kernels = interpreted(torch.float16, exact=False, **HOPPER)
    options = {"window": window, "ratio": 2 if window else 1, "count": 140}
    sizes = Sizes(heads=heads, head_dim=16, rows=1, context=300)
    check = Check("attention to rows", sizes, options, KV_DTYPES[kv_dtype])
    finding = check.run(kernels, torch.float16)
    assert finding.verdict == "ok", finding.detail
    assert not kernels._counters.any()


def test_empty_sequences_that_pad_a_graph_change_no_bit():
    kernels, queries = interpreted(), in_halves(4, 2, 8)
    pages, projected = cached(kernels, in_halves(43, 8)), torch.randn(4, 2, 1, 8)

    def run(empty):
        def padded(batch):  # their rows of the table name no page
            starts = F.pad(batch.query_starts, (0, empty), value=4)
            table = F.pad(batch.page_table, (0, 0, 0, empty), value=1 << 30)
            return replace(batch, query_starts=starts, page_table=table)

        batch, state = padded(batch_of(LAST)), StatePages(torch.ones(1, 2, 24))
        selected = kernels.select_rows(queries, torch.ones(4, 2), pages, batch, 9)
        mixed = kernels.sparse_attention(queries, [AttendedRows(pages, batch, selected)], 8, 0.2)
        batch = padded(batch_of(LAST, torch.tensor([[2, 2, 0], [2, 2, 1]]).int()))
        return mixed, kernels.compress(projected, torch.zeros(3, 1, 8), state, batch), state.memory

    assert all(map(torch.equal, run(0), run(3)))
