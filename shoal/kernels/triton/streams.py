"""Manifold-constrained hyper-connections: a branch's way into and out of the residual streams.

The mixes' matmul has few outputs and many inputs, so programs split its sum. They do so in the same
places for any batch, and with one tile, so a token's bits don't depend on the others.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import StreamRule
from shoal.kernels.triton.chip import Chip, dot, early_launch, wait_for_inputs
from shoal.kernels.triton.elementwise import sigmoid

_TOKENS, _STEP, _SPLIT = 32, 64, 512  # of the matmul: a tile's rows, a turn's inputs, a program's
_BLOCK = 1024


def collapse_streams(streams: Tensor, rule: StreamRule, chip: Chip) -> tuple[Tensor, Tensor]:
    (tokens, n, hidden), count = streams.shape, len(rule.biases)
    splits = triton.cdiv(n * hidden, _SPLIT)
    partials = streams.new_empty(tokens, splits, count + 1)  # the last is the sum of squares
    _project_streams[triton.cdiv(tokens, _TOKENS), splits](
        *(streams, rule.weight, partials, tokens, n * hidden, count),
        *(max(16, triton.next_power_of_2(count)), _TOKENS, _STEP, _SPLIT),
        chip.precision(torch.float32),
        **chip.options(warps=4, stages=2),
        **early_launch(),
    )
    out, mixes = streams.new_empty(tokens, hidden), streams.new_empty(tokens, count - n)
    _collapse_streams[tokens, triton.cdiv(hidden, _BLOCK) + (count > n)](
        *(streams, partials, rule.scales, rule.biases, out, mixes if count > n else None),
        *(float(rule.norm_epsilon), float(rule.epsilon), rule.iterations, hidden, count),
        *(n, triton.next_power_of_2(n), splits, triton.next_power_of_2(splits), _BLOCK),
        **early_launch(),
    )
    return out, mixes


def expand_streams(streams: Tensor, update: Tensor, mixes: Tensor) -> None:
    tokens, n, hidden = streams.shape
    _expand_streams[tokens, triton.cdiv(hidden, _BLOCK)](
        streams, update, mixes, n, hidden, _BLOCK, **early_launch()
    )


@triton.jit(do_not_specialize=["tokens"])
def _project_streams(
    streams: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    MIXES: tl.constexpr,
    PADDED_MIXES: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    wait_for_inputs()
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    split, mix = tl.program_id(1), tl.arange(0, PADDED_MIXES)
    total = tl.zeros((TOKENS, PADDED_MIXES), tl.float32)
    squares = tl.zeros((TOKENS, STEP), tl.float32)
    for first in range(split * SPLIT, tl.minimum((split + 1) * SPLIT, INPUTS), STEP):
        k = tl.multiple_of(first, STEP) + tl.arange(0, STEP)[None, :]
        x = tl.load(streams + token * INPUTS + k, (token < tokens) & (k < INPUTS), other=0.0)
        rows = tl.load(weight + mix[:, None] * INPUTS + k, (mix[:, None] < MIXES) & (k < INPUTS), 0)
        total = dot(x, tl.trans(rows), total, PRECISION)
        squares = tl.fma(x, x, squares)
    partials += (token * tl.num_programs(1) + split) * (MIXES + 1)
    tl.store(partials + mix[None, :], total, (token < tokens) & (mix[None, :] < MIXES))
    tl.store(partials + MIXES, tl.sum(squares, 1, keep_dims=True), token < tokens)


@triton.jit
def _logits(
    partials: tl.tensor,  # [padded splits]: where each begins
    has_split: tl.tensor,
    gain: tl.tensor,
    biases: tl.tensor,
    mix: tl.tensor,
    has_mix: tl.tensor,
) -> tl.tensor:
    parts = tl.load(partials[:, None] + mix[None, :], has_split[:, None] & has_mix[None, :], 0.0)
    return tl.sum(parts, 0) * gain + tl.load(biases + mix, has_mix, other=0.0)


@triton.jit
def _collapse_streams(
    streams: tl.tensor,
    partials: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    mixes: tl.tensor,  # or None
    norm_epsilon: tl.tensor,
    epsilon: tl.tensor,
    ITERATIONS: tl.constexpr,
    HIDDEN: tl.constexpr,
    MIXES: tl.constexpr,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes some of a token's columns. The one past the last takes the other mixes."""
    wait_for_inputs()
    token, split = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_SPLITS)
    own, has_split = partials + (token * SPLITS + split) * (MIXES + 1), split < SPLITS
    squares = tl.sum(tl.load(own + MIXES, has_split, other=0.0))
    norm, stream = tl.rsqrt(squares / (N * HIDDEN) + norm_epsilon), tl.arange(0, PADDED_N)
    if tl.program_id(1) * BLOCK < HIDDEN:
        way_in = _logits(own, has_split, norm * tl.load(scales), biases, stream, stream < N)
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        cells = streams + (token * N + stream[:, None]) * HIDDEN + column[None, :]
        x = tl.load(cells, (stream[:, None] < N) & (column[None, :] < HIDDEN), other=0.0)
        collapsed = tl.sum((sigmoid(way_in) + epsilon)[:, None] * x, 0)
        tl.store(out + token * HIDDEN + column, collapsed, column < HIDDEN)
    elif mixes is not None:
        written, gain = mixes + token * (MIXES - N), norm * tl.load(scales + 1)
        way_out = _logits(own, has_split, gain, biases, N + stream, stream < N)
        tl.store(written + stream, 2 * sigmoid(way_out), stream < N)

        pair, gain = tl.arange(0, PADDED_N * PADDED_N), norm * tl.load(scales + 2)
        source, target = pair // PADDED_N, pair % PADDED_N
        has_pair = (source < N) & (target < N)
        flat = _logits(own, has_split, gain, biases, (2 + source) * N + target, has_pair)
        between = tl.reshape(tl.where(target < N, flat, float("-inf")), PADDED_N, PADDED_N)
        between = tl.exp(between - tl.max(between, 1, keep_dims=True))
        inside = (stream[:, None] < N) & (stream[None, :] < N)
        between = tl.where(inside, between / tl.sum(between, 1, keep_dims=True) + epsilon, 0.0)
        between = _normalised(between, inside, epsilon, 0)
        for _ in range(ITERATIONS - 1):
            between = _normalised(_normalised(between, inside, epsilon, 1), inside, epsilon, 0)
        tl.store(written + (1 + stream[:, None]) * N + stream[None, :], between, inside)


@triton.jit
def _normalised(
    x: tl.tensor, inside: tl.tensor, epsilon: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    return x / tl.where(inside, tl.sum(x, AXIS, keep_dims=True) + epsilon, 1.0)


@triton.jit
def _expand_streams(
    streams: tl.tensor,
    update: tl.tensor,
    mixes: tl.tensor,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, old = column < HIDDEN, tl.tuple([])
    streams += token * (N * HIDDEN) + column
    mixes += token * (N + N * N)
    added = tl.load(update + token * HIDDEN + column, inside, other=0.0).to(tl.float32)
    for source in tl.static_range(N):
        old += (tl.load(streams + source * HIDDEN, inside, other=0.0),)
    for target in tl.static_range(N):
        total = tl.load(mixes + target) * added
        for source in tl.static_range(N):
            total += tl.load(mixes + (1 + source) * N + target) * old[source]
        tl.store(streams + target * HIDDEN, total, inside)
