"""Widening quantised codes to 16-bit floats in registers, two at a time.

A shift and a mask turn a word of `Packing.pack` into two floats, already in the thread that the
tensor core takes them from.
"""

import triton
import triton.language as tl

from shoal.kernels.triton.chip import IS_INTERPRETED, is_nvidia
from shoal.kernels.triton.narrow_floats import decode_e4m3

_BOTH = tl.constexpr(0x10001)  # times this, a constant is in both halves of a word


@triton.jit
def dequantise(
    words: tl.tensor,  # [outputs, words] in uint32
    scale_words: tl.tensor,  # [outputs, groups], for equal runs of the inputs. None to leave them
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[outputs, inputs]. Any 16-bit float holds a code's value exactly, so only scaling rounds."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    IS_BYTE: tl.constexpr = KIND == "int8" or KIND == "fp8"
    OUTPUTS: tl.constexpr = words.shape[0]
    values = _in_order(_decode(_pairs(words, IS_BYTE), KIND, HALF))
    INPUTS: tl.constexpr = values.shape[1]
    if KIND == "mxfp4" or KIND == "nvfp4":  # a word has four groups' scales
        twos = tl.join(scale_words, scale_words >> 16)
        scale_words = tl.reshape(tl.join(twos, twos >> 8) & 255, OUTPUTS, 4 * twos.shape[1])
    if scale_words is not None:
        groups = tl.reshape(values, OUTPUTS, scale_words.shape[1], INPUTS // scale_words.shape[1])
        own = scale_words[:, :, None]
        if KIND == "int4":
            groups -= _as_float((own & 31 | _offset(HALF)).to(tl.uint16), HALF)
        scales = scale_of(own, KIND)
        # An 8-bit code's scale may be too small for fp16.
        if DTYPE.is_bf16() or (DTYPE.is_fp16() and not IS_BYTE):
            scales = scales.to(DTYPE)
        values = tl.reshape(groups * scales, values.shape)
    return values.to(DTYPE)


@triton.jit
def whole_numbers(
    words: tl.tensor,  # [outputs, words] in uint32
    high_words: tl.tensor,  # those that hold the same codes' high bits, or None
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
) -> tl.tensor:
    """Each code less ZERO, as [outputs, inputs] in fp16. Codes of 8 bits are signed instead."""
    if BITS == 8:
        values = _decode(_pairs(words, True), "int8", tl.float16)
    else:
        above = _offset(tl.float16) * _BOTH
        if BITS > 4:
            # Each of the blocks that share a nibble gets a copy, with its own bits at the bottom.
            copies = tl.join(high_words, high_words >> 2)
            if BITS == 5:
                copies = tl.join(copies, copies >> 1)
            OUTPUTS: tl.constexpr = words.shape[0]
            blocks = tl.reshape(copies, OUTPUTS, high_words.shape[1] // 4, 4, 4 // (BITS - 4))
            high = _pairs(tl.reshape(tl.permute(blocks, 0, 1, 3, 2), words.shape), False)
            above = high << 4 & (2**BITS - 16) * _BOTH | above
        values = _halves(_pairs(words, False), 15, above, tl.float16) - (1024 + ZERO)
    return _in_order(values)


@triton.jit
def _pairs(words: tl.tensor, IS_BYTE: tl.constexpr) -> tl.tensor:
    """On new axes, a copy of each word for each pair of its codes, at the bottom of its halves."""
    # Triton moves no data for joins and views of what it loaded, but would for a `tl.arange`.
    fields = tl.join(words, words >> 8)
    if not IS_BYTE:
        fields = tl.join(fields, fields >> 4)
    return fields


@triton.jit
def _in_order(values: tl.tensor) -> tl.tensor:
    """From [outputs, words, ...], with each word's pairs of values, to [outputs, inputs]."""
    OUTPUTS: tl.constexpr = values.shape[0]
    WORDS: tl.constexpr = values.shape[1]
    PAIRS: tl.constexpr = values.numel // (OUTPUTS * WORDS * 2)
    blocks = tl.reshape(values, OUTPUTS, WORDS // 4, 4, PAIRS, 2)
    return tl.reshape(tl.permute(blocks, 0, 1, 3, 2, 4), OUTPUTS, WORDS * PAIRS * 2)


@triton.jit
def scale_of(word: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """In fp32, from one of `Quantised.scale_words`."""
    if KIND == "nvfp4":
        scale = decode_e4m3(word).to(tl.float32)
    elif KIND == "mxfp4":
        scale = (word << 23).to(tl.float32, bitcast=True)
    else:
        scale = (word & ~31 if KIND == "int4" else word).to(tl.float32, bitcast=True)
    return scale


@triton.constexpr_function
def _offset(half: tl.dtype) -> int:
    """The bits of the float whose last place is worth 1: 128 in bf16, and 1,024 in fp16."""
    return 0x4300 if half.is_bf16() else 0x6400


@triton.jit
def _decode(fields: tl.tensor, KIND: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """The codes at the bottom of each half, on a new axis. int4's keep the `_offset`."""
    OFFSETS: tl.constexpr = _offset(HALF) * _BOTH
    if KIND == "int4":
        values = _halves(fields, 15, OFFSETS, HALF)
    elif KIND == "int8":  # the low seven bits, less 128 if the sign is set
        values = _halves(fields, 127, OFFSETS, HALF) - _halves(fields, 128, OFFSETS, HALF)
    else:  # a float's fields go to the same places in the wider one, which has another bias
        SIGN: tl.constexpr = 7 if KIND == "fp8" else 3
        SHIFT: tl.constexpr = HALF.fp_mantissa_width - SIGN // 2
        signs = fields << 15 - SIGN & 0x8000 * _BOTH
        values = _halves(fields << SHIFT, 2**SIGN - 1 << SHIFT, signs, HALF)
        BIAS: tl.constexpr = 7 if KIND == "fp8" else 1
        values *= tl.full((), 2.0 ** (HALF.exponent_bias - BIAS), values.dtype)
    return values


@triton.jit
def _halves(words: tl.tensor, MASK: tl.constexpr, bits: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Each half & MASK | bits, as floats on a new axis."""
    mask, bits = tl.full((), MASK * _BOTH, tl.uint32), tl.cast(bits, tl.uint32)
    if is_nvidia():  # in one instruction, where the compiler would take four
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 both; lop3.b32 both, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, both;}",
            "=h,=h,r,r,r",
            [words, mask, bits],
            dtype=(tl.uint16, tl.uint16),
            is_pure=True,
            pack=1,
        )
    else:
        both = words & mask | bits
        low, high = both.to(tl.uint16), (both >> 16).to(tl.uint16)
    return _as_float(tl.join(low, high), HALF)


@triton.jit
def _as_float(bits: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    if IS_INTERPRETED and HALF.is_bf16():  # it has no arithmetic in bf16
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(HALF, bitcast=True)
    return values
