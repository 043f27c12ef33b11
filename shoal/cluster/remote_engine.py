"""An engine in Ray actors, for `LLM`, which uses it as it would one of its own."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Self, TypeVar

import ray
from torch import Tensor

from shoal.actors.engine_actor import EngineActor, EngineInfo, run_briefly
from shoal.cluster.connect import Placement
from shoal.cluster.engine_handle import EngineHandle
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.messages import ExpertLoad, LoraRequest, Request, Stats, Update
from shoal.engine.weight_updater import WeightSource, WeightUpdater, update_weights
from shoal.engine.worker.hook_relay import HookServer
from shoal.models.hooks import Hooks
from shoal.models.loading.checkpoint import Progress

T = TypeVar("T")

_POLL_SECONDS = 0.2


class RemoteEngine(EngineHandle):
    """Offers an `Engine`'s methods over actors. Requests and aborts go with the next call."""

    def __init__(self, placement: Placement[EngineConfig]) -> None:
        super().__init__(EngineActor, placement)

    @classmethod
    def loaded(cls, placement: Placement[EngineConfig], progress: Progress) -> Self:
        engine = cls(placement)
        try:
            engine.load(placement.config, progress)
        except BaseException:
            engine.close()
            raise
        return engine

    def load(self, config: EngineConfig, progress: Progress = lambda _: None) -> None:
        loading = self.actor.load.remote(config)
        while not ray.wait([loading], timeout=_POLL_SECONDS)[0]:
            if loaded := self.startup.read("loaded"):
                progress(float(loaded))
        info: EngineInfo = self.get(loading)
        self.limits, self.workers = info.limits, info.workers
        self.hooks, self._watched = Hooks(), list[str]()
        for name in info.hook_points:
            self.hooks.point(name)
        self._hook_server: HookServer | None = None
        self._open: set[str] = set()
        self._unsent: list[Request] = []
        self._aborted: list[str] = []
        self._weight_version: int | None = 0  # None if only the actor knows

    def add(self, request: Request, matcher: object = None) -> None:
        """The actor compiles its own matcher, since none can be sent."""
        self._open.add(request.id)
        self._unsent.append(request)

    def abort(self, request_id: str) -> None:
        if request_id in self._open:
            self._open.remove(request_id)
            self._aborted.append(request_id)

    def run(self) -> Iterator[list[Update]]:
        """Each list is of several steps, so a request may have several updates in it."""
        while self._open:
            updates = self._call(run_briefly)
            self._open -= {update.request_id for update in updates if update.is_last}
            yield updates

    def logits(self, prompt: list[int], lora: LoraRequest | None = None) -> Tensor:
        return self._call(partial(Engine.logits, prompt=prompt, lora=lora))

    def reset_cache(self) -> None:
        self._call(Engine.reset_cache)

    @property
    def weight_version(self) -> int:
        if self._weight_version is None:
            self._weight_version = self._call(attrgetter("weight_version"))
        return self._weight_version

    def update_weights(self, source: WeightSource) -> int:
        self._weight_version = None  # an interrupted call may still go through
        return update_weights(source, lambda function: self._call(partial(_on_updater, function)))

    def stats(self) -> Stats:
        return self._call(Engine.stats)

    def expert_load(self) -> ExpertLoad | None:
        return self._call(Engine.expert_load)

    def _call(self, function: Callable[[Engine], T]) -> T:
        self._update_hooks()
        call = self.actor.call.remote(self._unsent, self._aborted, function)
        self._unsent, self._aborted = [], []
        result: T = self.get(call)
        if self._hook_server:
            self._hook_server.raise_any_error()
        return result

    def _update_hooks(self) -> None:
        names = [name for name in self.hooks.names if self.hooks.point(name)] if self.hooks else []
        if names == self._watched:
            return
        server = self._hook_server or HookServer(
            self.hooks, ray.util.get_node_ip_address(), len(self.workers)
        )
        self.get(self.actor.relay_hooks.remote(names, server.address))
        if not self._hook_server:
            server.accept_all()
        self._hook_server, self._watched = server, names


def _on_updater(function: Callable[[WeightUpdater], T], engine: Engine) -> T:
    return function(engine.updater)
