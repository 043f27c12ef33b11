"""The tiles that tuning may try next: those one change away from the best so far.

When exact, nothing that decides the order of a sum may change: a matmul's `inputs` and `splits`,
and attention's `positions`, `rows` and `warps`.
"""

import math
from collections.abc import Container, Mapping
from typing import TypeVar

import torch

from shoal.kernels.triton.chip import Chip
from shoal.kernels.triton.tile_table import AttentionTile, MatmulTile
from shoal.kernels.triton.tiles import MOST_SPLITS, Product, least_step, scales_each_step
from shoal.kernels.weights import Weight

T = TypeVar("T", MatmulTile, AttentionTile)

_MOST_SUMS = 128  # of a thread, in registers
_MOST_SPLIT_WAVES = 6  # which also bounds the counters and the partial sums that splits need


def matmul_neighbours(
    chip: Chip, weight: Weight, rows: int, dtype: torch.dtype, tile: MatmulTile, *, exact: bool
) -> list[MatmulTile]:
    """For so many `rows` of activations in `dtype`."""
    product, packing = Product.of(chip, weight, rows), weight.packing
    is_widened, has_two_sums = bool(packing and packing.is_widened), scales_each_step(weight)
    x_bytes = 1 if packing and not is_widened else dtype.itemsize
    weight_bytes = packing.bits / 8 if packing else x_bytes
    tallest = 256 if product.rows >= 256 else product.tile_rows
    allowed: dict[str, Container[int]] = {
        "rows": range(max(product.tile_rows // 2, 16) if weight.count == 1 else 16, tallest + 1),
        "outputs": range(64, 257),
        "warps": (4, 8),
    }
    if not exact:
        allowed["inputs"] = () if has_two_sums else range(least_step(packing), 257)
        allowed["splits"] = range(1, MOST_SPLITS + 1) if weight.count == 1 else ()

    def fits(each: MatmulTile) -> bool:
        step_bytes = each.inputs * (each.rows * x_bytes + each.outputs * weight_bytes)
        is_split_well = each.splits == 1 or (
            each.splits * product.waves(each.rows, each.outputs) <= _MOST_SPLIT_WAVES
            and 2 * each.splits * each.inputs <= weight.inputs
        )
        buffers = chip.options(each.warps, each.stages)["num_stages"] - 1  # at least
        return is_split_well and buffers * step_bytes < chip.shared_bytes

    def with_room_for_sums(each: MatmulTile) -> MatmulTile:
        threads = math.ceil(each.rows * each.outputs * (1 + has_two_sums) / _MOST_SUMS)
        return each._replace(warps=max(each.warps, threads // 32))

    near = _scaled(tile, allowed) + _restaged(tile, chip)
    if chip.has_descriptors:
        near.append(tile._replace(has_descriptors=not tile.has_descriptors))
    return [t for t in map(with_room_for_sums, near) if t != tile and t.warps <= 8 and fits(t)]


def attention_neighbours(
    chip: Chip, tile: AttentionTile, *, exact: bool, is_prefill: bool
) -> list[AttentionTile]:
    allowed: dict[str, Container[int]] = {"occupancy": range(1, 5)}
    if not exact:
        rows = range(32, 129) if is_prefill else range(16, 65)
        allowed |= {"rows": rows, "positions": range(16, 129), "warps": (4, 8)}
    return _scaled(tile, allowed) + _restaged(tile, chip)


def _scaled(tile: T, allowed: Mapping[str, Container[int]]) -> list[T]:
    """With one of those fields halved or doubled."""
    return [
        type(tile)(**tile._asdict() | {name: size})
        for name, sizes in allowed.items()
        for size in (getattr(tile, name) // 2, getattr(tile, name) * 2)
        if size in sizes
    ]


def _restaged(tile: T, chip: Chip) -> list[T]:
    """Only NVIDIA's chips heed `stages`."""
    counts = (tile.stages - 1, tile.stages + 1) if chip.backend == "cuda" else ()
    return [tile._replace(stages=count) for count in counts if 2 <= count <= 8]
