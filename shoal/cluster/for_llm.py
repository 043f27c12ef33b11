"""Finds a Ray cluster for an `LLM` that needs actors, and starts them there."""

import os
import sys
from typing import TYPE_CHECKING

from shoal.cluster import placement
from shoal.cluster.runtime import has_lasting_cluster, join_cluster, start_lasting_cluster
from shoal.config import EngineConfig
from shoal.models.checkpoint import Progress

if TYPE_CHECKING:
    from shoal.cluster.remote_engine import RemoteEngine


def start_in_actors(config: EngineConfig, progress: Progress) -> "RemoteEngine":
    """In the cluster that this process has joined, or that RAY_ADDRESS names, or else our own."""
    config, environments = placement.with_absolute_path(config), []
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    address = os.environ.get("RAY_ADDRESS", "local")
    if is_own_machine := has_lasting_cluster() if is_connected else address == "local":
        config, platform = placement.share_this_machine(config, replicas=1)
        environments = [platform.showing([index]) for index in config.devices or ()]
        if not is_connected:
            start_lasting_cluster(placement.accelerators_of(platform))
    else:
        placement.refuse_devices(config)
        if not is_connected:
            join_cluster(address)

    from shoal.cluster.remote_engine import RemoteEngine

    bundles = placement.bundles(config, is_own_machine=is_own_machine)
    if environments:  # Ray would choose other devices than these
        bundles = [{"CPU": bundle["CPU"]} for bundle in bundles]
    placement.check_cluster([config], bundles)
    engine = RemoteEngine(config, bundles, environments)
    try:
        engine.load(config, progress)
    except BaseException:
        engine.close()
        raise
    return engine
