"""Checks each kernel, on its own device, against the fp32 reference on the CPU."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from shoal.engine.checks.findings import Finding, Verdict, verdict
from shoal.engine.checks.hybrid_cases import LONG_STEPS, HybridCases
from shoal.engine.checks.kernel_cases import KernelCases, Sizes
from shoal.engine.checks.sparse_cases import SparseCases
from shoal.kernels import KV_DTYPES, Kernels
from shoal.kernels.pages import INTEGER_KV_DTYPE
from shoal.kernels.reference import ReferenceKernels
from shoal.kernels.weights import GROUP_MULTIPLE, MXFP4, NVFP4
from shoal.models.quantization.gguf_blocks import GGUF_PACKINGS
from shoal.models.quantization.quantise import PACKINGS

# A case, and its tolerance. With None, the case gives several results that must have the same bits.
Entry = tuple[Callable[..., Any], float | None]

# Of a row's relative L2 error: a few roundings in the narrowest type that the kernel uses.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@dataclass(frozen=True)
class Check:
    """An entry of the tables below, at certain sizes, and with options for its case."""

    name: str
    sizes: Sizes
    options: Mapping[str, Any] = field(default_factory=dict)
    kv_dtype: torch.dtype | None = None

    @property
    def label(self) -> str:
        """Its name, and a matmul's shape."""
        if not self.sizes.batches:
            return self.name
        kind = f" in {packing.kind}" if (packing := self.options.get("packing")) else ""
        return f"{self.name}, {self.sizes.intermediate} x {self.sizes.hidden}{kind}"

    def run(self, kernels: Kernels, dtype: torch.dtype) -> Finding:
        """`dtype` is the weights' type."""
        return Finding.of(self.name, partial(self._judge, kernels, dtype))

    def _judge(self, kernels: Kernels, dtype: torch.dtype) -> tuple[Verdict, str]:
        entry, tolerance = (_general(kernels, self.sizes) | _for_a_model(kernels))[self.name]
        case = partial(entry, **self.options)
        if packing := case.keywords.get("packing"):  # the reference must round activations alike
            case = partial(case, packing=kernels.held_as(packing, self.sizes.hidden))
        if self.kv_dtype:
            case = partial(HybridCases.in_cache_of, dtype=self.kv_dtype, case=entry, **self.options)
        inputs = (kernels.resident_dtype(dtype), self.sizes, kernels.dtype)
        ours = case(SparseCases(kernels, *inputs))
        if tolerance is None:
            first, *others = ours
            same, count = sum(torch.equal(first, other) for other in others), len(others)
            return verdict(same == count), f"the same bits in {same} of {count} other runs"
        theirs = case(SparseCases(ReferenceKernels(), *inputs, is_reference=True)).double()
        errors = (ours.cpu().double() - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-9)
        error, tolerance = float(errors.max()), max(tolerance, _rounding_of(case.keywords, kernels))
        return verdict(error <= tolerance), f"error {error:.1e}, allowed {tolerance:g}"


def check_kernels(
    kernels: Kernels, dtype: torch.dtype, sizes: Sizes, only: Container[str] | None = None
) -> Iterator[Finding]:
    """`dtype` is the weights' type. `only` names the checks to run, if not all."""
    for name in _general(kernels, sizes):
        if only is None or name in only:
            yield Check(name, sizes).run(kernels, dtype)


def _rounding_of(options: Mapping[str, Any], kernels: Kernels) -> float:
    """The least tolerance for a case, from the narrow formats that it uses."""
    if options.get("dtype") in (KV_DTYPES["fp8"], KV_DTYPES["int8"]):
        return 0.03  # a value on the edge of two codes may round to either
    if not (packing := options.get("packing")):
        return 0
    if packing.fp8_activations:
        return 0.01  # Hopper's FP8 tensor cores keep about 14 bits of a sum
    if packing.kind == "w8a8" or packing.int8_activations:
        return 2e-3  # on the edge of two codes, again
    return _TOLERANCES[kernels.dtype]  # a code times its scale is rounded to that type


