"""QK-norm, RoPE and the KV write, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.base import KV_DTYPE, Batch, HeadNorm, KVPages

_HEADS_PER_PROGRAM = 8


def rope_and_store(
    qkv: Tensor, rope: Tensor, pages: KVPages, batch: Batch, norm: HeadNorm | None
) -> Tensor:
    _, kv_heads, page_size, head_dim = pages.keys.shape
    tokens, all_heads = len(qkv), qkv.shape[1] // head_dim
    queries = qkv.new_empty(tokens, all_heads - 2 * kv_heads, head_dim, dtype=KV_DTYPE)
    _rope_and_store[tokens, triton.cdiv(all_heads, _HEADS_PER_PROGRAM)](
        *(qkv, rope, batch.positions, batch.slots, queries, pages.keys, pages.values),
        *((norm.weights, norm.epsilon) if norm else (None, 0.0)),
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        DIM=head_dim,
        PAGE=page_size,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
    )
    return queries


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    norm_weights: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program takes some of one token's heads, numbered through queries, keys and values."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    partner, pair = (dim + DIM // 2) % DIM, dim % (DIM // 2)
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    plain = tl.load(source + dim, inside, other=0.0).to(tl.float32)
    x, y = plain, tl.load(source + partner, inside, other=0.0).to(tl.float32)
    if norm_weights is not None:
        scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / DIM + epsilon)
        gains = norm_weights + tl.where(is_query, 0, DIM)
        x = x * scale * tl.load(gains + dim, inside)
        y = y * scale * tl.load(gains + partner, inside)
    angles = rope + tl.load(positions + token).to(tl.int64) * DIM + pair
    rotated = x * tl.load(angles) + tl.where(dim < DIM // 2, -y, y) * tl.load(angles + DIM // 2)

    # Saturates: an infinite value would turn the zero weight of a masked position into NaN.
    result = tl.where(is_value, plain, rotated)
    result = tl.where(result > 65504.0, 65504.0, tl.where(result < -65504.0, -65504.0, result))
    slot = tl.load(slots + token).to(tl.int64)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    cached = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * DIM + dim
    tl.store(queries + (token * HEADS + head) * DIM + dim, result, inside & is_query)
    tl.store(keys + cached, result, inside & ~is_query & ~is_value)
    tl.store(values + cached, result, inside & is_value)
