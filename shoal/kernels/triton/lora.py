"""LoRA, as two kernels: one shrinks each row to its adapter's rank, and one expands it again.

A program takes those rows of a tile that share an adapter, so tokens need no sorting. Tiles and
splits follow only the weight's shape, which makes a row's bits the same in any batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import LoraStack
from shoal.kernels.triton.chip import Chip, dot, early_launch, wait_for_inputs

_HEIGHT, _RANKS, _STEP, _WIDTH = 32, 16, 64, 128
_SPLIT_INPUTS, _MOST_SPLITS = 512, 8  # a decode step has too few rows to fill a GPU otherwise


def add_lora(x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, chip: Chip) -> None:
    count, parts, rank, inputs = stack.a.shape
    tokens, blocks = len(x), triton.cdiv(rank, _RANKS)
    splits = min(triton.cdiv(inputs, _SPLIT_INPUTS), _MOST_SPLITS)
    low = x.new_empty(tokens, parts, splits, blocks * _RANKS, dtype=torch.float32)
    choices = min(count, _HEIGHT)  # the most adapters that a tile can have
    programs = triton.cdiv(tokens, _HEIGHT) * choices
    common = {"PARTS": parts, "MOST_RANK": rank, "SPLITS": splits, "CHOICES": choices}
    common |= {"HEIGHT": _HEIGHT, "RANKS": _RANKS, **chip.options(4, 3), **early_launch()}
    _lora_shrink[programs, blocks * splits, parts](
        *(x, stack.a, stack.ranks, slots, low, tokens),
        X_TOKEN=x.stride(0),
        X_PART=x.stride(1),
        INPUTS=inputs,
        STEP=_STEP,
        PRECISION=chip.precision(x.dtype),
        **common,
    )
    _lora_expand[programs, triton.cdiv(max(stack.widths), _WIDTH), parts](
        *(low, stack.b, stack.ranks, stack.scales, stack.starts, slots, out, tokens),
        OUTPUTS=out.shape[1],
        ALIGNMENT=math.gcd(16, *stack.widths),
        WIDTH=_WIDTH,
        PRECISION=chip.precision(x.dtype),
        **common,
    )


@triton.jit
def _own_rows(
    slots: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.tensor,
    PARTS: tl.constexpr,
    CHOICES: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile's rows, which of them are this program's, their slot, and its rank or else 0."""
    each = tl.arange(0, HEIGHT)
    rows = tl.program_id(0) // CHOICES * HEIGHT + each
    theirs = tl.load(slots + rows, rows < tokens, other=-1)
    firsts = tl.min(tl.where(theirs[:, None] == theirs[None, :], each[None, :], HEIGHT), 1)
    is_new = (firsts == each) & (theirs >= 0)
    is_chosen = is_new & (tl.cumsum(is_new.to(tl.int32), 0) == tl.program_id(0) % CHOICES + 1)
    slot = tl.max(tl.where(is_chosen, theirs, -1))
    rank = tl.load(ranks + slot * PARTS + tl.program_id(2), slot >= 0, other=0)
    return rows.to(tl.int64), theirs == slot, slot.to(tl.int64), rank


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def _lora_shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    low: tl.tensor,  # [tokens, parts, splits, whole blocks of ranks]
    tokens: tl.tensor,
    X_TOKEN: tl.constexpr,  # strides
    X_PART: tl.constexpr,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    PARTS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    CHOICES: tl.constexpr,
    HEIGHT: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (INPUTS + SPLITS * STEP - 1) // (SPLITS * STEP)
    LOW: tl.constexpr = (MOST_RANK + RANKS - 1) // RANKS * RANKS
    wait_for_inputs()
    rows, is_own, slot, rank = _own_rows(slots, ranks, tokens, PARTS, CHOICES, HEIGHT)
    part, split = tl.program_id(2), tl.program_id(1) % SPLITS
    first = tl.program_id(1) // SPLITS * RANKS
    if first < rank:
        block = first + tl.arange(0, RANKS)
        x_rows = x + rows[:, None] * X_TOKEN + part * X_PART
        a_rows = a + ((slot * PARTS + part) * MOST_RANK + block[None, :]) * INPUTS
        total = tl.zeros((HEIGHT, RANKS), tl.float32)
        for step in range(STEPS):
            k = (split * STEPS + step) * STEP + tl.arange(0, STEP)
            values = tl.load(x_rows + k[None, :], is_own[:, None] & (k < INPUTS)[None, :], 0.0)
            inside = (k < INPUTS)[:, None] & (block < rank)[None, :]
            total = dot(values, tl.load(a_rows + k[:, None], inside, 0.0), total, PRECISION)
        places = ((rows[:, None] * PARTS + part) * SPLITS + split) * LOW + block[None, :]
        tl.store(low + places, total, is_own[:, None])


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def _lora_expand(
    low: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # of every part's first column
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PARTS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    CHOICES: tl.constexpr,
    HEIGHT: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    LOW: tl.constexpr = (MOST_RANK + RANKS - 1) // RANKS * RANKS
    wait_for_inputs()
    rows, is_own, slot, rank = _own_rows(slots, ranks, tokens, PARTS, CHOICES, HEIGHT)
    part = tl.program_id(2)
    start = tl.multiple_of(tl.load(starts + part), ALIGNMENT) + tl.program_id(1) * WIDTH
    end = tl.multiple_of(tl.load(starts + part + 1), ALIGNMENT)
    if (rank > 0) & (start < end):
        columns, scale = start + tl.arange(0, WIDTH), tl.load(scales + slot * PARTS + part)
        low_rows = low + (rows[:, None] * PARTS + part) * SPLITS * LOW
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in tl.range(0, rank, RANKS, num_stages=1):  # too short to pipeline
            block, shrunk = first + tl.arange(0, RANKS), tl.zeros((HEIGHT, RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                shrunk += tl.load(low_rows + split * LOW + block[None, :], is_own[:, None], 0.0)
            b_rows = b + (slot * MOST_RANK + block[:, None]) * OUTPUTS
            inside = (block < rank)[:, None] & (columns < end)[None, :]
            weights = tl.load(b_rows + columns[None, :], inside, 0.0)
            total = dot((shrunk * scale).to(weights.dtype), weights, total, PRECISION)
        results = out + rows[:, None] * OUTPUTS + columns[None, :]
        changes = is_own[:, None] & (columns < end)[None, :]
        tl.store(results, tl.load(results, changes, 0.0).to(tl.float32) + total, changes)
