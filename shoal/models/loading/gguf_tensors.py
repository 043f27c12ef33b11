"""A GGUF model's tensors, under Hugging Face's names and with llama.cpp's conversions undone."""

import math
from pathlib import Path

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.models.files import weight_files
from shoal.models.gguf_index import GgufIndex, Stored, View
from shoal.models.loading.tensor_files import Header, TensorFile
from shoal.models.quantization.schemes import GGUF_FLOATS
from shoal.models.weight_slots import Window, as_slices


def tensor_files(folder: Path) -> list[TensorFile]:
    """The folder's weights, in whichever format."""
    index = GgufIndex.read(folder)
    return [GgufTensors(index)] if index else list(map(TensorFile, weight_files(folder)))


class GgufTensors(TensorFile):
    """Of all the model's parts. A quantised tensor is bytes, with a row of blocks for each row."""

    def __init__(self, index: GgufIndex) -> None:
        self.paths, self._views = list(map(Path, index.parts)), index.tensors
        self.path, decoded = self.paths[0], getattr(torch, index.dtype)
        self.headers = {}
        for name, view in self._views.items():
            dtype = GGUF_FLOATS.get(view.sources[0].type)
            self.headers[name] = Header(
                view.shape, dtype or torch.uint8, None if dtype else decoded
            )

    def read(self, name: str, window: Window | None = None) -> Tensor:
        view, shape = self._views[name], self.headers[name].shape
        rows, *rest = window or tuple(map(range, shape))
        if rows.step > 1:
            return torch.cat([self.read(name, (range(row, row + 1), *rest)) for row in rows])
        if view.tiled_rows:
            own = _untiled(shape[0], *view.tiled_rows)[rows.start : rows.stop]
            span = range(int(own.min()), int(own.max()) + 1)
            tensor = self._read_rows(view, span)[own - span.start]
        else:
            tensor = self._read_rows(view, rows)
        if view.tiled_inputs and tensor.is_floating_point():  # codes stay in their blocks
            tensor = tensor[:, _untiled(shape[1], 0, 1, view.tiled_inputs)]
        if view.change:
            tensor = tensor - 1 if view.change == "plus one" else (-tensor).log()
        return tensor[(slice(None), *as_slices(tuple(rest)))].contiguous()

    def _read_rows(self, view: View, rows: range) -> Tensor:
        parts = [self._read_stored(stored, rows) for stored in view.sources]
        joined = torch.stack(parts, dim=2 if view.is_interleaved else 1) if parts[1:] else parts[0]
        return joined.reshape(len(rows), *view.shape[1:])

    def _read_stored(self, stored: Stored, rows: range) -> Tensor:
        """Not through a mapping, whose pages would stay resident."""
        dtype, path = GGUF_FLOATS.get(stored.type, torch.uint8), self.paths[stored.part]
        tensor = torch.empty(len(rows), *stored.shape[1:], dtype=dtype)
        offset = stored.offset + rows.start * math.prod(stored.shape[1:]) * dtype.itemsize
        try:
            with path.open("rb") as file:
                file.seek(offset)
                size = file.readinto(tensor.flatten().view(torch.uint8).numpy().data)
        except OSError as error:
            raise ShoalError(f"can't read {path}: {error.strerror}") from None
        if size != tensor.nbytes:
            raise ShoalError(f"{path} is truncated")
        return tensor


def _untiled(size: int, start: int, repeats: int, tiling: tuple[int, int, int]) -> Tensor:
    """Where each row is stored. From `start`, each [a, b, c] of them is stored as [b, a, c]."""
    places, (a, b, c) = torch.arange(size), tiling
    places[start:] = places[start:].view(repeats, b, a, c).transpose(1, 2).flatten().clone()
    return places
