"""Connecting a group's workers, each of which is a process of its own."""

import gc
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from shoal.distributed.base import Collectives, ParallelRank
from shoal.distributed.shm_segment import Segment
from shoal.distributed.torch_collectives import DistributedCollectives
from shoal.host import listen_on
from shoal.kernels.base import Kernels


@dataclass(frozen=True)
class RendezvousInfo:
    """Where to meet rank 0: at a port, or in its memory."""

    address: tuple[str, int] | None = None
    store_path: str | None = None
    segment_path: str | None = None

    def open_store(self, timeout: timedelta) -> Store:
        if self.address:
            return TCPStore(*self.address, timeout=timeout)
        return FileStore(str(self.store_path), -1)


class Rendezvous:
    """The store at which workers meet. It is rank 0's, and must outlive the others' use of it."""

    def __init__(self, host: str, shares_memory: bool) -> None:
        if shares_memory:  # a TCPStore would open a port, and look up its callers in the DNS
            self._segments = Segment(0, 1), Segment(0, 1)
            self.info = RendezvousInfo(None, *(segment.path for segment in self._segments))
            return
        listener = listen_on(host, 0)  # left to itself, the store would listen on every interface
        address = (host, listener.getsockname()[1])
        own: dict[str, Any] = {
            "is_master": True,
            "wait_for_workers": False,
            "master_listen_fd": listener.detach(),
        }
        self._store, self.info = TCPStore(*address, **own), RendezvousInfo(address)


def connect(
    rendezvous: RendezvousInfo,
    parallel: ParallelRank,
    kernels: Kernels,
    host: str,
    most_values: int,
    timeout_seconds: float,
    cores: int | None = None,
) -> Collectives:
    """All workers call it together. `host` is this one's address, and `cores` is `Segment`'s."""
    _use_interface_of(host)
    timeout = timedelta(seconds=timeout_seconds)
    store = rendezvous.open_store(timeout)
    place: dict[str, Any] = {
        "store": store,
        "rank": parallel.worker,
        "world_size": parallel.members,
    }
    dist.init_process_group(kernels.platform.collectives, timeout=timeout, **place)

    is_native = kernels.name.startswith("cpu") and not kernels.platform.is_accelerator
    if rendezvous.segment_path and is_native:
        from shoal.distributed.shm_collectives import SharedMemoryCollectives
        from shoal.kernels.cpu.kernels import CpuKernels

        assert isinstance(kernels, CpuKernels)
        segment = Segment(parallel.worker, parallel.members, rendezvous.segment_path, cores)
        return SharedMemoryCollectives(parallel, kernels, segment, most_values, timeout_seconds)
    return DistributedCollectives(parallel, kernels, timeout)


def disconnect() -> None:
    """All workers call it together, once they hold no graph: NCCL would wait for it."""
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


def _use_interface_of(host: str) -> None:
    """Else Gloo goes by the host's name, and NCCL by the first interface that it likes."""
    if {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} <= os.environ.keys():
        return
    import psutil  # here, since the GPU check runs without it

    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
