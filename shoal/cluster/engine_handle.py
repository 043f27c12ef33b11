"""One copy of a model in actors, as the process that started it sees it."""

import contextlib
import uuid
import weakref
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup

from shoal.actors.engine_actor import EngineActor
from shoal.actors.ray_workers import in_bundle
from shoal.actors.startup import StartupStatus
from shoal.cluster.connect import Placement
from shoal.cluster.placement import group_bundles
from shoal.errors import GroupError, ShoalError, first_line


class EngineHandle:
    """Owns one replica's actors, and reports their failures as Shoal's errors."""

    def __init__(
        self, kind: type[EngineActor], placement: Placement[Any], replica: int = 0
    ) -> None:
        """Starts the actors, with no model yet, once the cluster has room for all of them."""
        bundles = group_bundles(placement.config, placement.bundles)
        name, group = uuid.uuid4().hex, ray.util.placement_group(bundles, "PACK")
        first = replica * len(placement.bundles)
        environments = placement.environments[first : first + len(placement.bundles)]
        self.startup = StartupStatus(name)
        rank_0: Any = ray.remote(kind)
        sharers = 1 if bundles == placement.bundles else placement.config.tp
        rank_0 = rank_0.options(**in_bundle(group, 0, sharers))
        self.actor = rank_0.remote(placement.config, name, environments)
        self.close = weakref.finalize(self, _stop_actors, self.actor, group, self.startup)
        self.close.atexit = False  # Ray ends a job's actors with it

    def get(self, reference: Any) -> Any:
        """The result of a call, or its failure as a `ShoalError`."""
        try:
            return ray.get(reference)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if not isinstance(cause, ShoalError):
                cause = GroupError(self.startup.read("error") or f"rank 0 {_describe(cause)}")
            raise cause from None


def _describe(cause: BaseException) -> str:
    if isinstance(cause, RayActorError) and cause.actor_init_failed:
        return f"failed to start: {str(cause).strip().splitlines()[-1]}"  # of a traceback
    return "died" if isinstance(cause, RayError) else f"failed: {first_line(cause)}"


def _stop_actors(rank_0: Any, group: PlacementGroup, startup: StartupStatus) -> None:
    if ray.is_initialized():
        with contextlib.suppress(RayError):
            ray.kill(rank_0)
            ray.util.remove_placement_group(group)
            startup.clear()
