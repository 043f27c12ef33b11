"""Kernels over rows of logits: logprobs and penalties."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PENALTY_BLOCK, _TOP_BLOCK = 1024, 2048


def log_softmax(logits: Tensor) -> Tensor:
    """A program reads its row block by block, in one fixed order."""
    (rows, width), out = logits.shape, torch.empty_like(logits)
    block = min(triton.next_power_of_2(width), 8192)
    _log_softmax[(rows,)](logits, out, width, block, num_warps=max(block // 512, 1))
    return out


def top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best of each block of a row, and then the best of those."""

    def best(x: Tensor, ids: Tensor | None, span: int) -> tuple[Tensor, Tensor]:
        grid = (len(x), triton.cdiv(x.shape[1], span))
        values = x.new_empty(len(x), grid[1] * count)
        out = torch.empty_like(values, dtype=torch.int32)
        _top_k[grid](x, ids, values, out, count, x.shape[1], span, _TOP_BLOCK)
        return values, out

    values, ids = best(logits, None, _TOP_BLOCK)
    return best(values, ids, values.shape[1])


def penalise(logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
    width = logits.shape[1]
    grid = (len(places), triton.cdiv(width, _PENALTY_BLOCK))
    _penalise[grid](logits, tallies, places, penalties, width, _PENALTY_BLOCK)


@triton.jit
def load_block(row: tl.tensor, ids: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(row + ids, ids < width, other=float("-inf"))


@triton.jit
def _next_best(
    row: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    last_value: tl.tensor,
    last_id: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The entry after `last` by falling value, then rising id. A NaN counts as infinity.

    If there is none, the id is `end`.
    """
    best, best_id = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), end, tl.int32)
    for start in range(first, end, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = load_block(row, ids, end)
        x = tl.where(x == x, x, float("inf"))
        is_later = (x < last_value) | ((x == last_value) & (ids > last_id))
        is_better = is_later & ((x > best) | (best_id == end)) & (ids < end)
        best, best_id = tl.where(is_better, x, best), tl.where(is_better, ids, best_id)
    value = tl.max(best)
    return value, tl.min(tl.where(best == value, best_id, end))


@triton.jit
def _log_softmax(
    logits: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offset = tl.program_id(0).to(tl.int64) * WIDTH
    peak = _next_best(logits + offset, 0, WIDTH, float("inf"), -1, BLOCK)[0]
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        totals += tl.exp(load_block(logits + offset, start + tl.arange(0, BLOCK), WIDTH) - peak)
    log_total = tl.log(tl.sum(totals))
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = load_block(logits + offset, ids, WIDTH)
        tl.store(out + offset + ids, x - peak - log_total, ids < WIDTH)


@triton.jit(do_not_specialize=["count", "width", "span"])
def _top_k(
    logits: tl.tensor,
    tokens: tl.tensor,  # each logit's, or None if that is its place
    values: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,  # of a row, for each program
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * span
    own, end = (
        (row * tl.num_programs(1) + tl.program_id(1)) * count,
        tl.minimum(first + span, width),
    )
    value, place = float("inf"), -1
    for rank in range(count):
        value, place = _next_best(logits + row * width, first, end, value, place, BLOCK)
        token = place if tokens is None else tl.load(tokens + row * width + place)
        tl.store(values + own + rank, value)
        tl.store(ids + own + rank, token)


@triton.jit
def _penalise(
    logits: tl.tensor,
    tallies: tl.tensor,
    places: tl.tensor,
    penalties: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place, penalty = places + tl.program_id(0) * 2, penalties + tl.program_id(0) * 3
    repetition, frequency, presence = tl.load(penalty), tl.load(penalty + 1), tl.load(penalty + 2)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tally = tl.load(tallies + tl.load(place + 1).to(tl.int64) * WIDTH + ids, ids < WIDTH, other=0)
    targets = logits + tl.load(place).to(tl.int64) * WIDTH + ids
    x = tl.load(targets, tally > 0)
    x = tl.where(x > 0, x / repetition, x * repetition)
    x -= tl.where(tally > 1, (tally // 2).to(tl.float32) * frequency + presence, 0.0)
    tl.store(targets, x, tally > 0)
