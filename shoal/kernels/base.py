"""The operations that a kernel set provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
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
    LatentLayer,
    LoraStack,
    NgramHash,
    Recurrence,
    Rotation,
    Routing,
    SamplingRow,
    StreamRule,
)
from shoal.kernels.pages import KV_DTYPE, KVPages, RowPages, StatePages
from shoal.kernels.platforms import Platform
from shoal.kernels.weights import Format, Packing, Quantised, Weight


class Kernels(ABC):
    """The operations that models are written in. Each backend implements them all.

    Activations are contiguous tensors of `dtype`, with one row for each token. Whatever `dtype` is,
    norm weights, the residual stream and logits are fp32. An input that is called a view may have
    any strides, except along its last axis.
    """

    name: str
    is_exact = False  # if so, a row's result has the same bits in any batch
    captures_graphs = False  # if so, recordings are dear, and `record` also runs the step
    has_integer_attention = False  # if so, it multiplies in integers over a cache of int16
    int8_activation_kinds: tuple[str, ...] = ()  # the packings whose `int8_activations` it follows
    expansion_bytes = 0  # the room for latent attention's expanded keys and values, if it has any
    kv_dtype = KV_DTYPE  # of the pages that it makes
    populates = False  # if so, its memory is resident only once it is written or populated
    records_any_step = False  # if so, a recording fits however its tokens fall among its sequences

    def __init__(self, platform: Platform, dtype: torch.dtype) -> None:
        self.platform = platform
        self.device = platform.device
        self.dtype = dtype
        self.tuned_tiles: dict[str, Any] = {}  # by kernel and size, for a set that has tiles
        self.fallbacks: dict[str, str] = {}  # as `fallbacks.fall_back` has set them

    @property
    def arithmetic(self) -> str:
        """Two sets for which this is the same give the same bits, if both are exact or untuned."""
        if not self.platform.is_accelerator:
            return self.name
        module = self.platform.module
        device = module.get_device_properties(module.current_device()).name
        moved = (f", with {choice} {name}" for name, choice in sorted(self.fallbacks.items()))
        return f"{self.name} ({device}){''.join(moved)}"

    def resident_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type whose values weights of `dtype` keep in memory."""
        return self.dtype

    def resident_bits(self, dtype: torch.dtype) -> int:
        """The room that each of those weights takes."""
        return 8 * self.resident_dtype(dtype).itemsize

    def held_as(self, packing: Packing, inputs: int) -> Packing:
        """With any rounding of activations that this set chooses for such a weight."""
        return packing

    def new_weight(self, outputs: int, inputs: int, form: Format, count: int = 1) -> Weight:
        """By default in rows, as `Packing.pack` has them, and with scales as [words, rows]."""
        rows = count * outputs
        if not isinstance(form, Packing):
            return Weight(self._new(self.dtype, rows, inputs), outputs, inputs, count)
        form = self.held_as(form, inputs)
        codes = self._new(torch.uint8, rows, form.packed_bytes(inputs))
        words = math.ceil(form.groups(inputs) * form.scale_dtype.itemsize / 4)
        scales = self._new(torch.int32, words, rows)
        order = self._new(torch.int32, count, inputs) if form.is_reordered else None
        row_scales = self._new(torch.float32, rows) if form.kind == "nvfp4" else None
        supers = self._new_super_scales(form, rows, inputs)
        return Weight(codes, outputs, inputs, count, form, scales, order, row_scales, supers)

    def _new_super_scales(self, packing: Packing | None, rows: int, inputs: int) -> Tensor | None:
        if not (packing and packing.gguf and packing.super_block):
            return None
        return self._new(packing.gguf.super_scale_dtype, rows, packing.super_blocks(inputs))

    def write_weight(
        self, weight: Weight, first_row: int, rows: Tensor | Quantised, matrix: int = 0
    ) -> None:
        """Fill some of a matrix's rows, once. The caller writes `weight.order` itself."""
        first = matrix * weight.outputs + first_row
        if isinstance(rows, Quantised):
            assert weight.packing
            assert weight.scales is not None
            words = rows.scale_words()
            # Narrow scales share a word, and the last repeats to fill it.
            words = torch.cat(
                [words] + [words[:, -1:]] * (-words[0].nbytes % 4 // words.itemsize), dim=1
            )
            weight.scales[:, first : first + len(rows.codes)] = words.view(torch.int32).T
            if weight.row_scales is not None and rows.row_scales is not None:
                weight.row_scales[first : first + len(rows.codes)] = rows.row_scales
            if weight.super_scales is not None and rows.super_scales is not None:
                weight.super_scales[first : first + len(rows.codes)] = rows.super_scales
            rows = weight.packing.pack(rows.codes)
        weight.data[first : first + len(rows)] = rows

    def matrix_memory(self, weight: Weight, matrix: int) -> list[Tensor]:
        """Views of all that holds one matrix. Copying them into another's copies the matrix."""
        parts = [(weight.data, 0), (weight.scales, -1), (weight.order, 0), (weight.row_scales, 0)]
        parts.append((weight.super_scales, 0))
        return [part.chunk(weight.count, axis)[matrix] for part, axis in parts if part is not None]

    def lora_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type that holds the adapters of a model whose weights have `dtype`."""
        return self.dtype

    def new_lora(
        self, slots: int, rank: int, inputs: int, widths: Sequence[int], dtype: torch.dtype
    ) -> LoraStack:
        """Empty slots, for a matmul whose parts have these widths."""
        shape, starts = (slots, len(widths)), list(accumulate(widths, initial=0))
        return LoraStack(
            self._new(dtype, *shape, rank, inputs),
            self._new(dtype, slots, rank, starts[-1]),
            torch.zeros(shape, dtype=torch.int32, device=self.device),
            torch.zeros(shape, dtype=torch.float32, device=self.device),
            torch.tensor(starts, dtype=torch.int32, device=self.device),
            tuple(widths),
        )

    def new_pages(self, pages: int, kv_heads: int, page_size: int, head_dim: int) -> KVPages:
        both = self._new(self.kv_dtype, 2, pages, kv_heads, page_size, head_dim)
        return self._with_scales(KVPages(both[0], both[1], memory=both.flatten(2)))

    def new_latent_pages(self, pages: int, page_size: int, latent: int, rotary: int) -> KVPages:
        keys = self._new(self.kv_dtype, pages, 1, page_size, latent + rotary)
        return self._with_scales(KVPages(keys, keys[..., :latent], memory=keys.view(1, pages, -1)))

    def new_row_pages(self, pages: int, page_size: int, values: int) -> KVPages:
        """For `KVPages.rows_within`. They aren't floats, since a page's rows needn't fill it."""
        keys = self._new(torch.int16, pages, 1, page_size, values)
        return KVPages(keys, keys[..., :0], memory=keys.view(1, pages, -1))

    def with_index_keys(self, pages: KVPages, width: int) -> KVPages:
        count, _, page_size, _ = pages.keys.shape
        return replace(pages, index_keys=self._new(KV_DTYPE, count, page_size, width))

    def populator(self, arrays: Sequence[Tensor]) -> Callable[[int, int], None]:
        """If it `populates`: what makes the arrays' rows resident, from a first up to an end."""
        raise NotImplementedError

    def _with_scales(self, pages: KVPages) -> KVPages:
        if self.kv_dtype == KV_DTYPE:
            return pages
        scales = self._new(torch.float32, 1 if pages.is_latent else 2, *pages.keys.shape[:3])
        return replace(pages, key_scales=scales[0], value_scales=scales[-1])

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Memory that lasts as long as the model."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    @abstractmethod
    def embed(self, token_ids: Tensor, weight: Weight, scale: float = 1, first: int = 0) -> Tensor:
        """weight[token_ids - first] * scale in fp32, or zeros for other ids."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias."""

    def scaled_linear(
        self, x: Tensor, scales: Tensor, weight: Weight, bias: Tensor | None = None
    ) -> Tensor:
        """(x * scales) @ weight.T + bias, for scales[1, inputs] in fp32."""
        return self.linear(self.activate(x, times=scales), weight, bias)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        """x @ weight.T, in fp32."""
        return self.linear(x, weight).float()

    @abstractmethod
    def grouped_linear(
        self, x: Tensor, weight: Weight, starts: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """The rows from starts[m] up to starts[m + 1], times matrix m, plus bias[m].

        Later rows get anything.
        """

    @abstractmethod
    def linear_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        """x[:, h, :inputs] times matrix h, as [tokens, heads, outputs]. Not for quantised ones."""

    def add_lora(self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor) -> None:
        """Add scale * (x[token, part] @ a.T) @ b, from the token's slot, to each part of `out`.

        `x` is a view of [tokens, parts, inputs], and `slots` is [tokens] in int32. A token whose
        slot is -1 keeps its bits. This default is the reference.
        """

        def add(x: Tensor, slots: Tensor, out: Tensor) -> None:
            for slot in set(slots.tolist()) - {-1}:
                rows = (slots == slot).nonzero()[:, 0]
                results, bs = out.split(stack.widths, dim=1), stack.b[slot].split(stack.widths, 1)
                for part, rank in enumerate(stack.ranks[slot].tolist()):
                    low = x[rows, part].float() @ stack.a[slot, part, :rank].float().T
                    change = (low * stack.scales[slot, part]) @ bs[part][:rank].float()
                    results[part][rows] = (results[part][rows] + change).to(out.dtype)

        self.on_host(add, x, slots, out)

    @abstractmethod
    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        epsilon: float,
        scale: float = 1,
    ) -> Tensor:
        """Add `update` times `scale` to `residual` in place, and return the sum normalised.

        With no update, `residual` may be any activation. If `weight` is [groups, width], the rows
        take its rows in turn.
        """

    @abstractmethod
    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weights: Tensor, epsilon: float
    ) -> Tensor:
        """Replace `residual` with the LayerNorm of its sum with `update`, and return that.

        `weights` is [2, width]: the gains, then the biases. The result may be `residual` itself.
        """

    @abstractmethod
    def encoder_attention(self, qkv: Tensor, starts: Tensor, scale: float) -> Tensor:
        """Each token attends to all of its own sequence. The result is [tokens, heads * head_dim].

        `qkv` is [tokens, 3, heads, head_dim], and `starts` is as a batch's `query_starts`.
        """

    @abstractmethod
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
        """Cache `compressed` [tokens, latent + rotary], and return queries to match it.

        A query is a head of `absorbed` [tokens, heads, latent], then the rotated end of that head
        of `projected`. After RoPE, the firsts of all pairs come before the seconds.
        """

    def latent_attention(
        self,
        projected: Tensor,
        compressed: Tensor,
        layer: LatentLayer,
        pages: KVPages,
        batch: Batch,
        after_rope: Callable[[Tensor, KVPages, Batch], None] | None = None,
    ) -> Tensor:
        """`store_latent`, and attention through the up-projections, as [tokens, heads * value_dim].

        This is the absorbed form, in which `after_rope` may change the queries and the cache.
        Without that, a set that has `expansion_bytes` may expand the keys and values instead.
        """
        parts = (projected, self.linear_by_head(projected, layer.key_up), compressed)
        queries = self.store_latent(*parts, layer.keys, layer.rope, pages, batch)
        if after_rope:
            after_rope(queries, pages, batch)
        latents = self.attention(queries, pages, layer.pattern, batch)
        by_head = latents.unflatten(1, (layer.value_up.count, -1))
        return self.linear_by_head(by_head, layer.value_up).flatten(1)

    def rope_and_store(
        self,
        qkv: Tensor,
        rope: Tensor,
        pages: KVPages,
        batch: Batch,
        norm: HeadNorm | None = None,
        query_gains: Tensor | None = None,
    ) -> Tensor:
        """`rotate_and_store`, from `qkv` of [tokens, (heads + 2 * kv_heads) * head_dim]."""
        _, kv_heads, _, head_dim = pages.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        parts = heads.split_with_sizes([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        return self.rotate_and_store(parts, rope, pages, batch, norm, query_gains)

    @abstractmethod
    def rotate_and_store(
        self,
        heads: Sequence[Tensor],
        rope: Tensor,
        pages: KVPages,
        batch: Batch,
        norm: HeadNorm | None = None,
        query_gains: Tensor | None = None,
    ) -> Tensor:
        """Rotate queries and keys, cache keys and values, and return the queries for `attention`.

        `heads` are views of [tokens, count, head_dim]: queries, keys and values, or only queries.
        `rope` is [positions, rotary] in fp32: cosines, then sines. Only a head's first `rotary`
        dimensions turn. `query_gains`, [positions] in fp32, multiply the rotated queries.
        """

    @abstractmethod
    def attention(
        self,
        queries: Tensor,
        pages: KVPages,
        pattern: AttentionPattern,
        batch: Batch,
        blocks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention, as [tokens, heads * the values' width]. With `blocks`, only to those.

        A page that lies behind the window of all a sequence's tokens may hold anything, even NaNs.
        """

    @abstractmethod
    def store_index_keys(
        self, keys: Tensor, norm: HeadNorm, rope: Tensor, pages: KVPages, batch: Batch, block: int
    ) -> None:
        """Cache `keys`, a view of [tokens, 1, width], in `pages.index_keys`.

        The last of each `block` positions gets the block's key in place of its own. That is the
        mean of the block's keys, normalised, and rotated for the block's first position.
        """

    @abstractmethod
    def select_blocks(
        self, queries: Tensor, pages: KVPages, batch: Batch, block: int, count: int
    ) -> Tensor:
        """[tokens, count + 1] in int32: the best `count` whole blocks that each token can see.

        They ascend, and the rest of the row is the block after all whole ones. A block scores the
        sum over heads of relu(query . key), and the earliest wins a tie.
        """

    @abstractmethod
    def rotate(self, heads: Tensor, rotation: Rotation, positions: Tensor) -> Tensor:
        """`heads`, a view of [tokens, count, width] in `dtype` or fp32, normalised and rotated."""

    @abstractmethod
    def store_rows(self, rows: Tensor, pages: RowPages, batch: Batch) -> None:
        """Cache `rows` [tokens, width] in fp16, of the tokens that end a run of `pages.ratio`."""

    @abstractmethod
    def select_rows(
        self, queries: Tensor, weights: Tensor, keys: RowPages, batch: Batch, count: int
    ) -> Tensor:
        """[tokens, count] in int32: the best rows that each token can see, ascending, then -1s.

        `queries` is [tokens, heads, width], `weights` [tokens, heads] in fp32, and `keys` fp16. A
        row scores the sum over heads of weight * relu(query . key). The earliest wins a tie. Even
        if scores are NaN, a token gets as many different rows as it can see, up to `count`.
        """

    @abstractmethod
    def sparse_attention(
        self,
        queries: Tensor,
        caches: Sequence[AttendedRows],
        value_dim: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One softmax over the rows of one or two caches, as [tokens, heads, value_dim].

        A row is every head's key, and begins with their value. The caches have one type, and the
        first has a row for every token to attend to. `queries` is [tokens, heads, width], from
        `rotate` or `store_latent`, and `sinks` is as in an `AttentionPattern`.
        """

    @abstractmethod
    def compress(self, projected: Tensor, bias: Tensor, state: StatePages, batch: Batch) -> Tensor:
        """[tokens, width] in fp32: a pooled row where a token ends a run of `ratio`, else zeros.

        `projected` is [tokens, 2, series, width], values and then gates, and `bias` [ratio, series,
        width] in fp32 adds to the gates by position % ratio. Each channel is the mean of a run's
        values in the last series, weighted by the softmax of their gates. With two series, the
        first series of the run before joins that softmax.

        The state has 3 * series * width values, which are enough for a running softmax.
        """

    @abstractmethod
    def collapse_streams(self, streams: Tensor, rule: StreamRule) -> tuple[Tensor, Tensor]:
        """A branch's input [tokens, hidden], and the other mixes [tokens, mixes - n], in fp32.

        `streams` is [tokens, n, hidden] in fp32. With e for `rule.epsilon`:

            logits = rms_norm(streams.flatten(1)) @ weight.T * scales + biases
            input = (sigmoid(logits[:n]) + e) @ streams
            way out = 2 * sigmoid(logits[n : 2 * n])
            between = softmax(logits[2 * n :].view(n, n), dim=1) + e

        Then each column of `between` is divided by its sum plus e. Each further iteration does so
        for the rows, and again for the columns.
        """

    @abstractmethod
    def expand_streams(self, streams: Tensor, update: Tensor, mixes: Tensor) -> None:
        """streams = between.T @ streams + outer(way out, update), by `collapse_streams`' mixes."""

    @abstractmethod
    def short_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StatePages, batch: Batch
    ) -> Tensor:
        """SiLU of a causal convolution of each channel of `x`, a view of [tokens, channels].

        `weight` is [taps, channels] in fp32, and the state has (taps - 1) * channels values.
        """

    @abstractmethod
    def scan(
        self,
        heads: Sequence[Tensor],
        steps: Tensor,
        strengths: Tensor | None,
        rule: Recurrence,
        state: StatePages,
        batch: Batch,
    ) -> Tensor:
        """The gated delta rule, or without `strengths` Mamba-2's scan, as [tokens, heads, width].

        `heads` are queries, keys and values. They, `steps` and `strengths` are views of [tokens,
        count, width]. Each head's state S is [key_dim, value_dim], and each token does this:

            step = softplus(steps + step_bias)
            S *= exp(-exp(log_rates) * step)
            Mamba-2: S += outer(k, step * v), giving q @ S + skips * v
            delta:   S += outer(k, sigmoid(strengths) * (v - k @ S)), giving q @ S / sqrt(key_dim)

        The delta rule first scales q and k to a length of 1.
        """

    @abstractmethod
    def hash_ngrams(
        self, token_ids: Tensor, rule: NgramHash, state: StatePages, batch: Batch
    ) -> Tensor:
        """[tokens, heads] in int32. The state has the longest - 1 last ids, each plus 1."""

    def activate(
        self,
        x: Tensor,
        function: Activation = Activation.IDENTITY,
        *,
        times: Tensor | None = None,
        plus: Tensor | None = None,
        inner: float = 1,
        outer: float = 1,
        out: Tensor | None = None,
    ) -> Tensor:
        """plus + times * function(x * inner) * outer. `out` may be one of the inputs.

        All are views of two or three axes, and broadcast. Only `x` may do so along the last axis.
        """
        if out is None:
            shapes = (each.shape for each in (x, times, plus) if each is not None)
            out = self.empty(self.dtype, *np.broadcast_shapes(*shapes))
        size, heads = out.shape, (slice(None), None) if out.ndim == 2 else ()
        views = [t if t is None else t.expand(size)[heads] for t in (x, times, plus, out)]
        self._activate(views, function, float(inner), float(outer))
        return out

    @abstractmethod
    def _activate(
        self, views: Sequence[Any], function: Activation, inner: float, outer: float
    ) -> None:
        """`views` are x, times, plus and out, each [tokens, heads, width] or None."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, from the two halves of each row."""

    @abstractmethod
    def geglu(self, gate_up: Tensor) -> Tensor:
        """gelu(gate) * up, likewise, with GELU in its tanh form."""

    @abstractmethod
    def clamped_swiglu(self, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
        """gate * sigmoid(alpha * gate) * (up + 1), where a row alternates gates and ups.

        Both are first held under `limit`, and `up` over its negative too.
        """

    @abstractmethod
    def limited_swiglu(self, gate_up: Tensor, limit: float) -> Tensor:
        """`swiglu`, with both halves first held under `limit`, and `up` over its negative too."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each token's experts in int32, in ascending order, and their weights in fp32."""

    @abstractmethod
    def route_by_token(
        self, logits: Tensor, routing: Routing, token_ids: Tensor, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `route`, but the experts are table[token_ids], from [vocabulary, chosen] in int32."""

    @abstractmethod
    def tally(
        self, logits: Tensor, ids: Tensor, routing: Routing, real_tokens: Tensor, totals: Tensor
    ) -> None:
        """Add to `totals`, [2, experts] in fp32, each expert's choices and its probabilities.

        Only the first `real_tokens[0]` count. Scores are scaled to a sum of 1.
        """

    @abstractmethod
    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        """table[ids[token, choice], token % turns], from a table of [experts, turns]. All int32."""

    @abstractmethod
    def dispatch(self, x: Tensor, ids: Tensor, experts: int) -> Dispatch:
        """The id `experts` means none. Its rows come after all others, and may hold anything."""

    @abstractmethod
    def combine(
        self, rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None = None
    ) -> Tensor:
        """`shared`, plus each token's rows times their weights, added in order."""

    def combine_held(self, sent: Dispatch, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        """`combine`, but a choice of no expert adds nothing. Its row may be overwritten."""

        def clear(rows: Tensor, starts: Tensor) -> None:
            rows.masked_fill_(torch.arange(len(rows), device=rows.device)[:, None] >= starts[-1], 0)

        self.on_host(clear, sent.rows, sent.starts)
        return self.combine(sent.rows, sent.places, weights, shared)

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's `count` largest values and their int32 ids, largest first."""

    @abstractmethod
    def penalise(self, logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
        """Lower the logits of tokens that have been seen, in place.

        A tally is twice a token's count in the answer, plus one if it is in the prompt. Each
        row of `places` (int32) pairs a row of `logits` with one of `tallies` (int32), and has
        a row of `penalties` (fp32): repetition, frequency, presence.
        """

    @abstractmethod
    def sample(self, logits: Tensor, settings: Sequence[SamplingRow]) -> Tensor:
        """An int32 token for each row, or -1 if the row has a NaN or no finite maximum.

        Temperature, top-k, top-p and min-p apply in that order, and a token tied with a
        survivor survives. The draw picks a point in the survivors' probabilities, laid end to
        end in order of id.
        """

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Room for a result, within a step."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def on_host(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """Call `function(*tensors)` at this point of a step. It must work in place."""
        function(*tensors)

    def run(self, step: Callable[[], Tensor]) -> Tensor:
        """Run a step that won't be repeated. The rules are those of `record`."""
        return step()

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a cheaper way to run `step` again and again, on inputs changed in place.

        `step` may only call these methods and take views. A replay's result is good until the next
        replay of any recording.
        """
        return step
