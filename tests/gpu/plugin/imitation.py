"""A vendor's plug-in, for an accelerator that is really the CPU. It is its own `torch.imitation`.

Its graphs behave as CUDA's do: a replay repeats the captured operations on the same memory with the
same arguments, and runs none of the Python between them.
"""

import gc
import os
import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import imitation_peers  # noqa: F401
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoal.kernels.platforms import Platform

PLATFORM = Platform(
    name="imitation",
    device_type="cpu",
    collectives="gloo",
    ray_resource="IMITATION",
    requirement="the imitation plug-in",
    kernel_sets=("triton", "reference", "cpu"),
    module_name="imitation",
    has_symmetric_memory=True,
)
torch.imitation = sys.modules[__name__]

total_bytes = 1 << 30
shared_bytes = 99 << 10
graph_bytes = 20 << 20  # what the driver keeps for each
log = []  # of (what happened, on which stream)
_graphs = weakref.WeakSet()
_bytes_at_first = None


def is_available():
    return True


def _visible():
    return (os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1").split(",")


def device_count():
    return len(_visible())


def can_device_access_peer(device, peer):
    return device != peer


def current_device():
    return 0


def get_device_properties(index):
    return SimpleNamespace(
        name="Imitation",
        uuid=f"imitation {_visible()[index]}",
        multi_processor_count=132,
        shared_memory_per_block_optin=shared_bytes,
    )


def synchronize():
    log.append(("synchronise device", None))


def empty_cache():
    pass


def reset():
    """Count memory from here, and start a new log."""
    global _bytes_at_first
    _bytes_at_first = None
    log.clear()


def mem_get_info():
    global _bytes_at_first
    gc.collect()
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
    held = sum({storage._cdata: storage.nbytes() for storage in storages}.values())
    held += len(_graphs) * graph_bytes
    _bytes_at_first = held if _bytes_at_first is None else _bytes_at_first
    return total_bytes - (held - _bytes_at_first), total_bytes


class Stream:
    def __init__(self, name="side"):
        self.name = name

    def wait_stream(self, other):
        log.append((f"wait for {other.name}", self.name))

    def synchronize(self):
        log.append(("synchronise stream", self.name))


_streams = [Stream("main")]


def current_stream():
    return _streams[-1]


@contextmanager
def stream(chosen):
    _streams.append(chosen)
    try:
        yield
    finally:
        _streams.pop()


class Event:
    def record(self):
        self.stream = current_stream().name
        log.append(("record", self.stream))

    def synchronize(self):
        log.append(("wait", self.stream))


class CUDAGraph:
    def __init__(self):
        self.operations = []
        _graphs.add(self)

    def pool(self):
        return id(self)

    def replay(self):
        log.append(("replay", current_stream().name))
        for operation in self.operations:
            operation()


def _wait(result):
    torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _overwrite(old, new):
    for target, source in zip(tree_leaves(old), tree_leaves(new), strict=True):
        target.copy_(source)


class _Capture(TorchDispatchMode):
    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        assert not isinstance(result, int | float), f"{op} reads the device during a capture"
        if op.namespace == "c10d":  # its result is, or ends with, something to wait on
            self.operations.append(lambda: _wait(op(*args, **kwargs or {})))
        elif "empty" in op.name():
            result.zero_()  # this capture runs torch's operations, on what no kernel has written
        elif not op.is_view:
            self.operations.append(lambda: _overwrite(result, op(*args, **kwargs or {})))
        return result


@contextmanager
def graph(target, pool, stream, capture_error_mode):
    from triton.runtime.jit import KernelInterface

    assert pool is None or pool in map(id, _graphs), "that pool has gone"
    bind = KernelInterface.__getitem__

    def defer(kernel, grid):
        return lambda *a, **k: target.operations.append(lambda: bind(kernel, grid)(*a, **k))

    with mock.patch.object(KernelInterface, "__getitem__", defer), _Capture(target.operations):
        yield
