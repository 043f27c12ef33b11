"""The Python side of the C++ kernels: allocates results, and hands over pointers and sizes."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import mul
from typing import Any

import torch
from torch import Tensor

from shoal.kernels.arguments import (
    Activation,
    AttendedRows,
    AttentionPattern,
    Batch,
    Dispatch,
    HeadNorm,
    LatentKeys,
    LoraStack,
    NgramHash,
    Recurrence,
    Rotation,
    Routing,
    SamplingRow,
    StreamRule,
)
from shoal.kernels.base import Kernels
from shoal.kernels.cpu._native import Machine, Program, instruction_sets
from shoal.kernels.cpu.memory import Arena, Workspace, alias
from shoal.kernels.pages import KVPages, RowPages, StatePages
from shoal.kernels.platforms import CPU, Platform
from shoal.kernels.weights import BYTE_BLOCK, INT8_COMPUTE_KINDS, Format, Packing, Quantised, Weight

__all__ = ["CpuKernels", "instruction_sets"]

_STEP_INPUTS, _BLOCK_INPUTS, _BYTE_BLOCK_WORDS = 4, 128, 11  # as in csrc/rounding.h
# How weights that aren't quantised are held, by their array's type: fp32, fp16 and bf16 ones.
_FLOAT_KINDS = {torch.float32: "float32", torch.int16: "int16", torch.uint8: "float12"}
_FLOAT_TYPES = {"float32": torch.float32, "int16": torch.float16, "float12": torch.bfloat16}
_16_BIT_KINDS = ("int16", "float12")
# Instructions for dot products and matrices change no bit of an integer sum.
_SAME_BITS_AS = {"avxvnni": "avx2", "avx512vnni": "avx512", "amx": "avx512", "zen4": "avx512"}
_SAME_BITS_AS |= {"neondot": "neon", "neoni8mm": "neon"}
_CACHE_KINDS = {torch.float16: "fp16", torch.uint8: "fp8", torch.int8: "int8", torch.int16: "int16"}
# For fewer rows, csrc/planes.h and csrc/blocked.h wouldn't repay their preparing of the weights.
_MATRIX_ROWS, _BLOCKED_ROWS = 16, 7
_MATRIX_INPUTS = 64
_READAHEAD_ROWS = 32  # more are bound by arithmetic, and need the cache for activations


Argument = Tensor | float | None


class CpuKernels(Kernels):
    """The C++ kernels. A row's result has the same bits in any batch, on any number of threads."""

    is_exact = records_any_step = has_integer_attention = populates = True

    def __init__(self, isa: str, threads: int, platform: Platform = CPU) -> None:
        super().__init__(platform, torch.float32)
        self.name = f"cpu ({isa}, {threads} thread{'s' * (threads > 1)})"
        self._isa, self._machine = isa, Machine(isa, threads)
        self._column_multiple = self._machine.column_multiple
        # Without an instruction for them, int8 weights would gain no speed from bytes.
        self.int8_activation_kinds = (
            INT8_COMPUTE_KINDS if self._machine.has_byte_products else ("int4",)
        )
        self.has_matrix_unit = self._machine.has_matrix_unit
        self.has_spare_adders = self._machine.has_spare_adders
        self._arena = Arena()
        self._unpopulated: list[Tensor] = []  # weights' arrays, until any is written
        self._workspace = Workspace()
        # A recording is programs of native calls, with any host calls between them.
        self._segments: list[Callable[[], object]] = []
        self._recording: Program | None = None

    @property
    def arithmetic(self) -> str:
        return f"cpu ({_SAME_BITS_AS.get(self._isa, self._isa)})"

    def resident_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def resident_bits(self, dtype: torch.dtype) -> int:
        return 12 if dtype == torch.bfloat16 else 8 * dtype.itemsize

    def lora_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype == torch.float32 else torch.float16  # with three more bits than bf16

    def new_weight(self, outputs: int, inputs: int, form: Format, count: int = 1) -> Weight:
        weight = self._new_weight(outputs, inputs, form, count)
        self._unpopulated += _arrays(weight)
        return weight

    def _new_weight(self, outputs: int, inputs: int, form: Format, count: int) -> Weight:
        rows, packing = count * self._padded(outputs), form if isinstance(form, Packing) else None
        if packing and packing.kind not in self.int8_activation_kinds:
            packing = replace(packing, int8_activations=False)
        if form == torch.float32:
            return Weight(self._new(torch.float32, rows * inputs), outputs, inputs, count)
        step = 2 if packing and packing.kind == "fp8" else _STEP_INPUTS
        bits = form.bits if isinstance(form, Packing) else self.resident_bits(form)
        row_bits = math.ceil(inputs / step) * step * bits
        groups = packing.groups(inputs) if packing else math.ceil(inputs / _BLOCK_INPUTS)
        word = torch.int16 if bits == 16 else torch.uint8
        codes = self._new(word, rows * row_bits // 8 // word.itemsize)
        scale = packing.scale_dtype if packing else torch.int32
        scales = self._new(torch.int16 if _has_short_scales(packing) else scale, rows * groups)
        order = self._new(torch.int32, count, inputs) if packing and packing.is_reordered else None
        row_scales = self._new(torch.float32, rows) if packing and packing.kind == "nvfp4" else None
        supers = self._new_super_scales(packing, rows, inputs)
        return Weight(codes, outputs, inputs, count, packing, scales, order, row_scales, supers)

    def write_weight(
        self, weight: Weight, first_row: int, rows: Tensor | Quantised, matrix: int = 0
    ) -> None:
        if self._unpopulated:
            self.populator([array[None] for array in self._unpopulated])(0, 1)
            self._unpopulated.clear()
        pack, first = f"pack_{_kind(weight)}", matrix * self._padded(weight.outputs) + first_row
        if isinstance(rows, Quantised):
            words = rows.short_words() if _has_short_scales(weight.packing) else rows.scale_words()
            codes, scales = rows.codes.contiguous(), words.contiguous()
            if rows.packing.gguf:
                supers = None if rows.super_scales is None else rows.super_scales.contiguous()
                self.call(pack, codes, scales, supers, *_grouped(weight), first, *codes.shape)
                return
            self.call(pack, codes, scales, *_arrays(weight), first, *codes.shape, scales.shape[1])
            if weight.row_scales is not None and rows.row_scales is not None:
                weight.row_scales[first : first + len(codes)] = rows.row_scales
            return
        floats = rows.to(_FLOAT_TYPES[_kind(weight)]).contiguous()
        self.call(pack, floats, *_arrays(weight), first, *floats.shape)

    def new_pages(self, pages: int, kv_heads: int, page_size: int, head_dim: int) -> KVPages:
        plain = super().new_pages(pages, kv_heads, page_size, head_dim)
        return replace(plain, keys=plain.keys.view(pages, kv_heads, head_dim, page_size).mT)

    def populator(self, arrays: Sequence[Tensor]) -> Callable[[int, int], None]:
        rows = [(array.data_ptr(), array.nbytes // len(array)) for array in arrays]
        return partial(self._machine.populate, rows)

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._arena.zeros(shape, dtype)

    def _padded(self, outputs: int) -> int:
        return math.ceil(outputs / self._column_multiple) * self._column_multiple

    def embed(self, token_ids: Tensor, weight: Weight, scale: float = 1, first: int = 0) -> Tensor:
        out = self._empty(token_ids.shape[0], weight.inputs)
        sizes = (*out.shape, first, weight.outputs)
        self.call(f"embed_{_kind(weight)}", *_grouped(weight), token_ids, out, *sizes, float(scale))
        return out

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        return self._multiply(x, weight, bias, None)

    def scaled_linear(
        self, x: Tensor, scales: Tensor, weight: Weight, bias: Tensor | None = None
    ) -> Tensor:
        if weight.packing and weight.packing.int8_activations and weight.order is None:
            return self._multiply(x, weight, bias, None, scales)  # as it rounds them
        return super().scaled_linear(x, scales, weight, bias)

    def grouped_linear(
        self, x: Tensor, weight: Weight, starts: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return self._multiply(x, weight, bias, starts)

    def linear_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(x.flatten(0, 1), weight, None, None).view(*x.shape[:2], -1)

    def _multiply(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        starts: Tensor | None,
        scales: Tensor | None = None,
    ) -> Tensor:
        rows, inputs, kind = x.shape[0], weight.inputs, _kind(weight)
        if weight.order is not None:
            plain, x = x, self._empty(*x.shape)
            self.call("reorder", plain, weight.order, starts, x, *x.shape, weight.count)
        held, each = _grouped(weight), rows // weight.count
        has_planes = self.has_matrix_unit and kind in _16_BIT_KINDS
        in_planes = has_planes and each >= _MATRIX_ROWS and not inputs % _MATRIX_INPUTS
        if weight.packing and weight.packing.int8_activations:
            plain, x = x, self._empty(rows, inputs // BYTE_BLOCK * _BYTE_BLOCK_WORDS + 1)
            self.call(
                f"round_for_{weight.packing.kind}_bytes", plain, scales, x, *plain.shape, inputs
            )
        elif weight.packing and (group := weight.packing.gguf and weight.packing.group):
            plain, x = x, self._empty(rows, _rounded_width(inputs) + math.ceil(inputs / group))
            self.call(f"round_for_{kind}", plain, x, *plain.shape, inputs, group)
        elif _suits_blocks(weight, each) and not in_planes:
            kind += "_winograd" if self.has_spare_adders else "_blocked"
        elif kind not in ("float32", "fp8"):
            plain, x = x, self._empty(rows, _rounded_width(inputs))
            rounding = "round_to_int8" if kind == "w8a8" else "round_to_int16"
            self.call(rounding, plain, x, *plain.shape, inputs)
            if in_planes:
                kind += "_planes"
            else:
                held.append(weight.row_scales)
        out = self._empty(rows, weight.outputs)
        sizes = (*x.shape, inputs, weight.outputs, weight.count)
        self.call(f"linear_{kind}", *held, x, bias, starts, out, *sizes)
        if self._recording and rows <= _READAHEAD_ROWS and weight.count == 1:
            tasks = math.ceil(weight.outputs / self._column_multiple)
            self._recording.note_weight(*_extent(weight.data), *_extent(weight.scales), tasks)
        return out

    def add_lora(self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor) -> None:
        arrays = (stack.a, stack.b, stack.ranks, stack.scales, stack.starts)
        kernel = "add_lora_fp16" if stack.a.dtype == torch.float16 else "add_lora_float32"
        self.call(kernel, *_strided(x), *arrays, *stack.a.shape, out.shape[1], slots, out, len(x))

    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        epsilon: float,
        scale: float = 1,
    ) -> Tensor:
        out, reals = self._empty(*residual.shape), (float(epsilon), float(scale))
        groups = weight.numel() // out.shape[1]
        self.call("add_rms_norm", residual, update, weight, out, *out.shape, groups, *reals)
        return out

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weights: Tensor, epsilon: float
    ) -> Tensor:
        self.call("add_layer_norm", residual, update, weights, *residual.shape, float(epsilon))
        return residual

    def encoder_attention(self, qkv: Tensor, starts: Tensor, scale: float) -> Tensor:
        tokens, _, heads, head_dim = qkv.shape
        out, sizes = self._empty(tokens, heads * head_dim), (len(starts) - 1, heads, head_dim)
        self.call("encoder_attention", qkv, starts, out, *sizes, float(scale))
        return out

    def store_latent(
        self,
        projected: Tensor,
        absorbed: Tensor,
        compressed: Tensor,
        keys: LatentKeys,
        rope: Tensor,
        pages: KVPages,
        batch: Batch,
    ) -> Tensor:
        queries = self._empty(*projected.shape[:2], compressed.shape[1])
        inputs = (projected, absorbed, compressed, keys.norm_weight, rope)
        places = (batch.positions, batch.slots, queries, pages.keys, pages.key_scales)
        sizes = (*projected.shape, absorbed.shape[2], rope.shape[1], int(keys.is_interleaved))
        self.call(_for("store_latent", pages), *inputs, *places, *sizes, float(keys.epsilon))
        return queries

    def rotate_and_store(
        self,
        heads: Sequence[Tensor],
        rope: Tensor,
        pages: KVPages,
        batch: Batch,
        norm: HeadNorm | None = None,
        query_gains: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(*heads[0].shape)
        views = _strided(*heads, *[None] * (3 - len(heads)))
        norm_weights, epsilon = (norm.weights, float(norm.epsilon)) if norm else (None, 0.0)
        inputs = (*views, rope, norm_weights, query_gains, batch.positions, batch.slots)
        sizes = (*out.shape, rope.shape[1], int(bool(norm and norm.normalises_values)))
        self.call(_for("rotate_and_store", pages), *inputs, out, *_pages(pages), *sizes, epsilon)
        return out

    def attention(
        self,
        queries: Tensor,
        pages: KVPages,
        pattern: AttentionPattern,
        batch: Batch,
        blocks: Tensor | None = None,
    ) -> Tensor:
        tokens, heads, head_dim = queries.shape
        _, _, page_size, value_dim = pages.values.shape
        out = self._empty(tokens, heads * value_dim)
        table = batch.page_table
        scale = float(pattern.scale)
        last_seen = batch.positions if batch.last_seen is None else batch.last_seen
        layout = (last_seen, batch.query_starts, table, out, *table.shape, heads)
        if pages.is_latent:
            cache, sizes = (pages.keys, pages.key_scales), (head_dim, value_dim, page_size)
            self.call(_for("latent_attention", pages), queries, *cache, *layout, *sizes, scale)
        else:
            inputs = (queries, *_pages(pages), pattern.kv_head_of, pattern.sinks, blocks)
            seen = (pattern.window, 0 if blocks is None else blocks.shape[1], pattern.block_size)
            cap = float(pattern.soft_cap or 0)
            self.call(_for("attention", pages), *inputs, *layout, *seen, scale, cap)
        return out

    def store_index_keys(
        self, keys: Tensor, norm: HeadNorm, rope: Tensor, pages: KVPages, batch: Batch, block: int
    ) -> None:
        inputs = (*_strided(keys), norm.weights[1], rope, *_index_keys(pages, batch, block))
        self.call("store_index_keys", *inputs, rope.shape[1], float(norm.epsilon))

    def select_blocks(
        self, queries: Tensor, pages: KVPages, batch: Batch, block: int, count: int
    ) -> Tensor:
        out, index = (
            self.empty(torch.int32, len(queries), count + 1),
            _index_keys(pages, batch, block),
        )
        self.call("select_blocks", queries, *index, out, queries.shape[1], count)
        return out

    def rotate(self, heads: Tensor, rotation: Rotation, positions: Tensor) -> Tensor:
        out, own = self._empty(*heads.shape), (rotation.rope, rotation.gains, rotation.biases)
        turn = (
            rotation.first,
            int(rotation.is_interleaved),
            int(rotation.is_inverse),
            rotation.lag,
        )
        sizes = (*out.shape, rotation.rope.shape[1], *turn, float(rotation.epsilon))
        self.call("rotate", *_strided(heads), positions, *own, out, *sizes)
        return out

    def store_rows(self, rows: Tensor, pages: RowPages, batch: Batch) -> None:
        self.call("store_rows", rows, batch.slots, *_rows(pages, batch))

    def select_rows(
        self, queries: Tensor, weights: Tensor, keys: RowPages, batch: Batch, count: int
    ) -> Tensor:
        out = self.empty(torch.int32, len(queries), count)
        self.call(
            "select_rows", queries, weights, *_rows(keys, batch), out, weights.shape[1], count
        )
        return out

    def sparse_attention(
        self,
        queries: Tensor,
        caches: Sequence[AttendedRows],
        value_dim: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out, (first, *others) = self._empty(*queries.shape[:2], value_dim), map(_attended, caches)
        [second] = others or [(None,) * len(first)]
        kernel = f"sparse_attention_{_CACHE_KINDS[caches[0].pages.rows.dtype]}"
        self.call(kernel, queries, *first, *second, sinks, out, *out.shape[1:], float(scale))
        return out

    def compress(self, projected: Tensor, bias: Tensor, state: StatePages, batch: Batch) -> Tensor:
        out = self._empty(len(projected), bias.shape[2])
        self.call("compress", projected, bias, *_states(state, batch), out, *bias.shape)
        return out

    def collapse_streams(self, streams: Tensor, rule: StreamRule) -> tuple[Tensor, Tensor]:
        (tokens, n, hidden), count = streams.shape, len(rule.biases)
        out, mixes = self._empty(tokens, hidden), self._empty(tokens, count - n)
        inputs = (streams, rule.weight, rule.scales, rule.biases)
        settings = (count, rule.iterations, float(rule.norm_epsilon), float(rule.epsilon))
        written = (out, mixes if count > n else None)
        self.call("collapse_streams", *inputs, *written, *streams.shape, *settings)
        return out, mixes

    def expand_streams(self, streams: Tensor, update: Tensor, mixes: Tensor) -> None:
        self.call("expand_streams", streams, update, mixes, *streams.shape)

    def short_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StatePages, batch: Batch
    ) -> Tensor:
        out, inputs = self._empty(*x.shape), (*_strided(x[:, None]), weight, bias)
        self.call("short_conv", *inputs, *_states(state, batch), out, x.shape[1], len(weight))
        return out

    def scan(
        self,
        heads: Sequence[Tensor],
        steps: Tensor,
        strengths: Tensor | None,
        rule: Recurrence,
        state: StatePages,
        batch: Batch,
    ) -> Tensor:
        out = self._empty(*heads[2].shape)
        own = (rule.key_head_of, rule.log_rates, rule.step_bias, rule.skips)
        inputs = (*_strided(*heads, steps, strengths), *own, *_states(state, batch))
        sizes = (out.shape[1], heads[1].shape[2], out.shape[2], steps.shape[2])
        self.call("selective_scan" if strengths is None else "delta_rule", *inputs, out, *sizes)
        return out

    def hash_ngrams(
        self, token_ids: Tensor, rule: NgramHash, state: StatePages, batch: Batch
    ) -> Tensor:
        out = self.empty(torch.int32, len(token_ids), len(rule.starts) - 1)
        inputs = (token_ids, rule.multipliers, rule.starts, *_states(state, batch))
        self.call("hash_ngrams", *inputs, out, out.shape[1], len(rule.multipliers), rule.end_id)
        return out

    def _activate(
        self, views: Sequence[Any], function: Activation, inner: float, outer: float
    ) -> None:
        sizes = (*views[0].shape, int(not views[0].stride(2)))
        self.call("activate", *_strided(*views), *sizes, int(function), inner, outer)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return self._gated("swiglu", gate_up)

    def geglu(self, gate_up: Tensor) -> Tensor:
        return self._gated("geglu", gate_up)

    def clamped_swiglu(self, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
        return self._gated("clamped_swiglu", gate_up, float(alpha), float(limit))

    def limited_swiglu(self, gate_up: Tensor, limit: float) -> Tensor:
        return self._gated("limited_swiglu", gate_up, float(limit))

    def _gated(self, kernel: str, gate_up: Tensor, *settings: float) -> Tensor:
        out = self._empty(gate_up.shape[0], gate_up.shape[1] // 2)
        self.call(kernel, gate_up, out, *out.shape, *settings)
        return out

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        shape = (logits.shape[0], routing.chosen)
        ids, weights = self.empty(torch.int32, *shape), self._empty(*shape)
        groups = (routing.groups, routing.kept_groups, routing.judges)
        rule = (_scoring(routing), *groups, int(routing.normalises), float(routing.scale))
        inputs = (logits, routing.bias, routing.gains)
        self.call("route", *inputs, ids, weights, *logits.shape, shape[1], *rule)
        return ids, weights

    def route_by_token(
        self, logits: Tensor, routing: Routing, token_ids: Tensor, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        shape = (logits.shape[0], routing.chosen)
        ids, weights = self.empty(torch.int32, *shape), self._empty(*shape)
        rule = (_scoring(routing), int(routing.normalises), float(routing.scale))
        inputs = (logits, token_ids, table, routing.gains)
        self.call("route_by_token", *inputs, ids, weights, *logits.shape, shape[1], *rule)
        return ids, weights

    def tally(
        self, logits: Tensor, ids: Tensor, routing: Routing, real_tokens: Tensor, totals: Tensor
    ) -> None:
        sizes = (*logits.shape, ids.shape[1], _scoring(routing))
        self.call("tally", logits, ids, real_tokens, totals, *sizes)

    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        out = self.empty(torch.int32, *ids.shape)
        self.call("look_up", ids, table, out, *ids.shape, table.shape[1])
        return out

    def dispatch(self, x: Tensor, ids: Tensor, experts: int) -> Dispatch:
        starts, places = self.empty(torch.int32, experts + 1), self.empty(torch.int32, *ids.shape)
        out = Dispatch(self._empty(ids.numel(), x.shape[1]), starts, places)
        self.call("dispatch", x, ids, *out, *x.shape, ids.shape[1], experts)
        return out

    def combine(
        self, rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None = None
    ) -> Tensor:
        out = self._empty(places.shape[0], rows.shape[1])
        self.call("combine", rows, places, weights, shared, out, *out.shape, places.shape[1])
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = self._empty(*logits.shape)
        self.call("log_softmax", logits, out, *out.shape)
        return out

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values = logits.new_empty(logits.shape[0], count)
        ids = torch.empty_like(values, dtype=torch.int32)
        self.call("top_k", logits, values, ids, *logits.shape, count)
        return values, ids

    def penalise(self, logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
        self.call("penalise", logits, tallies, places, penalties, len(places), logits.shape[1])

    def sample(self, logits: Tensor, settings: Sequence[SamplingRow]) -> Tensor:
        tokens = logits.new_empty(logits.shape[0], dtype=torch.int32)
        table = torch.frombuffer(array("d", chain.from_iterable(settings)), dtype=torch.float64)
        self.call("sample", logits, table, tokens, *logits.shape)
        return tokens

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        assert dtype.itemsize == 4
        return self._empty(*shape).view(dtype)

    def on_host(self, function: Callable[..., object], *tensors: Tensor) -> None:
        if not self._recording:
            function(*tensors)
            return
        self._recording = Program(self._machine)
        self._segments += [partial(function, *map(alias, tensors)), self._recording.run]

    def run(self, step: Callable[[], Tensor]) -> Tensor:
        return self.record(step)()  # for the workspace, and one release of the GIL

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._recording = Program(self._machine)
        segments = self._segments = [self._recording.run]
        try:
            result = step()
        finally:
            self._recording, self._segments = None, []

        def replay(_keeps_inputs_alive: object = (self, step)) -> Tensor:
            for segment in segments:
                segment()
            return result

        return replay

    def _empty(self, *shape: int) -> Tensor:
        if self._recording:
            return self._workspace.empty(shape)
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def call(self, kernel: str, *arguments: Argument) -> None:
        """Run a kernel, or add it to the recording that is being made."""
        program = self._recording or Program(self._machine)
        program.add(kernel, [_as_number(argument) for argument in arguments])
        if not self._recording:
            program.run()


def _kind(weight: Weight) -> str:
    if packing := weight.packing:
        return (
            packing.kind + "_bytes" * packing.int8_activations + "_short" * packing.has_short_scales
        )
    return _FLOAT_KINDS[weight.data.dtype]


def _rounded_width(inputs: int) -> int:
    """As in csrc/rounding.h."""
    integers = math.ceil(inputs / _STEP_INPUTS) * _STEP_INPUTS // 2
    return integers + math.ceil(inputs / _BLOCK_INPUTS) + 1


def _suits_blocks(weight: Weight, rows: int) -> bool:
    if not (packing := weight.packing):
        return rows >= _BLOCKED_ROWS and _kind(weight) in _16_BIT_KINDS
    group = packing.group_size(weight.inputs)
    has_whole_blocks = group == weight.inputs or not group % _BLOCK_INPUTS
    return rows > _BLOCKED_ROWS and packing.kind in ("int8", "int4") and has_whole_blocks


def _has_short_scales(packing: Packing | None) -> bool:
    return bool(packing and packing.has_short_scales)


def _arrays(weight: Weight) -> list[Tensor]:
    return [weight.data] if weight.scales is None else [weight.data, weight.scales]


def _extent(array: Tensor | None) -> tuple[int, int]:
    return (0, 0) if array is None else (array.data_ptr(), array.nbytes)


def _grouped(weight: Weight) -> list[Argument]:
    """Its arrays, and if it has scales, how many inputs share one."""
    if (packing := weight.packing) and packing.gguf:  # the fields of GgufWeight, in csrc/gguf.h
        return [weight.data, weight.scales, weight.super_scales, packing.group, packing.super_block]
    group = weight.packing.group_size(weight.inputs) if weight.packing else _BLOCK_INPUTS
    return [weight.data] if weight.scales is None else [weight.data, weight.scales, group]


def _for(kernel: str, pages: KVPages) -> str:
    return f"{kernel}_{_CACHE_KINDS[pages.keys.dtype]}"


def _scoring(routing: Routing) -> int:
    """As `RouterScoring` in csrc/experts.h."""
    return 2 if routing.is_root_softplus else int(routing.is_sigmoid)


# Each of the next six gives the fields of the struct in csrc/ that has its name.
def _strided(*views: Tensor | None) -> Iterator[Argument]:
    for view in views:
        yield from (None, 0, 0) if view is None else (_span(view), view.stride(0), view.stride(1))


def _pages(pages: KVPages) -> tuple[Argument, ...]:
    arrays = (pages.keys, pages.values, pages.key_scales, pages.value_scales)
    spans = (each if each is None else _span(each) for each in arrays)
    return *spans, *pages.keys.mT.shape[1:], *pages.page_strides


def _index_keys(pages: KVPages, batch: Batch, block: int) -> tuple[Argument, ...]:
    assert pages.index_keys is not None
    return pages.index_keys, *_sequences(batch), *pages.index_keys.shape[1:], block


def _rows(pages: RowPages, batch: Batch) -> tuple[Argument, ...]:
    rows, scales = pages.rows, pages.scales
    sizes = (rows.stride(0), 0 if scales is None else scales.stride(0), rows.shape[2])
    return _span(rows), scales, *sizes, pages.page_size, pages.ratio, *_sequences(batch)


def _attended(cache: AttendedRows) -> tuple[Argument, ...]:
    most = cache.window if cache.selected is None else cache.selected.shape[1]
    return *_rows(cache.pages, cache.batch), cache.selected, most


def _states(state: StatePages, batch: Batch) -> tuple[Argument, ...]:
    return state.memory, *state.memory.shape, state.offset, *_sequences(batch)


def _span(view: Tensor) -> Tensor:
    """All the memory from its first value to its last."""
    strides = view.stride()
    return view.as_strided([1 + sum(map(mul, strides, view.shape)) - sum(strides)], [1])


def _sequences(batch: Batch) -> tuple[Argument, ...]:
    return batch.positions, batch.query_starts, batch.page_table, *batch.page_table.shape


def _as_number(argument: Argument) -> float:
    if not isinstance(argument, Tensor):
        return 0 if argument is None else argument
    if not argument.is_contiguous():
        raise ValueError("the C++ kernels take contiguous tensors")
    return argument.data_ptr()
