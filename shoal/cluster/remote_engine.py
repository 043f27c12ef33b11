"""An engine in Ray actors, for `LLM`, which uses it as it would one of its own."""

import contextlib
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from torch import Tensor

from shoal.actors.group import Environment, in_bundle
from shoal.actors.leader import Introduction, Leader, take_a_turn
from shoal.actors.startup import StartupBoard
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.hook_relay import HookServer
from shoal.engine.messages import ExpertLoad, Request, Stats, Update
from shoal.errors import GroupError, ShoalError, first_line
from shoal.models.checkpoint import Progress
from shoal.models.hooks import Hooks

T = TypeVar("T")

_POLL_SECONDS = 0.2


class RemoteEngine:
    """Requests and aborts wait here, and go with the next call."""

    def __init__(
        self,
        config: EngineConfig,
        bundles: list[dict[str, float]],
        environments: Sequence[Environment],
    ) -> None:
        """Starts the actors, with no model yet."""
        name, group = uuid.uuid4().hex, ray.util.placement_group(bundles, "PACK")
        self._board = StartupBoard(name)
        leader: Any = ray.remote(Leader)
        self._leader = leader.options(**in_bundle(group, 0)).remote(config, name, environments)
        self.close = weakref.finalize(self, _disband, self._leader, group, self._board)
        self.close.atexit = False  # Ray ends a job's actors with it

    def load(self, config: EngineConfig, progress: Progress = lambda _: None) -> None:
        loading = self._leader.load.remote(config)
        while not ray.wait([loading], timeout=_POLL_SECONDS)[0]:
            if loaded := self._board.read("loaded"):
                progress(float(loaded))
        introduction: Introduction = self._get(loading)
        self.limits, self.members = introduction.limits, introduction.members
        self.hooks, self._watched = Hooks(), list[str]()
        for name in introduction.hook_points:
            self.hooks.point(name)
        self._hook_server: HookServer | None = None
        self._open: set[str] = set()
        self._unsent: list[Request] = []
        self._aborted: list[str] = []

    @property
    def has_work(self) -> bool:
        return bool(self._open)

    def add(self, request: Request) -> None:
        self._open.add(request.id)
        self._unsent.append(request)

    def abort(self, request_id: str) -> None:
        if request_id in self._open:
            self._open.remove(request_id)
            self._aborted.append(request_id)

    def step(self) -> list[Update]:
        """Several steps, so a request may have several updates."""
        updates = self._call(take_a_turn)
        self._open -= {update.request_id for update in updates if update.is_last}
        return updates

    def logits(self, prompt: list[int]) -> Tensor:
        return self._call(partial(Engine.logits, prompt=prompt))

    def reset_cache(self) -> None:
        self._call(Engine.reset_cache)

    def stats(self) -> Stats:
        return self._call(Engine.stats)

    def expert_load(self) -> ExpertLoad | None:
        return self._call(Engine.expert_load)

    def _call(self, function: Callable[[Engine], T]) -> T:
        self._update_hooks()
        call = self._leader.call.remote(self._unsent, self._aborted, function)
        self._unsent, self._aborted = [], []
        result: T = self._get(call)
        if self._hook_server:
            self._hook_server.raise_any_error()
        return result

    def _update_hooks(self) -> None:
        names = [name for name in self.hooks.names if self.hooks.point(name)] if self.hooks else []
        if names == self._watched:
            return
        server = self._hook_server or HookServer(
            self.hooks, ray.util.get_node_ip_address(), len(self.members)
        )
        self._get(self._leader.relay_hooks.remote(names, server.invitation))
        if not self._hook_server:
            server.admit_all()
        self._hook_server, self._watched = server, names

    def _get(self, reference: Any) -> Any:
        try:
            return ray.get(reference)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if not isinstance(cause, ShoalError):
                noted = self._board.read("error")
                reason = f"failed: {first_line(cause)}" if cause is not error else "died"
                cause = GroupError(noted or f"rank 0 {reason}")
            raise cause from None


def _disband(leader: Any, group: PlacementGroup, board: StartupBoard) -> None:
    if ray.is_initialized():
        with contextlib.suppress(RayError):
            ray.kill(leader)
            ray.util.remove_placement_group(group)
            board.clear()
