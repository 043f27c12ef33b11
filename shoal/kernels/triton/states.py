"""What the recurrent layers' kernels share: where a state lies in its pages, and a step's size."""

import math

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Batch
from shoal.kernels.pages import StatePages


def state_arguments(state: StatePages, batch: Batch) -> tuple[Tensor | int, ...]:
    sequences = (batch.positions, batch.query_starts, batch.page_table, batch.page_table.shape[1])
    return *sequences, state.memory, state.offset, *state.memory.shape


def is_aligned(state: StatePages, value_dim: int, columns: int) -> bool:
    """Whether each row of a tile starts at a multiple of `columns`, and so is not split."""
    memory = state.memory
    return (
        math.gcd(int(memory.storage_offset()), state.offset, memory.shape[2], value_dim) % columns
        == 0
    )


@triton.jit
def cells(
    memory: tl.tensor,
    index: tl.tensor,
    page_ids: tl.tensor,
    mask: tl.tensor,
    pages: tl.tensor,
    PARTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Where a state's values are, as `StatePages` describes."""
    page = tl.load(page_ids + index // CHUNK // PARTS, mask, other=0).to(tl.int64)
    return memory + (index // CHUNK % PARTS * pages + page) * CHUNK + index % CHUNK


@triton.jit
def tile_cells(
    memory: tl.tensor,
    rows: tl.tensor,  # [height, 1]: the index of each row's first value, in bounds even if masked
    page_ids: tl.tensor,
    mask: tl.tensor,  # [height, columns], with at least 4 columns
    pages: tl.tensor,
    PARTS: tl.constexpr,
    CHUNK: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> tl.tensor:
    """`cells` for a tile of a head's state, with one look-up for a row where that is enough."""
    across = tl.arange(0, mask.shape[1])[None, :]
    if IS_ALIGNED:
        found = cells(memory, rows, page_ids, True, pages, PARTS, CHUNK) + across
        found = tl.multiple_of(found, [4, 16])  # bytes
    else:
        found = cells(memory, rows + across, page_ids, mask, pages, PARTS, CHUNK)
    return found


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Added to 1, a small number would lose most of its digits.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL) + tl.where(
        small < 0.01, series, tl.log(1 + small)
    )
