"""The tile that each matmul and attention takes: a tuned one, or else the usual one.

Hopper's usual tiles were chosen on an H100. Other chips get smaller ones, which haven't been timed.
A choice depends on a batch only through its size, rounded up to a power of two, so that a few
steps at start-up compile them all.
"""

import math
from typing import NamedTuple, Self

import torch

from shoal.kernels.pages import KVPages, RowPages
from shoal.kernels.triton.chip import Chip
from shoal.kernels.triton.tile_table import (
    AttentionTile,
    MatmulTile,
    attention_name,
    matmul_name,
    rounded_rows,
)
from shoal.kernels.weights import Packing, Weight

MOST_SPLITS = 8
_WIDENING_WAVES = 2.9  # the most that splitting may bring about
_FEW_ROWS = 32


class Product(NamedTuple):
    """A matmul to choose a tile for."""

    chip: Chip
    weight: Weight
    all_rows: int  # a power of two, which the weight's matrices share

    @classmethod
    def of(cls, chip: Chip, weight: Weight, rows: int) -> Self:
        return cls(chip, weight, rounded_rows(rows, weight.count))

    @property
    def rows(self) -> int:
        """Of the average matrix."""
        return math.ceil(self.all_rows / self.weight.count)

    @property
    def tile_rows(self) -> int:
        """Experts' groups are uneven, and each tile more would read its weights again."""
        rows = self.rows if self.weight.count == 1 else 2 * self.rows
        return min(max(1 << (rows - 1).bit_length(), 16), 128)

    def waves(self, rows: int, outputs: int) -> float:
        """The programs for each multiprocessor, with tiles of this size."""
        down = min(self.weight.count, self.all_rows) * math.ceil(self.rows / rows)
        return down * math.ceil(self.weight.outputs / outputs) / self.chip.multiprocessors


def prefers_vendor(chip: Chip, weight: Weight, rows: int, dtype: torch.dtype) -> bool:
    """Whether torch's own matmul is the faster. For a few rows on an H100, it is slower."""
    if (name := matmul_name(weight, rows)) in chip.tuned_tiles:
        return chip.tuned_tiles[name] is None
    return not (chip.is_hopper and rows <= _FEW_ROWS and dtype != torch.float32)


def scales_each_step(weight: Weight) -> bool:
    """Whether codes are multiplied as they are, and each step's product is then scaled."""
    packing = weight.packing
    return bool(packing and not packing.is_widened and packing.groups(weight.inputs) > 1)


def least_step(packing: Packing | None) -> int:
    """A step's inputs take whole words of scales, and whole blocks of high bits."""
    return 128 if packing and (packing.is_fp4 or packing.high_bits == 1) else 64


