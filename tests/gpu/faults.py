"""A plug-in that spoils Triton's kernels, in each process that looks for platforms."""

import ctypes
import json
import os
import threading

import torch

from shoal.engine.tuning import search
from shoal.kernels.platforms import Platform
from shoal.kernels.triton.kernels import TritonKernels

PLATFORM = Platform("faults", "absent", "gloo", "FAULTS", "nothing", is_its_build=lambda: False)
VARIABLE = "KERNEL_FAULTS"  # in JSON: for each method, the name of a fault


def nan(kernels, result):
    return result * torch.nan


def slightly_wrong(kernels, result):
    return result * 1.001


def wrong_unless_exact(kernels, result):
    """As a vendor's library might be, and only for several rows."""
    return result if kernels.is_exact or len(result) < 4 else -result


def wrong_in_one_shard(kernels, result):
    return -result if result.shape[1] == int(os.environ["FAULTY_WIDTH"]) else result


def varies_with_the_batch(kernels, result):
    return result * (1 + 1e-6 * (len(result) > 1))


def slightly_wrong_if_tuned(kernels, result):
    return slightly_wrong(kernels, result) if kernels.tuned_tiles else result


def crash_if_tuned(kernels, result):
    return crash(kernels, result) if kernels.tuned_tiles else result


def no_compile(kernels, result):
    import triton

    raise triton.CompilationError(None, None, "this chip has no such instruction")


def crash(kernels, result):
    ctypes.string_at(0)


def sticky(kernels, result):
    """As after an illegal address: the launch succeeds, and every later wait fails."""

    def fail():
        raise RuntimeError("an illegal memory access was encountered")

    torch.imitation.synchronize = fail
    return result


def hang(kernels, result):
    threading.Event().wait()


def out_of_memory(kernels, result):
    raise torch.OutOfMemoryError("no room")


def spoilt(name, fault):
    method = getattr(TritonKernels, name)
    return lambda self, *a, **k: globals()[fault](self, method(self, *a, **k))


for name, fault in json.loads(os.environ.get(VARIABLE, "{}")).items():
    setattr(TritonKernels, name, spoilt(name, fault))
if os.environ.get("WIDEST_TILE_WINS"):  # in place of the clock
    search._seconds = lambda _, __, tiles: [1 / getattr(tile, "outputs", 1) for tile in tiles]
