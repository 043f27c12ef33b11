"""The kernels of recurrent, sparse and gated layers, of 8-bit caches, and of 4-bit floats."""

import pytest
import torch

from shoal.engine.checks.kernel_cases import Sizes, with_few_digits
from shoal.engine.checks.kernel_checks import check_kernels
from shoal.kernels import KV_DTYPES, AttentionPattern, Batch, Quantised, Routing
from shoal.kernels.weights import MXFP4, NVFP4

CHECKS = [
    *("activate", "clamped_swiglu", "rms_norm, in groups", "short_conv", "hash_ngrams"),
    *("delta rule", "delta rule, by dim", "selective scan", "recurrent, exactness"),
    *("attention, sinks", "attention, sparse", "linear, mxfp4", "linear, nvfp4"),
    *("rotate", "store_rows", "select_rows", "attention to rows", "compress", "streams"),
    *("limited_swiglu", "route_by_token"),
    *(f"{kind}, {dtype} KV" for kind in ("attention", "latent") for dtype in ("fp8", "int8")),
]


@pytest.mark.parametrize("name", CHECKS)
def test_against_the_reference(kernels, name):
    [finding] = check_kernels(kernels, torch.float32, Sizes(context=37, head_dim=26), only=[name])
    assert finding.verdict == "ok", finding.detail


def test_heads_as_wide_as_gemma_4s(kernels):
    sizes = Sizes(context=37, heads=2, kv_heads=1, head_dim=512)
    [finding] = check_kernels(kernels, torch.float32, sizes, only=["attention"])
    assert finding.verdict == "ok", finding.detail


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_a_cache_holds_the_nearest_code(kernels, reference, monkeypatch, dtype):
    """Every code, every midpoint between two, and values just beside those."""
    levels = torch.arange(127).byte().view(torch.float8_e4m3fn).float()
    levels = levels if dtype == "fp8" else torch.arange(128.0)
    middles = (levels[1:] + levels[:-1]) / 2
    values = torch.cat([levels, middles, middles * 1.001, middles * 0.999])
    heads, zero = torch.cat([values, -values])[None, None], torch.zeros(1, dtype=torch.int32)
    batch, found = Batch(zero, zero, zero, torch.tensor([0, 1]).int(), zero[None]), []
    for each in (kernels, reference):
        monkeypatch.setattr(each, "kv_dtype", KV_DTYPES[dtype])
        pages = each.new_pages(1, 1, 1, heads.shape[2])
        each.rotate_and_store([heads] * 3, torch.tensor([[1.0, 0]]), pages, batch)
        found.append(torch.cat([pages.read(zero), pages.read(zero, values=True)]))
    assert torch.equal(*found)
    assert torch.equal(found[0][0, 0, : len(levels)], levels)


@pytest.mark.parametrize(
    ("packing", "scale_byte", "row_scale", "worth"),
    [(MXFP4, 125, None, 0.25), (NVFP4, 0x3C, 4.0, 6)],
)
def test_every_4_bit_float_has_its_value(kernels, packing, scale_byte, row_scale, worth):
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    codes, scales = torch.arange(16).byte()[None], torch.tensor([[scale_byte]]).byte()
    rows = Quantised(packing, codes, scales, row_scales=row_scale and torch.tensor([row_scale]))
    weight = kernels.new_weight(1, 16, packing)
    kernels.write_weight(weight, 0, rows)
    expected = [worth * sign * size for sign in (1, -1) for size in sizes]
    assert kernels.linear(torch.eye(16), weight)[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_a_value_beyond_fp16_stays_finite(kernels, monkeypatch, dtype):
    monkeypatch.setattr(kernels, "kv_dtype", KV_DTYPES[dtype])
    both, heads = torch.arange(2).int(), torch.full((2, 1, 4), 1e5)
    batch, pages = Batch(both, both, both, 2 * both, both[None, :1]), kernels.new_pages(1, 1, 2, 4)
    queries = kernels.rotate_and_store([heads / 1e5, heads, heads], torch.eye(2), pages, batch)
    pattern = AttentionPattern.of([0], 1, kernels.device)
    assert kernels.attention(queries, pages, pattern, batch).isfinite().all()


def test_experts_biases_and_gains(kernels):
    matrices, biases = with_few_digits(torch.randn(3, 37, 20)), torch.randn(3, 37)
    weight, x = kernels.new_weight(37, 20, torch.float32, 3), torch.randn(5, 20)
    for index, matrix in enumerate(matrices):
        kernels.write_weight(weight, 0, matrix, index)
    owners, starts = [0, 0, 2, 2, 2], torch.tensor([0, 2, 2, 5]).int()
    expected = torch.einsum("rk,rnk->rn", x, matrices[owners]) + biases[owners]
    torch.testing.assert_close(kernels.grouped_linear(x, weight, starts, biases), expected)

    gains = torch.rand(20)
    ids, plain = kernels.route(x, Routing(3))
    torch.testing.assert_close(kernels.route(x, Routing(3, gains=gains))[1], plain * gains[ids])
