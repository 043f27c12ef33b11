"""The Triton kernels of recurrent layers, on steps that only they divide up or pad."""

from dataclasses import dataclass, replace
from itertools import accumulate, product

import pytest
import torch

from shoal.engine.checks.kernel_checks import _TOLERANCES
from shoal.kernels import Batch, NgramHash, Recurrence, StatePages
from tests.kernels.conftest import interpreted

interpreter = pytest.importorskip("triton.runtime.interpreter")

HEADS, TAPS, CHANNELS = 2, 4, 40
# A row of the state table has two columns' numbers, and then two halves of this many pages.
PAGES = 8
IN_PLACE, ELSEWHERE, NOWHERE = 2, 2 + PAGES, -1


@dataclass(frozen=True)
class Step:
    """Random inputs and states, for sequences of these lengths. Every third is at position 0."""

    lengths: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    key_dim: int = 20
    value_dim: int = 37
    offset: int = 5
    chunk: int = 131
    decodes: int = 0

    def run(self, kernels, form, change=lambda heads, steps, strengths: None):
        """The output, and all pages afterwards."""
        torch.manual_seed(0)
        tokens, live = sum(self.lengths), sum(map(bool, self.lengths))
        state = StatePages(torch.randn(2, 2 * PAGES * live, self.chunk), self.offset)
        batch, rates = self._batch(live), self.key_dim if form == "kimi" else 1
        if form == "conv":
            x, weight = torch.randn(tokens, CHANNELS).to(self.dtype), torch.randn(TAPS, CHANNELS)
            return kernels.short_conv(x, weight, None, state, batch), state.memory
        if form == "ngrams":
            state.memory.abs_().round_()
            rule = NgramHash(torch.tensor([3, 5, 7]), torch.tensor([0, 11, 24]), end_id=1)
            ids = torch.randint(9, (tokens,), dtype=torch.int32)
            return kernels.hash_ngrams(ids, rule, state, batch), state.memory

        shapes = [(1, self.key_dim)] * 2 + [(HEADS, n) for n in (self.value_dim, rates, 1)]
        *heads, steps, strengths = (torch.randn(tokens, *each).to(self.dtype) for each in shapes)
        change(heads, steps, strengths)
        skips, strengths = (torch.randn(HEADS), None) if form == "mamba" else (None, strengths)
        owners = torch.zeros(HEADS, dtype=torch.int32)
        rule = Recurrence(owners, torch.tensor([-5.0, -1]), torch.randn(HEADS * rates), skips)
        return kernels.scan(heads, steps, strengths, rule, state, batch).flatten(1), state.memory

    def _batch(self, live):
        pages, rows, positions = torch.randperm(2 * PAGES * live).view(live, -1).tolist(), [], []
        for length in self.lengths:
            target = [ELSEWHERE, IN_PLACE, IN_PLACE, NOWHERE][(live - len(pages)) % 4]
            first = 0 if (live - len(pages)) % 3 == 2 else 7
            rows.append([2, target, *pages.pop()] if length else [2, NOWHERE, *[0] * 2 * PAGES])
            positions += range(first, first + length)
        columns = (positions, list(accumulate(self.lengths, initial=0)), rows)
        positions, starts, table = (torch.tensor(each, dtype=torch.int32) for each in columns)
        return Batch(positions, positions, positions, starts, table, self.decodes)


def assert_matches(reference, step, form, exact=False, **options):
    found = step.run(interpreted(step.dtype, exact), form, **options)
    expected = replace(step, lengths=tuple(filter(None, step.lengths))).run(
        reference, form, **options
    )
    for ours, theirs in zip(found, expected, strict=True):
        errors = (ours.double() - theirs).norm(dim=-1) / theirs.double().norm(dim=-1)
        assert errors.max() <= _TOLERANCES[step.dtype]


