"""The Serve application: gateways in front of each model's replicas and their KV block store."""

import hashlib
from dataclasses import fields
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, DeploymentActorConfig

from shoal.actors.autoscaling_policy import wanted_replicas
from shoal.actors.engine_server import ReplicaConfig
from shoal.actors.kv_store import KVStore
from shoal.actors.kv_store_client import KVStoreConfig
from shoal.actors.ray_workers import actor_options
from shoal.actors.replica import STORE, Replica
from shoal.actors.wire import Role
from shoal.cluster import placement
from shoal.config import ReplicaRange, ServeConfig, key_from_environment
from shoal.models.hub import pin_if_reachable
from shoal.ray_compat import HEAD_NODE_RESOURCE
from shoal.router.config import HttpConfig, RoutingConfig, ServedModelConfig
from shoal.router.gateway import Gateway

_MAX_REQUESTS = 100_000  # the engine queues; Serve's default of 5 would starve its batches
_HEALTH_SECONDS = 2  # between Serve's checks, by which it finds that a replica has ended
_SHUTDOWN_SECONDS = 3  # a replica hands its requests over at once
_LOOK_BACK_SECONDS = 15  # Serve wants more than the 10 between two reports
# There an actor outlives any worker, and keeps none from being scaled down.
_ON_THE_HEAD = {HEAD_NODE_RESOURCE: 0.001}


def build(args: dict[str, Any]) -> Application:
    """The builder for `serve deploy` and KubeRay. `args` has the keys of a config file."""
    configs = ServeConfig.parse_all({"api_key": key_from_environment()} | args)
    placement.refuse_devices(configs[0])
    configs = list(map(pin_if_reachable, configs))
    bundles = [placement.replica_bundles(config, is_own_machine=False) for config in configs]
    placement.warn_of_shortage(configs, placement.least_wanted(configs, bundles))
    return assemble(configs, bundles, listen=False)


def assemble(
    configs: list[ServeConfig], bundles: list[list[placement.Bundle]], *, listen: bool
) -> Application:
    """With `listen`, the gateway opens the configured port itself, in place of Serve's proxy."""
    pools, replicas = pool_names(configs), []
    for index, (config, own, pool) in enumerate(zip(configs, bundles, pools, strict=True)):
        number = index + 1 if index else ""
        replicas.append(_replicas(config, own, f"Replica{number}", pool, "decode"))
        if config.prefill_replicas:
            replicas.append(_replicas(config, own, f"PrefillReplica{number}", pool, "prefill"))
    models = list(map(served_model_config, configs, pools))
    count = configs[0].gateways
    where = _ON_THE_HEAD if count == 1 else {}
    gateway = serve.deployment(
        Gateway,
        num_replicas=count,
        max_ongoing_requests=_MAX_REQUESTS,
        ray_actor_options={"num_cpus": 0, "resources": where},
        max_surge_percent=100,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=max(max(c.failover_timeout, c.drain_timeout) for c in configs),
    )
    return gateway.bind(http_config(configs[0]), models, *replicas, listen=listen)


def pool_names(configs: list[ServeConfig]) -> list[str]:
    """For each model's replicas. An update keeps the name, unless it changes `model`."""
    models = [config.model for config in configs]
    return [
        f"{hashlib.sha256(model.encode()).hexdigest()[:12]}-{models[:index].count(model)}"
        for index, model in enumerate(models)
    ]


def http_config(config: ServeConfig) -> HttpConfig:
    return HttpConfig(**config.model_dump(include={field.name for field in fields(HttpConfig)}))


def served_model_config(config: ServeConfig, pool: str) -> ServedModelConfig:
    routing = RoutingConfig(
        policy=config.routing,
        revision=config.revision,
        min_replicas=config.replicas.least,
        min_prefill_replicas=config.prefill_replicas.least if config.prefill_replicas else 0,
        prefill_threshold=config.prefill_threshold,
        max_queue=config.max_queue,
        max_retries=config.max_retries,
        heartbeat_timeout=config.heartbeat_timeout,
        failover_timeout=config.failover_timeout,
        drain_timeout=config.drain_timeout,
        enable_admin=config.enable_admin,
    )
    return ServedModelConfig(config.public_name, pool, config.engine, routing)


def replica_config(config: ServeConfig, pool: str, role: Role = "decode") -> ReplicaConfig:
    backs_up = role == "decode" and config.replicas.most > 1
    return ReplicaConfig(
        pool=pool,
        engine=config.engine,
        kv_store=KVStoreConfig(int(config.kv_store_memory), config.kv_fetch == "always", backs_up),
        stall_timeout=config.stall_timeout,
        heartbeat_timeout=config.heartbeat_timeout,
        follows_weights=config.enable_admin,
        role=role,
        splits_prefill=bool(config.prefill_replicas),
    )


def _replicas(
    config: ServeConfig, bundles: list[placement.Bundle], name: str, pool: str, role: Role
) -> Application:
    grouped = placement.group_bundles(config, bundles, placement.copies(config).least)
    group: dict[str, Any] = {"placement_group_bundles": grouped} if len(bundles) > 1 else {}
    store = DeploymentActorConfig(
        name=STORE,
        actor_class=ray.remote(KVStore),
        init_args=(int(config.kv_store_memory),),
        actor_options={"num_cpus": 0, "resources": _ON_THE_HEAD, "max_concurrency": _MAX_REQUESTS},
    )
    counts = config.replicas if role == "decode" else config.prefill_replicas
    assert counts
    replicas = serve.deployment(
        Replica,
        name=name,
        ray_actor_options=actor_options(bundles[0]),
        deployment_actors=[store] if role == "decode" else None,
        health_check_period_s=_HEALTH_SECONDS,
        health_check_timeout_s=config.stall_timeout,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=_SHUTDOWN_SECONDS,
        **_scaling(config, counts),
        **group,
    )
    return replicas.bind(replica_config(config, pool, role))


def _scaling(config: ServeConfig, counts: ReplicaRange) -> dict[str, Any]:
    least, most = counts
    if least == most:
        return {"num_replicas": least}
    autoscaling = AutoscalingConfig(
        min_replicas=least,
        max_replicas=most,
        upscale_delay_s=config.scale_up_delay,
        downscale_delay_s=config.scale_down_delay,
        look_back_period_s=_LOOK_BACK_SECONDS,
        policy=AutoscalingPolicy(policy_function=wanted_replicas),
    )
    return {"autoscaling_config": autoscaling}
