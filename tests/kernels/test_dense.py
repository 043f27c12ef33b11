"""Matmul, embedding and the row-wise kernels."""

import pytest
import torch
from torch.testing import assert_close

from shoal.engine.checks.kernel_cases import with_few_digits

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def load(kernels, matrix):
    """Written in uneven pieces, as fused projections are."""
    weight = kernels.new_weight(*matrix.shape, matrix.dtype)
    cut = len(matrix) // 3
    kernels.write_weight(weight, cut, matrix[cut:])
    kernels.write_weight(weight, 0, matrix[:cut])
    return weight


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (1, 577, 131), (2, 33, 64), (3, 7, 65), (4, 64, 17), (5, 19, 200), (53, 1401, 35)],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear(kernels, reference, dtype, rows, inputs, outputs, has_bias):
    x, matrix = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5
    if dtype != torch.float32:
        x, matrix = with_few_digits(x), with_few_digits(matrix).to(dtype)
    bias = torch.randn(outputs) if has_bias else None
    expected = reference.linear(x, load(reference, matrix), bias)
    assert_close(kernels.linear(x, load(kernels, matrix), bias), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_rounding_to_int16_loses_less_than_fp16_activations_would(kernels, dtype, size):
    x, matrix = torch.randn(9, 700), torch.randn(64, 700).to(dtype)
    exact = x.double() @ matrix.double().T
    ours = kernels.linear(x * size, load(kernels, matrix)) / size
    assert (ours - exact).norm() < (x.half().double() @ matrix.double().T - exact).norm()


def test_the_largest_sums_fit_in_int32(kernels):
    """A row times itself has the largest sum that its norm allows."""
    sizes = torch.arange(128, 256)[:, None]
    for filled in (1, 2, 4, 5, 127, 128):
        rows = sizes * (torch.arange(128) < filled) * (-1.0) ** torch.arange(128)
        assert_close(kernels.linear(rows, load(kernels, rows.bfloat16())), rows @ rows.T)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_activation_beside_the_largest_weight_does_not_overflow(kernels, dtype, sign):
    """Winograd's inner product adds one input's activation to another input's weight."""
    x = sign * torch.eye(4).repeat(3, 1) * torch.linspace(1.8, 2, 12)[:, None] + 1 / 64
    weight = load(kernels, (sign * torch.eye(4) * 1.98 + 1 / 64).to(dtype))
    alone = torch.cat([kernels.linear(row[None], weight) for row in x])
    assert torch.equal(kernels.linear(x, weight), alone)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_only_its_own_results(kernels, poison):
    x, matrix = torch.randn(3, 150), torch.randn(4, 150).bfloat16()
    x[0], x[1, 149], matrix[2, 0] = 0, poison, poison
    is_spoilt = (torch.arange(3)[:, None] == 1) | (torch.arange(4) == 2)
    assert torch.equal(~kernels.linear(x, load(kernels, matrix)).isfinite(), is_spoilt)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_has_the_same_bits_in_any_batch(kernels, dtype):
    x, weight = torch.randn(161, 1203), load(kernels, torch.randn(70, 1203).to(dtype))
    together = kernels.linear(x, weight)
    for size in (1, 2, 3, 4, 5, 7, 16, 130):
        assert torch.equal(kernels.linear(x[-size:], weight), together[-size:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embed_returns_the_rows_exactly(kernels, dtype):
    matrix, ids = with_few_digits(torch.randn(101, 137)).to(dtype), torch.randperm(101).int()
    assert torch.equal(kernels.embed(ids, load(kernels, matrix), 12), matrix[ids].float() * 12)


def test_twelve_bits_hold_every_bf16_value_within_six_octaves_of_the_largest(kernels):
    values = torch.arange(128, 256) * 2.0 ** torch.arange(7)[:, None]
    values = torch.cat([values.flatten(), -values.flatten()]) / 2**20
    matrix = torch.stack([values, values.max().expand_as(values)], dim=1).bfloat16()
    weight, ids = load(kernels, matrix), torch.arange(len(matrix)).int()
    assert torch.equal(kernels.embed(ids, weight), matrix.float())
    for rows in (2, 40):  # decoded in registers, and ahead of time
        picks = torch.eye(2).repeat(rows // 2, 1)
        # The activations' scale costs a rounding or two in fp32.
        assert_close(kernels.linear(picks, weight), picks @ matrix.float().T, atol=0, rtol=3e-7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_weight_takes_the_room_that_is_reckoned_for_it(kernels, dtype):
    assert 8 * kernels.new_weight(64, 128, dtype).data.nbytes == 64 * 128 * kernels.resident_bits(
        dtype
    )


@pytest.mark.parametrize("width", [1, 7, 16, 577])
@pytest.mark.parametrize("has_update", [False, True])
def test_add_rms_norm(kernels, reference, width, has_update):
    ours, weight = torch.randn(5, width) * 0.01, torch.randn(width)
    theirs, update = ours.clone(), torch.randn(5, width) * 0.01 if has_update else None
    expected = reference.add_rms_norm(theirs, update, weight, 1e-4, 0.3)
    assert_close(kernels.add_rms_norm(ours, update, weight, 1e-4, 0.3), expected)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("width", [1, 15, 333])
def test_swiglu(kernels, reference, width):
    gate_up = torch.randn(6, 2 * width) * 4
    gate_up[:5, 0] = torch.tensor([-1e4, -90, 0, 90, 1e4])
    assert_close(kernels.swiglu(gate_up), reference.swiglu(gate_up), atol=1e-30, rtol=2e-6)


@pytest.mark.parametrize("width", [1, 15, 333])
def test_geglu(kernels, width):
    gate_up = torch.randn(6, 2 * width) * 4
    gate_up[:5, 0] = torch.tensor([-1e20, -90, 0, 90, 1e20])
    gate, up = gate_up.double().chunk(2, dim=1)  # in fp32, torch's tanh loses the small ones
    expected = torch.nn.functional.gelu(gate, approximate="tanh") * up
    assert_close(kernels.geglu(gate_up), expected.float(), atol=1e-12, rtol=2e-5)


@pytest.mark.parametrize("width", [2, 17, 5003])
def test_log_softmax(kernels, reference, width):
    logits = torch.randn(3, width) * torch.tensor([[0.1], [5], [200]])
    logits[1, 0] = -torch.inf
    assert_close(kernels.log_softmax(logits), reference.log_softmax(logits))
