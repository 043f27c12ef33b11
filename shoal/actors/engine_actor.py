"""Rank 0 of an `LLM` whose model runs in actors."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from shoal.actors.ray_workers import Environment, start_executor
from shoal.actors.startup import StartupStatus
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.messages import Limits, Request, Update, WorkerInfo
from shoal.engine.tcp_connections import Address
from shoal.engine.worker.worker import Worker
from shoal.frontend.grammar.compiler import GrammarCompiler

T = TypeVar("T")

_CALL_SECONDS = 0.1  # of steps for one Ray call, which then costs some 2%


@dataclass(frozen=True)
class EngineInfo:
    """What the caller needs to know of an engine that has loaded."""

    limits: Limits
    workers: list[WorkerInfo]
    hook_points: list[str]


class EngineActor:
    """Holds an engine in a Ray actor, and starts its other workers."""

    _engine: Engine

    def __init__(
        self, config: EngineConfig, name: str, environments: Sequence[Environment]
    ) -> None:
        self._startup = StartupStatus(name)
        with self._startup.reporting_errors():
            self._executor = start_executor(config, self._startup.fail_and_exit, environments)

    def load(self, config: EngineConfig) -> EngineInfo:
        """In place of any model before, which must have had as many workers."""
        if hasattr(self, "_engine"):
            del self._engine
        spec = self._executor.resolve(config)
        self._engine = Engine(spec, partial(self._startup.publish, "loaded"), self._executor)
        self._compiler = GrammarCompiler.of(spec)
        gc.freeze()
        hooks = (spec.layout.whole_model or self._engine).hooks
        return EngineInfo(self._engine.limits, self._engine.workers, hooks.names)

    def call(self, start: list[Request], abort: list[str], function: Callable[[Engine], T]) -> T:
        for request in start:
            self._engine.add(request, self._compiler.matcher_for(request))
        for request_id in abort:
            self._engine.abort(request_id)
        return function(self._engine)

    def relay_hooks(self, names: list[str], address: Address) -> None:
        with self._executor.guard():
            self._executor.collective_rpc(Worker.relay_hooks, names, address)


def run_briefly(engine: Engine) -> list[Update]:
    updates, end = list[Update](), time.monotonic() + _CALL_SECONDS
    for step_updates in engine.run():
        updates += step_updates
        if time.monotonic() > end:
            break
    return updates
