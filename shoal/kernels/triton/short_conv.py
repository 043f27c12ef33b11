"""A recurrent layer's causal convolution.

One kernel convolves all of a step's tokens as if they were one sequence. Another then redoes each
sequence's first taps - 1, which depend on its state, and is alone in reading or writing that. Both
round alike, so a token's bits don't depend on where its step began.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch
from shoal.kernels.pages import StatePages
from shoal.kernels.triton.elementwise import sigmoid
from shoal.kernels.triton.states import cells, state_arguments

_TOKENS, _CHANNELS = 16, 256  # of a tile
_FIRST_CHANNELS = 512


def short_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: StatePages, batch: Batch
) -> Tensor:
    (taps, channels), out = weight.shape, x.new_empty(x.shape)
    inputs, first = (x, x.stride(0), weight, bias, out, channels, taps), batch.decodes + taps - 1
    if first < len(x):
        _convolve_tokens[triton.cdiv(len(x) - first, _TOKENS), triton.cdiv(channels, _CHANNELS)](
            *(*inputs, first, len(x), _TOKENS, _CHANNELS), enable_fp_fusion=False
        )
    _convolve_first_tokens[len(batch.page_table), triton.cdiv(channels, _FIRST_CHANNELS)](
        *(*inputs, *state_arguments(state, batch), _FIRST_CHANNELS), enable_fp_fusion=False
    )
    return out


@triton.jit
def _convolve(
    window: tl.tuple,  # an input for each tap, oldest first
    weight: tl.tensor,
    bias: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    total, inside = tl.zeros_like(window[0]), channel < CHANNELS
    if bias is not None:
        total += tl.load(bias + channel, inside, other=0.0)
    for tap in tl.static_range(TAPS):
        factor = tl.load(weight + tap * CHANNELS + channel, inside, other=0.0)
        total = tl.fma(window[tap], tl.broadcast_to(factor, total.shape), total)
    return total * sigmoid(total)


@triton.jit(do_not_specialize=["first", "tokens"])
def _convolve_tokens(
    x: tl.tensor,
    X_TOKEN: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    first: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (first + tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, window = (token < tokens) & (channel < CHANNELS), tl.tuple([])
    for tap in tl.static_range(TAPS):
        inputs = tl.load(x + (token + (tap + 1 - TAPS)) * X_TOKEN + channel, inside, other=0.0)
        window += (inputs.to(tl.float32),)
    result = _convolve(window, weight, bias, channel, CHANNELS, TAPS)
    tl.store(out + token * CHANNELS + channel, result, inside)


@triton.jit(do_not_specialize=["table_width", "pages"])
def _convolve_first_tokens(
    x: tl.tensor,
    X_TOKEN: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    positions: tl.tensor,
    query_starts: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    memory: tl.tensor,
    offset: tl.tensor,
    PARTS: tl.constexpr,
    pages: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The state is [TAPS - 1, CHANNELS]: the inputs before the step's, oldest first."""
    sequence, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, row = tl.load(query_starts + sequence), table + sequence * table_width
    count, inside = tl.load(query_starts + sequence + 1) - start, channel < CHANNELS
    source, target = tl.load(row), tl.load(row + 1)
    if count == 0:
        return
    has_past, history = inside & (tl.load(positions + start) > 0), tl.tuple([])
    x += start.to(tl.int64) * X_TOKEN + channel
    out += start.to(tl.int64) * CHANNELS + channel
    for tap in tl.static_range(TAPS - 1):
        index = offset + tap * CHANNELS + channel
        old = cells(memory, index, row + source, inside, pages, PARTS, CHUNK)
        history += (tl.load(old, has_past, other=0.0),)
    for token in range(tl.minimum(count, TAPS - 1)):
        history += (tl.load(x + token * X_TOKEN, inside, other=0.0).to(tl.float32),)
        result = _convolve(history, weight, bias, channel, CHANNELS, TAPS)
        tl.store(out + token * CHANNELS, result, inside)
        history = history[1:]

    tl.debug_barrier()  # it may be written where it was read
    is_kept, is_long = inside & (target >= 0), count >= TAPS
    for tap in tl.static_range(TAPS - 1):
        last = tl.load(x + (count + (tap + 1 - TAPS)).to(tl.int64) * X_TOKEN, is_kept & is_long)
        index = offset + tap * CHANNELS + channel
        new = cells(memory, index, row + target, is_kept, pages, PARTS, CHUNK)
        tl.store(new, tl.where(is_long, last.to(tl.float32), history[tap]), is_kept)
