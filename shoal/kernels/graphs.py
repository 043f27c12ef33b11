"""Recording a step as a CUDA graph."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from shoal.kernels.platforms import Platform


class GraphRecorder:
    """Captures steps as CUDA graphs. They share one pool of memory, as they never run at once."""

    def __init__(self, platform: Platform) -> None:
        self._module = platform.module
        self._graphs = weakref.WeakSet[Any]()

    @cached_property
    def _stream(self) -> Any:
        # Not torch's shared one: ending a graph frees its stream's cuBLAS workspace, which another
        # engine's graphs would still be using.
        return self._module.Stream()

    @staticmethod
    def is_supported(platform: Platform) -> bool:
        return hasattr(platform.module, "CUDAGraph")

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        step()  # compiling a kernel and starting cuBLAS can't be captured
        # A pool can't be named again once its last graph has gone, so ask one that is alive.
        pool = next((graph.pool() for graph in self._graphs), None)
        graph = self._module.CUDAGraph()
        capture = self._module.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        with _without_collection(), capture:
            result = step()
        self._graphs.add(graph)

        def replay(_keeps_inputs_alive: object = step) -> Tensor:
            graph.replay()
            return result

        return replay


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector could destroy an old graph, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
