"""Activation functions, and the gates that are made of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Activation
from shoal.kernels.triton.chip import early_launch, wait_for_inputs

_BLOCK = 1024


def with_strides(*views: Tensor | None) -> Iterator[Tensor | int | None]:
    """Each view, and the strides of its tokens and heads."""
    for view in views:
        yield from (None, 0, 0) if view is None else (view, view.stride(0), view.stride(1))


def activate(views: Sequence[Any], function: Activation, inner: float, outer: float) -> None:
    tokens, heads, width = views[0].shape
    _activate[tokens, triton.cdiv(heads * width, _BLOCK)](
        *(*with_strides(*views), inner, outer),
        *(heads, width, views[0].stride(2), function.name, _BLOCK),
        **early_launch(),
    )


def gated(gate_up: Tensor, function: Activation) -> Tensor:
    gate, up = gate_up[:, None].chunk(2, dim=2)
    out = gate_up.new_empty(gate.shape)
    activate([gate, up, None, out], function, 1.0, 1.0)
    return out[:, 0]


def clamped_swiglu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _clamped_swiglu[rows, triton.cdiv(width, _BLOCK)](
        gate_up, out, alpha, limit, width, _BLOCK, **early_launch()
    )
    return out


def limited_swiglu(gate_up: Tensor, limit: float) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _limited_swiglu[rows, triton.cdiv(width, _BLOCK)](
        gate_up, out, limit, width, _BLOCK, **early_launch()
    )
    return out


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * sigmoid(2 * x) - 1


@triton.jit
def _apply(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "SIGMOID":
        x = sigmoid(x)
    elif FUNCTION == "SILU":
        x *= sigmoid(x)
    elif FUNCTION == "GELU":
        x *= sigmoid(x * (1.5957691 + 0.07135482 * x * x))
    elif FUNCTION == "RELU2":
        x *= tl.maximum(x, 0.0)
    elif FUNCTION == "TANH":
        x = tanh(x)
    elif FUNCTION == "ROOT_SIGMOID":
        x = sigmoid(tl.sqrt(tl.abs(x)) * tl.where(x < 0, -1.0, 1.0))
    elif FUNCTION == "ERF_GELU":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    return x


@triton.jit
def _activate(
    x: tl.tensor,
    X_TOKEN: tl.constexpr,  # strides
    X_HEAD: tl.constexpr,
    times: tl.tensor,
    TIMES_TOKEN: tl.constexpr,
    TIMES_HEAD: tl.constexpr,
    plus: tl.tensor,
    PLUS_TOKEN: tl.constexpr,
    PLUS_HEAD: tl.constexpr,
    out: tl.tensor,
    OUT_TOKEN: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    inner: tl.tensor,
    outer: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STEP: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, each = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, column, inside = each // WIDTH, each % WIDTH, each < HEADS * WIDTH
    values = tl.load(x + token * X_TOKEN + head * X_HEAD + column * X_STEP, inside, other=0.0)
    result = _apply(values.to(tl.float32) * inner, FUNCTION) * outer
    if times is not None:
        result *= tl.load(times + token * TIMES_TOKEN + head * TIMES_HEAD + column, inside)
    if plus is not None:
        result += tl.load(plus + token * PLUS_TOKEN + head * PLUS_HEAD + column, inside)
    tl.store(out + token * OUT_TOKEN + head * OUT_HEAD + column, result, inside)


@triton.jit
def _clamped_swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gate = tl.load(gate_up + 2 * offsets, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * offsets + 1, inside, other=0.0).to(tl.float32)
    gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
    tl.store(out + offsets, gate * sigmoid(gate * alpha) * (up + 1), inside)


@triton.jit
def _limited_swiglu(
    gate_up: tl.tensor, out: tl.tensor, limit: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    wait_for_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = gate_up + row * (2 * WIDTH) + columns, columns < WIDTH
    gate = tl.minimum(tl.load(gates, inside, other=0.0).to(tl.float32), limit, tl.PropagateNan.ALL)
    up = tl.load(gates + WIDTH, inside, other=0.0).to(tl.float32)
    up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
    tl.store(out + row * WIDTH + columns, gate * sigmoid(gate) * up, inside)
