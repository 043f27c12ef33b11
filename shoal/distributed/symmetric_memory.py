"""Small all-reduces in torch's symmetric memory, where each GPU reads the others' over NVLink."""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.errors import first_line
from shoal.kernels.base import Kernels

logger = logging.getLogger(__name__)

SWITCH = "SHOAL_SYMMETRIC_MEMORY"  # 0 turns it off
# In one shot, each rank reads all that the others have. In two, each adds a slice, and then all
# read the slices.
ONE_SHOT_BYTES, TWO_SHOT_BYTES = 256 << 10, 4 << 20
_TWO_SHOT_RANKS = (2, 4, 8)  # torch compiles it for these alone
_VECTOR_BYTES = 16
_RENDEZVOUS_TIMEOUT = timedelta(seconds=30)


class SymmetricMemory:
    """A buffer on each rank that the others can read. All ranks call each method together.

    Torch's kernels add in order of rank, in the buffer's type, and run on the current stream.
    """

    def __init__(self, group: dist.ProcessGroup, kernels: Kernels) -> None:
        self._group, self._kernels = group, kernels
        self._store: Any = group.get_group_store()
        self._rounds = count()
        self._buffer: Tensor | None = None
        self.most_bytes = TWO_SHOT_BYTES if group.size() in _TWO_SHOT_RANKS else ONE_SHOT_BYTES

    @property
    def is_open(self) -> bool:
        return self._buffer is not None

    def open(self) -> None:
        """If every rank's device allows it. Otherwise, or if it fails, it stays closed on all."""
        module = self._kernels.platform.module
        devices = self._gather(str(module.get_device_properties(module.current_device()).uuid))
        if obstacle := self._first(self._obstacle(devices)):
            logger.info("Not using symmetric memory among these GPUs: %s", obstacle)
            return
        # Every worker calls its own GPU number 0, which torch would take for one GPU.
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        self.attempt(self._allocate)
        if self.is_open:
            self.attempt(self._rendezvous)

    def attempt(self, work: Callable[[], object]) -> None:
        """If `work` raises on any rank, all close, and rank 0 warns."""
        failure = ""
        try:
            work()
        except Exception as error:
            logger.debug("Symmetric memory failed", exc_info=True)
            failure = f"rank {self._group.rank()}: {first_line(error)}"
        if failure := self._first(failure):
            self._buffer = None
            if not self._group.rank():
                logger.warning(
                    "Symmetric memory failed, so small all-reduces fall back to %s, which is "
                    "slower (%s). %s=0 skips the attempt",
                    *(self._kernels.platform.collectives, failure, SWITCH),
                )

    def summed_in(self, dtype: torch.dtype) -> torch.dtype:
        """Torch has no kernel for fp16. An exact sum is rounded once, as a large one is."""
        return dtype if dtype == torch.bfloat16 and not self._kernels.is_exact else torch.float32

    def takes(self, x: Tensor) -> bool:
        size = x.numel() * self.summed_in(x.dtype).itemsize
        return self.is_open and size <= self.most_bytes and not size % _VECTOR_BYTES

    def all_reduce(self, x: Tensor) -> None:
        """In place, of a contiguous tensor that it `takes`."""
        assert self._buffer is not None
        own = self._buffer.view(self.summed_in(x.dtype))[: x.numel()].view(x.shape)
        total = x if own.dtype == x.dtype else torch.empty_like(own)
        kernels, how = torch.ops.symm_mem, ("sum", self._group.group_name)
        if own.nbytes > ONE_SHOT_BYTES:
            kernels.two_shot_all_reduce_out(own.copy_(x), *how, total)
        elif total is x:
            kernels.one_shot_all_reduce_copy_out(own, x, *how, x)
        else:
            kernels.one_shot_all_reduce_out(own.copy_(x), *how, total)
        if total is not x:
            x.copy_(total)

    def _obstacle(self, devices: list[str]) -> str:
        """Why this rank can't use it with the GPUs that have these UUIDs, or else nothing."""
        if os.environ.get(SWITCH) == "0":
            return "it is turned off"
        module = self._kernels.platform.module
        try:
            each = map(module.get_device_properties, range(module.device_count()))
            visible, own = [str(device.uuid) for device in each], module.current_device()
            if not set(devices) <= set(visible):
                return "some are on other hosts, or hidden"
            # The kernels signal with atomics, which PCIe doesn't carry between GPUs.
            are_linked = all(
                module.can_device_access_peer(own, peer) and nvlinks()[own][peer]
                for peer in set(map(visible.index, devices)) - {own}
            )
        except Exception as error:  # the driver's management library may be missing
            return first_line(error)
        return "" if are_linked else "some have no NVLink between them"

    def _allocate(self) -> None:
        platform = self._kernels.platform
        device = torch.device(platform.device_type, platform.module.current_device())
        self._buffer = _library().empty(self.most_bytes, dtype=torch.uint8, device=device)

    def _rendezvous(self) -> None:
        usual = self._store.timeout
        self._store.set_timeout(_RENDEZVOUS_TIMEOUT)  # the others wait for one that has failed
        try:
            _library().rendezvous(self._buffer, self._group)
        finally:
            self._store.set_timeout(usual)

    def _first(self, own: str) -> str:
        """Of the ranks' reasons, or nothing if none has one."""
        return next(filter(None, self._gather(own)), "")

    def _gather(self, own: str) -> list[str]:
        """Through the store, which works whatever state a device is in."""
        prefix = f"symmetric memory {next(self._rounds)}"
        self._store.set(f"{prefix}/{self._group.rank()}", f":{own}")
        keys = (f"{prefix}/{rank}" for rank in range(self._group.size()))
        return [self._store.get(key)[1:].decode() for key in keys]


def nvlinks() -> list[list[int]]:
    """How many links join each pair of the visible GPUs, directly or through a switch."""
    native: Any = torch._C
    found = native._distributed_c10d._detect_dma_connectivity(
        native._autograd.DeviceType.CUDA, "nvlink"
    )
    return list(found.matrix)


def _library() -> Any:
    from torch.distributed import _symmetric_memory  # here, since it is slow to import

    return _symmetric_memory
