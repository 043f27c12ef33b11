"""Chooses the sequences whose latent attention is expanded. It runs on the device, once a step.

Their contexts are laid end to end, as rows. A round expands as many rows as a workspace of fixed
size holds, and attends to them. In a graph, the number of rounds follows from the padded size
alone, and those that have no rows end at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch
from shoal.kernels.triton.chip import early_launch, wait_for_inputs

_ALIGNMENT = 128  # rows. A context starts at a multiple of it, so no block has rows of two
_SHORTEST = 64  # tokens. A sequence with fewer stays absorbed
_STEP_TOKENS = 128  # for each round after the first, which bounds the time in idle rounds
# To expand a long cached context, a sequence needs so many tokens, and tokens times heads.
_TOKENS_ON_CONTEXT, _QUERIES_ON_CONTEXT = 96, 2048
_SEQUENCES = tl.constexpr(256)  # in each turn of a loop
_MARKED = tl.constexpr(64)  # tokens in each program


def has_rounds(batch: Batch) -> bool:
    return len(batch.positions) - batch.decodes >= _STEP_TOKENS


class Rounds(NamedTuple):
    """How a step's contexts go through the workspace. Layers that agree share a plan."""

    number: int
    rows: int  # in each
    tile_tokens: int
    tokens_on_context: int  # the fewest for which a longer cached context is expanded

    @classmethod
    def of(
        cls, batch: Batch, page_size: int, heads: int, most_rows: int, tile_tokens: int
    ) -> "Rounds":
        tokens, longest = len(batch.positions), batch.page_table.shape[1] * page_size
        # Enough for the longest context, beside a step full of new prompts.
        wanted = triton.cdiv(longest + 2 * tokens, _ALIGNMENT)
        blocks = max(min(most_rows // _ALIGNMENT, wanted), 1)
        if batch.prefill_context is not None:
            prefills = min(len(batch.page_table) - batch.decodes, tokens // _SHORTEST)
            wanted = batch.prefill_context // _ALIGNMENT + prefills
        number = min(triton.cdiv(wanted, blocks), 1 + tokens // _STEP_TOKENS)
        on_context = max(_TOKENS_ON_CONTEXT, _QUERIES_ON_CONTEXT // heads)
        return cls(number, blocks * _ALIGNMENT, tile_tokens, on_context)


class Plan(NamedTuple):
    """All are int32. An absorbed sequence has no rows, no tiles and a length of 0."""

    row_starts: Tensor  # [sequences + 1]: each one's first row, then the total
    tile_starts: Tensor  # likewise, for its tiles of tokens
    lengths: Tensor  # [sequences], of its context with the step's tokens
    is_absorbed: Tensor  # [tokens]


def plan_expansion(batch: Batch, rounds: Rounds) -> Plan:
    sequences, tokens = len(batch.page_table), len(batch.positions)
    plan = Plan(*map(batch.positions.new_empty, (sequences + 1, sequences + 1, sequences, tokens)))
    _plan_expansion[(triton.cdiv(tokens, _MARKED.value),)](
        *(*plan, batch.query_starts, batch.positions, tokens, sequences),
        *(rounds.number * rounds.rows, rounds.tile_tokens, rounds.tokens_on_context),
        *(_SHORTEST, _ALIGNMENT),
        **early_launch(),
    )
    return plan


@triton.jit
def filled_rows(
    row_starts: tl.tensor, sequences: tl.tensor, first_row: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """Of the workspace, in the round that begins at `first_row`."""
    return tl.minimum(tl.maximum(tl.load(row_starts + sequences) - first_row, 0), rows)


@triton.jit(do_not_specialize=["step_tokens", "sequences", "capacity"])
def _plan_expansion(
    row_starts: tl.tensor,
    tile_starts: tl.tensor,
    lengths: tl.tensor,
    is_absorbed: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    step_tokens: tl.tensor,
    sequences: tl.tensor,
    capacity: tl.tensor,  # the rows of all rounds
    TILE_TOKENS: tl.constexpr,
    TOKENS_ON_CONTEXT: tl.constexpr,
    SHORTEST: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """Every program makes the same plan, and marks some of the tokens."""
    wait_for_inputs()
    token = tl.program_id(0) * _MARKED + tl.arange(0, _MARKED)
    owners = tl.zeros_like(token)  # that are expanded
    rows_before, tiles_before = 0, 0
    for block in range(0, sequences + 1, _SEQUENCES):
        each = block + tl.arange(0, _SEQUENCES)
        first = tl.load(query_starts + each, each < sequences, other=0)
        tokens = tl.load(query_starts + each + 1, each < sequences, other=0) - first
        cached = tl.load(positions + first, tokens >= SHORTEST, other=0)
        rows = tl.cdiv(cached + tokens, ALIGNMENT) * ALIGNMENT
        is_chosen = (tokens >= SHORTEST) & ((cached <= tokens) | (tokens >= TOKENS_ON_CONTEXT))
        is_chosen &= rows <= capacity - rows_before
        is_chosen &= tl.cumsum(tl.where(is_chosen, rows, 0), 0) <= capacity - rows_before
        rows = tl.where(is_chosen, rows, 0)
        tiles = tl.where(is_chosen, tl.cdiv(tokens, TILE_TOKENS), 0)
        tl.store(row_starts + each, rows_before + tl.cumsum(rows, 0) - rows, each <= sequences)
        tl.store(tile_starts + each, tiles_before + tl.cumsum(tiles, 0) - tiles, each <= sequences)
        tl.store(lengths + each, tl.where(is_chosen, cached + tokens, 0), each < sequences)
        rows_before += tl.sum(rows)
        tiles_before += tl.sum(tiles)
        owns = is_chosen & (first <= token[:, None]) & (token[:, None] < first + tokens)
        owners += tl.sum(owns.to(tl.int32), 1)
    tl.store(is_absorbed + token, 1 - owners, token < step_tokens)
