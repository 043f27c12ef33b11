"""Kernels over rows of logits. A program reads its row block by block, in one fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PENALTY_BLOCK = 1024


def row_options(width: int) -> dict[str, int]:
    """For a kernel with one program for each row."""
    block = min(triton.next_power_of_2(width), 8192)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(block // 512, 1)}


def log_softmax(logits: Tensor) -> Tensor:
    out = torch.empty_like(logits)
    _log_softmax[(len(logits),)](logits, out, **row_options(logits.shape[1]))
    return out


def top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values = logits.new_empty(len(logits), count)
    ids = torch.empty_like(values, dtype=torch.int32)
    _top_k[(len(logits),)](logits, values, ids, count, **row_options(logits.shape[1]))
    return values, ids


def penalise(logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
    width = logits.shape[1]
    grid = (len(places), triton.cdiv(width, _PENALTY_BLOCK))
    _penalise[grid](logits, tallies, places, penalties, width, _PENALTY_BLOCK)


@triton.jit
def load_block(row: tl.tensor, ids: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(row + ids, ids < width, other=float("-inf"))


@triton.jit
def next_best(
    row: tl.tensor,
    last_value: tl.tensor,
    last_id: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The entry after `last` by falling value, then rising id. A NaN counts as infinity.

    Returns its value, its id, and the best value at each place within a block.
    """
    best, best_id = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), WIDTH, tl.int32)
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = load_block(row, ids, WIDTH)
        x = tl.where(x == x, x, float("inf"))
        is_later = (x < last_value) | ((x == last_value) & (ids > last_id))
        is_better = is_later & ((x > best) | (best_id == WIDTH)) & (ids < WIDTH)
        best, best_id = tl.where(is_better, x, best), tl.where(is_better, ids, best_id)
    value = tl.max(best)
    return value, tl.min(tl.where(best == value, best_id, WIDTH)), best


@triton.jit
def _log_softmax(
    logits: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offset = tl.program_id(0).to(tl.int64) * WIDTH
    peak = next_best(logits + offset, float("inf"), -1, WIDTH, BLOCK)[0]
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        totals += tl.exp(load_block(logits + offset, start + tl.arange(0, BLOCK), WIDTH) - peak)
    log_total = tl.log(tl.sum(totals))
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = load_block(logits + offset, ids, WIDTH)
        tl.store(out + offset + ids, x - peak - log_total, ids < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _top_k(
    logits: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    value, token = float("inf"), -1
    for rank in range(count):
        value, token, _best = next_best(logits + row * WIDTH, value, token, WIDTH, BLOCK)
        tl.store(values + row * count + rank, value)
        tl.store(ids + row * count + rank, token)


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
