"""Each operation in plain PyTorch: the definition that the fast kernels are tested against."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.arguments import (
    Activation,
    AttendedRows,
    AttentionPattern,
    Batch,
    Dispatch,
    HeadNorm,
    LatentKeys,
    NgramHash,
    Recurrence,
    Rotation,
    Routing,
    SamplingRow,
    StreamRule,
)
from shoal.kernels.base import Kernels
from shoal.kernels.pages import KVPages, RowPages, StatePages, saturate
from shoal.kernels.platforms import CPU, Platform
from shoal.kernels.weights import BYTE_BLOCK, INT8_COMPUTE_KINDS, Quantised, Weight

# Attention takes its queries in slabs, and the grouped matmul its matrices, to bound memory.
_MOST_SCORES, _MOST_WEIGHTS = 1 << 26, 1 << 22
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.IDENTITY: lambda x: x,
    Activation.SIGMOID: torch.sigmoid,
    Activation.SILU: F.silu,
    Activation.GELU: lambda x: F.gelu(x, approximate="tanh"),
    Activation.RELU2: lambda x: x.relu().square(),
    Activation.TANH: torch.tanh,
    Activation.ROOT_SIGMOID: lambda x: (x.abs().sqrt() * x.sign()).sigmoid(),
    Activation.ERF_GELU: F.gelu,
}


class ReferenceKernels(Kernels):
    """The kernels in plain PyTorch, which run on any device."""

    name = "reference"
    int8_activation_kinds = INT8_COMPUTE_KINDS

    def __init__(self, platform: Platform = CPU, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(platform, dtype)

    def embed(self, token_ids: Tensor, weight: Weight, scale: float = 1, first: int = 0) -> Tensor:
        rows = (token_ids - first).clamp(0, weight.outputs - 1)
        values = F.embedding(rows, weight.data)
        if weight.packing and weight.scales is not None:
            codes = weight.packing.unpack(values, weight.inputs)
            supers = None if weight.super_scales is None else weight.super_scales[rows]
            words = weight.scales.T[rows]
            values = Quantised.from_words(weight.packing, codes, words, supers).values()
        values = values.float() * scale
        return values.where((rows == token_ids - first)[:, None], 0)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not weight.packing:
            return F.linear(x, weight.data, bias)
        product = _multiply(x[None], weight, slice(1))[0]
        return (product if bias is None else product + bias).to(self.dtype)

    def grouped_linear(
        self, x: Tensor, weight: Weight, starts: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """A batched matmul over tiles of rows, whose shapes don't depend on `starts`."""
        height = math.ceil(len(x) / weight.count)
        rows = torch.arange(len(x), dtype=starts.dtype, device=self.device)
        matrix_of = torch.searchsorted(starts[1:-1], rows, right=True)
        # Each matrix's rows begin a new tile, which leaves it at most one that isn't full.
        heights = (starts.diff() + height - 1) // height * height
        places = (heights.cumsum(0) - heights - starts[:-1])[matrix_of] + rows
        tiles = min(len(x), 2 * weight.count)
        padded = x.new_zeros(tiles * height, x.shape[1]).index_copy_(0, places, x)
        matrices = matrix_of.new_zeros(tiles).scatter_(0, places // height, matrix_of)
        slab = max(1, _MOST_WEIGHTS // (weight.outputs * weight.inputs))
        slabs = zip(padded.view(tiles, height, -1).split(slab), matrices.split(slab), strict=True)
        products = torch.cat([_multiply(part, weight, chosen) for part, chosen in slabs])
        out = products.flatten(0, 1)[places]
        return (out if bias is None else out + bias[matrix_of]).to(self.dtype)

    def linear_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        matrices = weight.data.unflatten(0, (weight.count, -1))
        return torch.einsum("thk,hnk->thn", x[..., : weight.inputs], matrices).contiguous()

    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        epsilon: float,
        scale: float = 1,
    ) -> Tensor:
        if update is not None:
            residual += update.float() * scale
        normed = F.rms_norm(residual.float(), residual.shape[1:], eps=epsilon)
        return (normed.view(-1, *weight.shape) * weight).view_as(normed).to(self.dtype)

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weights: Tensor, epsilon: float
    ) -> Tensor:
        normed = F.layer_norm(
            residual + update, residual.shape[1:], weights[0], weights[1], epsilon
        )
        return residual.copy_(normed).to(self.dtype)

    def encoder_attention(self, qkv: Tensor, starts: Tensor, scale: float) -> Tensor:
        sequences = qkv.float().permute(1, 2, 0, 3).split(starts.diff().tolist(), dim=2)
        mixed = [F.scaled_dot_product_attention(q, k, v, scale=scale) for q, k, v in sequences]
        return torch.cat(mixed, dim=1).transpose(0, 1).flatten(1).to(self.dtype)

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
        latent, rotary = absorbed.shape[2], rope.shape[1]
        turning = torch.cat([projected[..., -rotary:], compressed[:, None, latent:]], dim=1).float()
        if keys.is_interleaved:
            turning = torch.cat([turning[..., ::2], turning[..., 1::2]], dim=2)
        rotated = _rotate(turning, rope[batch.positions])
        normed = F.rms_norm(
            compressed[:, :latent].float(), (latent,), keys.norm_weight, keys.epsilon
        )
        pages.write(batch.slots, torch.cat([normed, rotated[:, -1]], dim=1)[:, None])
        return torch.cat([absorbed.float(), rotated[:, :-1]], dim=2)

    def rotate_and_store(
        self,
        heads: Sequence[Tensor],
        rope: Tensor,
        pages: KVPages,
        batch: Batch,
        norm: HeadNorm | None = None,
        query_gains: Tensor | None = None,
    ) -> Tensor:
        queries, *others = (part.float() for part in heads)
        angles = rope[batch.positions]
        if others:
            keys, values = others
            pages.write(batch.slots, _rotate(_normed(keys, norm, 1), angles))
            if norm and norm.normalises_values:
                values = F.rms_norm(values, values.shape[2:], eps=norm.epsilon)
            pages.write(batch.slots, values, values=True)
        queries = _rotate(_normed(queries, norm, 0), angles)
        return (
            queries if query_gains is None else queries * query_gains[batch.positions, None, None]
        )

    def attention(
        self,
        queries: Tensor,
        pages: KVPages,
        pattern: AttentionPattern,
        batch: Batch,
        blocks: Tensor | None = None,
    ) -> Tensor:
        heads, page_size = queries.shape[1], pages.keys.shape[2]
        out = queries.new_empty(len(queries), heads, pages.values.shape[3], dtype=self.dtype)
        last_seen = batch.positions if batch.last_seen is None else batch.last_seen
        for sequence, (start, end) in enumerate(pairwise(batch.query_starts.tolist())):
            length = int(batch.positions[end - 1]) + 1
            window = pattern.window or length
            earliest = max(length - (end - start) + 1 - window, 0)
            seen = torch.arange(earliest, length, device=self.device)
            slots = _slots(batch, sequence, seen, page_size)
            keys, values = (  # [seen, heads, head_dim]
                pages.read(slots, values=each)[:, pattern.kv_head_of] for each in (False, True)
            )
            height = max(1, _MOST_SCORES // (heads * len(seen)))
            for first in range(start, end, height):
                slab = slice(first, min(first + height, end))
                age = batch.positions[slab, None] - seen
                is_visible = (seen <= last_seen[slab, None]) & (age < window)
                if blocks is not None:
                    block_of = seen // pattern.block_size
                    is_visible &= torch.stack([torch.isin(block_of, own) for own in blocks[slab]])
                products = torch.einsum("qhd,khd->hqk", queries[slab].float(), keys)
                weights = _attention_weights(products, is_visible, pattern)
                out[slab] = torch.einsum("hqk,khd->qhd", weights, values)
        return out.flatten(1)

    def store_index_keys(
        self, keys: Tensor, norm: HeadNorm, rope: Tensor, pages: KVPages, batch: Batch, block: int
    ) -> None:
        assert pages.index_keys is not None
        cache, page_size = pages.index_keys.flatten(0, 1), pages.keys.shape[2]
        cache[batch.slots] = saturate(keys[:, 0])
        for token, (sequence, position) in enumerate(_places(batch)):
            if not (position + 1) % block:
                first = position + 1 - block
                earlier = _slots(batch, sequence, torch.arange(first, position), page_size)
                mean = (keys[token, 0].float() + cache[earlier].float().sum(dim=0)) / block
                key = _rotate(_normed(mean[None, None], norm, 1), rope[first, None])
                cache[batch.slots[token]] = saturate(key[0, 0])

    def select_blocks(
        self, queries: Tensor, pages: KVPages, batch: Batch, block: int, count: int
    ) -> Tensor:
        assert pages.index_keys is not None
        cache, page_size = pages.index_keys.flatten(0, 1), pages.keys.shape[2]
        out = ((batch.positions[:, None] + 1) // block).repeat(1, count + 1)
        for token, (sequence, position) in enumerate(_places(batch)):
            lasts = torch.arange((position + 1) // block) * block + block - 1
            keys = cache[_slots(batch, sequence, lasts, page_size)].float()
            scores = (queries[token].float() @ keys.T).relu().sum(dim=0, keepdim=True)
            out[token, : min(len(lasts), count)] = _best(scores, count)[0].sort().values
        return out

    def rotate(self, heads: Tensor, rotation: Rotation, positions: Tensor) -> Tensor:
        out, width = heads.float().clone(memory_format=torch.contiguous_format), heads.shape[2:]
        if rotation.biases is not None:
            out = F.layer_norm(out, width, rotation.gains, rotation.biases, rotation.epsilon)
        elif rotation.gains is not None:
            out = F.rms_norm(out, width, rotation.gains, rotation.epsilon)
        cos, sin = rotation.rope[(positions - rotation.lag).clamp(min=0), None].chunk(2, dim=2)
        sin = -sin if rotation.is_inverse else sin
        turning = out[..., rotation.first : rotation.first + rotation.rope.shape[1]]
        a, b = turning.chunk(2, dim=2)
        if rotation.is_interleaved:
            a, b = turning[..., ::2], turning[..., 1::2]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return out.to(self.dtype)

    def store_rows(self, rows: Tensor, pages: RowPages, batch: Batch) -> None:
        ends_run = (batch.positions + 1) % pages.ratio == 0
        slots, size = batch.slots[ends_run], pages.page_size
        pages.rows[slots // size, slots % size // pages.ratio] = saturate(rows[ends_run].float())

    def select_rows(
        self, queries: Tensor, weights: Tensor, keys: RowPages, batch: Batch, count: int
    ) -> Tensor:
        out = batch.positions.new_full((len(queries), count), -1)
        for token, rows in enumerate(_attended(AttendedRows(keys, batch))):
            scores = weights[token, :, None] * (queries[token].float() @ rows.T).relu()
            out[token, : len(rows)] = _best(scores.sum(dim=0)[None], count)[0].sort().values
        return out

    def sparse_attention(
        self,
        queries: Tensor,
        caches: Sequence[AttendedRows],
        value_dim: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty(*queries.shape[:2], value_dim, dtype=self.dtype)
        for token, parts in enumerate(zip(*map(_attended, caches), strict=True)):
            rows = torch.cat(parts)
            scores = queries[token].float() @ rows.T * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None]], dim=1)
            out[token] = scores.softmax(dim=1)[:, : len(rows)] @ rows[:, :value_dim]
        return out

    def compress(self, projected: Tensor, bias: Tensor, state: StatePages, batch: Batch) -> Tensor:
        (ratio, series, width), positions = bias.shape, batch.positions.tolist()
        values, gates = projected.float().unbind(1)
        out = values.new_zeros(len(values), width)
        for tokens, running in _each_state(state, batch, 3, series, width):
            peak, total, weighted = running
            for t in range(tokens.start, tokens.stop):
                gate = gates[t] + bias[positions[t] % ratio]
                before = peak.where(total > 0, gate)
                peak[:] = torch.maximum(before, gate)
                old, new = (before - peak).exp(), (gate - peak).exp()
                total[:], weighted[:] = total * old + new, weighted * old + values[t] * new
                if not (positions[t] + 1) % ratio:
                    out[t] = weighted[-1] / total[-1]
                    running[:] = F.pad(running[:, :-1], (0, 0, 1, 0))
        return out

    def collapse_streams(self, streams: Tensor, rule: StreamRule) -> tuple[Tensor, Tensor]:
        n, flat = streams.shape[1], streams.flatten(1)
        products = F.rms_norm(flat, flat.shape[1:], eps=rule.norm_epsilon) @ rule.weight.T
        kinds = (torch.arange(len(rule.biases), device=self.device) // n).clamp(max=2)
        logits = products * rule.scales[kinds] + rule.biases
        collapsed = ((logits[:, :n, None].sigmoid() + rule.epsilon) * streams).sum(dim=1)
        if len(rule.biases) == n:
            return collapsed, logits[:, n:]
        between = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(dim=2) + rule.epsilon
        for axis in [1, *[2, 1] * (rule.iterations - 1)]:
            between = between / (between.sum(dim=axis, keepdim=True) + rule.epsilon)
        return collapsed, torch.cat([2 * logits[:, n : 2 * n].sigmoid(), between.flatten(1)], 1)

    def expand_streams(self, streams: Tensor, update: Tensor, mixes: Tensor) -> None:
        n = streams.shape[1]
        between = mixes[:, n:].unflatten(1, (n, n))
        streams.copy_(between.mT @ streams + mixes[:, :n, None] * update[:, None])

    def short_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StatePages, batch: Batch
    ) -> Tensor:
        (taps, channels), results = weight.shape, []
        for tokens, history in _each_state(state, batch, taps - 1, channels):
            inputs = torch.cat([history, x[tokens].float()])
            results.append((inputs.unfold(0, taps, 1) * weight.T).sum(dim=2))
            history.copy_(inputs[len(inputs) - len(history) :])
        return F.silu(torch.cat(results) + (0 if bias is None else bias)).to(self.dtype)

    def scan(
        self,
        heads: Sequence[Tensor],
        steps: Tensor,
        strengths: Tensor | None,
        rule: Recurrence,
        state: StatePages,
        batch: Batch,
    ) -> Tensor:
        queries, keys = (part.float()[:, rule.key_head_of, None] for part in heads[:2])
        values, count, key_dim = heads[2].float()[:, :, None], keys.shape[1], keys.shape[3]
        steps = F.softplus(steps.float() + rule.step_bias.view(count, -1))[..., None]
        decays = (-rule.log_rates.exp()[:, None, None] * steps).exp()
        if strengths is not None:
            queries, keys = _unit_length(queries) / key_dim**0.5, _unit_length(keys)
        out = torch.empty_like(values)  # [tokens, heads, 1, value_dim]
        for tokens, matrix in _each_state(state, batch, count, key_dim, values.shape[3]):
            for t in range(tokens.start, tokens.stop):
                matrix *= decays[t]
                if strengths is None:
                    update = steps[t] * values[t]
                else:
                    strength = strengths[t, ..., None].float().sigmoid()
                    update = strength * (values[t] - keys[t] @ matrix)
                matrix += keys[t].mT * update
                out[t] = queries[t] @ matrix
        if rule.skips is not None:
            out += rule.skips[:, None, None] * values
        return out[:, :, 0].to(self.dtype).contiguous()

    def hash_ngrams(
        self, token_ids: Tensor, rule: NgramHash, state: StatePages, batch: Batch
    ) -> Tensor:
        longest, windows = len(rule.multipliers), []
        for tokens, history in _each_state(state, batch, longest - 1):
            ids = torch.cat([history.long() - 1, token_ids[tokens]])
            windows.append(ids.unfold(0, longest, 1).flip(1))
            history.copy_(ids[1 - longest :] + 1)
        ids = torch.cat(windows)
        ids[:, 1:].masked_fill_(
            ((ids < 0) | (ids == rule.end_id))[:, 1:].cumsum(1) > 0, rule.end_id
        )
        _, *hashes = accumulate((ids * rule.multipliers).unbind(1), torch.bitwise_xor)
        by_head = torch.stack(hashes, 1).repeat_interleave((len(rule.starts) - 1) // len(hashes), 1)
        return (rule.starts[:-1] + by_head % rule.starts.diff()).int()

    def _activate(
        self, views: Sequence[Any], function: Activation, inner: float, outer: float
    ) -> None:
        x, times, plus, out = views
        result = _FUNCTIONS[function](x.float() * inner) * outer
        out.copy_(result * (1 if times is None else times) + (0 if plus is None else plus))

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(self.dtype)

    def geglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.gelu(gate, approximate="tanh") * up).to(self.dtype)

    def clamped_swiglu(self, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
        gate, up = gate_up.float().clamp(max=limit).view(len(gate_up), -1, 2).unbind(2)
        return (gate * (gate * alpha).sigmoid() * (up.clamp(min=-limit) + 1)).to(self.dtype)

    def limited_swiglu(self, gate_up: Tensor, limit: float) -> Tensor:
        gate, up = gate_up.float().clamp(max=limit).chunk(2, dim=-1)
        return (F.silu(gate) * up.clamp(min=-limit)).to(self.dtype)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = _router_scores(logits, routing)
        ranks = scores if routing.bias is None else scores + routing.bias
        if routing.groups > 1:
            runs = ranks.unflatten(1, (routing.groups, -1))
            kept = _best(runs.topk(routing.judges).values.sum(dim=2), routing.kept_groups)
            is_out = runs.new_ones(runs.shape[:2], dtype=torch.bool).scatter(1, kept, False)
            ranks = runs.masked_fill(is_out[..., None], -torch.inf).flatten(1)
        return _with_weights(_best(ranks, routing.chosen).sort().values, scores, routing)

    def route_by_token(
        self, logits: Tensor, routing: Routing, token_ids: Tensor, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        return _with_weights(table[token_ids].long(), _router_scores(logits, routing), routing)

    def tally(
        self, logits: Tensor, ids: Tensor, routing: Routing, real_tokens: Tensor, totals: Tensor
    ) -> None:
        is_real = (torch.arange(len(ids), device=self.device) < real_tokens)[:, None]
        scores = F.normalize(_router_scores(logits, routing), p=1)
        totals[0].index_add_(0, ids.flatten(), is_real.expand_as(ids).flatten().float())
        totals[1] += scores.where(is_real, 0).sum(dim=0)

    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        return table[ids, torch.arange(len(ids), device=self.device)[:, None] % table.shape[1]]

    def dispatch(self, x: Tensor, ids: Tensor, experts: int) -> Dispatch:
        sorted_ids, order = ids.flatten().sort(stable=True)
        starts = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=self.device))
        return Dispatch(x[order // ids.shape[1]], starts.int(), order.argsort().int().view_as(ids))

    def combine(
        self, rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None = None
    ) -> Tensor:
        total = (rows[places] * weights[..., None]).sum(dim=1)
        return (total if shared is None else total + shared).to(self.dtype)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=-1)

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, ids = logits.topk(count)
        return values, ids.int()

    def penalise(self, logits: Tensor, tallies: Tensor, places: Tensor, penalties: Tensor) -> None:
        rows, tally = places[:, 0], tallies[places[:, 1]]
        repetition, frequency, presence = penalties.split(1, dim=1)
        old = logits[rows]
        new = torch.where(old > 0, old / repetition, old * repetition)
        new -= (tally > 1) * (tally // 2 * frequency + presence)
        logits[rows] = torch.where(tally > 0, new, old)

    def sample(self, logits: Tensor, settings: Sequence[SamplingRow]) -> Tensor:
        # On the host, since some accelerators have no fp64.
        tokens = [_sample_row(*pair) for pair in zip(logits.cpu(), settings, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)


def _multiply(x: Tensor, weight: Weight, matrices: Tensor | slice) -> Tensor:
    """Each tile of `x`, [tiles, rows, inputs], times its own one of the weight's matrices."""
    data, packing = weight.data.unflatten(0, (weight.count, -1))[matrices], weight.packing
    if packing is None or weight.scales is None:
        return torch.bmm(x, data.mT)
    codes, x = packing.unpack(data.flatten(0, 1), weight.inputs), x.float()
    words = weight.scales.T.unflatten(0, (weight.count, -1))[matrices].flatten(0, 1)
    if (supers := weight.super_scales) is not None:
        supers = supers.unflatten(0, (weight.count, -1))[matrices].flatten(0, 1)
    values = Quantised.from_words(packing, codes, words, supers).values().unflatten(0, (len(x), -1))
    if weight.row_scales is not None:
        values *= weight.row_scales.view(weight.count, -1, 1)[matrices]
    if weight.order is not None:
        x = x.gather(2, weight.order[matrices].long()[:, None].expand_as(x))
    if packing.kind == "w8a8":
        step = x.abs().amax(dim=2, keepdim=True).clamp(min=1e-30) / 127
        x = (x / step).round() * step
    if packing.fp8_activations:
        gain = x.new_full((), 448) / x.abs().amax(dim=2, keepdim=True).clamp(min=1e-30)
        x = (x * gain).to(torch.float8_e4m3fn).float() / gain
    if packing.int8_activations:
        x = _in_byte_blocks(x, in_powers_of_two=packing.kind == "int4")
    return torch.bmm(x, values.mT)


def _in_byte_blocks(x: Tensor, in_powers_of_two: bool) -> Tensor:
    """Rounded to int8, where a block's step is a whole multiple of its row's least."""
    blocks = x.unflatten(-1, (-1, BYTE_BLOCK))
    sizes, most = blocks.abs().amax(dim=-1, keepdim=True), 16384 if in_powers_of_two else 32767
    to_multiplier = x.new_tensor(most) / sizes.amax(dim=-2, keepdim=True).clamp(min=1e-30)
    multipliers = (sizes * to_multiplier).ceil().clamp(1, most)
    if in_powers_of_two:
        multipliers = 2.0 ** torch.frexp(multipliers - 1).exponent
    factors = to_multiplier / multipliers * 127
    return torch.round(blocks * factors).div(factors).flatten(-2)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    a, b = heads[..., : angles.shape[1]].chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., angles.shape[1] :]], dim=-1)


def _normed(heads: Tensor, norm: HeadNorm | None, which: int) -> Tensor:
    return F.rms_norm(heads, heads.shape[2:], norm.weights[which], norm.epsilon) if norm else heads


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()


def _attention_weights(products: Tensor, is_visible: Tensor, pattern: AttentionPattern) -> Tensor:
    """From [heads, queries, keys]."""
    scores = products * pattern.scale
    if cap := pattern.soft_cap:
        scores = (scores / cap).tanh() * cap
    scores.masked_fill_(~is_visible, -torch.inf)
    if pattern.sinks is None:
        return scores.softmax(dim=-1)
    sinks = pattern.sinks[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]


def _slots(batch: Batch, sequence: int, positions: Tensor, page_size: int) -> Tensor:
    positions = positions.to(batch.slots.device)
    return batch.page_table[sequence, positions // page_size] * page_size + positions % page_size


def _places(batch: Batch) -> Iterator[tuple[int, int]]:
    """Each token's sequence and position."""
    sequences = torch.repeat_interleave(batch.query_starts.diff())
    return zip(sequences.tolist(), batch.positions.tolist(), strict=True)


def _attended(cache: AttendedRows) -> Iterator[Tensor]:
    """Each token's rows, in fp32."""
    for token, (sequence, position) in enumerate(_places(cache.batch)):
        seen, page_ids = (position + 1) // cache.pages.ratio, cache.batch.page_table[sequence]
        if cache.selected is None:
            first = max(seen - (cache.window or seen), 0)
            yield cache.pages.read(page_ids, torch.arange(first, seen, device=page_ids.device))
        else:
            yield cache.pages.read(page_ids, cache.selected[token, :seen])


def _each_state(state: StatePages, batch: Batch, *shape: int) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's tokens and a copy of its state, which is stored once it has been changed."""
    memory, (parts, _, chunk) = state.memory, state.memory.shape
    index = state.offset + torch.arange(math.prod(shape), device=memory.device).view(shape)
    part, page, place = index // chunk % parts, index // chunk // parts, index % chunk
    for row, (start, end) in zip(
        batch.page_table, pairwise(batch.query_starts.tolist()), strict=True
    ):
        source, target = row[:2].tolist()
        own = memory[part, row[source + page], place].where(batch.positions[start] > 0, 0)
        yield slice(start, end), own
        if target >= 0:
            memory[part, row[target + page], place] = own


def _router_scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.is_root_softplus:
        return F.softplus(logits).sqrt()
    return logits.sigmoid() if routing.is_sigmoid else logits.softmax(dim=1)


def _with_weights(ids: Tensor, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    weights = scores.gather(1, ids)
    if routing.normalises:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return ids.int(), weights * routing.scale * (1 if routing.gains is None else routing.gains[ids])


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:, :count]


def _sample_row(logits: Tensor, row: SamplingRow) -> int:
    peak, likeliest = logits.max(dim=0)
    if not peak.isfinite():
        return -1
    if row.temperature == 0:
        return int(likeliest)

    weights = ((logits - peak) / row.temperature).exp().double()  # the likeliest token weighs 1
    if 0 < row.top_k < len(weights):
        weights[weights < weights.topk(row.top_k, sorted=False).values.min()] = 0
    if row.top_p < 1:
        # Tokens this light can't add up to the mass that is dropped, so only the rest are sorted.
        light = (1 - row.top_p) * weights.sum() / len(weights)
        heavy = weights[weights >= light.clamp(max=1)].sort(descending=True).values
        needed = int((heavy.cumsum(dim=0) < row.top_p * weights.sum()).sum())
        weights[weights < heavy[min(needed, len(heavy) - 1)]] = 0
    weights[weights < row.min_p] = 0

    mass = weights.cumsum(dim=0)
    return int(torch.searchsorted(mass, row.uniform * mass[-1], right=True))
