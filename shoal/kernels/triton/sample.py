"""Token selection without sorting.

Top-k, top-p and min-p each come down to a least weight that a token needs, and one uniform draw
then picks among the survivors in order of id. A weight lies in [0, 1], where floats sort as their
bits do, so cut-offs are integers. So are masses, in units of 2^-40: their sums are then exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.logits import load_block, next_best, row_options

_BITS_OF_ONE = tl.constexpr(0x3F800000)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """`settings` is float64, with a `SamplingRow` for each row."""
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    _sample[(len(logits),)](logits, settings, tokens, **row_options(logits.shape[1]))
    return tokens


@triton.jit
def _weigh(logits: tl.tensor, peak: tl.tensor, coldness: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each token's weight as bits, and its mass. The likeliest weighs 1."""
    weight = tl.minimum(tl.exp((logits - peak) * coldness), 1.0)
    return weight.to(tl.int32, bitcast=True), (weight * 1099511627776.0).to(tl.int64)


@triton.jit
def _survey(
    row: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    least: tl.tensor,
    BY_MASS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The survivors' mass or count, the lightest of them, and the heaviest of the rest."""
    amount = tl.zeros((BLOCK,), tl.int64 if BY_MASS else tl.int32)
    lightest, heaviest = tl.full((BLOCK,), _BITS_OF_ONE, tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, WIDTH, BLOCK):
        bits, mass = _weigh(load_block(row, start + tl.arange(0, BLOCK), WIDTH), peak, coldness)
        amount += tl.where(bits >= least, mass if BY_MASS else 1, 0)
        lightest = tl.where(bits >= least, tl.minimum(lightest, bits), lightest)
        heaviest = tl.where(bits < least, tl.maximum(heaviest, bits), heaviest)
    return tl.sum(amount), tl.min(lightest), tl.max(heaviest)


@triton.jit
def _cutoff(
    row: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    least: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The greatest cut-off from `least` up whose survivors reach `target`, by bisection.

    Each bound snaps to a weight that occurs, so the search ends once one is left between them.
    """
    most = tl.full((), _BITS_OF_ONE, tl.int32)
    while least < most:
        middle = least + (most - least + 1) // 2
        amount, lightest, heaviest = _survey(row, peak, coldness, middle, BY_MASS, WIDTH, BLOCK)
        least = tl.where(amount >= target, lightest, least)
        most = tl.where(amount >= target, most, heaviest)
    return least


@triton.jit
def _draw(
    row: tl.tensor, peak: tl.tensor, settings: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    coldness, top_k = (1 / tl.load(settings)).to(tl.float32), tl.load(settings + 1).to(tl.int32)
    top_p, min_p, uniform = tl.load(settings + 2), tl.load(settings + 3), tl.load(settings + 4)
    least = tl.zeros((), tl.int32)
    if (top_k > 0) & (top_k < WIDTH):
        least = _cutoff(row, peak, coldness, least, top_k, False, WIDTH, BLOCK)
    if top_p < 1:
        whole = _survey(row, peak, coldness, least, True, WIDTH, BLOCK)[0]
        target = tl.maximum((top_p * whole.to(tl.float64)).to(tl.int64), 1)
        least = _cutoff(row, peak, coldness, least, target, True, WIDTH, BLOCK)
    least = tl.maximum(least, min_p.to(tl.float32).to(tl.int32, bitcast=True))

    total = _survey(row, peak, coldness, least, True, WIDTH, BLOCK)[0]
    point = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)
    token = tl.zeros((), tl.int32)
    for start in range(0, WIDTH, BLOCK):
        if point >= 0:
            bits, mass = _weigh(load_block(row, start + tl.arange(0, BLOCK), WIDTH), peak, coldness)
            mass = tl.where(bits >= least, mass, 0)
            block_mass = tl.sum(mass)
            if point < block_mass:
                token = start + tl.sum((tl.cumsum(mass, 0) <= point).to(tl.int32))
            point -= block_mass
    return token


@triton.jit
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * WIDTH
    settings += tl.program_id(0) * 5
    peak, token = next_best(row, float("inf"), -1, WIDTH, BLOCK)
    is_finite = tl.abs(peak) < float("inf")
    if is_finite & (tl.load(settings) > 0):
        token = _draw(row, peak, settings, WIDTH, BLOCK)
    tl.store(tokens + tl.program_id(0), tl.where(is_finite, token, -1))
