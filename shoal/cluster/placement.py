"""What a model's actors take from the machine or the cluster, and whether it is there."""

import logging
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from shoal.config import EngineConfig, ReplicaRange, ServeConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.kv_cache_size import GIB, LEAST_WORKING_BYTES, MemoryBudget, size_pool
from shoal.engine.parallel_plan import ParallelPlan
from shoal.errors import ShoalError
from shoal.host import available_memory_bytes, usable_cores
from shoal.kernels.platforms import Platform, candidates

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=EngineConfig)
Bundle = dict[str, float]

_CPU_SHARE = 0.001  # only a token: an actor's kernels use the cores that there are
_RELEASE_SECONDS = 5  # for Ray to notice that actors which have just ended hold nothing


def with_absolute_path(config: Config) -> Config:
    """Actors have another working directory and HOME."""
    named = {"model": config.model, "speculate": config.draft_model}
    found = {option: _absolute(name) for option, name in named.items() if name}
    adapters = {name: _absolute(path) for name, path in config.lora_modules.items()}
    return config.model_copy(update=found | {"lora_modules": adapters})


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def share_this_machine(
    config: Config, replicas: int, memory: int | None = None
) -> tuple[Config, Platform]:
    """Each replica's settings. A bad model, or one that can't fit, is refused before Ray starts.

    The replicas share `memory` bytes of the host's, or by default all that is free.
    """
    spec = EngineSpec.resolve(config)
    platform = spec.platform
    shares: dict[str, object] = {"device": platform.name}
    if platform.is_accelerator:
        _check_devices(config, replicas, platform)
    elif config.devices:
        raise ShoalError("devices chooses among accelerators, but the model would run on the CPU")
    else:
        host, limit = socket.gethostname(), (memory or available_memory_bytes()) // replicas
        parts = spec.layout.footprints(spec.kernels.resident_bits(spec.source.dtype))
        rooms = [MemoryBudget(host, limit, part.weight_bytes, part.token_bytes) for part in parts]
        shares["kv_cache_tokens"] = size_pool(spec, rooms).pages * config.page_size
        if replicas > 1 and not config.threads:
            shares["threads"] = max(
                1, usable_cores() // replicas // max(spec.page_holders, config.ep)
            )
    return config.model_copy(update=shares), platform


