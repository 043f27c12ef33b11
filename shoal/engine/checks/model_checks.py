"""Which checks a worker's part of a model needs, and at what sizes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from inspect import getclosurevars
from types import FunctionType
from typing import Any

from torch import Tensor

from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import Check
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.step_plan import SCORED_ROWS
from shoal.kernels import Kernels, LoraStack, Rotation, StreamRule, Weight
from shoal.kernels.fallbacks import GRAPHS, OPERATIONS
from shoal.models.decoder import Decoder
from shoal.models.layers.attention import Attention
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.compressed_attention import CompressedAttention, Compressor
from shoal.models.layers.decoder_layer import DecoderLayer
from shoal.models.layers.encoder import EncoderAttention
from shoal.models.layers.experts import ExpertBank, ParallelExperts
from shoal.models.layers.feed_forward import MLP, MixtureOfExperts, Router
from shoal.models.layers.indexed_attention import IndexedLatentAttention, RowSelector
from shoal.models.layers.latent_attention import LatentAttention
from shoal.models.layers.linear import AddNorm, Linear
from shoal.models.layers.ngram_embedding import NgramEmbedding
from shoal.models.layers.recurrent import RecurrentMixer
from shoal.models.layers.sparse_attention import SparseAttention

Found = Iterator[tuple[str, Check]]  # each with its operation

# Inputs repeat after these many rows, and weights after these many outputs. No tile divides either.
_MOST_ROWS, _PERIOD = 37, 61
_BATCHES = (1, 2, *(2**power - 1 for power in range(2, 21)))  # each may have its own tile
_LEAST_CONTEXT, _MOST_CONTEXT, _MOST_LATENT_CONTEXT = 24, 700, 300
# Of a cache of rows: enough that a GPU selects in two rounds, and splits what it attends to.
_SCORED_CACHE_ROWS, _ATTENDED_CACHE_ROWS = 9000, 2500
_MOST_CACHE_POSITIONS = 36_000
_MOST_LORA_SLOTS = 32  # with more, the kernels are the same
_CROWD_TOKENS = 12_000  # its longest context times its sequences, which bounds the reference's work


def checks_for(spec: EngineSpec) -> dict[str, list[Check]]:
    """By operation, with graphs last."""
    meta_model = spec.meta_model
    if spec.parallel.members > 1 or spec.config.lora_slot_count:
        meta_model = spec.layout.meta_model(spec.parallel)
    planner, distinct = _Planner(spec), dict[str, dict[str, Check]]()
    for part in _parts(meta_model.model):
        for operation, check in planner.checks_of(part):
            distinct.setdefault(operation, {})[repr(check)] = check
    plan = {name: [c for _, c in sorted(distinct.get(name, {}).items())] for name in OPERATIONS}
    plan[GRAPHS] = [Check("graph", Sizes())] * spec.kernels.captures_graphs
    return {name: checks for name, checks in plan.items() if checks}


def _parts(model: object) -> Iterator[object]:
    """The model, and all that it holds."""
    seen, waiting = {}, [model]
    while waiting:
        part = waiting.pop()
        if id(part) in seen or isinstance(part, Tensor | Kernels | LayerBuilder | type):
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, FunctionType):
            waiting += getclosurevars(part).nonlocals.values()
        elif isinstance(part, list | tuple):
            waiting += part
        else:
            waiting += getattr(part, "__dict__", {}).values()


class _Planner:
    """Knows which kernels each kind of layer calls."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec, self._model = spec, spec.model
        context = self._length = spec.config.max_model_len or spec.usual_length
        self._sizes = Sizes(
            rows=min(max(spec.max_sequences, 4), _MOST_ROWS),
            context=min(max(context, _LEAST_CONTEXT), _MOST_CONTEXT),
            page_size=spec.config.page_size,
            period=_PERIOD,
        )

    def checks_of(self, part: object) -> Found:
        if self._calls_activate(part):
            yield "activation", self._check("activate")
        match part:
            case Decoder():
                yield from self._ends(part)
            case Linear():
                yield from self._matmul("linear", part.weight, has_bias=part.bias is not None)
            case LoraStack():
                yield from self._lora(part)
            case AddNorm():
                yield "norm", self._check("add_rms_norm", hidden=len(part.weight))
            case MLP():
                yield from self._gate(part.gate, part.gate_up.weight)
            case Attention():
                yield from self._attention(part)
            case LatentAttention():
                yield from self._latent_attention(part)
            case CompressedAttention():
                yield from self._compressed_attention(part)
            case Compressor():
                yield from self._compressor(part)
            case RowSelector():
                yield from self._selector(part)
            case StreamRule():
                yield from self._streams(part)
            case EncoderAttention():
                heads = {"heads": part.qkv.weight.outputs // (3 * part.head_dim)}
                name = "encoder_attention"
                yield name, self._check(name, head_dim=part.head_dim, **heads)
                yield "norm", self._check("add_layer_norm", hidden=self._model.hidden_size)
            case RecurrentMixer():
                yield from self._recurrent(part)
            case NgramEmbedding():
                yield from ((name, self._check(name)) for name in ("hash_ngrams", "short_conv"))
                yield "logits", self._check("logits")
            case Router():
                yield from self._router(part)
            case ExpertBank():
                yield from self._experts(part)
            case ParallelExperts():
                yield "route", self._check("tally and look_up")
                yield "experts", self._check("experts")  # to combine other workers' results

    def _calls_activate(self, part: object) -> bool:
        match part:
            case Linear():
                return part.input_scales is not None
            case Decoder():
                return bool(self._model.logit_soft_cap or part.mtp or part.pooler)
            case DecoderLayer():
                return type(part) is not DecoderLayer or self._spec.config.pp > 1
            case Attention():
                return part.has_gate
            case MixtureOfExperts():
                return bool(part.shared_gate or part.widen) or part.router.bias is not None
        return isinstance(part, RecurrentMixer)

    def _check(self, name: str, options: dict[str, Any] | None = None, /, **sizes: Any) -> Check:
        return Check(name, replace(self._sizes, **sizes), options or {})

    def _with_exactness(self, operation: str, check: Check) -> Found:
        yield operation, check
        if self._spec.kernels.is_exact:
            yield operation, replace(check, name=f"{check.name}, exactness")

    def _ends(self, decoder: Decoder) -> Found:
        table = decoder.embedding
        options = {"rows": table.outputs, "packing": table.packing}
        yield "embed", self._check("embed", options, hidden=table.inputs)
        if "generate" not in self._spec.tasks:
            return
        rows = min(max(self._spec.max_sequences, SCORED_ROWS), self._spec.step_tokens)
        yield from self._matmul("logits", decoder.head, rows)
        if self._spec.parallel.index == 0:  # the sampler's rank
            check = partial(self._check, vocabulary=self._model.vocab_size)
            yield from (("logprobs", check(name)) for name in ("log_softmax", "top_k"))
            yield from ((name, check(name)) for name in ("penalise", "sample"))

    def _matmul(self, name: str, weight: Weight, rows: int | None = None, **options: Any) -> Found:
        most = rows or self._spec.step_tokens
        batches = (*(count for count in _BATCHES if count < most), most)
        shape = {"hidden": weight.inputs, "intermediate": weight.outputs, "batches": batches}
        check = self._check(name, {"packing": weight.packing} | options, **shape)
        return self._with_exactness(name, check)

    def _lora(self, stack: LoraStack, *, is_by_head: bool = False) -> Found:
        slots, _, rank, inputs = stack.a.shape
        options = {"widths": stack.widths, "slots": min(slots, _MOST_LORA_SLOTS), "rank": rank}
        check = self._check("lora", options | {"is_by_head": is_by_head}, hidden=inputs)
        return self._with_exactness("lora", check)

    def _gate(self, function: Callable[..., Tensor], weight: Weight) -> Found:
        name = getattr(function, "func", function).__name__
        sizes = {} if name == "activate" else {"intermediate": weight.outputs // 2}
        yield "activation", self._check(name, **sizes)

    def _attention(self, layer: Attention) -> Found:
        pattern = layer.pattern
        sizes = replace(
            self._sizes,
            rows=max(self._spec.max_sequences, 2),
            heads=len(pattern.kv_head_of),
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
            rotary=layer.rope.shape[1],
            window=pattern.window,
            soft_cap=pattern.soft_cap,
            has_sinks=pattern.sinks is not None,
            has_head_norm=layer.norm is not None,
        )
        check = Check("attention", sizes, kv_dtype=self._spec.kernels.kv_dtype)
        if isinstance(layer, SparseAttention):
            yield "attention", replace(check, name="attention, sparse")
        else:
            yield from self._with_exactness("attention", check)
            context = max(min(sizes.context, _CROWD_TOKENS // sizes.crowd), _LEAST_CONTEXT)
            crowded = replace(sizes, context=context)
            yield "attention", replace(check, name="attention, crowd", sizes=crowded)

    def _latent_attention(self, layer: LatentAttention) -> Found:
        own, rows = layer.sizes, min(self._sizes.context, _MOST_LATENT_CONTEXT)
        shape = {"head_dim": own.plain_dim, "latent": own.rank, "rotary": own.rotary_dim}
        options = {"value_dim": own.value_dim}
        check = self._check("latent attention", options, heads=layer.heads, rows=rows, **shape)
        check = replace(check, kv_dtype=self._spec.kernels.kv_dtype)
        if isinstance(layer, IndexedLatentAttention):
            yield from self._indexed_attention(layer, check)
        else:
            yield from self._with_exactness("attention", check)
            if not self._spec.kernels.is_exact:
                yield "latent_prefill", replace(check, name="latent prefill")
        for lora in layer.loras or ():
            yield from self._lora(lora.stack, is_by_head=True)

    def _indexed_attention(self, layer: IndexedLatentAttention, dense: Check) -> Found:
        assert self._model.indexer
        count, width = self._model.indexer.count, self._model.indexer.width
        options = {**dense.options, "count": count}
        yield "attention", replace(dense, name="indexed attention", options=options)
        sizes = replace(dense.sizes, context=self._positions_for(_ATTENDED_CACHE_ROWS, 1))
        rows = {"window": None, "ratio": 1, "count": count}
        check = replace(dense, name="attention to rows", sizes=sizes, options=rows)
        yield from self._with_exactness("attention", check)
        if layer.selector:
            yield from self._stored_rows(layer.selector.rotation, width, 1, norm="layer")

    def _compressed_attention(self, layer: CompressedAttention) -> Found:
        heads, width, down = layer.heads.size, layer.width, layer.output_down
        ratio = len(layer.compressors[0].bias) if layer.compressors else None
        count = layer.selector.sizes.count if layer.selector else None
        context = self._positions_for(_ATTENDED_CACHE_ROWS, ratio or 1)
        sizes = {"heads": heads, "head_dim": width, "context": context}
        options = {"window": layer.window, "ratio": ratio, "count": count}
        rows = min(self._sizes.context, _MOST_LATENT_CONTEXT)
        check = self._check("attention to rows", options, rows=rows, **sizes)
        yield from self._with_exactness("attention", check)
        shape = {"heads": down.count, "hidden": down.inputs, "intermediate": down.outputs}
        yield "attention", self._check("linear_by_head", **shape)
        yield from self._stored_rows(layer.query_rotation, width, 1)  # a key turns as a query does
        yield "rows", self._rotation(layer.query_rotation, heads, width)
        yield "rows", self._rotation(layer.query_rotation, heads, width, norm=None, is_inverse=True)

    def _compressor(self, compressor: Compressor) -> Found:
        ratio, series, width = compressor.bias.shape
        check = self._check("compress", {"ratio": ratio, "series": series}, head_dim=width)
        yield from self._with_exactness("compress", check)
        yield from self._stored_rows(compressor.rotation, width, ratio, is_wide=True)

    def _selector(self, selector: RowSelector) -> Found:
        own, compressed = selector.sizes, self._model.compressed
        layers = compressed.layers.values() if compressed else ()
        yield from self._matmul("logits", selector.weights)
        yield "rows", self._rotation(selector.rotation, own.heads, own.width)
        for ratio in {each.ratio for each in layers if each.is_sparse} or {1}:
            context = self._positions_for(_SCORED_CACHE_ROWS, ratio)
            sizes = {"heads": own.heads, "head_dim": own.width, "context": context}
            check = self._check("select_rows", {"count": own.count, "ratio": ratio}, **sizes)
            yield "select_rows", check

    def _positions_for(self, rows: int, ratio: int) -> int:
        return max(min(rows * ratio, self._length, _MOST_CACHE_POSITIONS), self._sizes.context)

    def _stored_rows(self, rotation: Rotation, width: int, ratio: int, **options: Any) -> Found:
        yield "rows", self._rotation(rotation, 1, width, **options)
        yield "rows", self._check("store_rows", {"ratio": ratio}, head_dim=width)

    def _rotation(self, rotation: Rotation, heads: int, width: int, **changes: Any) -> Check:
        options = {name: getattr(rotation, name) for name in ("first", "is_interleaved", "lag")}
        options |= {"norm": None if rotation.gains is None else "rms"} | changes
        sizes = {"heads": heads, "head_dim": width, "rotary": rotation.rope.shape[1]}
        return self._check("rotate", options, **sizes)

    def _streams(self, rule: StreamRule) -> Found:
        (mixes, inputs), hidden = rule.weight.shape, self._model.hidden_size
        count = inputs // hidden
        options = {"count": count, "has_branch": mixes > count, "iterations": rule.iterations}
        return self._with_exactness("streams", self._check("streams", options, hidden=hidden))

    def _recurrent(self, layer: RecurrentMixer) -> Found:
        own, rule = layer.sizes, layer.rule
        conv = {"channels": 2 * layer.keys.size + layer.values.size, "taps": own.taps}
        yield from self._with_exactness("short_conv", self._check("short_conv", conv))
        form = "kimi" if len(rule.step_bias) > layer.heads.size else "delta"
        options = {
            "form": form if rule.skips is None else "mamba",
            "counts": (layer.heads.size, layer.key_heads.size),
            "value_dim": own.value_dim,
        }
        check = self._check("scan", options, head_dim=own.key_dim)
        yield from self._with_exactness("scan", check)
        # A state whose rows lie whole within pages, as most do, has kernels of its own.
        aligned = options | {"place": (0, 4096)}
        yield from self._with_exactness("scan", replace(check, options=aligned))

    def _router(self, router: Router) -> Found:
        yield from self._matmul("logits", router.weight)
        routing = router.routing
        rule = {"rule": replace(routing, bias=None, gains=None), "experts": router.weight.outputs}
        vectors = {"has_bias": routing.bias is not None, "has_gains": routing.gains is not None}
        if router.table is None:
            yield "route", self._check("router", rule | vectors)
        else:
            yield "route", self._check("route_by_token", rule)
        yield "route", self._check("tally and look_up", rule)

    def _experts(self, bank: ExpertBank) -> Found:
        assert self._model.experts
        counts = {"count": bank.capacity, "is_shard": self._spec.parallel.world_size > 1}
        counts["chosen"] = min(self._model.experts.routing.chosen, bank.capacity)
        for weight, bias in zip(bank.weights, bank.biases, strict=True):
            yield from self._matmul("experts", weight, None, has_bias=bias is not None, **counts)
        yield from self._gate(bank.activation, bank.weights[0])
