"""Kernels that normalise and rotate a step's heads, and write its keys and values to the cache."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch, HeadNorm, LatentKeys
from shoal.kernels.pages import KV_DTYPE, KVPages
from shoal.kernels.triton.chip import early_launch, wait_for_inputs
from shoal.kernels.triton.elementwise import with_strides
from shoal.kernels.triton.narrow_floats import encode_e4m3, saturate

_HEADS_PER_PROGRAM = 8


def rotate_and_store(
    heads: Sequence[Tensor],
    rope: Tensor,
    pages: KVPages,
    batch: Batch,
    norm: HeadNorm | None,
    gains: Tensor | None,
) -> Tensor:
    tokens, count, head_dim = heads[0].shape
    kv_heads = heads[1].shape[1] if heads[1:] else 0
    out = heads[0].new_empty(tokens, count, head_dim, dtype=KV_DTYPE)
    blocks = sum(triton.cdiv(part.shape[1], _HEADS_PER_PROGRAM) for part in heads[:2])
    _rotate_and_store[tokens, blocks](
        *with_strides(*(heads if kv_heads else [heads[0]] * 3)),
        *(rope, batch.positions, batch.slots, out),
        *(pages.keys, pages.values, pages.key_scales, pages.value_scales),
        *((norm.weights, norm.epsilon) if norm else (None, 0.0)),
        gains,
        HEADS=count,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        ROTARY=rope.shape[1],
        PAGE=pages.keys.shape[2],
        PAGE_STRIDE=pages.page_strides[0],
        SCALES_STRIDE=pages.page_strides[1],
        NORMALISES_VALUES=bool(norm and norm.normalises_values),
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
        **early_launch(),
    )
    return out


def store_latent(
    projected: Tensor,
    absorbed: Tensor,
    compressed: Tensor,
    keys: LatentKeys,
    rope: Tensor,
    pages: KVPages,
    batch: Batch,
) -> Tensor:
    (tokens, heads, latent), rotary = absorbed.shape, rope.shape[1]
    queries = absorbed.new_empty(tokens, heads, latent + rotary, dtype=KV_DTYPE)
    _store_latent[tokens, heads + 1](
        *(projected, absorbed, compressed, keys.norm_weight, rope, batch.positions, batch.slots),
        *(queries, pages.keys, pages.key_scales, keys.epsilon),
        HEADS=heads,
        HEAD_WIDTH=projected.shape[2],
        LATENT=latent,
        ROTARY=rotary,
        IS_INTERLEAVED=keys.is_interleaved,
        BLOCK_LATENT=triton.next_power_of_2(latent),
        BLOCK_PAIRS=triton.next_power_of_2(rotary // 2),
        num_warps=1,
        **early_launch(),
    )
    return queries


def store_latent_keys(
    compressed: Tensor, keys: LatentKeys, rope: Tensor, pages: KVPages, batch: Batch
) -> None:
    no_heads = compressed.new_empty(len(compressed), 0, len(keys.norm_weight))
    store_latent(no_heads, no_heads, compressed, keys, rope, pages, batch)


@triton.jit
def turn(
    x: tl.tensor,
    partners: tl.tensor,
    dim: tl.tensor,
    angles: tl.tensor,
    ROTARY: tl.constexpr,
) -> tl.tensor:
    """RoPE. `partners` are x's values at `partner_of(dim)`."""
    pair = dim % (ROTARY // 2)
    cos, sin = tl.load(angles + pair), tl.load(angles + ROTARY // 2 + pair)
    return tl.where(
        dim < ROTARY, x * cos + tl.where(dim < ROTARY // 2, -partners, partners) * sin, x
    )


@triton.jit
def partner_of(dim: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    return (dim + ROTARY // 2) % ROTARY


@triton.jit
def _inverse_rms(x: tl.tensor, epsilon: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) / DIM + epsilon)


@triton.jit
def _turned_heads(
    heads: tl.tensor,  # [heads, 1]: where each begins
    dim: tl.tensor,
    inside: tl.tensor,
    norm_weights: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    WHICH: tl.constexpr,  # of the norm's weights
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
) -> tl.tensor:
    partner = partner_of(dim, ROTARY)
    x = tl.load(heads + dim, inside, other=0.0).to(tl.float32)
    y = tl.load(heads + partner, inside, other=0.0).to(tl.float32)
    if norm_weights is not None:
        scale, gains = _inverse_rms(x, epsilon, DIM), norm_weights + WHICH * DIM
        x = x * scale * tl.load(gains + dim, dim < DIM, other=0.0)
        y = y * scale * tl.load(gains + partner)
    return turn(x, y, dim, angles, ROTARY)


@triton.jit
def _unit(x: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """The scale of each row of x in an 8-bit cache. It is NaN if a value isn't finite."""
    size = tl.maximum(tl.max(tl.abs(x), axis=-1, keep_dims=True), 1e-30)
    size += tl.sum(x * 0, axis=-1, keep_dims=True)
    return size / (127 if cache.dtype.element_ty == tl.int8 else 448)


@triton.jit
def _write(cells: tl.tensor, x: tl.tensor, unit: tl.tensor, inside: tl.tensor) -> None:
    if cells.dtype.element_ty == tl.int8:
        # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
        tl.store(cells, (x / unit + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), inside)
    elif cells.dtype.element_ty == tl.uint8:
        tl.store(cells, encode_e4m3(x / unit), inside)
    else:
        tl.store(cells, saturate(x), inside)


@triton.jit
def _write_heads(
    cache: tl.tensor,  # [heads, 1]: where each goes
    scales: tl.tensor,
    row: tl.tensor,  # of the scales
    x: tl.tensor,
    is_real: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    dim, unit = tl.arange(0, x.shape[1])[None, :], None
    if scales is not None:
        unit = _unit(x, cache)
        tl.store(scales + row, unit, is_real)
    _write(cache + dim, x, unit, is_real & (dim < DIM))


@triton.jit
def _rotate_and_store(
    queries: tl.tensor,
    QUERY_TOKEN: tl.constexpr,  # strides
    QUERY_HEAD: tl.constexpr,
    keys: tl.tensor,
    KEY_TOKEN: tl.constexpr,
    KEY_HEAD: tl.constexpr,
    values: tl.tensor,
    VALUE_TOKEN: tl.constexpr,
    VALUE_HEAD: tl.constexpr,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    norm_weights: tl.tensor,
    epsilon: tl.tensor,
    query_gains: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    NORMALISES_VALUES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program takes some of one token's query heads, or else some of its KV heads."""
    wait_for_inputs()
    token, query_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(HEADS, BLOCK_HEADS)
    is_query = tl.program_id(1) < query_blocks
    block = tl.program_id(1) - tl.where(is_query, 0, query_blocks)
    head, dim = (
        block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None],
        tl.arange(0, BLOCK_DIM)[None, :],
    )
    is_real = head < tl.where(is_query, HEADS, KV_HEADS)
    inside, position = is_real & (dim < DIM), tl.load(positions + token).to(tl.int64)
    angles = rope + position * ROTARY
    if is_query:
        own = queries + token * QUERY_TOKEN + head * QUERY_HEAD
        x = _turned_heads(own, dim, inside, norm_weights, epsilon, angles, 0, DIM, ROTARY)
        if query_gains is not None:
            x *= tl.load(query_gains + position)
        tl.store(out + (token * HEADS + head) * DIM + dim, saturate(x), inside)
    else:
        slot = tl.load(slots + token).to(tl.int64)
        page, within = slot // PAGE, head * PAGE + slot % PAGE
        row, offset = page * SCALES_STRIDE + within, page * PAGE_STRIDE + within * DIM
        own = keys + token * KEY_TOKEN + head * KEY_HEAD
        x = _turned_heads(own, dim, inside, norm_weights, epsilon, angles, 1, DIM, ROTARY)
        _write_heads(key_pages + offset, key_scales, row, x, is_real, DIM)
        value = tl.load(values + token * VALUE_TOKEN + head * VALUE_HEAD + dim, inside, other=0.0)
        x = value.to(tl.float32)
        if NORMALISES_VALUES:
            x *= _inverse_rms(x, epsilon, DIM)
        _write_heads(value_pages + offset, value_scales, row, x, is_real, DIM)


@triton.jit
def _write_latent_row(
    rows: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    latent: tl.tensor,
    turning: tl.tensor,
    angles: tl.tensor,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    dim, pair = tl.arange(0, latent.shape[0]), tl.arange(0, BLOCK_PAIRS)
    inside, target, unit = pair < ROTARY // 2, rows + row * (LATENT + ROTARY), None
    firsts = turning + pair * (2 if IS_INTERLEAVED else 1)
    a = tl.load(firsts, inside, other=0.0).to(tl.float32)
    b = tl.load(firsts + (1 if IS_INTERLEAVED else ROTARY // 2), inside, other=0.0).to(tl.float32)
    cos = tl.load(angles + pair, inside, other=0.0)
    sin = tl.load(angles + ROTARY // 2 + pair, inside, other=0.0)
    a, b = a * cos - b * sin, b * cos + a * sin
    if scales is not None:
        unit = tl.maximum(_unit(a, rows), _unit(b, rows), tl.PropagateNan.ALL)
        unit = tl.maximum(unit, _unit(latent, rows), tl.PropagateNan.ALL)
        tl.store(scales + row + tl.arange(0, 1), unit)
    _write(target + dim, latent, unit, dim < LATENT)
    _write(target + LATENT + pair, a, unit, inside)
    _write(target + LATENT + ROTARY // 2 + pair, b, unit, inside)


@triton.jit
def _store_latent(
    projected: tl.tensor,
    absorbed: tl.tensor,
    compressed: tl.tensor,
    norm_weight: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """A program takes one head of one token. The one past the last head takes the key."""
    wait_for_inputs()
    token, head, dim = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_LATENT)
    angles = rope + tl.load(positions + token).to(tl.int64) * ROTARY
    # fmt: off
    if head < HEADS:
        row = token * HEADS + head
        x = tl.load(absorbed + row * LATENT + dim, dim < LATENT).to(tl.float32)
        turning = projected + (row + 1) * HEAD_WIDTH - ROTARY
        _write_latent_row(
            queries, None, row, x, turning, angles, LATENT, ROTARY, IS_INTERLEAVED, BLOCK_PAIRS
        )
    else:
        source = compressed + token * (LATENT + ROTARY)
        key = tl.load(source + dim, dim < LATENT, other=0.0).to(tl.float32)
        gains = tl.load(norm_weight + dim, dim < LATENT, other=0.0)
        key *= _inverse_rms(key, epsilon, LATENT) * gains
        _write_latent_row(
            cache, scales, tl.load(slots + token).to(tl.int64), key, source + LATENT, angles,
            LATENT, ROTARY, IS_INTERLEAVED, BLOCK_PAIRS,
        )
    # fmt: on