def share_among_models(configs: Sequence[ServeConfig]) -> list[tuple[ServeConfig, Platform]]:
    """Memory goes by the size of their weights. Cores aren't divided, as one may often be idle."""
    sizes = [1]
    if len(configs) > 1:
        sizes = [copies(c).most * (_weight_bytes(c) + LEAST_WORKING_BYTES) for c in configs]
    free = available_memory_bytes()
    return [
        share_this_machine(config, copies(config).most, free * size // sum(sizes))
        for config, size in zip(configs, sizes, strict=True)
    ]


def accelerators_of(platform: Platform) -> Bundle:
    """This machine's, to tell Ray of, which may not find them."""
    return {platform.ray_resource: platform.module.device_count()} if platform.ray_resource else {}


def hide_unchosen_devices(devices: Sequence[int] | None, platform: Platform) -> Bundle:
    """From a cluster that is about to start. Returns the accelerators that are left to it."""
    if not devices:
        return accelerators_of(platform)
    os.environ.update(platform.showing(devices))
    return {str(platform.ray_resource): len(devices)}


def refuse_devices(config: EngineConfig) -> None:
    if config.devices:
        raise ShoalError("devices is for one host; on a Ray cluster, Ray chooses the devices")


def bundles(config: EngineConfig, *, is_own_machine: bool) -> list[Bundle]:
    """What each worker of one replica reserves."""
    if resource := accelerator_resource(config):
        return [{"CPU": _CPU_SHARE, resource: 1} for _ in range(config.members)]
    if config.members > 1 and not is_own_machine:
        # So that ranks which are too large for one host spread over several. The model's folder
        # may be on the workers alone, and then they will check for themselves.
        with suppress(ShoalError):
            tokens = config.kv_cache_tokens or config.max_model_len or 0
            parts = ParallelPlan.from_config(config).footprints()
            sizes = [part.weight_bytes + tokens * part.token_bytes for part in parts]
            if config.pp > 1:  # a stage's ranks may have to share a bundle equally
                for first in range(0, config.tp * config.pp, config.tp):
                    ranks = slice(first, first + config.tp)
                    sizes[ranks] = [max(sizes[ranks])] * config.tp
            return [{"CPU": _CPU_SHARE, "memory": size + LEAST_WORKING_BYTES} for size in sizes]
    return [{"CPU": _CPU_SHARE} for _ in range(config.members)]


def group_bundles(
    config: EngineConfig, each_worker: list[Bundle], replicas: int = 1
) -> list[Bundle]:
    """For a replica's placement group. A stage's ranks share one, if nodes have room for those."""
    import ray

    from shoal.cluster import autoscaler
    from shoal.ray_compat import total_resources_per_node

    if config.pp == 1 or config.tp == 1 or not ray.is_initialized():
        return each_worker
    tp, ranks = config.tp, config.tp * config.pp
    stages = [{name: tp * n for name, n in own.items()} for own in each_worker[:ranks:tp]]
    stages += each_worker[ranks:]
    nodes = total_resources_per_node()
    if not shortage([config], stages * replicas, nodes):
        return stages
    must_grow = shortage([config], each_worker * replicas, nodes)
    return stages if must_grow and autoscaler.can_supply(stages * replicas) else each_worker


def replica_bundles(config: ServeConfig, *, is_own_machine: bool) -> list[Bundle]:
    """On a cluster, `threads` that are given are reserved, so that replicas can make it grow."""
    least = bundles(config, is_own_machine=is_own_machine)
    if is_own_machine or not config.threads or accelerator_resource(config):
        return least
    return [bundle | {"CPU": config.threads} for bundle in least]


def share_cores(
    config: Config, bundles: list[Bundle], replicas: int
) -> tuple[Config, list[Bundle]]:
    """A joined cluster's. Each worker reserves those it will use, so that replicas spread out."""
    from shoal.cluster import autoscaler

    if not config.threads and not any(_free_cores()):  # the size of a worker isn't yet known
        one_core_each = [bundle | {"CPU": 1} for bundle in bundles]
        if autoscaler.can_supply(one_core_each):
            logger.warning("Waiting for the cluster to grow: no node has a core free")
            autoscaler.wait_for(one_core_each)
            _await_release(lambda: max(_free_cores()) >= 1)
    free, workers = _free_cores(), replicas * len(bundles)
    sizes = range(int(max(free)), 0, -1)
    threads = config.threads or next((n for n in sizes if _fits([n] * workers, free)), 1)
    counts = range(1, replicas + 1)
    too_many = next((n for n in counts if not _fits([threads] * len(bundles) * n, free)), 0)
    if not too_many or autoscaler.can_supply([{"CPU": threads}] * len(bundles) * too_many):
        bundles = [bundle | {"CPU": threads} for bundle in bundles]
    return config.model_copy(update={"threads": threads}), bundles


def least_wanted(configs: Sequence[ServeConfig], each_replica: list[list[Bundle]]) -> list[Bundle]:
    pairs = zip(configs, each_replica, strict=True)
    return [bundle for config, one in pairs for bundle in one * copies(config).least]


def accelerator_resource(config: EngineConfig) -> str | None:
    """The Ray resource of which a worker takes one. `auto` goes by the cluster, not this node."""
    import ray

    from shoal.cluster import autoscaler

    allowed = candidates(config.device, config.kernels)
    if config.device != "auto":
        return allowed[-1].ray_resource
    if not ray.is_initialized():  # as under `serve run`, which builds before it connects
        return next((p.ray_resource for p in allowed if not p.absence()), None)
    resources = [platform.ray_resource for platform in allowed if platform.ray_resource]
    present = list(filter(ray.cluster_resources().get, resources))
    return next(iter(present or autoscaler.offered(resources)), None)  # its nodes may not be up


def check_cluster(
    configs: Sequence[EngineConfig], wanted: list[Bundle], *, is_own_machine: bool = False
) -> None:
    """Ray waits in silence for what a cluster lacks. That is right only if it can grow."""
    from shoal.cluster import autoscaler
    from shoal.ray_compat import available_resources_per_node, total_resources_per_node

    if not shortage(configs, wanted, total_resources_per_node()):
        _await_release(lambda: not shortage(configs, wanted, available_resources_per_node()))
    if lack := shortage(configs, wanted, available_resources_per_node()):
        if is_own_machine or not autoscaler.can_supply(wanted):
            raise ShoalError(f"{lack} free")
        logger.warning("Waiting for the cluster to grow: %s free", lack)


def warn_of_shortage(configs: Sequence[EngineConfig], wanted: list[Bundle]) -> None:
    """For a deployment, which may come before its nodes, and replace one that holds them."""
    import ray

    from shoal.ray_compat import total_resources_per_node

    if ray.is_initialized() and (lack := shortage(configs, wanted, total_resources_per_node())):
        logger.warning("Waiting for more nodes: %s", lack)


def shortage(
    configs: Sequence[EngineConfig], wanted: list[Bundle], nodes: Mapping[str, Mapping[str, float]]
) -> str | None:
    shapes = "; ".join(map(_shape, configs))
    names = {name for bundle in wanted for name in bundle}
    for resource in sorted(names, key=lambda name: (name == "CPU", name)):  # it may be only a token
        sizes = [bundle.get(resource, 0) for bundle in wanted]
        offers = [node.get(resource, 0) for node in nodes.values()]
        if not _fits(sizes, offers):
            return (
                f"{len(wanted)} actors ({shapes}) need "
                f"{_amount(resource, sum(sizes))} of Ray's {resource}, up to "
                f"{_amount(resource, max(sizes))} each, and the nodes have "
                + ", ".join(_amount(resource, offer) for offer in offers)
            )
    return None


def copies(config: ServeConfig) -> ReplicaRange:
    """Its replicas of both kinds."""
    prefill = config.prefill_replicas or ReplicaRange(0, 0)
    return ReplicaRange(config.replicas.least + prefill.least, config.replicas.most + prefill.most)


def _weight_bytes(config: EngineConfig) -> int:
    return sum(part.weight_bytes for part in ParallelPlan.from_config(config).footprints())


def _free_cores() -> list[float]:
    from shoal.ray_compat import available_resources_per_node

    return [node.get("CPU", 0) for node in available_resources_per_node().values()]


def _await_release(is_free: Callable[[], bool]) -> None:
    due = time.monotonic() + _RELEASE_SECONDS
    while not is_free() and time.monotonic() < due:
        time.sleep(0.1)


def _fits(sizes: Sequence[float], offers: Sequence[float]) -> bool:
    free = list(offers)
    for size in sorted(sizes, reverse=True):
        if max(free) < size:
            return False
        free[free.index(max(free))] -= size
    return True


def _shape(config: EngineConfig) -> str:
    return f"tp {config.tp}, " + f"pp {config.pp}, " * (config.pp > 1) + f"ep {config.ep}"


def _amount(resource: str, amount: float) -> str:
    return f"{amount / GIB:.1f} GiB" if resource == "memory" else f"{amount:g}"


def _check_devices(config: EngineConfig, replicas: int, platform: Platform) -> None:
    count, needed = platform.module.device_count(), replicas * config.members
    if absent := [index for index in config.devices or () if index >= count]:
        raise ShoalError(f"devices names {absent[0]}, but only 0 to {count - 1} are visible here")
    if len(chosen := config.devices or range(count)) < needed:
        shape = f"replicas {replicas}, " * (replicas > 1) + _shape(config)
        wanted = f"{needed} devices of type {platform.name} are needed ({shape})"
        offerer = "devices names" if config.devices else "this machine has"
        raise ShoalError(f"{wanted}, and {offerer} {len(chosen)}")
