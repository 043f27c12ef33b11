"""The gated delta rule and Mamba-2's scan on the matrix units, 64 tokens at a time.

Within a chunk, let S be the state before it, f[i] the decay from there up to token i, and b the
strengths. With unit keys K and queries Q, the delta rule's UT transform is

    T = inverse(I + b * strictly_lower(K @ K.T))
    R = V - f * (K @ S)
    out = f * (Q @ S) + M @ R       M[i, j] = (lower(Q @ K.T) @ T)[i, j] * b[j] * f[i] / f[j]
    S = f[-1] * S + W.T @ R         W[j] = (T.T @ K)[j] * b[j] * f[-1] / f[j]

T has no decay in it, and no entry above 1. Mamba-2's SSD form is the same with T = I, R = V and
the steps for b. One kernel finds M and W for all chunks at once, and another carries S along them.

In Kimi's delta attention each key channel has its own f. That goes into the operands, as f * Q,
f * K and K * f[-1] / f, and into each term of K @ K.T and Q @ K.T, as f[i] / f[j]. A strong decay
would overflow 1 / f[j]. So the chunk is halved again and again, and the pair is taken at the cut
that parts it, as the decay from j to the cut times that from the cut to i. Neither is above 1.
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

_TOKENS = 64  # of a chunk
# The least in a row of an operand. With operands of 32 and of 64 columns in bf16, ptxas 12.8
# can compute a wgmma descriptor from the wrong register, for wrong results or an illegal access.
_ROW_BYTES = 128
_MOST_LANES = 8  # programs for a tile of the state, which share out the sequences
_CHANNELS = tl.constexpr(64)  # at a time, where each has its own decay
_SEARCHED = tl.constexpr(256)  # sequences at a time


def shortest(steps: Tensor) -> int:
    """A sequence with fewer tokens is quicker in the token scan."""
    return 16 if steps.shape[2] == 1 else 32


def suits(keys: Tensor, steps: Tensor, strengths: Tensor | None, chip: Chip) -> bool:
    """Whether the layer has a chunked form that fits the chip, and gains by it."""
    # `_prepare_chunks` shares up to three tiles of queries or keys, in two parts if they are split.
    tile = _TOKENS * _padded(keys.shape[2]) * _operand_dtype(keys).itemsize
    needed = 3 * tile * (2 if chip.precision(_operand_dtype(keys)) == "tf32x3" else 1) + 1024
    if steps.shape[2] > 1 and strengths is None:
        return False
    # With a decay for each channel and operands in fp32, an H100 is quicker token by token.
    gains = steps.shape[2] == 1 or keys.dtype == torch.bfloat16
    return chip.is_interpreter or (gains and needed <= chip.shared_bytes)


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
    """For the sequences that have at least `shortest` tokens. The prefills have as many in all."""
    (tokens, count, value_dim), key_dim = out.shape, heads[1].shape[2]
    sequences, prefilled = len(batch.page_table), tokens - batch.decodes
    most = min(sequences - batch.decodes, prefilled // shortest(steps))  # long sequences
    dtype, width = _operand_dtype(out), _padded(key_dim)
    mixes = out.new_empty(tokens, count, _TOKENS, dtype=dtype)  # M
    writes = None if strengths is None else out.new_empty(tokens, count, width, dtype=dtype)  # W
    # Columns of the state in a program. Without wgmma, the operands take registers too.
    columns = 32 if chip.backend == "cuda" and int(chip.arch) < 90 else _ROW_BYTES // dtype.itemsize
    precision, by_channel = chip.precision(dtype), steps.shape[2] > 1
    shape = (tokens // _TOKENS + sequences, count, width) if by_channel else (count, 3, tokens)
    scales, chunks = out.new_empty(shape, dtype=torch.float32), prefilled // _TOKENS + most
    shared = (
        *(rule.key_head_of, mixes, writes, scales, tokens, sequences),
        *(count, key_dim, width, _TOKENS, shortest(steps), precision),
    )
    inputs = (
        *(*with_strides(*heads[:2], steps, strengths), rule.log_rates, rule.step_bias),
        *(batch.query_starts, *shared),
    )
    if by_channel:
        decayed = [out.new_empty(tokens, count, key_dim, dtype=dtype) for _ in heads[:2]]
        _prepare_channel_chunks[count, chunks](*inputs, *decayed, **chip.options(warps=4, stages=1))
        heads = [*decayed, heads[2]]
    else:
        _prepare_chunks[count, chunks](*inputs, **chip.options(warps=4, stages=1))
    _carry_state[count * triton.cdiv(value_dim, columns), min(most, _MOST_LANES)](
        *(*with_strides(*heads), rule.skips, out, *state_arguments(state, batch), *shared),
        *(value_dim, columns, is_aligned(state, value_dim, columns), _stages(heads[1], chip)),
        by_channel,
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
    """The inverse of I + a strictly lower (or upper) triangle, by doubling its diagonal blocks.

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


