"""The Serve application: a gateway in front of the model's replicas."""

from typing import Any

from ray import serve
from ray.serve import Application

from shoal.actors.group import actor_options
from shoal.actors.replica import Replica
from shoal.cluster import placement
from shoal.config import ServeConfig
from shoal.router.gateway import Gateway

_MAX_OPEN_REQUESTS = 100_000  # the engine queues; Serve's default of 5 would starve its batches


def build(args: dict[str, Any]) -> Application:
    """The builder for `serve deploy` and KubeRay. `args` has the keys of a config file."""
    config = ServeConfig.parse(args)
    placement.refuse_devices(config)
    bundles = placement.bundles(config, is_own_machine=False)
    placement.warn_of_shortage(config, bundles * config.replicas)
    return assemble(config, bundles, listen=False)


def assemble(config: ServeConfig, bundles: list[placement.Bundle], *, listen: bool) -> Application:
    """With `listen`, the gateway opens the configured port itself, in place of Serve's proxy."""
    group: dict[str, Any] = {"placement_group_bundles": bundles} if len(bundles) > 1 else {}
    replicas = serve.deployment(
        Replica,
        num_replicas=config.replicas,
        ray_actor_options=actor_options(bundles[0]),
        graceful_shutdown_wait_loop_s=0.1,
        **group,
    )
    gateway = serve.deployment(
        Gateway,
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=2,
    )
    return gateway.bind(config, replicas.bind(config), listen=listen)
