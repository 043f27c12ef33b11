"""The Serve application: a gateway in front of the model's replicas."""

from typing import Any

from ray import serve
from ray.serve import Application

from shoal.actors.replica import Replica
from shoal.cluster.placement import ray_options, replica_resource
from shoal.config import ServeConfig
from shoal.router.gateway import Gateway

_MAX_OPEN_REQUESTS = 100_000  # the engine queues; Serve's default of 5 would starve its batches


def build(args: dict[str, Any]) -> Application:
    """The builder for `serve deploy` and KubeRay. `args` has the keys of a config file."""
    return assemble(ServeConfig.parse(args), listen=False)


def assemble(config: ServeConfig, *, listen: bool) -> Application:
    """With `listen`, the gateway opens the configured port itself, in place of Serve's proxy."""
    # A replica's kernels use every core that they may, so it reserves a token share of one.
    needs = {"num_cpus": 1 / 1024} | ray_options(replica_resource(config), 1)
    replicas = serve.deployment(
        Replica,
        num_replicas=config.replicas,
        ray_actor_options=needs,
        graceful_shutdown_wait_loop_s=0.1,
    )
    gateway = serve.deployment(
        Gateway,
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=2,
    )
    return gateway.bind(config, replicas.bind(config), listen=listen)
