"""Kernel sets. One is chosen at start-up, and model code never asks which."""

import logging

from shoal.config import EngineConfig
from shoal.errors import ShoalError
from shoal.host import usable_cores
from shoal.kernels.base import Batch, Kernels, KVPages, SamplingRow, Weight
from shoal.kernels.reference import ReferenceKernels

__all__ = ["Batch", "KVPages", "Kernels", "SamplingRow", "Weight", "choose_kernels"]

logger = logging.getLogger(__name__)


def choose_kernels(config: EngineConfig) -> Kernels:
    if config.kernels == "reference":
        if config.exact:
            raise ShoalError("exact needs the C++ kernels: the reference ones vary with the batch")
        return ReferenceKernels()
    try:
        return _cpu_kernels(config.threads or usable_cores())
    except ShoalError as error:
        if config.kernels == "cpu" or config.exact:
            raise
        logger.warning("Using the reference kernels, which are slow and not exact: %s", error)
        return ReferenceKernels()


def _cpu_kernels(threads: int) -> Kernels:
    try:
        from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
    except ImportError as error:
        raise ShoalError(
            f"the C++ kernels are missing ({error}); install a C++17 compiler and reinstall Shoal"
        ) from None
    if not instruction_sets():
        raise ShoalError("the C++ kernels need AVX2 or NEON, which this processor lacks")
    return CpuKernels(instruction_sets()[0], threads)
