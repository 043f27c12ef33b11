"""The LoRA kernel: its sums, and that a row's bits depend on that row and its adapter alone."""

import pytest
import torch

from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import Check
from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
from tests.kernels.conftest import interpreted

INPUTS, WIDTHS = 531, (133, 3, 32)  # two splits on a GPU, and no multiple of a vector
RANKS = [(18, 18, 18), (5, 0, 2), (0, 1, 16)]


@pytest.fixture
def adapters():
    def part(rank, width):
        a, b = torch.randn(rank, INPUTS), torch.randn(rank, width)
        return a.half().float(), b.half().float(), 0.01 * (1 + rank)

    return [list(map(part, ranks, WIDTHS)) for ranks in RANKS]


def stack_of(kernels, by_slot, slots=3, rank=18, dtype=torch.float16):
    """All that no adapter has written is NaN."""
    stack = kernels.new_lora(slots, rank, INPUTS, WIDTHS, kernels.lora_dtype(dtype))
    stack.a.fill_(torch.nan), stack.b.fill_(torch.nan)
    for slot, adapter in by_slot.items():
        for part, (a, b, scale) in enumerate(adapter):
            stack.write(slot, slice(part, part + 1), a[None], b, scale)
    return stack


def added(kernels, stack, x, slots, base):
    out, slots = base.clone(), torch.tensor(slots, dtype=torch.int32)
    kernels.add_lora(x[:, None].expand(-1, len(WIDTHS), -1), stack, slots, out)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_against_the_formula(kernels, reference, adapters, dtype):
    slots = [0] * 29 + [1, -1, 2, 1, 2, -1, 2]
    x, base = torch.randn(len(slots), INPUTS), torch.randn(len(slots), sum(WIDTHS))
    expected = base.double()
    for row, slot in enumerate(slots):
        if slot >= 0:
            changes = [
                x[row].double() @ (a.T.double() @ b.double()) * s for a, b, s in adapters[slot]
            ]
            expected[row] += torch.cat(changes)
    for each in (kernels, reference):
        out = added(each, stack_of(each, dict(enumerate(adapters)), dtype=dtype), x, slots, base)
        assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2e-6


def test_a_rows_bits_ignore_its_slot_its_neighbours_and_the_padding(kernels, adapters):
    owners = [0, 1, -1, 0, 0, 2, 0, 1, 0, 0]
    x, base = torch.randn(len(owners), INPUTS), torch.randn(len(owners), sum(WIDTHS))
    x[2], x[4], base[2, 0] = torch.nan, torch.inf, -0.0
    stack = stack_of(kernels, dict(zip((4, 0, 2), adapters, strict=True)), slots=5, rank=33)
    mixed = added(kernels, stack, x, [(4, 0, 2, -1)[owner] for owner in owners], base)
    assert torch.equal(mixed[2].view(torch.int32), base[2].view(torch.int32))
    for row in (0, 1, 5, 6, 9):
        own = stack_of(kernels, {0: adapters[owners[row]]}, slots=1)
        assert torch.equal(mixed[[row]], added(kernels, own, x[[row]], [0], base[[row]]))


@pytest.mark.exhaustive
def test_a_tile_with_as_many_adapters_as_rows(reference, adapters):
    slots = torch.randperm(40).tolist()
    by_slot = {slot: [(a, b, slot / 100) for a, b, _ in adapters[1]] for slot in slots}
    inputs = (torch.randn(40, INPUTS), slots, torch.zeros(40, sum(WIDTHS)))
    ours, theirs = (
        added(k, stack_of(k, by_slot, 40, 5), *inputs) for k in (interpreted(), reference)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


def test_a_recording_follows_its_slots_and_weights_on_any_number_of_threads(adapters):
    kernels, lone = (CpuKernels(instruction_sets()[0], threads) for threads in (4, 1))
    stack, slots = stack_of(kernels, {}), torch.full([50], -1, dtype=torch.int32)
    x, base = torch.randn(50, INPUTS), torch.randn(50, sum(WIDTHS))

    def step():
        out = kernels.activate(base)
        kernels.add_lora(x[:, None].expand(-1, len(WIDTHS), -1), stack, slots, out)
        return out

    replay, filled = kernels.record(step), stack_of(lone, dict(enumerate(adapters)))
    assert torch.equal(replay(), base)
    for name in ("a", "b", "ranks", "scales"):
        getattr(stack, name).copy_(getattr(filled, name))
    slots.random_(-1, 3)
    assert torch.equal(replay(), added(lone, filled, x, slots.tolist(), base))


@pytest.mark.parametrize("is_by_head", [False, True])
def test_the_start_up_check(kernels, is_by_head):
    finding = Check("lora", Sizes(), {"is_by_head": is_by_head}).run(kernels, torch.bfloat16)
    assert finding.verdict == "ok", finding
