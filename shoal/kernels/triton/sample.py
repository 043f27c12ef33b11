"""Token selection without sorting, in two passes over the logits.

Top-k, top-p and min-p each come down to a least weight that a token needs, and one uniform draw
then picks among the survivors in order of id. A weight lies in [0, 1], where floats sort as their
bits do, so cut-offs are integers. So are masses, in units of 2^-40: their sums are then exact.

Both passes have a program for each block of a row. The first finds the peak of each slice of the
block. The second adds up the block's mass, and copies out its candidates for the filters. One
program then searches a row's candidates for the cut-off, and reads the block that the draw is in.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.chip import early_launch, wait_for_inputs
from shoal.kernels.triton.logits import load_block

_BITS_OF_ONE = tl.constexpr(0x3F800000)
_BLOCK, _WARPS = 4096, 8
_PEAKS = 1024  # of a row. With a larger top-k, every token is a candidate
_SEARCHED = 2048  # the candidates in each turn of the search's loop


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """`settings` is float64, with a `SamplingRow` for each row."""
    rows, width = logits.shape
    block = min(triton.next_power_of_2(width), _BLOCK)
    blocks = triton.next_power_of_2(triton.cdiv(width, block))
    slices, columns = (min(block, max(count // blocks, 1)) for count in (_PEAKS, _SEARCHED))
    peaks = logits.new_empty(rows, blocks, slices)
    kept = torch.empty_like(logits, dtype=torch.int32)  # a block's candidates lie at its start
    totals = logits.new_empty(rows, blocks, 2, dtype=torch.int64)  # their count, and its mass
    tokens = logits.new_empty(rows, dtype=torch.int32)

    grid, sizes = (rows, triton.cdiv(width, block)), (width, block, blocks, slices)
    shared = (logits, settings, peaks, kept, totals)
    _find_peaks[grid](logits, peaks, *sizes, **early_launch())
    _keep_candidates[grid](*shared, *sizes, num_warps=_WARPS, **early_launch())
    _draw[(rows,)](*shared, tokens, *sizes, columns, num_warps=_WARPS, **early_launch())
    return tokens


@triton.jit
def _weigh(logits: tl.tensor, peak: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """Each token's weight, as bits. The likeliest weighs 1."""
    weight = tl.exp((logits - peak) * (1 / tl.load(settings)).to(tl.float32))
    return tl.minimum(weight, 1.0).to(tl.int32, bitcast=True)


@triton.jit
def _mass(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.float32, bitcast=True) * 1099511627776.0).to(tl.int64)


