"""The kinds of device that Shoal runs on, and how one is chosen."""

import importlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shoal.errors import ShoalError, first_line

ENTRY_POINT_GROUP = "shoal.platforms"


@dataclass(frozen=True)
class Platform:
    """A kind of device. A package adds one by naming an instance in the entry point group above."""

    name: str
    device_type: str  # as in torch.device
    collectives: str  # its back end in torch.distributed
    ray_resource: str | None  # None for the CPU, the one platform that isn't an accelerator
    requirement: str  # what to install
    kernel_sets: tuple[str, ...] = ("triton", "reference")  # best first
    plugin: str | None = None  # the package whose import teaches torch about the device
    # Several vendors' builds of torch call their device "cuda", and this tells them apart.
    is_its_build: Callable[[], object] = lambda: True
    module_name: str | None = None  # of its torch.cuda look-alike, if that isn't the device type
    visibility_variable: str = "CUDA_VISIBLE_DEVICES"
    is_hidden_by_ray: bool = True  # whether Ray sets that for an actor
    has_symmetric_memory: bool = False  # torch's, for small all-reduces

    @property
    def is_accelerator(self) -> bool:
        return self.ray_resource is not None

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type)

    @property
    def module(self) -> Any:
        return getattr(torch, self.module_name or self.device_type)

    @property
    def device_in_use(self) -> str:
        """Its name, and if some devices are hidden, the host's number for the first that isn't."""
        visible = os.environ.get(self.visibility_variable) if self.is_accelerator else None
        return f"{self.name}:{visible.split(',')[0]}" if visible else self.name

    def showing(self, indices: Sequence[int | str]) -> dict[str, str]:
        """The environment that hides all but these, of the devices that are visible now."""
        visible = os.environ.get(self.visibility_variable)
        names = [visible.split(",")[int(i)] for i in indices] if visible else map(str, indices)
        return {self.visibility_variable: ",".join(names)}

    def keep_only(self, indices: list[str]) -> None:
        """In an actor, before it has used a device: hide those that Ray has given to others."""
        is_installed = not self.plugin or importlib.util.find_spec(self.plugin)
        if not self.is_hidden_by_ray and indices and is_installed:
            os.environ.update(self.showing(indices))

    def absence(self) -> str | None:
        """Why it can't be used here, or None if it can. It opens no device."""
        try:
            if self.plugin:
                if not importlib.util.find_spec(self.plugin):
                    return f"{self.plugin} is not installed"
                importlib.import_module(self.plugin)
            if not self.is_its_build():
                return f"torch {torch.__version__} was not built for it"
            return None if self.module.is_available() else "torch finds no such device"
        except Exception as error:  # a plug-in without its driver may raise anything
            return f"{self.plugin or 'torch'} failed: {first_line(error)}"


def _torch_build_has(mark: str) -> Callable[[], bool]:
    # Some vendors put their mark only in the wheel's version.
    return lambda: mark in f"{torch.__version__} {importlib.metadata.version('torch')}".lower()


# Triton runs on the CPU only in its interpreter, so it is never the automatic choice there.
CPU = Platform("cpu", "cpu", "gloo", None, "nothing", ("cpu", "reference", "triton"))

# In the order that `auto` tries them: a build that imitates CUDA or ROCm comes before its model.
_BUILT_IN = (
    Platform(
        "ascend",
        "npu",
        "hccl",
        "NPU",
        "CANN and torch_npu",
        plugin="torch_npu",
        visibility_variable="ASCEND_RT_VISIBLE_DEVICES",
    ),
    Platform(
        "cambricon",
        "mlu",
        "cncl",
        "MLU",
        "Neuware and torch_mlu",
        plugin="torch_mlu",
        visibility_variable="MLU_VISIBLE_DEVICES",
    ),
    Platform(
        "moore",
        "musa",
        "mccl",
        "GPU",
        "MUSA and torch_musa",
        plugin="torch_musa",
        visibility_variable="MUSA_VISIBLE_DEVICES",
        is_hidden_by_ray=False,
    ),
    Platform("kunlun", "cuda", "nccl", "GPU", "Kunlunxin's torch_xmlir", plugin="torch_xmlir"),
    Platform(
        "metax",
        "cuda",
        "nccl",
        "GPU",
        "MACA and MetaX's build of torch",
        is_its_build=_torch_build_has("metax"),
    ),
    Platform(
        "iluvatar",
        "cuda",
        "nccl",
        "GPU",
        "CoreX and Iluvatar's build of torch",
        is_its_build=lambda: hasattr(torch, "corex"),
    ),
    Platform(
        "hygon",
        "cuda",
        "nccl",
        "GPU",
        "DTK and Hygon's build of torch",
        is_its_build=_torch_build_has("dtk"),
    ),
    Platform(
        "amd",
        "cuda",
        "nccl",
        "GPU",
        "ROCm and the ROCm build of torch",
        is_its_build=lambda: torch.version.hip,
        visibility_variable="HIP_VISIBLE_DEVICES",
    ),
    Platform(
        "nvidia",
        "cuda",
        "nccl",
        "GPU",
        "NVIDIA's driver and a CUDA build of torch",
        is_its_build=lambda: torch.version.cuda,
        has_symmetric_memory=True,
    ),
    CPU,
)


def all_platforms() -> list[Platform]:
    """Those that other packages add, then our own."""
    added = []
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            platform = entry.load()
        except Exception as error:
            raise ShoalError(f"can't load platform {entry.value}: {first_line(error)}") from None
        if not isinstance(platform, Platform):
            raise ShoalError(f"the entry point {entry.value} is not a Platform")
        added.append(platform)
    return [*added, *_BUILT_IN]


def candidates(device: str, kernels: str = "auto") -> list[Platform]:
    """The platforms that these two options allow. `device` is a name, or torch's device type."""
    known = all_platforms()
    named = [p for p in known if p.name == device] or [
        p for p in known if device in ("auto", p.device_type)
    ]
    if not named:
        names = ", ".join(sorted({platform.name for platform in known}))
        hint = "; devices chooses among GPUs" * (":" in device)
        raise ShoalError(f"option device: {device!r} is not auto or one of {names}{hint}")
    if allowed := [p for p in named if kernels in ("auto", *p.kernel_sets)]:
        return allowed
    raise ShoalError(f"the {kernels} kernels don't run on the device {device!r}")


def choose_platform(device: str, kernels: str = "auto") -> Platform:
    allowed = candidates(device, kernels)
    for platform in allowed:
        if not platform.absence():
            return platform
    wanted = allowed[-1]  # the most general
    raise ShoalError(
        f"the device {device!r} is not available: {wanted.absence()}. Install {wanted.requirement}"
    )
