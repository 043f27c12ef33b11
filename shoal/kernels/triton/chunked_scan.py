"""The gated delta rule and Mamba-2's scan on the matrix units, 64 tokens at a time.

Within a chunk, let S be the state before it, f[i] the decay from there up to token i, and b the
strengths. With unit keys K and queries Q, the delta rule's UT transform is

    T = inverse(I + b * strictly_lower(K @ K.T))
    R = V - f * (K @ S)
    out = f * (Q @ S) + M @ R       M[i, j] = (lower(Q @ K.T) @ T)[i, j] * b[j] * f[i] / f[j]
    S = f[-1] * S + W.T @ R         W[j] = (T.T @ K)[j] * b[j] * f[-1] / f[j]

T has no decay in it, and no entry above 1. Mamba-2's SSD form is the same with T = I, R = V and
the steps for b. One kernel finds M and W for all chunks at once, and another carries S along them.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch, Recurrence
from shoal.kernels.pages import StatePages
from shoal.kernels.triton.chip import IS_INTERPRETED, Chip, dot
from shoal.kernels.triton.elementwise import sigmoid, with_strides
from shoal.kernels.triton.states import is_aligned, softplus, state_arguments, tile_cells

SHORTEST = 16  # tokens. A sequence with fewer is left to the token scan
_TOKENS = 64  # of a chunk
# The least in a row of an operand. With operands of 32 and of 64 columns in bf16, ptxas 12.8
# can compute a wgmma descriptor from the wrong register, for wrong results or an illegal access.
_ROW_BYTES = 128
_MOST_LANES = 8  # programs for a tile of the state, which share out the sequences
_SEARCHED = tl.constexpr(256)  # sequences at a time


def suits(keys: Tensor, steps: Tensor, chip: Chip) -> bool:
    """Whether the layer has a chunked form that fits the chip."""
    # `_prepare_chunks` shares up to three tiles of queries or keys, in two parts if they are split.
    tile = _TOKENS * _padded(keys.shape[2]) * _operand_dtype(keys).itemsize
    needed = 3 * tile * (2 if chip.precision(_operand_dtype(keys)) == "tf32x3" else 1) + 1024
    return steps.shape[2] == 1 and (chip.is_interpreter or needed <= chip.shared_bytes)


def chunked_scan(
    heads: Sequence[Tensor],
    steps: Tensor,
    strengths: Tensor | None,
    rule: Recurrence,
    state: StatePages,
    batch: Batch,
    out: Tensor,
    chip: Chip,
) -> None:
    """For the sequences that have at least `SHORTEST` tokens. The prefills have as many in all."""
    (tokens, count, value_dim), key_dim = out.shape, heads[1].shape[2]
    sequences, prefilled = len(batch.page_table), tokens - batch.decodes
    most = min(sequences - batch.decodes, prefilled // SHORTEST)  # long sequences
    dtype, width = _operand_dtype(out), _padded(key_dim)
    mixes = out.new_empty(tokens, count, _TOKENS, dtype=dtype)  # M
    writes = None if strengths is None else out.new_empty(tokens, count, width, dtype=dtype)  # W
    scales = out.new_empty(count, 3, tokens, dtype=torch.float32)
    # Columns of the state in a program. Without wgmma, the operands take registers too.
    columns = 32 if chip.backend == "cuda" and int(chip.arch) < 90 else _ROW_BYTES // dtype.itemsize
    precision = chip.precision(dtype)
    shared = (
        *(rule.key_head_of, mixes, writes, scales, tokens, sequences),
        *(count, key_dim, width, _TOKENS, SHORTEST, precision),
    )
    _prepare_chunks[count, prefilled // _TOKENS + most](
        *(*with_strides(*heads[:2], steps, strengths), rule.log_rates, rule.step_bias),
        *(batch.query_starts, *shared),
        **chip.options(warps=4, stages=1),
    )
    _carry_state[count * triton.cdiv(value_dim, columns), min(most, _MOST_LANES)](
        *(*with_strides(*heads), rule.skips, out, *state_arguments(state, batch), *shared),
        *(value_dim, columns, is_aligned(state, value_dim, columns), _stages(heads[1], chip)),
        **chip.options(warps=4, stages=1),
    )


def _operand_dtype(x: Tensor) -> torch.dtype:
    """A state may exceed fp16's range, and bf16 has too few digits for an fp16 model."""
    return torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32


