"""DeepSeek's indexer: a score for every row that a token can see, and the best of those rows.

Programs share out a token's context to score it. The best rows are then found in rounds. In each,
a program holds a block of candidates in its registers, and passes on the best `count`, in order.
A token's last round is the first in which one block holds all its candidates.

A row has the same place in the same tile in any batch, and the rounds only compare. So the choice
never depends on the batch.

Scratch memory is bounded, so a long step takes its tokens in slabs. A program's work follows the
real context. The number of slabs does too where the host knows it, which in a graph it doesn't.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch
from shoal.kernels.pages import RowPages
from shoal.kernels.triton.chip import Chip, dot, early_launch, wait_for_inputs
from shoal.kernels.triton.indexer import sequence_of
from shoal.kernels.triton.narrow_floats import saturate
from shoal.kernels.triton.row_cache import most_rows, offsets_of, slots_of

_SCRATCH_WORDS = 80 << 20  # of four bytes, unless one token needs more
_SCORED_ROWS = 64  # in each turn of a loop
_LEAST_SPAN = tl.constexpr(512)  # of the rows that one program scores
_OCCUPANCY = 4  # programs that score on each multiprocessor
# Of a token's programs in a full step, where its context may be far longer than the others'.
_LEAST_SCORERS, _LEAST_KEEPERS = 16, 4
_MOST_BLOCK = 1 << 13  # of candidates, which registers must hold
_LEAST_WIDTH = 64  # as `_ROW_BYTES` in chunked_scan.py
_LOWEST = tl.constexpr(-(2**31))


@dataclass(frozen=True)
class _Rounds:
    """The room for one token's candidates."""

    block: int
    blocks: list[int]  # in each round

    @classmethod
    def of(cls, rows: int, count: int) -> Self:
        padded = triton.next_power_of_2(count)
        block = max(min(8 * padded, _MOST_BLOCK), 2 * padded, 128)
        blocks = [triton.cdiv(rows, block)]
        while blocks[-1] > 1:
            blocks.append(triton.cdiv(blocks[-1] * count, block))
        return cls(block, blocks)

    @property
    def words(self) -> list[int]:
        """For each round's scores, and then for the later rounds' rows."""
        return [self.block * each for each in self.blocks + self.blocks[1:]]


