"""Finds a Ray cluster for an `LLM` or a batch job, and what each replica may take of it."""

import os
import sys
from dataclasses import dataclass, field
from typing import Generic

from shoal.cluster import placement
from shoal.cluster.placement import Bundle, Config
from shoal.cluster.runtime import has_private_cluster, join_cluster, start_private_cluster


@dataclass(frozen=True)
class Placement(Generic[Config]):
    """What each replica is given of a cluster."""

    config: Config  # of each replica
    bundles: list[Bundle]  # of one replica's workers
    # That show each worker its device, one replica after another. Empty if Ray chooses.
    environments: list[dict[str, str]] = field(default_factory=list)


def connect_and_place(
    config: Config, address: str | None = None, replicas: int = 1, *, is_elastic: bool = False
) -> Placement[Config]:
    """The cluster that this process has joined, or `address`, or RAY_ADDRESS, or else our own.

    Replicas that are elastic spread over its cores, and one is enough to begin with.
    """
    config, environments = placement.with_absolute_path(config), []
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    address = address or os.environ.get("RAY_ADDRESS", "local")
    if is_own_machine := has_private_cluster() if is_connected else address == "local":
        config, platform = placement.share_this_machine(config, replicas)
        environments = [platform.showing([index]) for index in config.devices or ()]
        if not is_connected:
            start_private_cluster(placement.accelerators_of(platform))
    else:
        placement.refuse_devices(config)
        if not is_connected:
            join_cluster(address)

    bundles = placement.bundles(config, is_own_machine=is_own_machine)
    if environments:  # Ray would choose other devices than these
        bundles = [{"CPU": bundle["CPU"]} for bundle in bundles]
    if is_elastic and not is_own_machine and not placement.accelerator_resource(config):
        config, bundles = placement.share_cores(config, bundles, replicas)
    placement.check_cluster([config], bundles, is_own_machine=is_own_machine)
    if replicas > 1:
        placement.warn_of_shortage([config], bundles * replicas)
    return Placement(config, bundles, environments)
