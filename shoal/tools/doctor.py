"""`shoal doctor`: what this machine offers, and whether the kernels are right on it."""

import importlib.metadata
import platform as host
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from shoal.config import EngineConfig
from shoal.engine import startup_check
from shoal.engine.checks.choosing import choose, has_choices
from shoal.engine.checks.findings import Finding, Verdict
from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import check_kernels
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.kv_cache_size import GIB, MemoryProfiler, size_pool
from shoal.engine.parallel_plan import Footprint, ParallelPlan
from shoal.errors import ShoalError
from shoal.host import usable_cores
from shoal.kernels import KV_DTYPES, Kernels, choose_kernels
from shoal.kernels.platforms import Platform, choose_platform
from shoal.models.hub import find_adapter, has_weights, model_folder
from shoal.models.lora.files import AdapterFiles
from shoal.models.quantization.schemes import GgufScheme
from shoal.tools.ceilings import arithmetic_rate, memory_bandwidth
from shoal.tools.cuda_stack import CudaStack
from shoal.tools.gpu_fit import LayoutSize, describe_fit

MIB = 1 << 20


def run_checks(config: EngineConfig, has_model: bool) -> Iterator[Finding]:
    yield describe_software()
    yield from CudaStack.detect().findings()  # first, since it may be why a device is absent
    try:
        platform = choose_platform(config.device, config.kernels)
        yield describe_platform(platform)
        if has_model:
            spec = _resolve_without_downloading(config)
            kernels, dtype, sizes = spec.kernels, spec.source.dtype, Sizes.of(spec.model)
            yield from _describe_needs(spec)
            for name, path in config.lora_modules.items():
                yield Finding.of(f"Adapter {name}", partial(_describe_adapter, spec, path))
            yield Finding.of("Model", partial(_describe_model, spec))
        else:
            dtype = torch.bfloat16 if config.dtype == "auto" else getattr(torch, config.dtype)
            kernels, sizes = choose_kernels(config, platform, dtype), Sizes()
    except ShoalError as error:
        yield Finding("Set-up", "FAILED", str(error))
        return
    if has_model and has_choices(spec):
        yield Finding.of("Start-up check", partial(_check_as_at_start, spec))
    kernels.kv_dtype = KV_DTYPES["float16"]  # the checks try each type in turn
    threads = config.threads or usable_cores()
    torch.set_num_threads(threads)
    yield Finding("Kernels", "", kernels.name)
    yield Finding("Threads", "", str(threads))
    yield from describe_ceilings(kernels)
    yield from check_kernels(kernels, dtype, sizes)


def describe_workers(config: EngineConfig) -> Iterator[Finding]:
    """What each actor would hold, from `config.json` alone. No device is opened."""
    plan = ParallelPlan.from_config(config)
    layout, longest = LayoutSize.of(plan), plan.architecture.config.max_positions
    parts, tokens = layout.parts, config.kv_cache_tokens or config.max_model_len or longest
    room = config.kv_cache_tokens or layout.pool_tokens(tokens)
    state_tokens = layout.state_pages * config.page_size / max(len(layout.groups), 1)

    def describe(name: str, held: list[Footprint]) -> Finding:
        detail = f"{sum(part.weight_bytes for part in held) / GIB:.2f} GiB of weights"
        if size := room * sum(part.token_bytes for part in held):
            detail += f", {size / GIB:.2f} GiB of KV for {tokens:,} tokens"
            detail += f" ({size / tokens / 1024:,.1f} KiB each)"
        if state := sum(part.token_bytes for part in held) * state_tokens:
            detail += f", {2 * state / MIB:,.0f} MiB of state for each sequence"
        return Finding(name, "", detail)

    yield from (describe(part.parallel.name.capitalize(), [part]) for part in parts)
    yield describe(f"All {len(parts)} actors", parts)
    yield from describe_fit(layout)


def describe_software() -> Finding:
    installed = (
        f"{name} {package.version}"
        for name in ("shoal", "torch", "triton", "transformers", "ray")
        for package in list(importlib.metadata.distributions(name=name))[:1]
    )
    return Finding("Software", "", ", ".join([f"Python {host.python_version()}", *installed]))


