"""Latent attention for a step with long prefills, whose keys and values it expands for each head.

For DeepSeek, a query and a key then take 320 products instead of 1,088, in far larger tiles. That
repays the expansion, which each step does anew, only if a sequence has enough queries. So
`expansion_plan` leaves the others absorbed. A tile whose context goes on into another round
carries its softmax's state there.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shoal.kernels.arguments import Batch, LatentLayer
from shoal.kernels.pages import KV_DTYPE, KVPages
from shoal.kernels.triton.cache import store_latent_keys
from shoal.kernels.triton.chip import Chip, dot, early_launch, wait_for_inputs
from shoal.kernels.triton.expansion_plan import Plan, Rounds, filled_rows, has_rounds
from shoal.kernels.triton.indexer import sequence_of
from shoal.kernels.triton.narrow_floats import saturate
from shoal.kernels.triton.softmax import empty_state
from shoal.kernels.triton.up_projection import expand, project_absorbed

_WIDEST = 256  # of a head's key or value, for which a tile fits
_LEAST_COLUMNS = 64  # of an operand: see `_ROW_BYTES` in chunked_scan.py
_BAND = tl.constexpr(16)  # heads whose tiles run together, to share the L2 cache
_ROTATED_TOKENS = 32  # in each program


class _Tile(NamedTuple):
    tokens: int
    positions: int  # in each step of its loop
    warps: int
    stages: int
    has_descriptors: bool = False  # whether Hopper's copy engine fetches the operands


def _tile(chip: Chip, key_dim: int, value_dim: int) -> _Tile:
    """Hopper's were chosen by timing on an H100. The others haven't been timed."""
    is_wide = key_dim + value_dim > 320
    if chip.is_hopper:
        tokens, warps = (64, 4) if is_wide else (128, 8)
        return _Tile(tokens, 64, warps, 3, has_descriptors=True)
    if chip.shared_bytes >= 160 << 10:
        return _Tile(64, 32, 8, 2) if is_wide else _Tile(128, 64, 8, 2)
    return _Tile(64, 32, 4, 2)


def is_worth_expanding(projected: Tensor, layer: LatentLayer, batch: Batch) -> bool:
    return has_rounds(batch) and max(projected.shape[2], layer.value_up.outputs) <= _WIDEST


def expanded_attention(
    projected: Tensor,
    compressed: Tensor,
    layer: LatentLayer,
    pages: KVPages,
    batch: Batch,
    chip: Chip,
    workspace_bytes: int,
    counters: Tensor,
    plan_for: Callable[[Batch, Rounds], Plan],
    attend_absorbed: Callable[[Tensor, Rounds], Tensor],
) -> Tensor:
    """`attend_absorbed` takes queries in the latent space, and skips what the plan expands."""
    (tokens, heads, key_dim), value_dim = projected.shape, layer.value_up.outputs
    tile = _tile(chip, key_dim, value_dim)
    most_rows = workspace_bytes // (heads * (key_dim + value_dim) * KV_DTYPE.itemsize)
    rounds = Rounds.of(batch, pages.keys.shape[2], heads, most_rows, tile.tokens)
    plan, out = plan_for(batch, rounds), projected.new_empty(tokens, heads, value_dim)
    store_latent_keys(compressed, layer.keys, layer.rope, pages, batch)

    queries = projected.new_empty(heads, tokens, key_dim, dtype=KV_DTYPE)
    absorbed, rotary = queries.new_empty(tokens, heads, pages.keys.shape[3]), layer.rope.shape[1]
    _rotate_queries[triton.cdiv(tokens, _ROTATED_TOKENS), heads](
        *(projected, layer.rope, batch.positions, plan.is_absorbed, queries, absorbed, tokens),
        *(heads, key_dim - rotary, layer.value_up.inputs, rotary, layer.keys.is_interleaved),
        *(_ROTATED_TOKENS, *map(triton.next_power_of_2, (key_dim - rotary, rotary))),
        **early_launch(),
    )
    project_absorbed(projected, layer.key_up, plan.is_absorbed, absorbed, chip)
    project_absorbed(attend_absorbed(absorbed, rounds), layer.value_up, plan.is_absorbed, out, chip)
    del absorbed  # the workspace can then take its memory
    _attend_in_rounds(queries, layer, pages, batch, plan, rounds, out, counters, chip, tile)
    return out.flatten(1)


def _attend_in_rounds(
    queries: Tensor,
    layer: LatentLayer,
    pages: KVPages,
    batch: Batch,
    plan: Plan,
    rounds: Rounds,
    out: Tensor,
    counters: Tensor,
    chip: Chip,
    tile: _Tile,
) -> None:
    (heads, tokens, key_dim), value_dim = queries.shape, out.shape[2]
    keys, values = (queries.new_empty(heads, rounds.rows, width) for width in (key_dim, value_dim))
    # A tile's width is a power of two, so a key of 192 is in two parts.
    front = max(1 << key_dim.bit_length() - 1, _LEAST_COLUMNS)
    back, columns = _padded(key_dim - front) if key_dim > front else 0, _padded(value_dim)
    # Only the sequence that a round's end cuts has a state to carry, but that may be any.
    carried = out.new_empty(tokens, heads, columns + 4, dtype=torch.float32)
    has_descriptors = tile.has_descriptors and not (key_dim | value_dim) % 8

    def operand(x: Tensor, height: int, width: int) -> Any:
        if not (has_descriptors and width):
            return x
        return TensorDescriptor.from_tensor(x.flatten(0, 1), [height, width])

    operands = (
        *(operand(queries, tile.tokens, width) for width in (front, back)),
        *(operand(keys, tile.positions, width) for width in (front, back)),
        operand(values, tile.positions, columns),
    )
    for first_row in range(0, rounds.number * rounds.rows, rounds.rows):
        expand(pages, layer, batch, plan, first_row, keys, values, chip)
        _attend_expanded[(chip.multiprocessors,)](
            *(*operands, plan.row_starts, plan.tile_starts, plan.lengths),
            *(batch.query_starts, carried, out, counters),
            *(tokens, len(batch.page_table), first_row, rounds.rows),
            layer.pattern.scale * math.log2(math.e),
            *(heads, key_dim, front, back, value_dim, columns, tile.tokens, tile.positions),
            has_descriptors,
            **chip.options(tile.warps, tile.stages),
            **early_launch(),
        )


def _padded(width: int) -> int:
    return max(int(triton.next_power_of_2(width)), _LEAST_COLUMNS)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_queries(
    projected: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    is_absorbed: tl.tensor,
    queries: tl.tensor,
    absorbed: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED_PLAIN: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
) -> None:
    """Writes `queries`, and the rotary part of those `absorbed` that will be read."""
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    head, is_real = tl.program_id(1).to(tl.int64), token < tokens
    dim, tail = tl.arange(0, PADDED_PLAIN)[None, :], tl.arange(0, PADDED_ROTARY)[None, :]
    pair = tl.arange(0, PADDED_ROTARY // 2)[None, :]
    has_dim, has_pair = is_real & (dim < PLAIN), is_real & (pair < ROTARY // 2)
    source = projected + (token * HEADS + head) * (PLAIN + ROTARY)
    plain = tl.load(source + dim, has_dim, other=0.0).to(tl.float32)
    if IS_INTERLEAVED:
        both = tl.load(source + PLAIN + tail, is_real & (tail < ROTARY), other=0.0)
        a, b = tl.split(tl.reshape(both, TOKENS, PADDED_ROTARY // 2, 2))
    else:
        a = tl.load(source + PLAIN + pair, has_pair, other=0.0)
        b = tl.load(source + PLAIN + ROTARY // 2 + pair, has_pair, other=0.0)
    angles = rope + tl.load(positions + token, is_real, other=0).to(tl.int64) * ROTARY + pair
    cos, sin = tl.load(angles, has_pair, 0.0), tl.load(angles + ROTARY // 2, has_pair, 0.0)
    a, b = a.to(tl.float32), b.to(tl.float32)
    a, b = saturate(a * cos - b * sin), saturate(b * cos + a * sin)

    target = queries + (head * tokens + token) * (PLAIN + ROTARY)
    tl.store(target + dim, saturate(plain), has_dim)
    tl.store(target + PLAIN + pair, a, has_pair)
    tl.store(target + PLAIN + ROTARY // 2 + pair, b, has_pair)
    has_pair &= tl.load(is_absorbed + token, is_real, other=0) > 0
    target = absorbed + (token * HEADS + head) * (LATENT + ROTARY)
    tl.store(target + LATENT + pair, a, has_pair)
    tl.store(target + LATENT + ROTARY // 2 + pair, b, has_pair)


@triton.jit
def _read(
    matrix: tl.tensor,
    top: tl.tensor,
    real_rows: tl.tensor,  # or None for all. The rest may get anything
    LEFT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_DESCRIPTORS: tl.constexpr,
) -> tl.tensor:
    if HAS_DESCRIPTORS:
        block = matrix.load([top, LEFT])
    else:
        down, across = tl.arange(0, ROWS)[:, None], LEFT + tl.arange(0, COLUMNS)[None, :]
        inside = across < WIDTH if real_rows is None else (across < WIDTH) & (down < real_rows)
        cells = matrix + top.to(tl.int64) * WIDTH + (down * WIDTH + across)
        block = tl.load(cells, inside, other=0.0)
    return block


@triton.jit(do_not_specialize=["step_tokens", "sequences", "first_row", "rows"])
def _attend_expanded(
    query_fronts: tl.tensor,
    query_backs: tl.tensor,
    key_fronts: tl.tensor,
    key_backs: tl.tensor,
    values: tl.tensor,
    row_starts: tl.tensor,
    tile_starts: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    carried: tl.tensor,  # a row is its mixed values, then its peak and its total
    out: tl.tensor,
    counter: tl.tensor,  # of the finished items. It is left at zero
    step_tokens: tl.tensor,
    sequences: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,  # times log2(e)
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_DESCRIPTORS: tl.constexpr,
) -> None:
    """An item is one head of a tile of tokens. Programs take them in turn, the latest first."""
    wait_for_inputs()
    last_row = first_row + filled_rows(row_starts, sequences, first_row, rows) - 1
    if last_row < first_row:
        return
    last_tile = tl.load(tile_starts + sequence_of(last_row, row_starts, sequences) + 1) - 1
    tiles = last_tile + 1 - tl.load(tile_starts + sequence_of(first_row, row_starts, sequences))
    down, dim = tl.arange(0, TOKENS), tl.arange(0, COLUMNS)[None, :]

    item = tl.program_id(0)
    while item < tiles * HEADS:
        band, place = item // (tiles * _BAND) * _BAND, item % (tiles * _BAND)
        members = tl.minimum(HEADS - band, _BAND)
        head, tile = band + place % members, last_tile - place // members
        sequence = sequence_of(tile, tile_starts, sequences)
        first = tl.load(query_starts + sequence) + (tile - tl.load(tile_starts + sequence)) * TOKENS
        left = tl.load(query_starts + sequence + 1) - first  # tokens, from the tile's first on
        # Rows of the workspace: the context's first, the tile's first token's, and its end.
        start = tl.load(row_starts + sequence) - first_row
        earliest = start + tl.load(lengths + sequence) - left
        end = earliest + tl.minimum(left, TOKENS)
        if end > 0:
            index, is_real = (first + down).to(tl.int64) * HEADS + head, down < left
            cells = carried + index * (COLUMNS + 4)
            peak, total, mixed = empty_state(TOKENS, COLUMNS)
            if start < 0:
                mixed = tl.load(cells[:, None] + dim, is_real[:, None], other=0.0)
                peak = tl.load(cells + COLUMNS, is_real, other=0.0)
                total = tl.load(cells + COLUMNS + 1, is_real, other=0.0)
            top = head * step_tokens + first
            front = _read(query_fronts, top, left, 0, TOKENS, FRONT, KEY_DIM, HAS_DESCRIPTORS)
            if BACK:
                back = _read(query_backs, top, left, FRONT, TOKENS, BACK, KEY_DIM, HAS_DESCRIPTORS)

            for block in range(tl.maximum(start, 0), tl.minimum(end, rows), BLOCK):
                row = head * rows + block
                key = _read(key_fronts, row, None, 0, BLOCK, FRONT, KEY_DIM, HAS_DESCRIPTORS)
                scores = dot(front, tl.trans(key), tl.zeros((TOKENS, BLOCK), tl.float32), None)
                if BACK:
                    rest = _read(key_backs, row, None, FRONT, BLOCK, BACK, KEY_DIM, HAS_DESCRIPTORS)
                    scores = dot(back, tl.trans(rest), scores, None)
                if block + BLOCK > earliest:
                    is_seen = tl.arange(0, BLOCK)[None, :] <= (earliest - block + down)[:, None]
                    scores = tl.where(is_seen, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
                weights = tl.exp2(scores * scale - new_peak[:, None])
                decay, peak = tl.exp2(peak - new_peak), new_peak
                total = total * decay + tl.sum(weights, axis=1)
                value = _read(values, row, None, 0, BLOCK, COLUMNS, VALUE_DIM, HAS_DESCRIPTORS)
                mixed = dot(weights.to(tl.float16), value, mixed * decay[:, None], None)

            if end > rows:
                tl.store(cells[:, None] + dim, mixed, is_real[:, None])
                tl.store(cells + COLUMNS, peak, is_real)
                tl.store(cells + COLUMNS + 1, total, is_real)
            else:
                inside = is_real[:, None] & (dim < VALUE_DIM)
                tl.store(out + index[:, None] * VALUE_DIM + dim, mixed / total[:, None], inside)
        finished = tl.atomic_add(counter, 1, sem="relaxed")
        if finished == tiles * HEADS - 1:
            tl.store(counter, 0)
        item = tl.num_programs(0) + finished