def _padded(key_dim: int) -> int:
    return max(int(triton.next_power_of_2(key_dim)), _ROW_BYTES // 2)


def _stages(keys: Tensor, chip: Chip) -> int:
    """The chunks whose Q, K, W, M and V `_carry_state` keeps in shared memory, beside S and R."""
    if chip.backend != "cuda" or keys.dtype != torch.bfloat16:
        return 1
    each = _TOKENS * ((3 * _padded(keys.shape[2]) + _TOKENS) * keys.itemsize + _ROW_BYTES)
    return max(1, min((chip.shared_bytes - each // 4) // each, 3))


@triton.jit
def _find(
    query_starts: tl.tensor,
    sequences: tl.tensor,
    number: tl.tensor,
    SPAN: tl.constexpr,
    SHORTEST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """With the long sequences cut into pieces of SPAN tokens: a piece's sequence, and its place.

    Past the last piece, the sequence is `sequences` or more.
    """
    sequence, place, left = tl.zeros_like(number), number, number
    for first in range(0, sequences, _SEARCHED):
        each = first + tl.arange(0, _SEARCHED)
        count = tl.load(query_starts + each + 1, each < sequences, other=0)
        count -= tl.load(query_starts + each, each < sequences, other=0)
        pieces = tl.where(count >= SHORTEST, (count - 1) // SPAN + 1, 0)
        is_before = tl.cumsum(pieces, 0) <= left
        sequence += tl.sum(is_before.to(tl.int32))
        place -= tl.sum(tl.where(is_before, pieces, 0))
        left -= tl.sum(pieces)
    return sequence, place


@triton.jit
def _rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From fp32, to the nearest. The interpreter would truncate to bf16, and that bias adds up."""
    if IS_INTERPRETED and DTYPE.is_bf16():
        x = ((x.to(tl.int32, bitcast=True) + 0x7FFF) & -0x10000).to(tl.float32, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return dot(a, b, tl.zeros((a.shape[0], b.shape[1]), tl.float32), PRECISION)


@triton.jit
def _invert(lower: tl.tensor, TOKENS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of I + a strictly lower triangle, by doubling the inverted diagonal blocks.

    A power series takes as many products, but its terms grow large when keys are alike.
    """
    apart = tl.arange(0, TOKENS)[:, None] ^ tl.arange(0, TOKENS)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(lower.dtype)
    size = 2
    while size < TOKENS:
        corners = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0).to(lower.dtype)
        half = _product(corners, inverse, PRECISION).to(lower.dtype)
        inverse -= _product(inverse, half, PRECISION).to(lower.dtype)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _prepare_chunks(
    queries: tl.tensor,
    QUERY_TOKEN: tl.constexpr,  # strides
    QUERY_HEAD: tl.constexpr,
    keys: tl.tensor,
    KEY_TOKEN: tl.constexpr,
    KEY_HEAD: tl.constexpr,
    steps: tl.tensor,
    STEP_TOKEN: tl.constexpr,
    STEP_HEAD: tl.constexpr,
    strengths: tl.tensor,
    STRENGTH_TOKEN: tl.constexpr,
    STRENGTH_HEAD: tl.constexpr,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    query_starts: tl.tensor,
    key_head_of: tl.tensor,
    mixes: tl.tensor,
    writes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    SHORTEST: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A token's `scales` are f[-1], and the factors that `_carry_state` gives its query and key."""
    head = tl.program_id(0)
    down, dim = tl.arange(0, TOKENS), tl.arange(0, PADDED_KEY_DIM)[None, :]
    key_head, rate = tl.load(key_head_of + head), -tl.exp(tl.load(log_rates + head))
    bias = tl.load(step_bias + head)
    scales += head * 3 * tokens
    sequence, chunk = _find(query_starts, sequences, tl.program_id(1), TOKENS, SHORTEST)
    if sequence >= sequences:
        return
    token = tl.load(query_starts + sequence).to(tl.int64) + chunk * TOKENS + down
    is_real = token < tl.load(query_starts + sequence + 1)
    rows, inside = token[:, None], is_real[:, None] & (dim < KEY_DIM)
    query = tl.load(queries + rows * QUERY_TOKEN + key_head * QUERY_HEAD + dim, inside, 0.0)
    key = tl.load(keys + rows * KEY_TOKEN + key_head * KEY_HEAD + dim, inside, 0.0)
    step = tl.load(steps + token * STEP_TOKEN + head * STEP_HEAD, is_real, 0.0)
    if strengths is not None:
        gate = tl.load(strengths + token * STRENGTH_TOKEN + head * STRENGTH_HEAD, is_real, 0.0)
    step = softplus(step.to(tl.float32) + bias)
    # Logarithms of decays. In fp32, a strong one would take the digits of the weak after it.
    own = tl.maximum(tl.where(is_real, rate * step, 0.0), -100.0, tl.PropagateNan.ALL)
    logs, whole = tl.cumsum(own.to(tl.float64), 0), tl.sum(own.to(tl.float64))
    high, to_end = logs.to(tl.float32), tl.exp((whole - logs).to(tl.float32))
    low, is_causal = (logs - high).to(tl.float32), down[:, None] >= down[None, :]

    if strengths is None:
        strength, query_scale, key_scale = step, tl.exp(high), step * to_end
        operand = mixes.dtype.element_ty
        mix = _product(query.to(operand), tl.trans(key.to(operand)), PRECISION)
    else:
        # No operand here is above 1, so fp16 serves for bf16, with three more bits.
        operand = tl.float16 if mixes.dtype.element_ty == tl.bfloat16 else tl.float32
        strength = sigmoid(gate.to(tl.float32))
        query, key = query.to(tl.float32), key.to(tl.float32)
        query_scale = tl.rsqrt(tl.sum(query * query, 1) + 1e-6)
        key_scale = tl.rsqrt(tl.sum(key * key, 1) + 1e-6)
        query = (query * query_scale[:, None]).to(operand)
        key = (key * key_scale[:, None]).to(operand)
        query_scale *= tl.exp(high) * KEY_DIM**-0.5
        key_scale *= tl.exp(high)
        scores = tl.where(is_causal, _product(query, tl.trans(key), PRECISION), 0.0).to(operand)
        lower = strength[:, None] * _product(key, tl.trans(key), PRECISION)
        inverse = _invert(tl.where(is_causal, lower, 0.0).to(operand), TOKENS, PRECISION)
        write = _product(tl.trans(inverse), key, PRECISION) * (strength * to_end)[:, None]
        write = _rounded(write, writes.dtype.element_ty)
        tl.store(writes + (rows * HEADS + head) * PADDED_KEY_DIM + dim, write, is_real[:, None])
        mix = _product(scores, inverse, PRECISION) * KEY_DIM**-0.5

    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    mix *= tl.exp(tl.where(is_causal, between, -float("inf"))) * strength[None, :]
    mix = _rounded(mix, mixes.dtype.element_ty)
    tl.store(mixes + (rows * HEADS + head) * TOKENS + down[None, :], mix, is_real[:, None])
    tl.store(scales + token, tl.exp(whole.to(tl.float32)), is_real)
    tl.store(scales + tokens + token, query_scale, is_real)
    tl.store(scales + 2 * tokens + token, key_scale, is_real)


@triton.jit(do_not_specialize=["table_width", "pages", "tokens", "sequences"])
def _carry_state(
    queries: tl.tensor,
    QUERY_TOKEN: tl.constexpr,  # strides
    QUERY_HEAD: tl.constexpr,
    keys: tl.tensor,
    KEY_TOKEN: tl.constexpr,
    KEY_HEAD: tl.constexpr,
    values: tl.tensor,
    VALUE_TOKEN: tl.constexpr,
    VALUE_HEAD: tl.constexpr,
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
    key_head_of: tl.tensor,
    mixes: tl.tensor,
    writes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    SHORTEST: tl.constexpr,
    PRECISION: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    operand: tl.constexpr = mixes.dtype.element_ty
    tiles = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    head, left = tl.program_id(0) // tiles, tl.program_id(0) % tiles * COLUMNS
    down, dim = tl.arange(0, TOKENS), tl.arange(0, PADDED_KEY_DIM)
    across = tl.arange(0, COLUMNS)[None, :]
    has_dim, has_column = dim < KEY_DIM, left + across < VALUE_DIM
    rows = offset + (head * KEY_DIM + tl.minimum(dim, KEY_DIM - 1)[:, None]) * VALUE_DIM + left
    inside, key_head = has_dim[:, None] & has_column, tl.load(key_head_of + head)
    queries += key_head * QUERY_HEAD
    keys += key_head * KEY_HEAD
    values += head * VALUE_HEAD + left
    out += head * VALUE_DIM + left
    scales += head * 3 * tokens
    if writes is None:
        skip = tl.load(skips + head)

    number = tl.program_id(1)
    sequence = _find(query_starts, sequences, number, 1 << 30, SHORTEST)[0]
    while sequence < sequences:
        start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        row = table + sequence * table_width
        source, target = tl.load(row), tl.load(row + 1)
        old = tile_cells(memory, rows, row + source, inside, pages, PARTS, CHUNK, IS_ALIGNED)
        state = tl.load(old, inside & (tl.load(positions + start) > 0), other=0.0)
        next_decay = tl.load(scales + start)
        for first in tl.range(start, end, TOKENS, num_stages=STAGES):
            decay, next_decay = next_decay, tl.load(scales + tl.minimum(first + TOKENS, end - 1))
            base, is_real = tl.cast(first, tl.int64), down < end - first
            is_row, is_value = is_real[:, None], has_column & is_real[:, None]
            query = queries + base * QUERY_TOKEN + (down[:, None] * QUERY_TOKEN + dim)
            query = tl.load(query, is_row & has_dim, 0.0).to(operand)
            key = keys + base * KEY_TOKEN + (down[:, None] * KEY_TOKEN + dim)
            key = tl.load(key, is_row & has_dim, 0.0).to(operand)
            value = values + base * VALUE_TOKEN + (down[:, None] * VALUE_TOKEN + across)
            value = tl.load(value, is_value, 0.0).to(tl.float32)
            mix = mixes + (base * HEADS + head) * TOKENS
            mix = tl.load(mix + (down[:, None] * (HEADS * TOKENS) + down[None, :]), is_row, 0.0)
            query_scale = tl.load(scales + tokens + first + down, is_real, 0.0)[:, None]
            key_scale = tl.load(scales + 2 * tokens + first + down, is_real, 0.0)[:, None]

            before = _rounded(state, operand)
            result = _product(query, before, PRECISION) * query_scale
            if writes is None:
                result += skip * value
                weighted = _rounded(value * key_scale, operand)
                state = dot(tl.trans(key), weighted, state * decay, PRECISION)
            else:
                write = writes + (base * HEADS + head) * PADDED_KEY_DIM
                write = tl.load(write + (down[:, None] * HEADS * PADDED_KEY_DIM + dim), is_row, 0.0)
                value -= _product(key, before, PRECISION) * key_scale
                state = dot(tl.trans(write), _rounded(value, operand), state * decay, PRECISION)
            result = dot(mix, _rounded(value, operand), result, PRECISION)
            outputs = out + base * (HEADS * VALUE_DIM)
            tl.store(outputs + (down[:, None] * (HEADS * VALUE_DIM) + across), result, is_value)

        if target >= 0:
            new = tile_cells(memory, rows, row + target, inside, pages, PARTS, CHUNK, IS_ALIGNED)
            tl.store(new, state, inside)
        number += tl.num_programs(1)
        sequence = _find(query_starts, sequences, number, 1 << 30, SHORTEST)[0]
