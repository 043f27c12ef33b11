"""A model's worker actors: one for each rank after the first, and any for its experts."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.config import EngineConfig
from shoal.engine.executor.multiproc import MultiProcExecutor, Supervisor
from shoal.engine.executor.uniproc import UniProcExecutor
from shoal.engine.executor.worker_proc import run_worker
from shoal.engine.tcp_connections import Address, Listener
from shoal.errors import GroupError
from shoal.kernels.platforms import candidates

Environment = Mapping[str, str]


class _WorkerActor:
    """Takes its device, and runs a worker until rank 0 hangs up."""

    def __init__(
        self, config: EngineConfig, address: Address, index: int, environment: Environment
    ) -> None:
        take_device(config, environment)
        self._arguments = (address, index, ray.util.get_node_ip_address())

    def run_worker(self) -> None:
        run_worker(*self._arguments)


class Rank(_WorkerActor):
    """A rank of any stage, named apart for Ray's dashboard and the list of processes."""


class Experts(_WorkerActor):
    """An actor of the expert pool."""


def take_device(config: EngineConfig, environment: Environment) -> None:
    """Hide all other devices. Ray does that itself only for the vendors that it knows.

    The executor then shows those of the replica's other workers again.
    """
    os.environ.update(environment)
    assigned = ray.get_runtime_context().get_accelerator_ids()
    for platform in candidates(config.device, config.kernels):
        platform.keep_only(assigned.get(str(platform.ray_resource), []))


def in_bundle(group: PlacementGroup, index: int, sharers: int = 1) -> dict[str, Any]:
    """The options of an actor that takes one bundle, or an equal part of it."""
    strategy = PlacementGroupSchedulingStrategy(group, index)
    part = {name: round(amount / sharers, 4) for name, amount in group.bundle_specs[index].items()}
    return actor_options(part) | {"scheduling_strategy": strategy}


def bundle_of_each_worker(
    config: EngineConfig, bundles: Sequence[Mapping[str, float]], nodes: Sequence[str]
) -> list[int]:
    """A bundle is for a stage's ranks, or for one worker. Ray may scatter those over `nodes`."""
    if len(bundles) < config.members:
        ranks = [worker // config.tp for worker in range(config.tp * config.pp)]
        return [*ranks, *range(config.pp, len(bundles))]
    if config.pp == 1 or any(bundle != bundles[0] for bundle in bundles):
        return list(range(config.members))
    return sorted(range(config.members), key=lambda bundle: nodes.index(nodes[bundle]))


def actor_options(bundle: Mapping[str, float]) -> dict[str, Any]:
    """Resources, as `ray.init` and an actor's options both spell them."""
    spellings = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    options = {spellings[name]: amount for name, amount in bundle.items() if name in spellings}
    others = {name: amount for name, amount in bundle.items() if name not in spellings}
    return {**options, "resources": others} if others else options


def start_executor(
    config: EngineConfig,
    on_failure: Callable[[GroupError], None],
    environments: Sequence[Environment] = (),
) -> UniProcExecutor:
    """On rank 0, in the first bundle of a placement group. The others are its actors, and so Ray
    ends them with it."""
    environments = environments or [{}] * config.members
    take_device(config, environments[0])
    if config.members == 1:
        return UniProcExecutor(ray.get_runtime_context().get_node_id())
    group = ray.util.get_current_placement_group()
    assert group
    node_of, count = ray.util.placement_group_table(group)["bundles_to_node_id"], group.bundle_count
    bundles = bundle_of_each_worker(config, group.bundle_specs, [node_of[i] for i in range(count)])
    listener, actors = Listener(ray.util.get_node_ip_address()), []
    for index in range(1, config.members):
        kind: Any = ray.remote(Rank if index < config.tp * config.pp else Experts)
        arguments = (config, listener.address, index, environments[index])
        options = in_bundle(group, bundles[index], bundles.count(bundles[index]))
        actors.append(kind.options(**options).remote(*arguments))
    lives = [actor.run_worker.remote() for actor in actors]  # each ends only with its actor

    def find_dead() -> int | None:
        ended, _ = ray.wait(lives, timeout=0)
        return lives.index(ended[0]) + 1 if ended else None

    def kill_all() -> None:
        for actor in actors:
            ray.kill(actor)

    nodes = [node_of[bundle] for bundle in bundles]
    return MultiProcExecutor(listener, nodes, Supervisor(find_dead, kill_all, on_failure))
