"""GGUF's types, which stay as narrow as in the file: widening them in registers, and look-ups."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.gguf_types import GGUF_TYPES
from shoal.kernels.triton.dequantise import whole_numbers
from shoal.kernels.weights import Packing, Weight

_BLOCK = 1024


def arguments(weight: Weight) -> dict[str, Any]:
    """What a kernel passes on to `widen`. All are None for a weight of another kind."""
    packing = weight.packing if weight.packing and weight.packing.gguf else None
    high_bits = None
    if packing and packing.high_bits:
        high_bits = weight.data[:, packing.low_bytes(weight.inputs) :].view(torch.int32)
    return {
        "high_bits": high_bits,
        "super_scales": weight.super_scales,
        "GGUF": packing and packing.kind,
        "SUPER_BLOCK": packing and packing.super_block,
    }


def inputs_of_a_scale_word(packing: Packing) -> int:
    assert packing.group
    return packing.group * 4 // packing.scale_dtype.itemsize


def embed(token_ids: Tensor, weight: Weight, scale: float, first: int) -> Tensor:
    packing, words = weight.packing, weight.data.view(torch.int32)
    assert packing
    assert packing.gguf
    out = words.new_empty(len(token_ids), weight.inputs, dtype=torch.float32)
    _embed_gguf[len(token_ids), triton.cdiv(weight.inputs, _BLOCK)](
        *(token_ids, words, weight.scales, out, float(scale)),
        **arguments(weight),
        FIRST=first,
        ROWS=weight.outputs,
        INPUTS=weight.inputs,
        ROW_WIDTH=words.shape[1],
        PER_WORD=32 // packing.low_bits,
        GROUP=inputs_of_a_scale_word(packing),
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def widen(
    words: tl.tensor,  # [outputs, words]: the codes of some inputs, or their low bits
    scale_words: tl.tensor,  # [outputs, words], for the same inputs
    high_bits: tl.tensor,
    super_scales: tl.tensor,
    output: tl.tensor,  # [outputs, 1]: each one's row of the weight
    is_real: tl.tensor,
    k: tl.tensor,  # the first of the inputs
    inputs_left: tl.tensor,  # from there, or at least as many as `words` holds
    KIND: tl.constexpr,
    SUPER_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,  # in words
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[outputs, inputs]. Each is its value in the file, rounded once if DTYPE is not fp32."""
    BITS: tl.constexpr = _trait(KIND, "bits")
    ZERO: tl.constexpr = _trait(KIND, "zero")
    STEP: tl.constexpr = words.shape[1] * (4 if BITS == 8 else 8)
    high_words = None
    if high_bits is not None:
        PER_WORD: tl.constexpr = 32 // (BITS - 4)
        word = tl.arange(0, STEP // PER_WORD)[None, :]
        cells = high_bits + output * ROW_WIDTH + k // STEP * (STEP // PER_WORD) + word
        has_block = word // 4 * 4 * PER_WORD < inputs_left
        high_words = tl.load(cells, is_real & has_block, other=0).to(tl.uint32, bitcast=True)
    codes = whole_numbers(words.to(tl.uint32, bitcast=True), high_words, BITS, ZERO or 0)

    # A weight is its code times `scales`, plus `offsets` if its type has no ZERO.
    if super_scales is None:
        scales, offsets = _as_fp16(scale_words), _as_fp16(scale_words >> 16)
        if ZERO is not None:  # the word has two groups' scales
            scales = tl.interleave(scales, offsets)
    else:
        RUN: tl.constexpr = SUPER_BLOCK if SUPER_BLOCK < STEP else STEP
        run = tl.arange(0, STEP // RUN)[None, :] * RUN
        own = super_scales + output * tl.cdiv(INPUTS, SUPER_BLOCK) + (k + run) // SUPER_BLOCK
        supers = tl.load(own, is_real & (run < inputs_left), other=0)
        fields = tl.interleave(scale_words, scale_words >> 16)
        if ZERO is None:
            offsets = _times((fields >> 8).to(tl.int8), _as_fp16(supers >> 16), tl.float32)
        else:
            fields = tl.interleave(fields, fields >> 8)
        scales = _times(fields.to(tl.int8), _as_fp16(supers), tl.float32)

    # fp32 holds any of these products exactly. fp16 will do if its rounding is the only one.
    IS_LAST: tl.constexpr = DTYPE.is_fp16() and ZERO is not None and super_scales is None
    values = _times(codes, scales, tl.float16 if IS_LAST else tl.float32)
    if ZERO is None:
        values = tl.reshape(_runs(values, offsets) + offsets[:, :, None], values.shape)
    return values.to(DTYPE)


@triton.constexpr_function
def _trait(kind: str, name: str) -> Any:
    return getattr(GGUF_TYPES[kind], name)


@triton.jit
def _as_fp16(words: tl.tensor) -> tl.tensor:
    """Their low halves."""
    return words.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _runs(values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Each row of `values`, cut into an equal run for each of its `factors`."""
    return tl.reshape(values, *factors.shape, values.shape[1] // factors.shape[1])


@triton.jit
def _times(values: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    products = _runs(values, factors).to(DTYPE) * factors[:, :, None].to(DTYPE)
    return tl.reshape(products, values.shape)


@triton.jit
def _embed_gguf(
    token_ids: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    high_bits: tl.tensor,
    super_scales: tl.tensor,
    GGUF: tl.constexpr,
    SUPER_BLOCK: tl.constexpr,
    FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    PER_WORD: tl.constexpr,  # the inputs in each element of `table`
    GROUP: tl.constexpr,  # those that share an element of `scales`
    BLOCK: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token = tl.load(token_ids + row + tl.zeros((1, 1), tl.int32)).to(tl.int64) - FIRST
    is_here = (token >= 0) & (token < ROWS)  # otherwise all its scales are zero
    word = k // PER_WORD + tl.arange(0, BLOCK // PER_WORD)[None, :]
    words = tl.load(table + token * ROW_WIDTH + word, is_here & (word < ROW_WIDTH), other=0)
    group = k // GROUP + tl.arange(0, BLOCK // GROUP)[None, :].to(tl.int64)
    own = tl.load(scales + group * ROWS + token, is_here & (group * GROUP < INPUTS), other=0)
    held = (high_bits, super_scales, token, is_here, k, INPUTS - k)
    values = widen(words, own, *held, GGUF, SUPER_BLOCK, INPUTS, ROW_WIDTH, tl.float32)
    columns = k + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row * INPUTS + columns, values * scale, columns < INPUTS)
