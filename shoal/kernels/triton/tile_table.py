"""Tiles, and the names under which those found by tuning are kept."""

from typing import NamedTuple

from shoal.kernels.pages import KVPages
from shoal.kernels.weights import Weight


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


Tile = AttentionTile | MatmulTile | None  # None is the vendor's matmul, through torch
TileTable = dict[str, Tile]


def rounded_rows(rows: int, matrices: int) -> int:
    """The most rows that share a tile with so many. No tile is less than 16 high."""
    return max(1 << (rows - 1).bit_length(), 16 if matrices == 1 else 1)


def matmul_name(weight: Weight, rows: int) -> str:
    form = f"{packing.kind}/{packing.group}" if (packing := weight.packing) else "floats"
    shape = f"{weight.count} x {weight.outputs} x {weight.inputs}"
    return f"matmul of {shape} in {form}, {rounded_rows(rows, weight.count)} rows"


def attention_name(pages: KVPages, group: int, *, exact: bool, is_prefill: bool) -> str:
    _, kv_heads, _, width = pages.keys.shape
    kind = "exact " * exact + ("prefill" if is_prefill else "decode")
    return f"attention of {kv_heads} x {group} x {width} in {pages.keys.dtype}, {kind}"
