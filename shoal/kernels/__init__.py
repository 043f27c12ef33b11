"""Kernel sets. One is chosen at start-up, and model code never asks which."""

import logging

import torch

from shoal.config import EngineConfig
from shoal.errors import ShoalError, first_line
from shoal.host import usable_cores
from shoal.kernels.arguments import (
    Activation,
    AttendedRows,
    AttentionPattern,
    Batch,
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
from shoal.kernels.base import Kernels
from shoal.kernels.pages import KV_DTYPES, KVPages, RowPages, StatePages
from shoal.kernels.platforms import Platform
from shoal.kernels.reference import ReferenceKernels
from shoal.kernels.weights import Format, Packing, Quantised, Weight

__all__ = [
    "KV_DTYPES",
    "Activation",
    "AttendedRows",
    "AttentionPattern",
    "Batch",
    "Format",
    "HeadNorm",
    "KVPages",
    "Kernels",
    "LatentKeys",
    "LatentLayer",
    "LoraStack",
    "NgramHash",
    "Packing",
    "Quantised",
    "Recurrence",
    "Rotation",
    "Routing",
    "RowPages",
    "SamplingRow",
    "StatePages",
    "StreamRule",
    "Weight",
    "choose_kernels",
]

logger = logging.getLogger(__name__)


def choose_kernels(config: EngineConfig, platform: Platform, dtype: torch.dtype) -> Kernels:
    """For weights of `dtype`. Only `kernels="auto"` falls back, and not if it must be exact."""
    name = platform.kernel_sets[0] if config.kernels == "auto" else config.kernels
    try:
        if name == "cpu":
            return _cpu_kernels(config.cpu_isa, config.threads or usable_cores(), platform)
        if name == "triton":
            return _triton_kernels(config, platform, dtype)
    except ShoalError as error:
        if config.kernels != "auto" or config.cpu_isa != "auto" or config.exact:
            raise
        logger.warning("Using the reference kernels, which are slow and not exact: %s", error)
    if config.exact:
        raise ShoalError("exact can't use the reference kernels, which vary with the batch")
    return ReferenceKernels(platform, dtype if platform.is_accelerator else torch.float32)


def _cpu_kernels(isa: str, threads: int, platform: Platform) -> Kernels:
    try:
        from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
    except ImportError as error:
        raise ShoalError(
            f"the C++ kernels are missing ({error}); install a C++17 compiler and reinstall Shoal"
        ) from None
    if not instruction_sets():
        raise ShoalError("the C++ kernels need AVX2 or NEON, which this processor lacks")
    if isa not in ("auto", *instruction_sets()):
        raise ShoalError(
            f"option cpu_isa: {isa!r} is not auto or one that this processor has: "
            + ", ".join(instruction_sets())
        )
    return CpuKernels(instruction_sets()[0] if isa == "auto" else isa, threads, platform)


def _triton_kernels(config: EngineConfig, platform: Platform, dtype: torch.dtype) -> Kernels:
    try:
        from shoal.kernels.triton.chip import Chip
        from shoal.kernels.triton.kernels import TritonKernels
    except ImportError as error:
        raise ShoalError(f"Triton is missing ({first_line(error)}); install triton") from None
    chip = Chip.of(platform)
    if chip.is_interpreter and dtype == torch.bfloat16:
        dtype = torch.float32  # the interpreter truncates to bf16 where a GPU rounds
    return TritonKernels(platform, chip, dtype, exact=config.exact, graphs=not config.enforce_eager)
