"""Where the C++ kernels' tensors live."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

_SLAB_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64
_OVERHANG_BYTES = 128  # attention reads whole vectors, up to this far past the end of its pages


class Arena:
    """Zeroed memory for weights and KV pages: on huge pages, and resident only once written.

    A decode step streams every weight once, and on 4 KiB pages it would miss the TLB throughout.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken = math.ceil((size + _OVERHANG_BYTES) / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        if taken > len(self._free):
            slab = mmap.mmap(-1, max(taken, _SLAB_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
        memory, self._free = self._free[:size], self._free[taken:]
        return memory.view(dtype).view(shape)


class Workspace:
    """Activation buffers, shared by all recordings.

    A buffer is lent again as soon as its tensor is dropped, so every layer works in the same
    few, which stay in the cache. None is ever freed, since recordings hold their addresses.
    """

    def __init__(self) -> None:
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        capacity = 1 << (size - 1).bit_length()
        spare = self._spare[capacity]
        buffer = spare.pop() if spare else torch.empty(capacity, dtype=torch.float32, device="cpu")
        # The array lives exactly as long as the tensor and its views do.
        loan: np.ndarray = buffer.numpy()[:size].reshape(shape)
        weakref.finalize(loan, spare.append, buffer)
        return torch.from_numpy(loan)


def alias(tensor: Tensor) -> Tensor:
    """The same memory, known only by its address, so that its buffer can still be lent again."""
    if not tensor.numel():
        return tensor.clone()
    assert tensor.is_contiguous()
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
