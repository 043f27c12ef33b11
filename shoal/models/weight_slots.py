"""What a model asks of a checkpoint: which tensors, which part of each, and where that goes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

Window = tuple[range, ...]  # a part of a tensor, with a range for each axis

_PIECE_ELEMENTS = 4 << 20  # even in fp32, malloc reuses a block of this size


@dataclass(frozen=True)
class Spec:
    """What a tensor must be, and the part that is wanted, if not all."""

    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...] = FLOATS
    part: Window | None = None
    below: int = 1 << 40  # for integers, which is all that random ones must respect

    @property
    def window(self) -> Window:
        return self.part or tuple(map(range, self.shape))


@dataclass(frozen=True)
class Slot:
    """Tensors that load together, by `write(first_row, *tensors)`. Rows count from the window's.

    One that has a tensor is filled before any later slot that has only that tensor.
    """

    tensors: Mapping[str, Spec]
    write: Callable[..., None]
    is_divisible: bool = True

    @property
    def elements(self) -> int:
        return sum(math.prod(map(len, spec.window)) for spec in self.tensors.values())

    def pieces(self) -> Iterator[tuple[int, dict[str, Window]]]:
        """Each `first_row` to fill it by, with the part of each tensor."""
        windows = {name: spec.window for name, spec in self.tensors.items()}
        if not self.is_divisible:
            yield 0, windows
            return
        [(name, window)] = windows.items()
        for piece in row_pieces(window):
            yield piece[0].start - window[0].start, {name: piece}


def as_slices(window: Window) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop, span.step) for span in window)


def row_pieces(window: Window) -> Iterator[Window]:
    """Runs of rows so short that working through a tensor needs little memory."""
    rows, *rest = window
    step = max(1, _PIECE_ELEMENTS // math.prod(map(len, rest)))
    return ((rows[first : first + step], *rest) for first in range(0, len(rows), step))
