from typing import NamedTuple

import triton


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1
    tma: bool = False
    flip: bool = False


class AttentionTile(NamedTuple):
    rows: int
    positions: int
    warps: int
    stages: int
    occupancy: int
    least_span: int
    ahead: bool = False


def matmul_tile(chip, x, weight, may_split):
    rows = len(x) // weight.count
    if rows <= 16:
        return Tile(16, 64, 128, 4, 4, 2 if may_split else 1)
    return Tile(128, 128, 128, 8, 3)


def attention_tiles(chip, pages, group, exact, is_sparse):
    if is_sparse:
        return [AttentionTile(16, 64, 4, 5, 2, 64)] * 2
    if exact:
        return [AttentionTile(64, 64, 4, 5, 2, 64)] * 2
    return AttentionTile(16, 64, 4, 5, 2, 64), AttentionTile(128, 64, 8, 5, 1, 256)
