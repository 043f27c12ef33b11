"""The gated delta rule and Mamba-2's scan, a token at a time.

Prefill and decode are one compiled kernel, in which a token's arithmetic doesn't depend on where
its step began. So they agree in bits. Unless the kernels are exact, long sequences go to
`chunked_scan` instead.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch, Recurrence
from shoal.kernels.pages import StatePages
from shoal.kernels.triton import chunked_scan
from shoal.kernels.triton.chip import Chip
from shoal.kernels.triton.elementwise import sigmoid, with_strides
from shoal.kernels.triton.states import is_aligned, softplus, state_arguments, tile_cells

# The values of a head's state that a program keeps in its registers. Wide tiles suit decode, which
# is bound by memory. A prefill is bound by one token's latency, which is less in a narrow one.
_DECODE_TILE, _PREFILL_TILE, _EXACT_TILE = 4096, 2048, 1024
_MOST_PROGRAMS = 4096  # beyond which each takes several sequences, so that padding starts none
_GATED_TOKENS = tl.constexpr(32)  # whose gates are computed at once, one in each thread
_STAGES = tl.constexpr(4)  # tokens whose queries, keys and values are being loaded


def scan(
    heads: Sequence[Tensor],
    steps: Tensor,
    strengths: Tensor | None,
    rule: Recurrence,
    state: StatePages,
    batch: Batch,
    chip: Chip,
    *,
    exact: bool,
) -> Tensor:
    (tokens, count, value_dim), key_dim = heads[2].shape, heads[1].shape[2]
    out, sequences, longest = heads[2].new_empty(heads[2].shape), len(batch.page_table), tokens
    has_chunks = not exact and chunked_scan.suits(heads[1], steps, strengths, chip)
    if has_chunks and tokens - batch.decodes >= chunked_scan.shortest(steps):
        chunked_scan.chunked_scan(heads, steps, strengths, rule, state, batch, out, chip)
        longest = chunked_scan.shortest(steps) - 1
    height = triton.next_power_of_2(key_dim)
    tile = _EXACT_TILE if exact else _DECODE_TILE if has_chunks else _PREFILL_TILE
    columns = max(4, min(32, tile // height))
    tiles = count * triton.cdiv(value_dim, columns)
    _scan[tiles, min(sequences, triton.cdiv(_MOST_PROGRAMS, tiles))](
        *with_strides(*heads, steps, strengths),
        *(rule.key_head_of, rule.log_rates, rule.step_bias, rule.skips, out),
        *(*state_arguments(state, batch), sequences, longest),
        *(count, key_dim, value_dim, steps.shape[2], height, columns),
        is_aligned(state, value_dim, columns),
        num_warps=1,  # so that a sum over a key needs no barrier
    )
    return out


@triton.jit
def _pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """values[index], in fp32. A warp sums integers in one instruction."""
    bits = tl.where(tl.arange(0, values.shape[0]) == index, values.to(tl.int32, bitcast=True), 0)
    return tl.sum(bits).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["table_width", "pages", "sequences", "longest"])
def _scan(
    queries: tl.tensor,
    QUERY_TOKEN: tl.constexpr,  # strides
    QUERY_HEAD: tl.constexpr,
    keys: tl.tensor,
    KEY_TOKEN: tl.constexpr,
    KEY_HEAD: tl.constexpr,
    values: tl.tensor,
    VALUE_TOKEN: tl.constexpr,
    VALUE_HEAD: tl.constexpr,
    steps: tl.tensor,
    STEP_TOKEN: tl.constexpr,
    STEP_HEAD: tl.constexpr,
    strengths: tl.tensor,
    STRENGTH_TOKEN: tl.constexpr,
    STRENGTH_HEAD: tl.constexpr,
    key_head_of: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    skips: tl.tensor,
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
    sequences: tl.tensor,
    longest: tl.tensor,  # a sequence with more tokens is left out
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RATES: tl.constexpr,  # a head's steps: 1, or KEY_DIM
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> None:
    tiles = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    head, left = tl.program_id(0) // tiles, tl.program_id(0) % tiles * COLUMNS
    dim, across = tl.arange(0, PADDED_KEY_DIM), tl.arange(0, COLUMNS)
    has_dim, has_column = dim < KEY_DIM, left + across < VALUE_DIM
    inside, own_dim = has_dim[:, None] & has_column[None, :], tl.minimum(dim, KEY_DIM - 1)
    rows = offset + (head * KEY_DIM + own_dim[:, None]) * VALUE_DIM + left
    key_head, rate = tl.load(key_head_of + head), -tl.exp(tl.load(log_rates + head))
    bias = tl.load(step_bias + head * RATES + (0 if RATES == 1 else own_dim))
    queries += key_head * QUERY_HEAD
    keys += key_head * KEY_HEAD
    values += head * VALUE_HEAD + left
    steps += head * STEP_HEAD
    out += head * VALUE_DIM + left
    if strengths is None:
        skip = tl.load(skips + head)
    else:
        strengths += head * STRENGTH_HEAD

    for sequence in range(tl.program_id(1), sequences, tl.num_programs(1)):
        start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        row = table + sequence * table_width
        source, target = tl.load(row), tl.load(row + 1)
        if (start < end) & (end - start <= longest):
            old = tile_cells(memory, rows, row + source, inside, pages, PARTS, CHUNK, IS_ALIGNED)
            state = tl.load(old, inside & (tl.load(positions + start) > 0), other=0.0)
            decays = tl.zeros((_GATED_TOKENS,), tl.float32)
            gains = tl.zeros((_GATED_TOKENS,), tl.float32)  # strengths, or Mamba-2's steps
            for number in tl.range(start, end, num_stages=_STAGES):
                token, place = tl.cast(number, tl.int64), (number - start) % _GATED_TOKENS
                if place == 0:
                    gated = tl.minimum(token + tl.arange(0, _GATED_TOKENS), end - 1)
                    if RATES == 1:
                        gains = softplus(tl.load(steps + gated * STEP_TOKEN).to(tl.float32) + bias)
                        decays = tl.exp(rate * gains)
                    if strengths is not None:
                        gains = sigmoid(tl.load(strengths + gated * STRENGTH_TOKEN).to(tl.float32))
                query = tl.load(queries + token * QUERY_TOKEN + dim, has_dim, 0.0).to(tl.float32)
                key = tl.load(keys + token * KEY_TOKEN + dim, has_dim, 0.0).to(tl.float32)
                value = tl.load(values + token * VALUE_TOKEN + across, has_column, 0.0)
                value, gain = value.to(tl.float32)[None, :], _pick(gains, place)
                if RATES == 1:
                    state *= _pick(decays, place)
                else:
                    step = tl.load(steps + token * STEP_TOKEN + dim, has_dim, 0.0).to(tl.float32)
                    step = softplus(step + bias)[:, None]
                    state *= tl.exp(rate * step)
                if strengths is None:
                    state += key[:, None] * ((gain if RATES == 1 else step) * value)
                    result = tl.sum(query[:, None] * state, 0, keep_dims=True) + skip * value
                else:
                    key_scale = tl.rsqrt(tl.sum(key * key) + 1e-6)
                    query_scale = tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
                    recalled = key_scale * tl.sum(key[:, None] * state, 0, keep_dims=True)
                    state += key[:, None] * (gain * key_scale * (value - recalled))
                    result = query_scale * tl.sum(query[:, None] * state, 0, keep_dims=True)
                outputs = out + token * (HEADS * VALUE_DIM) + across[None, :]
                tl.store(outputs, result, has_column[None, :])

            if target >= 0:
                ids = row + target
                new = tile_cells(memory, rows, ids, inside, pages, PARTS, CHUNK, IS_ALIGNED)
                tl.store(new, state, inside)
