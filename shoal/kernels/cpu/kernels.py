"""The Python side of the C++ kernels: allocates results, and hands over pointers and sizes."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shoal.kernels.base import (
    KV_DTYPE,
    AttentionPattern,
    Batch,
    HeadNorm,
    Kernels,
    KVPages,
    SamplingRow,
    Weight,
)
from shoal.kernels.cpu._native import Machine, Program, instruction_sets
from shoal.kernels.cpu.memory import Arena, Workspace
from shoal.kernels.platforms import CPU, Platform

__all__ = ["CpuKernels", "instruction_sets"]


class CpuKernels(Kernels):
    """A row's result has the same bits in any batch and on any number of threads."""

    is_exact = True

    def __init__(self, isa: str, threads: int, platform: Platform = CPU) -> None:
        super().__init__(platform, torch.float32)
        self.name = f"cpu ({isa}, {threads} thread{'s' * (threads > 1)})"
        self._machine = Machine(isa, threads)
        self._column_multiple = self._machine.column_multiple
        self._arena = Arena()
        self._workspace = Workspace()
        self._recording: Program | None = None

    def resident_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def new_weight(self, outputs: int, inputs: int, dtype: torch.dtype) -> Weight:
        padded = math.ceil(outputs / self._column_multiple) * self._column_multiple
        return Weight(self._arena.zeros((padded * inputs,), dtype), outputs, inputs)

    def write_weight(self, weight: Weight, first_row: int, rows: Tensor) -> None:
        rows = rows.to(weight.data.dtype).contiguous()
        self._call(_typed("pack", weight), rows, weight.data, first_row, *rows.shape)

    def new_pages(self, pages: int, kv_heads: int, page_size: int, head_dim: int) -> KVPages:
        keys = self._arena.zeros((pages, kv_heads, head_dim, page_size), KV_DTYPE)
        values = self._arena.zeros((pages, kv_heads, page_size, head_dim), KV_DTYPE)
        return KVPages(keys.mT, values)

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        out = self._empty(token_ids.shape[0], weight.inputs)
        self._call(_typed("embed", weight), token_ids, weight.data, out, *out.shape)
        return out

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        out = self._empty(x.shape[0], weight.outputs)
        self._call(_typed("linear", weight), x, weight.data, bias, out, *x.shape, weight.outputs)
        return out

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        out = self._empty(*residual.shape)
        self._call("add_rms_norm", residual, update, weight, out, *out.shape, float(epsilon))
        return out

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor, pages: KVPages, batch: Batch, norm: HeadNorm | None = None
    ) -> Tensor:
        _, kv_heads, page_size, head_dim = pages.keys.shape
        tokens, heads = qkv.shape[0], qkv.shape[1] // head_dim - 2 * kv_heads
        queries = self._empty(tokens, heads, head_dim)
        norm_weights, epsilon = (norm.weights, float(norm.epsilon)) if norm else (None, 0.0)
        inputs = (qkv, rope, norm_weights, batch.positions, batch.slots)
        outputs = (queries, pages.keys.mT, pages.values)
        sizes = (tokens, heads, kv_heads, head_dim, page_size)
        self._call("rope_and_store", *inputs, *outputs, *sizes, epsilon)
        return queries

    def attention(
        self, queries: Tensor, pages: KVPages, pattern: AttentionPattern, batch: Batch
    ) -> Tensor:
        tokens, heads, head_dim = queries.shape
        _, kv_heads, page_size, _ = pages.keys.shape
        out = self._empty(tokens, heads * head_dim)
        inputs = (queries, pages.keys.mT, pages.values, pattern.kv_head_of)
        layout = (batch.positions, batch.query_starts, batch.page_table)
        sizes = (*batch.page_table.shape, heads, kv_heads, head_dim, page_size)
        self._call("attention", *inputs, *layout, out, *sizes, pattern.window, float(pattern.scale))
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        out = self._empty(gate_up.shape[0], gate_up.shape[1] // 2)
        self._call("swiglu", gate_up, out, *out.shape)
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = self._empty(*logits.shape)
        self._call("log_softmax", logits, out, *out.shape)
        return out

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values = logits.new_empty(logits.shape[0], count)
        ids = torch.empty_like(values, dtype=torch.int32)
        self._call("top_k", logits, values, ids, *logits.shape, count)
        return values, ids

    def penalise(self, logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
        self._call("penalise", logits, tallies, places, penalties, len(places), logits.shape[1])

    def sample(self, logits: Tensor, settings: Sequence[SamplingRow]) -> Tensor:
        tokens = logits.new_empty(logits.shape[0], dtype=torch.int32)
        table = logits.new_tensor(settings, dtype=torch.float64)
        self._call("sample", logits, table, tokens, *logits.shape)
        return tokens

    def run(self, step: Callable[[], Tensor]) -> Tensor:
        return self.record(step)()  # for the workspace, and one release of the GIL

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        program = self._recording = Program(self._machine)
        try:
            result = step()
        finally:
            self._recording = None

        def replay(_keeps_inputs_alive: object = (self, step)) -> Tensor:
            program.run()
            return result

        return replay

    def _empty(self, *shape: int) -> Tensor:
        if self._recording:
            return self._workspace.empty(shape)
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _call(self, kernel: str, *arguments: Tensor | float | None) -> None:
        """Run a kernel, or add it to the recording that is being made."""
        program = self._recording or Program(self._machine)
        program.add(kernel, [_as_number(argument) for argument in arguments])
        if not self._recording:
            program.run()


def _typed(kernel: str, weight: Weight) -> str:
    return f"{kernel}_{str(weight.data.dtype).removeprefix('torch.')}"


def _as_number(argument: Tensor | float | None) -> float:
    if not isinstance(argument, Tensor):
        return 0 if argument is None else argument
    if not argument.is_contiguous():
        raise ValueError("the C++ kernels take contiguous tensors")
    return argument.data_ptr()
