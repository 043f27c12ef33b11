"""What this process may use of the machine: cores and memory within its limits, and ports."""

import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shoal.errors import ShoalError

Core = frozenset[int]  # a physical core, as those of its hyperthreads that this process may use


def usable_cores(root: Path = Path("/")) -> int:
    """Physical ones: a core's hyperthreads share its vector units and its caches."""
    cores = len(_physical_cores(root))
    for group in _cgroups("cpu", root):
        match _words(group / "cpu.max") or _words(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        ):
            case [quota, period] if quota.isdigit():
                # Rounded down: a thread beyond the quota gets all of them throttled.
                cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def numa_nodes(root: Path = Path("/")) -> list[list[Core]]:
    """The cores that affinity allows, by node. Where nodes are unknown, they all form one."""
    cores = _physical_cores(root)
    lists = (root / "sys/devices/system/node").glob("node*/cpulist")
    nodes = [[core for core in cores if core <= cpus] for cpus in map(_cpu_list, lists)]
    if sum(map(len, nodes)) != len(cores):
        return [cores]
    return sorted(filter(None, nodes), key=lambda node: min(node[0]))


def available_memory_bytes(root: Path = Path("/")) -> int:
    available = _available_on_the_host()
    for group in _cgroups("memory", root):
        match _words(group / "memory.max") or _words(group / "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                # File cache is left out, since the kernel gives it back on demand.
                used = int(stat.get("anon") or stat.get("total_rss") or 0)
                available = min(available, max(0, int(limit) - used))
    return available


def host_name() -> str:
    """For messages. In a pod, with the Kubernetes node that the manifests tell it of."""
    node = os.environ.get("SHOAL_NODE_NAME")
    return socket.gethostname() + (f" (node {node})" if node else "")


def error_log() -> str | None:
    """The file that this process's standard error goes to, if it is one."""
    if sys.platform == "linux":
        path = Path("/proc/self/fd/2").resolve()
        return str(path) if os.path.isfile(path) else None
    import psutil

    with suppress(psutil.Error):
        return next((file.path for file in psutil.Process().open_files() if file.fd == 2), None)
    return None


def listen_on(host: str, port: int, *, is_shared: bool = False) -> socket.socket:
    """Among sockets that share a port, Linux spreads the connections."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, reuse_port=is_shared)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise ShoalError(f"can't listen on {host} port {port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _available_on_the_host() -> int:
    """In bytes. Linux needs no psutil, which the GPU check runs without."""
    if "MemAvailable:" in (words := _words(Path("/proc/meminfo"))):
        return int(words[words.index("MemAvailable:") + 1]) * 1024
    import psutil

    return psutil.virtual_memory().available


def _physical_cores(root: Path) -> list[Core]:
    affinity = getattr(os, "sched_getaffinity", None)  # absent on macOS
    allowed = frozenset(affinity(0) if affinity else range(os.cpu_count() or 1))
    folder = root / "sys/devices/system/cpu"
    siblings = (_cpu_list(folder / f"cpu{n}/topology/thread_siblings_list") | {n} for n in allowed)
    return sorted({allowed & each for each in siblings}, key=min)


def _cpu_list(file: Path) -> set[int]:
    """From the kernel's form, such as 0-3,8."""
    spans = (span.split("-") for word in _words(file) for span in word.split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of our cgroup and its ancestors, any of which may hold a limit (v1 or v2)."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(*files: Path) -> list[str]:
    try:
        return [word for file in files for word in file.read_text().split()]
    except OSError:
        return []