def describe_platform(platform: Platform) -> Finding:
    def describe() -> tuple[Verdict, str]:
        if platform.is_accelerator:
            module = platform.module
            free, total = module.mem_get_info()
            card = f"{module.device_count()} x {module.get_device_properties(0).name}"
            return "", f"{platform.name}: {card}, {free / GIB:.1f} of {total / GIB:.1f} GiB free"
        other = torch.accelerator.current_accelerator(check_available=True)
        unused = f"; torch also sees a device of type {other}" if other else ""
        return "", f"{platform.name}: {host.system()} on {host.machine()}{unused}"

    return Finding.of("Platform", describe)


def describe_ceilings(kernels: Kernels) -> Iterator[Finding]:
    def speed(name: str, measure: Callable[[Platform], float], unit: str) -> Finding:
        return Finding.of(name, lambda: ("", f"{measure(kernels.platform) / 1e9:,.0f} {unit}"))

    yield speed("Memory bandwidth", memory_bandwidth, "GB/s, by PyTorch")
    unit = f"GFLOP/s in {str(kernels.dtype).removeprefix('torch.')}, by PyTorch"
    yield speed("Arithmetic", partial(arithmetic_rate, dtype=kernels.dtype), unit)


def _resolve_without_downloading(config: EngineConfig) -> EngineSpec:
    """Weights that are here already are checked too. Otherwise the config must do."""
    if has_weights(model_folder(config, weights=False)):
        return EngineSpec.resolve(config)
    spec = EngineSpec.resolve(config.model_copy(update={"load_format": "dummy"}))
    return replace(spec, layout=ParallelPlan.from_config(spec.config))


def _describe_needs(spec: EngineSpec) -> Iterator[Finding]:
    architecture, size = spec.architecture, spec.config.page_size * spec.token_bytes
    scheme, layers = architecture.scheme, len(architecture.layers)
    kind = scheme and (scheme.general.packing.kind if scheme.general else scheme.is_fp4 and "mxfp4")
    detail = f"{architecture.model_type}, {layers} layers" + (f", in {kind}" if kind else "")
    if isinstance(scheme, GgufScheme):
        detail += f", in {', '.join(sorted(set(scheme.types.values())))}"
    if architecture.vision:
        detail += f", with a vision encoder of {architecture.vision.layers} layers"
    elif architecture.wrapper:
        detail += f", wrapped: only its text model runs ({architecture.no_vision_reason})"
    yield Finding("Family", "ok", detail)
    if pooling := architecture.pooling:
        result = f"vectors of {pooling.width}" if pooling.task == "embed" else "a score"
        yield Finding("Tasks", "", f"{', '.join(spec.tasks)}: {pooling.mode} pooling, for {result}")
    length = spec.config.max_model_len or spec.usual_length
    cache = spec.pages_to_run(length) * size
    detail = (
        f"{spec.weight_bytes / GIB:.2f} GiB of weights, and {cache / GIB:.2f} GiB of cache for a "
        f"sequence of {length:,} tokens ({cache / length / 1024:,.1f} KiB each)"
    )
    if spec.state_pages:
        state = 2 * spec.state_pages * size / len(spec.cache_groups)  # a page is in one group
        detail += f", of which {state / MIB:,.0f} MiB is state"
    yield Finding("Needs", "", detail)
    if (layout := LayoutSize.of(spec.layout)).lacking_bytes("H100") > 0:
        yield from describe_fit(layout)


def _describe_adapter(spec: EngineSpec, path: str) -> tuple[Verdict, str]:
    files = AdapterFiles.read(find_adapter(path, spec.config.download_dir))
    bank = spec.layout.meta_model(spec.parallel).model.adapters
    assert bank
    bank.read(files)
    return "ok", f"{len(files.modules)} modules, of rank {files.rank} at most"


def _check_as_at_start(spec: EngineSpec) -> tuple[Verdict, str]:
    """Its verdict replaces any that is cached."""
    found = choose(spec, {}, afresh=True)
    if found.fallbacks:
        return "FAILED", startup_check.describe(found.fallbacks, found.failures)
    if found.verdict == "skipped":
        return "skipped", "it couldn't finish"
    return "ok", f"{found.checks} checks at the model's sizes"


def _describe_model(spec: EngineSpec) -> tuple[Verdict, str]:
    pool = size_pool(spec, [MemoryProfiler(spec).budget])
    tokens = pool.pages * spec.config.page_size
    return "ok", (
        f"{spec.weight_bytes / GIB:.2f} GiB of weights, and a KV pool of up to "
        f"{pool.bytes / GIB:.2f} GiB for {tokens:,} tokens"
    )
