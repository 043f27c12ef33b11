"""Checks each kernel, on its own device, against the fp32 reference on the CPU."""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shoal.engine.checks.findings import Finding, Verdict, verdict
from shoal.engine.checks.hybrid_cases import HybridCases
from shoal.engine.checks.kernel_cases import KernelCases, Sizes
from shoal.kernels import KV_DTYPES, Kernels
from shoal.kernels.pages import INTEGER_KV_DTYPE
from shoal.kernels.reference import ReferenceKernels
from shoal.kernels.weights import MXFP4, NVFP4
from shoal.models.quantization.quantise import PACKINGS

Check = tuple[Callable[[HybridCases], Tensor], float]  # a case, and its tolerance

# Of a row's relative L2 error: a few roundings in the narrowest type that the kernel uses.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def check_kernels(
    kernels: Kernels, dtype: torch.dtype, sizes: Sizes, only: Container[str] | None = None
) -> Iterator[Finding]:
    """`dtype` is the weights' type. `only` names the checks to run, if not all."""
    weight_dtype = kernels.resident_dtype(dtype)
    cases = partial(HybridCases, dtype=weight_dtype, sizes=sizes, x_dtype=kernels.dtype)
    through_cache = max(_TOLERANCES[kernels.dtype], _TOLERANCES[torch.float16])
    narrow, wide = _TOLERANCES[kernels.dtype], _TOLERANCES[torch.float32]
    reordered, window = replace(PACKINGS["int4"], is_reordered=True), sizes.context // 3

    def linear_in(kind: str) -> Check:
        # An activation on the edge of two integers may round to either.
        tolerance = max(narrow, 2e-3) if kind == "w8a8" else narrow
        return partial(KernelCases.linear, packing=PACKINGS[kind]), tolerance

    def in_cache_of(kind: str, case: Callable[[KernelCases], Tensor]) -> Check:
        # A value on the edge of two codes may round to either.
        return partial(HybridCases.in_cache_of, dtype=KV_DTYPES[kind], case=case), 0.03

    attentions = {"attention": KernelCases.attention, "latent": KernelCases.latent_attention}
    checks: dict[str, Check] = {
        "embed": (KernelCases.embed, 0),
        "linear": (KernelCases.linear, narrow),
        **{f"linear, {kind}": linear_in(kind) for kind in PACKINGS},
        "linear, mxfp4": (partial(KernelCases.linear, packing=MXFP4), narrow),
        "linear, nvfp4": (partial(KernelCases.linear, packing=NVFP4), narrow),
        "logits": (KernelCases.logits, narrow if kernels.name == "reference" else 1e-4),
        "add_rms_norm": (KernelCases.add_rms_norm, narrow),
        "add_layer_norm": (KernelCases.add_layer_norm, narrow),
        "encoder_attention": (KernelCases.encoder_attention, narrow),
        "swiglu": (KernelCases.swiglu, narrow),
        "geglu": (KernelCases.geglu, narrow),
        "clamped_swiglu": (HybridCases.clamped_swiglu, narrow),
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
        "short_conv": (HybridCases.short_conv, narrow),
        "delta rule": (partial(HybridCases.scan, form="delta"), narrow),
        "delta rule, by dim": (partial(HybridCases.scan, form="kimi"), narrow),
        "selective scan": (partial(HybridCases.scan, form="mamba"), narrow),
        "hash_ngrams": (HybridCases.hash_ngrams, 0),
        "route": (KernelCases.route, wide),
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
    for kind in kernels.int8_activation_kinds:  # with W8A8's tolerance, and for its reason
        in_bytes = PACKINGS[kind].with_int8_activations(sizes.hidden)
        checks[f"{kind}, int8_compute"] = partial(KernelCases.linear, packing=in_bytes), 2e-3

    def compare(run: Callable[[HybridCases], Tensor], tolerance: float) -> tuple[Verdict, str]:
        ours, theirs = (run(cases(each)).cpu().double() for each in (kernels, ReferenceKernels()))
        error = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-9)).max())
        return verdict(error <= tolerance), f"error {error:.1e}, allowed {tolerance:g}"

    def repeat(run: Callable[[HybridCases], list[Tensor]]) -> tuple[Verdict, str]:
        first, *others = run(cases(kernels))
        same = sum(torch.equal(first, other) for other in others)
        return verdict(same == len(others)), f"the same bits in {same} of {len(others)} other runs"

    repeats: dict[str, Callable[[HybridCases], list[Tensor]]] = {}
    if sizes.has_far_pages:
        repeats["attention, far pages"] = KernelCases.attention_far_pages
    if kernels.is_exact:
        repeats |= {
            "linear, exactness": KernelCases.linear_batchings,
            "int4, exactness": partial(KernelCases.linear_batchings, packing=PACKINGS["int4"]),
            "attention, exactness": KernelCases.attention_batchings,
            "recurrent, exactness": HybridCases.recurrent_batchings,
        }
    runs = {name: partial(compare, *check) for name, check in checks.items()}
    runs |= {name: partial(repeat, run) for name, run in repeats.items()}
    yield from (Finding.of(name, run) for name, run in runs.items() if only is None or name in only)