@pytest.fixture
def loads(monkeypatch):
    """The addresses of each load, by kernel. One outside the kernel's arguments fails the test."""
    found, bounds, running = {}, [], []
    launch, builder = interpreter.GridExecutor.__call__, interpreter.InterpreterBuilder
    load = builder.create_masked_load

    def bounded_launch(executor, *arguments, **options):
        storages = [each.untyped_storage() for each in arguments if torch.is_tensor(each)]
        bounds[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
        running[:] = [found.setdefault(executor.fn.__name__, [])]
        launch(executor, *arguments, **options)

    def checked_load(builder, pointers, mask, *rest):
        addresses = pointers.data[mask.data.astype(bool)]
        assert sum((low <= addresses) & (addresses < high) for low, high in bounds).all()
        running[0].append(addresses)
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", bounded_launch)
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    return found


@pytest.mark.parametrize("form", ["delta", "mamba", "kimi"])
@pytest.mark.parametrize("dtype", list(_TOLERANCES), ids=str)
def test_chunks_of_ragged_sequences(reference, loads, form, dtype):
    least = 32 if form == "kimi" else 16
    assert_matches(reference, Step((1, 131, least, 64, 65, 1, 2), dtype, decodes=1), form)
    assert len(loads["_scan"]) < 400  # so it left the long ones alone


@pytest.mark.parametrize("form", ["delta", "mamba", "kimi"])
def test_states_whose_rows_are_aligned(reference, loads, form):
    step = Step((33, 2), key_dim=12, value_dim=64, offset=32, chunk=128)
    assert_matches(reference, step, form)


def strong_among_weak(heads, steps, strengths):
    steps[3::11], steps[40] = 3000, 1e30
    for each in heads[:2]:  # one q @ k is then all of Mamba-2's output, and must not cancel
        each.abs_()


def alike_keys(heads, steps, strengths):
    heads[1].mul_(0.02).add_(1)
    steps -= 8
    strengths += 5


@pytest.mark.parametrize("change", [strong_among_weak, alike_keys])
@pytest.mark.parametrize(
    ("form", "dtype"),
    [*product(["delta", "kimi"], [torch.float32, torch.bfloat16]), ("mamba", torch.float32)],
    ids=str,
)
def test_chunks_keep_their_digits(reference, form, dtype, change):
    assert_matches(reference, Step((100,), dtype), form, change=change)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_channels_that_forget_at_once_beside_those_that_never_do(reference, loads, dtype):
    def change(heads, steps, strengths):
        steps[..., ::3] += 40
        steps[..., 1::3] -= 12

    step = Step((70,), dtype, key_dim=72, value_dim=13)
    assert_matches(reference, step, "kimi", change=change)
    assert "_prepare_channel_chunks" in loads


def test_more_sequences_than_programs(reference, monkeypatch):
    monkeypatch.setattr("shoal.kernels.triton.scan._MOST_PROGRAMS", 2 * HEADS)
    monkeypatch.setattr("shoal.kernels.triton.chunked_scan._MOST_LANES", 2)
    lengths = (1, 16, 2, 70, *[0] * 256, 1, 17, 18)
    assert_matches(reference, Step(lengths, value_dim=8), "mamba")


@pytest.mark.parametrize("form", ["delta", "kimi"])
def test_the_token_scan_goes_past_one_block_of_gates(reference, loads, form):
    assert_matches(reference, Step((1, 35), value_dim=8), form, exact=True)
    assert loads.keys() == {"_scan"}


def test_the_convolution_of_sequences_around_its_length(reference, loads):
    assert_matches(reference, Step((1, 1, 2, 3, 4, 5, 37, 1, 4), decodes=2), "conv")


@pytest.mark.parametrize("form", ["conv", "ngrams", "delta", "mamba", "kimi"])
def test_sequences_without_tokens_load_next_to_nothing(reference, loads, form):
    step, padding, counts = Step((1, 32 if form == "kimi" else 16), value_dim=8), 3, []
    for lengths in (step.lengths, step.lengths + (0,) * padding):
        loads.clear()
        assert_matches(reference, replace(step, lengths=lengths), form)
        counts.append(sum(each.size for kernel in loads.values() for each in kernel))
    assert counts[1] - counts[0] < padding * (TAPS - 1) * CHANNELS  # less than a state each
