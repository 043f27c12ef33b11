"""An encoder's attention, LayerNorm and GELU."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from shoal.kernels import Activation


def starts_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


@pytest.mark.parametrize(
    ("heads", "dim", "lengths"), [(3, 10, [1, 70, 6, 33]), (2, 64, [16, 7]), (1, 37, [391, 2])]
)
def test_attention_matches_the_reference_and_each_sequence_alone(
    kernels, reference, heads, dim, lengths
):
    qkv, starts = torch.randn(sum(lengths), 3, heads, dim), starts_of(lengths)
    mixed = kernels.encoder_attention(qkv, starts, 0.3)
    torch.testing.assert_close(mixed, reference.encoder_attention(qkv, starts, 0.3))
    for start, end in pairwise(starts.tolist()):
        alone = kernels.encoder_attention(qkv[start:end], starts_of([end - start]), 0.3)
        assert torch.equal(alone, mixed[start:end])


def test_a_sequence_that_isnt_finite_spoils_no_other(kernels):
    qkv = torch.randn(15, 3, 2, 10)
    qkv[5:10] = torch.nan
    is_finite = kernels.encoder_attention(qkv, starts_of([5] * 3), 1).isfinite().all(dim=1)
    assert is_finite.tolist() == [True] * 5 + [False] * 5 + [True] * 5


@pytest.mark.parametrize("width", [5, 67, 384])
def test_layer_norm(kernels, width):
    residual, update, weights = (
        torch.randn(7, width) + 5,
        torch.randn(7, width),
        torch.randn(2, width),
    )
    expected = F.layer_norm(residual + update, (width,), *weights, eps=1e-3)
    torch.testing.assert_close(kernels.add_layer_norm(residual, update, weights, 1e-3), expected)
    torch.testing.assert_close(residual, expected)


def test_exact_gelu(kernels):
    x = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([-1e30, 1e30])])[None]
    expected = F.gelu(x.double()).float()
    torch.testing.assert_close(
        kernels.activate(x, Activation.ERF_GELU), expected, atol=1e-6, rtol=1e-6
    )
