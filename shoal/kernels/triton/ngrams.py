"""The hashes of n-grams, whose state is a sequence's last few ids."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch, NgramHash
from shoal.kernels.pages import StatePages
from shoal.kernels.triton.states import cells, state_arguments

_HASHED_TOKENS = 64


def hash_ngrams(token_ids: Tensor, rule: NgramHash, state: StatePages, batch: Batch) -> Tensor:
    heads, longest = len(rule.starts) - 1, len(rule.multipliers)
    out, heads_each = token_ids.new_empty(len(token_ids), heads), heads // (longest - 1)
    _hash_ngrams[(len(batch.page_table),)](
        *(token_ids, rule.multipliers, rule.starts, out, *state_arguments(state, batch)),
        *(longest, heads_each, rule.end_id, triton.next_power_of_2(heads_each), _HASHED_TOKENS),
    )
    return out


@triton.jit
def _either(new: tl.tensor, is_new: tl.tensor, old: tl.tensor, is_old: tl.tensor) -> tl.tensor:
    return tl.load(new, is_new, other=0.0).to(tl.float32) + tl.load(old, is_old, other=0.0)


@triton.jit(do_not_specialize=["table_width", "pages"])
def _hash_ngrams(
    ids: tl.tensor,
    multipliers: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    memory: tl.tensor,
    offset: tl.tensor,
    PARTS: tl.constexpr,
    pages: tl.tensor,
    CHUNK: tl.constexpr,
    LONGEST: tl.constexpr,
    HEADS_EACH: tl.constexpr,
    END_ID: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    start, row = tl.load(query_starts + tl.program_id(0)), table + tl.program_id(0) * table_width
    count = tl.load(query_starts + tl.program_id(0) + 1) - start
    if count == 0:
        return
    has_past = tl.load(positions + start) > 0
    down, head = tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED_HEADS)[None, :] % HEADS_EACH
    past, source = offset + (LONGEST - 1), row + tl.load(row)
    ids += start
    for first in range(0, count, TOKENS):
        token = tl.minimum(first + down, count - 1)
        hashes, has_ended = tl.load(ids + token).to(tl.int64) * tl.load(multipliers), token < 0
        for back in tl.static_range(1, LONGEST):
            is_old = has_past & (token < back)
            old = cells(memory, past + token - back, source, is_old, pages, PARTS, CHUNK)
            earlier = _either(ids + token - back, token >= back, old, is_old).to(tl.int64)
            earlier -= (token < back).to(tl.int64)
            has_ended |= (earlier < 0) | (earlier == END_ID)
            hashes ^= tl.where(has_ended, END_ID, earlier) * tl.load(multipliers + back)
            own = (back - 1) * HEADS_EACH + head
            low, high = tl.load(starts + own), tl.load(starts + own + 1)
            hashed = out + (start + token).to(tl.int64) * ((LONGEST - 1) * HEADS_EACH) + own
            tl.store(hashed, low + hashes % (high - low))

    last, target = count + down + (1 - LONGEST), tl.load(row + 1)
    is_kept, is_past = (last < count) & (target >= 0), has_past & (last < 0)
    before = cells(memory, past + last, source, is_past, pages, PARTS, CHUNK)
    history = _either(ids + last, is_kept & (last >= 0), before, is_past) + (last >= 0).to(
        tl.float32
    )
    tl.debug_barrier()  # it may be written where it was read
    tl.store(
        cells(memory, offset + down, row + target, is_kept, pages, PARTS, CHUNK), history, is_kept
    )