def _general(kernels: Kernels, sizes: Sizes) -> dict[str, Entry]:
    """The checks that need no model."""
    through_cache = max(_TOLERANCES[kernels.dtype], _TOLERANCES[torch.float16])
    narrow, wide = _TOLERANCES[kernels.dtype], _TOLERANCES[torch.float32]
    rounds_logits = "reference" in (kernels.name, kernels.fallbacks.get("logits"))
    reordered, window = replace(PACKINGS["int4"], is_reordered=True), sizes.context // 3

    def linear_in(kind: str) -> Entry:
        return partial(KernelCases.linear, packing=PACKINGS[kind]), narrow

    def in_cache_of(kind: str, case: Callable[..., Any]) -> Entry:
        return partial(HybridCases.in_cache_of, dtype=KV_DTYPES[kind], case=case), through_cache

    attentions: dict[str, Callable[..., Any]] = {
        "attention": KernelCases.attention,
        "latent": KernelCases.latent_attention,
    }
    checks: dict[str, Entry] = {
        "embed": (KernelCases.embed, 0),
        "linear": (KernelCases.linear, narrow),
        **{f"linear, {kind}": linear_in(kind) for kind in PACKINGS},
        "linear, mxfp4": (partial(KernelCases.linear, packing=MXFP4), narrow),
        "linear, nvfp4": (partial(KernelCases.linear, packing=NVFP4), narrow),
        "logits": (KernelCases.logits, narrow if rounds_logits else 1e-4),
        "lora": (KernelCases.lora, narrow),
        "add_rms_norm": (KernelCases.add_rms_norm, narrow),
        "add_layer_norm": (KernelCases.add_layer_norm, narrow),
        "encoder_attention": (KernelCases.encoder_attention, narrow),
        "swiglu": (KernelCases.swiglu, narrow),
        "geglu": (KernelCases.geglu, narrow),
        "clamped_swiglu": (HybridCases.clamped_swiglu, narrow),
        "limited_swiglu": (SparseCases.limited_swiglu, narrow),
        "activate": (HybridCases.activate, narrow),
        "rms_norm, in groups": (HybridCases.grouped_norm, narrow),
        "rope_and_store": (KernelCases.rope_and_store, through_cache),
        "attention": (KernelCases.attention, through_cache),
        "attention, window": (partial(KernelCases.attention, window=window), through_cache),
        "attention, crowd": (KernelCases.attention_ragged, through_cache),
        "latent attention": (KernelCases.latent_attention, 2 * through_cache),
        "attention, sinks": (HybridCases.attention_with_sinks, through_cache),
        "attention, sparse": (HybridCases.sparse_attention, through_cache),
        **{
            f"{name}, {kind} KV": in_cache_of(kind, case)
            for name, case in attentions.items()
            for kind in ("fp8", "int8")
        },
        "rotate": (SparseCases.rotate, narrow),
        "store_rows": (SparseCases.store_rows, 0),
        "select_rows": (SparseCases.select_rows, 0),
        "attention to rows": (SparseCases.attention_to_rows, through_cache),
        "compress": (SparseCases.compress, wide),
        "streams": (SparseCases.streams, 1e-4),
        "short_conv": (HybridCases.short_conv, narrow),
        "delta rule": (partial(HybridCases.scan, form="delta"), narrow),
        "delta rule, by dim": (partial(HybridCases.scan, form="kimi"), narrow),
        "selective scan": (partial(HybridCases.scan, form="mamba"), narrow),
        "hash_ngrams": (HybridCases.hash_ngrams, 0),
        "route": (KernelCases.route, wide),
        "route_by_token": (SparseCases.route_by_token, wide),
        "tally and look_up": (KernelCases.tally, wide),
        "experts": (KernelCases.experts, narrow),
        "experts, int4": (partial(KernelCases.experts, packing=reordered), narrow),
        "log_softmax": (KernelCases.log_softmax, wide),
        "top_k": (KernelCases.top_k, 0),
        "penalise": (KernelCases.penalise, wide),
        "sample": (KernelCases.sample, 0),
    }

    if kernels.has_integer_attention:
        case = partial(HybridCases.in_cache_of, dtype=INTEGER_KV_DTYPE, case=KernelCases.attention)
        checks["attention, int16 KV"] = case, through_cache
    for kind in kernels.int8_activation_kinds:
        in_bytes = PACKINGS[kind].with_int8_activations(sizes.hidden)
        checks[f"{kind}, int8_compute"] = partial(KernelCases.linear, packing=in_bytes), 2e-3
    if not sizes.hidden % GROUP_MULTIPLE:
        for name, packing in GGUF_PACKINGS.items():
            if packing.gguf:
                checks[f"linear, {name}"] = partial(KernelCases.linear, packing=packing), narrow
    if not kernels.is_exact:
        checks["latent prefill"] = KernelCases.latent_prefill, 2 * through_cache
    if sizes.has_far_pages:
        checks["attention, far pages"] = KernelCases.attention_far_pages, None
    if kernels.is_exact:
        in_int4 = partial(KernelCases.linear_batchings, packing=PACKINGS["int4"])
        checks |= {
            "linear, exactness": (KernelCases.linear_batchings, None),
            "int4, exactness": (in_int4, None),
            "attention, exactness": (KernelCases.attention_batchings, None),
            "recurrent, exactness": (HybridCases.recurrent_batchings, None),
        }
    return checks


def _for_a_model(kernels: Kernels) -> dict[str, Entry]:
    """The further checks that a start makes. Most take a model's own options."""
    narrow = _TOLERANCES[kernels.dtype]
    through_cache = max(narrow, _TOLERANCES[torch.float16])
    return {
        "indexed attention": (SparseCases.indexed_attention, 2 * through_cache),
        "linear_by_head": (SparseCases.linear_by_head, narrow),
        "router": (KernelCases.route_by, _TOLERANCES[torch.float32]),
        "scan": (partial(HybridCases.scan, steps=LONG_STEPS), narrow),
        "graph": (KernelCases.replay, narrow),
        "logits, exactness": (KernelCases.logits_batchings, None),
        "lora, exactness": (KernelCases.lora_batchings, None),
        "experts, exactness": (KernelCases.experts_batchings, None),
        "latent attention, exactness": (KernelCases.latent_batchings, None),
        "attention to rows, exactness": (SparseCases.attention_to_rows_batchings, None),
        "compress, exactness": (SparseCases.compress_batchings, None),
        "streams, exactness": (SparseCases.streams_batchings, None),
        "short_conv, exactness": (partial(HybridCases.chunkings, of=HybridCases.short_conv), None),
        "scan, exactness": (partial(HybridCases.chunkings, of=HybridCases.scan), None),
    }
