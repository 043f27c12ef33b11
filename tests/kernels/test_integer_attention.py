"""Attention over an int16 cache, against exact attention on the unrounded keys and values."""

import pytest
import torch

from tests.kernels.test_attention import RAGGED_STEPS, SHAPES, Scene

FP16_STEP = 2**-11  # the most that rounding one value to fp16 changes it by, as a share


@pytest.fixture
def integers(kernels, monkeypatch):
    if not kernels.has_integer_attention:
        pytest.skip("only the C++ kernels have it")
    monkeypatch.setattr(kernels, "kv_dtype", torch.int16)
    return kernels


def exact(scene, sequence):
    """Every position's result, in fp64."""
    heads, length = len(scene.pattern.kv_head_of), len(scene.qkv[sequence])
    rows = scene.qkv[sequence].view(length, -1, scene.head_dim).double()
    queries, keys, values = rows.split([heads, scene.kv_heads, scene.kv_heads], dim=1)
    cos, sin = scene.rope[:length, None].double().chunk(2, dim=2)

    def turn(x, which):
        if scene.norm:
            x = torch.rms_norm(x, x.shape[2:], eps=scene.norm.epsilon) * scene.norm.weights[which]
        a, b = x.chunk(2, dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)

    queries = turn(queries, 0) * (1 if scene.gains is None else scene.gains[:length, None, None])
    keys, values = (x[:, scene.pattern.kv_head_of.long()] for x in (turn(keys, 1), values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * scene.pattern.scale
    behind = torch.arange(length)[:, None] - torch.arange(length)
    is_seen = (behind >= 0) & (behind < (scene.pattern.window or length))
    weights = scores.masked_fill(~is_seen, -torch.inf).softmax(dim=2)
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def worst_error(kernels, scene, page_size, steps):
    pages, errors = scene.new_cache(kernels, page_size), []
    truths = [exact(scene, index) for index in range(len(scene.qkv))]
    for spans in steps:
        expected = torch.cat(
            [truths[index][span.start : span.stop] for index, span in spans.items()]
        )
        errors.append(
            (scene.step(kernels, pages, spans) - expected).norm(dim=1) / expected.norm(dim=1)
        )
    return float(torch.cat(errors).max())


@pytest.mark.parametrize(("kv_head_of", "head_dim", "page_size", "traits"), SHAPES)
def test_ragged_batches_are_as_precise_as_fp16(integers, kv_head_of, head_dim, page_size, traits):
    scene = Scene(kv_head_of, head_dim, [71, 3, 34], **traits)
    assert worst_error(integers, scene, page_size, RAGGED_STEPS) < FP16_STEP


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(integers, sign):
    """Every key is parallel to every query, and all values and weights are equal."""
    scene = Scene([0], 128, [130])
    scene.qkv[0].fill_(sign)[:, :128] = 1
    scene.rope[:] = torch.tensor([1.0, 0]).repeat_interleave(64)
    scene.qkv[0][0, 128:] = 0  # so that a score which changed its sign would show
    steps = [{0: range(130)}]
    pages, expected = scene.new_cache(integers, 16), exact(scene, 0).float()
    torch.testing.assert_close(scene.step(integers, pages, *steps), expected, atol=1e-3, rtol=0)


def test_python_reads_and_writes_the_kernels_own_codes(integers):
    scene, slots = Scene([0, 1], 64, [20]), torch.arange(20)
    ours, rewritten = (scene.new_cache(integers, 5) for _ in "ab")
    scene.store(integers, ours, {0: range(20)})
    for are_values in (False, True):
        rewritten.write(slots, ours.read(slots, values=are_values), values=are_values)
    for own, other in ((ours.keys, rewritten.keys), (ours.values, rewritten.values)):
        assert (own.int() - other).abs().max() <= 1


@pytest.mark.parametrize("window", [None, 21, 70])
@pytest.mark.parametrize(("chunk", "page_size"), [(1, 16), (7, 1), (20, 5), (9, 128)])
def test_bits_depend_on_neither_chunks_nor_pages(integers, chunk, page_size, window):
    scene = Scene([0, 0, 0, 1, 1, 1], 24, [140, 9], window)
    whole = scene.step(integers, scene.new_cache(integers, 16), {1: range(9), 0: range(140)})[9:]
    pages = scene.new_cache(integers, page_size)
    spans = [range(120), *(range(140)[start : start + chunk] for start in range(120, 140, chunk))]
    assert torch.equal(torch.cat([scene.step(integers, pages, {0: span}) for span in spans]), whole)


@pytest.mark.parametrize("column", [8, 16], ids=["key", "value"])
def test_a_nan_spoils_only_the_tokens_that_see_it(integers, column):
    scene = Scene([0], 8, lengths=[12], window=4)
    scene.qkv[0][5, column] = torch.nan
    mixed = scene.step(integers, scene.new_cache(integers, 16), {0: range(12)})
    assert mixed.isnan().any(dim=1).tolist() == [5 <= position < 9 for position in range(12)]
