"""A folder's safetensors weights."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from shoal.errors import ShoalError, first_line
from shoal.kernels.platforms import Platform
from shoal.kernels.transfers import streaming_to
from shoal.models.files import weight_files
from shoal.models.layers import Slot

Progress = Callable[[float], None]  # is told the share that has been loaded, from 0 to 1

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Copies that exporters leave in: a tied head, and frequencies that follow from the config.
_REDUNDANT = ("lm_head.weight", "rotary_emb.inv_freq")


@dataclass(frozen=True)
class _Stored:
    file: Path
    shape: tuple[int, ...]
    dtype: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Checkpoint:
    """Opening one reads only the files' headers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, _Stored] = {}
        for file in weight_files(folder):
            with _open(file) as reader:
                for name in reader.offset_keys():
                    if name in self._tensors:
                        other = self._tensors[name].file.name
                        raise ShoalError(f"{folder}: {name} is in both {other} and {file.name}")
                    part = reader.get_slice(name)
                    self._tensors[name] = _Stored(file, tuple(part.get_shape()), part.get_dtype())

    @property
    def dtype(self) -> torch.dtype:
        """The type that most of the weights have."""
        elements: Counter[str] = Counter()
        for tensor in self._tensors.values():
            elements[tensor.dtype] += tensor.elements
        return _DTYPES[max(_DTYPES, key=elements.__getitem__)]

    def check(self, slots: dict[str, Slot]) -> None:
        """Raise unless the tensors here are exactly those that `slots` asks for."""
        if missing := [name for name in slots if name not in self._tensors]:
            raise ShoalError(f"{self._folder}: the checkpoint lacks {_some(missing)}")
        spare = [n for n in self._tensors if n not in slots and not n.endswith(_REDUNDANT)]
        if spare:
            raise ShoalError(f"{self._folder}: config.json has no place for {_some(spare)}")
        for name, slot in slots.items():
            stored = self._tensors[name]
            if stored.shape != slot.shape:
                raise ShoalError(
                    f"{stored.file}: {name} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(slot.shape)}"
                )
            if stored.dtype not in _DTYPES:
                raise ShoalError(
                    f"{stored.file}: {name} has type {stored.dtype}; only {', '.join(_DTYPES)} load"
                )

    def load(self, slots: dict[str, Slot], platform: Platform, progress: Progress) -> None:
        """Fill the slots, reading each file from front to back."""
        self.check(slots)
        total, done = sum(slot.elements for slot in slots.values()), 0
        with streaming_to(platform) as send:
            for name in filter(slots.__contains__, self._tensors):
                for rows in slots[name].pieces():
                    # Mapped anew for each piece: pages of an open mapping would stay resident.
                    with _open(self._tensors[name].file) as reader:
                        piece = reader.get_slice(name)[rows]
                        send(piece, partial(slots[name].write, rows.start))
                    done += piece.numel()
                    progress(done / total)


def _open(file: Path) -> safe_open:
    if not file.is_file():
        raise ShoalError(f"{file} is missing; Shoal loads weights in the safetensors format")
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise ShoalError(f"{file} is truncated or corrupt: {first_line(error)}") from None
    except OSError as error:
        raise ShoalError(f"can't read {file}: {first_line(error)}") from None


def _some(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
