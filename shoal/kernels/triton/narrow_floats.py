"""Conversions of floats narrower than 16 bits, by way of fp16: only the newest chips have them."""

import triton
import triton.language as tl

from shoal.kernels.triton.chip import is_nvidia


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    """To fp16's range: an infinite value would turn a masked position's zero weight into NaN."""
    return tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint16)
    return ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """From fp32, to the nearest code. No magnitude may round to more than 448."""
    if is_nvidia(9):
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.abs(x)
        # Adding a number with 20 more bits before its point leaves three after ours.
        exponent = tl.maximum(size, 0.015625).to(tl.int32, bitcast=True) & 0x7F800000
        shifter = (exponent + (20 << 23)).to(tl.float32, bitcast=True)
        steps = (size + shifter).to(tl.int32, bitcast=True) & 31
        sign = x.to(tl.int32, bitcast=True) >> 24 & 128
        codes = ((exponent >> 20) - (121 << 3) + steps | sign).to(tl.uint8)
    return codes
