"""Whether NVIDIA's driver, torch's CUDA and NCCL fit together."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Self

import torch

from shoal.engine.checks.findings import Finding

Version = tuple[int, ...]


@dataclass(frozen=True)
class CudaStack:
    """The installed versions of NVIDIA's driver, CUDA and NCCL. An absent one's is empty."""

    driver: Version = ()  # the newest CUDA that it supports
    torch_cuda: Version = ()
    torch_nccl: Version = ()  # what torch was compiled against
    loaded_nccl: Version = ()
    nccl_wheels: tuple[int, ...] = ()  # the major CUDA version of each that is installed

    @classmethod
    def detect(cls) -> Self:
        driver = _ask("libcuda.so.1", "cuDriverGetVersion")
        nccl = _ask("libnccl.so.2", "ncclGetVersion")
        cuda, distributed = torch.version.cuda, torch.distributed
        has_nccl = cuda and distributed.is_available() and distributed.is_nccl_available()
        wheels = (n for n in (11, 12, 13) if any(distributions(name=f"nvidia-nccl-cu{n}")))
        return cls(
            driver=(driver // 1000, driver % 1000 // 10) if driver else (),
            torch_cuda=tuple(map(int, cuda.split(".")[:2])) if cuda else (),
            torch_nccl=tuple(torch.cuda.nccl.version()[:3]) if has_nccl else (),
            loaded_nccl=(nccl // 10_000, nccl // 100 % 100, nccl % 100) if nccl else (),
            nccl_wheels=tuple(wheels),
        )

    def findings(self) -> Iterator[Finding]:
        if self.driver or self.torch_cuda:
            yield self._check_driver()
        if self.torch_nccl:
            yield self._check_nccl()

    def _check_driver(self) -> Finding:
        name = "Driver and CUDA"
        if not self.driver:
            return Finding(name, "", f"no NVIDIA driver; torch has CUDA {_dotted(self.torch_cuda)}")
        driver = f"the driver supports CUDA {_dotted(self.driver)}"
        if not self.torch_cuda:
            return Finding(name, "FAILED", f"{driver}, but torch has none: install a CUDA build")
        both = f"{driver}, and torch has {_dotted(self.torch_cuda)}"
        if self.driver[0] < self.torch_cuda[0]:  # within a major version, an older driver will do
            advice = f"update the driver, or install torch for CUDA {self.driver[0]}"
            return Finding(name, "FAILED", f"{both}: {advice}")
        return Finding(name, "ok", both)

    def _check_nccl(self) -> Finding:
        built, major = _dotted(self.torch_nccl), self.torch_cuda[0]
        advice = f"reinstall nvidia-nccl-cu{major}=={built}"
        if strays := [f"nvidia-nccl-cu{n}" for n in self.nccl_wheels if n != major]:
            clash = f"{strays[0]} overwrites the library for torch's CUDA {major}"
            return Finding("NCCL", "FAILED", f"{clash}: uninstall it, and {advice}")
        both = f"{_dotted(self.loaded_nccl)} is loaded, and torch was built with {built}"
        if self.loaded_nccl and self.loaded_nccl[:2] < self.torch_nccl[:2]:
            return Finding("NCCL", "FAILED", f"{both}: {advice}")
        return Finding("NCCL", "ok", both if self.loaded_nccl else f"{built}, built into torch")


def _ask(library: str, function: str) -> int:
    """From a C function that writes one int and returns 0. Zero if anything is amiss."""
    answer = ctypes.c_int()
    try:
        return 0 if getattr(ctypes.CDLL(library), function)(ctypes.byref(answer)) else answer.value
    except (OSError, AttributeError):
        return 0


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
