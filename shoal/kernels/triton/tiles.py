"""The tile that each matmul and attention takes.

Hopper's were chosen by timing on an H100. Other chips get smaller ones, which haven't been timed.
A choice depends on a batch only through its size, rounded up to a power of two, so that a few
steps at start-up compile them all.
"""

import math
from typing import NamedTuple

import torch
import triton

from shoal.kernels.pages import KVPages
from shoal.kernels.triton.chip import Chip
from shoal.kernels.weights import Weight

_MOST_SPLITS = 8


class MatmulTile(NamedTuple):
    """One program's share of a matmul, and how it runs."""

    rows: int
    outputs: int
    inputs: int  # in each step of its loop
    warps: int
    stages: int
    splits: int = 1  # the programs that each sum a part of the inputs
    has_descriptors: bool = False  # whether Hopper's copy engine fetches the operands


class AttentionTile(NamedTuple):
    """One program's share of attention, and how it runs."""

    rows: int
    positions: int  # in each step of its loop
    warps: int
    stages: int
    occupancy: int  # the programs to give each multiprocessor, if contexts must be split for it


def matmul_tile(
    chip: Chip, weight: Weight, all_rows: int, dtype: torch.dtype, *, may_split: bool
) -> MatmulTile:
    """For `all_rows` of activations in `dtype`, which the weight's matrices share."""
    packing, count = weight.packing, weight.count
    is_widened = bool(packing and packing.is_widened)
    all_rows = triton.next_power_of_2(all_rows)
    rows = math.ceil(all_rows / count)
    # Experts' groups are uneven, and each tile more would read its weights again.
    height = min(max(triton.next_power_of_2(rows if count == 1 else 2 * rows), 16), 128)
    item_bytes = 1 if packing and not is_widened else dtype.itemsize

    def waves(tile_rows: int, outputs: int) -> float:
        tiles = min(count, all_rows) * math.ceil(rows / tile_rows)
        return tiles * math.ceil(weight.outputs / outputs) / chip.multiprocessors

    if not chip.is_hopper or dtype == torch.float32:
        # One step for all tiles, since here it may decide the order of a sum.
        step, outputs = 128 if is_widened else 128 // item_bytes, 128 if height == 128 else 64
        height = min(height, (1 << 14) // (step * item_bytes))
        stages = 2 if dtype == torch.float32 else 3 if height > 32 else 4
        tile = MatmulTile(height, outputs, step, 8 if height == 128 else 4, stages)
    elif packing and is_widened:
        if height < 64 or (height == 64 and waves(64, 128) < 1):
            tile = MatmulTile(height, 64, 256, 4, 3, has_descriptors=height == 64)
        elif waves(height, 128) < 1:
            tile = MatmulTile(128, 64, 128, 4, 3, has_descriptors=True)
        else:  # two programs fit on a multiprocessor, and one multiplies while the other widens
            step = 128 if height == 64 or packing.is_fp4 else 64
            tile = MatmulTile(height, 128, step, 4, 2 if height == step == 128 else 3, 1, True)
    else:
        has_groups = bool(packing and packing.groups(weight.inputs) > 1)  # which need a second sum
        if height < 64:
            shape = (height, 64, 512 if waves(height, 64) <= 0.5 else 256, 4, 4)
        elif count > 1 and (height == 64 or rows < 128) and not has_groups:
            shape = (height, 128, 128, 4, 4 if height == 64 else 3)
        else:  # the smallest that needs only one wave of programs
            ladder = [(64, 64, 256, 4, 5), (128, 64, 256, 4, 4), (128, 128, 128, 8, 6)]
            ladder += [] if has_groups else [(128, 256, 128, 8, 4)]
            ladder = [ladder[0], (64, 128, 256, 4, 4)] if height == 64 else ladder
            shape = next((each for each in ladder if waves(*each[:2]) <= 1), ladder[-1])
        tile = MatmulTile(*shape[:2], shape[2] // item_bytes, *shape[3:], has_descriptors=True)

    if packing and not is_widened and packing.groups(weight.inputs) > 1:
        tile = tile._replace(inputs=math.gcd(128, packing.group_size(weight.inputs)))
    # Floats are bound by memory, which half the chip can saturate. Widening needs all of it.
    share, steps = waves(tile.rows, tile.outputs), weight.inputs // tile.inputs
    wanted = 2.9 / share if is_widened else 1 / share if share <= 0.25 else 1
    splits = min(1 << max(int(wanted).bit_length() - 1, 0), _MOST_SPLITS, max(steps // 2, 1))
    return tile._replace(splits=splits) if may_split and count == 1 else tile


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
    if chip.is_hopper and 64 < width <= 256:
        positions = middling.positions * (2 if is_plain and not exact else 1)
        many = AttentionTile(128, positions, 8, 3 if width <= 128 else 2, 1)
    elif 64 < width <= 128 and not exact:
        many = AttentionTile(128, 64, 8, stages, 1)
    return few, many
