"""What each replica takes from the machine or the cluster."""

import logging
from typing import Any

from shoal.config import ServeConfig
from shoal.engine.blueprint import Blueprint
from shoal.engine.memory import MemoryBudget
from shoal.errors import ShoalError
from shoal.host import available_memory_bytes, usable_cores
from shoal.kernels.platforms import candidates

logger = logging.getLogger(__name__)


def ray_options(resource: str | None, count: int) -> dict[str, Any]:
    """That many accelerators, as `ray.init` and an actor's options both spell it."""
    if resource is None:
        return {}
    return {"num_gpus": count} if resource == "GPU" else {"resources": {resource: count}}


def share_this_machine(config: ServeConfig) -> tuple[ServeConfig, dict[str, Any]]:
    """Each replica's settings, and the accelerators to tell Ray of, which may not find them.

    A bad model is refused here, before Ray starts.
    """
    blueprint = Blueprint.draw(config)
    platform, count = blueprint.platform, blueprint.platform.module.device_count()
    shares: dict[str, Any] = {"device": platform.name}
    if not platform.is_accelerator:
        budget = MemoryBudget(blueprint, available_memory_bytes() // config.replicas)
        shares["kv_cache_tokens"] = budget.estimate_pool().pages * config.page_size
        shares["threads"] = config.threads or max(1, usable_cores() // config.replicas)
    elif count < config.replicas:
        raise ShoalError(
            f"{config.replicas} replicas need a device each, "
            f"and this machine has {count} of type {platform.name}"
        )
    return config.model_copy(update=shares), ray_options(platform.ray_resource, count)


def replica_resource(config: ServeConfig) -> str | None:
    """The Ray resource of which a replica takes one. `auto` goes by the cluster, not this node."""
    import ray

    allowed = candidates(config.device, config.kernels)
    if config.device != "auto":
        return allowed[-1].ray_resource
    if not ray.is_initialized():  # as under `serve run`, which builds before it connects
        return next((p.ray_resource for p in allowed if not p.absence()), None)
    present = ray.cluster_resources()
    return next((p.ray_resource for p in allowed if p.ray_resource in present), None)


def check_accelerators(config: ServeConfig) -> None:
    """Ray waits in silence for what a cluster lacks, since the cluster may grow."""
    import ray

    if resource := replica_resource(config):
        free = ray.available_resources().get(resource, 0)
        if free < config.replicas:
            logger.warning(
                "Waiting for accelerators: the replicas need %d of Ray's %s, and %g are free",
                *(config.replicas, resource, free),
            )
