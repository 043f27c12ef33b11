"""One worker's shard of new weights, held in host memory so that writing them can't fail."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.host import available_memory_bytes, host_name
from shoal.models.updates.dry_run import is_finite
from shoal.models.weight_slots import Slot, Window
from shoal.models.wrappers import BOUNDS

Piece = tuple[list[Tensor], Callable[..., None]]  # tensors, and the call that writes them

_SPARE_BYTES = 256 << 20  # of host memory, that staging leaves free
_LARGE_BYTES = 1 << 20  # staged between two looks at how much memory is left


class StagedWeights:
    """Copies of the pieces that a worker's slots take. They may arrive in any order."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots, self._unchecked_bytes = slots, 0
        self._pieces: dict[tuple[str, Window], Tensor] = {}
        self._windows = defaultdict[str, set[Window]](set)
        for slot in slots:
            for _, windows in slot.pieces():
                for name, window in windows.items():
                    self._windows[name].add(window)

    @property
    def is_empty(self) -> bool:
        return not self._pieces

    def add(self, name: str, read: Callable[[Window], Tensor]) -> None:
        """Keep this worker's part of a tensor, if it has one."""
        for window in self._windows.get(name, ()):
            piece = read(window)
            self._check_room(piece.nbytes)
            piece = piece.clone(memory_format=torch.contiguous_format)  # it may map a file
            if not is_finite(piece.nan_to_num(torch.nan) if name.endswith(BOUNDS) else piece):
                raise ShoalError(f"{name} has a NaN or an infinity")
            self._pieces[name, window] = piece

    def dry_run(self, slots: list[Slot]) -> Iterator[None]:
        """Write to `dry_run_slots`, a piece at a time. Every tensor must have been added."""
        for slot in slots:
            for tensors, write in self._pieces_of(slot):
                try:
                    write(*tensors)
                except ShoalError as error:
                    name = next(iter(slot.tensors))
                    is_named = name.rpartition(".")[0] in str(error)
                    raise ShoalError(str(error) if is_named else f"{name}: {error}") from None
                yield

    def pieces(self) -> Iterator[Piece]:
        return (piece for slot in self._slots for piece in self._pieces_of(slot))

    def _check_room(self, size: int) -> None:
        self._unchecked_bytes += size
        if self._unchecked_bytes > _LARGE_BYTES:
            self._unchecked_bytes = 0
            if available_memory_bytes() < _SPARE_BYTES:
                raise ShoalError(f"{host_name()} has too little memory to stage the new weights")

    def _pieces_of(self, slot: Slot) -> Iterator[Piece]:
        for first_row, windows in slot.pieces():
            yield [self._pieces[key] for key in windows.items()], partial(slot.write, first_row)
