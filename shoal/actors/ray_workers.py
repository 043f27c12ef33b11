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
    """A tensor-parallel rank, named apart for Ray's dashboard and the list of processes."""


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


def in_bundle(group: PlacementGroup, index: int) -> dict[str, Any]:
    """The options of an actor that takes the whole of one bundle."""
    strategy = PlacementGroupSchedulingStrategy(group, index)
    return actor_options(group.bundle_specs[index]) | {"scheduling_strategy": strategy}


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
    listener, actors = Listener(ray.util.get_node_ip_address()), []
    for index in range(1, config.members):
        kind: Any = ray.remote(Rank if index < config.tp else Experts)
        arguments = (config, listener.address, index, environments[index])
        actors.append(kind.options(**in_bundle(group, index)).remote(*arguments))
    lives = [actor.run_worker.remote() for actor in actors]  # each ends only with its actor

    def find_dead() -> int | None:
        ended, _ = ray.wait(lives, timeout=0)
        return lives.index(ended[0]) + 1 if ended else None

    def kill_all() -> None:
        for actor in actors:
            ray.kill(actor)

    node_of = ray.util.placement_group_table(group)["bundles_to_node_id"]
    nodes = [node_of[index] for index in range(config.members)]
    return MultiProcExecutor(listener, nodes, Supervisor(find_dead, kill_all, on_failure))
