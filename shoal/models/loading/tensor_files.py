"""One file of tensors: safetensors, or a pickle from `torch.save`."""

import math
import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.errors import ShoalError, first_line
from shoal.models.weight_slots import Window, as_slices

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class Header:
    """A stored tensor's shape and type."""

    shape: tuple[int, ...]
    dtype: torch.dtype | str  # as the file names it, if no weight can have that type
    decoded_dtype: torch.dtype | None = None  # of its weights, if it holds GGUF's blocks


class TensorFile:
    """Reads a file's tensors. Opening it reads only headers, unless it is a very old pickle."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ShoalError(f"{path} is missing; weights must be safetensors or pytorch_model.bin")
        self.path, self.paths = path, [path]  # a GGUF model may have more
        self._is_pickle = path.suffix != ".safetensors"
        self.headers: dict[str, Header] = {}  # in the file's order
        if self._is_pickle:
            self.headers = {n: Header(tuple(t.shape), t.dtype) for n, t in _unpickle(path).items()}
            return
        with _open(path) as reader:
            for name in reader.offset_keys():
                part = reader.get_slice(name)
                dtype = part.get_dtype()
                self.headers[name] = Header(tuple(part.get_shape()), _DTYPES.get(dtype, dtype))

    def read(self, name: str, window: Window | None = None) -> Tensor:
        # A lone scale is stored in several shapes.
        is_whole = not window or math.prod(map(len, window)) == math.prod(self.headers[name].shape)
        part = ... if is_whole else as_slices(window or ())
        if self._is_pickle:
            return _unpickle(self.path)[name][part].contiguous()
        # Mapped anew for each piece: pages of an open mapping would stay resident.
        with _open(self.path) as reader:
            piece: Tensor = reader.get_tensor(name) if is_whole else reader.get_slice(name)[part]
            return piece.contiguous()


def forget_pickles() -> None:
    _unpickle.cache_clear()


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ShoalError(f"{path} is truncated or corrupt: {first_line(error)}") from None
    except OSError as error:
        raise ShoalError(f"can't read {path}: {first_line(error)}") from None


@lru_cache(maxsize=1)
def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # torch's own message advises turning weights_only off
        raise ShoalError(f"{path} is truncated or corrupt, or holds more than tensors") from None
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise ShoalError(f"{path} must hold tensors by name")
    return {str(name): tensor.detach() for name, tensor in content.items()}
