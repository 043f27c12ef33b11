"""Kernels that make a pass or two over each row of activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.chip import early_launch, wait_for_inputs

_BLOCK = 1024


def embed(token_ids: Tensor, table: Tensor, scale: float, first: int) -> Tensor:
    tokens, (rows, width) = len(token_ids), table.shape
    out = table.new_empty(tokens, width, dtype=torch.float32)
    _embed[tokens, triton.cdiv(width, _BLOCK)](
        token_ids, table, out, float(scale), first, rows, width, _BLOCK
    )
    return out


def add_rms_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    epsilon: float,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    rows, width = residual.shape
    out, block = torch.empty_like(residual, dtype=dtype), triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    sizes = (width, weight.numel() // width, block)
    _add_rms_norm[(rows,)](
        residual,
        update,
        weight,
        out,
        epsilon,
        float(scale),
        *sizes,
        num_warps=warps,
        **early_launch(),
    )
    return out


def add_layer_norm(
    residual: Tensor, update: Tensor, weights: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    rows, width = residual.shape
    out, block = torch.empty_like(residual, dtype=dtype), triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    _add_layer_norm[(rows,)](
        residual, update, weights, out, epsilon, width, block, num_warps=warps, **early_launch()
    )
    return out


@triton.jit
def _embed(
    token_ids: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(token_ids + row).to(tl.int64) - FIRST
    is_here = (token >= 0) & (token < ROWS)
    values = tl.load(table + token * WIDTH + columns, is_here & (columns < WIDTH), other=0.0)
    tl.store(out + row * WIDTH + columns, values.to(tl.float32) * scale, columns < WIDTH)


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    weight += tl.program_id(0) % GROUPS * WIDTH
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside)  # early, so that it arrives with the row
    x = tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, inside, other=0.0).to(tl.float32) * scale
        tl.store(residual + offsets, x, inside)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * gain, inside)


@triton.jit
def _add_layer_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gain, bias = tl.load(weights + columns, inside), tl.load(weights + WIDTH + columns, inside)
    x = tl.load(residual + offsets, inside, other=0.0)
    x += tl.load(update + offsets, inside, other=0.0).to(tl.float32)
    x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * gain + bias
    tl.store(residual + offsets, x, inside)
    tl.store(out + offsets, x, inside)
