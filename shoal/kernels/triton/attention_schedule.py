"""Shares a step's attention out among programs. It runs on the device, so one graph fits any step.

A work item is a tile of one sequence's rows. Where tiles alone wouldn't fill the chip, or would
leave it waiting on one long context, each is several items, its lanes, which split its context.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch
from shoal.kernels.triton.chip import early_launch, wait_for_inputs
from shoal.kernels.triton.softmax import split_of, window_start

_FIELDS = tl.constexpr(8)  # of an item, as `read_item` gives them
_SEQUENCES = tl.constexpr(256)  # in each turn of a loop


class Share(NamedTuple):
    """The sequences that one launch attends for, and how. Layers that agree share a schedule."""

    group: int  # the rows of a token
    fewest_rows: int  # of a sequence
    most_rows: int
    tile_rows: int
    window: int | None
    least_span: int  # of positions, that is worth a program
    merge_span: int  # the positions that take as long as merging one lane's result
    programs: int  # for each KV head, that fill the chip
    partials: int  # the results of split contexts that there is room for
    is_exact: bool


def schedule(batch: Batch, share: Share, skipped: Tensor | None = None) -> Tensor:
    """[items, fields] in int32, for as many as there could be. The spare ones have no tokens.

    A sequence gets none if its entry in `skipped` isn't 0.
    """
    sequences, rows = len(batch.page_table), len(batch.positions) * share.group
    if share.fewest_rows > share.group:
        sequences, rows = sequences - batch.decodes, rows - batch.decodes * share.group
    sequences = min(sequences, rows // share.fewest_rows)
    tiles = min(
        rows // share.tile_rows + sequences,
        sequences * triton.cdiv(share.most_rows, share.tile_rows),
    )
    items = batch.positions.new_empty(tiles + share.programs - 1, _FIELDS.value)
    inputs = (batch.query_starts, batch.positions, skipped, len(batch.page_table))
    _schedule[(len(items),)](items, *inputs, *share, num_warps=1, **early_launch())
    return items


@triton.jit
def read_item(items: tl.tensor, number: tl.tensor) -> "tuple[tl.tensor, ...]":
    """Its sequence, first token, tokens, first position, tile, lane, lanes and first partial."""
    item = items + number * _FIELDS
    sequence, first_token, tokens = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    position, tile, lane = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    return sequence, first_token, tokens, position, tile, lane, tl.load(item + 6), tl.load(item + 7)


@triton.jit
def _read_sequences(
    each: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    skipped: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    FEWEST: tl.constexpr,
    MOST: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each one's first token, tokens, first position, tiles, and the context of an average tile."""
    first = tl.load(query_starts + each, each < sequences, other=0)
    tokens = tl.load(query_starts + each + 1, each < sequences, other=0) - first
    is_ours = (tokens * GROUP >= FEWEST) & (tokens * GROUP <= MOST)
    if skipped is not None:
        is_ours &= tl.load(skipped + each, each < sequences, other=0) == 0
    position = tl.load(positions + first, is_ours, other=0)
    middle = position + tokens // 2
    context = tl.where(is_ours, middle + 1 - window_start(middle, WINDOW), 0).to(tl.int64)
    return first, tokens, position, tl.where(is_ours, tl.cdiv(tokens * GROUP, ROWS), 0), context


@triton.jit(do_not_specialize=["sequences"])
def _schedule(
    items: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    skipped: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    FEWEST: tl.constexpr,
    MOST: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    LEAST_SPAN: tl.constexpr,
    MERGE_SPAN: tl.constexpr,
    PROGRAMS: tl.constexpr,
    PARTIALS: tl.constexpr,
    IS_EXACT: tl.constexpr,
) -> None:
    """A program counts through every sequence's items, and writes the one that has its number."""
    wait_for_inputs()
    work = tl.zeros((), tl.int64)
    for block in range(0, sequences, _SEQUENCES):
        each = block + tl.arange(0, _SEQUENCES)
        found = _read_sequences(
            each, query_starts, positions, skipped, sequences, GROUP, FEWEST, MOST, ROWS, WINDOW
        )
        work += tl.sum(found[3] * found[4])

    number, taken = tl.program_id(0), 0  # less the items, and the partials, of earlier blocks
    items += number * _FIELDS
    for block in range(0, sequences, _SEQUENCES):
        each = block + tl.arange(0, _SEQUENCES)
        first, tokens, position, tiles, context = _read_sequences(
            each, query_starts, positions, skipped, sequences, GROUP, FEWEST, MOST, ROWS, WINDOW
        )
        lanes = tl.minimum(context * PROGRAMS // tl.maximum(work, 1), context // LEAST_SPAN).to(
            tl.int32
        )
        if IS_EXACT:  # the splits are fixed, and a lane may take several
            partials = (
                split_of(position + tokens - 1) + 1 - split_of(window_start(position, WINDOW))
            )
        else:  # one program merges them all, in turn
            most = tl.sqrt((context // MERGE_SPAN).to(tl.float32)).to(tl.int32)
            lanes = tl.minimum(lanes, most)
            partials = lanes
        wanted = tl.where(lanes > 1, tiles * partials, 0)
        end = taken + tl.cumsum(wanted, 0)
        lanes = tl.where((lanes > 1) & (end <= PARTIALS), tl.minimum(lanes, partials), 1)
        own = number - (tl.cumsum(tiles * lanes, 0) - tiles * lanes)
        tile = tiles - 1 - own // lanes  # the last has the longest context, so starts first
        fields = (
            each,
            first,
            tokens,
            position,
            tile,
            own % lanes,
            lanes,
            end - wanted + tile * partials,
        )
        for field in tl.static_range(_FIELDS):
            tl.store(items + field + 0 * each, fields[field], (own >= 0) & (own < tiles * lanes))
        number -= tl.sum(tiles * lanes)
        taken += tl.sum(wanted)
    if number >= 0:
        tl.store(items + tl.arange(0, _FIELDS), 0)