def matmul_tile(
    chip: Chip, weight: Weight, rows: int, dtype: torch.dtype, *, may_split: bool
) -> MatmulTile:
    """For so many `rows` of activations in `dtype`."""
    if isinstance(tuned := chip.tuned_tiles.get(matmul_name(weight, rows)), MatmulTile):
        return tuned
    product, packing = Product.of(chip, weight, rows), weight.packing
    is_widened = bool(packing and packing.is_widened)
    item_bytes = 1 if packing and not is_widened else dtype.itemsize
    if not chip.is_hopper or dtype == torch.float32:
        tile = _untuned(product, 128 if is_widened else 128 // item_bytes, item_bytes)
    elif packing and is_widened:
        tile = _widening(product, packing)
    else:
        tile = _direct(product, item_bytes, has_two_sums=scales_each_step(weight))
    if packing and scales_each_step(weight):
        tile = tile._replace(inputs=math.gcd(128, packing.group_size(weight.inputs)))
    if not may_split or weight.count > 1:
        return tile

    # A quarter of the chip can keep memory busy, but widening needs all of it, twice over.
    waves = product.waves(tile.rows, tile.outputs)
    wanted = int(_WIDENING_WAVES / waves if is_widened else 1 / waves if waves <= 0.25 else 1)
    most = min(wanted, MOST_SPLITS, weight.inputs // tile.inputs // 2)
    return tile._replace(splits=1 << max(most.bit_length() - 1, 0))


def _untuned(product: Product, inputs: int, item_bytes: int) -> MatmulTile:
    """All have one number of `inputs`, since here it may decide the order of a sum."""
    rows = min(product.tile_rows, (16 << 10) // (inputs * item_bytes))
    outputs = 128 if product.tile_rows == 128 else 64
    stages = 2 if item_bytes == 4 else 3 if rows > 32 else 4
    return MatmulTile(rows, outputs, inputs, warps=8 if rows == 128 else 4, stages=stages)


def _widening(product: Product, packing: Packing) -> MatmulTile:
    """Several programs fit on a multiprocessor, so that one multiplies while another widens."""
    rows = product.tile_rows
    if rows >= 64 and product.waves(rows, 128) >= 1:
        inputs = 128 if rows == 64 else least_step(packing)
        stages = 2 if rows == inputs == 128 else 3
        return MatmulTile(rows, 128, inputs, warps=4, stages=stages, has_descriptors=True)
    inputs = 128 if rows == 128 else 256
    return MatmulTile(rows, 64, inputs, warps=4, stages=3, has_descriptors=rows >= 64)


def _direct(product: Product, item_bytes: int, *, has_two_sums: bool) -> MatmulTile:
    """For weights that tensor cores take as they are."""

    def tile(rows: int, outputs: int, step_bytes: int, warps: int, stages: int) -> MatmulTile:
        inputs = step_bytes // item_bytes
        return MatmulTile(rows, outputs, inputs, warps, stages, has_descriptors=True)

    rows = product.tile_rows
    if rows < 64:
        return tile(rows, 64, 512 if product.waves(rows, 64) <= 0.5 else 256, warps=4, stages=4)
    if product.weight.count > 1 and product.rows < 128 and not has_two_sums:
        return tile(rows, 128, 128, warps=4, stages=4 if rows == 64 else 3)
    # The smallest that needs only one wave of programs.
    choices = [tile(64, 64, 256, warps=4, stages=5)]
    if rows == 64:
        choices += [tile(64, 128, 256, warps=4, stages=4)]
    else:
        choices += [tile(128, 64, 256, warps=4, stages=4), tile(128, 128, 128, warps=8, stages=6)]
        choices += [] if has_two_sums else [tile(128, 256, 128, warps=8, stages=4)]
    return next((t for t in choices if product.waves(t.rows, t.outputs) <= 1), choices[-1])


def attention_tiles(
    chip: Chip, pages: KVPages, group: int, *, exact: bool
) -> tuple[AttentionTile, AttentionTile]:
    """For sequences with few rows, and for the rest. If `exact`, the two sum alike."""
    width, is_plain = pages.values.shape[3], pages.key_scales is None
    stages = 3 if chip.shared_bytes >= 160 << 10 else 2
    if width > 256:  # a tile's sums must fit in registers, and its keys in shared memory
        middling = AttentionTile(32, 32 if pages.is_latent and is_plain else 16, 8, stages, 1)
    elif width > 128:
        middling = AttentionTile(64, 32, 4 if chip.is_hopper else 8, stages, 1)
    else:
        middling = AttentionTile(64, 64, 4, stages, 2)

    few = many = middling
    if not exact and group <= 16:
        few = AttentionTile(16, min(middling.positions, 32), 4, 3 if width <= 256 else stages, 2)
    elif chip.is_hopper and group <= 16 and width <= 256:  # its two matrix instructions sum alike
        few = AttentionTile(16, middling.positions, 4, 3, 2)
    if chip.is_hopper and pages.is_latent and width > 256 and is_plain and not exact:
        many = AttentionTile(64, 64, 8, 2, 1)
        few = many if group >= 64 else few
    elif chip.is_hopper and 64 < width <= 256:
        positions = middling.positions * (2 if is_plain and not exact else 1)
        many = AttentionTile(128, positions, 8, 3 if width <= 128 else 2, 1)
    elif 64 < width <= 128 and not exact:
        many = AttentionTile(128, 64, 8, stages, 1)

    def tuned_or(usual: AttentionTile, *, is_prefill: bool) -> AttentionTile:
        tuned = chip.tuned_tiles.get(
            attention_name(pages, group, exact=exact, is_prefill=is_prefill)
        )
        return tuned if isinstance(tuned, AttentionTile) else usual

    return tuned_or(few, is_prefill=False), tuned_or(many, is_prefill=True)


def sparse_attention_tile(
    chip: Chip, pages: RowPages, heads: int, *, is_latent: bool, exact: bool
) -> AttentionTile:
    """One for every step: the largest whose loop spills no register, for values of 512."""
    stages, is_plain = 3 if chip.shared_bytes >= 160 << 10 else 2, pages.scales is None
    positions = 32 if is_plain else 16
    if not exact and heads <= 16:
        return AttentionTile(16, positions, 4, stages, 2)
    if not exact and heads >= 64 and is_latent and is_plain and chip.is_hopper:
        return AttentionTile(64, positions, 8, stages, 1)
    return AttentionTile(32, positions, 8, stages, 1)
