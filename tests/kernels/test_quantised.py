"""Matmuls on quantised codes, and on stacks of matrices."""

import pytest
import torch
from torch.testing import assert_close

from shoal.engine.checks.kernel_cases import with_few_digits
from shoal.kernels import Packing, Quantised
from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
from shoal.models.quantization.quantise import quantise
from tests.models.test_quantised import CONSTANTS, decode_constant

FORMS = [
    torch.bfloat16,
    Packing("int4", 32),
    Packing("int4", 16, is_reordered=True),
    Packing("int4"),
    Packing("int8"),
    Packing("int8", 48),
    Packing("fp8", 128),
    Packing("w8a8"),
]


def load(kernels, form, matrices):
    weight = kernels.new_weight(*matrices.shape[1:], form, len(matrices))
    for index, matrix in enumerate(matrices):
        for first, rows in ((3, matrix[3:]), (0, matrix[:3])):
            rows = quantise(rows, form) if isinstance(form, Packing) else rows.to(form)
            kernels.write_weight(weight, first, rows, index)
        if weight.order is not None:
            seed = torch.Generator().manual_seed(index)
            weight.order[index] = torch.randperm(weight.inputs, generator=seed)
    return weight


def through_a_matmul(kernels, rows):
    weight = kernels.new_weight(*rows.codes.shape, rows.packing)
    kernels.write_weight(weight, 0, rows)
    if rows.order is not None:
        weight.order[0] = rows.order
    return kernels.linear(torch.eye(weight.inputs) * 127, weight).T / 127


@pytest.mark.parametrize("name", CONSTANTS)
def test_fixed_constants(kernels, name):
    rows, meant = decode_constant(name)
    assert torch.equal(through_a_matmul(kernels, rows), meant)


def test_every_fp8_code(kernels):
    codes = torch.tensor([[code] for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    rows = Quantised(Packing("fp8"), codes, torch.ones(254, 1))
    assert torch.equal(through_a_matmul(kernels, rows), codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("form", FORMS[1:], ids=str)
def test_linear_in_any_batch(kernels, reference, form):
    x, matrix, bias = torch.randn(19, 163), torch.randn(1, 37, 163) / 13, torch.randn(37)
    x, weight = with_few_digits(x), load(kernels, form, matrix)
    together = kernels.linear(x, weight, bias)
    assert_close(together, reference.linear(x, load(reference, form, matrix), bias))
    for size in (1, 2, 3, 6, 7):
        assert torch.equal(kernels.linear(x[-size:], weight, bias), together[-size:])


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_sets_with_one_arithmetic_give_the_same_bits(form):
    best, *others = (CpuKernels(isa, threads=1) for isa in instruction_sets())
    if not others or others[0].arithmetic != best.arithmetic:
        pytest.skip("this processor has no instructions for dot products")
    x, matrix = torch.randn(9, 300), torch.randn(1, 70, 300)
    assert torch.equal(*(each.linear(x, load(each, form, matrix)) for each in (best, others[0])))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_grouped_linear(kernels, reference, form):
    starts = torch.tensor([0, 0, 70, 71, 71, 80, 80], dtype=torch.int32)
    x, matrices = map(with_few_digits, (torch.randn(80, 50), torch.randn(6, 35, 50) / 7))
    expected = reference.grouped_linear(x, load(reference, form, matrices), starts)
    assert_close(kernels.grouped_linear(x, load(kernels, form, matrices), starts), expected)


@pytest.mark.parametrize("tokens", [1, 67])
def test_linear_by_head(kernels, tokens):
    x, matrices = torch.randn(tokens, 3, 20), torch.randn(3, 41, 14)
    expected = torch.stack([x[:, head, :14] @ matrices[head].T for head in range(3)], dim=1)
    assert_close(kernels.linear_by_head(x, load(kernels, torch.float32, matrices)), expected)


def test_w8a8_passes_on_a_nan_and_survives_a_row_of_zeros(kernels):
    x = torch.zeros(2, 21)
    x[1, 20] = torch.nan
    out = kernels.linear(x, load(kernels, Packing("w8a8"), torch.randn(1, 5, 21)))
    assert (out[0] == 0).all()
    assert out[1].isnan().all()
