"""The C++ matmuls on int8 activations, and the other ways to multiply 16-bit weights."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from shoal.errors import ShoalError
from shoal.kernels import Packing, Quantised
from shoal.kernels.cpu.kernels import CpuKernels
from shoal.models.quantization.quantise import HEAD_PACKING, quantise
from tests.kernels.test_quantised import load

FORMS = [
    Packing("int4", 32, int8_activations=True),
    Packing("int4", 64, is_reordered=True, int8_activations=True),
    Packing("int4", int8_activations=True),
    Packing("int8", int8_activations=True),
    Packing("int8", 128, int8_activations=True),
]
SHORT = Packing("int4", 32, int8_activations=True, has_short_scales=True)
WAYS = {"has_matrix_unit": "planes", "has_spare_adders": "winograd"}
WIDTH = 160
MANY_ROWS = 151  # so that each thread's share decodes its weights ahead


@pytest.fixture
def cpu(kernels):
    if not isinstance(kernels, CpuKernels):
        pytest.skip("only the C++ kernels take bytes")
    return kernels


@pytest.fixture(params=FORMS, ids=str)
def form(request, cpu):
    if request.param.kind not in cpu.int8_activation_kinds:
        pytest.skip("int8 weights keep 16-bit activations here")
    return request.param


def test_linear_in_any_batch(cpu, reference, form):
    x, matrix, bias = torch.randn(19, WIDTH), torch.randn(1, 37, WIDTH) / 13, torch.randn(37)
    weight = load(cpu, form, matrix)
    together = cpu.linear(x, weight, bias)
    assert_close(together, reference.linear(x, load(reference, form, matrix), bias))
    for size in (1, 2, 3, 4, 5, 6, 7):
        assert torch.equal(cpu.linear(x[-size:], weight, bias), together[-size:])


def test_a_wide_matrix_gives_a_batch_the_bits_of_its_rows_alone(cpu, form):
    """A batch may decode its weights some blocks at a time."""
    x, bias = torch.randn(MANY_ROWS, 1120), torch.randn(70)
    weight = load(cpu, form, torch.randn(1, 70, 1120))
    alone = torch.cat([cpu.linear(row[None], weight, bias) for row in x[::7]])
    assert torch.equal(cpu.linear(x, weight, bias)[::7], alone)


def test_input_scales_give_the_bits_of_multiplying_first(cpu, form):
    x, scales, bias = torch.randn(9, WIDTH), torch.rand(1, WIDTH), torch.randn(37)
    weight = load(cpu, form, torch.randn(1, 37, WIDTH))
    expected = cpu.linear(x * scales, weight, bias)
    assert torch.equal(cpu.scaled_linear(x, scales, weight, bias), expected)


def test_grouped_linear(cpu, reference, form):
    starts = torch.tensor([0, 0, 70, 71, 71, 80, 80], dtype=torch.int32)
    x, matrices = torch.randn(80, 64), torch.randn(6, 35, 64) / 7
    expected = reference.grouped_linear(x, load(reference, form, matrices), starts)
    assert_close(cpu.grouped_linear(x, load(cpu, form, matrices), starts), expected)


@pytest.mark.parametrize("pairs", [1, MANY_ROWS // 2])
def test_the_largest_products_do_not_overflow(cpu, form, pairs):
    is_int4, groups = form.kind == "int4", form.groups(WIDTH)
    codes = torch.tensor([[15], [0]] if is_int4 else [[127], [128]], dtype=torch.uint8)
    zeros = torch.tensor([[0], [16]]).expand(2, groups) if is_int4 else None
    rows = Quantised(form, codes.expand(2, WIDTH), torch.ones(2, groups), zeros)
    weight = cpu.new_weight(2, WIDTH, Packing(form.kind, form.group, int8_activations=True))
    cpu.write_weight(weight, 0, rows)
    x = torch.tensor([[1.0], [-1.0]]).repeat(pairs, WIDTH)
    assert_close(cpu.linear(x, weight), x @ rows.values().T)


def test_short_scales_change_no_bit_at_any_size(cpu):
    sizes = torch.cat([torch.zeros(1), 2.0 ** torch.arange(-26, 10)])
    matrix, x = (torch.randn(1, 37, WIDTH) * sizes[:, None]).bfloat16(), torch.randn(7, WIDTH)
    usual, short = (load(cpu, form, matrix) for form in (FORMS[0], SHORT))
    assert 2 * short.scales.nbytes == usual.scales.nbytes
    assert torch.equal(cpu.linear(x, short), cpu.linear(x, usual))


@pytest.mark.parametrize("bad", [4000, torch.nan])
def test_a_scale_that_is_too_large_to_be_short_is_refused(cpu, bad):
    with pytest.raises(ShoalError, match="too large for int4"):
        load(cpu, SHORT, torch.full((1, 5, WIDTH), bad, dtype=torch.bfloat16))


def test_an_outlier_costs_only_its_own_block_its_precision(cpu):
    x, form = torch.randn(8, WIDTH), FORMS[0]
    x[:, 0] = 1e4
    matrix = torch.randn(1, 64, WIDTH)
    matrix[..., :32] = 0
    exact = x @ quantise(matrix[0], form).values().T
    assert (cpu.linear(x, load(cpu, form, matrix)) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_row(cpu, form, bad):
    x = torch.zeros(2, WIDTH)
    x[1, 100] = bad
    out = cpu.linear(x, load(cpu, form, torch.randn(1, 5, WIDTH)))
    assert (out[0] == 0).all()
    assert out[1].isnan().all()


@pytest.mark.parametrize("width", [WIDTH, 50])
def test_a_rounded_head_is_an_embedding_too(cpu, reference, width):
    table, form = torch.randn(1, 70, width), HEAD_PACKING.with_int8_activations(width)
    ids = torch.tensor([10, 79, 9, 80, 43], dtype=torch.int32)
    rows = quantise(table[0], form).values()
    expected = torch.stack([rows[0], rows[69], rows[0] * 0, rows[0] * 0, rows[33]]) * 2
    for each in (cpu, reference):
        assert torch.equal(each.embed(ids, load(each, form, table), 2, first=10), expected)


@pytest.mark.parametrize(
    ("feature", "form"),
    [
        *itertools.product(WAYS, [torch.bfloat16, torch.float16]),
        ("has_spare_adders", Packing("int8")),
        ("has_spare_adders", Packing("int8", 128)),
        ("has_spare_adders", Packing("int4", 128, is_reordered=True)),
    ],
    ids=str,
)
def test_another_way_to_multiply_changes_no_bit(cpu, monkeypatch, feature, form):
    kernel = WAYS[feature]
    if not getattr(cpu, feature):
        pytest.skip(f"this processor has no use for {kernel}")
    for each in WAYS:
        monkeypatch.setattr(cpu, each, each == feature)
    x, matrices, bias = torch.randn(66, 192), torch.randn(2, 70, 192), torch.randn(2, 70)
    x[:3], matrices[:, :3] = 0, 0
    x[0, 0], x[1, 0], matrices[:, 0, 0], matrices[:, 1, 0] = 1.999, -1.999, 1.999, -1.999
    one, two = load(cpu, form, matrices[:1]), load(cpu, form, matrices)
    starts, called, call = torch.tensor([0, 3, 66], dtype=torch.int32), [], cpu.call
    monkeypatch.setattr(cpu, "call", lambda name, *rest: (called.append(name), call(name, *rest)))

    def products():
        by_head = cpu.linear_by_head(x.view(33, 2, 192), two).flatten(0, 1)
        grouped = cpu.grouped_linear(x, two, starts, bias)
        return torch.stack([cpu.linear(x, one, bias[0]), grouped, by_head])

    other_way = products()
    monkeypatch.setattr(cpu, feature, False)
    assert torch.equal(other_way, products())
    assert sum(name.endswith(kernel) for name in called) == 3


@pytest.mark.parametrize(
    "form",
    [torch.bfloat16, torch.float16, Packing("int8"), Packing("int4", 128, is_reordered=True)],
    ids=str,
)
def test_many_rows_in_blocks_have_the_bits_of_each_row_alone(cpu, monkeypatch, form):
    for each in WAYS:
        monkeypatch.setattr(cpu, each, False)
    x, bias = torch.randn(29, 320), torch.randn(70)
    weight, called, call = load(cpu, form, torch.randn(1, 70, 320)), [], cpu.call
    monkeypatch.setattr(cpu, "call", lambda name, *rest: (called.append(name), call(name, *rest)))
    alone = torch.cat([cpu.linear(row[None], weight, bias) for row in x])
    assert torch.equal(cpu.linear(x, weight, bias), alone)
    assert sum(name.endswith("blocked") for name in called) == 1