@triton.jit
def _read_filters(settings: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Top-k or else 0, top-p, min-p as bits, and whether any of them applies."""
    top_k, top_p = tl.load(settings + 1), tl.load(settings + 2)
    top_k = tl.where(top_k < WIDTH, top_k, 0).to(tl.int32)
    min_p = tl.load(settings + 3).to(tl.float32).to(tl.int32, bitcast=True)
    return top_k, top_p, min_p, (top_k > 0) | (top_p < 1) | (min_p > 0)


@triton.jit
def _read_peaks(
    peaks: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    each = tl.arange(0, BLOCKS * SLICES)
    return load_block(peaks + tl.program_id(0) * each.numel, each, tl.cdiv(WIDTH, BLOCK) * SLICES)


@triton.jit
def _find_peaks(
    logits: tl.tensor,
    peaks: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """A NaN counts as infinity."""
    wait_for_inputs()
    row, slices = tl.program_id(0).to(tl.int64), tl.program_id(1) * SLICES + tl.arange(0, SLICES)
    ids = slices[:, None] * (BLOCK // SLICES) + tl.arange(0, BLOCK // SLICES)
    x = load_block(logits + row * WIDTH, ids, WIDTH)
    tl.store(peaks + row * BLOCKS * SLICES + slices, tl.max(tl.where(x == x, x, float("inf")), 1))


@triton.jit
def _keep_candidates(
    logits: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    kept: tl.tensor,
    totals: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    settings += row * 5
    if tl.load(settings) <= 0:
        return
    some = _read_peaks(peaks, WIDTH, BLOCK, BLOCKS, SLICES)
    peak, ids = tl.max(some), first + tl.arange(0, BLOCK)
    if tl.abs(peak) == float("inf"):
        return
    bits = _weigh(load_block(logits + row * WIDTH, ids, WIDTH), peak, settings)
    totals += (row * BLOCKS + tl.program_id(1)) * 2
    tl.store(totals + 1, tl.sum(_mass(bits)))

    top_k, top_p, min_p, has_filters = _read_filters(settings, WIDTH)
    if has_filters:
        least = tl.zeros((), tl.int32)
        if top_k > 0:  # the k-th heaviest of some tokens is no heavier than that of all
            some_bits = _weigh(some, peak, settings)
            for bit in range(12):
                trial = least | 1 << 29 - bit
                least = tl.where(tl.sum((some_bits >= trial).to(tl.int32)) >= top_k, trial, least)
        else:  # all that weigh less than this have half the mass, at most, that top-p drops
            least = ((1 - top_p) / 2 / WIDTH).to(tl.float32).to(tl.int32, bitcast=True)
            least = tl.maximum(least, min_p)
        is_kept = (bits >= least) & (ids < WIDTH)
        places = first + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(kept + row * WIDTH + places, bits, is_kept)
        tl.store(totals, tl.sum(is_kept.to(tl.int32)))


@triton.jit
def _survey(
    candidates: "tuple[tl.tensor, ...]", least: tl.tensor, BY_MASS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The survivors' masses or counts, the lightest of them, and the heaviest of the rest.

    `candidates` is the places of each block's first few, the numbers of those that are left from
    each such place on, and the most of those.
    """
    cells, left, most = candidates
    amounts = tl.zeros(cells.shape, tl.int64 if BY_MASS else tl.int32)
    lightest, heaviest = tl.full(cells.shape, _BITS_OF_ONE, tl.int32), tl.zeros_like(left)
    for start in range(0, most, cells.shape[1]):
        bits = tl.load(cells + start, start < left, other=0)
        amounts += tl.where(bits >= least, _mass(bits) if BY_MASS else 1, 0)
        lightest = tl.where(bits >= least, tl.minimum(lightest, bits), lightest)
        heaviest = tl.where(bits < least, tl.maximum(heaviest, bits), heaviest)
    return amounts, lightest, heaviest


@triton.jit
def _cutoff(
    candidates: "tuple[tl.tensor, ...]", least: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The greatest cut-off from `least` up whose survivors reach `target`, by bisection.

    Each bound snaps to a weight that occurs, so the search ends once one is left between them.
    """
    most = tl.full((), _BITS_OF_ONE, tl.int32)
    while least < most:
        amounts, lightest, heaviest = _survey(candidates, least + (most - least + 1) // 2, BY_MASS)
        if tl.sum(amounts) >= target:
            least = tl.min(lightest)
        else:
            most = tl.max(heaviest)
    return least


@triton.jit
def _covering(masses: tl.tensor, point: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of masses laid end to end: which one covers the point, and how far into it that is."""
    is_before = tl.cumsum(masses, 0) <= point
    return tl.sum(is_before.to(tl.int32)), point - tl.sum(tl.where(is_before, masses, 0))


@triton.jit
def _draw(
    logits: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    kept: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, blocks, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    logits, settings = logits + row * WIDTH, settings + row * 5
    peak, best_slice = tl.max(_read_peaks(peaks, WIDTH, BLOCK, BLOCKS, SLICES), 0, True)
    if tl.abs(peak) == float("inf"):
        tl.store(tokens + row, -1)
        return
    if tl.load(settings) <= 0:
        ids = best_slice * (BLOCK // SLICES) + tl.arange(0, BLOCK // SLICES)
        tl.store(tokens + row, tl.min(tl.where(load_block(logits, ids, WIDTH) == peak, ids, WIDTH)))
        return

    totals, is_real = totals + (row * BLOCKS + blocks) * 2, blocks * BLOCK < WIDTH
    masses, least = tl.load(totals + 1, is_real, other=0), tl.zeros((), tl.int32)
    top_k, top_p, min_p, has_filters = _read_filters(settings, WIDTH)
    if has_filters:
        counts, columns = tl.load(totals, is_real, other=0).to(tl.int32), tl.arange(0, COLUMNS)
        cells = kept + row * WIDTH + blocks[:, None] * BLOCK + columns
        candidates, whole = (cells, counts[:, None] - columns, tl.max(counts)), tl.sum(masses)
        if top_k > 0:
            least = _cutoff(candidates, least, top_k, False)
            whole = tl.sum(_survey(candidates, least, True)[0])
        if top_p < 1:
            target = tl.maximum((top_p * whole.to(tl.float64)).to(tl.int64), 1)
            least = _cutoff(candidates, least, target, True)
        least = tl.maximum(least, min_p)
        masses = tl.sum(_survey(candidates, least, True)[0], 1)

    total = tl.sum(masses)
    point = tl.minimum((tl.load(settings + 4) * total.to(tl.float64)).to(tl.int64), total - 1)
    block, point = _covering(masses, point)
    bits = _weigh(load_block(logits, block * BLOCK + within, WIDTH), peak, settings)
    place = _covering(tl.where(bits >= least, _mass(bits), 0), point)[0]
    tl.store(tokens + row, block * BLOCK + place)