@triton.jit
def _decay(is_within: tl.tensor, logs: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """For each row of `is_within`, each channel's decay over those tokens.

    The logarithms, in base 2, have one sign, so nothing cancels as between two running sums.
    """
    return tl.exp2(_product(tl.where(is_within, 1.0, 0.0).to(logs.dtype), logs, PRECISION))


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _prepare_channel_chunks(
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
    decayed_queries: tl.tensor,  # f * Q
    decayed_keys: tl.tensor,  # f * K
) -> None:
    """A chunk's f[-1] is in the row of `scales` numbered first token // TOKENS + sequence."""
    stored: tl.constexpr = mixes.dtype.element_ty
    operand: tl.constexpr = tl.float16 if stored == tl.bfloat16 else tl.float32
    head, down = tl.program_id(0), tl.arange(0, TOKENS)
    key_head, rate = tl.load(key_head_of + head), -tl.exp(tl.load(log_rates + head)) * 1.44269504
    sequence, chunk = _find(query_starts, sequences, tl.program_id(1), TOKENS, SHORTEST)
    if sequence >= sequences:
        return
    first = tl.load(query_starts + sequence).to(tl.int64) + chunk * TOKENS
    i, j, channel = down[:, None], down[None, :], tl.arange(0, _CHANNELS)[None, :]
    is_real = i < tl.load(query_starts + sequence + 1) - first
    queries += first * QUERY_TOKEN + key_head * QUERY_HEAD
    keys += first * KEY_TOKEN + key_head * KEY_HEAD
    steps += first * STEP_TOKEN + head * STEP_HEAD
    step_bias += head * KEY_DIM
    scales += ((first // TOKENS + sequence) * HEADS + head) * PADDED_KEY_DIM
    decayed_queries += (first * HEADS + head) * KEY_DIM
    decayed_keys += (first * HEADS + head) * KEY_DIM
    writes += (first * HEADS + head) * PADDED_KEY_DIM

    every = tl.arange(0, PADDED_KEY_DIM)[None, :]
    whole = tl.load(queries + (i * QUERY_TOKEN + every), is_real & (every < KEY_DIM), 0.0)
    whole_key = tl.load(keys + (i * KEY_TOKEN + every), is_real & (every < KEY_DIM), 0.0)
    whole, whole_key = whole.to(tl.float32), whole_key.to(tl.float32)
    query_scale = tl.rsqrt(tl.sum(whole * whole, 1, keep_dims=True) + 1e-6)
    key_scale = tl.rsqrt(tl.sum(whole_key * whole_key, 1, keep_dims=True) + 1e-6)
    own_score = tl.sum(whole * whole_key, 1, keep_dims=True) * query_scale * key_scale

    # Until T is known, W's memory holds K * f[-1] / f.
    written = writes + i * (HEADS * PADDED_KEY_DIM)
    kept = writes.to(tl.pointer_type(operand)) + i * (HEADS * PADDED_KEY_DIM)
    # Q @ K.T below the diagonal, and K @ K.T above it.
    pairs = tl.where(i == j, own_score, 0.0)
    for left in range(0, PADDED_KEY_DIM, _CHANNELS):
        dim = left + channel
        inside = is_real & (dim < KEY_DIM)
        step = tl.load(steps + (i * STEP_TOKEN + dim), inside, 0.0).to(tl.float32)
        step = softplus(step + tl.load(step_bias + dim, dim < KEY_DIM, 0.0))
        logs = tl.maximum(tl.where(is_real, rate * step, 0.0), -150.0, tl.PropagateNan.ALL)
        tl.store(scales + dim, tl.exp2(tl.sum(logs, 0, keep_dims=True)))
        logs = logs.to(operand)
        query = tl.load(queries + (i * QUERY_TOKEN + dim), inside, 0.0).to(tl.float32)
        key = tl.load(keys + (i * KEY_TOKEN + dim), inside, 0.0).to(tl.float32)
        query, key = (query * query_scale).to(operand), (key * key_scale).to(operand)
        so_far, cells = _decay(j <= i, logs, PRECISION), i * (HEADS * KEY_DIM) + dim
        tl.store(decayed_queries + cells, _rounded(query * so_far * KEY_DIM**-0.5, stored), inside)
        tl.store(decayed_keys + cells, _rounded(key * so_far, stored), inside)
        tl.store(kept + dim, key * _decay(j > i, logs, PRECISION), is_real)
        size = 1
        while size < TOKENS:
            cut = i & -size | size  # the first token of the later half of a run of 2 * size
            to_cut = _decay((j >= cut) == (j <= i), logs, PRECISION).to(operand)
            rows = tl.where(i >= cut, query, key) * to_cut
            products = _product(rows, tl.trans(key * to_cut), PRECISION)
            pairs += tl.where(j & -size == i & -size ^ size, products, 0.0)
            size *= 2

    strengths += first * STRENGTH_TOKEN + head * STRENGTH_HEAD
    gate = tl.load(strengths + down * STRENGTH_TOKEN, tl.reshape(is_real, TOKENS), 0.0)
    strength = sigmoid(gate.to(tl.float32))
    upper = tl.where(j > i, pairs * strength[None, :], 0.0).to(operand)
    transposed = _invert(upper, TOKENS, PRECISION)  # T.T
    mix = _product(tl.where(j <= i, pairs, 0.0).to(operand), tl.trans(transposed), PRECISION)
    mix = _rounded(mix * (strength[None, :] * KEY_DIM**-0.5), stored)
    tl.store(mixes + (first * HEADS + head) * TOKENS + (i * (HEADS * TOKENS) + j), mix, is_real)
    tl.debug_barrier()
    write = _product(transposed, tl.load(kept + every, is_real, 0.0), PRECISION)
    tl.debug_barrier()
    tl.store(written + every, _rounded(write * strength[:, None], stored), is_real)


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
    BY_CHANNEL: tl.constexpr,  # if so, queries and keys are decayed already, and each head's own
) -> None:
    operand: tl.constexpr = mixes.dtype.element_ty
    tiles = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    head, left = tl.program_id(0) // tiles, tl.program_id(0) % tiles * COLUMNS
    down, dim = tl.arange(0, TOKENS), tl.arange(0, PADDED_KEY_DIM)
    across = tl.arange(0, COLUMNS)[None, :]
    has_dim, has_column = dim < KEY_DIM, left + across < VALUE_DIM
    rows = offset + (head * KEY_DIM + tl.minimum(dim, KEY_DIM - 1)[:, None]) * VALUE_DIM + left
    inside = has_dim[:, None] & has_column
    key_head = head if BY_CHANNEL else tl.load(key_head_of + head)
    queries += key_head * QUERY_HEAD
    keys += key_head * KEY_HEAD
    values += head * VALUE_HEAD + left
    out += head * VALUE_DIM + left
    scales += head * PADDED_KEY_DIM if BY_CHANNEL else head * 3 * tokens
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
        if BY_CHANNEL:
            decays = scales + sequence * (HEADS * PADDED_KEY_DIM) + dim[:, None]
            next_decay = tl.load(decays + start // TOKENS * (HEADS * PADDED_KEY_DIM))
        else:
            next_decay = tl.load(scales + start)
        for first in tl.range(start, end, TOKENS, num_stages=STAGES):
            decay = next_decay
            if BY_CHANNEL:
                following = tl.where(first + TOKENS < end, first + TOKENS, first) // TOKENS
                next_decay = tl.load(decays + following * (HEADS * PADDED_KEY_DIM))
            else:
                next_decay = tl.load(scales + tl.minimum(first + TOKENS, end - 1))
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
            query_scale, key_scale = 1.0, 1.0
            if not BY_CHANNEL:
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