def select_rows(
    queries: Tensor, weights: Tensor, keys: RowPages, batch: Batch, count: int, chip: Chip
) -> Tensor:
    (tokens, heads, width), most = queries.shape, most_rows(keys, batch)
    out = queries.new_empty(tokens, count, dtype=torch.int32)
    # It has one size at any context, so the profiling run counts it.
    words = sum(_Rounds.of(most, count).words)
    scratch = out.new_empty(min(tokens * words, max(_SCRATCH_WORDS, words)))
    for first, own, seen in _slabs(batch, keys, count, len(scratch)):
        rounds = _Rounds.of(seen, count)
        block, blocks, sizes = rounds.block, rounds.blocks, [own * each for each in rounds.words]
        scores = scratch[: sum(sizes)].split_with_sizes(sizes)
        # The first round's candidates are all the rows, and the last round passes none on.
        rows = [out, *scores[len(blocks) :], out]
        lanes = max(_OCCUPANCY * chip.multiprocessors // own, _LEAST_SCORERS)
        _score_rows[own, min(lanes, triton.cdiv(seen, _LEAST_SPAN.value))](
            *(queries, weights, keys.rows, scores[0], first, blocks[0]),
            *(batch.positions, batch.query_starts, batch.page_table, *batch.page_table.shape),
            HEADS=heads,
            WIDTH=width,
            PAGE_STRIDE=keys.rows.stride(0),
            PAGE=keys.page_size,
            RATIO=keys.ratio,
            COUNT=count,
            BLOCK=block,
            PADDED_HEADS=max(16, triton.next_power_of_2(heads)),
            PADDED_WIDTH=max(_LEAST_WIDTH, triton.next_power_of_2(width)),
            SCORED=_SCORED_ROWS,
            **chip.options(warps=4, stages=3),
            **early_launch(),
        )
        for number, each in enumerate(blocks):
            after = min(number + 1, len(blocks) - 1)
            _keep_best_rows[own, min(max(chip.multiprocessors // own, _LEAST_KEEPERS), each)](
                *(scores[number], rows[number], scores[after], rows[number + 1], out),
                *(batch.positions, first, number, each, blocks[after], keys.ratio, count, block),
                num_warps=min(max(block // 512, 1), 16),
                **early_launch(),
            )
    return out


def _slabs(batch: Batch, keys: RowPages, count: int, room: int) -> Iterator[tuple[int, int, int]]:
    """Each one's first token, its number of tokens, and the most rows that one could see."""
    tokens, most = len(batch.positions), most_rows(keys, batch)
    parts = [(0, tokens, most)]
    if batch.prefill_context:
        seen = min(triton.cdiv(batch.prefill_context, keys.ratio), most)
        parts = [(0, batch.decodes, most), (batch.decodes, tokens, seen)]
    for start, end, seen in parts:
        slab = room // sum(_Rounds.of(seen, count).words)
        yield from ((first, min(slab, end - first), seen) for first in range(start, end, slab))


@triton.jit(do_not_specialize=["first_token", "blocks", "sequences", "table_width"])
def _score_rows(
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,  # [slab, blocks * BLOCK], as integers that rank as they do
    first_token: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    page_table: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    SCORED: tl.constexpr,
) -> None:
    wait_for_inputs()
    token = (first_token + tl.program_id(0)).to(tl.int64)
    seen = (tl.load(positions + token) + 1) // RATIO
    span = tl.maximum(tl.cdiv(seen, tl.num_programs(1) * SCORED) * SCORED, _LEAST_SPAN)
    start = tl.program_id(1) * span
    if (seen <= COUNT) | (start >= seen):
        return
    end = tl.minimum(start + span, seen)
    page_ids = page_table + sequence_of(token, query_starts, sequences).to(tl.int64) * table_width
    scores += tl.program_id(0).to(tl.int64) * blocks * BLOCK

    head, dim = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED_WIDTH)[None, :]
    cells = queries + (token * HEADS + head[:, None]) * WIDTH + dim
    wide = saturate(tl.load(cells, (head[:, None] < HEADS) & (dim < WIDTH), 0.0).to(tl.float32))
    query = wide.to(tl.float16)
    rest = (wide - query.to(tl.float32)).to(tl.float16)  # only fp32 has any
    weight = tl.load(weights + token * HEADS + head, head < HEADS, other=0.0)[None, :]
    down = tl.arange(0, SCORED)
    ahead = slots_of(page_ids, start + down, start + down < end, PAGE, RATIO)
    for first in range(start, end, SCORED):
        row, offsets = first + down, offsets_of(ahead, PAGE_STRIDE, WIDTH, PAGE, RATIO)
        ahead = slots_of(page_ids, row + SCORED, row + SCORED < end, PAGE, RATIO)
        key = tl.load(cache + offsets[:, None] + dim, (row < end)[:, None] & (dim < WIDTH), 0.0)
        products = dot(key, tl.trans(query), tl.zeros((SCORED, PADDED_HEADS), tl.float32), None)
        if queries.dtype.element_ty == tl.float32:
            products = dot(key, tl.trans(rest), products, None)
        bits = tl.sum(tl.where(products > 0, products, 0.0) * weight, 1).to(tl.int32, bitcast=True)
        # A sign and a magnitude become two's complement, in which the two zeros tie.
        tl.store(scores + row, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), row < end)


@triton.jit(do_not_specialize=["first_token", "round_number", "blocks", "next_blocks"])
def _keep_best_rows(
    scores: tl.tensor,  # this and the next are [slab, blocks * BLOCK]
    rows: tl.tensor,
    next_scores: tl.tensor,
    next_rows: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    round_number: tl.tensor,
    blocks: tl.tensor,
    next_blocks: tl.tensor,
    RATIO: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    own, lane = tl.program_id(0).to(tl.int64), tl.program_id(1)
    candidates = (tl.load(positions + first_token + own) + 1) // RATIO
    out += (first_token + own) * COUNT
    each = tl.arange(0, BLOCK)
    if candidates <= COUNT:
        if (round_number == 0) & (lane == 0):
            tl.store(out + each, tl.where(each < candidates, each, -1), each < COUNT)
        return
    for _ in range(round_number):
        passed_on = candidates // BLOCK * COUNT + tl.minimum(candidates % BLOCK, COUNT)
        candidates = tl.where(candidates > BLOCK, passed_on, 0)

    for block in range(lane, tl.cdiv(candidates, BLOCK), tl.num_programs(1)):
        offset, is_real = (own * blocks + block) * BLOCK, each < candidates - block * BLOCK
        score = tl.load(scores + offset + each, is_real, other=_LOWEST)
        # The least score that is chosen, found bit by bit.
        cut = tl.where(tl.sum((score >= 0).to(tl.int32)) >= COUNT, 0, _LOWEST)
        for bit in range(31):
            trial = cut | 1 << 30 - bit
            cut = tl.where(tl.sum((score >= trial).to(tl.int32)) >= COUNT, trial, cut)
        ties = COUNT - tl.sum((score > cut).to(tl.int32))
        is_early = tl.cumsum((score == cut).to(tl.int32), 0) <= ties
        is_chosen = is_real & ((score > cut) | (score == cut) & is_early)
        place = tl.cumsum(is_chosen.to(tl.int32), 0) - 1

        row = block * BLOCK + each
        if round_number > 0:
            row = tl.load(rows + offset + each, is_real, other=0)
        if candidates <= BLOCK:
            tl.store(out + place, row, is_chosen)
        else:
            passed = own * next_blocks * BLOCK + block * COUNT
            tl.store(next_scores + passed + place, score, is_chosen)
            tl.store(next_rows + passed + place, row, is_chosen)
