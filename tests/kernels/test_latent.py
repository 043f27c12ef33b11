"""Latent attention."""

import pytest
import torch
from torch.testing import assert_close

from shoal.kernels import LatentKeys
from tests.kernels.test_attention import Scene


class LatentScene(Scene):
    def __init__(self, heads, latent, rotary, lengths, is_interleaved=True):
        super().__init__([0] * heads, rotary, lengths)
        self.sizes = (heads, latent, rotary)
        self.widths = [heads * (5 + rotary), heads * latent, latent + rotary]
        self.qkv = [torch.randn(length, sum(self.widths)) / 2 for length in lengths]
        self.keys = LatentKeys(torch.rand(latent) / 2, 0.1, is_interleaved)

    def empty_pages(self, kernels, count, page_size):
        return kernels.new_latent_pages(count, page_size, *self.sizes[1:])

    def write(self, kernels, rows, pages, batch):
        projected, absorbed, compressed = (part.contiguous() for part in rows.split(self.widths, 1))
        by_head = (part.unflatten(1, (self.sizes[0], -1)) for part in (projected, absorbed))
        return kernels.store_latent(*by_head, compressed, self.keys, self.rope, pages, batch)


@pytest.mark.parametrize(
    ("heads", "latent", "rotary", "page_size", "is_interleaved"),
    [(1, 3, 2, 1, True), (5, 26, 6, 7, False), (18, 512, 64, 16, True)],
)
def test_ragged_batches_match_the_reference(
    kernels, reference, heads, latent, rotary, page_size, is_interleaved
):
    length = 70 if heads == 1 else 9
    scene = LatentScene(heads, latent, rotary, [length, 3], is_interleaved)
    ours, theirs = (scene.new_cache(each, page_size) for each in (kernels, reference))
    for spans in (
        {0: range(length - 1), 1: range(1)},
        {0: range(length - 1, length), 1: range(1, 3)},
    ):
        queries, batch = scene.store(kernels, ours, spans)
        assert_close(queries, scene.store(reference, theirs, spans)[0].to(queries.dtype))
        assert_close(ours.keys, theirs.keys, equal_nan=True)
        arguments = (queries, ours, scene.pattern, batch)
        slack = {"atol": 1e-3, "rtol": 1e-3} if queries.dtype == torch.float16 else {}
        assert_close(kernels.attention(*arguments), reference.attention(*arguments), **slack)


def test_decode_has_the_bits_of_prefill(kernels):
    scene = LatentScene(2, 20, 4, [70])
    whole = scene.step(kernels, scene.new_cache(kernels, 16), {0: range(70)})
    pages, spans = (
        scene.new_cache(kernels, 5),
        [range(63), range(63, 64), range(64, 69), range(69, 70)],
    )
    assert torch.equal(torch.cat([scene.step(kernels, pages, {0: span}) for span in spans]), whole)
