"""Token selection without sorting.

Top-k, top-p and min-p each come down to a least weight that a token needs, and one uniform draw
then picks among the survivors in order of id. A weight lies in [0, 1], where floats sort as their
bits do, so cut-offs are integers. So are masses, in units of 2^-40: their sums are then exact.

One pass over a row finds its peak, and a weight that no survivor is under. A second copies out the
candidates above that, and the search for the cut-off reads only those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.logits import load_block, next_best, row_options

_BITS_OF_ONE = tl.constexpr(0x3F800000)
_MOST_CANDIDATES = 1 << 15  # with more, the search reads the whole row


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """`settings` is float64, with a `SamplingRow` for each row."""
    (rows, width), options = logits.shape, row_options(logits.shape[1])
    tokens = logits.new_empty(rows, dtype=torch.int32)
    kept = logits.new_empty(rows, min(width, _MOST_CANDIDATES))
    ids = torch.empty_like(kept, dtype=torch.int32)
    _sample[(rows,)](logits, settings, kept, ids, tokens, kept.shape[1], **options)
    return tokens


@triton.jit
def _weigh(logits: tl.tensor, peak: tl.tensor, coldness: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each token's weight as bits, and its mass. The likeliest weighs 1."""
    weight = tl.minimum(tl.exp((logits - peak) * coldness), 1.0)
    return weight.to(tl.int32, bitcast=True), (weight * 1099511627776.0).to(tl.int64)


@triton.jit
def _survey(
    row: tl.tensor,
    width: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    least: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The survivors' mass or count, the lightest of them, and the heaviest of the rest."""
    amount = tl.zeros((BLOCK,), tl.int64 if BY_MASS else tl.int32)
    lightest, heaviest = tl.full((BLOCK,), _BITS_OF_ONE, tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, width, BLOCK):
        bits, mass = _weigh(load_block(row, start + tl.arange(0, BLOCK), width), peak, coldness)
        amount += tl.where(bits >= least, mass if BY_MASS else 1, 0)
        lightest = tl.where(bits >= least, tl.minimum(lightest, bits), lightest)
        heaviest = tl.where(bits < least, tl.maximum(heaviest, bits), heaviest)
    return tl.sum(amount), tl.min(lightest), tl.max(heaviest)


@triton.jit
def _cutoff(
    row: tl.tensor,
    width: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    least: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The greatest cut-off from `least` up whose survivors reach `target`, by bisection.

    Each bound snaps to a weight that occurs, so the search ends once one is left between them.
    """
    most = tl.full((), _BITS_OF_ONE, tl.int32)
    while least < most:
        middle = least + (most - least + 1) // 2
        amount, lightest, heaviest = _survey(row, width, peak, coldness, middle, BY_MASS, BLOCK)
        least = tl.where(amount >= target, lightest, least)
        most = tl.where(amount >= target, most, heaviest)
    return least


@triton.jit
def _keep_candidates(
    row: tl.tensor,
    kept: tl.tensor,
    ids: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    least: tl.tensor,
    ROOM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Copy out those that weigh `least` or more. Gives their count, and the row's mass."""
    count, masses = tl.zeros((), tl.int32), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, WIDTH, BLOCK):
        each = start + tl.arange(0, BLOCK)
        logits = load_block(row, each, WIDTH)
        bits, mass = _weigh(logits, peak, coldness)
        masses += mass
        if (least > 0) & (count <= ROOM):
            is_kept = (bits >= least).to(tl.int32)
            places = count + tl.cumsum(is_kept, 0) - 1
            tl.store(kept + places, logits, (bits >= least) & (places < ROOM))
            tl.store(ids + places, each, (bits >= least) & (places < ROOM))
            count += tl.sum(is_kept)
    tl.debug_barrier()
    return count, tl.sum(masses)


@triton.jit
def _pick(
    row: tl.tensor,
    width: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    least: tl.tensor,
    point: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The place of the survivor whose mass covers `point`."""
    place = tl.zeros((), tl.int32)
    for start in range(0, width, BLOCK):
        if point >= 0:
            bits, mass = _weigh(load_block(row, start + tl.arange(0, BLOCK), width), peak, coldness)
            mass = tl.where(bits >= least, mass, 0)
            block_mass = tl.sum(mass)
            if point < block_mass:
                place = start + tl.sum((tl.cumsum(mass, 0) <= point).to(tl.int32))
            point -= block_mass
    return place


@triton.jit
def _draw(
    row: tl.tensor,
    kept: tl.tensor,
    ids: tl.tensor,
    peak: tl.tensor,
    some: tl.tensor,  # [BLOCK]: the logits of so many different tokens, most of the best among them
    settings: tl.tensor,
    ROOM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    coldness, top_k = (1 / tl.load(settings)).to(tl.float32), tl.load(settings + 1).to(tl.int32)
    top_p, uniform = tl.load(settings + 2), tl.load(settings + 4)
    min_p = tl.load(settings + 3).to(tl.float32).to(tl.int32, bitcast=True)
    has_top_k, least = (top_k > 0) & (top_k < WIDTH), tl.zeros((), tl.int32)
    if has_top_k:  # the k-th heaviest of some tokens is no heavier than that of all
        bits = _weigh(some, peak, coldness)[0]
        for bit in range(12):
            trial = least | 1 << 29 - bit
            least = tl.where(tl.sum((bits >= trial).to(tl.int32)) >= top_k, trial, least)
    else:  # all that weigh less than this have half the mass, at most, that top-p drops
        least = tl.maximum(
            ((1 - top_p) / 2 / WIDTH).to(tl.float32).to(tl.int32, bitcast=True), min_p
        )
    count, total = _keep_candidates(row, kept, ids, peak, coldness, least, ROOM, WIDTH, BLOCK)
    are_kept = (least > 0) & (count <= ROOM)
    row, width = kept if are_kept else row, tl.where(are_kept, count, WIDTH)

    if has_top_k:
        least = _cutoff(row, width, peak, coldness, least, top_k, False, BLOCK)
        total = _survey(row, width, peak, coldness, least, True, BLOCK)[0]
    if top_p < 1:
        target = tl.maximum((top_p * total.to(tl.float64)).to(tl.int64), 1)
        least = _cutoff(row, width, peak, coldness, least, target, True, BLOCK)
    least = tl.maximum(least, min_p)
    if least > 0:
        total = _survey(row, width, peak, coldness, least, True, BLOCK)[0]
    point = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)
    place = _pick(row, width, peak, coldness, least, point, BLOCK)
    return tl.load(ids + place, are_kept, other=place)


@triton.jit
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    kept: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    ROOM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, own = logits + tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(0) * ROOM
    settings += tl.program_id(0) * 5
    peak, token, some = next_best(row, float("inf"), -1, WIDTH, BLOCK)
    is_finite = tl.abs(peak) < float("inf")
    if is_finite & (tl.load(settings) > 0):
        token = _draw(row, kept + own, ids + own, peak, some, settings, ROOM, WIDTH, BLOCK)
    tl.store(tokens + tl.program_id(0), tl.where(is_finite, token, -1))
